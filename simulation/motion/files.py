"""Reading and validation of motion files in any supported format."""

import logging
from pathlib import Path

import numpy as np

from polarrig.errors import PolarrigError
from simulation.motion.amass import read_amass
from simulation.motion.bvh import read_bvh
from simulation.motion.clip import MotionClip

logger = logging.getLogger(__name__)

_READERS_BY_SUFFIX = {".bvh": read_bvh, ".npz": read_amass}
_MIN_FRAME_INTERVAL_S, _MAX_FRAME_INTERVAL_S = 1e-4, 1


def read_motion(path: Path | str) -> MotionClip:
    """Read a BVH file or an AMASS `.npz` file.

    Raises:
        PolarrigError: `path` does not exist, or holds no valid motion of one person.
    """
    path = Path(path)
    if not path.is_file():
        raise PolarrigError(f"There is no motion file {path}. Check the path.")
    try:
        reader = _READERS_BY_SUFFIX.get(path.suffix.lower())
        if reader is None:
            expected = " or ".join(_READERS_BY_SUFFIX)
            raise ValueError(f"its suffix is {path.suffix!r}; expected {expected}")
        clip = reader(path)
        _validate_clip(clip)
    except (ValueError, TypeError) as error:
        raise PolarrigError(
            f"{path} cannot be used as a motion: {error}. Pass a BVH file of one person, or an "
            "AMASS file with poses, trans and mocap_framerate."
        ) from error
    logger.info("Read %d frames of motion from %s", len(clip.times_s), path)
    return clip


def _validate_clip(clip: MotionClip) -> None:
    intervals_s = np.diff(clip.times_s)
    if not len(intervals_s):
        raise ValueError(f"its frame count is {len(clip.times_s)}; expected at least 2")
    min_s, median_s = intervals_s.min(), np.median(intervals_s)
    if not (min_s > 0 and _MIN_FRAME_INTERVAL_S < median_s <= _MAX_FRAME_INTERVAL_S):
        raise ValueError(
            f"its frame intervals have a minimum of {min_s:g} s and a median of {median_s:g} s; "
            "expected frames in order, at 1 to 10,000 per second"
        )
    if not (np.isfinite(clip.poses).all() and np.isfinite(clip.root_trajectory).all()):
        raise ValueError("its poses or translations have values that are not finite")
