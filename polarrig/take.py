"""A take: one multi-camera recording, with the same interface for every storage format."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Literal, Protocol, Self, cast, runtime_checkable

import numpy as np
from pydantic import Field

from polarrig.errors import UnreadableImage
from polarrig.geometry.camera import CameraKind
from polarrig.utils.arrays import FloatArray, ImageArray, IntArray
from polarrig.utils.strict_model import StrictModel

logger = logging.getLogger(__name__)

MAX_CAMERAS = 128
MAX_FRAMES = 1_000_000
"""The limit per camera and take: nine hours at 30 frames per second."""

_MAX_SAMPLE_OFFSET_PERIODS = 0.75
"""A sample matches a frame only within this many of its stream's sampling periods."""

TakePurpose = Literal["subject", "board", "sync"]


class SampleStream[Sample](Protocol):
    """Random access to one sensor's samples, which are in time order."""

    @property
    def times_ns(self) -> IntArray:
        """The middle of each exposure, on the clock that the take's streams share."""

    def read(self, index: int) -> Sample:
        """Decode sample `index`.

        Raises:
            UnreadableImage: The sample is corrupt.
            InputUnavailable: Its file cannot be read at present.
        """


@runtime_checkable
class ChecksummedStream(Protocol):
    """A stream that can verify a sample without decoding it."""

    def is_intact(self, index: int) -> bool:
        """Return whether sample `index` matches its checksum."""


@runtime_checkable
class ScreenableStream(Protocol):
    """A stream without checksums that can rule out the common defects without decoding."""

    def is_plausible(self, index: int) -> bool:
        """Return True if sample `index` is neither missing, truncated, zeroed nor blank."""


@runtime_checkable
class ReducibleStream(Protocol):
    """A stream that may decode an image faster at half its width and height."""

    @property
    def is_reducible(self) -> bool:
        """Whether `read_half_size` may be called."""

    def read_half_size(self, index: int) -> ImageArray:
        """Do what `SampleStream.read` does, but average each 2x2 block of pixels."""


@dataclass(frozen=True)
class CameraView:
    """All streams that one camera recorded.

    Attributes:
        kind: The type of camera.
        images: For color, 8-bit BGR. For depth, 16-bit readings in millimetres; see
            `Camera.depth_m`. For polarization, a raw mosaic or (height, width, 4) channels.
        infrared: A depth camera's infrared images.
        body_index: A Kinect's per-pixel person indices.
        skeletons: A Kinect's skeletons, shape (people, 25, 4). For each `KinectJoint`: x, y and z
            in metres in this camera's frame, and the `KinectTrackingState`.
    """

    kind: CameraKind
    images: SampleStream[ImageArray]
    infrared: SampleStream[ImageArray] | None = None
    body_index: SampleStream[ImageArray] | None = None
    skeletons: SampleStream[FloatArray] | None = None


@dataclass(frozen=True)
class ClockCorrection:
    """Maps a camera's timestamp t to the take's time, `offset_s + (1 + drift) * t`."""

    offset_s: float = 0.0
    """Positive for a camera that started late."""
    drift: float = 0.0
    """The seconds that the camera's clock loses per second."""

    def correct_times_s(self, times_s: FloatArray) -> FloatArray:
        """Return the take's times of the camera's timestamps `times_s`."""
        return self.offset_s + (1 + self.drift) * times_s

    def invert_times_s[T: (float, FloatArray)](self, times_s: T) -> T:
        """Return the camera's timestamps at the take's `times_s`."""
        return (times_s - self.offset_s) / (1 + self.drift)

    def relative_to(self, other: "ClockCorrection") -> "ClockCorrection":
        """Return the correction from this camera's timestamps to those of the camera of `other`."""
        rate = 1 + other.drift
        return ClockCorrection(
            (self.offset_s - other.offset_s) / rate, (self.drift - other.drift) / rate
        )


@dataclass(frozen=True, eq=False)
class _CorrectedStream[Sample]:
    """A `SampleStream` with the samples of another, at corrected times."""

    stream: SampleStream[Sample]
    clock: ClockCorrection

    @cached_property
    def times_ns(self) -> IntArray:
        times_s = self.clock.correct_times_s(self.stream.times_ns / 1e9)
        return np.rint(1e9 * times_s).astype(np.int64)

    def read(self, index: int) -> Sample:
        return self.stream.read(index)

    def is_plausible(self, index: int) -> bool:
        return isinstance(self.stream, ScreenableStream) and self.stream.is_plausible(index)


class ActionInterval(StrictModel):
    """The time span of one action, in seconds since the take's first frame."""

    name: str
    start_s: float
    end_s: float


