"""Read a dataset in PHSPD's layout: either a polarrig export or the original dataset.

    for take in Dataset.open(directory).split("train"):
        for frame, joints in zip(take.bodies.frames, take.bodies.joints):
            channels, normals = take.polar(frame), take.normals(frame)

Images are returned unmirrored. Labels are in the polarization camera's frame, and normals point
towards the camera.
"""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from math import ceil
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import numpy as np

from polarrig.errors import PolarrigError, UnreadableImage
from polarrig.geometry.camera import Camera, Polarimetry, Rig
from polarrig.geometry.patch import ImagePatch
from polarrig.io.footage import list_visible_paths
from polarrig.phspd import labels, published
from polarrig.phspd.calibration import read_rig
from polarrig.phspd.layout import POLAR_CAMERA, TakeFiles
from polarrig.phspd.manifest import Manifest, SubjectEntry, TakeEntry
from polarrig.phspd.polarimetry import PolarizationSample, estimate_polarimetry
from polarrig.phspd.views import read_camera_image
from polarrig.polarization import IDEAL_POLARIMETRY, calibrated
from polarrig.settings import Split
from polarrig.utils.arrays import BoolArray, FloatArray, ImageArray

logger = logging.getLogger(__name__)

# The approximate number of takes, and of frames per take, sampled to estimate the polarimetry.
_POLARIMETRY_TAKE_COUNT = 4
_POLARIMETRY_FRAME_COUNT = 3


