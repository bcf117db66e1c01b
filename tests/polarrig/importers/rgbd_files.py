"""Writers of recordings in the formats of k4arecorder and of the RealSense SDK."""

import json
import struct
import time
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
from rosbags import rosbag1
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation

TRACK_FORMATS = {
    "COLOR": ("mjpeg", "yuvj422p", "bgr24"),
    "DEPTH": ("rawvideo", "gray16be", "gray16le"),
    "IR": ("ffv1", "gray16le", "gray16le"),
}


@dataclass
class ArrayStream:
    """A `SampleStream` of images in memory."""

    times_ns: np.ndarray
    images: list

    def read(self, index):
        return self.images[index]


def describe_factory_camera(camera, location, camera_from_depth):
    (fx, _, cx), (_, fy, cy), _ = camera.matrix.tolist()
    k1, k2, p1, p2, k3, k4, k5, k6 = np.pad(camera.distortion, (0, 3))[:8].tolist()
    width, height = camera.size
    lens = [(cx + 0.5) / width, (cy + 0.5) / height, fx / width, fy / height]
    return {
        "Location": f"CALIBRATION_CameraLocation{location}",
        "Intrinsics": {"ModelParameters": [*lens, k1, k2, k3, k4, k5, k6, 0, 0, p2, p1]},
        "Rt": {
            "Rotation": camera_from_depth[:3, :3].ravel().tolist(),
            "Translation": camera_from_depth[:3, 3].tolist(),
        },
        "SensorWidth": width,
        "SensorHeight": height,
    }


def write_matroska(path, color, depth, streams, start_ns=0, attachment=None, **tags):
    """Write `streams`, by track name, with the times of a clock that reads 0 at `start_ns`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    cameras = [
        describe_factory_camera(depth, "D0", np.eye(4)),
        describe_factory_camera(color, "PV0", color.camera_from_world @ depth.world_from_camera),
    ]
    if attachment is None:
        attachment = json.dumps({"CalibrationInformation": {"Cameras": cameras}}).encode() + b"\0"
    first_ns = min(int(stream.times_ns[0]) for stream in streams.values())
    with av.open(
        path, "w", container_options={"allow_raw_vfw": "1", "write_crc32": "0"}
    ) as container:
        container.metadata.update(tags, K4A_START_OFFSET_NS=str(first_ns - start_ns))
        tracks = {}
        for name in streams:
            codec, pixel_format, _ = TRACK_FORMATS[name]
            track = tracks[name] = container.add_stream(codec, 30, {"qmax": "2"})
            track.metadata["title"], encoder = name, track.codec_context
            encoder.width, encoder.height = (color if name == "COLOR" else depth).size
            encoder.pix_fmt, encoder.time_base = pixel_format, Fraction(1, 1000)
        if attachment:
            container.add_attachment("calibration.json", "application/octet-stream", attachment)
        samples = [(t, name, i) for name in streams for i, t in enumerate(streams[name].times_ns)]
        for time_ns, name, index in sorted(samples):
            frame = av.VideoFrame.from_ndarray(streams[name].read(index), TRACK_FORMATS[name][2])
            frame.pts, frame.time_base = round((time_ns - first_ns) / 1e6), Fraction(1, 1000)
            container.mux(tracks[name].encode(frame))
    # Give the raw track the BITMAPINFOHEADER of k4arecorder, whose FourCC FFmpeg omits.
    (width, height), header = depth.size, struct.Struct("<IiiHH4s")
    replacement = header.pack(40, width, height, 1, 16, b"b16g")
    original = header.pack(40, width, -height, 1, 16, b"")
    path.write_bytes(path.read_bytes().replace(original, replacement))
    return path


def convert_take_to_matroska(take, rig, directory):
    """Write each Kinect of a simulated take as the file of a wired device."""
    for number, color in enumerate(rig.get_cameras_of_kind("color"), 1):
        depth = rig.find_paired_camera(color)
        view = take.views[depth.name]
        streams = {"COLOR": take.views[color.name].images, "DEPTH": view.images}
        write_matroska(
            directory / f"{color.name}.mkv",
            color,
            depth,
            streams | ({"IR": view.infrared} if view.infrared else {}),
            start_ns=int(take.times_ns[0]) - 10**9,
            K4A_DEVICE_SERIAL_NUMBER=f"00{number}",
            K4A_WIRED_SYNC_MODE="MASTER" if number == 1 else "SUBORDINATE",
        )
    return directory


def write_ros2_recording(path, color, depth, streams, unit_m, color_format="bgr8"):
    """Record `streams`, by track name, through the RealSense SDK's software device."""
    import pyrealsense2 as rs

    device = rs.software_device()
    device.register_info(rs.camera_info.serial_number, "123")
    sensors, profiles = {}, {}
    for uid, (name, camera) in enumerate([("DEPTH", depth), ("COLOR", color)]):
        lens, stream = rs.intrinsics(), rs.video_stream()
        lens.width, lens.height = stream.width, stream.height = camera.size
        (lens.fx, _, lens.ppx), (_, lens.fy, lens.ppy), _ = camera.matrix
        lens.model, lens.coeffs = rs.distortion.brown_conrady, camera.distortion.tolist()
        stream.type, stream.uid, stream.fps = getattr(rs.stream, name.lower()), uid, 30
        stream.fmt = getattr(rs.format, color_format if name == "COLOR" else "z16")
        stream.bpp, stream.intrinsics = streams[name].read(0)[0, 0].nbytes, lens
        sensors[name] = device.add_sensor(name)
        profiles[name] = sensors[name].add_video_stream(stream)
    sensors["DEPTH"].add_read_only_option(rs.option.depth_units, unit_m)
    color_from_depth, pose = color.camera_from_world @ depth.world_from_camera, rs.extrinsics()
    pose.rotation = color_from_depth[:3, :3].T.ravel().tolist()
    pose.translation = color_from_depth[:3, 3].tolist()
    profiles["DEPTH"].register_extrinsics_to(profiles["COLOR"], pose)
    recorder, queue = rs.recorder(str(path), device), rs.frame_queue(100)
    for name, sensor in sensors.items():
        sensor.open(profiles[name])
        sensor.start(queue)
    for name, stream in streams.items():
        for index, time_ns in enumerate(stream.times_ns):
            frame, pixels = rs.software_video_frame(), stream.read(index)
            frame.pixels, frame.bpp, frame.stride = pixels, pixels[0, 0].nbytes, pixels[0].nbytes
            frame.timestamp, frame.frame_number, frame.depth_units = time_ns / 1e6, index, unit_m
            frame.profile = profiles[name].as_video_stream_profile()
            sensors[name].on_video_frame(frame)
    time.sleep(0.05)
    for sensor in sensors.values():
        sensor.stop()
        sensor.close()
    del recorder  # Its destructor writes the remaining frames.
    return path


