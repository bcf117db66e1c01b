"""Reading of BVH motion capture files, with retargeting to SMPL's joints."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from fitting.model.body import BETA_COUNT, JOINT_COUNT
from fitting.model_files import load_body_model
from polarrig.skeleton import SMPL_PARENTS, SmplJoint
from polarrig.utils.arrays import FloatArray
from polarrig.utils.files import read_text
from simulation.motion.clip import Z_UP_FROM_Y_UP, MotionClip, measure_leg_length

MAX_BVH_BYTES = 256 * 2**20

_MAX_HIERARCHY_DEPTH = 100
_LIMB_CHILD_JOINTS = {"HIP": "KNEE", "KNEE": "ANKLE", "SHOULDER": "ELBOW", "ELBOW": "WRIST"}
_MOTION_HEADER = r"\bMOTION\s+Frames:\s*(\d+)\s+Frame Time:\s*(\S+)"
_JOINT_OR_CLOSING_BRACE = (
    r"(?:ROOT|JOINT)\s([^{}]{1,200})\{\s*OFFSET((?:\s+\S+){3})\s+CHANNELS\s+\d((?:\s+[XYZ]\w+)*)|\}"
)


@dataclass(frozen=True)
class _BvhJoint:
    name: str
    """Only the letters of the joint's name, in lower case."""
    chain: tuple[int, ...]
    """The joint indices from the root to this joint, inclusive."""
    offset: FloatArray
    channels: list[str]
    first_column: int


def read_bvh(path: Path) -> MotionClip:
    """Read a BVH file of one person, and retarget it to SMPL.

    Raises:
        ValueError: The file holds no human motion. The message is a clause that gives the cause.
    """
    sections = re.split(_MOTION_HEADER, read_text(path, MAX_BVH_BYTES), maxsplit=1)
    if len(sections) != 4:
        raise ValueError("it has no MOTION section with Frames and Frame Time")
    hierarchy_text, frame_count_text, frame_time_text, values_text = sections
    joints, frame_count = _parse_hierarchy(hierarchy_text), int(frame_count_text)
    channel_count = sum(len(joint.channels) for joint in joints)
    values = np.fromstring(values_text.strip(), sep=" ")
    value_count = len(values)
    if (
        frame_count < 2
        or value_count != frame_count * channel_count
        or not np.isfinite(values).all()
    ):
        raise ValueError(
            f"it has {value_count} values for {frame_count} frames of {channel_count} channels; "
            "expected at least 2 frames, with one finite number per channel in each"
        )
    poses, root_trajectory = _retarget_motion(joints, values.reshape(frame_count, channel_count))
    first_frame = int(_starts_with_reference_pose(poses))
    times_s = np.arange(frame_count - first_frame) * float(frame_time_text)
    clip = MotionClip(times_s, poses[first_frame:], root_trajectory[first_frame:])
    return clip.apply_rotation(Z_UP_FROM_Y_UP)


def _parse_hierarchy(text: str) -> list[_BvhJoint]:
    joints: list[_BvhJoint] = []
    chain: tuple[int, ...] = ()
    column = 0
    text = re.sub(r"End\s+Site[^}]{0,1000}\}", "", text, flags=re.IGNORECASE)
    for name, offset_text, channels_text in re.findall(_JOINT_OR_CLOSING_BRACE, text):
        if not name:
            chain = chain[:-1]
            continue
        chain += (len(joints),)
        if len(chain) > _MAX_HIERARCHY_DEPTH:
            raise ValueError(f"its skeleton is over {_MAX_HIERARCHY_DEPTH} joints deep")
        letters, channels = re.sub("[^a-z]", "", name.lower()), channels_text.lower().split()
        offset = np.array(offset_text.split(), float)
        joints.append(_BvhJoint(letters, chain, offset, channels, column))
        column += len(channels)
    return joints


