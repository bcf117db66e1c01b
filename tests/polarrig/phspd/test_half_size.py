"""A dataset's JPEG images at half size."""

import cv2
import numpy as np
import pytest

from polarrig.io.images import encode_image
from polarrig.phspd.layout import TakeFiles
from polarrig.phspd.views import open_dataset_views


@pytest.mark.parametrize("camera", ["polar", "color1"])
def test_a_half_size_image_is_the_mean_of_each_block_of_the_full_one(tmp_path, camera):
    files, rng = TakeFiles(tmp_path, "take"), np.random.default_rng(0)
    for path in [*files.list_image_paths("polar", 0)[:2], files.get_image_path("color1", 0)]:
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = cv2.resize(rng.integers(256, size=(3, 4, 3), dtype=np.uint8), (96, 64))
        path.write_bytes(encode_image(".jpg", pixels))
    images = open_dataset_views(files)[camera].images
    expected = cv2.resize(images.read(0), (48, 32), interpolation=cv2.INTER_AREA)
    assert images.is_reducible
    assert cv2.absdiff(images.read_half_size(0), expected).mean() < 1