def write_ros1_recording(path, color, depth, streams, unit_m):
    """Write `streams`, by track name, with the topics of the SDK's `.bag` format, version 3."""
    store, connections = get_typestore(Stores.EMPTY), {}
    store.register(get_typestore(Stores.ROS1_NOETIC).fielddefs)
    definition = "uint32 fps\nstring encoding\nbool is_recommended"
    store.register(get_types_from_msg(definition, "realsense_msgs/msg/StreamInfo"))

    def create_message(name, *values):
        return store.types[name.replace("/", "/msg/")](*values)

    def write_message(topic, name, *values, time_ns=1, suffix=b""):
        message = create_message(name, *values)
        if topic not in connections:
            connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=store)
        data = bytes(store.serialize_ros1(message, message.__msgtype__)) + suffix
        writer.write(connections[topic], time_ns, data)

    def create_header(index, time_ns):
        stamp = create_message("builtin_interfaces/Time", *divmod(int(time_ns), 10**9))
        return create_message("std_msgs/Header", index, stamp, "0")

    with rosbag1.Writer(path) as writer:
        write_message("/file_version", "std_msgs/UInt32", 3)
        write_message("/device_0/info", "diagnostic_msgs/KeyValue", "Serial Number", "123")
        write_message("/device_0/sensor_0/option/Depth Units/value", "std_msgs/Float32", unit_m)
        write_message("/device_0/sensor_0/option/Depth Units/description", "std_msgs/String", "")
        for number, (name, camera) in enumerate([("DEPTH", depth), ("COLOR", color)]):
            sensor, size = f"/device_0/sensor_{number}", camera.size[::-1]
            topic, encoding = f"{sensor}/{name.title()}_0", ("mono16", "bgr8")[number]
            write_message(f"{sensor}/info", "diagnostic_msgs/KeyValue", "Name", name)
            write_message(f"{topic}/info", "realsense_msgs/StreamInfo", 30, encoding, True)
            lens = camera.distortion, camera.matrix.ravel(), np.zeros(9), np.zeros(12)
            region = create_message("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
            values = create_header(0, 0), *size, "Brown Conrady", *lens, 0, 0, region
            write_message(f"{topic}/info/camera_info", "sensor_msgs/CameraInfo", *values)
            pose = camera.camera_from_world @ depth.world_from_camera
            translation = create_message("geometry_msgs/Vector3", *pose[:3, 3])
            quaternion = Rotation.from_matrix(pose[:3, :3]).as_quat()
            rotation = create_message("geometry_msgs/Quaternion", *quaternion)
            write_message(f"{topic}/tf/0", "geometry_msgs/Transform", translation, rotation)
            for index, time_ns in enumerate(streams[name].times_ns):
                pixels = streams[name].read(index)
                image = *size, encoding, 0, pixels[0].nbytes, pixels.view(np.uint8).ravel()
                write_message(
                    f"{topic}/image/data",
                    "sensor_msgs/Image",
                    create_header(index, time_ns),
                    *image,
                    time_ns=(index + 1) * 33_000_000 + number,
                    suffix=struct.pack("<f", unit_m),
                )
    return path
