"""Times from Caliscope's table and from the names of images."""

from pathlib import Path

import numpy as np
import pytest

from polarrig.errors import PolarrigError
from polarrig.io.footage import create_footage_source, open_footage_views
from polarrig.io.timestamps import parse_name_times_ns, read_timestamp_table

TIMES_MS = np.delete(np.rint(np.arange(50) * 1000 / 30).astype(int), [7, 8]) + 450
VIDEOS = {"left": Path("cam_0.mp4"), "right": Path("cam_1.mp4")}


@pytest.mark.parametrize(
    "format_name",
    [
        lambda ms: f"{1_700_000_000_000 + ms}",
        lambda ms: f"cam2_{(1_700_000_000_000 + ms) * 10**6}",
        lambda ms: f"{1_700_000_000 + ms / 1000:.6f}",
        lambda ms: f"t_{ms / 1000}",
        lambda ms: f"{ms:08}",
        lambda ms: f"{ms * 1000 + 86_400_000_000}_cam3",
        lambda ms: f"2024-03-01_12-00-{ms // 1000:02}.{ms % 1000:03}",
    ],
)
def test_timestamped_names_give_their_times(format_name):
    times_ns = parse_name_times_ns([Path(f"{format_name(ms)}.png") for ms in TIMES_MS.tolist()])
    np.testing.assert_allclose(times_ns - times_ns[0], (TIMES_MS - 450) * 10**6, atol=1000)


@pytest.mark.parametrize(
    "pattern", ["{0:06}", "{0}0", "cam1.{0:04}", "20240301_120000_{0:04}", "1700000000000_{0}"]
)
def test_frame_counters_are_not_timestamps(pattern):
    paths = [Path(pattern.format(frame) + ".png") for frame in range(40) if frame != 7]
    assert parse_name_times_ns(paths) is None


def test_cameras_with_timestamped_names_share_a_clock(tmp_path):
    for camera, times_ms in (("a", TIMES_MS), ("b", TIMES_MS[12:] + 5)):
        (tmp_path / camera).mkdir()
        for time_ms in times_ms:
            (tmp_path / camera / f"{1_700_000_000_000 + time_ms}.png").touch()
    paths = {camera: tmp_path / camera for camera in "ab"}
    views = open_footage_views(create_footage_source(paths, fps=30))
    np.testing.assert_array_equal(views["b"].images.times_ns, (TIMES_MS[12:] - 445) * 10**6)
    assert not create_footage_source(paths, fps=240).timestamped_names


def test_the_table_gives_each_video_its_times(tmp_path):
    path = tmp_path / "timestamps.csv"
    path.write_text("sync_index,cam_id,frame_time\n4,1,7.25\n4,0,7.0\n5,0,7.5\n5,1,7.75\n")
    times_ns = read_timestamp_table(path, VIDEOS)
    assert times_ns["left"].tolist() == [0, 5e8] and times_ns["right"].tolist() == [2.5e8, 7.5e8]


@pytest.mark.parametrize(
    ("rows", "message"),
    [("0,1\n1,nan", "line 3"), ("0,1\n2,1", "no rows for cam_1"), ("0,1\n0,1\n1,1", "repeats")],
)
def test_a_malformed_table_is_rejected(tmp_path, rows, message):
    (path := tmp_path / "timestamps.csv").write_text(f"cam_id,frame_time\n{rows}")
    with pytest.raises(PolarrigError, match=message):
        read_timestamp_table(path, VIDEOS)
