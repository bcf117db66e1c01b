"""Convert CMU clips of joint positions to motions of the body model, with polarrig's solver.

Usage:
    python -m tools.cmu JOINTS_DIRECTORY OUTPUT_DIRECTORY

This writes one AMASS file for each clip, in OUTPUT_DIRECTORY/train or OUTPUT_DIRECTORY/test.
"""

import sys
from copy import replace
from pathlib import Path

import numpy as np

from fitting.fitter import BodyFitter
from fitting.model.body import JOINT_COUNT
from fitting.model.clothed_body import ClothedBody
from fitting.model.markers import KINECT_MARKERS, MarkerSet, estimate_shifts
from fitting.model.motion import Motion
from fitting.model_files import load_body_model
from fitting.observations import JointTrack, Observations
from fitting.optimization.prior import PosePrior
from fitting.optimization.shape import solve_shape
from polarrig.skeleton import KinectJoint, SmplJoint

TEST_CLIPS = ("06_04", "06_14", "14_08", "86_09", "lambada", "charleston1")
"""Held out: these are never used for a prior, a shift table, tuning or training."""

# CMU names each position after the bone that ends there. Each corresponds to a Kinect joint.
_CMU_LIMB_NAMES = {
    "SHOULDER": "clavicle", "ELBOW": "humerus", "WRIST": "radius", "HAND": "hand",
    "HAND_TIP": "fingers", "THUMB": "thumb", "HIP": "hipjoint", "KNEE": "femur",
    "ANKLE": "tibia", "FOOT": "foot",
}  # fmt: skip
_CMU_NAMES = {
    "SPINE_BASE": "root", "SPINE_MID": "upperback", "SPINE_SHOULDER": "thorax",
    "NECK": "lowerneck", "HEAD": "head",
} | {f"{side}_{part}": side[0].lower() + cmu_name
     for side in ("LEFT", "RIGHT") for part, cmu_name in _CMU_LIMB_NAMES.items()}  # fmt: skip
_Z_UP_FROM_Y_UP = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])
_JOINT_SIGMA_M = 0.012
_SHAPE_FRAME_COUNT, _SHAPE_ROUND_COUNT, _SHAPE_PRIOR_WEIGHT = 40, 6, 8.0
_UNSHIFTED_BONES = [
    *range(SmplJoint.LEFT_ELBOW, JOINT_COUNT),
    SmplJoint.LEFT_KNEE,
    SmplJoint.RIGHT_KNEE,
]


def build_cmu_markers() -> MarkerSet:
    """Adapt the Kinect's markers to the CMU skeleton."""
    bones, offsets = KINECT_MARKERS.bones.copy(), KINECT_MARKERS.offsets.copy()
    # Only the thumbs constrain the twist of the forearms.
    thumbs = KINECT_MARKERS.get_indices("LEFT_THUMB", "RIGHT_THUMB")
    bones[thumbs] = SmplJoint.LEFT_WRIST, SmplJoint.RIGHT_WRIST
    offsets[thumbs] = (0.07, 0, 0.04), (-0.07, 0, 0.04)
    bones[KinectJoint.SPINE_SHOULDER] = SmplJoint.SPINE3
    offsets[KinectJoint.SPINE_SHOULDER] = 0, 0.05, 0
    offsets[KinectJoint.SPINE_BASE] = 0
    offsets[KinectJoint.HEAD] = 0, 0.09, 0
    return replace(KINECT_MARKERS, bones=bones, offsets=offsets, is_used=np.ones(len(bones), bool))


def fit_clip(clip_path: Path) -> tuple[ClothedBody, Motion]:
    """Fit a shape and a motion to one clip, with Z up as in AMASS.

    The pose prior comes from the joint limits, because the bundled prior is built from these fits.
    """
    clip = np.load(clip_path)
    joint_indices = [list(clip["names"]).index(_CMU_NAMES[joint.name]) for joint in KinectJoint]
    positions = clip["joints"][:, joint_indices].astype(float) @ _Z_UP_FROM_Y_UP.T
    times_s = np.arange(len(positions)) / clip["fps"]

    def build_observations(frames: slice) -> Observations:
        sigmas_m = np.full(positions[frames].shape[:2], _JOINT_SIGMA_M)
        return Observations(times_s[frames], (JointTrack("cmu", positions[frames], sigmas_m),))

    markers, body = build_cmu_markers(), ClothedBody.from_mean_shape(load_body_model())
    fitter = BodyFitter(body, {"cmu": markers}, prior=PosePrior.from_joint_limits())
    sample = build_observations(slice(None, None, max(len(positions) // _SHAPE_FRAME_COUNT, 1)))
    motion = fitter.fit_joints(sample)
    # Shifts absorb the CMU skeleton's different proportions, which would otherwise bend the spine.
    is_shifted = ~np.isin(markers.bones, _UNSHIFTED_BONES)
    for _ in range(_SHAPE_ROUND_COUNT):
        problem = fitter.build_problem(fitter.build_joint_terms(sample))
        problem = replace(problem, prior_weight=_SHAPE_PRIOR_WEIGHT)
        body, (motion,) = solve_shape([problem], [motion], iterations=2, optimize_clothing=False)
        posed = body.shaped_body.with_pose(motion.poses, motion.translations)
        residuals = markers.compute_local_residuals(posed, sample.joint_tracks[0].positions)
        markers = markers.with_shifts(estimate_shifts(residuals) * is_shifted[:, None])
        fitter = replace(fitter, clothed_body=body, marker_sets={"cmu": markers})
    return body, fitter.fit_joints(build_observations(slice(None)))


def write_amass(clip_path: Path, output_path: Path) -> None:
    """Fit the clip at `clip_path`, and write the result in the AMASS format."""
    body, motion = fit_clip(clip_path)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(
        output_path,
        poses=motion.poses.reshape(len(motion), -1),
        trans=motion.translations,
        betas=body.betas,
        gender="neutral",
        mocap_framerate=1 / motion.times_s[1],
    )


def convert_clips(joints_directory: Path, output_directory: Path) -> None:
    """Convert all clips except those extracted from BVH files, which already have rotations."""
    for clip_path in sorted(joints_directory.glob("*.npz")):
        if "root" in np.load(clip_path)["names"]:
            split = "test" if clip_path.stem in TEST_CLIPS else "train"
            write_amass(clip_path, output_directory / split / clip_path.name)


if __name__ == "__main__":
    convert_clips(*map(Path, sys.argv[1:]))
