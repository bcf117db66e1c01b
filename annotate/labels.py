"""A take's labels, as `annotate` stores them and every export reads them."""

import glob
from dataclasses import dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import numpy as np

from annotate.quality.scoring import add_missing_measures
from annotate.storage.decisions import ReviewDecisions
from annotate.storage.results import read_arrays
from polarrig.errors import PolarrigError
from polarrig.people import format_person_name
from polarrig.study import Study
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray
from polarrig.utils.files import make_natural_sort_key, write_atomically

_FORMAT_VERSION = 1


class DiscardReason(StrEnum):
    """Why a frame has no label. The values are stored in labels and exported manifests."""

    NO_SUBJECT = "the subject was not found"
    MISSING_JOINTS = "too many of the 14 main joints are missing"
    POOR_FIT = "the body does not fit the evidence"
    REJECTED = "rejected in review"


@dataclass(frozen=True, eq=False)
class Labels:
    """A take's labels in world coordinates, one row for each frame. Discarded rows are NaN."""

    fingerprint: str
    """A digest of everything that the labels were computed from."""
    body_model: str
    """The body model's name."""
    body_model_digest: str
    """A digest of the body model's arrays."""
    gender: str
    """The subject's gender, which selects the model among SMPL files."""
    betas: FloatArray
    """The subject's shape coefficients, shape (10,)."""
    times_ns: IntArray
    """Frame timestamps, shape (frames,)."""
    poses: FloatArray
    """Axis-angle joint rotations in radians, shape (frames, 24, 3)."""
    translations: FloatArray
    """SMPL translations in metres, shape (frames, 3)."""
    joints: FloatArray
    """SMPL joint positions in metres, without shift vectors, shape (frames, 24, 3)."""
    discards: IntArray
    """Strings of shape (frames,): a `DiscardReason`, or "" for a labelled frame."""
    evidence: FloatArray
    """Quality metrics, shape (frames,), with the dtype `annotate.quality.MEASURES`."""
    view_misses_m: FloatArray
    """Median residuals, shape (frames, cameras): the color cameras, then the depth cameras."""
    joint_sigmas_m: FloatArray
    """Each joint's uncertainty, shape (frames, 24). NaN in labels from a release without it."""
    review: str
    """The `ReviewDecisions.effect_digest` of the decisions that were applied."""

    @property
    def labelled(self) -> BoolArray:
        """Whether each frame has a label, shape (frames,)."""
        return self.discards == ""

    def save(self, path: Path) -> None:
        """Atomically write the labels as an npz file."""
        with write_atomically(path) as temporary_path:
            values = {field.name: getattr(self, field.name) for field in fields(self)}
            np.savez(temporary_path, version=_FORMAT_VERSION, **values)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read an npz file that `save` wrote.

        Raises:
            PolarrigError: The file is missing, damaged or in a newer format.
        """
        stored = read_arrays(path)
        if stored["version"] > _FORMAT_VERSION:
            raise PolarrigError(
                f"{path} is from a newer polarrig: it has version {stored['version']}; expected "
                f"at most {_FORMAT_VERSION}. Upgrade to read it."
            )
        stored["evidence"] = add_missing_measures(stored["evidence"])
        stored.setdefault("joint_sigmas_m", np.full(stored["joints"].shape[:2], np.nan, np.float32))
        arrays = {field.name: stored[field.name] for field in fields(cls)}
        return cls(
            **{name: array if array.ndim else array.item() for name, array in arrays.items()}
        )


def get_labels_path(study: Study, take: str) -> Path:
    """Return the path of a take's labels."""
    return study.get_results_directory(take) / "labels.npz"


def list_labelled_names(study: Study, take: str) -> list[str]:
    """Return the names under which a take has stored labels: its own, or those of its people."""
    directory = study.get_results_directory(take)
    paths = directory.parent.glob(f"{glob.escape(directory.name)}*/labels.npz")
    names = (unquote(path.parent.name) for path in paths)
    return sorted(
        (name for name in names if study.resolve_take_name(name) == take), key=make_natural_sort_key
    )


def load_labels(study: Study | Path | str, take: str, person: int | None = None) -> Labels:
    """Read the labels that `annotate` stored for a take.

    Args:
        study: The study, or its directory.
        take: The take's name, or a person's such as "walk_person2".
        person: In a take with several labelled people, the number of one, counted from 1.

    Raises:
        PolarrigError: The labels are missing or damaged, or lack the take's latest review
            decisions, or the take has several people and `person` is not one of them.
    """
    study = Study.open(study)
    if person != 1 or not get_labels_path(study, take).exists():
        take = format_person_name(take, person)
    path = get_labels_path(study, take)
    if not path.exists():
        if names := list_labelled_names(study, study.resolve_take_name(take)):
            raise PolarrigError(
                f"There are no labels named {take!r}; the take has {', '.join(names)}. Pass one "
                "of these names, or the take's name and a `person` from 1."
            )
        raise PolarrigError(f"{take} has no labels yet. Run `polarrig annotate` first.")
    labels = Labels.load(path)
    if labels.review != ReviewDecisions.load(study, take).effect_digest:
        raise PolarrigError(f"{take}'s labels are older than its review. Run `polarrig annotate`.")
    return labels
