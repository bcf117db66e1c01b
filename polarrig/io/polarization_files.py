"""Grouping of image files into polarization images, and their decoding."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import cv2
import numpy as np

from polarrig import polarization
from polarrig.errors import PolarrigError
from polarrig.io.images import read_image
from polarrig.utils.arrays import ImageArray

_PHSPD_PAIR_PATTERN = re.compile(r"polar(0-45|90-135)", re.IGNORECASE)
_LOSSLESS_EXPORT_PATTERN = re.compile(r"polar_\d+", re.IGNORECASE)
_READ_COLOR_ANY_DEPTH = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
_ANGLES_DEG = frozenset(polarization.POLARIZER_ANGLES_DEG)


@dataclass(frozen=True)
class InputImage:
    """The files that make up one input image."""

    name: str
    """The name of the directory for this image's results."""
    files: tuple[Path, ...]
    """One file, a PHSPD pair, or one file for each of 0, 45, 90 and 135 degrees."""

    @property
    def description(self) -> str:
        """How the files are interpreted, for messages."""
        return {1: self.files[0].name, 2: "a PHSPD pair", 4: "four images"}[len(self.files)]

    def read_pixels(self, *, color: bool = False, bits: int | None = None) -> ImageArray:
        """Decode the files.

        Args:
            color: Read the first file as BGR, for a network that was trained on colour.
            bits: The sensor's bit depth, if the samples do not fill the range of the files' type.

        Returns:
            A mosaic (height, width), four channels (height, width, 4), or BGR.

        Raises:
            PolarrigError: If a file is unreadable, the files do not form a polarization image, or
                their full scale is ambiguous.
        """
        first_path = self.files[0]
        if color:
            return read_image(first_path)
        if len(self.files) == 2:
            images = (read_image(path, _READ_COLOR_ANY_DEPTH) for path in self.files)
            channels = [channel for image in images for channel in cv2.split(image)[:2]]
        elif len(self.files) == 4:
            channels = [read_image(path, cv2.IMREAD_ANYDEPTH) for path in self.files]
        else:
            return _normalize_bit_depth(_read_single_file(first_path), bits, first_path)
        formats = {f"{channel.shape} {channel.dtype}" for channel in channels}
        if len(formats) > 1:
            raise PolarrigError(
                f"{', '.join(path.name for path in self.files)} differ in size or bit depth: "
                f"{', '.join(sorted(formats))}. Pass the files of one exposure."
            )
        return _normalize_bit_depth(np.dstack(channels), bits, first_path)


def group_input_files(paths: Sequence[Path], *, four: bool = False) -> list[InputImage]:
    """Group files into input images.

    Args:
        paths: Image files. Each is one image, unless its name shows that it belongs to a PHSPD
            pair or to a set of four angles. The other members are then found in its directory.
        four: Ignore the names, and take each four consecutive files as 0, 45, 90 and 135 degrees.

    Raises:
        PolarrigError: If a file is missing, a set of four is incomplete, or two images would get
            the same name.
    """
    for path in paths:
        if not path.is_file():
            raise PolarrigError(f"There is no image file {path}. Check the path.")
    if four and len(paths) % 4:
        raise PolarrigError(
            f"--four needs a multiple of 4 files, but received {len(paths)}. Add the missing files."
        )
    if four:
        groups = list(batched(paths, 4))
    else:
        angle_sets = _find_angle_sets(paths)
        groups = [_find_phspd_pair(path) or angle_sets.get(path, (path,)) for path in paths]
        groups = list(dict.fromkeys(groups))
    names = _make_unique_names([files[0].absolute() for files in groups])
    return [InputImage(name, files) for name, files in zip(names, groups, strict=True)]


def _make_unique_names(paths: Sequence[Path]) -> list[str]:
    """Name each path by its stem or, where stems collide, by enough trailing path components."""
    names = [path.stem for path in paths]
    for depth in range(2, 2 + max((len(path.parts) for path in paths), default=1)):
        counts = Counter(map(str.casefold, names))
        if len(counts) == len(names):
            return names
        names = [
            "_".join(path.parts[1:][-depth:]) if counts[name.casefold()] > 1 else name
            for name, path in zip(names, paths, strict=True)
        ]
    name, count = Counter(map(str.casefold, names)).most_common(1)[0]
    raise PolarrigError(f"{count} images would share the output directory {name}. Rename one.")


