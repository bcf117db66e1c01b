"""The factory lenses in a recording."""

from types import SimpleNamespace

import numpy as np

from calibration.recorded_lenses import apply_recorded_lenses
from capture.sensors.factory_calibration import FactoryLens
from polarrig.recording import RecordingWriter, open_recorded_views
from polarrig.take import RecordedSource
from simulation.sensors.rig import build_phspd_rig


def test_lenses_that_drivers_store_reach_the_solver(tmp_path):
    cameras = build_phspd_rig().get_cameras_of_kind("depth")
    coefficients = {"depth1": [0.5, 0, 0, 0, 0, 0.8, 0, 0], "depth2": [0.1] + [0] * 7}
    with RecordingWriter(tmp_path / "node.mcap") as writer:
        for camera in cameras:
            if camera.name in coefficients:
                lens = FactoryLens(camera.size, (504, 505), (250, 210), coefficients[camera.name])
                writer.set_sensor_details(camera.name, lens.to_details())
            writer.write_sample(camera.name, "depth", 0, np.zeros((4, 4), np.uint16))
    take = SimpleNamespace(views=open_recorded_views(tmp_path, RecordedSource()))
    lenses = apply_recorded_lenses(take, cameras)
    assert {name: len(lens.distortion) for name, lens in lenses.items()} == {
        "depth1": 8,
        "depth2": 5,
    }
    assert lenses["depth1"].focal_px == 504.5