class RecordedSource(StrictModel):
    """The source of a recorded take: the MCAP files in the take's directory."""

    kind: Literal["recorded"] = "recorded"
    latency_ns: dict[str, int] = Field(default_factory=dict)
    """The delay from exposure to timestamp, by camera name."""


class FootageSource(StrictModel):
    """The source of an imported take: videos or image directories, which are read in place."""

    kind: Literal["footage"] = "footage"
    paths: dict[str, str]
    """The video file or image directory, by camera name."""
    fps: float = 30.0
    """The frame rate of image directories. Videos have their own timestamps."""
    constant_rate_videos: Annotated[dict[str, tuple[int, float]], Field(alias="steady")] = Field(
        default_factory=dict
    )
    """Frame count and rate by camera name, for constant-rate videos.

    With these, the take can be opened without indexing its videos.
    """
    timestamp_table: str | None = None
    """Caliscope's `timestamps.csv`, which then gives the videos' times."""
    timestamped_names: bool = False
    """Whether the images' names give their times."""


class PhspdSource(StrictModel):
    """The source of a take in a dataset with PHSPD's layout, which is read in place."""

    kind: Literal["phspd"] = "phspd"
    dataset: str
    """The dataset's root directory."""
    fps: float = 15.0
    """The frame rate to assume if the dataset has no timestamps, like the original PHSPD."""


class RgbdRecording(StrictModel):
    """One RGB-D camera's file."""

    path: str
    depth_camera: str
    """The name of its depth camera."""
    start_ns: int
    """The time on the file's clock at which the take starts."""


class RgbdSource(StrictModel):
    """The source of a take from RGB-D cameras' own recordings, which are read in place."""

    kind: Literal["rgbd"] = "rgbd"
    recordings: dict[str, RgbdRecording]
    """By the name of the color camera."""
    wired: bool = False
    """Whether a sync cable gave all devices one clock, so that no offsets need to be estimated."""


class FileReference(StrictModel):
    """The information needed to find an imported file or directory after it has moved."""

    from_study: str
    """The path relative to the study's directory, with forward slashes."""
    digest: Annotated[str, Field(alias="stamp")]
    """A digest of the contents."""


class TakeInfo(StrictModel):
    """The contents of `take.json`.

    A take exists once this file is written. After that, only its paths change. The stored keys of
    this model and its nested models are part of cache keys.
    """

    version: Literal[1] = 1
    name: str
    subject: str
    purpose: TakePurpose = "subject"
    """Only takes with the purpose "subject" are annotated."""
    calibration: str | None
    """The calibration's name, or None if the take was recorded before any calibration."""
    source: Annotated[
        RecordedSource | FootageSource | PhspdSource | RgbdSource, Field(discriminator="kind")
    ]
    keypoints: dict[str, str] = Field(default_factory=dict)
    """Directories of OpenPose JSON files that replace the detector, by camera name."""
    keypoint_layout: str | None = None
    actions: tuple[ActionInterval, ...] = ()
    file_references: Annotated[dict[str, FileReference], Field(alias="links")] = Field(
        default_factory=dict
    )
    """External files by role, such as `footage/cam1`. See `polarrig.io.file_references`."""

    @property
    def cameras_with_own_clock(self) -> list[str]:
        """The imported color cameras whose timestamps may have offsets from each other's."""
        if isinstance(self.source, RgbdSource):
            is_synchronized = self.source.wired or len(self.source.recordings) == 1
            return [] if is_synchronized else list(self.source.recordings)
        return list(self.source.paths) if isinstance(self.source, FootageSource) else []


@dataclass(frozen=True)
class DecodedImage:
    """An image wrapper that, unlike a bare array, can be used in a truth test against None."""

    pixels: ImageArray = field(repr=False)


