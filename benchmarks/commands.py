"""Every command and its Python function, on a small input and on a large one.

    python -m benchmarks.commands [--quick] [PART]...

A typical take has 1,800 frames, so the large take has 18,000 and the small one 180. With --quick
they have 200 and 20. All have a quarter of the rig's image width, to fit on a disk. The `speed`
benchmark times full-size frames.
"""

import argparse
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import cv2
import numpy as np

from annotate.export.formats import EXPORT_FORMATS
from benchmarks.calibration_real import CALISCOPE_BOARD
from benchmarks.common import create_working_directory, get_real_data_directory, measure_command
from polarrig.polarization import POLARIZER_ANGLES_DEG, quantize_image, sample_mosaic
from polarrig.study import Study
from simulation.board import simulate_board
from tests.polarrig.importers.rgbd_files import convert_take_to_matroska

SEED = 4100
API_DOCUMENT = (Path(__file__).parents[1] / "docs/python.md").read_text()
FUNCTION_BY_COMMAND = dict(
    re.findall(r"^\| `([^`]+)` \| `polarrig\.([\w.]+)`", API_DOCUMENT, re.MULTILINE)
)
_SERVING_PREFIX = "Review at"

type CommandLines = Iterator[tuple[object, ...]]
"""Each has the command's name in `docs/python.md`, a remark for its row, and its arguments. A
command runs before the next is requested."""


def time_command(directory: Path, command: str, *arguments: object) -> str:
    """Run a command, and return its cells of the table."""
    (result_path := directory / "function.txt").unlink(missing_ok=True)
    timer = sys.executable, "-m", "benchmarks.time_function", result_path
    until = _SERVING_PREFIX if command == "review" else None
    usage = measure_command(
        [*timer, FUNCTION_BY_COMMAND[command], *command.split(), *arguments], until
    )
    function_s = float(result_path.read_text())
    return f"{usage.wall_s:8.1f}{function_s:9.1f}{usage.cpu_s:7.1f}{usage.peak_mb:6.0f}"


def repeat_videos(videos: Sequence[Path], repeat_count: int, output_directory: Path) -> list[Path]:
    """Write copies that repeat each video's packets without re-encoding, and return their paths."""
    output_directory.mkdir()
    for path in videos:
        with av.open(path) as source, av.open(output_directory / path.name, "w") as output:
            input_stream = source.streams.video[0]
            output_stream = output.add_stream_from_template(input_stream)
            assert input_stream.duration is not None
            for repetition in range(repeat_count):
                source.seek(0)
                for packet in filter(lambda packet: packet.size, source.demux(input_stream)):
                    assert packet.pts is not None and packet.dts is not None
                    packet.pts += repetition * input_stream.duration
                    packet.dts += repetition * input_stream.duration
                    packet.stream = output_stream
                    output.mux(packet)
    return sorted(output_directory.iterdir())


def repeat_keypoints(source: Path, repeat_count: int, output_directory: Path) -> Path:
    """Link each camera's OpenPose files as `repeat_videos` repeats its video."""
    for directory in source.iterdir():
        (output_directory / directory.name).mkdir(parents=True)
        for frame, path in enumerate(repeat_count * sorted(directory.iterdir())):
            (output_directory / directory.name / f"{frame}.json").symlink_to(path)
    return output_directory


def list_take_commands(directory: Path, frame_count: int) -> CommandLines:
    study, dataset, run = directory / "study", directory / "dataset", directory / "run"
    yield "simulate", "", study, "--frames", frame_count, "--scale", 0.25, "--seed", SEED
    (take,) = (opened := Study.open(study)).take_names()
    yield "annotate", "", study
    yield "annotate", "again", study
    yield "status", "", study
    yield "mark", "", study, take, "--include"
    yield "report", "", study
    yield "review", "until it serves", study, "--no-browser"
    for name in (name for name in EXPORT_FORMATS if name != "phspd"):
        yield "export", name, study, directory / name, "--format", name
        shutil.rmtree(directory / name)
    yield "export", "", study, dataset
    yield "export", "again", study, dataset
    yield "verify", "", dataset
    yield "show", "", dataset, "--out", directory / "frame.png"
    yield "import phspd", "", directory / "imported", dataset
    (recordings := directory / "recordings").mkdir()
    convert_take_to_matroska(opened.take(take), opened.rig(opened.read_take_info(take)), recordings)
    calibration = next(study.glob("calibrations/*.toml"))
    yield "import rgbd", "", directory / "rgbd", recordings, "--calibration", calibration
    yield "sfp train", "for 3 s", dataset, "--out", run, "--size", 128, "--minutes", 0.05
    images = sorted(dataset.glob("polarization_images/*/polar0-45_*"))[::10]
    yield "sfp evaluate", "a tenth", run, dataset, "--split", "train", "--frames", len(images)
    yield "sfp predict", "a tenth", run, *images, "--out", run / "results"


