"""Subject detection: chooses whom to label among the people, and finds them in every image."""

from dataclasses import dataclass, replace

import numpy as np

from annotate.consistency.views import diagnose_views
from annotate.detection.detectors.mediapipe import MediaPipeDetector
from annotate.detection.trajectory import SubjectTrajectory
from annotate.pipeline.chunk_detection import DetectionJob, detect_chunk
from annotate.pipeline.person_selection import choose_people
from annotate.pipeline.run_state import AnnotationRun
from annotate.pipeline.stage import Stage
from annotate.pipeline.stages.people_scan import (
    PEOPLE_SCAN,
    is_scan_dense,
)
from annotate.storage.decisions import (
    ReviewDecisions,
    get_decisions_path,
    get_tracks,
    list_reviewed_names,
)
from annotate.storage.takes import CHUNK_FRAME_COUNT, FrameChunk, TakeHandle
from polarrig.errors import PolarrigError
from polarrig.study import Study
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray


class SubjectDetectionStage(Stage):
    """Stores each labelled person's keypoints, outlines and extremity axes in the color images."""

    name = "detections"
    version = 8
    inputs = (PEOPLE_SCAN,)
    settings = ("subject_near_m", "detect_every_s", "surface", "silhouettes", "face_and_hands")

    def identify_resources(self, handle: TakeHandle) -> object:
        # Outlines come from MediaPipe, whichever detector finds the keypoints.
        uses_outlines = handle.study.settings.annotate.silhouettes
        return MediaPipeDetector.weights_digest if uses_outlines else None

    def process_takes(self, run: AnnotationRun) -> None:
        jobs, scan_errors = [], {}
        for handle in run.pending_takes:
            with run.catch_take_errors(handle):
                if chunks := self.list_missing_chunks(handle):
                    try:
                        jobs += plan_detection(handle, chunks)
                    except PolarrigError as error:
                        scan_errors[handle] = str(error)
        for cause in run.pool.run_jobs("Comparing views", _explain_failed_scan, list(scan_errors)):
            run.mark_failed(cause.job, cause.result or scan_errors[cause.job])
        for outcome in run.pool.run_jobs("Detecting joints", detect_subject, jobs):
            if outcome.error is not None:
                chunk, _ = outcome.job
                run.mark_failed(chunk.handle, outcome.error)
        for handle in run.pending_takes:
            with run.catch_take_errors(handle):
                run.split_take(handle, people := list_people(handle))
                run.result.notes.extend(_check_people_count(handle, len(people)))
                _require_applicable_reviews(handle, people)


SUBJECT_DETECTION = SubjectDetectionStage()


@dataclass(frozen=True, eq=False)
class SubjectDetections:
    """The subject in some frames. Views are in the order of `LoadedTake.get_cameras("color")`."""

    frames: IntArray
    keypoints: FloatArray
    """Shape (frames, views, 25, 3): x, y and confidence, with left/right swaps repaired."""
    interpolation_sigmas_m: FloatArray
    """The uncertainty that skipping a frame adds to each joint, shape (frames, 25)."""
    has_image: BoolArray
    """Shape (frames, views)."""
    outlines: FloatArray
    """Shape (frames, views, points, 2, 2), from `MediaPipeDetector.detect_outline`.

    There are no points unless the setting `silhouettes` is on.
    """
    extremity_axes: FloatArray
    """Shape (frames, views, 3, 2, 3), from `detect_extremity_axes`. NaN in most frames."""
    other_keypoints: FloatArray
    """The `keypoints` of the take's other labelled people, shape (others, frames, views, 25, 3)."""


def list_people(handle: TakeHandle) -> list[TakeHandle]:
    """Return a handle for each labelled person of a whole take, or `[handle]` if it has one.

    Until the take is detected, its people are those that `study.toml` assigns to subjects.

    Raises:
        PolarrigError: The detections are damaged, or a person's name is that of another take.
    """
    study = handle.study
    if study.settings.annotate.people == 1:
        return [handle]
    if (cache := SUBJECT_DETECTION.open_cache(handle)).has_chunk(0):
        count = cache.load_chunks([0])["keypoints"].shape[1]
    else:
        count = len(study.settings.get_take_people(handle.name))
    if count <= 1:
        return [handle]
    people = [replace(handle, person=number) for number in range(1, count + 1)]
    for person in people:
        if study.has_take(person.name):
            raise PolarrigError(
                f"The labels of person {person.person} need the name {person.name!r}, which "
                "another take has. Import one of the two takes under another name."
            )
    return people


def _check_people_count(handle: TakeHandle, count: int) -> list[str]:
    """Return a note if people are lacking. Raise `PolarrigError` if assigned ones are."""
    settings = handle.study.settings
    requested, subjects = settings.annotate.people, settings.get_take_people(handle.name)
    if requested != 1 and len(subjects) > count:
        raise PolarrigError(
            f"study.toml assigns {len(subjects)} people of this take to subjects, but {count} are "
            f"labelled with people = {requested}, so their numbers may differ. Raise --people, or "
            "assign them again with `polarrig mark --people`."
        )
    return [f"{handle.name}: {warning}" for warning in list_people_warnings(handle, count)]


def _require_applicable_reviews(handle: TakeHandle, people: list[TakeHandle]) -> None:
    """Raise `PolarrigError` if rejections or edits would be lost, or apply to another person."""
    study, names = handle.study, [person.name for person in people]
    for name in list_reviewed_names(study, handle.name):
        if names == [name]:
            continue
        decisions = ReviewDecisions.load(study, name)
        is_same_person = name in names and decisions.people in (None, len(people))
        if decisions.effect_digest and not is_same_person:
            raise PolarrigError(
                f"{get_decisions_path(study, name)} has rejections or edits from when the take had "
                f"other people; it now has {', '.join(names)}. Restore --people, or move the file "
                "away and review again."
            )


