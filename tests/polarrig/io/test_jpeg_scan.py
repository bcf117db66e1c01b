"""The check of a JPEG file's symbols, against a real decoder."""

import cv2
import numpy as np
import pytest
import simplejpeg

from polarrig.io.images import encode_image
from polarrig.io.jpeg_scan import find_intact_baseline_jpegs, find_regular_jpegs

SIZE = (150, 93)
QUALITY, SAMPLING = cv2.IMWRITE_JPEG_QUALITY, cv2.IMWRITE_JPEG_SAMPLING_FACTOR


def encode_noise(options, sigma=4, channel_count=3):
    pixels = np.random.default_rng(0).normal(120, sigma, (*SIZE[::-1], channel_count))
    return encode_image(".jpg", pixels.clip(0, 255).astype(np.uint8), options)


@pytest.mark.parametrize(
    "data",
    [
        encode_noise((QUALITY, 95)),
        encode_noise((QUALITY, 95), channel_count=1),
        encode_noise((QUALITY, 100, SAMPLING, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444), sigma=90),
        encode_noise((QUALITY, 70, SAMPLING, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_422), sigma=20),
        encode_noise((cv2.IMWRITE_JPEG_OPTIMIZE, 1)),
    ],
    ids=["420", "gray", "full-blocks", "422", "optimized"],
)
def test_no_file_is_accepted_in_which_a_decoder_finds_damage(data):
    assert find_intact_baseline_jpegs([data], SIZE[::-1]) == [False]
    rng, corrupt_count = np.random.default_rng(1), 0
    for offset in [*rng.integers(700, size=15), *rng.integers(700, len(data), size=85)]:
        damaged = data[:offset] + rng.bytes(rng.integers(3)) + data[offset + rng.integers(1, 3) :]
        try:
            simplejpeg.decode_jpeg(damaged, strict=True)
        except ValueError:
            corrupt_count += 1
            assert find_intact_baseline_jpegs([data, damaged, data], SIZE) == [True, False, True]
    assert corrupt_count > 10


@pytest.mark.parametrize("option", [cv2.IMWRITE_JPEG_PROGRESSIVE, cv2.IMWRITE_JPEG_RST_INTERVAL])
def test_other_kinds_of_file_are_left_to_the_decoder(option):
    data = encode_noise((option, 1))
    assert find_intact_baseline_jpegs([data], SIZE) == [False]
    assert find_regular_jpegs([data, data[:-900] + data[-700:], b""], SIZE) == [True, False, False]
