"""Reading and writing calibration files.

Anipose and Pose2Sim TOML, Caliscope's camera array and EasyMocap's YAML are read. Anipose TOML is
written.
"""

import tomllib
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import cv2
import numpy as np
import tomlkit
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, CameraKind, Polarimetry, Rig, validate_focal_lengths
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.io.easymocap import (
    MAX_CALIBRATION_BYTES,
    SOURCE_KEYS,
    CalibrationTable,
    read_easymocap_tables,
)
from polarrig.utils.files import read_text

VERSION = 1

_STORED_DECIMALS = 11

type _Vector3 = tuple[float, float, float]
_PositiveFloat = Annotated[float, Field(gt=0)]
_ImageSide = Annotated[int, Field(ge=0, le=2**15)]


def read_calibration(path: Path, *, read_poses: bool = True) -> Rig:
    """Read a calibration in any supported format.

    Args:
        path: A TOML file, or EasyMocap's intri.yml, extri.yml or their directory.
        read_poses: If false, only intrinsics are read, and every camera is at the origin.

    Returns:
        The rig. A camera's size is (0, 0) if the file does not state it.

    Raises:
        PolarrigError: The file is unreadable or malformed, or uses an unsupported camera model.
    """
    metadata: object
    if path.is_dir() or path.suffix.lower() in (".yml", ".yaml"):
        tables, metadata = read_easymocap_tables(path, read_poses), {}
    else:
        tables, metadata = _read_toml_tables(path)
    if not tables:
        raise PolarrigError(
            f"{path} describes no cameras. Give a calibration from Anipose, Pose2Sim, Caliscope "
            "or EasyMocap."
        )
    overrides = {} if read_poses else {"rotation": [0, 0, 0], "translation": [0, 0, 0]}
    cameras = tuple(
        _CameraTable.from_table(table | overrides, f"{path}, camera {table['name']}").to_camera()
        for table in tables
    )
    for camera in cameras:
        validate_focal_lengths(camera, path)
    ((name, count),) = Counter(camera.name for camera in cameras).most_common(1)
    if count > 1:
        raise PolarrigError(f"{path} has {count} cameras named {name!r}. Give each a unique name.")
    floor = _MetadataTable.from_table(metadata, f"{path}, metadata").floor
    return Rig(cameras, None if floor is None else np.array(floor))


def format_calibration_toml(rig: Rig) -> str:
    """Serialize `rig` as Anipose TOML, with extra keys for what Anipose does not model."""
    # aniposelib sorts the table keys as strings, so the indices are zero-padded.
    digit_count = len(str(len(rig.cameras) - 1))
    document = {
        f"cam_{index:0{digit_count}}": _serialize_camera(camera) for index, camera in enumerate(rig)
    }
    # aniposelib treats every other top-level key as a camera.
    document["metadata"] = {"polarrig_version": VERSION}
    if rig.floor is not None:
        document["metadata"]["floor"] = _round_values(rig.floor)
    return tomlkit.dumps(document)


def _serialize_camera(camera: Camera) -> CalibrationTable:
    table: CalibrationTable = {
        "name": camera.name,
        "size": [int(side) for side in camera.size],
        "matrix": _round_values(camera.matrix),
        "distortions": _round_values(camera.distortion),
        "rotation": _round_values(cv2.Rodrigues(camera.camera_from_world[:3, :3])[0].ravel()),
        "translation": _round_values(camera.camera_from_world[:3, 3]),
        "fisheye": camera.fisheye,
        "kind": camera.kind,
    }
    if camera.device is not None:
        table["device"] = camera.device
    if camera.kind == "depth":
        table["depth_scale"] = _round_values(camera.depth_scale)
        table["depth_offset_m"] = _round_values(camera.depth_offset_m)
    if camera.kind == "polarization":
        table |= {key: _round_values(value) for key, value in asdict(camera.polarimetry).items()}
        table["angle_sign"] = int(camera.polarimetry.angle_sign)
    return table


def _round_values(values: Any) -> Any:
    """Round to Python floats, so that reading and rewriting a rig reproduces the same text."""
    # Adding 0.0 converts negative zero to zero.
    return (np.round(np.asarray(values, float), _STORED_DECIMALS) + 0.0).tolist()


