"""Select one frame of a dataset, and build its panels from the stored labels."""

from pathlib import Path

import numpy as np

from annotate.reconstruction.masks import render_silhouette
from annotate.visualization.label_panels import build_label_panels
from fitting.model.body import BodyModel
from fitting.model_files import BUNDLED_NAME, load_body_model
from polarrig.errors import PolarrigError
from polarrig.geometry.patch import ImagePatch
from polarrig.phspd.dataset import Dataset, DatasetTake
from polarrig.phspd.layout import POLAR_CAMERA
from polarrig.visualization.panels import Panel, build_polarization_panels

_LISTED_TAKE_COUNT = 3


def build_dataset_panels(
    directory: Path, take_name: str | None, frame: int | None, body_model: Path | None
) -> tuple[list[Panel], str]:
    """Return a frame's panels and a description of them. The arguments are those of `show`."""
    if (directory / "study.toml").exists():
        raise PolarrigError(
            f"{directory} is a study; expected a dataset. Run `polarrig export` and pass its "
            "output, or run `polarrig report`, which shows the same for each take."
        )
    take = _select_take(Dataset.open(directory), take_name)
    labelled_frames = take.bodies.frames.tolist() if _has_labels(take) else []
    if frame is None:
        frame = labelled_frames[len(labelled_frames) // 2] if labelled_frames else 0
    if not 0 <= frame < take.frame_count:
        raise PolarrigError(
            f"--frame is {frame}; expected 0 to {take.frame_count - 1} in take {take.name!r}."
        )
    description, channels = f"frame {frame} of {take.name}", take.polar(frame)
    if frame not in labelled_frames:
        return build_polarization_panels(channels), f"{description}, which has no label"

    bodies, row = take.bodies, labelled_frames.index(frame)
    posed, mask = None, ImagePatch(np.zeros((0, 0), bool))
    if model := _load_dataset_model(take, body_model):
        shaped = model.with_shape(bodies.betas[row])
        posed = shaped.with_pose(bodies.poses[row], bodies.translations[row])
    else:
        name = take.subject_entry.body_model
        description += f", with the joints only. Pass {name} as --body-model to draw the body"
    if take.entry or take.files.get_mask_path(POLAR_CAMERA, frame).exists():
        mask = take.read_mask(frame)
    elif posed:
        mask = render_silhouette(take.camera, posed.vertices, posed.shaped.model)
    body = posed or bodies.joints[row]
    return build_label_panels(take.camera, channels, take.normals(frame), mask, body), description


def _has_labels(take: DatasetTake) -> bool:
    return bool(take.entry or take.files.joints_path.exists()) and len(take.bodies) > 0


def _select_take(dataset: Dataset, name: str | None) -> DatasetTake:
    if name is None:
        return next(filter(_has_labels, dataset), next(iter(dataset)))
    if name not in dataset.takes:
        examples = ", ".join(list(dataset.takes)[:_LISTED_TAKE_COUNT])
        raise PolarrigError(
            f"{dataset.root} has no take {name!r}; expected one of its takes, such as {examples}."
        )
    return dataset.takes[name]


def _load_dataset_model(take: DatasetTake, path: Path | None) -> BodyModel | None:
    """Return the model that the take's betas belong to, or None if it is not available."""
    subject = take.subject_entry
    if path is None and subject.body_model != BUNDLED_NAME:
        return None
    model = load_body_model(path, subject.gender)
    if subject.body_model_digest not in ("", model.digest):
        raise PolarrigError(
            f"{take.name} was labelled with {subject.body_model} ({subject.body_model_digest}), "
            f"not with {model.name} ({model.digest}). Pass that model as --body-model."
        )
    return model
