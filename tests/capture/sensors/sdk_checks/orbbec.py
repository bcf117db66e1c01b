"""Runs the Orbbec driver on Python 3.12, with the SDK's own frames, profiles and configurations.

The SDK has no software device, so only its `Device` and `Pipeline` are mocks.
"""

from contextlib import ExitStack, chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import create_autospec, patch

import cv2
import numpy as np
import pyorbbecsdk as ob

from capture.sensors import SensorError
from capture.sensors.orbbec import OrbbecSensor, create_context, open_orbbec
from polarrig.settings.capture import OrbbecNodeSettings

RNG = np.random.default_rng(0)
IMAGES = {
    "DEPTH": RNG.integers(0, 5000, (576, 640), np.uint16),
    "IR": RNG.integers(0, 5000, (576, 640), np.uint16),
    "COLOR": RNG.integers(0, 256, (1080, 1920, 3), np.uint8),
}


def create_frame(name):
    image, pixel_format = IMAGES[name], ob.OBFormat.RGB if name == "COLOR" else ob.OBFormat.Y16
    frame_type = getattr(ob.OBFrameType, f"{name}_FRAME")
    frame = ob.Frame.create_video_frame(frame_type, pixel_format, *image.shape[1::-1])
    frame.update_data(image.tobytes())
    ob.Frame.set_frame_device_timestamp_us(frame, 1234)
    profile = frame.get_stream_profile().as_video_stream_profile()
    lens, distortion = ob.OBCameraIntrinsic(), ob.OBCameraDistortion()
    lens.height, lens.width = image.shape[:2]
    lens.fx, lens.fy, lens.cx, lens.cy = 1120, 1122, 950, 530
    distortion.model = ob.OBCameraDistortionModel.BROWN_CONRADY
    distortion.k1, distortion.k2, distortion.k3, distortion.k4 = 0.08, -0.1, 0.04, 0.02
    distortion.p1, distortion.p2 = 0.002, -0.001
    profile.set_intrinsic(lens)
    profile.set_distortion(distortion)
    return frame, profile


def open_mock_sensor(stack):
    """Return the sensor, its mock device and pipeline, and the SDK's profiles by name."""
    context = create_context(ob, network=False)
    assert context.query_devices().get_count() == 0
    stack.callback(lambda: context)  # This keeps the context alive.
    frame_set, profiles = ob.Frame.create_frame_set(), {}
    for name in IMAGES:
        frame, profiles[name] = create_frame(name)
        if name == "DEPTH":
            frame.as_depth_frame().set_value_scale(2)
        frame_set.push_frame(frame)
    extrinsic = ob.OBExtrinsic()
    extrinsic.rot = cv2.Rodrigues(np.array([0.1, 0.02, -0.01]))[0].astype(np.float32)
    extrinsic.transform = np.array([-32, -2, 4], np.float32)
    profiles["DEPTH"].bind_extrinsic_to(profiles["COLOR"], extrinsic)

    def list_profiles(sensor_type):
        profile_list = create_autospec(ob.StreamProfileList, instance=True)
        profile = profiles[sensor_type.name.removesuffix("_SENSOR")]
        profile_list.get_video_stream_profile.return_value = profile
        return profile_list

    device, pipeline = (create_autospec(cls, instance=True) for cls in (ob.Device, ob.Pipeline))
    device.get_device_info().get_name.return_value = "Orbbec Femto Bolt"
    pipeline.get_stream_profile_list.side_effect = list_profiles
    pipeline.wait_for_frames.return_value = frame_set
    settings = OrbbecNodeSettings(wired="secondary", depth_delay_us=320)
    with patch.object(ob, "Pipeline", lambda _: pipeline):
        return OrbbecSensor(ob, device, settings, stack), device, pipeline, profiles


def check_driver():
    with ExitStack() as stack:
        sensor, device, pipeline, profiles = open_mock_sensor(stack)
        depth, infrared, color = (sensor.read_frame() for _ in IMAGES)
        pipeline.wait_for_frames.return_value = None
        assert sensor.read_frame() is None
        details = sensor.get_details()["color"]
    pipeline.stop.assert_called_once()
    sync = device.set_multi_device_sync_config.call_args.args[0]
    assert (sync.mode, sync.depth_delay_us) == (ob.OBMultiDeviceSyncMode.SECONDARY, 320)
    np.testing.assert_array_equal(depth.sample, 2 * IMAGES["DEPTH"], strict=True)
    np.testing.assert_array_equal(infrared.sample, IMAGES["IR"], strict=True)
    np.testing.assert_array_equal(color.sample, IMAGES["COLOR"][..., ::-1], strict=True)
    assert color.device_ns == 1_234_000

    expected = ob.transformation3dto2d(
        ob.OBPoint3f(900, -400, 2000),
        profiles["COLOR"].get_intrinsic(),
        profiles["COLOR"].get_distortion(),
        profiles["DEPTH"].get_extrinsic_to(profiles["COLOR"]),
    )
    point = (np.array(details["color_from_depth"]) @ [0.9, -0.4, 2, 1])[None, :3]
    lens = np.array(details["matrix"]), np.array(details["distortion"])
    pixel = cv2.projectPoints(point, np.zeros(3), np.zeros(3), *lens)[0].ravel()
    np.testing.assert_allclose(pixel, [expected.x, expected.y], atol=0.01)


if __name__ == "__main__":
    with TemporaryDirectory() as directory, chdir(directory):
        check_driver()
        with suppress(SensorError), open_orbbec(OrbbecNodeSettings()):
            raise AssertionError("no camera is connected")
        assert not any(Path().iterdir())  # The SDK has written no log.
    print("passed")
