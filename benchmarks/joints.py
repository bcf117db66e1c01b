"""The CPU time and error of fitting to simulated joints, against smplx with Adam.

Both methods get the same noisy BODY_25 joints of real test motions, the true shape and the same
pose prior.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from smplx.lbs import batch_rodrigues, lbs
from threadpoolctl import threadpool_limits

from benchmarks.common import list_cmu_motions, print_metric
from fitting.fitter import BodyFitter
from fitting.model.clothed_body import ClothedBody
from fitting.model.markers import KEYPOINT_MARKERS
from fitting.model.motion import Motion
from fitting.model_files import load_body_model
from fitting.observations import JointTrack, Observations
from polarrig.skeleton import SMPL_PARENTS
from polarrig.utils.arrays import FloatArray
from simulation.motion.files import read_motion
from simulation.motion.placement import place_clip_on_stage

NOISE_STD_M = 0.015
FRAME_COUNT = 100

type FitProblem = tuple[BodyFitter, Observations, FloatArray]
"""A fitter with the true shape, the noisy observations and the true joints."""


def convert_to_tensor(array: FloatArray) -> torch.Tensor:
    return torch.tensor(array, dtype=torch.float32)


def fit_with_adam(fitter: BodyFitter, observations: Observations, step_count: int) -> Motion:
    """Run the usual baseline at its best: batched, smoothed and with polarrig's initialization."""
    initial_motion = fitter.initialize_pose(observations)
    model, is_used = fitter.clothed_body.model, KEYPOINT_MARKERS.is_used
    pose_dirs = np.zeros((207, model.template.size))
    model_arrays = model.template, model.shape_dirs, pose_dirs, model.joint_regressor
    model_tensors = [
        *map(convert_to_tensor, model_arrays),
        torch.tensor(SMPL_PARENTS),
        convert_to_tensor(model.skin_weights),
    ]
    poses = convert_to_tensor(initial_motion.poses).requires_grad_()
    translations = convert_to_tensor(initial_motion.translations).requires_grad_()
    betas = convert_to_tensor(fitter.clothed_body.betas).expand(len(initial_motion), -1)
    observed_markers = convert_to_tensor(observations.joint_tracks[0].positions[:, is_used])
    marker_offsets = convert_to_tensor(KEYPOINT_MARKERS.offsets[is_used])[..., None]
    bones = KEYPOINT_MARKERS.bones[is_used]
    prior_mean = convert_to_tensor(fitter.prior.mean)
    prior_precision = convert_to_tensor(fitter.prior.precision)
    optimizer = torch.optim.Adam([poses, translations], 0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for _ in range(step_count):
        local_rotations = batch_rodrigues(poses.reshape(-1, 3)).reshape(-1, 24, 3, 3)
        _, joints = lbs(betas, local_rotations, *model_tensors, pose2rot=False)
        joints = joints + translations[:, None]
        rotations = [local_rotations[:, 0]]
        for joint in range(1, 24):
            rotations.append(rotations[SMPL_PARENTS[joint]] @ local_rotations[:, joint])
        markers = joints[:, bones] + (torch.stack(rotations, 1)[:, bones] @ marker_offsets)[..., 0]
        pose_deviations = poses[:, 1:].flatten(1) - prior_mean
        data_loss = ((markers - observed_markers) / NOISE_STD_M).square().sum()
        prior_loss = (pose_deviations @ prior_precision * pose_deviations).sum()
        smoothness_loss = (joints.diff(n=2, dim=0) / 0.02).square().sum()
        optimizer.zero_grad()
        (data_loss + prior_loss + smoothness_loss).backward()
        optimizer.step()
        scheduler.step()
    return Motion(
        initial_motion.times_s, poses.detach().double().numpy(), translations.detach().numpy()
    )


def evaluate_fit(
    fit: Callable[[BodyFitter, Observations], Motion], problems: Sequence[FitProblem]
) -> tuple[float, float]:
    """Return the CPU time per frame in milliseconds, and the mean joint error in millimetres."""
    cpu_s, errors_m = 0.0, []
    for fitter, observations, true_joints in problems:
        start_s = time.process_time()
        motion = fit(fitter, observations)
        cpu_s += time.process_time() - start_s
        joints = fitter.clothed_body.shaped_body.with_pose(motion.poses, motion.translations).joints
        errors_m.extend(np.linalg.norm(joints - true_joints, axis=-1))
    return 1000 * cpu_s / len(errors_m), 1000 * float(np.mean(errors_m))


def generate_problems() -> list[FitProblem]:
    rng, problems = np.random.default_rng(2027), []
    for path in list_cmu_motions("test")[::2]:
        clothed_body = ClothedBody(load_body_model(), rng.normal(size=10), np.zeros(24))
        motion = place_clip_on_stage(read_motion(path), clothed_body.shaped_body, 4, rng)
        motion = motion.resample(np.arange(FRAME_COUNT) / 30)
        true_body = clothed_body.shaped_body.with_pose(motion.poses, motion.translations)
        markers = KEYPOINT_MARKERS.skinned_points.compute_positions(true_body)
        markers = markers + rng.normal(0, NOISE_STD_M, markers.shape)
        track = JointTrack("openpose", markers, np.full(markers.shape[:2], NOISE_STD_M))
        observations = Observations(motion.times_s, (track,))
        problems.append((BodyFitter(clothed_body), observations, true_body.joints))
    return problems


def main() -> None:
    problems = generate_problems()
    evaluate_fit(BodyFitter.fit_joints, problems[:1])  # This loads the compiled kernels.
    polarrig_ms, error_mm = evaluate_fit(BodyFitter.fit_joints, problems)
    value = f"{polarrig_ms:.2f} ms, {error_mm:.1f} mm"
    print_metric("polarrig: CPU per frame, error", value, "at most 4 ms")
    for step_count in (50, 100, 300):
        adam_ms, error_mm = evaluate_fit(partial(fit_with_adam, step_count=step_count), problems)
        print_metric(
            f"smplx with {step_count} Adam steps",
            f"{adam_ms:.0f} ms, {error_mm:.1f} mm",
            f"{adam_ms / polarrig_ms:.0f} times ours; at least 50 at no worse error",
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    with threadpool_limits(1):
        main()
