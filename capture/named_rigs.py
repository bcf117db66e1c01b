"""The rigs from which `polarrig init` can start."""

from collections.abc import Mapping

from polarrig.settings.capture import (
    PHSPD_NODES,
    AzureKinectNodeSettings,
    GenicamNodeSettings,
    NodeSettings,
    OrbbecNodeSettings,
    RealsenseNodeSettings,
)


def _build_nodes(first: NodeSettings, other: NodeSettings) -> dict[str, NodeSettings]:
    return {"polar": GenicamNodeSettings(), "rgbd1": first, "rgbd2": other, "rgbd3": other}


NAMED_RIGS: Mapping[str, Mapping[str, NodeSettings]] = {
    "phspd": PHSPD_NODES,
    "realsense": _build_nodes(RealsenseNodeSettings(), RealsenseNodeSettings()),
    "femto": _build_nodes(
        OrbbecNodeSettings(wired="primary"), OrbbecNodeSettings(wired="secondary")
    ),
    "azure_kinect": _build_nodes(
        AzureKinectNodeSettings(wired="primary"), AzureKinectNodeSettings(wired="secondary")
    ),
}
"""The nodes of each rig, by the value of `--rig`."""
