"""Tests of opening a study."""

import pytest

from polarrig.errors import PolarrigError
from polarrig.study import Study


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("version = 2\nadded_later = true", "from a newer polarrig"),
        ("[annotate]\nsmothing = false", "the nearest is 'smoothing'"),
        ("[subjects.ann]\nhairstyle = 1", "no setting 'hairstyle'; expected one of: gender, "),
        ("[capture.nodes.kinect4]", "capture.nodes.kinect4: 'sensor' is missing"),
        ("smoothing = false", r"'smoothing' belongs under \[annotate\]"),
        ("[subjects]\nwithdrawn = true", "subjects.withdrawn: Input should be a valid dict"),
        ("[annotate]\nwithdrawn = true", r"belongs under \[subjects.NAME\]"),
        ("[capture]\ngain_db = 1", r"belongs under \[capture.nodes.NAME\]"),
        ("[subjects.ann]\ncalibration = 'v2'", "'calibration' belongs at the top"),
        (r'body_model = "C:\Users\ann"', "in a path write /"),
        pytest.param("#" * 2**20 + "\n", "over the limit of 1 MB", id="large"),
    ],
)
def test_invalid_settings_raise_an_error_that_names_the_cause(tmp_path, text, expected_message):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(PolarrigError, match=expected_message):
        Study.open(tmp_path)
