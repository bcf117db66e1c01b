"""Write a dataset in PHSPD's layout. This needs no study.

Write each take's files with a `TakeWriter`, call its `finalize_take`, and then call
`write_manifest`. Inputs follow polarrig's conventions: images are unmirrored, and normals point
towards the camera.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from polarrig.geometry.camera import Rig
from polarrig.geometry.patch import ImagePatch
from polarrig.io.images import encode_image
from polarrig.io.png import encode_png
from polarrig.phspd import labels
from polarrig.phspd.calibration import encode_rig
from polarrig.phspd.data_card import DATA_CARD_FILE_NAME, render_data_card
from polarrig.phspd.layout import POLAR_CAMERA, SAMPLE_FILE_NAME, TakeFiles, get_camera_kind
from polarrig.phspd.manifest import MANIFEST_FILE_NAME, Manifest, SubjectEntry, TakeEntry
from polarrig.phspd.published import find_incompatibilities, select_published_calibrations
from polarrig.phspd.views import NO_IMAGE
from polarrig.utils.arrays import BoolArray, ImageArray, IntArray
from polarrig.utils.files import compute_checksum, make_natural_sort_key, write_atomically

_COLOR_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 92)
# Two polarizer angles are stored in the color channels, so chroma subsampling must be off.
_POLAR_JPEG_OPTIONS = (
    *(cv2.IMWRITE_JPEG_QUALITY, 95),
    *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
)
_BOX_CAMERAS = (POLAR_CAMERA, "color2")
"""The cameras whose bounding boxes are the columns of `bbx.txt`."""


def write_if_changed(path: Path, data: bytes) -> None:
    """Write `data` atomically, unless `path` already contains it.

    An unchanged file keeps its modification time, so incremental backups skip it.
    """
    if not (path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data):
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(data)


def encode_polarization_jpegs(planes: ImageArray) -> list[bytes]:
    """Encode 8-bit or 16-bit `planes`, shape (4, height, width), as PHSPD's two JPEGs."""
    planes = planes if planes.dtype == np.uint8 else (planes >> 8).astype(np.uint8)
    return [
        encode_image(".jpg", cv2.merge([*pair, np.zeros_like(pair[0])]), _POLAR_JPEG_OPTIONS)
        for pair in (planes[:2], planes[2:])
    ]


