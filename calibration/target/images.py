"""Access to the images of a take in which a camera shows the board."""

import cv2

from polarrig import polarization
from polarrig.take import CameraView, SampleStream
from polarrig.utils.arrays import ImageArray


def get_board_stream(view: CameraView) -> SampleStream[ImageArray]:
    """Return the stream that shows the board, which for a depth camera is the infrared one."""
    return view.infrared or view.images


def read_gray_image(view: CameraView, index: int) -> ImageArray:
    """Read one image of `get_board_stream(view)` as a single channel.

    Raises:
        UnreadableImage: If the image is missing or corrupt.
    """
    image = get_board_stream(view).read(index)
    if view.kind == "polarization":
        return polarization.convert_to_grayscale(image)
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if view.kind == "color" else image
