"""Runs the Azure Kinect driver on Python 3.12, on libk4a's playback of the recording in argv[1].

The SDK has no software device, so only `PyK4A` is a mock.
"""

import sys
from unittest.mock import create_autospec, patch

import cv2
import numpy as np
import pyk4a

from capture.sensors import SensorError, open_hardware_sensor
from polarrig.settings.capture import AzureKinectNodeSettings


def read_complete_capture(playback):
    """Return a capture with all three images. The color is decoded, as a device would do it."""
    while (capture := playback.get_next_capture()).color is None or capture.depth is None:
        pass
    capture._color = cv2.cvtColor(cv2.imdecode(capture.color, cv2.IMREAD_COLOR), cv2.COLOR_BGR2BGRA)
    return capture


def check_driver(playback):
    capture = read_complete_capture(playback)
    device_class = create_autospec(pyk4a.PyK4A)
    device = device_class.return_value
    device.serial, device.is_running, device.sync_jack_status = "42", True, (True, False)
    device.calibration = calibration = pyk4a.Calibration.from_raw(
        playback.calibration_raw, pyk4a.DepthMode.NFOV_UNBINNED, pyk4a.ColorResolution.RES_1080P
    )
    device.get_capture.side_effect = [capture, pyk4a.K4ATimeoutException]
    with patch.multiple(pyk4a, PyK4A=device_class, connected_device_count=lambda: 1):
        settings = AzureKinectNodeSettings(wired="secondary", depth_delay_us=160)
        with open_hardware_sensor(settings) as sensor:
            depth, infrared, color, timed_out = (sensor.read_frame() for _ in range(4))
            details = sensor.get_details()
        config = device_class.call_args.args[0]
        with np.testing.assert_raises_regex(SensorError, "no cable in its Sync Out jack"):
            open_hardware_sensor(AzureKinectNodeSettings(wired="primary")).__enter__()
    assert config.wired_sync_mode == pyk4a.WiredSyncMode.SUBORDINATE
    assert config.depth_delay_off_color_usec == 160 and timed_out is None
    np.testing.assert_array_equal(depth.sample, capture.depth, strict=True)
    np.testing.assert_array_equal(infrared.sample, capture.ir, strict=True)
    np.testing.assert_array_equal(color.sample, capture.color[..., :3], strict=True)
    assert depth.device_ns == 1000 * capture.depth_timestamp_usec > 0

    for kind, camera in details.items():
        cameras = pyk4a.CalibrationType
        expected = calibration.convert_3d_to_2d(
            (900, -400, 2000), cameras.DEPTH, cameras[kind.upper()]
        )
        point = np.array(camera.get("color_from_depth", np.eye(4))) @ [0.9, -0.4, 2, 1]
        lens = np.array(camera["matrix"]), np.array(camera["distortion"])
        pixel = cv2.projectPoints(point[None, :3], np.zeros(3), np.zeros(3), *lens)[0].ravel()
        np.testing.assert_allclose(pixel, expected, atol=0.05)


if __name__ == "__main__":
    with pyk4a.PyK4APlayback(sys.argv[1]) as recording:
        check_driver(recording)
    print("passed")
