"""Storage of a simulated take's ground truth. Only tests and benchmarks may read it."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path

import numpy as np

from fitting.model.body import PosedBody, ShapedBody
from fitting.model.motion import Motion
from fitting.model_files import load_body_model
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Rig
from polarrig.io.calibration_files import format_calibration_toml, read_calibration
from polarrig.study import Study
from polarrig.utils.arrays import FloatArray
from polarrig.utils.files import escape_path_component, write_atomically, write_text
from simulation.scene.appearance import Appearance
from simulation.scene.subject import SimulatedSubject
from simulation.scene.surfaces import Surface

TRUTH_FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """The true cameras, body and motion of a simulated take.

    Times are in seconds on the take's clock, so an image's time is its `time_ns / 1e9`.

    Attributes:
        rig: The true cameras, with the floor and the depth biases.
        subject: The clothed person.
        motion: The subject's motion in the world.
        frame_times_s: The times of the take's frames, shape (frames,).
    """

    rig: Rig
    subject: SimulatedSubject
    motion: Motion
    frame_times_s: FloatArray

    @property
    def betas(self) -> FloatArray:
        """The subject's shape coefficients."""
        return self.subject.betas

    def body(self, times_s: FloatArray | None = None) -> PosedBody:
        """Return the unclothed body, with its `joints` and `vertices`.

        Args:
            times_s: One or several times. The default is `frame_times_s`.
        """
        times_s = self.frame_times_s if times_s is None else np.atleast_1d(times_s)
        motion = self.motion.resample(times_s)
        return self.subject.body.with_pose(motion.poses, motion.translations)

    def surface(self, time_s: float) -> Surface:
        """Return the clothed mesh that the sensors observed at `time_s`."""
        return self.subject.build_surface_at(self.motion, time_s)


def save_truth(
    study: Study,
    take: str,
    rig: Rig,
    subject: SimulatedSubject,
    motion: Motion,
    body_model: Path | None,
    partner: bool = False,
) -> None:
    """Write the ground truth of the take named `take` to `STUDY/truth/<take>/`.

    `body_model` is the path of the subject's body model, or None for the bundled one.
    With `partner`, the person is the subject's partner in an interaction.
    """
    directory = _get_truth_directory(study, take, partner)
    write_text(directory / "rig.toml", format_calibration_toml(rig))
    with write_atomically(directory / "subject.npz") as temporary_path:
        np.savez_compressed(
            temporary_path,
            version=TRUTH_FORMAT_VERSION,
            body_model=str(body_model.resolve()) if body_model else "",
            digest=subject.body.model.digest,
            gender=subject.gender,
            betas=subject.betas,
            vertices=subject.body.vertices,
            joints=subject.body.joints,
            **asdict(subject.appearance),
            **asdict(motion),
        )


def load_truth(study: Study | Path | str, take: str, partner: bool = False) -> GroundTruth:
    """Load the ground truth of a simulated take.

    Args:
        study: The study, or its directory.
        take: The take's name.
        partner: Load the subject's partner in an interaction instead.

    Raises:
        PolarrigError: The take has no ground truth, or the format version or the body model
            differs from the one that it was simulated with.
    """
    study = Study.open(study)
    directory = _get_truth_directory(study, take, partner)
    if not directory.is_dir():
        raise PolarrigError(
            f"Take {take!r} has no ground truth in {directory}. Only `polarrig simulate` writes it."
        )
    with np.load(directory / "subject.npz") as arrays:
        gender, betas = arrays["gender"].item(), arrays["betas"]
        model = load_body_model(arrays["body_model"].item() or None, gender)
        if (arrays["version"], arrays["digest"]) != (TRUTH_FORMAT_VERSION, model.digest):
            raise PolarrigError(
                f"The ground truth of take {take!r} has format version {arrays['version']} and "
                f"body model digest {arrays['digest']}; expected {TRUTH_FORMAT_VERSION} and "
                f"{model.digest}. Simulate the take again."
            )
        joints = arrays.get("joints", model.with_shape(betas).joints)
        body = ShapedBody(model, arrays["vertices"], joints)
        appearance = Appearance(*(arrays[field.name] for field in fields(Appearance)))
        motion = Motion(*(arrays[field.name] for field in fields(Motion)))
    subject = SimulatedSubject(gender, betas, body, appearance)
    rig = read_calibration(directory / "rig.toml")
    return GroundTruth(rig, subject, motion, study.take(take).times_ns / 1e9)


def _get_truth_directory(study: Study, take: str, partner: bool) -> Path:
    return study.root / "truth" / escape_path_component(take) / ("partner" if partner else "")
