"""The messages of a recording, in protobuf with Foxglove's standard schemas.

The few fields are encoded here, so that a capture node needs no protobuf library. Every sample
message ends with the encoded sample and a trailer of fixed size, which polarrig reads without
parsing the rest. To other programs, the trailer is three fields that they do not know.
"""

import struct
import zlib
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.resources import files
from itertools import pairwise
from typing import Any

import cv2
import numpy as np

from polarrig.io.codecs import CODECS, StreamKind, decode_skeletons
from polarrig.skeleton import KinectJoint, KinectTrackingState
from polarrig.utils.arrays import FloatArray

SAMPLE_SCHEMA = "polarrig.Sample"
CALIBRATION_SCHEMA = "foxglove.CameraCalibration"
TRANSFORM_SCHEMA = "foxglove.FrameTransform"
SKELETONS_FIELD, EXPOSURE_FIELD, SIZE_FIELD, CHECKSUM_FIELD = range(100, 104)

_STANDARD_SCHEMAS = {"color": "foxglove.CompressedImage", "skeletons": "foxglove.SceneUpdate"}
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_TRAILER = struct.Struct("<2sq2sI2s")
"""The tag and value of the exposure and of the sample's size, and the tag of the checksum."""
_CHECKSUM = struct.Struct("<I")

_LINE_LIST = 2
_BONE_THICKNESS_M = 0.02
_BONE_RGBA = (0.2, 0.9, 0.3, 1.0)
_SIDE_CHAINS = (
    "SPINE_SHOULDER {0}_SHOULDER {0}_ELBOW {0}_WRIST {0}_HAND {0}_HAND_TIP",
    "{0}_WRIST {0}_THUMB",
    "SPINE_BASE {0}_HIP {0}_KNEE {0}_ANKLE {0}_FOOT",
)
_JOINT_CHAINS = (
    "SPINE_BASE SPINE_MID SPINE_SHOULDER NECK HEAD",
    *(chain.format(side) for chain in _SIDE_CHAINS for side in ("LEFT", "RIGHT")),
)
_BONES = np.array(
    [bone for chain in _JOINT_CHAINS for bone in pairwise(KinectJoint[n] for n in chain.split())]
)


def get_schema_name(kind: StreamKind) -> str:
    """Return the protobuf type of the messages of a stream."""
    return _STANDARD_SCHEMAS.get(kind, SAMPLE_SCHEMA)


@cache
def read_schema(name: str) -> bytes:
    """Return the serialized `FileDescriptorSet` of the protobuf type `name`."""
    return (files("polarrig") / "data" / f"{name}.binpb").read_bytes()


def encode_sample_message(
    camera: str, kind: StreamKind, time_ns: int, exposure_ns: int, data: bytes
) -> bytes:
    """Wrap `data`, the output of the stream's codec, in a message of `get_schema_name(kind)`."""
    if kind == "skeletons":
        head = _encode_scene(camera, time_ns, decode_skeletons(memoryview(data)))
        data_field = SKELETONS_FIELD
    else:
        head = _encode_timestamp(time_ns) + _encode_bytes(3, CODECS[kind].name)
        head, data_field = head + _encode_bytes(4, camera), 2
    head += _encode_tag(data_field, _DELIMITED) + _encode_varint(len(data))
    trailer = _TRAILER.pack(
        _encode_tag(EXPOSURE_FIELD, _FIXED64),
        exposure_ns,
        _encode_tag(SIZE_FIELD, _FIXED32),
        len(data),
        _encode_tag(CHECKSUM_FIELD, _FIXED32),
    )
    checksum = _compute_checksum(time_ns, head, data, trailer)
    return b"".join([head, data, trailer, _CHECKSUM.pack(checksum)])


def decode_sample_message(message: memoryview, time_ns: int) -> tuple[memoryview, int]:
    """Return the `data` and the `exposure_ns` that were passed to `encode_sample_message`.

    Raises:
        ValueError: `message` or `time_ns` does not match the checksum.
    """
    body, checksum = message[: -_CHECKSUM.size], message[-_CHECKSUM.size :]
    if len(body) < _TRAILER.size or checksum != _CHECKSUM.pack(_compute_checksum(time_ns, body)):
        raise ValueError("The message does not match its checksum.")
    _, exposure_ns, _, size, _ = _TRAILER.unpack(body[-_TRAILER.size :])
    return body[-_TRAILER.size - size : -_TRAILER.size], exposure_ns


