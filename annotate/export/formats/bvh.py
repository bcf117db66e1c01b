"""The `bvh` format: a take's skeleton and joint angles."""

import numpy as np
from pybvh import Bvh
from pybvh.bvhnode import BvhEndSite, BvhJoint, BvhNode, BvhRoot
from pybvh.io import write_bvh_file
from scipy.spatial.transform import Rotation

from annotate.export.armature import (
    JOINT_NAMES,
    compute_bone_vectors,
    compute_joint_offsets,
    get_children,
)
from annotate.export.exporter import PerTakeExporter
from annotate.export.motion import UprightMotion
from annotate.export.take import ExportTake
from annotate.export.timing import select_uniform_times
from fitting.model.body import ShapedBody
from polarrig.skeleton import SmplJoint
from polarrig.utils.files import write_atomically

_ROTATION_ORDER = "ZXY"


class BvhExporter(PerTakeExporter):
    """Writes `<take>.bvh`, in metres with Y up.

    BVH cannot mark a frame as missing, so a discarded frame is interpolated.
    """

    suffix = ".bvh"
    uses_local_workers = False

    def write_take(self, take: ExportTake) -> None:
        upright = UprightMotion.from_take(take)
        times_s, fps = select_uniform_times(take.labels.times_ns)
        motion = upright.motion.resample(times_s) if len(upright.motion) else upright.motion
        nodes = _build_nodes(upright.body, SmplJoint.PELVIS, None)
        joint_order = [JOINT_NAMES.index(node.name) for node in nodes if not node.is_end_site()]
        rotations = Rotation.from_rotvec(motion.poses[:, joint_order])
        angles = np.unwrap(rotations.as_euler(_ROTATION_ORDER, suppress_warnings=True), axis=0)
        root_positions = motion.translations + upright.body.joints[SmplJoint.PELVIS]
        bvh = Bvh(nodes, root_positions, angles, frame_time=1 / fps, world_up="+y")
        with write_atomically(self.get_output_path(take.state)) as temporary_path:
            write_bvh_file(bvh, temporary_path)


def _build_nodes(body: ShapedBody, joint: int, parent: BvhJoint | None) -> list[BvhNode]:
    """Return the nodes of the subtree at `joint`, in depth-first order."""
    node_class = BvhRoot if parent is None else BvhJoint
    offset = compute_joint_offsets(body)[joint]
    node = node_class(JOINT_NAMES[joint], offset, rot_channels=_ROTATION_ORDER, parent=parent)
    subtrees = [_build_nodes(body, child, node) for child in get_children(joint)]
    if not subtrees:
        subtrees = [[BvhEndSite(f"{node.name}End", compute_bone_vectors(body)[joint], node)]]
    node.children = [subtree[0] for subtree in subtrees]
    return [node, *(descendant for subtree in subtrees for descendant in subtree)]
