"""Initializing a study for recording: its settings and its key files."""

import json

import pytest

from capture.named_rigs import NAMED_RIGS
from polarrig.errors import PolarrigError
from polarrig.settings.capture import CaptureSettings
from polarrig.study import Study


def test_init_keeps_settings_and_keys_and_adds_keys_for_new_nodes(tmp_path, run_cli):
    assert "only a host" in run_cli("init", tmp_path, "--master", "pc:5570", status=1).output
    run_cli("init", tmp_path, "--master", "rig-pc.lab")
    original_key_file = (tmp_path / "keys/nodes/kinect1.json").read_text()
    assert json.loads(original_key_file)["master"] == "rig-pc.lab:5570"
    with (tmp_path / "study.toml").open("a") as file:
        file.write('\n# A comment.\n[capture.nodes.kinect4]\nsensor = "kinect"\n')
    assert "Run `polarrig init`" in run_cli("record", tmp_path, "--take", "a", status=1).output
    assert "kinect4.json" in run_cli("init", tmp_path).output
    assert (tmp_path / "keys/nodes/kinect1.json").read_text() == original_key_file
    assert "# A comment." in (tmp_path / "study.toml").read_text()
    assert (tmp_path / "keys").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"latency_ms": {"colour1": 80, "depth1": 60}}, "'colour1'; it must list color1, depth1"),
        ({"latency_ms": {"depth1": 60}}, "'color1'"),
        ({"nodes": {name: {"sensor": "kinect"} for name in ("kinecta", "a")}}, "'colora' is taken"),
        ({"nodes": {"a" * 30: {"sensor": "kinect"}}}, "too long"),
        ({"nodes": {"lidar1": {"sensor": "velodyne"}}}, "velodyne"),
    ],
)
def test_invalid_nodes_and_latencies_are_rejected(changes, expected_message):
    settings = {"nodes": {"kinect1": {"sensor": "kinect"}}} | changes
    with pytest.raises(PolarrigError, match=expected_message):
        CaptureSettings.from_dict(settings, "study.toml")


def test_node_rejects_file_that_is_not_a_key_file(tmp_path, run_cli):
    run_cli("init", tmp_path)
    assert "the right file" in run_cli("node", tmp_path / "study.toml", status=1).output


@pytest.mark.parametrize("rig", NAMED_RIGS)
def test_init_writes_named_rig_and_example_subject(tmp_path, run_cli, rig):
    assert rig in run_cli("init", "--help").output
    run_cli("init", tmp_path, "--rig", rig)
    run_cli("init", tmp_path)
    settings = Study.open(tmp_path).settings
    assert settings.capture.nodes == NAMED_RIGS[rig] and list(settings.subjects) == ["subject01"]
    assert {path.stem for path in tmp_path.glob("keys/nodes/*")} == set(NAMED_RIGS[rig])


def test_init_refuses_unknown_rig_and_replaces_none(tmp_path, run_cli):
    assert "one of phspd" in run_cli("init", tmp_path, "--rig", "vicon", status=1).output
    run_cli("init", tmp_path)
    assert "already has a rig" in run_cli("init", tmp_path, "--rig", "femto", status=1).output
