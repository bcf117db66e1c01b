"""Load an exported take with Blender and OpenSim, and store the joints that they compute.

`benchmarks.motion` runs this in an environment that has `bpy` and `opensim`, but not polarrig:

python motion_consumers.py blender|opensim OUT/TAKE
"""

import json
import sys
from pathlib import Path

import numpy as np


def read_with_blender(stem: str, joint_names: list[str], times_s: list[float]) -> dict:
    """Return the Z-up joints of the glTF and BVH files, and the glTF's last posed vertices."""
    import bpy

    def read_joints(frames: list[float]) -> np.ndarray:
        (armature,) = (item for item in bpy.data.objects if item.type == "ARMATURE")
        joints = []
        for frame in frames:
            bpy.context.scene.frame_set(int(frame), subframe=frame % 1)
            bones = (armature.pose.bones[name] for name in joint_names)
            joints.append([armature.matrix_world @ bone.head for bone in bones])
        return np.array(joints)

    bpy.ops.wm.read_factory_settings(use_empty=True)
    bpy.ops.import_anim.bvh(filepath=f"{stem}.bvh")
    results = {"bvh": read_joints(list(range(1, len(times_s) + 1)))}
    bpy.ops.wm.read_factory_settings(use_empty=True)
    bpy.ops.import_scene.gltf(filepath=f"{stem}.glb")
    results["gltf"] = read_joints([time_s * bpy.context.scene.render.fps for time_s in times_s])
    body = bpy.data.objects["Body"].evaluated_get(bpy.context.evaluated_depsgraph_get())
    results["vertices"] = np.array([body.matrix_world @ each.co for each in body.data.vertices])
    return results


def read_with_opensim(stem: str, joint_names: list[str], times_s: list[float]) -> dict:
    """Return the joints of the TRC file, and the results of inverse kinematics."""
    import opensim

    table = opensim.TimeSeriesTableVec3(f"{stem}.trc")
    assert list(table.getColumnLabels())[:24] == joint_names
    flat_table = table.flatten()  # The matrix is a view, which does not keep its table alive.
    results = {"trc": flat_table.getMatrix().to_numpy().reshape(len(times_s), -1, 3)[:, :24]}
    directory = Path(f"{stem}_opensim")
    assert opensim.ScaleTool(str(directory / "scale_setup.xml")).run()
    assert opensim.InverseKinematicsTool(str(directory / "ik_setup.xml")).run()
    for name in ("angles.mot", "subject_ik_marker_errors.sto"):
        table = opensim.TimeSeriesTable(str(directory / name))
        results |= zip(table.getColumnLabels(), table.getMatrix().to_numpy().T, strict=True)
    return results


if __name__ == "__main__":
    consumer, stem = sys.argv[1:]
    read = {"blender": read_with_blender, "opensim": read_with_opensim}[consumer]
    np.savez(f"{stem}.{consumer}.npz", **read(stem, **json.load(sys.stdin)))
