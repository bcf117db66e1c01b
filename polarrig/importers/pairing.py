"""Find each camera's footage, and match the paths to the cameras of a calibration."""

from collections.abc import Sequence
from itertools import takewhile
from os.path import commonpath
from pathlib import Path

from polarrig.errors import PolarrigError
from polarrig.io.footage import contains_file_type, list_visible_paths
from polarrig.io.images import IMAGE_SUFFIXES
from polarrig.take import MAX_CAMERAS
from polarrig.utils.files import make_natural_sort_key

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mts", ".m2ts", ".mxf", ".wmv"}
)

_GENERIC_DIRECTORY_NAMES = ("videos", "video", "images", "frames")

type _Tokens = tuple[str | int, ...]


def find_camera_footage(arguments: Sequence[Path]) -> list[Path]:
    """Return the absolute path of one video or image directory per camera.

    Args:
        arguments: One video or image directory per camera, or one directory that contains them.

    Raises:
        PolarrigError: A path is missing, repeated or a single image, or there are too many.
    """
    paths = [Path(path) for path in arguments]
    for path in paths:
        if not path.exists():
            raise PolarrigError(f"There is no video or directory {path}. Check the path.")
    # Symbolic links are not resolved, because only the link's name may identify its camera.
    paths = [
        path.parent.resolve() / path.name if path.is_symlink() else path.resolve() for path in paths
    ]
    if len(paths) == 1 and paths[0].is_dir():
        children = list_visible_paths(paths[0])
        videos = [path for path in children if path.suffix.lower() in VIDEO_SUFFIXES]
        paths = (
            videos
            or [path for path in children if contains_file_type(path, IMAGE_SUFFIXES)]
            or paths
        )
    for path in paths:
        if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
            raise PolarrigError(f"{path} is a single image. Pass one image directory per camera.")
    if len(paths) > MAX_CAMERAS:
        raise PolarrigError(
            f"Received {len(paths)} videos or image directories, but a take has at most "
            f"{MAX_CAMERAS} cameras. Pass fewer."
        )
    if (unique_count := len({path.resolve() for path in paths})) < len(paths):
        raise PolarrigError(
            f"Only {unique_count} of the {len(paths)} paths are distinct, and each camera needs "
            "its own video or image directory. Pass each path once."
        )
    return paths


def match_paths_to_cameras(
    cameras: Sequence[str], paths: Sequence[Path], *, all_cameras: bool = True
) -> dict[str, Path]:
    """Match paths to cameras by name, or in natural order if the names are unrelated.

    A partial match of the names is rejected, because a wrong assignment would give results that
    look plausible.

    Args:
        cameras: The camera names, in the order of the calibration file.
        paths: One file or directory per camera.
        all_cameras: Require a path for every camera.

    Returns:
        The paths by camera name, in natural order of the names.

    Raises:
        PolarrigError: There is no unambiguous assignment.
    """
    sorted_cameras = sorted(cameras, key=make_natural_sort_key)
    paths = sorted(
        paths, key=lambda path: make_natural_sort_key(get_distinguishing_name(path, paths))
    )
    path_names = [get_distinguishing_name(path, paths) for path in paths]
    camera_tokens = [_tokenize_name(name) for name in sorted_cameras]
    path_tokens = [_tokenize_name(name) for name in path_names]
    camera_ids, path_ids = _strip_common_affixes(camera_tokens), _strip_common_affixes(path_tokens)
    # One boolean matrix (paths, cameras) per rule, in order of precedence.
    match_matrices = (
        [[camera == path for camera in camera_tokens] for path in path_tokens],
        [[_contains_tokens(path, camera) for camera in camera_tokens] for path in path_tokens],
        [[camera == path for camera in camera_ids] for path in path_ids],
    )
    counts_equal = len(paths) == len(cameras)
    for matrix in match_matrices if counts_equal or not all_cameras else ():
        matched = [sorted_cameras[row.index(True)] for row in matrix if sum(row) == 1]
        if len(set(matched)) == len(paths):
            pairs = zip(matched, paths, strict=True)
            return dict(sorted(pairs, key=lambda pair: make_natural_sort_key(pair[0])))

    names_unrelated = not any(any(row) for matrix in match_matrices for row in matrix)
    # Pose2Sim matches by the order in the calibration file, so that must be the natural order.
    can_match_by_order = names_unrelated and list(cameras) == sorted_cameras
    if counts_equal and (can_match_by_order or _differ_only_in_index_base(camera_ids, path_ids)):
        return dict(zip(sorted_cameras, paths, strict=True))
    alternative = ", or use --some-cameras" if all_cameras and len(paths) < len(cameras) else ""
    raise PolarrigError(
        f"The {len(cameras)} cameras ({', '.join(sorted_cameras)}) do not match the {len(paths)} "
        f"paths ({', '.join(path_names)}). Pass one path per camera, named after that "
        f"camera{alternative}."
    )


def get_distinguishing_name(path: Path, all_paths: Sequence[Path]) -> str:
    """Return the stem of `path`, or its parent's name if `all_paths` have the same file name.

    For `cam1/video.mp4` among `cam*/video.mp4`, the result is `cam1`.
    """
    if len(all_paths) > 1 and len({other.name for other in all_paths}) == 1:
        parents = [other.parent for other in all_paths]
        return get_distinguishing_name(path.parent, parents) if path.name else ""
    return path.name if path.is_dir() else path.stem


def infer_take_name(paths: Sequence[Path]) -> str:
    """Return the name of the paths' common directory, or of its parent if that name is generic."""
    directory = Path(commonpath(paths))
    is_generic = directory.name.lower() in _GENERIC_DIRECTORY_NAMES
    return (directory.parent.name if is_generic else directory.name) or "take"


def _tokenize_name(name: str) -> _Tokens:
    """Split a name into words and integers, so that `cam_01`, `Cam1` and `cam 1` are equal."""
    parts = make_natural_sort_key("".join(char if char.isalnum() else " " for char in name))
    return tuple(
        token for part in parts for token in (part.split() if isinstance(part, str) else [part])
    )


def _contains_tokens(tokens: _Tokens, part: _Tokens) -> bool:
    return any(tokens[start : start + len(part)] == part for start in range(len(tokens)))


def _strip_common_affixes(names: list[_Tokens]) -> list[_Tokens]:
    """Remove the leading and trailing tokens that all names have in common."""
    for _ in range(2):  # Each pass strips the common prefix and reverses the names.
        columns = zip(*names, strict=False)
        prefix_length = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
        names = [name[prefix_length:][::-1] for name in names]
    return names


def _differ_only_in_index_base(first: list[_Tokens], second: list[_Tokens]) -> bool:
    """Return whether one list is 0, 1, 2, ... and the other is 1, 2, 3, ..."""
    zero_based, one_based = ([(base + index,) for index in range(len(first))] for base in (0, 1))
    return (first, second) in ((zero_based, one_based), (one_based, zero_based))
