"""The exposure times of imported footage, from Caliscope's table or from the images' names."""

import csv
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np

from polarrig.errors import PolarrigError
from polarrig.utils.arrays import IntArray
from polarrig.utils.files import read_text

TIMESTAMP_TABLE_NAME = "timestamps.csv"

_MAX_TABLE_BYTES = 2**28
_CAMERA_COLUMN, _TIME_COLUMN = "cam_id", "frame_time"
_MAX_TIME_S = 9e9
"""The range of int64 nanoseconds."""
_UNITS_NS = (1, 10**3, 10**6)
_PERIOD_RANGE_NS = (4e6, 4e9)
"""It spans a factor of 1000, so only one of `_UNITS_NS` gives a period in this range."""
_EPOCH_RANGE_NS = (1e18, 4e18)
"""The Unix times of the years 2001 to 2096."""
_MIN_IRREGULAR_IMAGE_COUNT = 10
_MAX_MEDIAN_STEP_RATIO = 1.5
_DATE_TIME = re.compile(
    r"(20\d\d)\D?(\d\d)\D?(\d\d)\D(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d{1,9})(?!\d)", re.ASCII
)


def find_timestamp_table(footage: Mapping[str, Path]) -> Path | None:
    """Return Caliscope's table beside the videos, or None if there is none.

    A file of that name with other columns belongs to another program, and is ignored.
    """
    directories = {path.parent for path in footage.values()}
    if len(directories) > 1 or any(path.is_dir() for path in footage.values()):
        return None
    path = directories.pop() / TIMESTAMP_TABLE_NAME
    if path.is_file() and {_CAMERA_COLUMN, _TIME_COLUMN} <= set(_open_table(path).fieldnames or ()):
        return path
    return None


def read_timestamp_table(path: Path, videos: Mapping[str, Path]) -> dict[str, IntArray]:
    """Read Caliscope's `timestamps.csv`, which has one row for each frame of each video.

    Args:
        path: The table.
        videos: By camera name. The last number in a video's name is its `cam_id`.

    Returns:
        By camera name, the frames' times in nanoseconds since the earliest one.

    Raises:
        PolarrigError: A row is malformed, or a video has no rows or two with the same time.
    """
    table, times_s = _open_table(path), defaultdict(list)
    remedy = "Restore the file, or move it away to use the videos' own times."
    try:
        for row in table:
            if any(row.values()):
                time_s = float(row[_TIME_COLUMN].replace(",", "."))
                if not abs(time_s) < _MAX_TIME_S:
                    raise ValueError(time_s)
                times_s[int(row[_CAMERA_COLUMN])].append(time_s)
    except (ValueError, TypeError, AttributeError, KeyError, csv.Error) as error:
        raise PolarrigError(
            f"{path}, line {table.line_num}: expected an integer {_CAMERA_COLUMN} and a "
            f"{_TIME_COLUMN} in seconds. {remedy}"
        ) from error
    times_ns = {}
    for camera, video in videos.items():
        numbers = re.findall(r"\d+", video.stem)
        if not numbers or int(numbers[-1]) not in times_s:
            raise PolarrigError(
                f"{path} has no rows for {video.name}: its {_CAMERA_COLUMN} values are "
                f"{sorted(times_s)}, and one must end the video's name. {remedy}"
            )
        times_ns[camera] = np.rint(np.sort(times_s[int(numbers[-1])]) * 1e9).astype(np.int64)
        if not np.diff(times_ns[camera]).all():
            raise PolarrigError(f"{path} repeats a {_TIME_COLUMN} of {video.name}. {remedy}")
    return subtract_start_time(times_ns)


def _open_table(path: Path) -> "csv.DictReader[str]":
    header, *rows = read_text(path, _MAX_TABLE_BYTES).strip().splitlines() or [""]
    delimiter = max(",;\t", key=header.count)
    names = [name.strip(' "').lower() for name in header.split(delimiter)]
    return csv.DictReader(["", *rows], names, delimiter=delimiter, skipinitialspace=True)


