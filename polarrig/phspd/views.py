"""Read a dataset's images and timestamps, and expose them as the camera views of a take."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from polarrig.errors import PolarrigError, UnreadableImage, make_missing_footage_error
from polarrig.io.footage import compute_frame_times_ns
from polarrig.io.images import MAX_IMAGE_BYTES, read_image
from polarrig.io.jpeg import is_plausible_jpeg
from polarrig.phspd.layout import DEFAULT_FPS, POLAR_CAMERA, TakeFiles, get_camera_kind
from polarrig.take import CameraView, PhspdSource, TakeInfo
from polarrig.utils.arrays import ImageArray, IntArray
from polarrig.utils.files import open_input_file, read_text

NO_IMAGE = -(2**63)
"""The sentinel timestamp of a frame for which a camera has no image."""
_MAX_TIMES_BYTES = 2**28


@dataclass(frozen=True, eq=False)
class DatasetImageStream:
    """One camera's distinct images in a dataset, as a `SampleStream`."""

    files: TakeFiles
    camera: str
    frames: IntArray
    """The frame number under which each image is stored."""
    times_ns: IntArray

    def read(self, index: int, color_flags: int = cv2.IMREAD_COLOR) -> ImageArray:
        if not self._directory.is_dir():
            raise make_missing_footage_error(self._directory)
        return read_camera_image(self.files, self.camera, int(self.frames[index]), color_flags)

    @cached_property
    def _directory(self) -> Path:
        return self.files.get_image_directory(self.camera)

    @cached_property
    def is_reducible(self) -> bool:
        """Whether the images are JPEG files."""
        if self.camera == POLAR_CAMERA:
            return not self.files.has_lossless_images
        return get_camera_kind(self.camera) == "color"

    def read_half_size(self, index: int) -> ImageArray:
        return self.read(index, cv2.IMREAD_REDUCED_COLOR_2)

    def is_plausible(self, index: int) -> bool:
        """Implement `ScreenableStream` for a color camera. Other cameras' images need decoding."""
        if get_camera_kind(self.camera) != "color":
            return False
        try:
            with open_input_file(self.list_paths(index)[0], MAX_IMAGE_BYTES) as file:
                return is_plausible_jpeg(file.read())
        except PolarrigError:
            return False

    def list_paths(self, index: int) -> list[Path]:
        """Return `TakeFiles.list_image_paths` of image `index`."""
        return self.files.list_image_paths(self.camera, int(self.frames[index]))


def open_phspd_views(info: TakeInfo) -> dict[str, CameraView]:
    """Open the views of a study's take whose source is a `PhspdSource`."""
    assert isinstance(info.source, PhspdSource)
    return open_dataset_views(TakeFiles(Path(info.source.dataset), info.name), info.source.fps)


def open_dataset_views(files: TakeFiles, fps: float = DEFAULT_FPS) -> dict[str, CameraView]:
    """Open a view for each camera of a dataset's take.

    Args:
        files: The take's paths.
        fps: The frame rate to assume if the take has no `times.txt`.

    Raises:
        PolarrigError: The take has no image directories, or its `times.txt` is malformed.
    """
    if not (cameras := files.find_cameras()):
        raise make_missing_footage_error(files.get_image_directory(POLAR_CAMERA))
    if files.times_path.exists():
        times_ns = read_times(files)
    else:
        frame_times_ns = compute_frame_times_ns(np.arange(files.count_frames()), fps)
        times_ns = dict.fromkeys(cameras, frame_times_ns)
    views = {}
    for camera in cameras:
        if camera in times_ns:
            # A camera that is slower than the polarization camera repeats an image across frames.
            unique_times_ns, frames = np.unique(times_ns[camera], return_index=True)
            valid = unique_times_ns != NO_IMAGE
            images = DatasetImageStream(files, camera, frames[valid], unique_times_ns[valid])
            views[camera] = CameraView(get_camera_kind(camera), images)
    return views


def read_times(files: TakeFiles) -> dict[str, IntArray]:
    """Read each camera's exposure time for each frame, in nanoseconds or as `NO_IMAGE`.

    Raises:
        PolarrigError: `times.txt` is missing or malformed.
    """
    try:
        header, *lines = read_text(files.times_path, max_bytes=_MAX_TIMES_BYTES).splitlines()
        rows = [[NO_IMAGE if cell == "-" else int(cell) for cell in line.split()] for line in lines]
        return dict(zip(header.split()[1:], np.array(rows, np.int64).T[1:], strict=True))
    except ValueError as error:
        raise PolarrigError(
            f"{files.times_path} is damaged: expected a header, then a frame number and one "
            "timestamp per camera on each line. Copy the dataset again."
        ) from error


def read_camera_image(
    files: TakeFiles, camera: str, frame: int, color_flags: int = cv2.IMREAD_COLOR
) -> ImageArray:
    """Read an unmirrored image: BGR, depth in millimetres, or (height, width, 4) channels.

    `color_flags` are OpenCV's flags for the JPEG files.

    Raises:
        UnreadableImage: The image is missing, corrupt or blank.
    """
    path, kind = files.get_image_path(camera, frame), get_camera_kind(camera)
    if kind != "polarization":
        pixels = read_image(path, color_flags if kind == "color" else cv2.IMREAD_ANYDEPTH)
        cv2.flip(pixels, 1, pixels)
    elif (lossless_path := files.get_polar_lossless_path(frame)).exists():
        # The PNG stacks the four channels vertically.
        stacked = read_image(lossless_path, cv2.IMREAD_ANYDEPTH)
        pixels = cv2.merge(np.split(stacked[: len(stacked) // 4 * 4], 4))
    else:
        pixels = read_polar_jpegs(files, frame, color_flags)
    if is_blank(pixels):
        raise UnreadableImage(f"{path} is blank: {camera} recorded no image of frame {frame}.")
    return pixels


def is_blank(pixels: ImageArray) -> bool:
    """Return whether all pixels are 0, which is how the layout stores a missing image."""
    # A subsample of the rows is enough to accept almost every real image.
    return not (pixels[::64].any() or pixels.any())


def read_polar_jpegs(files: TakeFiles, frame: int, flags: int = cv2.IMREAD_COLOR) -> ImageArray:
    """Read the polarization channels (height, width, 4) from a frame's two JPEGs.

    Raises:
        UnreadableImage: A JPEG is missing or corrupt, or their sizes differ.
    """
    paths = files.get_image_path(POLAR_CAMERA, frame), files.get_polar_90_135_path(frame)
    first, second = (read_image(path, flags) for path in paths)
    if first.shape != second.shape:
        raise UnreadableImage(
            f"{paths[1]} has shape {second.shape}; expected {first.shape}, as in "
            f"{paths[0].name}. Copy both again."
        )
    return cv2.merge([*cv2.split(first)[:2], *cv2.split(second)[:2]])
