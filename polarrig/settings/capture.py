"""The `[capture]` table of `study.toml`."""

import re
from itertools import pairwise
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from polarrig.geometry.camera import CameraKind
from polarrig.utils.strict_model import StrictModel

_DEVICE_NAME_PATTERN = r"^[a-z][a-z0-9_]{0,31}$"
DeviceName = Annotated[str, Field(pattern=_DEVICE_NAME_PATTERN)]
"""A node or camera name. It is lower case because it names files on case-insensitive systems."""

MAX_TAKE_S = 3600.0
DEFAULT_RECORDINGS_DIRECTORY = "~/polarrig-recordings"
"""The default directory in which a node stores takes until they are collected."""

FREE_RUNNING_FPS = 30
"""The frame rate of every RGB-D camera."""

_DEPTH_DELAY_STEP_US = 160
"""The offset between laser pulses that Microsoft specifies for the Azure Kinect's depth sensor."""
_MAX_STAGGERED_CAMERA_COUNT = 10
"""This many pulses fit into one camera's pulse and its pause of 1450 microseconds."""


class _RgbdCameraSettings(StrictModel):
    """The base of all nodes with a color and a depth camera, which need no software trigger."""

    time_of_flight: ClassVar[bool] = True
    """Whether two such cameras that light one surface can disturb each other's depth."""
    _node_prefix: ClassVar[str] = "rgbd"

    def get_camera_names(self, node: str) -> dict[CameraKind, str]:
        """Return the camera names by kind: the `node` rgbd1 or kinect1 has color1 and depth1."""
        suffix = node.removeprefix(self._node_prefix)
        return {"color": f"color{suffix}", "depth": f"depth{suffix}"}


class KinectNodeSettings(_RgbdCameraSettings):
    """A `[capture.nodes.NAME]` table for a node with a Kinect V2."""

    _node_prefix: ClassVar[str] = "kinect"

    sensor: Literal["kinect"] = "kinect"


class WiredRgbdSettings(_RgbdCameraSettings):
    """The base of the RGB-D cameras that have a connector for a sync cable."""

    serial: str | None = None
    """The camera's serial number. Required only if the PC has several cameras of this type."""
    wired: Literal["primary", "secondary"] | None = None
    """Whether the camera sends or follows the pulse on the sync cable. Omit it without a cable."""


class RealsenseNodeSettings(WiredRgbdSettings):
    """A `[capture.nodes.NAME]` table for a node with a RealSense D400."""

    time_of_flight: ClassVar[bool] = False

    sensor: Literal["realsense"] = "realsense"
    color_size: tuple[PositiveInt, PositiveInt] = (1280, 720)
    """The width and height of the colour images."""
    depth_size: tuple[PositiveInt, PositiveInt] = (848, 480)
    """The width and height of the depth images."""
    projector: bool = True
    """Whether infrared dots are projected. Turn them off if they hide the calibration board."""


class StaggeredRgbdSettings(WiredRgbdSettings):
    """The base of the time-of-flight cameras whose exposure can be delayed from the sync pulse."""

    depth_delay_us: int | None = Field(default=None, ge=0, le=30_000)
    """The delay of the depth exposure. By default, the master staggers all wired cameras."""


class OrbbecNodeSettings(StaggeredRgbdSettings):
    """A `[capture.nodes.NAME]` table for a node with an Orbbec Femto Bolt or Femto Mega."""

    sensor: Literal["orbbec"] = "orbbec"
    network: bool = False
    """Whether to search the network for the camera, besides USB."""


class AzureKinectNodeSettings(StaggeredRgbdSettings):
    """A `[capture.nodes.NAME]` table for a node with an Azure Kinect."""

    sensor: Literal["azure_kinect"] = "azure_kinect"


class PolarizationCameraSettings(StrictModel):
    """The base of all nodes with a polarization camera."""

    time_of_flight: ClassVar[bool] = False

    serial: str | None = None
    """The camera's serial number. Required only if the PC has several cameras of this type."""
    exposure_ms: float = Field(default=8.0, gt=0, le=30)
    """The fixed exposure time. Automatic exposure and gamma are off, and the black level is 0."""
    gain_db: float = Field(default=0.0, ge=0, lt=48)
    """The fixed gain."""

    def get_camera_names(self, node: str) -> dict[CameraKind, str]:
        """Return the camera names by kind. The only camera has the same name as the `node`."""
        return {"polarization": node}


