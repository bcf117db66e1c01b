"""The labelled frames of a dataset, and their splits by subject."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self, get_args

import numpy as np

from fitting.model.body import BodyModel, PosedBody
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera
from polarrig.phspd.dataset import Dataset, DatasetTake
from polarrig.phspd.labels import BodyLabels
from polarrig.phspd.layout import POLAR_CAMERA
from polarrig.settings import Gender
from polarrig.utils.arrays import BoolArray, FloatArray
from polarrig.utils.files import compute_checksum, compute_fingerprint

GENDERS: tuple[Gender, ...] = get_args(Gender)

_COLOR_CAMERA = "color1"
_MAX_JOINT_ERROR_M = 0.015
"""The mean distance within which a body model must reproduce the labelled joints."""


@dataclass(frozen=True, eq=False)
class LabelledFrames:
    """A subset of one take's labelled frames. An `index` counts these, not the take's images."""

    take: DatasetTake
    bodies: BodyLabels

    def __len__(self) -> int:
        return len(self.bodies)

    def __getitem__(self, selection: slice | BoolArray) -> Self:
        fields = {name: values[selection] for name, values in vars(self.bodies).items()}
        return replace(self, bodies=BodyLabels(**fields))

    @property
    def camera(self) -> Camera:
        return self.take.camera

    @property
    def gender(self) -> Gender:
        return self.take.subject_entry.gender

    @property
    def split(self) -> str:
        return self.take.subject_entry.split

    @property
    def subject_id(self) -> str:
        """The subject's name and a hash of their betas, since names repeat across datasets."""
        shape_hash = compute_fingerprint(self.take.bodies.betas[0].round(2).tolist())
        return f"{self.take.subject} {shape_hash}"

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes whenever the images, the labels or the selected frames change."""
        entry, files = self.take.entry, self.take.files
        contents = entry.checksums if entry else compute_checksum(files.parameters_path)
        camera = self.camera.matrix.tolist(), self.camera.polarimetry
        return compute_fingerprint(files.take_name, contents, camera, self.bodies.frames.tolist())

    def read_image(self, index: int, kind: str) -> FloatArray:
        """Read an image, shape (height, width, channels).

        Args:
            index: The frame's index in this subset.
            kind: "polarization" for four calibrated channels, or "color" for BGR from 0 to 1.

        Raises:
            PolarrigError: If the image is missing, or its size differs from the camera's.
        """
        frame = int(self.bodies.frames[index])
        image = self._read_color_image(frame) if kind == "color" else self.take.polar(frame)
        if (size := image.shape[1::-1]) != self.camera.size:
            raise PolarrigError(
                f"Image {frame} of {self.take.name} has size {size}; expected its camera's size "
                f"{self.camera.size}. Copy the dataset again."
            )
        return image

    def read_normals(self, index: int) -> tuple[FloatArray, BoolArray]:
        """Read the normals (height, width, 3), which are 0 where unlabelled, and the mask."""
        frame, size = int(self.bodies.frames[index]), self.camera.size
        normals = self.take.normals(frame).full(size)
        # The stored mask covers the unclothed body, and clothing extends beyond it.
        return normals, self.take.read_mask(frame).full(size) | (normals[..., 2] != 0)

    def read_clothed_vertices(self, index: int, model: BodyModel) -> FloatArray | None:
        """Read the clothed surface's vertices in metres, or None if the dataset has none."""
        clothing = self.take.read_clothing(int(self.bodies.frames[index]))
        if not clothing:
            return None
        return clothing.displace_vertices(self.pose_body(index, model).vertices, model.faces)

    def pose_body(self, index: int, model: BodyModel) -> PosedBody:
        """Apply a frame's labelled shape, pose and translation to `model`."""
        shaped = model.with_shape(self.bodies.betas[index])
        return shaped.with_pose(self.bodies.poses[index], self.bodies.translations[index])

    def _read_color_image(self, frame: int) -> FloatArray:
        camera = next((camera for camera in self.take.rig if camera.name == _COLOR_CAMERA), None)
        if camera is None or camera.position.any():
            raise PolarrigError(
                f"{self.take.name} has no colour camera at the polarization camera's position. "
                "Use image=color only on a set made by `polarrig simulate --sfp-set`."
            )
        return self.take.image(_COLOR_CAMERA, frame) / np.float32(255)


