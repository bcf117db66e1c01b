"""Motion file readers, built-in actions, and placement of clips on the stage."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from polarrig.errors import PolarrigError
from polarrig.geometry.transforms import normalize_vectors
from polarrig.skeleton import SmplJoint
from simulation.motion.actions import ACTION_NAMES, generate_action_clip, generate_action_sequence
from simulation.motion.files import read_motion
from simulation.motion.placement import (
    MOTION_RATE_HZ,
    STAGE_RADIUS_M,
    place_clip_on_stage,
)
from simulation.scene.subject import generate_subject

JOINT_NAMES_BY_SKELETON = {
    "mixamo": [
        "mixamorig:{Side}" + name
        for name in ("UpLeg", "Leg", "Foot", "Shoulder", "Arm", "ForeArm", "Hand")
    ],
    "biovision": [
        "{Side}" + name for name in ("Hip", "Knee", "Ankle", "Collar", "Shoulder", "Elbow", "Wrist")
    ],
    "poser": [
        "{s}" + name for name in ("Thigh", "Shin", "Foot", "Collar", "Shldr", "ForeArm", "Hand")
    ],
    "unreal": [
        name + "_{s}"
        for name in ("thigh", "calf", "foot", "clavicle", "upperarm", "lowerarm", "hand")
    ],
    "biped": [
        "Bip01 {s} " + name
        for name in ("Thigh", "Calf", "Foot", "Clavicle", "UpperArm", "Forearm", "Hand")
    ],
}


@pytest.fixture(scope="module")
def body():
    return generate_subject(0).body


def build_bvh_text(skeleton="mixamo", unit_m=0.01, z_up=False):
    """Return 1 s of an A-posed skeleton that advances 0.4 m and bends its left knee 90 degrees."""

    def format_position(x, y, z):
        return " ".join(str(value / unit_m) for value in ((x, -z, y) if z_up else (x, y, z)))

    def format_chain(names, offsets):
        if not names:
            return f"End Site\n{{\nOFFSET {format_position(0, 0, 0.1)}\n}}\n"
        return (
            f"JOINT {names[0]}\n{{\nOFFSET {format_position(*offsets[0])}\n"
            f"CHANNELS 3 Zrotation Xrotation Yrotation\n{format_chain(names[1:], offsets[1:])}}}\n"
        )

    legs = arms = ""
    for side, x in (("Left", 1), ("Right", -1)):
        names = [
            name.format(Side=side, s=side[0].lower()) for name in JOINT_NAMES_BY_SKELETON[skeleton]
        ]
        legs += format_chain(names[:3], [(0.1 * x, 0, 0), (0, -0.4, 0), (0, -0.4, 0)])
        arms += format_chain(names[3:], [(0, 0.2, 0), (0.2 * x, 0, 0), *[(0.2 * x, -0.2, 0)] * 2])
    head_chain = format_chain(["Neck", "Head"], [(0, 0.25, 0), (0, 0.1, 0)])
    chest = format_chain(["Chest"], [(0, 0.25, 0)]).replace(
        "End Site", arms + head_chain + "End Site"
    )
    rows = "".join(
        f"{format_position(0, 0.9, 0.4 * fraction)} 0 0 0 0 0 0 0 {90 * fraction} 0{' 0' * 45}\n"
        for fraction in np.linspace(0, 1, 11)
    )
    return (
        "HIERARCHY\nROOT Hips\n{\nOFFSET 0 0 0\nCHANNELS 6 Xposition Yposition Zposition "
        f"Zrotation Xrotation Yrotation\n{legs}{chest}}}\n"
        f"MOTION\nFrames: 11\nFrame Time: 0.1\n{rows}"
    )


def assert_clip_matches_bvh_text(clip, body):
    joints = body.with_pose(clip.poses[-1], np.zeros(3)).joints
    for start, end, expected_direction in [
        (SmplJoint.LEFT_HIP, SmplJoint.LEFT_KNEE, (0, 0, -1)),
        (SmplJoint.LEFT_KNEE, SmplJoint.LEFT_ANKLE, (0, 1, 0)),
        (SmplJoint.RIGHT_KNEE, SmplJoint.RIGHT_ANKLE, (0, 0, -1)),
        (SmplJoint.RIGHT_SHOULDER, SmplJoint.RIGHT_WRIST, (-1, 0, -1)),
    ]:
        assert (
            normalize_vectors(joints[end] - joints[start])
            @ normalize_vectors(np.array(expected_direction))
            > 0.999
        )
    np.testing.assert_allclose(
        clip.root_trajectory[-1] - clip.root_trajectory[0], (0, -0.5, 0), atol=1e-9
    )
    assert clip.times_s[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    "text",
    [
        *map(build_bvh_text, JOINT_NAMES_BY_SKELETON),
        build_bvh_text(unit_m=1, z_up=True),
        "\ufeff" + build_bvh_text().replace("\n", " \r\n\t") + "\r\n\r\n",
    ],
    ids=[*JOINT_NAMES_BY_SKELETON, "metres with Z up", "saved on Windows"],
)
def test_bvh_conventions_give_the_same_motion(text, body, tmp_path):
    (tmp_path / "genou plié.BVH").write_bytes(text.encode())
    assert_clip_matches_bvh_text(read_motion(tmp_path / "genou plié.BVH"), body)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "no MOTION section"),
        (build_bvh_text()[:-40], "values for 11 frames"),
        (build_bvh_text().replace("9.0 0", "nan 0"), "finite"),
        (build_bvh_text().replace("RightHand", "RightPaw"), "right hand"),
        (build_bvh_text().replace("Time: 0.1", "Time: 0"), "frames in order"),
    ],
    ids=["empty", "truncated", "nan", "missing hand", "zero frame time"],
)
def test_invalid_bvh_is_rejected_with_its_cause(text, expected_message, tmp_path):
    (tmp_path / "bad.bvh").write_text(text)
    with pytest.raises(PolarrigError, match=expected_message):
        read_motion(tmp_path / "bad.bvh")


def test_real_bvh_matches_the_joint_positions_of_the_same_capture(real_data, body):
    clip = read_motion(real_data / "cmu/bvh/05_01.bvh")
    assert len(clip.times_s) == 598  # The T-pose that the converter prepended is dropped.
    with np.load(real_data / "cmu/joints30/05_01.npz") as arrays:
        names = arrays["names"].tolist()
        reference_joints = arrays["joints"][:140]
    joints = body.with_pose(clip.poses[::4][:140], np.zeros(3)).joints
    for start, end, start_name, end_name in [
        (SmplJoint.LEFT_HIP, SmplJoint.LEFT_KNEE, "LeftUpLeg", "LeftLeg"),
        (SmplJoint.RIGHT_KNEE, SmplJoint.RIGHT_ANKLE, "RightLeg", "RightFoot"),
        (SmplJoint.LEFT_ELBOW, SmplJoint.LEFT_WRIST, "LeftForeArm", "LeftHand"),
    ]:
        bone = normalize_vectors(
            reference_joints[:, names.index(end_name)]
            - reference_joints[:, names.index(start_name)]
        )
        cosines = (
            normalize_vectors(joints[:, end] - joints[:, start]) * bone[:, [0, 2, 1]] * (1, -1, 1)
        ).sum(1)
        assert np.degrees(np.arccos(np.median(cosines))) < 3


@pytest.mark.parametrize(
    ("value_count", "rate_key", "z_up"),
    [
        (72, "mocap_framerate", True),
        (156, "mocap_framerate", False),
        (165, "mocap_frame_rate", True),
    ],
)
def test_amass_poses_of_each_smpl_variant_are_read(value_count, rate_key, z_up, tmp_path):
    poses = np.random.default_rng(0).normal(0, 0.1, (5, value_count))
    poses[:, :3] = (np.pi / 2 * z_up, 0, 0)
    np.savez(tmp_path / "a.npz", poses=poses, trans=np.zeros((5, 3)), **{rate_key: 50})
    clip = read_motion(tmp_path / "a.npz")
    np.testing.assert_allclose(clip.poses[:, 0], [(np.pi / 2, 0, 0)] * 5)
    np.testing.assert_allclose(clip.poses[:, 1:22].reshape(5, -1), poses[:, 3:66])
    assert clip.poses[:, 22:].any() == (value_count == 72)
    assert clip.times_s[-1] == pytest.approx(0.08)


def test_amass_shape_file_is_rejected(tmp_path):
    np.savez(tmp_path / "shape.npz", betas=np.zeros(16), gender="male")
    with pytest.raises(PolarrigError, match="no 'poses'"):
        read_motion(tmp_path / "shape.npz")


def test_long_action_sequence_stays_on_the_floor_and_the_stage_at_human_speed(body):
    rng = np.random.default_rng(0)
    clip = generate_action_sequence(ACTION_NAMES, 70, rng)
    motion = place_clip_on_stage(clip, body, 70, rng)
    assert {action.name for action in clip.actions} == set(ACTION_NAMES)
    assert np.linalg.norm(motion.translations[:, :2], axis=1).max() <= STAGE_RADIUS_M
    joints = body.with_pose(motion.poses, motion.translations).joints
    assert np.linalg.norm(np.diff(joints, axis=0), axis=-1).max() * MOTION_RATE_HZ < 12
    lowest_z = body.with_pose(motion.poses[::40], motion.translations[::40]).vertices[..., 2].min(1)
    assert lowest_z.min() > -0.005
    assert np.percentile(lowest_z, 85) < 0.012


def test_jumping_leaves_the_floor_and_turning_faces_away_from_the_cameras(body):
    rng = np.random.default_rng(0)
    jump = place_clip_on_stage(generate_action_clip("jumping", rng), body, 1.4, rng)
    assert body.with_pose(jump.poses, jump.translations).vertices[..., 2].min(1).max() > 0.1
    turn = place_clip_on_stage(generate_action_clip("turning round", rng), body, 4, rng)
    assert Rotation.from_rotvec(turn.poses[:, 0]).apply([0, 0, 1])[:, 1].max() > 0.95


def test_short_clip_reverses_with_continuous_velocity(body, tmp_path):
    (tmp_path / "a.bvh").write_text(build_bvh_text())
    motion = place_clip_on_stage(
        read_motion(tmp_path / "a.bvh"), body, 4.5, np.random.default_rng(0)
    )
    knee_deg = np.degrees(motion.poses[:, SmplJoint.LEFT_KNEE, 0])
    assert (knee_deg[[MOTION_RATE_HZ, 3 * MOTION_RATE_HZ]] > 70).all()
    assert (knee_deg[[2 * MOTION_RATE_HZ, 4 * MOTION_RATE_HZ]] < 20).all()
    assert (
        np.abs(np.diff(knee_deg, 2)).max() * MOTION_RATE_HZ < 10
    )  # A sharp reversal would give 180.


def test_damaged_archive_is_rejected(tmp_path):
    np.savez(path := tmp_path / "motion.npz", poses=np.zeros((2, 72)))
    damaged = bytearray(path.read_bytes())
    damaged[damaged.index(b"PK\x01\x02") + 6] = 124  # The minimum zip version needed to extract.
    path.write_bytes(damaged)
    with pytest.raises(PolarrigError, match="damaged"):
        read_motion(path)


def test_placement_peak_memory_is_proportional_to_the_poses(body):
    rng = np.random.default_rng(0)
    clip = generate_action_sequence(ACTION_NAMES, 120, rng)
    tracemalloc.start()
    motion = place_clip_on_stage(clip, body, 120, rng)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 6 * motion.poses.nbytes
