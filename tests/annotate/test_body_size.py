"""The refusal of heights that no person has, or that the body model cannot fit."""

from dataclasses import replace

import numpy as np
import pytest

from annotate.quality.body_size import require_supported_height
from fitting.model_files import load_body_model
from polarrig.errors import PolarrigError

ADULT_TORSO_LENGTHS_M = np.array([0.49, 0.5, np.nan, 0.52])


@pytest.mark.parametrize("factor", [0.001, 0.1, 0.3048, 3.28, 100, 1000])
def test_a_wrong_unit_is_named(factor):
    with pytest.raises(PolarrigError, match="wrong unit"):
        require_supported_height(factor * ADULT_TORSO_LENGTHS_M, load_body_model())


def test_a_small_child_is_refused_for_the_body_model_and_accepted_with_another():
    model, torso_lengths_m = load_body_model(), 0.47 * ADULT_TORSO_LENGTHS_M
    with pytest.raises(PolarrigError, match=r"0\.8 m tall.*child.*--body-model") as error:
        require_supported_height(torso_lengths_m, model)
    assert "unit" not in str(error.value)
    require_supported_height(torso_lengths_m, replace(model, template=0.6 * model.template))
    require_supported_height(0.65 * ADULT_TORSO_LENGTHS_M, model)
