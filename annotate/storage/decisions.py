"""A reviewer's decisions about a take, stored apart from results so that no rerun loses them."""

import glob
import time
from base64 import b64decode, b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import unquote

import numpy as np
from pydantic import Field, field_validator, model_validator

from polarrig.skeleton import SmplJoint
from polarrig.study import Study
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray
from polarrig.utils.files import compute_fingerprint, escape_path_component, write_text
from polarrig.utils.strict_model import StrictModel

PATCH_MARGIN_FRAMES = 3
"""An edit also refits this many frames on either side of its range."""

_JOINT_DTYPE = np.dtype("<f4")
_MAX_FILE_BYTES = 2**30
"""An accepted frame takes about 400 bytes."""

type ProjectionMatrices = dict[
    str, Annotated[tuple[float, ...], Field(min_length=12, max_length=12)]
]
"""By camera name, the row-major 3x4 matrix from world coordinates to undistorted pixels."""


class _FrameRangeDecision(StrictModel):
    start: int = Field(ge=0)
    """The first frame that the decision covers."""
    stop: int
    """The frame after the last one that it covers."""
    sampled_frame: Annotated[int | None, Field(alias="drawn")] = None
    """The frame of the random sample that prompted the decision, if any."""
    created_ns: Annotated[int, Field(alias="made_ns")] = Field(default_factory=time.time_ns)
    """The Unix time of the decision."""

    def covers_frames(self, frames: IntArray, margin_frames: int = 0) -> BoolArray:
        """Return, for each frame index, whether it is within `margin_frames` of the range."""
        return (frames >= self.start - margin_frames) & (frames < self.stop + margin_frames)

    @property
    def range_description(self) -> str:
        """The range for display, such as "frames 3 to 7"."""
        last = self.stop - 1
        return f"frame {last}" if last == self.start else f"frames {self.start} to {last}"


class AcceptDecision(_FrameRangeDecision):
    """Marks the labels of a frame range as correct, for as long as they match `joints`."""

    kind: Literal["accept"] = "accept"
    joints: str | None = None
    """The accepted joints, as `encode_joints` returns them. polarrig 1 did not store them."""
    projections: ProjectionMatrices = Field(default_factory=dict)
    """The calibration of `joints`."""

    @model_validator(mode="after")
    def _validate_joints(self) -> Self:
        try:
            self.decode_joints()
        except ValueError as error:
            raise ValueError(
                f"joints must be the base64 of {len(SmplJoint)} float32 positions for each of "
                f"{self.range_description} ({error})"
            ) from error
        return self

    def decode_joints(self) -> FloatArray | None:
        """Return the accepted joints in metres, shape (stop - start, 24, 3), if they are stored."""
        if self.joints is None:
            return None
        values = np.frombuffer(b64decode(self.joints, validate=True), _JOINT_DTYPE)
        return values.reshape(self.stop - self.start, len(SmplJoint), 3).astype(float)

    def __str__(self) -> str:
        return f"{self.range_description} accepted"


class RejectDecision(_FrameRangeDecision):
    """Discards the labels of a frame range."""

    kind: Literal["reject"] = "reject"

    def __str__(self) -> str:
        return f"{self.range_description} rejected"


class CameraMute(_FrameRangeDecision):
    """Excludes a color camera, and the depth camera in the same housing, from the fit."""

    kind: Literal["mute"] = "mute"
    camera: str

    def __str__(self) -> str:
        return f"{self.camera} muted in {self.range_description}"


class CameraUnmute(_FrameRangeDecision):
    """Cancels the earlier mutes of a camera in a frame range."""

    kind: Literal["unmute"] = "unmute"
    camera: str

    def __str__(self) -> str:
        return f"{self.camera} unmuted in {self.range_description}"

    def subtract_from(self, edit: Edit) -> list[Edit]:
        """Return the parts of `edit` that remain in effect after this decision."""
        if not isinstance(edit, CameraMute) or edit.camera != self.camera:
            return [edit]
        ranges = (edit.start, min(edit.stop, self.start)), (max(edit.start, self.stop), edit.stop)
        return [
            edit.model_copy(update={"start": start, "stop": stop})
            for start, stop in ranges
            if start < stop
        ]


class JointEdit(_FrameRangeDecision):
    """Fixes a joint's position in `frame`, and ignores its detections in the whole range."""

    kind: Literal["move"] = "move"
    frame: int
    joint: str
    """The name of a `SmplJoint`."""
    camera: str
    position_m: tuple[float, float, float]
    """In the coordinates of `camera`, under the calibration of `projections`."""
    projections: ProjectionMatrices = Field(default_factory=dict)
    """The calibration at the time of the edit. polarrig 1 did not store it."""

    @field_validator("joint")
    @classmethod
    def _validate_joint_name(cls, joint: str) -> str:
        if joint not in SmplJoint.__members__:
            raise ValueError(f"{joint!r} is not one of SMPL's joints, such as 'LEFT_WRIST'")
        return joint

    def __str__(self) -> str:
        return f"{self.joint.lower().replace('_', ' ')} moved in {self.range_description}"


class IdentityExchange(_FrameRangeDecision):
    """Exchanges this person's detections with those of `person`, who has the converse decision."""

    kind: Literal["exchange"] = "exchange"
    person: int = Field(ge=1)
    tracks: tuple[Annotated[int, Field(ge=1)], ...]
    """For each frame, the number under which the detections that this person gets are stored."""

    @model_validator(mode="after")
    def _validate_tracks(self) -> Self:
        if len(self.tracks) != self.stop - self.start:
            raise ValueError(f"tracks must have a number for each of {self.range_description}")
        return self

    def __str__(self) -> str:
        return f"{self.range_description} exchanged with person {self.person}"


