"""The alarms that a heartbeat raises."""

import pytest

from capture.master.health import find_alarms
from capture.network.messages import Heartbeat
from polarrig.settings.capture import CaptureSettings

HEALTHY = {"ready": True, "free_bytes": 10**12, "fps": {"color1": 30}, "subject_in_view": True}


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"fps": {"color1": 15.0, "depth1": 30}}, "15 fps"),
        ({"saturated_fraction": 0.05}, "saturated"),
        ({"free_bytes": 5 * 10**9}, "nearly full"),
        ({"free_bytes": 10**8}, "is full"),
        ({"queue_fill_fraction": 0.8}, "too slow"),
        ({"queue_fill_fraction": 0.8, "cpu_bound": True}, "CPU is overloaded"),
        ({"fps": {"color1": 15.0, "depth1": 15}}, "CPU or the USB link"),
        ({"depth_disturbed": True}, "interferes"),
        ({"dolp_noise": 0.06}, "too weak"),
        ({"transfer_losses": True}, "between the camera and its PC"),
        ({"clock_error_ms": 5}, "clock"),
        ({"subject_in_view": False}, "in view"),
        ({"subject_in_view": None}, "no skeletons"),
    ],
)
def test_each_problem_raises_exactly_one_alarm(changes, expected_text):
    assert not list(find_alarms("kinect1", Heartbeat(**HEALTHY), CaptureSettings()))
    (alarm,) = find_alarms("kinect1", Heartbeat(**HEALTHY | changes), CaptureSettings())
    assert expected_text in alarm.text
