"""Takes as annotation reads them: a picklable handle, the loaded take, and chunks of frames."""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from annotate.storage.clocks import load_clocks
from polarrig.errors import InputUnavailable, PolarrigError, UnreadableImage
from polarrig.geometry.camera import Camera, CameraKind, Rig
from polarrig.io.file_references import compute_take_identity
from polarrig.people import format_person_name, parse_person_name
from polarrig.selection import TakeSelection
from polarrig.study import Study
from polarrig.take import ClockCorrection, DecodedImage, PhspdSource, Take, TakeInfo
from polarrig.utils.arrays import FloatArray, IntArray
from polarrig.utils.files import compute_fingerprint, read_text

logger = logging.getLogger(__name__)

CHUNK_FRAME_COUNT = 100
_PADDING_FRAME_COUNT = 4
_SIZE_SAMPLE_COUNT = 5
_MAX_RECHECK_TIME_FRACTION = 0.02
_DIGEST_VERSION = 2
"""Increment it when a code change alters how takes are read. That outdates every result."""


@dataclass
class ContentGuard:
    """Confirms that a corrupt sample belongs to the contents that the cache keys describe.

    Otherwise a result that lacks the sample would be stored under the key of the intact files.
    """

    handle: TakeHandle
    _next_check_s: float | None = field(default=None, init=False)

    def confirm_corruption(self) -> None:
        """Raise `PolarrigError` if the take's files are unreachable or have changed."""
        start_s = time.monotonic()
        if self._next_check_s is not None and start_s < self._next_check_s:
            return
        # The first check reads every byte, because a decaying disk changes no stat signature.
        # That is too slow for a dataset, in which blank images are normal.
        is_dataset = isinstance(self.handle.info.source, PhspdSource)
        refresh = self._next_check_s is None and not is_dataset
        try:
            self.handle.require_unchanged(refresh=refresh, allow_offline=False)
        except PolarrigError:
            _load_take.cache_clear()  # An open decoder may hold the damaged data.
            raise
        duration_s = 0 if refresh else time.monotonic() - start_s
        self._next_check_s = start_s + duration_s / _MAX_RECHECK_TIME_FRACTION


