"""The wire protocol: a JSON message that is validated on arrival, and an optional binary blob.

The protocol is declarative. A `NodeCommand` holds the state that a node should be in, and a
`Heartbeat` holds the state that it is in. So every command is acknowledged and idempotent, and the
latest one is all that a restarted node needs to rejoin a take.

The keys and the `type` values are part of the protocol, so changing one needs a new `PROTOCOL`. A
key is a field's `alias`, or else its name.
"""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter

from polarrig.settings.capture import DeviceName, NodeSettings
from polarrig.utils.strict_model import STRICT_CONFIG

PROTOCOL = b"polarrig/1"
MAX_MESSAGE_BYTES = 16 * 2**20
"""The largest message lists a Kinect's frame timestamps: 11 MB for the longest take allowed."""
PEER_TIMEOUT_S = 1.2
"""After this long without a message, the master or node reports its peer as disconnected."""

_MAX_TEXT_LENGTH = 1000

Nanoseconds = Annotated[int, Field(ge=-(2**62), le=2**62)]
Count = Annotated[int, Field(ge=0, le=2**62)]
RecordingId = Annotated[str, Field(pattern=r"^[0-9]{8}-[0-9]{6}-[0-9a-f]{8}$")]
"""A date, a time and a random number. Nodes never receive a take's name or any other path."""
PrintableText = Annotated[str, Field(max_length=_MAX_TEXT_LENGTH, pattern=r"^[^\p{Cc}]*$")]
"""Text without control characters, with which a peer could control the operator's terminal."""


class WireModel(BaseModel):
    """The base of all message content: immutable, finite, and without unknown fields."""

    model_config = STRICT_CONFIG


class RecordingInterval(WireModel):
    """The exposure times [start_ns, stop_ns) that belong to one take, on the rig clock."""

    id: RecordingId
    start_ns: Nanoseconds
    stop_ns: Nanoseconds

    def clamp_time_ns(self, time_ns: int) -> int:
        """Return `time_ns` limited to [start_ns, stop_ns]."""
        return min(max(time_ns, self.start_ns), self.stop_ns)

    def truncate_at(self, time_ns: int) -> Self:
        """Return a copy that stops at `time_ns`, clamped to this interval."""
        return self.model_copy(update={"stop_ns": self.clamp_time_ns(time_ns)})


class FrameTiming(WireModel):
    """The phase and period of a camera's exposures."""

    time_ns: Nanoseconds
    """The time of any one exposure, on the rig clock."""
    period_ns: float = Field(ge=1e7, le=1e9)


class Ping(WireModel):
    """A clock probe from a node."""

    type: Literal["ping"] = "ping"
    sent_ns: Nanoseconds
    """When the node sent the probe, on its host clock."""


class Pong(WireModel):
    """The master's reply to a `Ping`."""

    type: Literal["pong"] = "pong"
    sent_ns: Nanoseconds
    """Copied from the `Ping`."""
    rig_ns: Nanoseconds
    """When the master replied, on the rig clock."""
    epoch_ns: Nanoseconds
    """Identifies the rig clock. It changes only if that clock has jumped."""


class NodeCommand(WireModel):
    """The complete state that the master requires of a node."""

    type: Literal["orders"] = "orders"
    sensor: NodeSettings
    fps: int = Field(ge=1, le=100)
    """The rate at which the node is expected to write frames to its disk."""
    latency_ns: dict[DeviceName, Nanoseconds]
    """The constant latency of each camera for which it is known."""
    interval: Annotated[RecordingInterval | None, Field(alias="window")]
    """The interval of the current or most recent take."""
    trigger_timing: Annotated[FrameTiming | None, Field(alias="beat")]
    """When to expose. None with `sync = "latest"`, where each `TriggerTick` starts an exposure."""
    preview: bool
    """Whether to send a `PreviewImage` of each camera."""


class TriggerTick(WireModel):
    """With `sync = "latest"`, a request to record the newest frames with this timestamp."""

    type: Literal["tick"] = "tick"
    time_ns: Nanoseconds