def list_set_commands(directory: Path, frame_count: int) -> CommandLines:
    options = "--subjects", frame_count // 50, "--size", 128, "--seed", SEED
    yield "simulate --sfp-set", "", directory / "set", *options


def list_footage_commands(directory: Path, repeat_count: int) -> CommandLines:
    """Use the real take of 4 times 100 frames, and the real videos of a board."""
    take, board = (get_real_data_directory() / name for name in ("pose2sim/balancing", "caliscope"))
    calibration, output = take.parent / "calibration/Calib_qualisys.toml", directory / "rig.toml"
    videos = repeat_videos(sorted(take.glob("videos/*.mp4")), repeat_count, directory / "take")
    yield "import videos", "", directory / "study", *videos, "--calibration", calibration
    keypoints = repeat_keypoints(take / "pose", repeat_count, directory / "pose")
    options = "--keypoints", keypoints, "--intrinsics", calibration, "--height", 1.72
    yield (
        "calibrate people",
        "from keypoints",
        *videos,
        *options,
        "--out",
        directory / "people.toml",
    )
    videos = repeat_videos(sorted(board.glob("*.mp4")), repeat_count, directory / "board")
    lenses = "--intrinsics", board / "camera_array.toml"
    yield "calibrate videos", "", *videos, "--board", CALISCOPE_BOARD, *lenses, "--out", output


def list_board_commands(directory: Path, frame_count: int) -> CommandLines:
    simulate_board(study := directory / "study", seed=SEED, frames=frame_count)
    yield "calibrate", "full size", study
    options = []
    for angle_deg in (0, 45):
        relative_angles_rad = np.radians(np.subtract(POLARIZER_ANGLES_DEG, angle_deg))
        channels = np.tile(0.4 + 0.38 * np.cos(2 * relative_angles_rad), (1024, 1224, 1))
        path = directory / f"{angle_deg}.png"
        cv2.imwrite(path, quantize_image(sample_mosaic(channels)))
        options += ["--polarizer", angle_deg, path]
    yield "calibrate polarization", "2 images", study, *options


def list_rig_commands(directory: Path, duration_s: int) -> CommandLines:
    """`record` starts four `node` processes, and ends with `collect`."""
    study = directory / "study"
    yield "doctor", ""
    yield "demo", "", directory / "demo"
    yield "init", "", directory / "new"
    yield "calibrate board", "", directory / "board.pdf"
    yield "record", "", study, "--simulate", "--take", "walk", "--seconds", duration_s
    yield "collect", "nothing", study


PARTS = {
    "takes": (list_take_commands, "frames", (180, 18_000), (20, 200)),
    "sets": (list_set_commands, "frames", (150, 18_000), (100, 1000)),
    "footage": (list_footage_commands, "repetitions", (1, 10), (1, 10)),
    "boards": (list_board_commands, "frames", (100, 1000), (100,)),
    "rig": (list_rig_commands, "s", (6,), (3,)),
}
"""For each part: its commands, the unit of its sizes, the sizes, and those for --quick."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--quick", action="store_true", help="use smaller inputs")
    arguments = parser.parse_args()
    for name in arguments.parts or PARTS:
        list_commands, unit, full_sizes, quick_sizes = PARTS[name]
        sizes = quick_sizes if arguments.quick else full_sizes
        print(" " * 34 + "".join(f"{f'{size:,} {unit}':>30}" for size in sizes))
        print(f"{'Seconds, and peak MB':<34}{len(sizes) * '    Wall Function    CPU    MB'}")
        with create_working_directory() as root:
            directories = [root / str(size) for size in sizes]
            for directory in directories:
                directory.mkdir()
            for lines in zip(*map(list_commands, directories, sizes, strict=True), strict=True):
                cells = (time_command(root, str(line[0]), *line[2:]) for line in lines)
                row_name = ", ".join(str(part) for part in lines[0][:2] if part)
                print(f"{row_name:<34}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
