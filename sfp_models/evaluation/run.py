"""`polarrig sfp evaluate`: scoring of a run on a dataset, from the images alone as in `predict`."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from polarrig.utils.arrays import FloatArray
from polarrig.utils.progress import show_progress_bar
from sfp_models.datasets.frames import (
    LabelledFrames,
    load_labelled_frames,
    require_matching_body_model,
    select_split,
)
from sfp_models.evaluation.metrics import (
    compute_angular_error_deg,
    compute_joint_errors_mm,
    compute_surface_error_mm,
)
from sfp_models.inference.estimates import BodyEstimate, NormalEstimate
from sfp_models.inference.people import refine_person, segment_people
from sfp_models.inference.predictor import Predictor
from sfp_models.inference.scale import HEIGHT_RANGE_M, ScaleReference, compute_height_m
from sfp_models.inference.source_image import SourceImage
from sfp_models.integration.linear import estimate_normals_linearly
from sfp_models.integration.refinement import upsample_mesh
from sfp_models.recipes import Recipe

logger = logging.getLogger(__name__)

_SLOW_METRIC_FRAME_COUNT = 100
"""The linear baseline and the surface error are measured on this many evenly spaced frames."""

type _NamedMetrics = Iterator[tuple[str, float]]


@dataclass(frozen=True)
class EvaluationScores:
    """The result of `evaluate`. The field names are the keys of the `--json` output."""

    run_name: str
    """The name of the run's directory."""
    recipe: Recipe
    frames: int
    """The number of evaluated frames."""
    independent: bool
    """False if the run was trained on these frames or on their subjects."""
    figures: dict[str, float]
    """Means over the frames, named with their unit. A metric that cannot be measured is absent."""

    def to_dict(self) -> dict[str, object]:
        """Return the fields as JSON-serializable values, with the recipe reduced to its name."""
        return vars(self) | {"recipe": self.recipe.name}


def evaluate(
    run: Path,
    dataset: Path,
    split: str = "test",
    frames: int | None = None,
    body_model: Path | None = None,
) -> EvaluationScores:
    """Score a training run on one split of a dataset.

    Args:
        run: The output directory of `train`. Without stage 2, only the normals are scored.
        dataset: The dataset's root directory.
        split: "test", "validation" or "train".
        frames: The maximum number of frames, which are evenly spaced. The default is all.
        body_model: The body model's file or directory, if it has moved since training.

    Raises:
        PolarrigError: If the run or the dataset cannot be read, the split is empty, or they use
            different body models.
    """
    predictor = Predictor(run, body_model)
    takes = select_split(load_labelled_frames(dataset), split)
    for take in takes:
        require_matching_body_model(take, predictor.get_body_model(take.gender))
    all_frames = [(take, index) for take in takes for index in range(len(take))]
    selected = _subsample_evenly(all_frames, frames)
    slow_indices = set(_subsample_evenly(range(len(selected)), _SLOW_METRIC_FRAME_COUNT))
    logger.info("Evaluating %s on %d frames of the %s split.", run, len(selected), split)
    values_by_name = defaultdict(list)
    with show_progress_bar("Evaluating", len(selected)) as advance:
        for selection_index, (take, index) in enumerate(selected):
            include_slow = selection_index in slow_indices
            for name, value in _measure_frame(predictor, take, index, include_slow):
                values_by_name[name].append(value)
            advance(1)
    independent = {take.subject_id for take in takes}.isdisjoint(predictor.run.info.trained_on)
    means = {name: float(np.mean(values)) for name, values in values_by_name.items()}
    return EvaluationScores(Path(run).name, predictor.recipe, len(selected), independent, means)


def _subsample_evenly[T](items: Sequence[T], max_count: int | None) -> list[T]:
    count = min(len(items), max_count or len(items))
    return [items[int(index)] for index in np.linspace(0, len(items) - 1, count).round()]


