"""Encode and read each kind of label file, converting between PHSPD's conventions and ours.

Every `read_*` function raises `PolarrigError` if its file is missing or malformed.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from scipy import io

from polarrig.errors import PolarrigError
from polarrig.geometry.patch import ImagePatch
from polarrig.io.npz import read_npz
from polarrig.io.pickles import encode_pickle, load_pickle
from polarrig.phspd.layout import TakeFiles
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray
from polarrig.utils.files import read_text

_NORMAL_MARGIN_PX = 10
"""The margin that a stored normal map keeps around its labelled pixels."""
_JOINT_COUNT = 24
_BETA_COUNT = 10
# Angles and offsets are stored as 16-bit fixed-point numbers.
_STEPS_PER_RADIAN = 10_000
_STEPS_PER_METRE = 10_000
_MAT_HEADER_TEXT_BYTES = 116
_MAX_TABLE_BYTES = 2**30
_PARSE_ERRORS = (
    *(ValueError, TypeError, LookupError, AttributeError, EOFError),
    *(zlib.error, io.matlab.MatReadError, NotImplementedError),
)


@dataclass(frozen=True, eq=False)
class BodyLabels:
    """The SMPL labels of a take's labelled frames, in the polarization camera's frame."""

    frames: IntArray
    """The ascending frame numbers, shape (frames,)."""
    translations: FloatArray
    """In metres, shape (frames, 3)."""
    betas: FloatArray
    """The shape coefficients, shape (frames, 10)."""
    poses: FloatArray
    """Rotation vectors in radians, shape (frames, 24, 3)."""
    joints: FloatArray
    """In metres, shape (frames, 24, 3)."""

    def __len__(self) -> int:
        return len(self.frames)

    @classmethod
    def from_files(cls, files: TakeFiles) -> Self:
        """Read a take's `shape_smpl.txt` and `pose.txt`.

        Raises:
            PolarrigError: A file is unreadable, or the two list different frames.
        """
        frames, parameters = read_table(files.parameters_path, 3 + _BETA_COUNT + 3 * _JOINT_COUNT)
        joint_frames, joints = read_table(files.joints_path, 3 * _JOINT_COUNT)
        if not np.array_equal(frames, joint_frames):
            raise PolarrigError(
                f"{files.joints_path} and {files.parameters_path.name} list different frames. "
                "Copy both again."
            )
        translations, betas, poses = np.split(parameters, [3, 3 + _BETA_COUNT], axis=1)
        shape = -1, _JOINT_COUNT, 3
        return cls(frames, translations, betas, poses.reshape(shape), joints.reshape(shape))


@dataclass(frozen=True, eq=False)
class ClothingOffsets:
    """The clothed surface, as an offset of each body vertex along its normal."""

    offsets_m: FloatArray
    """Positive outwards, shape (vertices,)."""
    observed: BoolArray
    """Whether a depth camera observed each vertex. The other offsets are interpolated."""

    def displace_vertices(self, vertices: FloatArray, faces: IntArray) -> FloatArray:
        """Return the clothed vertices (vertices, 3), given the fitted body's mesh in metres."""
        # This module loads numba, which is slow to import and which most readers never need.
        from polarrig.geometry.mesh import compute_vertex_normals

        return vertices + self.offsets_m[:, None] * compute_vertex_normals(vertices, faces)


def encode_table(frames: IntArray, *columns: FloatArray, digits: int = 7) -> bytes:
    """Encode a text table with one line per frame: its number, then its values.

    The published reader splits at single spaces, so lines must have no trailing space.

    Args:
        frames: The frame numbers, shape (frames,).
        *columns: Arrays of shape (frames, ...), which are flattened and concatenated.
        digits: The number of decimal places.
    """
    values = [np.reshape(column, (len(frames), -1)) for column in columns if len(frames)]
    table = np.column_stack([frames, *values])
    np.savetxt(buffer := BytesIO(), table, ["%d", *[f"%.{digits}f"] * (table.shape[1] - 1)])
    return buffer.getvalue()


def read_table(path: Path, column_count: int) -> tuple[IntArray, FloatArray]:
    """Read a text table as sorted frame numbers (frames,) and values (frames, column_count)."""
    text = read_text(path, max_bytes=_MAX_TABLE_BYTES)
    lines = [line for line in text.splitlines() if line.strip()]
    with _translate_read_errors(path):
        table = np.loadtxt(lines, ndmin=2) if lines else np.empty((0, 1 + column_count))
        if table.shape[1] != 1 + column_count or not np.isfinite(table).all():
            raise ValueError(f"expected {1 + column_count} finite numbers on each line")
    table = table[np.argsort(table[:, 0], kind="stable")]
    return table[:, 0].astype(int), table[:, 1:]


