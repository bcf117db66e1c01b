"""After any fault, recorded frames survive, other nodes continue, and the operator is told."""

import errno
import resource
import signal
import subprocess
import sys
import time

import pytest

from capture.master.workflows import open_session
from capture.storage.take_log import TakeLog, get_log_path
from tests.capture.helpers import (
    SECOND_NS,
    assert_no_gap,
    assert_take_has_no_gap,
    collect_frame_times_ns,
    record_test_take,
    start_test_take,
    wait_for_frames_after,
    wait_until,
)

MCAP_MAGIC = b"\x89MCAP0\r\n"
"""The last bytes of an MCAP file that was closed cleanly."""


def get_blocking_alarm_text(session, node):
    alarms = session.poll_alarms()
    return " ".join(
        alarm.text for alarm in alarms if alarm.node == node and alarm.level == "blocks"
    )


def wait_for_recovery(rig, session, log):
    """Wait until all nodes are writing again, and return the time when the wait began."""
    recovery_ns = session.master.read_time_ns()
    wait_for_frames_after(rig, log, recovery_ns + SECOND_NS // 4)
    return recovery_ns


def assert_gap_only_during_fault(session, log, camera, fault_ns, recovery_ns):
    times_ns, interval = collect_frame_times_ns(session, log), log.interval
    assert_no_gap(times_ns[camera], interval.start_ns, fault_ns)
    assert times_ns[camera][-1] > recovery_ns
    assert_no_gap(times_ns["depth2"], interval.start_ns, interval.stop_ns)
    assert session.logs[log.name].statistics.cameras[camera].dropped >= 15


def start_master_process(rig, take_name):
    """Run `polarrig record`, and return its process and log once the nodes are writing."""
    command = [sys.executable, "-m", "polarrig_cli", "record", rig.root, "--take", take_name]
    command += ["--subject", "someone", "--seconds", "120"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    log_path = get_log_path(rig.study, take_name)
    wait_until(log_path.exists)
    log = TakeLog.load(log_path)
    wait_for_frames_after(rig, log, log.interval.start_ns + SECOND_NS // 2)
    return process, log


def start_orphaned_take(rig, name, **log_changes):
    """Start a take, and close the master without stopping it."""
    with open_session(rig.study) as session:
        session.wait_until_ready(60)
        log = session.save_log(start_test_take(rig, session, name).copy_with(**log_changes))
        session.active_take = None
    return log


def test_killed_node_keeps_its_frames_and_rejoins(rig, session):
    log = start_test_take(rig, session, "killed node")
    fault_ns = session.master.read_time_ns()
    rig.nodes.processes["kinect1"].kill()
    assert "Not connected" in wait_until(lambda: get_blocking_alarm_text(session, "kinect1"))
    rig.nodes.start_node("kinect1")
    recovery_ns = wait_for_recovery(rig, session, log)
    log = session.stop_take()
    assert log.verdict == "redo" and "depth1 lost" in log.report()
    assert_gap_only_during_fault(session, log, "depth1", fault_ns, recovery_ns)


def test_disconnected_sensor_is_reported_and_reopened(rig, session):
    log = start_test_take(rig, session, "disconnected sensor")
    fault_ns = session.master.read_time_ns()
    rig.nodes.set_sensor_connected("polar", connected=False)
    wait_until(lambda: "disconnected" in get_blocking_alarm_text(session, "polar"))
    rig.nodes.set_sensor_connected("polar", connected=True)
    recovery_ns = wait_for_recovery(rig, session, log)
    assert_gap_only_during_fault(session, session.stop_take(), "polar", fault_ns, recovery_ns)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_full_node_disk_is_reported_and_writing_resumes(rig, session):
    log = start_test_take(rig, session, "full disk")
    pid, fault_ns = rig.nodes.processes["kinect1"].pid, session.master.read_time_ns()
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, limits[1]))  # The kernel fails every write.
    wait_until(lambda: "Cannot write" in get_blocking_alarm_text(session, "kinect1"))
    wait_until(lambda: session.master.get_heartbeats()["kinect1"].dropped > 40)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    recovery_ns = wait_for_recovery(rig, session, log)
    wait_until(lambda: not get_blocking_alarm_text(session, "kinect1"), timeout_s=5)
    assert_gap_only_during_fault(session, session.stop_take(), "depth1", fault_ns, recovery_ns)


def test_full_master_disk_loses_neither_actions_nor_stop_time(rig, session, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    start_test_take(rig, session, "full master")
    with monkeypatch.context() as patch:
        patch.setattr(TakeLog, "save", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            session.begin_action("waving")
        with pytest.raises(OSError, match="No space"):
            session.stop_take()
    expected_interval = session.master.interval
    log = session.stop_take()
    assert log.interval == expected_interval and [name for name, _ in log.actions] == ["waving"]


def test_network_outage_loses_no_frames_even_if_take_stops_during_it(rig, session):
    start_test_take(rig, session, "network outage")
    rig.kinect2_proxy.connected = False
    assert "Not connected" in wait_until(lambda: get_blocking_alarm_text(session, "kinect2"))
    log = session.stop_take()
    assert log.verdict == "redo"
    rig.kinect2_proxy.connected = True
    wait_until(lambda: session.master.get_heartbeats()["kinect2"])
    session.wait_until_flushed(60)
    assert_take_has_no_gap(session, log)
    assert session.logs[log.name].verdict == "keep"


def test_take_survives_killed_master_and_next_master_resumes_it(rig):
    process, log = start_master_process(rig, "killed master")
    process.kill()
    process.communicate()
    # Wait for longer than the nodes' reconnection timeout.
    wait_for_frames_after(rig, log, time.time_ns() + 3.5 * SECOND_NS)
    with open_session(rig.study) as session:
        assert session.active_take.name == log.name
        session.wait_until_ready(60)
        log = session.stop_take()
        assert log.verdict == "keep"
        assert_take_has_no_gap(session, log)


def test_take_resumes_after_master_of_another_study_has_connected(rig, tmp_path):
    log = start_orphaned_take(rig, "wrong study", defects=("An earlier defect.",))
    with open_session(rig.copy_study(tmp_path)) as other_session:
        other_session.wait_for_nodes(60)
        other_session.wait_until_flushed(60)
    with open_session(rig.study) as session:
        wait_for_frames_after(rig, log, session.master.read_time_ns(), timeout_s=15)
        assert session.stop_take().defects == ("An earlier defect.",)


def test_rebooted_master_ends_take_instead_of_mixing_epochs(rig, monkeypatch):
    log = start_orphaned_take(rig, "rebooted")
    jump_ns = 100 * SECOND_NS
    monkeypatch.setattr(
        "capture.master.session.compute_rig_epoch_ns", lambda _: log.epoch_ns + jump_ns
    )
    rig.nodes.processes["polar"].kill()  # This node shares the master's PC.
    rig.nodes.start_node("polar")
    with open_session(rig.study) as session:
        session.wait_until_ready(60)
        time.sleep(0.5)
        for times_ns in collect_frame_times_ns(session, session.stop_take()).values():
            assert times_ns[-1] < log.interval.start_ns + jump_ns
        assert record_test_take(session, "after reboot", 1).verdict == "keep"


def test_sigint_on_master_stops_take_cleanly(rig):
    process, log = start_master_process(rig, "interrupted")
    process.send_signal(signal.SIGINT)
    output, _ = process.communicate(timeout=60)
    assert "interrupted: KEEP" in output and "Traceback" not in output
    for node in rig.nodes.processes:
        (path,) = rig.get_recording_directory(node, log).iterdir()
        assert path.read_bytes().endswith(MCAP_MAGIC)


def test_sigint_on_node_closes_its_file_cleanly(rig, session):
    log = start_test_take(rig, session, "interrupted node")
    rig.nodes.processes["kinect1"].send_signal(signal.SIGINT)
    assert rig.nodes.processes["kinect1"].wait(60) == 0
    path = rig.get_recording_directory("kinect1", log) / "kinect1-1.mcap"
    assert path.read_bytes().endswith(MCAP_MAGIC)
    rig.nodes.start_node("kinect1")
