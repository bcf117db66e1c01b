"""Tests of the sample codecs of recordings."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from polarrig.io.codecs import decode_lossless, encode_lossless

SIDE_LENGTHS = st.integers(1, 9)
IMAGES = arrays(
    st.sampled_from([np.uint8, np.uint16]),
    st.tuples(SIDE_LENGTHS, SIDE_LENGTHS) | st.tuples(SIDE_LENGTHS, SIDE_LENGTHS, st.just(4)),
)


@settings(derandomize=True, deadline=None)
@given(IMAGES, st.sampled_from([1, 2]))
def test_lossless_codec_round_trips_any_image(image, lag):
    noncontiguous_image = image[:, ::-1]
    decoded = decode_lossless(memoryview(encode_lossless(noncontiguous_image, lag)))
    assert decoded.dtype == image.dtype
    assert np.array_equal(decoded, noncontiguous_image)