# Plain unions, because `isinstance` does not accept a `type` alias.
Edit = CameraMute | JointEdit | IdentityExchange
Decision = AcceptDecision | RejectDecision | CameraUnmute | Edit
_TaggedDecision = Annotated[Decision, Field(discriminator="kind")]


class ReviewDecisions(StrictModel):
    """The contents of `review/TAKE.json`."""

    version: Literal[1] = 1
    frames: int = Field(default=0, ge=0, le=10**8)
    """The take's frame count when the decisions were made."""
    recording: str | None = None
    """The take's `TakeHandle.recording_id`. If None, any take of that frame count matches."""
    people: int | None = Field(default=None, ge=2)
    """For one of several people, how many were labelled, since that determines their numbers."""
    history: Annotated[tuple[_TaggedDecision, ...], Field(alias="made")] = ()
    """The decisions, oldest first. Where two verdicts overlap, the later one applies."""

    @model_validator(mode="after")
    def _validate_frame_ranges(self) -> Self:
        for index, decision in enumerate(self.history):
            start, stop = decision.start, decision.stop
            if not start < stop <= self.frames:
                raise ValueError(
                    f"decision {index} must have start < stop <= {self.frames}, but has "
                    f"{start=} and {stop=}"
                )
            if decision.sampled_frame is not None and not start <= decision.sampled_frame < stop:
                raise ValueError(
                    f"decision {index} must have start <= drawn < stop, but has {start=}, "
                    f"drawn={decision.sampled_frame} and {stop=}"
                )
            if isinstance(decision, JointEdit) and not start <= decision.frame < stop:
                raise ValueError(
                    f"decision {index} must have start <= frame < stop, but has {start=}, "
                    f"frame={decision.frame} and {stop=}"
                )
        return self

    @classmethod
    def load(cls, study: Study, take: str) -> Self:
        """Read a take's decisions, which are empty if it has not been reviewed.

        Raises:
            PolarrigError: The file is damaged or invalid.
        """
        path = get_decisions_path(study, take)
        return cls.from_json_file(path, max_bytes=_MAX_FILE_BYTES) if path.exists() else cls()

    def save(self, study: Study, take: str) -> None:
        """Atomically write these decisions as those of `take`."""
        text = self.model_dump_json(indent=1, exclude_none=True)
        write_text(get_decisions_path(study, take), text)

    @property
    def edits(self) -> list[Edit]:
        """The decisions that require a refit, oldest first, without the unmuted frames."""
        edits: list[Edit] = []
        for decision in self.history:
            if isinstance(decision, CameraUnmute):
                edits = [part for edit in edits for part in decision.subtract_from(edit)]
            elif isinstance(decision, Edit):
                edits.append(decision)
        return edits

    @property
    def sampled_frames(self) -> set[int]:
        """The frames of the random sample that prompted a decision."""
        return {
            decision.sampled_frame
            for decision in self.history
            if decision.sampled_frame is not None
        }

    def find_edited_frames(self, frame_count: int) -> BoolArray:
        """Return whether an edit covers each frame, shape (frame_count,)."""
        is_edited = np.zeros(frame_count, bool)
        for edit in self.edits:
            is_edited[edit.start : edit.stop] = True
        return is_edited

    def get_verdicts(self, frame_count: int) -> IntArray:
        """Return "accept", "reject" or "" for each frame, as strings of shape (frame_count,).

        An acceptance may have expired: `annotate.acceptance` finds those that hold.
        """
        verdicts = np.full(frame_count, "", "U6")
        for decision in self.history:
            if isinstance(decision, AcceptDecision | RejectDecision):
                verdicts[decision.start : decision.stop] = decision.kind
        return verdicts

    @property
    def effect_digest(self) -> str:
        """A digest of the rejections and edits, or "" if no decision changes the labels."""
        rejected_frames = np.flatnonzero(self.get_verdicts(self.frames) == "reject").tolist()
        if not rejected_frames and not self.edits:
            return ""
        return compute_fingerprint(rejected_frames, serialize_edits(self.edits))


def get_tracks(edits: Sequence[Edit], person: int | None, frames: IntArray) -> IntArray | None:
    """Return whose stored detections `person` has in each of `frames`; None without an exchange."""
    exchanges = [edit for edit in edits if isinstance(edit, IdentityExchange)]
    if not (exchanges and person):
        return None
    tracks = np.full(len(frames), person)
    for exchange in exchanges:
        is_covered = exchange.covers_frames(frames)
        tracks[is_covered] = np.take(exchange.tracks, frames[is_covered] - exchange.start)
    return tracks


def encode_joints(joints: FloatArray) -> str:
    """Encode world positions in metres, shape (frames, 24, 3), as base64 of float32 values."""
    return b64encode(joints.astype(_JOINT_DTYPE).tobytes()).decode()


def serialize_edits(edits: list[Edit]) -> list[dict[str, object]]:
    """Return the fields of each edit that affect the fit, for use in a cache key."""
    return [
        edit.model_dump(exclude={"sampled_frame", "created_ns", "projections"}) for edit in edits
    ]


def get_decisions_path(study: Study, take: str) -> Path:
    """Return the path of a take's review decisions."""
    return study.root / "review" / f"{escape_path_component(take)}.json"


def list_reviewed_names(study: Study, take: str) -> list[str]:
    """Return the names under which a take has a review file: its own, or those of its people."""
    path = get_decisions_path(study, take)
    names = (unquote(each.stem) for each in path.parent.glob(f"{glob.escape(path.stem)}*.json"))
    return sorted(name for name in names if study.resolve_take_name(name) == take)