@dataclass(frozen=True)
class Take:
    """A take's camera views, whose samples are grouped into frames by nearest timestamp.

    Frame n is image n of the reference camera: the polarization camera if there is one, and
    otherwise the camera with the most images. `len(take)` is the frame count.

    Attributes:
        info: The contents of `take.json`.
        views: The streams, by camera name.
    """

    info: TakeInfo
    views: Mapping[str, CameraView]

    def __len__(self) -> int:
        return len(self.times_ns)

    @cached_property
    def reference_camera(self) -> str:
        """The name of the camera whose images are the frames."""
        ranks = {
            name: (view.kind == "polarization", len(view.images.times_ns))
            for name, view in self.views.items()
        }
        return max(ranks, key=ranks.__getitem__)

    @cached_property
    def times_ns(self) -> IntArray:
        """The exposure time of each frame. Labels describe the subject at these times."""
        return self.views[self.reference_camera].images.times_ns

    @property
    def typical_duration_s(self) -> float:
        """The median over the cameras of the time of their last image, for imported footage."""
        return float(np.median([view.images.times_ns[-1] for view in self.views.values()])) / 1e9

    def with_clocks(self, clocks: Mapping[str, ClockCorrection]) -> Self:
        """Return imported footage with its images grouped by corrected times, by camera name.

        The frames keep their times, so all cameras are put on the reference camera's clock.
        """
        if isinstance(source := self.info.source, RgbdSource):  # A device has one clock.
            devices = source.recordings.items()
            clocks = {r.depth_camera: clocks[name] for name, r in devices if name in clocks} | {
                **clocks
            }
        identity, views = ClockCorrection(), dict(self.views)
        reference_clock = clocks.get(self.reference_camera, identity)
        for name, view in self.views.items():
            if (clock := clocks.get(name, identity).relative_to(reference_clock)) != identity:
                images = _CorrectedStream(view.images, clock)
                infrared = view.infrared and _CorrectedStream(view.infrared, clock)
                views[name] = replace(view, images=images, infrared=infrared)
        return replace(self, views=views)

    @property
    def fps(self) -> float:
        """The frame rate, from the median interval between frames."""
        return 1e9 / estimate_period_ns(self.times_ns)

    def find_nearest_samples(self, stream: SampleStream[object]) -> IntArray:
        """Return each frame's nearest sample index in `stream`, or -1 where `stream` has a gap."""
        sample_times_ns = stream.times_ns
        if not len(sample_times_ns):
            return np.full(len(self), -1)
        midpoints_ns = sample_times_ns[:-1] + np.diff(sample_times_ns) // 2
        indices = np.searchsorted(midpoints_ns, self.times_ns)
        offsets_ns = np.abs(sample_times_ns[indices] - self.times_ns)
        max_offset_ns = _MAX_SAMPLE_OFFSET_PERIODS * estimate_period_ns(sample_times_ns)
        return np.where(offsets_ns <= max_offset_ns, indices, -1)

    @cached_property
    def image_indices(self) -> dict[str, IntArray]:
        """The result of `find_nearest_samples` for each camera's images, by camera name."""
        return {name: self.find_nearest_samples(view.images) for name, view in self.views.items()}

    def has_image(self, camera: str, frame: int) -> bool:
        """Return whether `camera` has an intact image for `frame`, without decoding if possible."""
        images, index = self.views[camera].images, int(self.image_indices[camera][frame])
        if index >= 0 and isinstance(images, ChecksummedStream) and images.is_intact(index):
            return True
        return self.image(camera, frame) is not None

    def has_plausible_image(self, camera: str, frame: int) -> bool:
        """A faster `has_image` for an image that is not used. It may overlook altered bytes."""
        images, index = self.views[camera].images, int(self.image_indices[camera][frame])
        if index >= 0 and isinstance(images, ScreenableStream) and images.is_plausible(index):
            return True
        return self.has_image(camera, frame)

    def has_half_size_images(self, camera: str) -> bool:
        """Return whether `image` accepts `half_size` for `camera`."""
        images = self.views[camera].images
        return isinstance(images, ReducibleStream) and images.is_reducible

    def image(self, camera: str, frame: int, *, half_size: bool = False) -> DecodedImage | None:
        """Decode one camera's image of a frame.

        Args:
            camera: The camera name.
            frame: The frame index.
            half_size: Whether to decode at half the width and height, which is faster. It needs
                `has_half_size_images`.

        Returns:
            The image, in the format that `CameraView` specifies. None if the take has no such
            camera, or the image is missing or corrupt.

        Raises:
            InputUnavailable: The image's file cannot be read at present.
        """
        if camera not in self.views or (index := int(self.image_indices[camera][frame])) < 0:
            return None
        images = self.views[camera].images
        read = cast(ReducibleStream, images).read_half_size if half_size else images.read
        try:
            return DecodedImage(self.read_sample(read, index))
        except UnreadableImage:
            logger.debug(
                "Cannot read frame %d of %s in %s", frame, camera, self.info.name, exc_info=True
            )
            return None

    def read_sample[Sample](self, read: Callable[[int], Sample], index: int) -> Sample:
        """Decode sample `index` with `read`, which is a method of one of the take's streams."""
        return read(index)


def estimate_period_ns(times_ns: IntArray) -> float:
    """Return the median interval of `times_ns`. With fewer than two samples, assume 30 Hz."""
    return float(np.median(np.diff(times_ns))) if len(times_ns) > 1 else 1e9 / 30
