"""The recorded images and posed bodies from which a chunk's files are computed."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from annotate.export.dataset.pinholes import load_pinhole_views
from annotate.export.take import ExportTake
from annotate.labels import Labels
from annotate.pipeline.stages.body_shape import load_subject_model
from annotate.reconstruction.world import find_take_floor
from fitting.model.body import PosedBody, ShapedBody
from fitting.model.motion import Motion
from polarrig.geometry.camera import Camera
from polarrig.utils.arrays import FloatArray, ImageArray, IntArray

_FRAMES_PER_BATCH = 25
_SUPPORT_MARGIN = 2
"""The number of labels needed beyond each end of a chunk to interpolate at exposure times."""


def find_support_frames(labels: Labels, frames: range) -> IntArray:
    """Return the labelled frames from which the poses at `frames` are interpolated."""
    labelled_frames = np.flatnonzero(labels.labelled)
    start, stop = np.searchsorted(labelled_frames, [frames.start, frames.stop])
    return labelled_frames[max(start - _SUPPORT_MARGIN, 0) : stop + _SUPPORT_MARGIN]


class ChunkInputs:
    """Loads a chunk's images and bodies, caching what both its images and its labels need.

    Attributes:
        frames: The chunk's frames.
        labels: The whole take's labels.
        loaded_take: The take's recordings.
        views: The exported cameras, starting with the polarization camera.
    """

    def __init__(self, take: ExportTake, frames: range) -> None:
        self.frames = frames
        self.labels = take.labels
        self.loaded_take = take.handle.loaded
        self.views = load_pinhole_views(take.handle.study, take.handle.info)
        self._handle = take.handle
        self._support_frames = find_support_frames(self.labels, frames)
        self._others = [ChunkInputs(other, frames) for other in take.other_people]
        self._bodies_by_camera: dict[str | None, PosedBody] = {}
        self._frame_bodies: dict[str | None, tuple[int, PosedBody]] = {}
        self._depth_images: dict[tuple[Camera, int], ImageArray] = {}

    def read_pixels(self, camera: Camera, frame: int) -> ImageArray | None:
        """Return a source camera's recorded image, or None if it is missing."""
        if (camera, frame) in self._depth_images:
            return self._depth_images[camera, frame]
        if (image := self.loaded_take.image(camera.name, frame)) is None:
            return None
        if camera.kind == "depth":
            self._depth_images[camera, frame] = image.pixels
        return image.pixels

    def iterate_batches(self) -> Iterator[range]:
        """Yield the frames in short ranges. Depth images stay cached for the length of each."""
        for start in range(0, len(self.frames), _FRAMES_PER_BATCH):
            yield self.frames[start : start + _FRAMES_PER_BATCH]
            self._depth_images.clear()

    def read_depths_m(self, frame: int) -> dict[Camera, FloatArray]:
        """Return the corrected depth image of each source camera that has one for `frame`."""
        cameras = (view.source_camera for view in self.views if view.source_camera.kind == "depth")
        return {
            camera: camera.depth_m(pixels)
            for camera in cameras
            if (pixels := self.read_pixels(camera, frame)) is not None
        }

    def get_posed_body(self, frame: int, camera: Camera | None = None) -> PosedBody:
        """Return the body at the frame's time, or at a source `camera`'s exposure of the frame."""
        name = camera.name if camera and camera.name in self.loaded_take.views else None
        if name not in self._bodies_by_camera:
            self._bodies_by_camera[name] = self._pose_all_frames(name)
        if self._frame_bodies.get(name, (None,))[0] != frame:
            body = self._bodies_by_camera[name].select_pose(self.frames.index(frame))
            self._frame_bodies[name] = frame, body  # It caches its vertices.
        return self._frame_bodies[name][1]

    def get_other_bodies(self, frame: int, camera: Camera | None = None) -> list[PosedBody]:
        """Return `get_posed_body` of each other person who has a label in `frame`."""
        labelled = (other for other in self._others if other.labels.labelled[frame])
        return [other.get_posed_body(frame, camera) for other in labelled]

    @cached_property
    def shaped_body(self) -> ShapedBody:
        model = load_subject_model(self._handle.study, self._handle.subject)
        return model.with_shape(self.labels.betas)

    @cached_property
    def floor(self) -> FloatArray | None:
        """The calibrated floor plane, or else the one in the chunk's first depth images."""
        joints = self.labels.joints[self._support_frames]
        return find_take_floor(self.loaded_take, np.array(self.frames), joints)

    def _pose_all_frames(self, camera_name: str | None) -> PosedBody:
        take, labels, support_frames = self.loaded_take, self.labels, self._support_frames
        motion = Motion(
            take.get_times_s(support_frames),
            labels.poses[support_frames],
            labels.translations[support_frames],
        ).resample(take.get_times_s(np.array(self.frames), camera_name))
        return self.shaped_body.with_pose(motion.poses, motion.translations)
