"""Counting dropped frames from timestamps."""

from functools import partial

import numpy as np
import pytest

from capture.storage.statistics import count_missing_frames
from capture.sync.phase import FREE_RUNNING_PERIOD_NS
from tests.capture.helpers import EPOCH_NS, MILLISECOND_NS, SECOND_NS


@pytest.mark.parametrize("fps", [29.97, 30.0, 30.03])
@pytest.mark.parametrize("seed", range(5))
def test_missing_frames_are_counted_and_late_frames_are_not(fps, seed):
    rng = np.random.default_rng(seed)
    elapsed_ns = (np.arange(3000) + rng.uniform()) * 1e9 / fps
    stop_ns = EPOCH_NS + round(elapsed_ns[-1]) + 20 * MILLISECOND_NS
    elapsed_ns[5:-5] += rng.uniform(0, 30 * MILLISECOND_NS, 2990) * (rng.random(2990) < 0.05)
    times_ns = EPOCH_NS + elapsed_ns.astype(int)
    dropped_indices = {*rng.integers(10, 2990, 20).tolist(), *range(1000, 1040)}
    count_frames = partial(
        count_missing_frames, start_ns=EPOCH_NS, stop_ns=stop_ns, period_ns=FREE_RUNNING_PERIOD_NS
    )
    assert count_frames(times_ns) == 0
    assert count_frames(np.delete(times_ns, list(dropped_indices))) == len(dropped_indices)
    assert count_frames(times_ns[30:-60]) in (88, 89, 90)
    assert count_frames(times_ns[:0], stop_ns=EPOCH_NS + SECOND_NS) == 30
