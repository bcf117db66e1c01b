"""The drivers whose SDKs need Python 3.12. The assertions are in the scripts in `sdk_checks`."""

import os

PACKAGE = "tests.capture.sensors.sdk_checks"


def test_orbbec_driver_converts_sdk_frames_and_calibration(run_on_capture_pc):
    assert "passed" in run_on_capture_pc("-m", f"{PACKAGE}.orbbec").stdout


def test_azure_kinect_driver_converts_real_capture_and_calibration(
    run_on_capture_pc, node_python, real_data
):
    path = real_data / "azure_kinect/recording.mkv"
    environment = os.environ | {"PYTHONPATH": str(node_python.parents[1] / "k4a")}
    result = run_on_capture_pc("-m", f"{PACKAGE}.azure_kinect", path, environment=environment)
    assert "passed" in result.stdout