@dataclass(frozen=True)
class TakeWriter:
    """Writes one take's files and records their checksums."""

    files: TakeFiles
    rig: Rig
    """Cameras with PHSPD's names and no distortion. Only the polarization camera is required."""
    write_function: Callable[[Path, bytes], object] = write_if_changed
    checksums: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each written file, by its path relative to the dataset's root."""

    def write_image(self, camera: str, frame: int, pixels: ImageArray) -> None:
        """Write 8-bit BGR (height, width, 3), or 16-bit depth in millimetres (height, width)."""
        mirrored = cv2.flip(pixels, 1)
        if get_camera_kind(camera) == "color":
            data = encode_image(".jpg", mirrored, _COLOR_JPEG_OPTIONS)
        else:
            data = encode_png(mirrored)
        self.write_file(self.files.get_image_path(camera, frame), data)

    def write_polarization(
        self, frame: int, channels: ImageArray, *, jpegs: bool = True, lossless: bool = True
    ) -> None:
        """Write a polarization image.

        Args:
            frame: The frame number.
            channels: 8-bit or 16-bit values, shape (height, width, 4).
            jpegs: Write PHSPD's two JPEGs, which every reader but polarrig's needs.
            lossless: Write a PNG. A take must have one for every frame, or for none.
        """
        planes = np.ascontiguousarray(np.moveaxis(channels, -1, 0))
        if lossless:
            stacked = planes.reshape(-1, planes.shape[2])
            self.write_file(self.files.get_polar_lossless_path(frame), encode_png(stacked))
        if jpegs:
            first_pair, second_pair = encode_polarization_jpegs(planes)
            self.write_file(self.files.get_image_path(POLAR_CAMERA, frame), first_pair)
            self.write_file(self.files.get_polar_90_135_path(frame), second_pair)

    def write_mask(self, camera: str, frame: int, mask: ImagePatch) -> tuple[int, int, int, int]:
        """Write a silhouette, and return its (left, right, top, bottom) for `write_boxes`."""
        mask = mask.crop_to_content(self.rig[camera].size)
        self.write_file(self.files.get_mask_path(camera, frame), labels.encode_mask(mask))
        return mask.bounds

    def write_normals(self, frame: int, normals: ImagePatch) -> None:
        """Write unit normals (height, width, 3) in the camera frame, with 0 for no label."""
        data = labels.encode_normals(normals, self.rig[POLAR_CAMERA].size)
        self.write_file(self.files.get_normals_path(frame), data)

    def write_segmentation(self, camera: str, frame: int, mask: BoolArray) -> None:
        """Write the mask (height, width) of the depth pixels that show the subject."""
        path = self.files.get_segmentation_path(camera, frame)
        self.write_file(path, labels.encode_segmentation(mask))

    def write_clothing(self, frame: int, clothing: labels.ClothingOffsets) -> None:
        """Write a frame's clothed surface."""
        self.write_file(self.files.get_surface_path(frame), labels.encode_clothing(clothing))

    def write_bodies(self, bodies: labels.BodyLabels) -> None:
        """Write the tables of SMPL parameters and of joints."""
        parameters = bodies.translations, bodies.betas, bodies.poses
        self.write_file(self.files.parameters_path, labels.encode_table(bodies.frames, *parameters))
        self.write_file(self.files.joints_path, labels.encode_table(bodies.frames, bodies.joints))

    def write_boxes(self, frames: IntArray, boxes: Mapping[str, IntArray]) -> None:
        """Write the table of mask bounding boxes.

        Args:
            frames: The labelled frame numbers.
            boxes: Arrays of shape (frames, 4), by camera. A missing camera gets zeros.
        """
        columns = (boxes.get(camera, np.zeros((len(frames), 4))) for camera in _BOX_CAMERAS)
        self.write_file(self.files.boxes_path, labels.encode_table(frames, *columns, digits=0))

    def write_times(self, times_ns: Mapping[str, IntArray]) -> None:
        """Write each camera's exposure time for each frame, in nanoseconds or as `NO_IMAGE`."""
        rows = zip(*(times.tolist() for times in times_ns.values()), strict=True)
        lines = [["frame", *times_ns]]
        for frame, row in enumerate(rows):
            lines.append([str(frame), *("-" if time == NO_IMAGE else str(time) for time in row)])
        text = "".join(" ".join(line) + "\n" for line in lines)
        self.write_file(self.files.times_path, text.encode())

    def finalize_take(self, **entry_fields: Any) -> TakeEntry:
        """Write the calibration and `SHA256SUMS`, and return the take's manifest entry.

        Args:
            **entry_fields: The `TakeEntry` fields that do not follow from the rig or the files.
        """
        calibration = encode_rig(self.rig)
        calibration_name = f"CamParams-{hashlib.sha256(calibration).hexdigest()[:12]}.pkl"
        write_if_changed(self.files.root / calibration_name, calibration)
        lines = (f"{self.checksums[path]}  {path}\n" for path in sorted(self.checksums))
        write_if_changed(self.files.checksums_path, "".join(lines).encode())
        floor, polar_camera = self.rig.floor, self.rig[POLAR_CAMERA]
        return TakeEntry(
            calibration=calibration_name,
            sizes={camera.name: camera.size for camera in self.rig},
            polarimetry=polar_camera.polarimetry,
            floor=None if floor is None else tuple(floor @ polar_camera.world_from_camera),
            checksums=compute_checksum(self.files.checksums_path),
            **entry_fields,
        )

    def write_file(self, path: Path, data: bytes) -> None:
        """Write `data` to `path`, which must be inside the dataset, and record its checksum."""
        self.write_function(path, data)
        relative_path = "/".join(path.parts[len(self.files.root.parts) :])  # `relative_to` is slow.
        self.checksums[relative_path] = hashlib.sha256(data).hexdigest()


def write_manifest(
    root: Path,
    subjects: Mapping[str, SubjectEntry],
    takes: Mapping[str, TakeEntry],
    spot_check: str = "",
) -> Manifest:
    """Write the manifest, the data card and the calibration files that PHSPD's readers open.

    Args:
        root: The dataset's directory.
        subjects: The subjects by name. Those without a take are omitted from the manifest.
        takes: The entries from `TakeWriter.finalize_take`, by take name.
        spot_check: The result of reviewing randomly sampled frames, as text.

    Returns:
        The manifest as written.
    """
    take_names = sorted(takes, key=make_natural_sort_key)
    manifest = Manifest(
        subjects={takes[name].subject: subjects[takes[name].subject] for name in take_names},
        takes={name: takes[name] for name in take_names},
        spot_check=spot_check,
    )
    published_calibrations = select_published_calibrations(manifest)
    for published_name, source_name in published_calibrations.items():
        write_if_changed(root / published_name, (root / source_name).read_bytes())
    write_if_changed(root / DATA_CARD_FILE_NAME, render_data_card(manifest).encode())

    take_calibrations = sorted({take.calibration for take in takes.values()})
    file_names = [DATA_CARD_FILE_NAME, *published_calibrations, *take_calibrations]
    if (root / SAMPLE_FILE_NAME).exists():
        file_names.append(SAMPLE_FILE_NAME)
    checksums = {name: compute_checksum(root / name) for name in file_names}
    manifest = manifest.model_copy(
        update={"checksums": checksums, "incompatibilities": find_incompatibilities(manifest)}
    )
    write_if_changed(root / MANIFEST_FILE_NAME, manifest.model_dump_json(indent=1).encode())
    return manifest