class PolarizationNodeSettings(PolarizationCameraSettings):
    """A `[capture.nodes.NAME]` table for a FLIR polarization camera that PySpin drives."""

    sensor: Literal["polarization"] = "polarization"
    bits: Literal[8, 16] = 8
    """The bit depth of the samples."""
    network: bool = True
    """Whether to search the network for the camera, besides USB."""


class GenicamFeatureSettings(PolarizationCameraSettings):
    """The base of the polarization cameras that are configured by standard feature names."""

    bits: Literal[8, 12] = 8
    """The bit depth. 12-bit samples are transferred packed if the camera supports that."""
    trigger: Literal["Software", "Line0", "Line1", "Line2", "Line3", "Line4"] = "Software"
    """The `TriggerSource`. A line must carry the sync pulse of the primary RGB-D camera."""
    polarized: bool = False
    """Declares that the camera has Sony's polarization sensor, if the node does not recognize
    it."""


class GenicamNodeSettings(GenicamFeatureSettings):
    """A `[capture.nodes.NAME]` table for a polarization camera with a GenTL producer."""

    sensor: Literal["genicam"] = "genicam"


class BaslerNodeSettings(GenicamFeatureSettings):
    """A `[capture.nodes.NAME]` table for a Basler polarization camera that pylon drives."""

    sensor: Literal["basler"] = "basler"
    network: bool = False
    """Whether to search the network for the camera, besides USB."""


NodeSettings = Annotated[
    KinectNodeSettings
    | RealsenseNodeSettings
    | OrbbecNodeSettings
    | AzureKinectNodeSettings
    | PolarizationNodeSettings
    | GenicamNodeSettings
    | BaslerNodeSettings,
    Field(discriminator="sensor"),
]

PHSPD_NODES: dict[str, NodeSettings] = {
    "polar": PolarizationNodeSettings(),
    **{f"kinect{number}": KinectNodeSettings() for number in (1, 2, 3)},
}

PHSPD_ACTIONS = {  # Zou et al. 2020, table 1.
    "group1": ("warming-up", "walking", "running", "jumping", "drinking", "lifting dumbbells"),
    "group2": ("sitting", "eating", "driving", "reading", "phoning", "waiting"),
    "group3": (
        *("presenting", "boxing", "posing", "throwing"),
        *("greeting", "hugging", "shaking hands"),
    ),
    "group4": ("free-style",),
}


class ActionGroup(StrictModel):
    """Actions that a subject performs in one take, in a new random order for each repeat."""

    actions: tuple[str, ...] = Field(min_length=1)
    """The names of the actions of one take. Each take gets a new random order."""
    repeats: int = Field(default=1, ge=1, le=100)
    """How many takes of this group each subject records."""