def list_people_warnings(handle: TakeHandle, count: int) -> list[str]:
    """Return a message if the `count` people that a take has are fewer than were requested."""
    requested = handle.study.settings.annotate.people
    if requested != "all" and count < requested:
        return [f"{count} of the {requested} requested people were found."]
    return []


def has_detections(handle: TakeHandle) -> bool:
    """Return whether current detections are stored for all of the take's frames."""
    # The first test avoids loading a take that has none.
    has_first_chunk = SUBJECT_DETECTION.open_cache(handle).has_chunk(0)
    return has_first_chunk and not SUBJECT_DETECTION.list_missing_chunks(handle)


def read_detections(
    handle: TakeHandle, frames: IntArray, tracks: IntArray | None = None
) -> SubjectDetections:
    """Read the stored detections of the handle's person.

    Args:
        handle: A person, or a take with one subject.
        frames: Frame indices.
        tracks: For each frame, the number of the person whose detections are read instead.

    Raises:
        PolarrigError: A chunk of detections is missing or damaged.
    """
    chunk_starts, chunk_indices = np.unique(
        frames // CHUNK_FRAME_COUNT * CHUNK_FRAME_COUNT, return_inverse=True
    )
    rows = chunk_indices * CHUNK_FRAME_COUNT + frames % CHUNK_FRAME_COUNT
    arrays = SUBJECT_DETECTION.open_cache(handle).load_chunks(chunk_starts)
    keypoints, outlines = arrays["keypoints"][rows], arrays["outlines"][rows]
    if tracks is None:
        tracks = np.full(len(frames), handle.person or 1)
    elif tracks.max() > keypoints.shape[1]:
        raise PolarrigError(
            f"{get_decisions_path(handle.study, handle.name)} has an exchange with person "
            f"{tracks.max()}, but the take now has {keypoints.shape[1]} people. Restore --people, "
            "or move the review files of the take's people away."
        )
    is_selected = tracks[:, None] == np.arange(1, keypoints.shape[1] + 1)
    others_shape = len(frames), keypoints.shape[1] - 1, *keypoints.shape[2:]
    others = keypoints[~is_selected].reshape(others_shape).swapaxes(0, 1)
    sigmas_m, has_image = arrays["interpolation_sigmas_m"][rows], arrays["has_image"][rows]
    axes = arrays["extremity_axes"][rows][is_selected]
    return SubjectDetections(
        frames, keypoints[is_selected], sigmas_m, has_image, outlines[is_selected], axes, others
    )


def read_central_detections(handle: TakeHandle) -> SubjectDetections:
    """Return all frames of the person nearest to the volume's center, for checking the cameras.

    A calibration holds best there, and whom a user labels must not decide whether it is accepted.
    After a sparse scan, only the subject has detections.
    """
    detections = read_detections(handle, np.arange(len(handle.loaded)))
    cache = SUBJECT_DETECTION.open_cache(handle)
    arrays = cache.load_chunks(cache.list_chunk_starts(), omitted_name="keypoints")
    return replace(detections, keypoints=arrays["central_keypoints"])


def read_reviewed_detections(handle: TakeHandle, frames: IntArray) -> SubjectDetections:
    """Return the result of `read_detections` after the reviewer's exchanges of identities."""
    edits = ReviewDecisions.load(handle.study, handle.name).edits if handle.person else []
    return read_detections(handle, frames, get_tracks(edits, handle.person, frames))


def load_keypoints(study: Study, take: str) -> dict[str, FloatArray]:
    """Return the stored keypoints, shape (frames, 25, 3), by color camera name.

    Args:
        study: An open study.
        take: The name of a take with one subject, or of a person.

    Raises:
        PolarrigError: The take has no current detections.
    """
    handle = TakeHandle.from_name(study, take)
    if not has_detections(handle):
        raise PolarrigError(f"{take} has no detections yet. Run `polarrig annotate` first.")
    keypoints = read_reviewed_detections(handle, np.arange(len(handle.loaded))).keypoints
    cameras = handle.loaded.get_cameras("color")
    return {camera.name: keypoints[:, view] for view, camera in enumerate(cameras)}


def plan_detection(handle: TakeHandle, chunks: list[FrameChunk]) -> list[DetectionJob]:
    """Choose the people from the stored scan, as `choose_people` does, and return the jobs."""
    scan, people, central_person = choose_people(handle)
    if not is_scan_dense(handle):
        trajectory = SubjectTrajectory.from_identity(scan, people[0])
        return [(chunk, trajectory) for chunk in chunks]
    rows = np.full((len(scan.times_s), len(people) + 1), -1)
    for index, person in enumerate([*people, central_person]):
        rows[scan.samples[person.rows], index] = person.rows
    first_rows = np.searchsorted(scan.samples, [chunk.start for chunk in chunks])
    return [
        (chunk, np.maximum(rows[chunk.frames] - first_row, -1))
        for chunk, first_row in zip(chunks, first_rows, strict=True)
    ]


def _explain_failed_scan(handle: TakeHandle) -> str | None:
    """Return the cause of the views' disagreement, if that is why the scan found no subject."""
    diagnosis = diagnose_views(handle.loaded, [], has_other_symptom=True)
    return diagnosis.message if diagnosis else None


def detect_subject(job: DetectionJob) -> None:
    """Detect the labelled people in one chunk, and store the result."""
    chunk, _ = job
    SUBJECT_DETECTION.open_cache(chunk.handle).save_chunk(chunk.start, **detect_chunk(job))
