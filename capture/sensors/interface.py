"""The interface that hardware drivers and simulated sensors implement."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import CameraKind
from polarrig.io.codecs import StreamKind
from polarrig.settings.capture import NodeSettings
from polarrig.utils.arrays import ImageArray


class SensorError(PolarrigError):
    """The sensor or its vendor library is missing or has failed. A node retries opening it."""


@dataclass(frozen=True)
class SensorFrame:
    """One sample of one stream of a sensor."""

    kind: StreamKind
    sample: ImageArray = field(repr=False)
    """In the conventions of `polarrig.take.CameraView`. The driver must not reuse the buffer."""
    device_ns: int
    """The end of the exposure on the sensor's own clock, up to a constant offset."""
    exposure_ns: int = 0
    """The exposure duration, or 0 if it is unknown or `device_ns` is the exposure's middle."""
    lost_count: int = 0
    """How many frames the camera exposed since the previous one, but failed to transfer."""

    @property
    def camera_kind(self) -> CameraKind:
        """The camera that produces the stream. All auxiliary streams belong to the depth camera."""
        return self.kind if self.kind == "color" or self.kind == "polarization" else "depth"

    @property
    def is_primary(self) -> bool:
        """Whether the frame belongs to its camera's main stream, and not to an auxiliary one."""
        return self.kind == self.camera_kind


class Sensor(Protocol):
    """An open sensor that is streaming."""

    def read_frame(self) -> SensorFrame | None:
        """Return the next frame as soon as it arrives, or None after a fraction of a second."""

    def get_details(self) -> Mapping[CameraKind, Mapping[str, Any]]:
        """Return JSON metadata of each camera, such as its intrinsics, to store in recordings.

        It is called once frames are arriving, and again for as long as the result is empty.
        """


@runtime_checkable
class TriggeredSensor(Protocol):
    """The additional method of a `Sensor` that exposes only on a software trigger."""

    def trigger_exposure(self) -> None:
        """Start one exposure. It is called while another thread is blocked in `read_frame`."""


type SensorOpener = Callable[[NodeSettings], AbstractContextManager[Sensor]]
"""Opens a sensor for the duration of a `with` block, or raises `SensorError`."""


@dataclass(frozen=True, kw_only=True)
class SensorDriver[SettingsT: NodeSettings]:
    """How to open one type of sensor, and what the node, the master and `doctor` expect of it."""

    display_name: str
    """The name that `polarrig doctor` prints."""
    default_settings: SettingsT
    """The settings with which `polarrig doctor` opens the sensor. They search no network."""
    always_searches_network: bool = False
    """Whether the driver cannot prevent that search. `doctor` then needs `--network`."""
    open_sensor: Callable[[SettingsT], AbstractContextManager[Sensor]]
    """Opens the sensor, or raises `SensorError`. Only this may import the vendor's library."""
    stream_kinds: tuple[StreamKind, ...]
    """All the streams that the sensor delivers."""
    required_stream_kinds: tuple[StreamKind, ...]
    """The streams that `polarrig doctor` requires at the full frame rate."""
    triggered: bool
    """Whether it is a `TriggeredSensor`. Otherwise it is free-running, at 30 fps."""
    required_disk_mb_s: int
    """The sustained write rate that recording needs."""
    low_fps_remedy: str
    """Advice to the user if the frame rate is too low, as a full sentence."""


def import_vendor_module(name: str, extra: str) -> ModuleType:
    """Import a vendor's module `name`, which the install extra `extra` provides.

    Raises:
        SensorError: If the module, or a library that it links to, is missing.
    """
    try:
        return import_module(name)
    except (ImportError, OSError) as error:
        raise SensorError(
            f"Cannot import {name} ({error}). Run `pip install '.[{extra}]'` in polarrig's source "
            "directory."
        ) from error


def find_camera_index(serials: Sequence[str], serial: str | None, description: str) -> int:
    """Return the index in `serials` of `serial`, or of the only camera if `serial` is None.

    Raises:
        SensorError: If no camera or several match. The message starts with `description`.
    """
    indices = [index for index, found in enumerate(serials) if serial in (None, found)]
    if len(indices) != 1:
        expected = "exactly one" if serial is None else f"serial {serial}"
        raise SensorError(
            f"{description} found: {', '.join(serials) or 'none'}; expected {expected}. "
            "Connect the camera, or set its `serial` in study.toml."
        )
    return indices[0]
