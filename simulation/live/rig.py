"""The true cameras of a rehearsal, for any set of nodes."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from polarrig.geometry.camera import Camera, Rig
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.settings.capture import PHSPD_NODES, NodeSettings, PolarizationCameraSettings
from simulation.conditions import Conditions
from simulation.live.replay import ALL_STREAMS
from simulation.sensors.rig import add_floor_and_depth_bias, build_phspd_rig

_POLARIZATION_CAMERA_SPACING_RAD = 0.3


def list_rgbd_nodes(nodes: Mapping[str, NodeSettings]) -> list[str]:
    """Return the names of the nodes that have a color and a depth camera."""
    return [name for name in nodes if not isinstance(nodes[name], PolarizationCameraSettings)]


def build_rehearsal_rig(
    conditions: Conditions = ALL_STREAMS, nodes: Mapping[str, NodeSettings] = PHSPD_NODES
) -> Rig:
    """Build the true rig. Its seed is fixed, so one rehearsal can calibrate it for another.

    The cameras have the names that `nodes` give them, and the lenses and positions of PHSPD's.
    """
    rgbd_nodes = list_rgbd_nodes(nodes)
    template = build_phspd_rig(len(rgbd_nodes), conditions.scale)
    cameras: list[Camera] = []
    for index, node in enumerate(name for name in nodes if name not in rgbd_nodes):
        yaw = make_rigid_transform(
            np.array([0, 0, index * _POLARIZATION_CAMERA_SPACING_RAD]), np.zeros(3)
        )
        camera = template["polar"]
        cameras.append(replace(camera, name=node, camera_from_world=camera.camera_from_world @ yaw))
    for kind in ("color", "depth"):
        for number, node in enumerate(rgbd_nodes, 1):
            name = nodes[node].get_camera_names(node)[kind]
            cameras.append(replace(template[f"{kind}{number}"], name=name, device=node))
    return add_floor_and_depth_bias(Rig(tuple(cameras)), np.random.default_rng(0), conditions)