class _ExternalTable(BaseModel):
    """A table from another program's file. Unknown keys are ignored."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def from_table(cls, table: object, location: str) -> Self:
        """Validate `table`, or raise a `PolarrigError` that starts with `location`."""
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            details = error.errors()[0]
            key = f"`{details['loc'][0]}`" if details["loc"] else "the table"
            if details["type"] == "value_error":
                cause = details["msg"].removeprefix("Value error, ")
            elif details["type"] == "missing" and len(details["loc"]) == 1:
                cause = f"{key} is missing. Finish the calibration, or remove this camera"
            else:
                cause = f"{key} is malformed ({details['msg']}). Correct it there"
            source_keys = table.get(SOURCE_KEYS) if isinstance(table, dict) else None
            if isinstance(source_keys, dict):
                for field, source_key in source_keys.items():
                    cause = cause.replace(f"`{field}`", str(source_key))
            raise PolarrigError(f"{location}: {cause}.") from error


class _MetadataTable(_ExternalTable):
    polarrig_version: int = VERSION
    floor: tuple[float, float, float, float] | None = None

    @model_validator(mode="after")
    def _validate_metadata(self) -> Self:
        if self.polarrig_version > VERSION:
            raise ValueError(
                f"the file is from a newer polarrig: it has version {self.polarrig_version}, and "
                f"the latest supported version is {VERSION}. Upgrade polarrig to read it"
            )
        if self.floor and abs((length := np.linalg.norm(self.floor[:3])) - 1) > 1e-3:
            raise ValueError(
                f"the up vector at the start of `floor` has length {length:g}; expected 1. "
                "Normalize it"
            )
        return self


class _CameraTable(_ExternalTable):
    fisheye: bool = False
    name: str = Field(min_length=1)
    size: tuple[_ImageSide, _ImageSide]
    matrix: tuple[_Vector3, _Vector3, _Vector3]
    distortions: list[float] = Field(min_length=4)
    rotation: list[float]
    translation: _Vector3
    kind: CameraKind = "color"
    device: str | None = None
    depth_scale: _PositiveFloat = 1.0
    depth_offset_m: float = 0.0
    dark_level: float = Field(default=0.0, ge=0, lt=1)
    gains: tuple[_PositiveFloat, _PositiveFloat, _PositiveFloat, _PositiveFloat] = (1.0,) * 4
    angle_zero_deg: float = 0.0
    angle_sign: Literal[1, -1] = 1

    @field_validator("distortions", "rotation", "translation", mode="before")
    @classmethod
    def _flatten_vector(cls, value: object) -> object:
        """Accept row vectors, column vectors and flat lists."""
        return np.array(value, object).ravel().tolist()

    @model_validator(mode="after")
    def _validate_intrinsics(self) -> Self:
        (fx, skew, _), (lower_skew, fy, _), last_row = self.matrix
        if self.fisheye and any(self.distortions[4:]):
            raise ValueError(
                f"`distortions` has {len(self.distortions)} coefficients; expected four, k1 to k4, "
                "for a fisheye lens. Check `fisheye`"
            )
        if any(self.distortions[8:]):
            raise ValueError(
                f"`distortions` has {len(self.distortions)} coefficients; expected at most eight, "
                "without thin-prism or tilt terms. Calibrate again with `polarrig calibrate videos`"
            )
        if min(fx, fy) <= 0 or abs(skew) > 1e-5 * fx or lower_skew or last_row != (0, 0, 1):
            raise ValueError(
                f"`matrix` is {[list(row) for row in self.matrix]}; expected "
                "[[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with positive focal lengths. "
                "Check that it is not transposed and has no skew"
            )
        if len(self.rotation) != 3 and not _is_rotation_matrix(self.rotation):
            raise ValueError(
                "`rotation` is neither a rotation vector nor a 3x3 rotation matrix. "
                "Check that it is not scaled or mirrored"
            )
        return self

    def to_camera(self) -> Camera:
        rotation = np.array(self.rotation)
        if rotation.size == 9:
            # The rotation vector restores the orthonormality that the file's rounding lost.
            rotation = cv2.Rodrigues(rotation.reshape(3, 3))[0]
        coefficient_count = 4 if self.fisheye else 8 if any(self.distortions[5:]) else 5
        return Camera(
            name=self.name,
            kind=self.kind,
            size=self.size,
            matrix=np.array(self.matrix),
            camera_from_world=make_rigid_transform(rotation, np.array(self.translation)),
            distortion=np.pad(self.distortions, (0, 4))[:coefficient_count],
            device=self.device,
            depth_scale=self.depth_scale,
            depth_offset_m=self.depth_offset_m,
            polarimetry=Polarimetry(
                self.dark_level, self.gains, self.angle_zero_deg, self.angle_sign
            ),
            fisheye=self.fisheye,
        )


def _is_rotation_matrix(values: list[float]) -> bool:
    if len(values) != 9:
        return False
    matrix = np.reshape(values, (3, 3))
    return bool(np.allclose(matrix @ matrix.T, np.eye(3), atol=2e-3) and np.linalg.det(matrix) > 0)


def _read_toml_tables(path: Path) -> tuple[list[CalibrationTable], Any]:
    """Return the camera tables, each with a `name`, and the metadata table."""
    try:
        document = tomllib.loads(read_text(path, MAX_CALIBRATION_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise PolarrigError(
            f"{path} is not TOML ({error}). Give Anipose, Pose2Sim or Caliscope TOML, "
            "or EasyMocap's intri.yml."
        ) from error
    metadata = document.pop("metadata", {})
    if isinstance(caliscope_cameras := document.get("cameras"), dict):
        document = {f"cam_{number}": table for number, table in caliscope_cameras.items()}
    tables = [
        # Caliscope writes "null" for parameters that it has not calibrated yet.
        {"name": key} | {field: value for field, value in table.items() if value != "null"}
        for key, table in document.items()
        if isinstance(table, dict)
        and table.keys() & {"size", "matrix", "distortions", "rotation", "translation"}
        and table.get("ignore") is not True
    ]
    return tables, metadata