def encode_calibration(camera: str, time_ns: int, details: Mapping[str, Any]) -> bytes:
    """Return a `CALIBRATION_SCHEMA` message from a sensor's `size`, `matrix` and `distortion`."""
    matrix, distortion = np.array(details["matrix"], float), details["distortion"]
    sizes = (
        _encode_tag(number, _FIXED32) + struct.pack("<I", side)
        for number, side in enumerate(details["size"], 2)
    )
    arrays = distortion, matrix, np.eye(3), np.c_[matrix, np.zeros(3)]
    return b"".join(
        [
            _encode_timestamp(time_ns),
            *sizes,
            _encode_bytes(4, "rational_polynomial" if len(distortion) == 8 else "plumb_bob"),
            *(_encode_bytes(n, np.asarray(a, "<f8").tobytes()) for n, a in enumerate(arrays, 5)),
            _encode_bytes(9, camera),
        ]
    )


def encode_transform(parent: str, child: str, time_ns: int, parent_from_child: FloatArray) -> bytes:
    """Return a `TRANSFORM_SCHEMA` message. `parent_from_child` has shape (4, 4), in metres."""
    rotation_vector = cv2.Rodrigues(parent_from_child[:3, :3])[0].ravel()
    angle = np.linalg.norm(rotation_vector)
    quaternion = *(rotation_vector * np.sinc(angle / (2 * np.pi)) / 2), np.cos(angle / 2)
    return b"".join(
        [
            _encode_timestamp(time_ns),
            _encode_bytes(2, parent),
            _encode_bytes(3, child),
            _encode_bytes(4, _encode_doubles(parent_from_child[:3, 3])),
            _encode_bytes(5, _encode_doubles(quaternion)),
        ]
    )


def _compute_checksum(time_ns: int, *parts: bytes | memoryview) -> int:
    checksum = zlib.crc32(struct.pack("<q", time_ns))
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum


def _encode_scene(camera: str, time_ns: int, skeletons: FloatArray) -> bytes:
    """Return a `SceneUpdate` whose only entity replaces the last, with lines for each person."""
    entity = _encode_timestamp(time_ns) + _encode_bytes(2, camera) + _encode_bytes(3, "skeletons")
    identity_pose = _encode_bytes(1, b"") + _encode_bytes(2, _encode_doubles([0, 0, 0, 1]))
    for joints in skeletons:
        is_present = joints[:, 3] != KinectTrackingState.NOT_TRACKED
        if not len(bones := _BONES[is_present[_BONES].all(axis=1)]):
            continue  # Without indices, a viewer would connect the points in their order.
        fields = [
            _encode_tag(1, _VARINT) + _encode_varint(_LINE_LIST),
            _encode_bytes(2, identity_pose),
            _encode_doubles([_BONE_THICKNESS_M], first_number=3),
            *(_encode_bytes(5, _encode_doubles(point)) for point in joints[:, :3].tolist()),
            _encode_bytes(6, _encode_doubles(_BONE_RGBA)),
            _encode_bytes(8, bones.astype("<u4").tobytes()),
        ]
        entity += _encode_bytes(11, b"".join(fields))
    return _encode_bytes(2, entity)


def _encode_timestamp(time_ns: int) -> bytes:
    """Return field 1 of a message, which is its `google.protobuf.Timestamp` in every schema."""
    parts = enumerate(divmod(time_ns, 10**9), 1)
    return _encode_bytes(1, b"".join(_encode_tag(n, _VARINT) + _encode_varint(v) for n, v in parts))


def _encode_doubles(values: Iterable[float], first_number: int = 1) -> bytes:
    """Return one field per value, with consecutive field numbers."""
    return b"".join(
        _encode_tag(number, _FIXED64) + struct.pack("<d", value)
        for number, value in enumerate(values, first_number)
    )


def _encode_bytes(number: int, value: bytes | str) -> bytes:
    """Return field `number` with a string, a nested message or a packed array."""
    data = value.encode() if isinstance(value, str) else value
    return _encode_tag(number, _DELIMITED) + _encode_varint(len(data)) + data


@cache
def _encode_tag(number: int, wire_type: int) -> bytes:
    return _encode_varint(number << 3 | wire_type)


def _encode_varint(value: int) -> bytes:
    value, encoded = value % 2**64, bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
