"""The manual's day with the rig, as a user rehearses it in a terminal."""

import os
import sys
from itertools import combinations

import numpy as np
import pexpect
import pytest

from capture.storage.take_log import load_all_take_logs
from polarrig.study import Study
from simulation.live.devices import SimulatedNodeTiming

SETTINGS = """
[subjects.ann]
[subjects.bob]
[capture]
low_disk_gb = 0
max_dropped = 0.1
nodes = {polar = {sensor = "basler"}, rgbd1 = {sensor = "orbbec", wired = "primary"}}
plan = {boxing = {actions = ["boxing"]}}
"""


def record_in_console(terminal, key, name, seconds):
    terminal.send(key)
    terminal.expect(rf"RECORDING 0:(0[{seconds}-9]|[1-5]\d) \S* +{name}")
    terminal.send(" ")
    terminal.expect(rf"{name}: (KEEP|REDO)")


def read_depths_mm(study, name):
    images = study.take(name).views["depth1"].images
    return np.array([images.read(index) for index in range(len(images.times_ns))], float)


def test_console_rehearses_sync_board_and_each_subject(tmp_path, run_cli):
    (tmp_path / "study.toml").write_text(SETTINGS)
    run_cli("init", tmp_path)
    arguments = ["-m", "polarrig_cli", "record", str(tmp_path), "--simulate", "--scale", "0.125"]
    environment = os.environ | {"TERM": "xterm"}
    with pexpect.spawn(
        sys.executable, arguments, 300, env=environment, dimensions=(40, 160)
    ) as terminal:
        terminal.expect("ann: 0 of 1 kept")
        record_in_console(terminal, "s", "sync", 4)
        record_in_console(terminal, "b", "board", 1)
        record_in_console(terminal, " ", "ann_boxing_time1", 1)
        terminal.send("\t")
        terminal.expect("bob: 0 of 1 kept")
        record_in_console(terminal, " ", "bob_boxing_time1", 1)
        terminal.send("q")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0

    study = Study.open(tmp_path)
    sync, board, ann, bob = load_all_take_logs(study)
    assert [log.purpose for log in (sync, board, ann)] == ["sync", "board", "subject"]
    assert not any(cause in log.report() for log in (ann, bob) for cause in ("moved", "weak"))
    assert (study.get_take_directory("board") / "backgrounds/color1.png").exists()
    assert (ann.subject, bob.subject) == ("ann", "bob")
    assert study.take(ann.name).views["depth1"].skeletons is None
    polar_ns, depth_ns = (
        SimulatedNodeTiming.from_seed(node, 0, 0).latency_ns[kind]
        for node, kind in (("polar", "polarization"), ("rgbd1", "depth"))
    )
    assert sync.latency_ns["depth1"] == pytest.approx(depth_ns - polar_ns, abs=15e6)

    # The board is carried through an empty room, in which each of the people stays in place.
    depths_mm = {log.name: read_depths_mm(study, log.name) for log in (sync, board, ann, bob)}
    room_mm = depths_mm.pop("board").max(axis=0)
    silhouettes = [
        ((depths > 0) & (depths < room_mm - 500)).mean(axis=0) > 0.5
        for depths in depths_mm.values()
    ]
    assert all(silhouette.sum() > 40 for silhouette in silhouettes)
    assert all((first ^ second).sum() > 5 for first, second in combinations(silhouettes, 2))