def subtract_start_time(times_ns: Mapping[str, IntArray]) -> dict[str, IntArray]:
    """Make the cameras' ascending times relative to the earliest of them.

    If the cameras have no instant in common, their clocks are unrelated, and each starts at 0.
    """
    starts_ns = [times[0] for times in times_ns.values()]
    shares_clock = all(times[-1] >= max(starts_ns) for times in times_ns.values())
    return {
        camera: times - (min(starts_ns) if shares_clock else times[0])
        for camera, times in times_ns.items()
    }


def parse_name_times_ns(paths: Sequence[Path]) -> IntArray | None:
    """Return the time that each file's name gives, or None if the names are not timestamps.

    A timestamp is a date and time with a fraction of a second, a decimal number of seconds, or an
    integer in milliseconds, microseconds or nanoseconds. The times are in the order of `paths`.
    """
    stems = [path.stem for path in paths]
    for parse_times_ns in (_parse_date_times_ns, _parse_decimal_times_ns, _parse_integer_times_ns):
        times_ns = parse_times_ns(stems) if len(stems) > 1 else None
        if times_ns and max(times_ns) < _MAX_TIME_S * 1e9:
            steps_ns = np.diff(np.sort(times_ns))
            if steps_ns.all() and _PERIOD_RANGE_NS[0] <= np.median(steps_ns) < _PERIOD_RANGE_NS[1]:
                return np.array(times_ns, np.int64)
    return None


def _parse_date_times_ns(stems: Sequence[str]) -> list[int] | None:
    seconds_and_digits = []
    for stem in stems:
        if not (match := _DATE_TIME.search(stem)):
            return None
        year, month, day, hour, minute, second = map(int, match.groups()[:-1])
        try:
            time_s = int(datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp())
        except ValueError:
            return None
        seconds_and_digits.append((time_s, match[7]))
    fractions = sorted({int(digits) for _, digits in seconds_and_digits})
    if 2 * np.count_nonzero(np.diff(fractions) == 1) > len(stems) or len(fractions) == 1:
        return None  # The digits after the time are a frame counter.
    return [time_s * 10**9 + int(digits.ljust(9, "0")) for time_s, digits in seconds_and_digits]


def _parse_decimal_times_ns(stems: Sequence[str]) -> list[int] | None:
    numbers = [re.findall(r"\d+\.\d+", stem, re.ASCII) for stem in stems]
    if not all(numbers) or len({each[-1].partition(".")[0] for each in numbers}) == 1:
        # With one integer part, `cam1.0007` is a camera's name and a frame counter.
        is_epoch = all(numbers) and float(numbers[0][-1]) * 1e9 > _EPOCH_RANGE_NS[0]
        if not is_epoch:
            return None
    return [int(Decimal(each[-1]) * 10**9) for each in numbers]


def _parse_integer_times_ns(stems: Sequence[str]) -> list[int] | None:
    """Parse the last number that is a Unix time, or whose steps vary too little for a counter."""
    columns = zip(*(re.findall(r"\d+", stem, re.ASCII)[::-1] for stem in stems), strict=False)
    for column in columns:
        numbers = [int(digits) for digits in column]
        if max(numbers) >= 2**63 or not (steps := np.diff(np.sort(numbers))).all():
            continue
        # Every n-th frame has steps that are multiples of n, and scattered frames have any steps.
        is_clock = (
            len(numbers) >= _MIN_IRREGULAR_IMAGE_COUNT
            and (steps % steps.min()).any()
            and np.median(steps) < _MAX_MEDIAN_STEP_RATIO * np.quantile(steps, 0.1)
        )
        for unit_ns in _UNITS_NS:
            is_epoch = _EPOCH_RANGE_NS[0] < numbers[0] * unit_ns < _EPOCH_RANGE_NS[1]
            has_period = _PERIOD_RANGE_NS[0] <= np.median(steps) * unit_ns < _PERIOD_RANGE_NS[1]
            if has_period and (is_epoch or is_clock or steps.min() > 10**4):
                return [number * unit_ns for number in numbers]
    return None
