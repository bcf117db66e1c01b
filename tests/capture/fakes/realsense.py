"""A RealSense that is built from the SDK's own software device."""

import numpy as np
import pyrealsense2 as rs
from scipy.spatial.transform import Rotation

DEPTH_UNIT_M = 0.0005
ROTATION = Rotation.from_rotvec([0.02, -0.05, 0.03]).as_matrix()
TRANSLATION_M = [0.015, 0.001, -0.002]


class SoftwareRealsense:
    """Has a stereo module with depth and two infrared streams, and a color sensor."""

    def __init__(self, color_size=(64, 48), depth_size=(32, 24)):
        self.device = rs.software_device()
        self.device.register_info(rs.camera_info.name, "RealSense D455")
        self.device.register_info(rs.camera_info.serial_number, "123")
        self.stereo, color = map(self.device.add_sensor, ("Stereo Module", "RGB Camera"))
        self.stereo.add_read_only_option(rs.option.depth_units, DEPTH_UNIT_M)
        for option in (rs.option.inter_cam_sync_mode, rs.option.emitter_enabled):
            self.stereo.add_option(option, rs.option_range(0, 2, 1, 0))
        self._streams = {}
        self._add_stream("right", self.stereo, rs.stream.infrared, 2, rs.format.y8, depth_size)
        self._add_stream("infrared", self.stereo, rs.stream.infrared, 1, rs.format.y8, depth_size)
        self._add_stream("depth", self.stereo, rs.stream.depth, 0, rs.format.z16, depth_size)
        self._add_stream("color", color, rs.stream.color, 0, rs.format.bgr8, color_size)
        extrinsics = rs.extrinsics()
        extrinsics.rotation, extrinsics.translation = list(ROTATION.T.ravel()), TRANSLATION_M
        self.get_profile("depth").register_extrinsics_to(self.get_profile("color"), extrinsics)

    def _add_stream(self, name, sensor, stream_type, index, pixel_format, size):
        lens, stream = rs.intrinsics(), rs.video_stream()
        lens.width, lens.height = stream.width, stream.height = size
        lens.fx, lens.fy, lens.ppx, lens.ppy = np.multiply([0.7, 0.71, 0.51, 0.36], size[0])
        lens.model = rs.distortion.inverse_brown_conrady
        lens.coeffs = [-0.055, 0.065, 0.0005, -0.0007, -0.02]
        stream.type, stream.index, stream.uid = stream_type, index, len(self._streams)
        stream.fmt, stream.fps, stream.intrinsics = pixel_format, 30, lens
        stream.bpp = {"color": 3, "depth": 2}.get(name, 1)
        self._streams[name] = sensor, sensor.add_video_stream(stream).as_video_stream_profile()

    def get_profile(self, name):
        return self._streams[name][1]

    def send_frame(self, name, image, number, time_us):
        sensor, profile = self._streams[name]
        frame = rs.software_video_frame()
        frame.pixels, frame.profile, frame.depth_units = image, profile, DEPTH_UNIT_M
        frame.stride, frame.bpp = image.strides[:2]
        frame.timestamp, frame.domain = time_us / 1000, rs.timestamp_domain.hardware_clock
        frame.frame_number = number
        sensor.on_video_frame(frame)
