"""A sequence of timestamped poses."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from polarrig.utils.arrays import FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class Motion:
    """SMPL poses and translations over time. Indexing selects frames."""

    times_s: FloatArray
    """Shape (frames,), increasing."""
    poses: FloatArray
    """SMPL rotation vectors, shape (frames, 24, 3). The first is in the world frame."""
    translations: FloatArray
    """SMPL translations in metres, shape (frames, 3)."""

    def __len__(self) -> int:
        return len(self.times_s)

    def __getitem__(self, frames: IntArray | slice) -> Motion:
        return Motion(self.times_s[frames], self.poses[frames], self.translations[frames])

    def resample(self, times_s: FloatArray) -> Motion:
        """Interpolate the motion at `times_s`, holding the first and last poses outside its range.

        Rotations are interpolated spherically, and translations linearly.
        """
        fractional_indices = np.interp(times_s, self.times_s, np.arange(len(self)))
        before = fractional_indices.astype(int)
        after = np.minimum(before + 1, len(self) - 1)
        fraction = (fractional_indices - before)[:, None]
        start, end = (Rotation.from_rotvec(self.poses[i].reshape(-1, 3)) for i in (before, after))
        rotvecs = (start.inv() * end).as_rotvec().reshape(len(before), -1, 3) * fraction[:, None]
        poses = (start * Rotation.from_rotvec(rotvecs.reshape(-1, 3))).as_rotvec()
        translations = (1 - fraction) * self.translations[before]
        translations = translations + fraction * self.translations[after]
        return Motion(np.asarray(times_s), poses.reshape(rotvecs.shape), translations)
