"""The people scan: locates everybody, in every frame or in a sparse sample of frames."""

import numpy as np

from annotate.detection.appearance import measure_proportions
from annotate.detection.association import PersonDetection
from annotate.detection.detectors import DETECTORS, create_detector, select_detector
from annotate.detection.detectors.vitpose import identify_pose_model
from annotate.detection.identities import PeopleScan
from annotate.detection.multi_view import MultiViewDetector
from annotate.pipeline.chunk_scan import scan_densely, scan_sparsely
from annotate.pipeline.run_state import AnnotationRun
from annotate.pipeline.stage import Stage
from annotate.storage.takes import FrameChunk, LoadedTake, TakeHandle
from polarrig.errors import PolarrigError
from polarrig.skeleton import Keypoint
from polarrig.utils.arrays import IntArray


class PeopleScanStage(Stage):
    """Stores the joints and the appearance of every person in each sampled frame."""

    name = "sightings"
    version = 4
    settings = ("people", "detector")

    def identify_resources(self, handle: TakeHandle) -> object:
        detector_name = select_detector(handle.info, handle.pose_model)
        identity = detector_name, DETECTORS[detector_name].weights_digest
        if detector_name == "vitpose":
            return identity, identify_pose_model(str(handle.pose_model))
        return identity

    def process_takes(self, run: AnnotationRun) -> None:
        chunks = []
        for handle in run.pending_takes:
            with run.catch_take_errors(handle):
                chunks += self.list_missing_chunks(handle)
        for outcome in run.pool.run_jobs("Finding people", scan_people, chunks):
            if outcome.error is not None:
                run.mark_failed(outcome.job.handle, outcome.error)


PEOPLE_SCAN = PeopleScanStage()


def is_scan_dense(handle: TakeHandle) -> bool:
    """Return whether every frame is a sample. For one subject, a network is too slow for that."""
    is_precomputed = DETECTORS[select_detector(handle.info, handle.pose_model)].is_precomputed
    return is_precomputed or handle.study.settings.annotate.people != 1


def scan_people(chunk: FrameChunk) -> None:
    """Detect everybody in the chunk's sampled frames, and store the result.

    For each sample it stores `times_s`, `counts` (of people) and `views_showing` (the number of
    views that show anybody). For each person it stores `keypoints` and the arrays of `PeopleScan`.

    Raises:
        PolarrigError: The take has no color camera, or a camera's images have the wrong size.
    """
    handle, take = chunk.handle, chunk.handle.loaded
    if chunk.start == 0 and not handle.info.keypoints:
        for camera in take.rig:
            take.require_calibrated_size(camera)
    detector = create_multi_view_detector(take)
    # With supplied keypoints, one subject is labelled without reading any image.
    uses_colors = not handle.info.keypoints or handle.study.settings.annotate.people != 1
    scan_frames = scan_densely if is_scan_dense(handle) else scan_sparsely
    scanned = scan_frames(chunk, detector, uses_colors)
    people_by_sample, view_counts, colors = zip(*scanned.values(), strict=True)
    people = [person for sample in people_by_sample for person in sample]
    joints = np.reshape([person.joints for person in people], (-1, len(Keypoint), 3))
    keypoints_shape = -1, len(detector.cameras), len(Keypoint), 3
    PEOPLE_SCAN.open_cache(handle).save_chunk(
        chunk.start,
        times_s=take.get_times_s(np.array(list(scanned))),
        counts=np.array([len(sample) for sample in people_by_sample]),
        views_showing=np.array(view_counts),
        positions=np.reshape([person.position for person in people], (-1, 3)),
        joints=joints.astype(np.float32),
        features=np.hstack([measure_proportions(joints), np.vstack(colors)], dtype=np.float32),
        keypoints=np.array([each.keypoints for each in people], np.float32).reshape(
            keypoints_shape
        ),
    )


def load_people_scan(handle: TakeHandle) -> tuple[PeopleScan, IntArray]:
    """Return the whole take's stored scan, and each sample's `views_showing`."""
    cache = PEOPLE_SCAN.open_cache(handle)
    stored = cache.load_chunks(cache.list_chunk_starts(), omitted_name="keypoints")
    samples = np.repeat(np.arange(len(stored["counts"])), stored["counts"])
    arrays = (stored[name] for name in ("positions", "joints", "features"))
    return PeopleScan(stored["times_s"], samples, *arrays), stored["views_showing"]


def load_first_sample(chunk: FrameChunk) -> list[PersonDetection]:
    """Return the people whom the scan found in the chunk's first frame."""
    stored = PEOPLE_SCAN.open_cache(chunk.handle).load_chunks([chunk.start])
    count = stored["counts"][0]
    arrays = (stored[name][:count].astype(float) for name in ("keypoints", "joints", "positions"))
    return list(map(PersonDetection, *arrays, strict=True))


def create_multi_view_detector(take: LoadedTake) -> MultiViewDetector:
    """Create a detector over all of the take's color cameras.

    Raises:
        PolarrigError: The take has no color camera.
    """
    if not (cameras := take.get_cameras("color")):
        raise PolarrigError("The take has no colour camera, and the detector needs one.")
    return MultiViewDetector(cameras, create_detector(take))
