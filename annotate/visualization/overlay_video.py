"""The overlay video: the fitted body over a grid of a take's views."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import av
import cv2
import numpy as np

from annotate.export.dataset.face_blur import blur_faces
from annotate.export.dataset.head_detection import IncrementalPersonDetector
from annotate.labels import DiscardReason, Labels, load_labels
from annotate.storage.takes import TakeHandle
from annotate.visualization.overlay import (
    convert_to_display_image,
    draw_body,
    get_person_color,
    pose_body_at_time,
)
from fitting.model.body import PosedBody
from fitting.model.motion import Motion
from fitting.model_files import load_body_model
from polarrig.geometry.camera import Camera
from polarrig.io.video_writer import write_video
from polarrig.polarization import split_mosaic
from polarrig.skeleton import SmplJoint
from polarrig.study import Study
from polarrig.utils.arrays import ImageArray
from polarrig.utils.progress import show_progress_bar

logger = logging.getLogger(__name__)

_DEFAULT_VIEW_HEIGHT_PX = 480
_ASPECT_RATIO = 16 / 9
_CAPTION_HEIGHT_FRACTION = 1 / 32
_BLURRED_COMMENT = "polarrig: faces blurred"


class OverlayVideo:
    """Renders `labels` over all polarization and color views of a take.

    Args:
        handle: The take.
        labels: The labels to draw by person number, which is None for a take's only subject. A
            discarded frame shows its reason instead.
        view_height_px: The height of each view. None selects the default.
        blur: Whether to blur faces. The frames must then be rendered in order.
    """

    def __init__(
        self,
        handle: TakeHandle,
        labels: Mapping[int | None, Labels],
        view_height_px: int | None = None,
        blur: bool = False,
    ) -> None:
        self._take = take = handle.loaded
        self._labels = labels
        self._blur, times_s = blur, take.get_times_s(np.arange(len(take)))
        self._people = {
            person: (
                load_body_model(handle.study.settings.body_model, each.gender).with_shape(
                    each.betas
                ),
                Motion(times_s, each.poses, each.translations),
            )
            for person, each in self._labels.items()
        }
        cameras = (*take.get_cameras("polarization"), *take.get_cameras("color"))
        height_px = (view_height_px or _DEFAULT_VIEW_HEIGHT_PX) // 2 * 2  # H.264 needs even sizes.
        self._scaled_cameras = {
            camera: camera.with_scale(height_px / camera.size[1]) for camera in cameras
        }
        self._detectors = {camera: IncrementalPersonDetector() for camera in cameras}

    def write_video(self, path: Path, frames: Iterable[int]) -> None:
        """Atomically write `frames` as an MP4 file."""
        logger.info("Writing the overlay video of %s to %s", self._take.info.name, path)
        images = (_tile_images(self.render_views(frame)) for frame in frames)
        write_video(path, images, self._take.fps, _BLURRED_COMMENT if self._blur else "")

    def render_views(self, frame: int) -> list[ImageArray]:
        """Return each camera's captioned BGR view of `frame`. A missing image is black."""
        images, views = self._read_images(frame), []
        for camera, scaled_camera in self._scaled_cameras.items():
            if camera in images:
                view = convert_to_display_image(images[camera], scaled_camera)
            else:
                view = np.zeros((*scaled_camera.size[::-1], 3), np.uint8)
            bodies = self._pose_bodies(frame, camera.name)
            for person, body in bodies.items():
                others = [other for other in bodies.values() if other is not body]
                draw_body(view, scaled_camera, body, get_person_color(person), others)
            for person, body in bodies.items():
                _draw_person_number(view, scaled_camera, body, person)
            caption = [f"{camera.name}, frame {frame}"]
            if camera not in images:
                caption.append("No image")
            _draw_caption(view, caption + self._describe_discards(frame))
            views.append(view)
        return views

    def _read_images(self, frame: int) -> dict[Camera, ImageArray]:
        images = {}
        for camera, scaled_camera in self._scaled_cameras.items():
            is_reduced = 2 * scaled_camera.size[1] <= camera.size[1] and not self._blur
            half_size = is_reduced and self._take.has_half_size_images(camera.name)
            if image := self._take.image(camera.name, frame, half_size=half_size):
                is_color = camera.kind == "color"
                images[camera] = image.pixels if is_color else split_mosaic(image.pixels)
        if not self._blur:
            return images
        bodies = [] if self._describe_discards(frame) else [*self._pose_bodies(frame).values()]
        return blur_faces(images, next(iter(bodies), None), self._detectors, bodies[1:])

    def _describe_discards(self, frame: int) -> list[str]:
        """Return a line for each label that is lacking. One of several people may be absent."""
        return [
            f"No label{f' for person {person}' if person else ''}: {reason}"
            for person, labels in self._labels.items()
            if (reason := labels.discards[frame])
            and not (person and reason == DiscardReason.NO_SUBJECT)
        ]

    def _pose_bodies(
        self, frame: int, camera_name: str | None = None
    ) -> dict[int | None, PosedBody]:
        time_s = self._take.get_times_s(np.array([frame]), camera_name)
        return {
            person: posed_body
            for person, (body, motion) in self._people.items()
            if (posed_body := pose_body_at_time(body, motion, frame, time_s))
        }