def _measure_frame(
    predictor: Predictor, take: LabelledFrames, index: int, include_slow: bool
) -> _NamedMetrics:
    image = take.read_image(index, predictor.recipe.image)
    estimate = predictor.estimate_normals(image, take.camera)
    labels, mask = take.read_normals(index)
    if labels.any():
        normals, _ = estimate.warp_to_image(take.camera)
        yield "normals_deg", compute_angular_error_deg(normals, labels)
        if include_slow:
            baseline = estimate_normals_linearly(take.read_image(index, "polarization"), mask)
            yield "linear_deg", compute_angular_error_deg(baseline, labels)
    if predictor.run.get_best_checkpoint_path("body").exists():
        yield from _measure_body(predictor, estimate, take, index, include_slow)
        if not predictor.recipe.is_published:
            source = SourceImage(image, take.camera, is_calibrated=True)
            yield from _measure_refined_body(predictor, source, take, index)


def _measure_body(
    predictor: Predictor,
    estimate: NormalEstimate,
    take: LabelledFrames,
    index: int,
    include_slow: bool,
) -> _NamedMetrics:
    body = predictor.estimate_body(estimate, take.gender)
    joints, true_joints = body.posed_body.joints, take.bodies.joints[index]
    true_offsets = true_joints - take.bodies.translations[index]
    yield from _measure_joints("true_translation", joints - body.translation - true_offsets)
    yield from _measure_joints("predicted_translation", joints - true_joints)
    yield from _measure_joints("mean_pose", np.array(predictor.run.info.mean_joints) - true_offsets)
    if predictor.recipe.body.normals:
        zero_normals = torch.zeros_like(estimate.batch["estimated_normals"])
        batch = estimate.batch | {"estimated_normals": zero_normals}
        ablated = predictor.estimate_body(replace(estimate, batch=batch), take.gender)
        residuals = ablated.posed_body.joints - ablated.translation - true_offsets
        yield from _measure_joints("normals_withheld", residuals)
    true_vertices = take.read_clothed_vertices(index, body.model) if include_slow else None
    if true_vertices is not None:
        # Both meshes are upsampled, so that only the deformation differs.
        unclothed = upsample_mesh(body.model, body.posed_body.vertices)
        clothed = predictor.estimate_clothed_mesh(estimate, body)
        yield "naked_surface_mm", compute_surface_error_mm(unclothed.vertices, true_vertices)
        yield "clothed_surface_mm", compute_surface_error_mm(clothed.vertices, true_vertices)


def _measure_refined_body(
    predictor: Predictor, image: SourceImage, take: LabelledFrames, index: int
) -> _NamedMetrics:
    """Score `predict`'s default result, without and with the height. A miss has no joint error."""
    people = segment_people(predictor, image)
    yield "detected_percent", 100 * bool(people)
    if not people:
        return
    true_joints, true_translation = take.bodies.joints[index], take.bodies.translations[index]
    # Bystanders have no label, so the labelled person is the one whose keypoints fit the label.
    model, pose = predictor.get_body_model(take.gender), take.bodies.poses[index]
    true_body = BodyEstimate(model, take.gender, take.bodies.betas[index], pose, true_translation)
    person = min(people, key=lambda person: person.keypoints.compute_error_m(true_body))
    initial_body = predictor.estimate_body(person.normals, take.gender)
    true_height_m = float(np.clip(compute_height_m(true_body), *HEIGHT_RANGE_M))
    for prefix, height_m in (("refined", None), ("known_height", true_height_m)):
        body = refine_person(person, initial_body, ScaleReference(height_m)).body
        residuals = body.posed_body.joints - true_joints
        yield from _measure_joints(f"{prefix}_predicted_translation", residuals)
        residuals = residuals + true_translation - body.translation
        yield from _measure_joints(f"{prefix}_true_translation", residuals)


def _measure_joints(prefix: str, residuals_m: FloatArray) -> _NamedMetrics:
    error_20_mm, error_24_mm = compute_joint_errors_mm(residuals_m)
    yield f"{prefix}_20_mm", error_20_mm
    yield f"{prefix}_24_mm", error_24_mm
