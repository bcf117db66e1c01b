"""The cause to which a recorder attributes its backlog."""

import threading
import time

import numpy as np
import pytest

from capture.network.messages import RecordingInterval
from capture.node import recorder
from capture.sensors import SensorFrame
from capture.storage.node_storage import NodeStorage
from tests.capture.helpers import wait_until


@pytest.mark.parametrize("blocked_method", ["write_sample", "sync_to_disk"])
def test_only_a_blocked_sync_is_attributed_to_the_disk(tmp_path, monkeypatch, blocked_method):
    released = threading.Event()
    monkeypatch.setattr(recorder.RecordingWriter, "sync_to_disk", lambda _: None)
    monkeypatch.setattr(recorder.RecordingWriter, blocked_method, lambda *_, **__: released.wait())
    interval = RecordingInterval(id="20270101-000000-00000000", start_ns=0, stop_ns=1)
    take_recorder = recorder.TakeRecorder(NodeStorage(tmp_path, "polar"), interval, 1, 1e9 / 30)
    frame = SensorFrame("polarization", np.zeros((4, 4), np.uint8), 0)
    try:
        take_recorder.enqueue_frame(recorder.TimestampedFrame("polar", 0, frame, {}))
        if blocked_method == "sync_to_disk":
            wait_until(lambda: take_recorder.disk_bound)
        else:
            time.sleep(1.7)
            assert not take_recorder.disk_bound
    finally:
        released.set()
        take_recorder.close(wait=True)
