"""The camera names and file paths of PHSPD's layout."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from string import ascii_lowercase

from polarrig.geometry.camera import CameraKind
from polarrig.utils.files import escape_path_component

POLAR_CAMERA = "polar"
"""The polarization camera's name. The other cameras are color1, depth1, color2 and so on."""
SAMPLE_FILE_NAME = "sample.zip"
DEFAULT_FPS = 15.0
"""The frame rate assumed for the original dataset, which has no timestamps and ran at 10 to 15."""

_IMAGE_FILE_NAMES = {
    "polarization": "polar0-45_{}.jpg",
    "color": "color_{}.jpg",
    "depth": "depth_{}.png",
}
_NUMBERED_FILE_PATTERN = re.compile(r"[^.]*_(\d{1,7})\.\w+")
_TAKE_PARENTS = (
    *("polarization_images", "polarization_lossless", "polar_normal", "surface"),
    *("pose", "bbx", "meta"),
)
"""The top-level directories with one subdirectory per take."""
_CAMERA_PARENTS = ("color", "depth", "depth_segmentation", "mask")
"""The top-level directories with one subdirectory per camera, each with one per take."""


def get_camera_kind(camera: str) -> CameraKind:
    """Return the kind of the camera that has this PHSPD name."""
    if camera == POLAR_CAMERA:
        return "polarization"
    return "color" if "color" in camera else "depth"


def get_view_number(camera: str) -> str:
    """Return the digits at the end of a camera's name: "2" for "color2", and "" for "polar"."""
    return camera.lstrip(ascii_lowercase)


@dataclass(frozen=True)
class TakeFiles:
    """The paths of one take's files. `get_*` methods return a path whether or not it exists."""

    root: Path
    """The dataset's directory."""
    take_name: str

    def get_directory(self, parent: str) -> Path:
        """Return the take's subdirectory of `parent`, which is relative to `root`."""
        if parent not in self._directories:
            self._directories[parent] = self.root / parent / escape_path_component(self.take_name)
        return self._directories[parent]

    @cached_property
    def _directories(self) -> dict[str, Path]:
        """Building a `Path` takes longer than opening its file."""
        return {}

    def get_image_directory(self, camera: str) -> Path:
        """Return a camera's image directory.

        It is named like `color/view1`, unless a directory exists with the spelling of PHSPD's
        README, `color/color_view1`.
        """
        if camera == POLAR_CAMERA:
            return self.get_directory("polarization_images")
        kind, view = get_camera_kind(camera), f"view{get_view_number(camera)}"
        alternative = self.get_directory(f"{kind}/{kind}_{view}")
        return alternative if alternative.is_dir() else self.get_directory(f"{kind}/{view}")

    def get_image_path(self, camera: str, frame: int) -> Path:
        """Return an image's path: for the polarization camera, the JPEG of 0 and 45 degrees."""
        file_name = _IMAGE_FILE_NAMES[get_camera_kind(camera)].format(frame)
        return self.get_image_directory(camera) / file_name

    def get_polar_90_135_path(self, frame: int) -> Path:
        return self.get_image_directory(POLAR_CAMERA) / f"polar90-135_{frame}.jpg"

    def get_polar_lossless_path(self, frame: int) -> Path:
        return self.get_directory("polarization_lossless") / f"polar_{frame}.png"

    @property
    def has_lossless_images(self) -> bool:
        """Whether the polarization images have PNG files, which the original dataset lacks."""
        return self.get_polar_lossless_path(0).parent.is_dir()

    def list_image_paths(self, camera: str, frame: int) -> list[Path]:
        """Return the paths of all files that can hold a camera's image. A lossless one is last."""
        path = self.get_image_path(camera, frame)
        if camera == POLAR_CAMERA:
            return [path, self.get_polar_90_135_path(frame), self.get_polar_lossless_path(frame)]
        return [path]

    def get_segmentation_path(self, camera: str, frame: int) -> Path:
        directory = self.get_directory(f"depth_segmentation/view{get_view_number(camera)}")
        return directory / f"seg_depth_{frame}.mat"

    def get_mask_path(self, camera: str, frame: int) -> Path:
        return self.get_directory(f"mask/{camera}_mask") / f"mask_{frame}.pkl"

    def get_normals_path(self, frame: int) -> Path:
        return self.get_directory("polar_normal") / f"normal_{frame}.pkl"

    def get_surface_path(self, frame: int) -> Path:
        return self.get_directory("surface") / f"surface_{frame}.npz"

    def list_frame_paths(self, cameras: Iterable[str], frame: int) -> Iterator[Path]:
        """Yield the path of every file that an export with `cameras` can write for `frame`."""
        yield self.get_normals_path(frame)
        yield self.get_surface_path(frame)
        for camera in cameras:
            yield from self.list_image_paths(camera, frame)
            if get_camera_kind(camera) == "depth":
                yield self.get_segmentation_path(camera, frame)
            else:
                yield self.get_mask_path(camera, frame)

    @property
    def joints_path(self) -> Path:
        return self.get_directory("pose") / "pose.txt"

    @property
    def parameters_path(self) -> Path:
        return self.get_directory("pose") / "shape_smpl.txt"

    @property
    def boxes_path(self) -> Path:
        return self.get_directory("bbx") / "bbx.txt"

    @property
    def times_path(self) -> Path:
        return self.get_directory("meta") / "times.txt"

    @property
    def checksums_path(self) -> Path:
        return self.get_directory("meta") / "SHA256SUMS"

    def find_cameras(self) -> list[str]:
        """Return the names of the cameras that have an image directory for this take."""
        names = [POLAR_CAMERA]
        for kind in ("color", "depth"):
            suffixes = (
                path.name.rpartition("view")[2] for path in self.root.glob(f"{kind}/*view*")
            )
            views = sorted({*filter(str.isdecimal, suffixes)}, key=int)
            names += [f"{kind}{view}" for view in views]
        return [name for name in names if self.get_image_directory(name).is_dir()]

    def count_frames(self) -> int:
        """Return the highest frame number among the first camera's images, plus one."""
        if not (cameras := self.find_cameras()):
            return 0
        file_names = os.listdir(self.get_image_directory(cameras[0]))  # noqa: PTH208
        matches = map(_NUMBERED_FILE_PATTERN.fullmatch, file_names)
        return max((int(match[1]) + 1 for match in matches if match), default=0)

    def find_directories(self) -> Iterator[Path]:
        """Yield every existing directory that belongs to this take."""
        parents = [self.root / name for name in _TAKE_PARENTS]
        for name in _CAMERA_PARENTS:
            parents += self.root.glob(f"{name}/*")
        name = escape_path_component(self.take_name)
        return filter(Path.is_dir, (parent / name for parent in parents))
