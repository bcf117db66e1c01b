"""The error of the up direction that is estimated from the subject alone, without depth."""

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.common import list_cmu_motions, print_metric
from polarrig.geometry.camera import transform_cameras
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.geometry.vertical import estimate_up
from simulation.motion.files import read_motion
from simulation.motion.placement import place_clip_on_stage
from simulation.scene.subject import generate_subject
from simulation.sensors.rig import build_phspd_rig

TRIALS_PER_CLIP = 10
DURATION_S = 3
JOINT_NOISE_M = 0.012


def benchmark_up_direction() -> None:
    """Estimate up for each test clip, in a Z-up world and in a randomly rotated one."""
    rng, cameras = np.random.default_rng(1), build_phspd_rig(color_only=True).cameras
    errors_deg, unchanged = [], []
    for seed, path in enumerate(list_cmu_motions("test")):
        clip, body = read_motion(path), generate_subject(seed).body
        for _ in range(TRIALS_PER_CLIP):
            motion = place_clip_on_stage(clip, body, DURATION_S, rng)
            joints = body.with_pose(motion.poses[::4], motion.translations[::4]).joints
            joints = joints + rng.normal(0, JOINT_NOISE_M, (24, 3))
            unchanged.append(estimate_up(joints, cameras)[2] == 1)
            rotation = Rotation.random(rng=rng).as_matrix()
            rotated_cameras = transform_cameras(
                cameras, make_rigid_transform(rotation.T, np.zeros(3))
            )
            up = estimate_up(joints @ rotation, rotated_cameras)
            errors_deg.append(np.degrees(np.arccos(min(up @ rotation[2], 1))))
    errors = f"{np.median(errors_deg):.1f}, {max(errors_deg):.1f}"
    print_metric("Median and largest error in a rotated world, degrees", errors, "under 10")
    print_metric("Z-up worlds left unchanged", f"{sum(unchanged)} of {len(unchanged)}", "all")


if __name__ == "__main__":
    benchmark_up_direction()