@dataclass(frozen=True)
class LoadedTake(Take):
    """An open take with its calibration. It holds decoders, so it cannot be shared by threads."""

    rig: Rig
    guard: ContentGuard | None = None
    pose_model: str | None = None
    """As `TakeHandle.pose_model`."""

    def read_sample[Sample](self, read: Callable[[int], Sample], index: int) -> Sample:
        """Decode a sample, and raise `UnreadableImage` only if its corruption is permanent."""
        try:
            return read(index)
        except UnreadableImage:
            if self.guard:
                self.guard.confirm_corruption()
        return read(index)

    def has_half_size_images(self, camera: str) -> bool:
        has_even_size = not any(side % 2 for side in self.rig[camera].size)
        return has_even_size and super().has_half_size_images(camera)

    def image(self, camera: str, frame: int, *, half_size: bool = False) -> DecodedImage | None:
        """Return an image, or None if it is missing, corrupt or not of the calibrated size."""
        image = super().image(camera, frame, half_size=half_size)
        size = tuple(side // (1 + half_size) for side in self.rig[camera].size)
        return image if image and _get_image_size(image, self.rig[camera]) == size else None

    def get_cameras(self, kind: CameraKind) -> list[Camera]:
        """Return the rig's cameras of one kind that recorded anything in this take."""
        cameras = self.rig.get_cameras_of_kind(kind)
        return [camera for camera in cameras if camera.name in self.views]

    def get_lag_s(self, frames: IntArray, camera: Camera) -> FloatArray:
        """Return the camera's exposure times minus the frame times."""
        return self.get_times_s(frames, camera.name) - self.get_times_s(frames)

    def get_times_s(self, frames: IntArray, camera: str | None = None) -> FloatArray:
        """Return times in seconds since the take's first frame.

        Args:
            frames: Frame indices.
            camera: If given, return this camera's exposure times instead of the frame times,
                wherever it has an image.
        """
        times_ns = self.times_ns[frames]
        if camera and len(exposure_times_ns := self.views[camera].images.times_ns):
            indices = self.image_indices[camera][frames]
            times_ns = np.where(indices >= 0, exposure_times_ns[indices], times_ns)
        return (times_ns - self.times_ns[0]) / 1e9

    def require_calibrated_size(self, camera: Camera) -> None:
        """Check a sample of the camera's images against its calibrated size.

        Raises:
            PolarrigError: Every sampled image has another size, so the calibration is wrong.
        """
        size = None
        for frame in np.linspace(0, len(self) - 1, _SIZE_SAMPLE_COUNT, dtype=int):
            image = super().image(camera.name, frame)
            if image and (size := _get_image_size(image, camera)) == camera.size:
                return
        if size:
            expected, actual = (f"{width}x{height}" for width, height in (camera.size, size))
            raise PolarrigError(
                f"{camera.name} was calibrated at {expected}, but its images are {actual}. Use "
                "footage that is not resized or rotated, with its own calibration."
            )


def _get_image_size(image: DecodedImage, camera: Camera) -> tuple[int, int]:
    """Return (width, height) as in `Camera.size`, where a 2x2 mosaic block is one pixel."""
    block_size = 2 if camera.kind == "polarization" and image.pixels.ndim == 2 else 1
    return image.pixels.shape[1] // block_size, image.pixels.shape[0] // block_size


@dataclass(frozen=True)
class TakeHandle:
    """Identifies a take and its contents. It opens no recording, and is cheap to pickle.

    After detection, each of several people has a handle with a `name` and a `subject` of their own.
    So fitting, review and export treat a person as they treat a take with one subject.
    """

    study: Study
    info: TakeInfo
    digest: str
    """A digest of the take's metadata, files, calibration and clocks. Every cache key has it."""
    source_digest: str
    """`digest` without the clocks. They are equal for a take that needs no correction."""
    clocks: Mapping[str, ClockCorrection]
    """The corrections of the cameras' timestamps, by camera name, which `loaded` applies."""
    footage_digest: str
    """A sampled digest of the image source, without the calibration and supplied keypoints."""
    content_digest: str
    """A digest of every byte of the recordings, footage and keypoints."""
    person: int | None = None
    """In a take with several labelled people, which one this handle is for, counted from 1."""

    @classmethod
    def from_study(cls, study: Study, name: str) -> Self:
        """Create the handle of the take `name`.

        Raises:
            PolarrigError: The take does not exist, or its metadata or calibration is unreadable.
            DamagedRecording: A recorded file is missing, truncated or altered.
        """
        info = study.read_take_info(name)
        calibration = read_text(study.get_calibration_path(study.get_calibration_name(info)))
        content_digest = study.open_integrity(name).compute_content_digest(info)
        identity = compute_take_identity(info)
        source_digest = compute_fingerprint(_DIGEST_VERSION, identity, calibration, content_digest)
        footage_digest = compute_fingerprint(identity["source"])
        handle = cls(study, info, source_digest, source_digest, {}, footage_digest, content_digest)
        if not (clocks := load_clocks(handle)):
            return handle
        digest = compute_fingerprint(source_digest, repr(clocks))
        return replace(handle, digest=digest, clocks=clocks)

    @classmethod
    def from_name(cls, study: Study, name: str) -> Self:
        """Create the handle whose `name` is given: that of a take, or of one of its people."""
        handle = cls.from_study(study, study.resolve_take_name(name))
        return handle if handle.name == name else replace(handle, person=parse_person_name(name)[1])

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def name(self) -> str:
        """The name of the labels: that of the take, or `<take>_person<k>`."""
        return format_person_name(self.info.name, self.person)

    @property
    def subject(self) -> str:
        """The labelled subject. A person whom `study.toml` does not assign is a new subject."""
        if self.person is None:
            return self.info.subject
        subjects = self.study.settings.get_take_people(self.info.name)
        return dict(enumerate(subjects, 1)).get(self.person) or self.name

    @property
    def whole_take(self) -> Self:
        """The handle that `from_study` returns, which is for no particular person."""
        return self if self.person is None else replace(self, person=None)

    @property
    def pose_model(self) -> str | None:
        """The name or the directory of the study's ViTPose model, or None for MediaPipe."""
        if (name := self.study.settings.annotate.detector) == "mediapipe":
            return None
        directory = self.study.root / Path(name).expanduser()
        return str(directory) if directory.is_dir() else name

    @property
    def loaded(self) -> LoadedTake:
        """The open take, cached for each thread."""
        return _load_take(self.whole_take, self.pose_model, threading.get_ident())

    @property
    def recording_id(self) -> str:
        """Distinguishes recordings of the same name, whatever their calibration and keypoints.

        Review decisions store it, so its definition must not change.
        """
        return compute_fingerprint(self.footage_digest, int(self.loaded.times_ns[0]))

    def require_unchanged(self, *, refresh: bool = False, allow_offline: bool = True) -> None:
        """Raise `PolarrigError` unless the take's files still have `content_digest`.

        Args:
            refresh: Whether to bypass the memoized digests.
            allow_offline: Whether footage that is entirely unreachable counts as unchanged.
        """
        integrity = self.study.open_integrity(self.info.name, refresh=refresh)
        digest = integrity.compute_content_digest(self.info, allow_offline=allow_offline)
        if digest != self.content_digest:
            raise InputUnavailable(
                f"The files of take {self.info.name!r} changed while they were read. Wait until "
                "nothing writes to them, check their disk, and run the command again."
            )

    def split_into_chunks(self) -> list[FrameChunk]:
        """Split the take into consecutive chunks of at most `CHUNK_FRAME_COUNT` frames."""
        frame_count = len(self.loaded)
        return [
            FrameChunk(self, start, min(start + CHUNK_FRAME_COUNT, frame_count))
            for start in range(0, frame_count, CHUNK_FRAME_COUNT)
        ]


@lru_cache(maxsize=4)
def _load_take(handle: TakeHandle, pose_model: str | None, thread_id: int) -> LoadedTake:
    """Open a take. `thread_id` is in the cache key because a video decoder cannot be shared."""
    take = handle.study.take(handle.name).with_clocks(handle.clocks)
    handle.require_unchanged()
    return LoadedTake(
        take.info, take.views, handle.study.rig(handle.info), ContentGuard(handle), pose_model
    )


if hasattr(os, "register_at_fork"):  # A forked worker would share its parent's file positions.
    os.register_at_fork(after_in_child=_load_take.cache_clear)


@dataclass(frozen=True)
class FrameChunk:
    """The frames from `start` up to `stop` of one take: the unit of parallel work.

    A job keeps no state between chunks, so its result does not depend on the worker that runs it.
    """

    handle: TakeHandle
    start: int
    stop: int

    @property
    def frames(self) -> IntArray:
        return np.arange(self.start, self.stop)

    @property
    def padded_frames(self) -> IntArray:
        """The frames with a margin that is fitted and dropped, so smoothing has no boundary."""
        stop = min(self.stop + _PADDING_FRAME_COUNT, len(self.handle.loaded))
        return np.arange(max(self.start - _PADDING_FRAME_COUNT, 0), stop)


def open_subject_takes(study: Study, errors: dict[str, str]) -> dict[str, TakeHandle]:
    """Return, by name in natural order, a handle for each take of a subject that counts.

    Args:
        study: The study whose takes are listed.
        errors: Receives, by take name, the error message of each take that is unreadable.
    """
    handles, selection = {}, TakeSelection(study)
    for name in study.take_names():
        try:
            info = study.read_take_info(name)
            if info.purpose == "subject" and not selection.find_exclusion_reason(name):
                handles[name] = TakeHandle.from_study(study, name)
        except PolarrigError as error:
            logger.debug("Cannot open take %r", name, exc_info=True)
            errors[name] = str(error)
    return handles


def group_by_subject(handles: Mapping[str, TakeHandle]) -> dict[str, list[TakeHandle]]:
    """Return the handles by subject, in their original order."""
    groups: dict[str, list[TakeHandle]] = {}
    for handle in handles.values():
        groups.setdefault(handle.subject, []).append(handle)
    return groups
