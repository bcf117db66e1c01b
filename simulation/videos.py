"""`polarrig simulate --videos`: sample footage, as ordinary video cameras would record it."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from polarrig.errors import PolarrigError
from polarrig.io.video_writer import write_video
from polarrig.study import Study
from polarrig.take import Take
from polarrig.utils.arrays import ImageArray
from simulation.board import simulate_board
from simulation.conditions import DEFAULT_CONDITIONS, Conditions
from simulation.simulate import simulate

_BOARD_FRAME_COUNT = 60


def simulate_videos(
    output_directory: Path | str,
    *,
    seed: int = 0,
    conditions: Conditions = DEFAULT_CONDITIONS,
    **options: Any,
) -> list[Path]:
    """Write MP4 files of the default calibration board, and of each take, from the same cameras.

    Args:
        output_directory: A new or empty directory. It gets the subdirectories `board`, `take1`,
            `take2` and so on, each with `cam1.mp4`, `cam2.mp4` and so on.
        seed: The random seed, 0 or more.
        conditions: The scene and the cameras. Only color cameras are rendered, synchronized.
        **options: The other arguments of `simulate`, such as `frames` and `motions`.

    Returns:
        The subdirectories, with the board's first.

    Raises:
        PolarrigError: `output_directory` is not empty, or `simulate` refuses an argument.
    """
    output_directory = Path(output_directory)
    if output_directory.exists() and any(output_directory.iterdir()):
        raise PolarrigError(f"{output_directory} is not empty. Simulate into a new directory.")
    conditions = conditions.model_copy(update={"color_only": True, "synchronized": True})
    output_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".simulating", dir=output_directory) as study_directory:
        names = simulate(study_directory, seed=seed, conditions=conditions, **options)
        study = Study.open(study_directory)
        simulate_board(study, seed=seed, frames=_BOARD_FRAME_COUNT, conditions=conditions)
        take_by_directory = {output_directory / "board": "board"} | {
            output_directory / f"take{number}": name for number, name in enumerate(names, start=1)
        }
        for directory, name in take_by_directory.items():
            take = study.take(name)
            for number, camera in enumerate(take.views, start=1):
                write_video(directory / f"cam{number}.mp4", _read_images(take, camera), take.fps)
    return list(take_by_directory)


def _read_images(take: Take, camera: str) -> Iterator[ImageArray]:
    """Yield the camera's images, cropped at the right and the bottom to an even size."""
    for frame in range(len(take)):
        if image := take.image(camera, frame):
            height, width = image.pixels.shape[:2]
            yield image.pixels[: height // 2 * 2, : width // 2 * 2].copy()