def encode_mask(mask: ImagePatch) -> bytes:
    """Encode a silhouette as the pickled tuple (values, left, right, top, bottom)."""
    return encode_pickle((np.ascontiguousarray(mask.values, np.uint8), *mask.bounds))


def read_mask(path: Path) -> ImagePatch:
    """Read a silhouette as a boolean patch."""
    with _translate_read_errors(path):
        values, left, right, top, bottom = load_pickle(path)
        return ImagePatch(values.reshape(bottom - top, right - left) > 0, int(left), int(top))


def encode_normals(normals: ImagePatch, image_size: tuple[int, int] | None = None) -> bytes:
    """Encode normals as the pickled list [(zenith, azimuth) angles, top, bottom, left, right].

    Args:
        normals: Unit vectors (height, width, 3) towards the camera, and 0 for unlabelled pixels.
        image_size: If given, the labels are cropped with PHSPD's margin in an image of this size.
    """
    from polarrig.phspd.normal_angles import quantize_normals  # It loads numba.

    vectors = np.ascontiguousarray(normals.values, np.float32)
    # With both angles in one integer, cropping is several times as fast as it is for the vectors.
    pairs = quantize_normals(vectors.ravel(), _STEPS_PER_RADIAN).view(np.int32)
    patch = replace(normals, values=pairs.reshape(vectors.shape[:2]))
    if image_size:
        patch = patch.crop_to_content(image_size, _NORMAL_MARGIN_PX)
    angles = np.ascontiguousarray(patch.values).view(np.int16).reshape(*patch.values.shape, 2)
    left, right, top, bottom = patch.bounds
    return encode_pickle([angles, top, bottom, left, right])


def read_normals(path: Path) -> ImagePatch:
    """Read unit normals (height, width, 3) towards the camera, with 0 for unlabelled pixels."""
    with _translate_read_errors(path):
        angles, top, bottom, left, right = load_pickle(path)
        angles = angles.reshape(bottom - top, right - left, 2) / np.float32(_STEPS_PER_RADIAN)
        zenith, azimuth = np.moveaxis(angles, -1, 0)
    sin_zenith = np.sin(zenith)
    x, y = sin_zenith * np.sin(azimuth), sin_zenith * np.cos(azimuth)
    z = np.cos(zenith) * (zenith != 0)
    return ImagePatch(-np.stack([x, y, z], axis=-1), int(left), int(top))


def encode_segmentation(mask: BoolArray) -> bytes:
    """Encode a mask (height, width) as a MAT file of 1-based (column, row) coordinates."""
    pixels = cv2.findNonZero(mask.view(np.uint8))
    coordinates = np.empty((0, 2)) if pixels is None else pixels.reshape(-1, 2) + 1
    io.savemat(buffer := BytesIO(), {"uv": coordinates.astype(np.int16)})
    # SciPy's header text has a timestamp, which would change the checksum on every run.
    header = b"MATLAB 5.0 MAT-file".ljust(_MAT_HEADER_TEXT_BYTES)
    return header + buffer.getvalue()[_MAT_HEADER_TEXT_BYTES:]


def read_segmentation(path: Path, size: tuple[int, int]) -> BoolArray:
    """Read a depth segmentation as a mask (height, width), where `size` is (width, height)."""
    mask = np.zeros(size[::-1], bool)
    with _translate_read_errors(path), path.open("rb") as file:
        columns, rows = io.loadmat(file)["uv"].reshape(-1, 2).astype(int).T - 1
        mask.flat[np.ravel_multi_index((rows, columns), mask.shape)] = True
    return mask


def encode_clothing(clothing: ClothingOffsets) -> bytes:
    """Encode clothing offsets as an npz file, at a resolution of 0.1 mm."""
    offsets = np.rint(clothing.offsets_m * _STEPS_PER_METRE).astype(np.int16)
    np.savez(buffer := BytesIO(), offsets=offsets, seen=clothing.observed)
    return buffer.getvalue()


def read_clothing(path: Path) -> ClothingOffsets:
    """Read the clothing offsets of one frame."""
    with _translate_read_errors(path):
        stored = read_npz(path, ("offsets", "seen"))
        return ClothingOffsets(stored["offsets"] / _STEPS_PER_METRE, stored["seen"])


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Convert I/O and parsing errors into a `PolarrigError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise PolarrigError(f"Cannot read {path}: {error.strerror}. Copy it again.") from error
    except _PARSE_ERRORS as error:
        raise PolarrigError(f"{path} is not in PHSPD's format ({error}). Copy it again.") from error