def write_overlay_video(study: Study, name: str, path: Path) -> None:
    """Write an MP4 of all stored labels of the take `name`, including the flagged ones.

    Raises:
        PolarrigError: The take has no labels, or cannot be opened.
    """
    handle, labels = TakeHandle.from_name(study, name), load_labels(study, name)
    OverlayVideo(handle, {None: labels}).write_video(path, _track_frames(len(labels.times_ns)))


def _track_frames(frame_count: int) -> Iterator[int]:
    with show_progress_bar("Drawing overlays", frame_count) as advance_progress:
        for frame in range(frame_count):
            yield frame
            advance_progress(1)


def is_video_blurred(path: Path) -> bool:
    """Return whether `path` is a readable video that `OverlayVideo` wrote with faces blurred."""
    try:
        with av.open(str(path)) as video:
            return video.metadata.get("comment") == _BLURRED_COMMENT
    except av.FFmpegError:
        logger.debug("Cannot read the metadata of %s", path, exc_info=True)
        return False


def _draw_person_number(
    image: ImageArray, camera: Camera, body: PosedBody, person: int | None
) -> None:
    pixel = camera.project(body.joints[SmplJoint.NECK])
    if person and camera.contains_pixels(pixel):
        font, origin = cv2.FONT_HERSHEY_SIMPLEX, pixel.astype(int).tolist()
        scale = cv2.getFontScaleFromHeight(font, round(2 * len(image) * _CAPTION_HEIGHT_FRACTION))
        for color, thickness in (((0, 0, 0), 5), ((255, 255, 255), 2)):
            cv2.putText(image, str(person), origin, font, scale, color, thickness, cv2.LINE_AA)


def _draw_caption(image: ImageArray, lines: Sequence[str]) -> None:
    """Draw white `lines` on black in the top left corner of a BGR image."""
    font, height_px = cv2.FONT_HERSHEY_SIMPLEX, round(len(image) * _CAPTION_HEIGHT_FRACTION)
    margin_px = height_px // 3
    unit_width_px = max(cv2.getTextSize(line, font, 1, 1)[0][0] for line in lines)
    fitting_scale = (image.shape[1] - 2 * margin_px) / unit_width_px
    scale = min(cv2.getFontScaleFromHeight(font, height_px), fitting_scale)
    line_height_px = height_px + 2 * margin_px
    for index, line in enumerate(lines):
        (width_px, _), _ = cv2.getTextSize(line, font, scale, 1)
        top = index * line_height_px
        image[top : top + line_height_px, : width_px + 2 * margin_px] = 0
        origin = margin_px, top + margin_px + height_px - 1
        cv2.putText(image, line, origin, font, scale, (255, 255, 255), 1, cv2.LINE_AA)


def _tile_images(images: Sequence[ImageArray]) -> ImageArray:
    """Arrange images of equal height in a grid of about 16:9, with the even width H.264 needs."""
    height, width = images[0].shape[0], max(image.shape[1] for image in images)
    width += width % 2
    ideal_column_count = round(np.sqrt(_ASPECT_RATIO * len(images) * height / width))
    column_count = min(len(images), ideal_column_count or 1)
    row_count = -(-len(images) // column_count)
    grid = np.zeros((row_count * height, column_count * width, 3), np.uint8)
    for index, image in enumerate(images):
        row, column = divmod(index, column_count)
        top, left = row * height, column * width + (width - image.shape[1]) // 2
        grid[top : top + height, left : left + image.shape[1]] = image
    return grid