def _find_phspd_pair(path: Path) -> tuple[Path, ...] | None:
    if not (match := _PHSPD_PAIR_PATTERN.search(path.name)):
        return None
    prefix, suffix = path.name[: match.start(1)], path.name[match.end(1) :]
    return tuple(path.with_name(prefix + angles + suffix) for angles in ("0-45", "90-135"))


def _find_angle_sets(paths: Sequence[Path]) -> dict[Path, tuple[Path, ...]]:
    """Map each file to its set of four angles, searching its directory for unlisted members."""
    directories = {path.parent for path in paths}
    siblings = (sibling for directory in directories for sibling in directory.iterdir())
    listed_groups = _group_by_angle(paths)
    angle_sets: dict[Path, tuple[Path, ...]] = {}
    for group in (*_group_by_angle(siblings), *listed_groups):
        if len(group) == 4:
            ordered = tuple(group[angle] for angle in polarization.POLARIZER_ANGLES_DEG)
            angle_sets |= dict.fromkeys(ordered, ordered)
    for group in listed_groups:
        if (path := group[max(group)]) not in angle_sets:
            raise PolarrigError(
                f"{path} is named like one of four polarizer images, but the image for "
                f"{min(_ANGLES_DEG.difference(group))} degrees is missing. Add it, or pass mosaics "
                "one at a time."
            )
    return angle_sets


def _group_by_angle(paths: Iterable[Path]) -> list[dict[int, Path]]:
    """Group files whose names differ only in one number, if every such number is an angle."""
    groups: dict[object, dict[int, Path]] = defaultdict(dict)
    for path in paths:
        for number in re.finditer(r"\d+", path.stem):
            prefix, suffix = path.stem[: number.start()], path.stem[number.end() :]
            groups[path.parent, prefix, suffix, path.suffix.lower()][int(number[0])] = path
    return [group for group in groups.values() if len(group) > 1 and group.keys() <= _ANGLES_DEG]


def _normalize_bit_depth(pixels: ImageArray, bits: int | None, path: Path) -> ImageArray:
    """Return samples whose type implies their full scale: uint8, uint16, or float32 from 0 to 1."""
    minimum, maximum = pixels.min(), pixels.max()
    if bits is None and pixels.dtype == np.uint16 and 0 < maximum < 2**12:
        raise PolarrigError(
            f"{path} has 16 bits, but no value above {maximum}. Pass the sensor's bit depth, such "
            "as --bits 12, or --bits 16 if the image is only dark."
        )
    if bits is None and pixels.dtype in (np.uint8, np.uint16):
        return pixels
    full_scale = 2**bits - 1 if bits else 1
    if not 0 <= minimum <= maximum <= full_scale:
        raise PolarrigError(
            f"{path} has {pixels.dtype} values from {minimum:g} to {maximum:g}; expected 0 to "
            f"{full_scale}. Pass the sensor's bit depth as --bits, or save the raw image with 8 or "
            "16 bits."
        )
    return pixels.astype(np.float32) / np.float32(full_scale)


def _read_single_file(path: Path) -> ImageArray:
    """Read a mosaic, or an export's lossless image, which stacks its four channels vertically."""
    pixels = read_image(path, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    # Image viewers save a greyscale image as three equal channels.
    if pixels.ndim == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., 0]
    height, width = pixels.shape[:2]
    has_stacked_shape = pixels.ndim == 2 and height > 2 * width and height % 4 == 0
    if has_stacked_shape and _LOSSLESS_EXPORT_PATTERN.search(path.name):
        return np.dstack(np.split(pixels, 4))
    try:
        polarization.split_mosaic(pixels)
    except PolarrigError as error:
        raise PolarrigError(f"{path}: {error}") from error
    return pixels
