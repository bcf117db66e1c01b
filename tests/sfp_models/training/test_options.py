"""Tests of how a total training time is divided among the stages."""

import math
from pathlib import Path

import pytest

from polarrig.errors import PolarrigError
from sfp_models.training import Options


@pytest.mark.parametrize(
    ("total_minutes", "arguments", "expected"),
    [
        (10, {}, (5, ("normals", "body"))),
        (10, {"stage": "normals"}, (10, ("normals",))),
        (10, {"normals_from": Path("run")}, (10, ("body",))),
        (None, {}, (None, ("normals", "body"))),
    ],
)
def test_total_minutes_are_divided_among_the_trained_stages(total_minutes, arguments, expected):
    options = Options.from_total_minutes(total_minutes, **arguments)
    assert (options.minutes, options.stages) == expected


def test_nan_minutes_are_rejected():
    with pytest.raises(PolarrigError, match="--minutes is not a number"):
        Options.from_total_minutes(math.nan)
