"""The PNG codec, against OpenCV's."""

import cv2
import numpy as np
import pytest

from polarrig.io.images import encode_image
from polarrig.io.png import decode_png, encode_png


@pytest.fixture(params=[np.uint8, np.uint16])
def image(request):
    return np.random.default_rng(0).integers(2**16, size=(97, 131)).astype(request.param)


def test_files_of_both_encoders_are_decoded_exactly(image):
    for data in (encode_png(image), encode_image(".png", image)):
        np.testing.assert_array_equal(decode_png(data), image, strict=True)


def test_other_and_damaged_files_are_left_to_a_general_decoder(image):
    data = encode_png(image)
    paeth = encode_image(".png", image, (cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_PAETH))
    color = encode_image(".png", cv2.merge([image] * 3))
    for other in (paeth, color, data[:-20], data[:500] + bytes(9) + data[509:], data[:8], b""):
        assert decode_png(other) is None


def test_color_image_is_decoded_exactly_by_opencv(image):
    color = cv2.merge([image, image // 2, image // 3])
    decoded = cv2.imdecode(np.frombuffer(encode_png(color), np.uint8), cv2.IMREAD_UNCHANGED)
    np.testing.assert_array_equal(decoded, color, strict=True)
