"""A node's handling of commands, without a network."""

import queue
import threading
from unittest.mock import MagicMock

import numpy as np

from capture.network.keys import NodeCredentials, generate_keys, get_credentials_path
from capture.network.messages import NodeCommand, RecordingInterval
from capture.node import Node
from capture.node.recorder import TakeRecorder, TimestampedFrame
from capture.sensors import SensorFrame
from capture.storage.node_storage import NodeStorage, read_stream_times
from polarrig.settings.capture import KinectNodeSettings
from polarrig.take import RecordedSource


def test_latest_mode_does_not_repeat_last_frame_of_stalled_kinect(tmp_path):
    generate_keys(tmp_path, ["kinect1"], 5570)
    node = Node(NodeCredentials.load(get_credentials_path(tmp_path, "kinect1")), tmp_path)
    interval = RecordingInterval(id="20200101-000000-00000000", start_ns=0, stop_ns=10**10)
    command = NodeCommand(
        sensor=KinectNodeSettings(),
        fps=10,
        latency_ns={},
        interval=interval,
        trigger_timing=None,
        preview=False,
    )
    node._apply_interval(command)
    frame = SensorFrame("depth", np.zeros((8, 8), np.uint16), 0)
    node._acquisition.latest_frames["depth"] = TimestampedFrame("depth1", 0, frame, {})
    for time_ns in range(0, 3 * 10**9, 10**8):
        node._handle_tick(time_ns)
    node._current_recorder.close(wait=True)
    times_ns = read_stream_times(tmp_path / "kinect1" / interval.id, RecordedSource())
    assert times_ns["depth1"]["depth"][-1] <= 5e8


def test_node_survives_errors_in_previews_and_heartbeats(tmp_path, monkeypatch, caplog):
    generate_keys(tmp_path, ["kinect1"], 5570)
    node = Node(NodeCredentials.load(get_credentials_path(tmp_path, "kinect1")), tmp_path)
    stop, calls = threading.Event(), []

    def raise_error(*_):
        calls.append(None)
        if len(calls) == 4:
            stop.set()
        raise ValueError("cannot encode")

    monkeypatch.setattr("capture.node.service.connect_to_master", lambda _: MagicMock())
    monkeypatch.setattr(node._monitor, "process_frames", raise_error)
    monkeypatch.setattr(node, "build_heartbeat", raise_error)
    node.run(stop)
    assert len(calls) == 4 and caplog.text.count("The node continues") == 2


def test_frame_queued_between_timeout_and_close_is_written(tmp_path, monkeypatch):
    interval = RecordingInterval(id="20200101-000000-00000000", start_ns=0, stop_ns=10**10)
    recorder = TakeRecorder(NodeStorage(tmp_path, "kinect1"), interval, 1, 1e8)
    frame = SensorFrame("depth", np.zeros((8, 8), np.uint16), 0)

    def time_out_as_frame_arrives(**_):
        monkeypatch.undo()
        recorder.enqueue_frame(TimestampedFrame("depth1", 7, frame, {}))
        recorder.close()
        raise queue.Empty

    monkeypatch.setattr(recorder._queue, "get", time_out_as_frame_arrives)
    recorder._writer_thread.join()
    times_ns = read_stream_times(tmp_path / "kinect1" / interval.id, RecordedSource())
    assert list(times_ns["depth1"]["depth"]) == [7]
