"""Collecting takes from real node processes: download, verification and deletion."""

import os
import shutil

import pytest

from capture.master.collection import collect_take, collect_takes
from capture.master.server import NodeError
from capture.master.workflows import open_session
from capture.network.messages import StorageRequest
from capture.storage.statistics import compute_recording_statistics
from polarrig.errors import PolarrigError
from polarrig.utils.files import compute_checksum
from tests.capture.helpers import record_test_take


def read_recording_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.mcap*")}


def test_collection_waits_for_sync_take_that_measures_latencies(rig, tmp_path):
    with open_session(rig.copy_study(tmp_path, latency_ms=None)) as session:
        record_test_take(session, "early", 0.3)
        (result,) = collect_takes(session)
        assert result.failed and "--purpose sync" in result.report
        assert session.study.take_names() == []
        record_test_take(session, "sync", 4, "sync")
        outcomes = [(result.take, result.failed) for result in collect_takes(session)]
        assert outcomes == [("sync", False), ("early", False)]
    measured_ns = session.study.read_take_info("early").source.latency_ns
    expected_ns = rig.nodes.latency_ns
    # Compare only the Kinects, whose replay is exact. Polarization replays its nearest frame.
    for camera in ("color1", "color2", "depth2"):
        measured_difference_ns = measured_ns[camera] - measured_ns["depth1"]
        expected_difference_ns = expected_ns[camera] - expected_ns["depth1"]
        assert abs(measured_difference_ns - expected_difference_ns) < 6e6


def test_collection_resumes_verifies_and_deletes_only_verified_files(rig, tmp_path, monkeypatch):
    with open_session(rig.copy_study(tmp_path)) as session:
        log = record_test_take(session, "take", 0.5)
        assert record_test_take(session, "take", 0.1).name == "take-2"
        directory = session.study.get_take_directory("take")
        node_paths = {
            node: rig.get_recording_directory(node, log) / f"{node}-1.mcap"
            for node in rig.nodes.processes
        }
        expected_files = {path.name: path.read_bytes() for path in node_paths.values()}

        # Start from a valid partial file, a corrupt partial file and a complete copy.
        (directory / ".polar-1.mcap.partial").write_bytes(expected_files["polar-1.mcap"][:1000])
        (directory / ".kinect1-1.mcap.partial").write_bytes(os.urandom(1000))
        (directory / "kinect2-1.mcap").write_bytes(expected_files["kinect2-1.mcap"])
        reads, send_request = [], session.master.send_request

        def send_and_log_request(node, request):
            if request.action == "read":
                reads.append((node, request.offset))
            return send_request(node, request)

        monkeypatch.setattr(session.master, "send_request", send_and_log_request)
        log = collect_take(session, "take")
        assert sorted(reads) == [("kinect1", 0), ("kinect1", 1000), ("polar", 1000)]
        assert read_recording_files(directory) == expected_files
        assert log.checksums == {path.name: compute_checksum(path) for path in node_paths.values()}

        # A file that is missing on the master is downloaded again.
        (directory / "polar-1.mcap").unlink()
        assert [result.take for result in collect_takes(session)] == ["take", "take-2"]
        assert (directory / "polar-1.mcap").exists() and not list(collect_takes(session))

        # So is one that is truncated.
        (directory / "polar-1.mcap").write_bytes(expected_files["polar-1.mcap"][:1000])
        assert [result.failed for result in collect_takes(session)] == [False]
        assert read_recording_files(directory) == expected_files

        # A corrupt file on a node is not deleted, and one on the master is repaired first.
        node_paths["polar"].write_bytes(b"corrupt")
        with pytest.raises(PolarrigError, match="differs from the master's copy"):
            collect_take(session, "take", delete=True)
        node_paths["polar"].write_bytes(expected_files["polar-1.mcap"])
        (directory / "kinect2-1.mcap").write_bytes(b"corrupt")
        assert not any(result.failed for result in collect_takes(session, delete=True))
        assert read_recording_files(directory) == expected_files
        assert not any(path.parent.exists() for path in node_paths.values())
        with pytest.raises(NodeError, match="No such file"):
            send_request(
                "polar", StorageRequest(action="read", recording=log.interval.id, part=1)
            )()


def test_take_is_collected_without_a_node_only_on_request(rig, tmp_path):
    with open_session(rig.copy_study(tmp_path)) as session:
        log = record_test_take(session, "take", 0.3)
        shutil.rmtree(rig.get_recording_directory("kinect2", log))
        # Simulate a node that was down when the take stopped, and restarted with another --folder.
        log = record_test_take(session, "node down", 1)
        shutil.rmtree(rig.get_recording_directory("kinect2", log))
        empty_statistics = compute_recording_statistics({}, {}, log.interval, log.settings)
        session.save_log(log.copy_with(statistics=empty_statistics))
        results = list(collect_takes(session))
        assert len(results) == 2
        assert all(result.failed and "kinect2 has no file" in result.report for result in results)
        assert session.study.take_names() == []
        record_test_take(session, "later", 0.3)
        first_result, *_ = collect_takes(session, without=["kinect2"])
        assert not any(result.failed for result in collect_takes(session, delete=True))
    assert "REDO" in first_result.report and "depth2 has no frames" in first_result.report
    assert set(session.study.take("take").views) == {"polar", "color1", "depth1"}
    assert "depth2" in session.study.take("later").views


def test_file_that_appears_after_collection_is_never_deleted(rig, tmp_path):
    with open_session(rig.copy_study(tmp_path)) as session:
        log = record_test_take(session, "take", 0.3)
        directories = {node: rig.get_recording_directory(node, log) for node in rig.nodes.processes}
        moved_directory = directories["kinect1"].rename(tmp_path / "moved")
        collect_take(session, "take", without=["kinect1"])
        moved_directory.rename(directories["kinect1"])
        (result,) = collect_takes(session, delete=True)
    assert result.failed and f"without {log.interval.id}/kinect1-1.mcap" in result.report
    assert [node for node, directory in directories.items() if directory.exists()] == ["kinect1"]