def load_labelled_frames(dataset: Path, every: int = 1) -> list[LabelledFrames]:
    """Load the labels of each take that has labelled frames with a polarization image.

    Args:
        dataset: The dataset's root directory.
        every: The stride between the selected frames of a take.
    """
    takes = []
    for take in Dataset.open(dataset):
        missing_frames = take.entry.missing.get(POLAR_CAMERA, []) if take.entry else []
        has_image = ~np.isin(take.bodies.frames, missing_frames)
        takes.append(LabelledFrames(take, take.bodies)[has_image][::every])
    return [frames for frames in takes if len(frames)]


def select_split(takes: Sequence[LabelledFrames], split: str) -> list[LabelledFrames]:
    """Select the takes whose subject is in `split`: "train", "validation" or "test".

    Raises:
        PolarrigError: If there are none.
    """
    if selected := [frames for frames in takes if frames.split == split]:
        return selected
    available = ", ".join(sorted({frames.split for frames in takes})) or "none"
    raise PolarrigError(
        f"The dataset's {split} split has no labelled frames (splits with labels: {available}). "
        "Set the subjects' splits in study.toml and export again, or evaluate another split with "
        "--split."
    )


def split_training_and_validation(
    takes: Sequence[LabelledFrames],
) -> tuple[list[LabelledFrames], list[LabelledFrames]]:
    """Select the training frames and the validation frames.

    Without a validation subject, the last training subject is held out. With only one training
    subject, the last tenth of each take is held out. A test subject is used only if the dataset
    has no other subject.

    Raises:
        PolarrigError: If the train split is empty, or too small to hold frames out.
    """
    has_one_subject = len(list_subjects(takes)) == 1
    training = list(takes) if has_one_subject else select_split(takes, "train")
    if not has_one_subject and any(frames.split == "validation" for frames in takes):
        return training, select_split(takes, "validation")
    *other_subjects, last_subject = list_subjects(training)
    if other_subjects:
        held_out = [frames for frames in training if frames.take.subject == last_subject]
        return [frames for frames in training if frames not in held_out], held_out
    # Consecutive frames are nearly identical, so a block is held out instead of a random sample.
    boundaries = [(frames, len(frames) * 9 // 10) for frames in training if len(frames) > 1]
    if not boundaries:
        raise PolarrigError(
            f"Each take of {last_subject} has 1 labelled frame; training needs a take with at "
            "least 2. Export longer takes."
        )
    return (
        [frames[:boundary] for frames, boundary in boundaries],
        [frames[boundary:] for frames, boundary in boundaries],
    )


def list_subjects(takes: Sequence[LabelledFrames]) -> list[str]:
    """List the distinct subject names in order of first appearance."""
    return list(dict.fromkeys(frames.take.subject for frames in takes))


def require_matching_body_model(frames: LabelledFrames, model: BodyModel) -> None:
    """Raise `PolarrigError` unless `model` is the one that the labels were fitted with."""
    subject = frames.take.subject_entry
    # The original PHSPD records no digest, but only its own model reproduces its joints.
    residuals = frames.pose_body(0, model).joints - frames.bodies.joints[0]
    error_m = np.linalg.norm(residuals, axis=1).mean()
    if subject.body_model_digest not in ("", model.digest) or error_m > _MAX_JOINT_ERROR_M:
        raise PolarrigError(
            f"{frames.take.name} was labelled with a different body model ({subject.body_model}) "
            f"than {model.name}. Pass that model's file or directory as --body-model when training."
        )