class Heartbeat(WireModel):
    """The current state of a node, which it sends periodically."""

    type: Literal["heartbeat"] = "heartbeat"
    interval: Annotated[RecordingInterval | None, Field(alias="window")] = None
    """The interval of the last command received, as its acknowledgement."""
    writing: bool = False
    """Whether a take is being recorded, or its queued frames are being written."""
    ready: bool = False
    """Whether the clock is synchronized and every camera delivers frames."""
    epoch_ns: Nanoseconds | None = None
    """The epoch of the rig clock that the node is synchronized to."""
    fault: PrintableText | None = None
    """The current sensor or disk error."""
    fps: dict[DeviceName, float] = Field(default_factory=dict)
    """The measured frame rate of each camera."""
    clock_error_ms: float | None = None
    """An upper bound on the clock error. None until the clock is synchronized."""
    dropped: Count = 0
    """The number of frames dropped so far in the current take."""
    queue_fill_fraction: Annotated[float, Field(alias="backlog")] = 0.0
    """The fraction of the write queue that is in use."""
    cpu_bound: bool = False
    """Whether the disk keeps up, so that any backlog is due to the CPU."""
    transfer_losses: bool = False
    """Whether frames that the camera exposed have recently failed to reach the node."""
    free_bytes: Count = 0
    frame_timing: Annotated[FrameTiming | None, Field(alias="beat")] = None
    """The measured timing of the depth or polarization frames."""
    saturated_fraction: Annotated[float, Field(alias="saturated")] = 0.0
    """The fraction of the polarization image that is saturated."""
    dolp_noise: float = 0.0
    """The standard deviation of one pixel's degree of polarization."""
    depth_disturbed: bool = False
    """Whether the depth of static surfaces is unsteady, as it is under interference."""
    subject_in_view: bool | None = None
    """None if the sensor delivers no skeletons."""


class PreviewImage(WireModel):
    """A camera's newest frame. The blob is a small JPEG."""

    type: Literal["preview"] = "preview"
    camera: DeviceName
    view: Literal["image", "dolp", "aolp", "snapshot"] = "image"
    """A `snapshot` is sent every second, and the other views only on request."""
    histogram: tuple[Count, ...] = Field(default=(), max_length=256)
    """The counts of raw samples in equal bins from 0 to full scale."""
    focus: float | None = None
    """Higher for a sharper image of the same scene."""


class StorageRequest(WireModel):
    """An operation on the finished files of one recording on a node."""

    type: Literal["request"] = "request"
    request_id: Annotated[Count, Field(alias="number")] = 0
    """The reply repeats it."""
    action: Literal["times", "sizes", "checksum", "read", "delete"]
    recording: RecordingId
    part: Count = 0
    """For `checksum`, `read` and `delete`: the number of the file in the recording, from 1."""
    offset: Count = 0
    """For `read`: the byte offset of the chunk."""
    checksum: str = ""
    """For `delete`: the checksum of the master's copy, which the node's file must match."""


class StorageReply(WireModel):
    """The result of a `StorageRequest`. The result of `read` is the blob."""

    type: Literal["reply"] = "reply"
    request_id: Annotated[Count, Field(alias="number")] = 0
    error: PrintableText | None = None
    times_ns: dict[DeviceName, dict[DeviceName, list[Nanoseconds]]] = Field(default_factory=dict)
    """Frame timestamps by camera name and stream kind."""
    sizes: dict[Count, Count] = Field(default_factory=dict)
    """File sizes in bytes by part number."""
    checksum: str = ""


Message = (
    Ping
    | Pong
    | NodeCommand
    | TriggerTick
    | Heartbeat
    | PreviewImage
    | StorageRequest
    | StorageReply
)

_MESSAGE_ADAPTER: TypeAdapter[Message] = TypeAdapter(
    Annotated[Message, Field(discriminator="type")]
)


def serialize_message(message: Message, blob: bytes = b"") -> list[bytes]:
    """Return the three ZeroMQ frames of `message`: the protocol, the JSON and `blob`."""
    return [PROTOCOL, message.model_dump_json().encode(), blob]


def deserialize_message(frames: list[bytes]) -> tuple[Message, bytes]:
    """Return the validated message and the blob in `frames`.

    Raises:
        ValueError: If `frames` is not a valid output of `serialize_message`.
    """
    protocol, message_json, blob = frames
    if protocol != PROTOCOL:
        raise ValueError(f"Unsupported protocol {protocol[:32]!r}; expected {PROTOCOL!r}.")
    return _MESSAGE_ADAPTER.validate_json(message_json), blob


def sanitize_text(value: object) -> str:
    """Convert `value` to `PrintableText`: replace control characters, and truncate it."""
    text = "".join(character if character.isprintable() else " " for character in str(value))
    return text[:_MAX_TEXT_LENGTH]