@dataclass(frozen=True, eq=False)
class Dataset:
    """A dataset in PHSPD's layout. Iterating over it yields its takes."""

    root: Path
    manifest: Manifest | None
    """None for the original dataset."""

    @classmethod
    def open(cls, root: Path | str) -> Self:
        """Open the dataset in the directory `root`. Images and labels are read on demand.

        Raises:
            PolarrigError: `root` contains no takes, or its manifest is invalid.
        """
        dataset = cls(Path(root).resolve(), Manifest.load(Path(root)))
        if dataset.manifest and not dataset.takes:
            raise PolarrigError(
                f"The manifest in {root} lists no takes. Run `polarrig export` to completion."
            )
        if not dataset.takes:
            raise PolarrigError(
                f"{root} holds no takes in PHSPD's layout. Pass the directory that contains "
                "polarization_images, pose and the CamParams files."
            )
        return dataset

    @cached_property
    def takes(self) -> Mapping[str, "DatasetTake"]:
        """The takes by name: from the manifest, or else from the image directories."""
        entries: Mapping[str, TakeEntry | None] = {}
        if self.manifest:
            entries = self.manifest.takes
        elif (image_root := self.root / "polarization_images").is_dir():
            paths = list_visible_paths(image_root)
            entries = {unquote(path.name): None for path in paths if path.is_dir()}
        return {
            name: DatasetTake(self, TakeFiles(self.root, name), entry)
            for name, entry in entries.items()
        }

    def __iter__(self) -> Iterator["DatasetTake"]:
        return iter(self.takes.values())

    def split(self, split: Split) -> list["DatasetTake"]:
        """Return the takes whose subjects are in `split`: "train", "validation" or "test"."""
        return [take for take in self if take.subject_entry.split == split]

    @cached_property
    def estimated_polarimetry(self) -> Polarimetry:
        """The channel gains, angle offset and sign that best explain the normal labels.

        Only the original dataset needs this estimate, because a manifest states the values.
        """
        return estimate_polarimetry(self._sample_polarization_and_normals())

    def _sample_polarization_and_normals(self) -> Iterator[PolarizationSample]:
        """Yield the samples of a few evenly spaced takes. An unusable take is replaced."""
        takes = [take for take in self if take.files.joints_path.exists()]
        stride, used_count = max(1, len(takes) // _POLARIMETRY_TAKE_COUNT), 0
        for take in chain.from_iterable(takes[offset::stride] for offset in range(stride)):
            try:
                samples = list(take.sample_polarization_and_normals())
            except PolarrigError as error:
                logger.warning("Estimating the polarimetry without %s: %s", take.name, error)
                continue
            yield from samples
            used_count += bool(samples)
            if used_count == _POLARIMETRY_TAKE_COUNT:
                return


@dataclass(frozen=True, eq=False)
class DatasetTake:
    """One take of a `Dataset`. A missing or malformed file raises `PolarrigError` when read."""

    dataset: Dataset
    files: TakeFiles
    entry: TakeEntry | None
    """None in the original dataset, whose metadata comes from `polarrig.phspd.published`."""

    @property
    def name(self) -> str:
        return self.files.take_name

    @property
    def subject(self) -> str:
        """The subject's name."""
        return self.entry.subject if self.entry else published.parse_subject_name(self.name)

    @property
    def subject_entry(self) -> SubjectEntry:
        """The subject's gender, split and body model. The original dataset has no model digest."""
        if self.dataset.manifest:
            return self.dataset.manifest.subjects[self.subject]
        gender, split = published.get_gender(self.subject), published.get_split(self.subject)
        model = published.BODY_MODELS.get(gender, "SMPL")
        return SubjectEntry(gender=gender, split=split, body_model=model, body_model_digest="")

    @cached_property
    def frame_count(self) -> int:
        """The number of frames, including unlabelled ones."""
        return self.entry.frames if self.entry else self.files.count_frames()

    @cached_property
    def rig(self) -> Rig:
        """The cameras. For the original dataset, only `camera` has the estimated polarimetry."""
        if entry := self.entry:
            floor = None if entry.floor is None else np.array(entry.floor)
            path = self.files.root / entry.calibration
            return read_rig(path, entry.sizes, entry.polarimetry, floor)
        names = self.files.find_cameras()
        sizes = {name: size for name in names if (size := self._read_image_size(name))}
        path = self.files.root / published.get_calibration_file_name(self.subject)
        return read_rig(path, sizes, IDEAL_POLARIMETRY, None)

    @cached_property
    def camera(self) -> Camera:
        """The polarization camera."""
        if self.entry:
            return self.rig[POLAR_CAMERA]
        return replace(self.rig[POLAR_CAMERA], polarimetry=self.dataset.estimated_polarimetry)

    @cached_property
    def bodies(self) -> labels.BodyLabels:
        """The SMPL parameters and joints of the labelled frames."""
        return labels.BodyLabels.from_files(self.files)

    def image(self, camera: str, frame: int) -> ImageArray:
        """Read one camera's unmirrored image.

        Args:
            camera: "polar", or a name such as "color1" or "depth2".
            frame: The frame number, from 0.

        Returns:
            BGR (height, width, 3), depth in millimetres (height, width), or the uncalibrated
            polarization channels (height, width, 4).

        Raises:
            UnreadableImage: The image is missing, corrupt or blank.
        """
        return read_camera_image(self.files, camera, frame)

    def polar(self, frame: int) -> FloatArray:
        """Read the polarization channels (height, width, 4), corrected to an ideal sensor.

        Raises:
            UnreadableImage: The image is missing, corrupt or blank.
        """
        return calibrated(self.image(POLAR_CAMERA, frame), self.camera.polarimetry)

    def normals(self, frame: int) -> ImagePatch:
        """Read the normal labels: unit vectors (height, width, 3), and 0 for unlabelled pixels.

        The original dataset's download has no normal files, so they are computed from depth.
        """
        path = self.files.get_normals_path(frame)
        if self.entry or path.exists():
            return labels.read_normals(path)
        return self._compute_normals_from_depth(frame)

    def read_mask(self, frame: int, camera: str = POLAR_CAMERA) -> ImagePatch:
        """Read the body's boolean silhouette in the polarization camera or a color camera."""
        return labels.read_mask(self.files.get_mask_path(camera, frame))

    def read_segmentation(self, frame: int, camera: str) -> BoolArray:
        """Read the mask (height, width) of the depth pixels that show the subject."""
        path = self.files.get_segmentation_path(camera, frame)
        return labels.read_segmentation(path, self.rig[camera].size)

    def read_clothing(self, frame: int) -> labels.ClothingOffsets | None:
        """Read the clothing offsets, or return None if the frame has no surface file."""
        path = self.files.get_surface_path(frame)
        return labels.read_clothing(path) if path.exists() else None

    def sample_polarization_and_normals(self) -> Iterator[PolarizationSample]:
        """Yield the labelled pixels' uncorrected channels, normals and rays for a few frames."""
        frames = self.bodies.frames
        for frame in frames[:: max(1, ceil(len(frames) / _POLARIMETRY_FRAME_COUNT))]:
            try:
                image, normals = self.image(POLAR_CAMERA, frame), self.normals(frame)
            except UnreadableImage:
                logger.debug("Skipping frame %d of %s", frame, self.name, exc_info=True)
                continue
            rows, columns = np.nonzero(normals.nonzero_mask)
            if len(rows):
                pixels = np.column_stack([columns + normals.left, rows + normals.top])
                channels = calibrated(image[normals.slices])[rows, columns]
                rays = self.rig[POLAR_CAMERA].compute_rays(pixels)
                yield channels, normals.values[rows, columns], rays

    def _compute_normals_from_depth(self, frame: int) -> ImagePatch:
        # These modules load numba, which is slow to import and which most readers never need.
        from polarrig.geometry.depth_normals import OrientedPointCloud
        from polarrig.geometry.normal_map import render_normal_map

        clouds = []
        for camera in self.rig.get_cameras_of_kind("depth"):
            if self.files.get_segmentation_path(camera.name, frame).exists():
                try:
                    depth_m = camera.depth_m(self.image(camera.name, frame))
                except UnreadableImage:
                    logger.debug("Skipping frame %d of %s", frame, camera.name, exc_info=True)
                    continue
                segmentation = self.read_segmentation(frame, camera.name)
                clouds.append(OrientedPointCloud.from_depth(camera, depth_m, segmentation))
        return render_normal_map(self.rig[POLAR_CAMERA], clouds)

    def _read_image_size(self, camera: str) -> tuple[int, int] | None:
        """Return the (width, height) of the camera's first readable image, if there is one."""
        for frame in range(self.frame_count):
            try:
                height, width = self.image(camera, frame).shape[:2]
                return width, height
            except UnreadableImage:
                logger.debug("Skipping frame %d of %s", frame, camera, exc_info=True)
        return None