class CaptureSettings(StrictModel):
    """Settings of the recording rig: its network, timing, nodes and action plan."""

    listen: str = "0.0.0.0"
    """The address of the network interface on which the master listens. The default means all."""
    port: int = Field(default=5570, ge=1, le=65535)
    """The master's TCP port. Run `polarrig init` again after you change it."""
    fps: Literal[30, 15, 10] = 30
    """The frame rate of the polarization camera. FLIR's GigE model needs 15."""
    sync: Literal["nearest", "latest"] = "nearest"
    """`nearest` groups images by exposure time. `latest` requests the newest ones, as PHSPD did."""
    max_take_s: float = Field(default=1200.0, gt=0, le=MAX_TAKE_S)
    """Nodes stop recording after this duration, so that losing the master cannot fill a disk."""
    max_dropped: float = Field(default=0.01, ge=0, le=1)
    """The fraction of a camera's frames that a take may lose and still get the verdict keep."""
    low_disk_gb: float = Field(default=20.0, ge=0)
    """The console warns if a node has less free space. Below 1 GB, no take starts."""
    latency_ms: dict[DeviceName, Annotated[float, Field(ge=-500, le=500)]] | None = None
    """A table of latencies by camera name, which overrides the last sync take. It must list every
    colour and depth camera."""
    nodes: dict[DeviceName, NodeSettings] = Field(default=PHSPD_NODES, min_length=1)
    """One `[capture.nodes.NAME]` table for each node. The default is PHSPD's rig."""
    plan: dict[str, ActionGroup] = Field(
        default={
            name: ActionGroup(actions=actions, repeats=4 if len(actions) > 1 else 1)
            for name, actions in PHSPD_ACTIONS.items()
        }
    )
    """One `[capture.plan.NAME]` table for each group of actions. The default is PHSPD's plan."""

    @property
    def camera_names(self) -> list[str]:
        """The names of all nodes' cameras, in node order."""
        return [
            camera_name
            for node_name, node in self.nodes.items()
            for camera_name in node.get_camera_names(node_name).values()
        ]

    def get_recorded_fps(self, node: str) -> int:
        """Return the frame rate that `node` records.

        An RGB-D camera records every frame, except with `sync = "latest"`, where it follows `fps`.
        """
        is_rgbd = isinstance(self.nodes[node], _RgbdCameraSettings)
        return FREE_RUNNING_FPS if is_rgbd and self.sync == "nearest" else self.fps

    def resolve_node_settings(self, node: str) -> NodeSettings:
        """Return the settings that `node` receives, which include its staggered depth delay."""
        settings = self.nodes[node]
        if node not in (delays_us := self._depth_delays_us):
            return settings
        return settings.model_copy(update={"depth_delay_us": delays_us[node]})

    @property
    def _depth_delays_us(self) -> dict[str, int]:
        """The depth delay of each wired time-of-flight camera, by node name."""
        wired = {
            name: node
            for name, node in self.nodes.items()
            if isinstance(node, StaggeredRgbdSettings) and node.wired
        }
        names = sorted(wired, key=lambda name: wired[name].wired != "primary")
        delays_us = {name: index * _DEPTH_DELAY_STEP_US for index, name in enumerate(names)}
        return delays_us | {
            name: node.depth_delay_us
            for name, node in wired.items()
            if node.depth_delay_us is not None
        }

    @model_validator(mode="after")
    def _validate_wiring(self) -> Self:
        wired = [node for node in self.nodes.values() if isinstance(node, WiredRgbdSettings)]
        primary_sensors = [node.sensor for node in wired if node.wired == "primary"]
        if len(set(primary_sensors)) < len(primary_sensors):
            raise ValueError('two cameras of one type have wired = "primary"; expected one')
        if not primary_sensors and any(node.wired for node in wired):
            raise ValueError('a camera has wired = "secondary", but none has wired = "primary"')
        for name, node in self.nodes.items():
            is_wired = isinstance(node, GenicamFeatureSettings) and node.trigger != "Software"
            if is_wired and (self.fps != FREE_RUNNING_FPS or self.sync != "nearest"):
                raise ValueError(
                    f"{name} is triggered by a cable at {FREE_RUNNING_FPS} fps, which needs "
                    f'fps = {FREE_RUNNING_FPS} and sync = "nearest"'
                )
        delays_us = sorted(self._depth_delays_us.values())
        if len(delays_us) > _MAX_STAGGERED_CAMERA_COUNT:
            raise ValueError(
                f"{len(delays_us)} time-of-flight cameras are wired; at most "
                f"{_MAX_STAGGERED_CAMERA_COUNT} can be staggered without interference"
            )
        if any(second - first < _DEPTH_DELAY_STEP_US for first, second in pairwise(delays_us)):
            raise ValueError(
                f"the values of depth_delay_us are {delays_us}, so the cameras would interfere; "
                f"expected differences of at least {_DEPTH_DELAY_STEP_US}"
            )
        return self

    @model_validator(mode="after")
    def _validate_camera_names(self) -> Self:
        camera_names = self.camera_names
        for name in camera_names:
            if camera_names.count(name) > 1 or not re.match(_DEVICE_NAME_PATTERN, name):
                raise ValueError(
                    f"the camera name {name!r} is taken by another camera or too long (over 32 "
                    "characters); rename its node"
                )
        return self

    @model_validator(mode="after")
    def _validate_latencies(self) -> Self:
        if self.latency_ms is None:
            return self
        camera_names = self.camera_names
        # An omitted RGB-D camera would get zero latency, and be matched to the wrong frames.
        rgbd_camera_names = {name for name in camera_names if name not in self.nodes}
        if unknown_names := self.latency_ms.keys() - camera_names:
            problem = f"has the unknown camera {min(unknown_names)!r}"
        elif missing_names := rgbd_camera_names - self.latency_ms.keys():
            problem = f"omits the camera {min(missing_names)!r}"
        else:
            return self
        raise ValueError(f"latency_ms {problem}; it must list {', '.join(camera_names)}")