def _match_joints(joints: list[_BvhJoint]) -> list[int]:
    """Return the index in `joints` that corresponds to each SMPL joint.

    Skeletons disagree on whether "LeftLeg" is a hip or a knee, and on whether "LeftShoulder" is a
    collar or an upper arm. So only the hands, feet and head are matched by name, and the other
    joints by their position in the hierarchy.
    """

    def find_chain(description: str, pattern: str) -> list[int]:
        for joint in joints:
            if re.search(pattern, joint.name):
                return [i for i in joint.chain if not re.search("twist|roll", joints[i].name)]
        raise ValueError(f"it has no joint named like a {description}")

    def find_limb_chain(side: str, *end_names: str) -> list[int]:
        description = f"{side} {end_names[0]}"
        side_pattern, end_pattern = f"({side}|{side[0]})", f"({'|'.join(end_names)})"
        chain = find_chain(
            description, f"{side_pattern}{end_pattern}$|{end_pattern}{side_pattern}$"
        )
        if len(chain) < 4:
            raise ValueError(
                f"its {description} is not at the end of a limb: the chain from the root has "
                f"{len(chain)} joints; expected at least 4"
            )
        return chain

    def find_child(parent: int, pattern: str) -> int:
        """Return the first child whose name matches `pattern`, or else `parent`."""
        chains = (joint.chain for joint in joints if re.search(pattern, joint.name))
        return next((chain[-1] for chain in chains if chain[-2:-1] == (parent,)), parent)

    legs = [find_limb_chain(side, "foot", "ankle") for side in ("left", "right")]
    arms = [find_limb_chain(side, "hand", "wrist") for side in ("left", "right")]
    pelvis = max(set(legs[0]) & set(legs[1]), default=0)
    spine = [index for index in arms[0] if index in arms[1] and index not in legs[0]] or [pelvis]
    *_, neck, head = [pelvis, *find_chain("head", "head$")]
    indices = {"PELVIS": pelvis, "NECK": neck, "HEAD": head}
    indices |= {f"SPINE{number}": spine[(number * len(spine) - 1) // 3] for number in (1, 2, 3)}
    for side, leg, arm in zip(("LEFT", "RIGHT"), legs, arms, strict=True):
        wrist = find_child(arm[-1], "fingerbase")  # CMU's "Hand" only twists; this joint bends.
        limb_indices = [*leg[-3:], find_child(leg[-1], ""), *arm[-4:-1], wrist, wrist]
        names = ("HIP", "KNEE", "ANKLE", "FOOT", "COLLAR", "SHOULDER", "ELBOW", "WRIST", "HAND")
        indices |= {f"{side}_{name}": i for name, i in zip(names, limb_indices, strict=True)}
    return [indices[joint.name] for joint in SmplJoint]


def _retarget_motion(joints: list[_BvhJoint], values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the SMPL poses and the root trajectory in leg lengths, in a world with Y up."""
    matches = _match_joints(joints)
    rest_joints = np.array([sum(joints[i].offset for i in joints[m].chain) for m in matches])
    smpl_from_file = _estimate_smpl_from_file(rest_joints)
    rest_joints = smpl_from_file.apply(rest_joints)
    leg_length = measure_leg_length(rest_joints)
    if not leg_length > 0:
        raise ValueError(f"its leg length is {leg_length}; expected a positive length")

    file_rotations: dict[int, Rotation] = {}
    for index in sorted({i for match in matches for i in joints[match].chain}):
        joint = joints[index]
        parent = file_rotations[joint.chain[-2]] if len(joint.chain) > 1 else smpl_from_file
        axes, angles_deg = _select_channels(joint, values, "rotation")
        if axes:
            file_rotations[index] = parent * Rotation.from_euler(axes, angles_deg, degrees=True)
        else:
            file_rotations[index] = parent * Rotation.identity(len(values))
    global_rotations = [
        file_rotations[match] * smpl_from_file.inv() * rest_from_t_pose
        for match, rest_from_t_pose in zip(matches, _align_t_pose(rest_joints), strict=True)
    ]
    local_rotations = [global_rotations[0]] + [
        global_rotations[SMPL_PARENTS[index]].inv() * global_rotations[index]
        for index in range(1, JOINT_COUNT)
    ]
    poses = np.stack([rotation.as_rotvec() for rotation in local_rotations], axis=1)

    root_positions = np.zeros((len(values), 3))
    for index in joints[matches[SmplJoint.PELVIS]].chain:
        axes, positions = _select_channels(joints[index], values, "position")
        root_positions[:, ["XYZ".index(axis) for axis in axes]] += positions
    return poses, smpl_from_file.apply(root_positions) / leg_length


def _select_channels(joint: _BvhJoint, values: FloatArray, kind: str) -> tuple[str, FloatArray]:
    """Return the axes, in file order, and the values of the "rotation" or "position" channels."""
    indices = [index for index, channel in enumerate(joint.channels) if channel[1:] == kind]
    axes = "".join(joint.channels[index][0] for index in indices).upper()
    return axes, values[:, [joint.first_column + index for index in indices]]


def _estimate_smpl_from_file(rest_joints: FloatArray) -> Rotation:
    """Estimate the rotation from the file's axes to SMPL's, from the skeleton's rest pose."""
    spans = (
        rest_joints[[SmplJoint.LEFT_HIP, SmplJoint.HEAD]]
        - rest_joints[[SmplJoint.RIGHT_HIP, SmplJoint.PELVIS]]
    )
    left, up = np.sign(spans) * np.eye(3)[np.abs(spans).argmax(1)]
    if not np.cross(left, up).any():
        raise ValueError("its skeleton's rest pose is neither a T-pose nor an A-pose")
    return Rotation.from_matrix([left, up, np.cross(left, up)])


def _align_t_pose(rest_joints: FloatArray) -> list[Rotation]:
    """Return, for each joint, the rotation from SMPL's T-pose to the file's rest pose."""
    t_pose_joints = load_body_model().with_shape(np.zeros(BETA_COUNT)).joints
    rotations = [Rotation.identity()]
    for joint in list(SmplJoint)[1:]:
        side, _, name = joint.name.partition("_")
        if name in _LIMB_CHILD_JOINTS:
            child = SmplJoint[f"{side}_{_LIMB_CHILD_JOINTS[name]}"]
            rest_bone = rest_joints[child] - rest_joints[joint]
            t_pose_bone = t_pose_joints[child] - t_pose_joints[joint]
            rotations.append(Rotation.align_vectors(rest_bone, t_pose_bone)[0])
        else:
            rotations.append(rotations[SMPL_PARENTS[joint]])
    return rotations


def _starts_with_reference_pose(poses: FloatArray) -> bool:
    """Detect the T-pose that converters prepend, by the discontinuity after the first frame."""
    if len(poses) < 3:
        return False
    first, second, third = (Rotation.from_rotvec(pose) for pose in poses[:3])
    first_step_rad = (first.inv() * second).magnitude().sum()
    second_step_rad = (second.inv() * third).magnitude().sum()
    return bool(first_step_rad > 0.5 + 4 * second_step_rad)
