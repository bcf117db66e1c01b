"""Import the recordings of RGB-D cameras, with their timestamps and factory calibration."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, Rig
from polarrig.importers.pairing import (
    get_distinguishing_name,
    infer_take_name,
    match_paths_to_cameras,
)
from polarrig.importers.registration import register_takes
from polarrig.importers.rgbd_devices import (
    find_rgbd_recordings,
    find_start_times_ns,
    read_rgbd_devices,
)
from polarrig.importers.rig_checks import apply_image_size, check_rig_geometry
from polarrig.io.calibration_files import read_calibration
from polarrig.io.rgbd.interface import RgbdDevice
from polarrig.io.rgbd.views import open_rgbd_views
from polarrig.settings import Gender, SubjectSettings
from polarrig.study import Study
from polarrig.take import RgbdRecording, RgbdSource, Take, TakeInfo
from polarrig.utils.files import require_utf8

logger = logging.getLogger(__name__)

type _CameraPairs = dict[Path, tuple[Camera, Camera]]
"""The color and the depth camera of each recording."""


def import_rgbd(
    study: Path | str,
    recordings: Sequence[Path],
    calibration: Path | None = None,
    *,
    take: str | None = None,
    subject: str | None = None,
    gender: Gender | None = None,
    board: bool = False,
) -> TakeInfo:
    """Add one take to a study. The recordings are referenced, not copied.

    Repeating an import updates the paths of the existing take's files.

    Args:
        study: The study's directory, which is created if necessary.
        recordings: One `.mkv`, `.bag` or `.db3` file per device, or the directory that has them.
        calibration: A calibration in metres with at least the devices' color cameras. Without it,
            one device has its factory calibration, and several have the study's current one.
        take: The take's name. The default is the name of the only file, or of their directory.
        subject: The subject's name. The default is a new subject, named after the take.
        gender: The subject's gender.
        board: Whether the take shows a calibration board, for `calibrate_study`.

    Returns:
        The take as stored in the study.

    Raises:
        PolarrigError: A recording is invalid, several devices have no calibration or do not match
            it, or the take conflicts with the study.
    """
    if board and (calibration or subject or gender):
        raise PolarrigError("--board excludes --calibration, --subject and --gender. Omit them.")
    paths = find_rgbd_recordings(recordings)
    devices = read_rgbd_devices(paths)
    if take is None:
        take = paths[0].stem if len(paths) == 1 else infer_take_name(paths)
    pairs, floor = _name_factory_cameras(devices), None
    if calibration is None and len(paths) > 1 and not board:
        calibration = _find_study_calibration(Study(Path(study)), take, pairs)
    if calibration is not None:
        given_rig = read_calibration(Path(calibration))
        pairs, floor = _apply_calibration(pairs, given_rig), given_rig.floor
    rig = Rig(tuple(camera for pair in pairs.values() for camera in pair), floor)
    if calibration is not None and len(paths) > 1:
        color_rig = Rig(rig.get_cameras_of_kind("color"))
        check_rig_geometry(color_rig, calibration, "Store its translations in metres")
    source = _create_source(devices, pairs)
    if board:
        info = TakeInfo(name=take, subject="", purpose="board", calibration=None, source=source)
        return register_takes(Path(study), [info], {}, {})[0]
    subject = take if subject is None else subject
    info = TakeInfo(name=take, subject=subject, calibration=None, source=source)
    settings = SubjectSettings(gender=gender) if gender else SubjectSettings()
    return register_takes(Path(study), [info], {take: rig}, {subject: settings})[0]


def open_rgbd_take(recordings: Sequence[Path]) -> tuple[Take, Rig]:
    """Open recordings outside any study, and return them with their factory calibration.

    The world of each device is its color camera's frame.

    Raises:
        PolarrigError: A recording is invalid.
    """
    devices = read_rgbd_devices(find_rgbd_recordings(recordings))
    pairs = _name_factory_cameras(devices)
    source = _create_source(devices, pairs)
    info = TakeInfo(name="recordings", subject="", calibration=None, source=source)
    rig = Rig(tuple(camera for pair in pairs.values() for camera in pair))
    return Take(info, open_rgbd_views(source, None)), rig


def _create_source(devices: Mapping[Path, RgbdDevice], pairs: _CameraPairs) -> RgbdSource:
    start_times_ns = find_start_times_ns(devices)
    recordings = {
        color.name: RgbdRecording(
            path=require_utf8(path), depth_camera=depth.name, start_ns=start_times_ns[path]
        )
        for path, (color, depth) in pairs.items()
    }
    is_wired = all(device.is_wired for device in devices.values())
    return RgbdSource(
        recordings=recordings, wired=is_wired and len(set(start_times_ns.values())) == 1
    )


def _name_factory_cameras(devices: Mapping[Path, RgbdDevice]) -> _CameraPairs:
    """Name the cameras after their serial numbers, which unlike file names outlast a take."""
    names = {path: device.serial for path, device in devices.items()}
    if len(set(names.values()) - {""}) < len(devices):
        names = {path: get_distinguishing_name(path, list(devices)) for path in devices}
    if len(set(names.values())) < len(devices):
        raise PolarrigError(
            f"The {len(devices)} recordings have neither distinct serial numbers nor distinct "
            "names. Give one recording per device, each named after its device."
        )
    return {
        path: (
            replace(devices[path].color, name=f"{name}_color", device=name),
            replace(devices[path].depth, name=f"{name}_depth", device=name),
        )
        for path, name in sorted(names.items(), key=lambda item: item[1])
    }


def _find_study_calibration(study: Study, take: str, pairs: _CameraPairs) -> Path:
    """Return the calibration of a take that is imported again, or else the study's current one."""
    if study.has_take(take) and (name := study.read_take_info(take).calibration):
        return study.get_calibration_path(name)
    color_names = [color.name for color, _ in pairs.values()]
    if study.settings_path.is_file() and (name := study.settings.real_calibration):
        path = study.get_calibration_path(name)
        if set(color_names) <= {camera.name for camera in read_calibration(path)}:
            return path
    raise PolarrigError(
        f"{len(pairs)} devices need their relative poses, and the study's current calibration "
        f"does not have {', '.join(color_names)}. Import a take of a board with --board and run "
        "`polarrig calibrate`, or pass --calibration, which `polarrig calibrate people` can make."
    )


def _apply_calibration(pairs: _CameraPairs, rig: Rig) -> _CameraPairs:
    """Replace the factory cameras by those of `rig`, which may lack the depth cameras."""
    color_names = [camera.name for camera in rig.get_cameras_of_kind("color")]
    paths = {color.name: path for path, (color, _) in pairs.items()}
    if not paths.keys() <= set(color_names):
        paths = match_paths_to_cameras(color_names, list(pairs), all_cameras=False)
    calibrated = {}
    for name, path in paths.items():
        logger.info("Matched camera %s to %s", name, path)
        factory_color, factory_depth = pairs[path]
        color = apply_image_size(rig[name], factory_color.size, f"The color stream of {path}")
        if (depth := rig.find_paired_camera(color)) and depth.kind == "depth":
            depth = apply_image_size(depth, factory_depth.size, f"The depth stream of {path}")
        else:
            device = name.removesuffix("_color")
            color = replace(color, device=device)
            pose = factory_depth.camera_from_world @ color.camera_from_world
            depth = replace(
                factory_depth, name=f"{device}_depth", device=device, camera_from_world=pose
            )
        calibrated[path] = color, depth
    return calibrated
