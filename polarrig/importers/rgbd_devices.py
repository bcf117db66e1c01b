"""Find and check the RGB-D recordings of one take, and relate their clocks."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, Rig
from polarrig.importers.pairing import find_camera_footage
from polarrig.io.footage import list_visible_paths
from polarrig.io.rgbd.interface import RgbdDevice
from polarrig.io.rgbd.views import RGBD_SUFFIXES, load_stream_index, open_rgbd_file
from polarrig.take import MAX_CAMERAS, RgbdSource

logger = logging.getLogger(__name__)

_MIN_WALL_CLOCK_NS = 10**18
"""September 2001. A later timestamp counts from 1970, and not from a camera's start."""


def find_rgbd_recordings(arguments: Sequence[Path]) -> list[Path]:
    """Return the absolute paths of `arguments`, or of the recordings in the only directory.

    Raises:
        PolarrigError: A path is missing or repeated, or there are too many or none.
    """
    paths = [Path(path) for path in arguments]
    if len(paths) == 1 and paths[0].is_dir():
        children = list_visible_paths(paths[0])
        paths = [path for path in children if path.suffix.lower() in RGBD_SUFFIXES]
    if not 0 < len(paths) <= MAX_CAMERAS // 2:
        raise PolarrigError(
            f"Received {len(paths)} RGB-D recordings; expected 1 to {MAX_CAMERAS // 2}. Pass one "
            f"file per device ({', '.join(RGBD_SUFFIXES)}), or the directory that contains them."
        )
    for path in paths:
        if not path.is_file():
            raise PolarrigError(f"There is no file {path}. Check the path.")
    return find_camera_footage(paths)


def read_rgbd_devices(paths: Sequence[Path]) -> dict[Path, RgbdDevice]:
    """Read the device of each recording, or raise `PolarrigError` if one is invalid."""
    devices = {path: open_rgbd_file(path).read_device() for path in paths}
    for path, device in devices.items():
        device.validate_calibration(path)
    return devices


def read_factory_lenses(source: RgbdSource) -> Rig:
    """Return the cameras of an imported take with their factory lenses, and no common world."""
    cameras: list[Camera] = []
    for name, recording in source.recordings.items():
        device = open_rgbd_file(Path(recording.path)).read_device()
        cameras += (
            replace(device.color, name=name),
            replace(device.depth, name=recording.depth_camera),
        )
    return Rig(tuple(cameras))


def find_start_times_ns(devices: Mapping[Path, RgbdDevice]) -> dict[Path, int]:
    """Return, for each recording, the time on its own clock at which the take starts.

    Recordings share a clock if they were wired together, or if all have wall-clock timestamps.
    Otherwise each starts at its first image, and `annotate` estimates the offsets.

    Raises:
        PolarrigError: A file is invalid, or wall-clock timestamps show no common interval.
    """
    first_ns, last_ns = {}, {}
    for path in devices:
        streams = load_stream_index(path).values()
        first_ns[path] = min(int(rows[0, 0]) for rows in streams)
        last_ns[path] = max(int(rows[-1, 0]) for rows in streams)
    latest, earliest = (
        max(first_ns, key=first_ns.__getitem__),
        min(last_ns, key=last_ns.__getitem__),
    )
    gap_s = (first_ns[latest] - last_ns[earliest]) / 1e9
    has_wall_clock = min(first_ns.values()) > _MIN_WALL_CLOCK_NS
    if has_wall_clock and gap_s > 0:
        raise PolarrigError(
            f"{latest} starts {gap_s:,.1f} s after {earliest} ends. Pass the recordings of one "
            "take. If they are, the clocks of their capture PCs were not set."
        )
    if has_wall_clock or (gap_s <= 0 and all(device.is_wired for device in devices.values())):
        return dict.fromkeys(devices, min(first_ns.values()))
    if len(devices) > 1:
        logger.info("The recordings share no clock, so each starts at its first image")
    return first_ns
