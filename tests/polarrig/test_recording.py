"""Tests of writing and reading MCAP recordings, including damaged ones."""

import io
import os
import subprocess
import sys
from collections import defaultdict
from itertools import islice

import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessages
from mcap.data_stream import ReadDataStream
from mcap.reader import NonSeekingReader, SeekingReader
from mcap.records import MessageIndex

from polarrig.errors import PolarrigError, UnreadableImage
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.io import mcap_index
from polarrig.io.codecs import decode_jpeg, decode_lossless
from polarrig.recording import RecordingWriter, open_recorded_streams, open_recorded_views
from polarrig.skeleton import KinectJoint, KinectTrackingState
from polarrig.take import RecordedSource

PERIOD_NS = 33_333_333


def make_depth_image(frame):
    return np.random.default_rng(frame).integers(0, 8000, (12, 16), np.uint16)


def write_depth_recording(path, frames):
    with RecordingWriter(path) as writer:
        for frame in frames:
            writer.write_sample("depth1", "depth", frame * PERIOD_NS, make_depth_image(frame))


def read_intact_frames(directory):
    """Return the numbers of the decodable frames, and assert that their contents are correct."""
    stream, frames = open_recorded_views(directory, RecordedSource())["depth1"].images, []
    for index, time_ns in enumerate(stream.times_ns):
        try:
            image = stream.read(index)
        except UnreadableImage:
            continue
        frames.append(time_ns // PERIOD_NS)
        assert np.array_equal(image, make_depth_image(frames[-1]))
    return frames


def test_all_kinect_streams_round_trip(tmp_path):
    color = np.full((24, 32, 3), (200, 100, 30), np.uint8)
    skeletons = np.random.default_rng(0).normal(size=(2, 25, 4))
    with RecordingWriter(tmp_path / "kinect1.mcap") as writer:
        writer.set_sensor_details("depth1", {"focal_px": 365.5})
        writer.write_sample("color1", "color", 70, color, exposure_ns=9_000_000)
        writer.write_sample("depth1", "depth", -5, make_depth_image(0))
        writer.write_sample("depth1", "infrared", -5, make_depth_image(1))
        writer.write_sample("depth1", "body_index", -5, make_depth_image(2).astype(np.uint8))
        writer.write_sample("depth1", "skeletons", -5, skeletons)
        writer.write_sample("depth1", "skeletons", 9, skeletons[:0])
    source = RecordedSource(latency_ns={"color1": 60})
    views, streams = open_recorded_views(tmp_path, source), open_recorded_streams(tmp_path, source)
    assert {name: view.kind for name, view in views.items()} == {
        "color1": "color",
        "depth1": "depth",
    }
    assert views["color1"].images.times_ns == [10] and views["depth1"].images.times_ns == [-5]
    assert np.allclose(views["color1"].images.read(0), color, atol=2)
    assert np.array_equal(views["depth1"].infrared.read(0), make_depth_image(1))
    assert np.array_equal(views["depth1"].body_index.read(0), make_depth_image(2).astype(np.uint8))
    assert np.allclose(views["depth1"].skeletons.read(0), skeletons, atol=1e-6)
    assert views["depth1"].skeletons.read(1).shape == (0, 25, 4)
    assert streams["color1"]["color"].read_exposure_ns(0) == 9_000_000
    assert streams["depth1"]["depth"].sensor_details == {"focal_px": 365.5}


def read_with_mcap_library(path):
    """Return the summary, and by topic the messages, decoded with the file's own schemas."""
    messages = defaultdict(list)
    with path.open("rb") as file:
        reader = SeekingReader(file, validate_crcs=True)
        for schema, channel, message in reader.iter_messages():
            assert schema.encoding == channel.message_encoding == "protobuf"
            files = FileDescriptorSet.FromString(schema.data).file
            message_type = GetMessages(list(files), DescriptorPool())[schema.name]
            messages[channel.topic].append(message_type.FromString(message.data))
        return reader.get_summary(), messages


def test_mcap_library_streams_the_recording(tmp_path):
    write_depth_recording(tmp_path / "a.mcap", range(3))
    with (tmp_path / "a.mcap").open("rb") as file:
        messages = list(NonSeekingReader(file, validate_crcs=True).iter_messages())
    assert [(channel.topic, message.log_time) for _, channel, message in messages] == [
        ("depth1/depth", frame * PERIOD_NS) for frame in range(3)
    ]
    summary, messages = read_with_mcap_library(tmp_path / "a.mcap")
    assert summary.statistics.message_end_time == 2 * PERIOD_NS
    data = (tmp_path / "a.mcap").read_bytes()
    for frame, chunk in enumerate(summary.chunk_indexes):
        start, end = chunk.message_index_offsets[1] + 9, chunk.message_index_offsets[1] + 31
        message_index = MessageIndex.read(ReadDataStream(io.BytesIO(data[start:end])))
        assert message_index.records == [(frame * PERIOD_NS, 0)]
    assert len(summary.chunk_indexes) == len(messages["depth1/depth"]) == 3
    for frame, sample in enumerate(messages["depth1/depth"]):
        assert np.array_equal(decode_lossless(sample.data), make_depth_image(frame))
        assert (sample.format, sample.data_size) == ("row-delta-zstd", len(sample.data))


def test_color_calibration_and_skeletons_have_foxglove_schemas(tmp_path):
    lens = {"size": (32, 24), "matrix": [[30, 0, 16], [0, 31, 12], [0, 0, 1]]}
    pose = make_rigid_transform(np.array([0.1, 0, 0]), np.array([0.03, 0, 0]))
    skeletons = np.concatenate([np.arange(75.0).reshape(1, 25, 3), np.full((1, 25, 1), 2)], axis=2)
    skeletons[0, KinectJoint.HEAD, 3] = KinectTrackingState.NOT_TRACKED
    time_ns = 1_700_000_000_123_456_789
    with RecordingWriter(tmp_path / "a.mcap") as writer:
        details = {"distortion": [0.1] * 8, "color_from_depth": pose.tolist()}
        writer.set_sensor_details("color1", lens | details)
        writer.write_sample("color1", "color", time_ns, np.full((24, 32, 3), 90, np.uint8))
        writer.write_sample("depth1", "depth", time_ns, make_depth_image(0))
        writer.write_sample("depth1", "skeletons", time_ns, skeletons)
    _, messages = read_with_mcap_library(tmp_path / "a.mcap")
    assert {topic: message.DESCRIPTOR.full_name for topic, (message,) in messages.items()} == {
        "color1/calibration": "foxglove.CameraCalibration",
        "color1/color": "foxglove.CompressedImage",
        "color1/transform": "foxglove.FrameTransform",
        "depth1/depth": "polarrig.Sample",
        "depth1/skeletons": "foxglove.SceneUpdate",
    }
    (image,), (calibration,) = messages["color1/color"], messages["color1/calibration"]
    assert (image.format, image.timestamp.ToNanoseconds()) == ("jpeg", time_ns)
    assert (decode_jpeg(image.data) == 90).all()
    assert image.frame_id == calibration.frame_id == "color1"
    assert (calibration.width, calibration.height, list(calibration.D)) == (32, 24, [0.1] * 8)
    assert calibration.distortion_model == "rational_polynomial"
    assert list(calibration.P) == [30, 0, 16, 0, 0, 31, 12, 0, 0, 0, 1, 0]
    (transform,) = messages["color1/transform"]
    assert (transform.parent_frame_id, transform.child_frame_id) == ("color1", "depth1")
    assert (transform.translation.x, transform.rotation.x) == pytest.approx((0.03, np.sin(0.05)))
    (lines,) = messages["depth1/skeletons"][0].entities[0].lines
    assert [[p.x, p.y, p.z] for p in lines.points] == skeletons[0, :, :3].tolist()
    assert len(lines.indices) == 2 * 23 and KinectJoint.HEAD not in lines.indices


def test_complete_file_opens_without_a_scan(tmp_path, monkeypatch):
    write_depth_recording(tmp_path / "a.mcap", range(3))
    monkeypatch.delattr(mcap_index, "_scan_records")
    assert read_intact_frames(tmp_path) == [0, 1, 2]


def test_file_cut_at_any_byte_retains_all_complete_frames(tmp_path):
    path, written_sizes = tmp_path / "a.mcap", []
    with RecordingWriter(path) as writer:
        for frame in range(3):
            writer.write_sample("depth1", "depth", frame * PERIOD_NS, make_depth_image(frame))
            written_sizes.append(path.stat().st_size)
    original_bytes = path.read_bytes()
    summary, _ = read_with_mcap_library(path)
    end_offsets = [chunk.chunk_start_offset + chunk.chunk_length for chunk in summary.chunk_indexes]
    assert np.less_equal(end_offsets, written_sizes).all()
    for size in reversed(range(len(original_bytes))):
        os.truncate(path, size)
        if expected := [frame for frame, end in enumerate(end_offsets) if end <= size]:
            assert read_intact_frames(tmp_path) == expected
        else:
            assert not open_recorded_streams(tmp_path, RecordedSource())
    # As after a power failure.
    path.write_bytes(original_bytes[: written_sizes[1] + 100] + bytes(4096))
    assert read_intact_frames(tmp_path) == [0, 1]


def test_killed_writer_loses_no_written_frame(tmp_path):
    script = """
import itertools, pathlib, sys, numpy, polarrig.recording
writer = polarrig.recording.RecordingWriter(pathlib.Path(sys.argv[1]))
for frame in itertools.count():
    image = numpy.random.default_rng(frame).integers(0, 8000, (12, 16), numpy.uint16)
    writer.write_sample("depth1", "depth", frame * int(sys.argv[2]), image)
    print(frame, flush=True)
"""
    command = [sys.executable, "-c", script, tmp_path / "a.mcap", str(PERIOD_NS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = b"".join(islice(process.stdout, 20))
        process.kill()
        written_count = (output + process.stdout.read()).count(b"\n")
    frames = read_intact_frames(tmp_path)
    assert frames == list(range(len(frames))) and len(frames) >= written_count >= 20


def test_corrupt_byte_loses_at_most_one_frame(tmp_path):
    path = tmp_path / "a.mcap"
    write_depth_recording(path, range(5))
    original_bytes, intact_counts = path.read_bytes(), set()
    for offset in range(0, len(original_bytes), 3):
        damaged = bytearray(original_bytes)
        damaged[offset] ^= 0xFF
        path.write_bytes(damaged)
        intact_counts.add(len(read_intact_frames(tmp_path)))
    assert intact_counts == {4, 5}


def test_files_of_a_restarted_node_merge_into_one_stream(tmp_path):
    write_depth_recording(tmp_path / "kinect1-10.mcap", [7, 8])
    write_depth_recording(tmp_path / "kinect1-9.mcap", [0, 1])
    write_depth_recording(tmp_path / "kinect1-9 (copy).mcap", [0, 1])
    (tmp_path / "kinect1-11.mcap").touch()
    assert read_intact_frames(tmp_path) == [0, 1, 7, 8]


def test_existing_recording_is_not_overwritten(tmp_path):
    write_depth_recording(tmp_path / "a.mcap", [0])
    with pytest.raises(FileExistsError):
        RecordingWriter(tmp_path / "a.mcap")


def test_error_for_missing_recordings_suggests_collect(tmp_path):
    with pytest.raises(PolarrigError, match="polarrig collect"):
        open_recorded_views(tmp_path, RecordedSource())
