"""Injection of intermittent Kinect faults, which corrupt labels, into simulated takes."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle
from typing import Any, Self
from unittest.mock import patch

import cv2
import numpy as np

from polarrig.geometry.camera import Camera
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import BoolArray
from simulation import takes
from simulation.scene import Surface
from simulation.sensors.cameras import sensor
from simulation.sensors.render import StreamSamples

FAULT_KINDS = (
    "late",
    "perturbed",
    "interference",
    "blurred",
    "hidden limb",
    "stale limb",
    "unplugged",
)
_MAX_FAULT_FRAMES = 12
_OCCLUDER_GREY_LEVEL = 90
_LIMBS = [
    [int(SmplJoint[f"{side}_{name}"]) for name in names]
    for side in ("LEFT", "RIGHT")
    for names in (("ELBOW", "WRIST", "HAND"), ("KNEE", "ANKLE", "FOOT"))
]


@dataclass(frozen=True)
class SensorFault:
    """One fault.

    Attributes:
        kind: One of `FAULT_KINDS`.
        frames: The affected frames.
        kinects: The names of the affected devices.
        limb: The SMPL joints of the affected limb, for the kinds that affect one.
        severity: From 0.5 to 1.
    """

    kind: str
    frames: range
    kinects: tuple[str, ...]
    limb: list[int]
    severity: float

    @classmethod
    def sample_fault(cls, kind: str, first_frame: int, rng: np.random.Generator) -> Self:
        """Sample a fault of 4 to 12 frames on two or three Kinects."""
        kinects = rng.permutation(["kinect1", "kinect2", "kinect3"])
        kinect_count = 2 if kind == "unplugged" else rng.integers(2, 4)
        frames = range(first_frame, first_frame + rng.integers(4, _MAX_FAULT_FRAMES + 1))
        limb = _LIMBS[rng.integers(len(_LIMBS))]
        return cls(kind, frames, tuple(kinects[:kinect_count]), limb, rng.uniform(0.5, 1))


class _FaultySensor:
    """A simulated sensor that applies the faults of its device."""

    def __init__(self, faults: Sequence[SensorFault], camera: Camera, *args: Any) -> None:
        self._faults, self._camera, self._sensor = faults, camera, sensor(camera, *args)
        self._frame_counter = count()
        self._history: deque[Sequence[Surface]] = deque(maxlen=_MAX_FAULT_FRAMES)

    def expose(self, surfaces: Sequence[Surface]) -> StreamSamples:
        frame = next(self._frame_counter)
        self._history.append(surfaces)
        for fault in self._faults:
            if frame in fault.frames and self._camera.device in fault.kinects:
                return self._expose_with_fault(fault, surfaces)
        return self._sensor.expose(surfaces)

    def _expose_with_fault(self, fault: SensorFault, surfaces: Sequence[Surface]) -> StreamSamples:
        camera, is_color = self._camera, self._camera.kind == "color"
        if fault.kind == "late":  # The node's clock has an error of two or three frames.
            return self._sensor.expose(self._history[-1 - round(3 * fault.severity)])
        if fault.kind == "unplugged":
            return {}
        image = self._sensor.expose(surfaces)[camera.kind]
        if fault.kind == "perturbed":  # The camera is tilted by up to 2 degrees.
            image = np.roll(image, round(0.035 * fault.severity * camera.focal_px), axis=0)
        elif fault.kind == "interference" and not is_color:
            image += (image > 0) * np.uint16(100 * fault.severity)
        elif fault.kind == "blurred":  # Depth is removed, so that it cannot compensate.
            blur_width_px = round(0.08 * fault.severity * camera.focal_px)
            image = cv2.blur(image, (blur_width_px, 1)) if is_color else 0 * image
        elif fault.kind == "hidden limb":
            mask = self._render_limb_mask(fault.limb, surfaces)
            image[mask] = _OCCLUDER_GREY_LEVEL if is_color else 0
        elif fault.kind == "stale limb":  # The detector confidently finds the limb's old position.
            old_surfaces = self._history[0]
            mask = self._render_limb_mask(fault.limb, surfaces)
            mask |= self._render_limb_mask(fault.limb, old_surfaces)
            image[mask] = self._sensor.expose(old_surfaces)["color"][mask] if is_color else 0
        return {camera.kind: image}

    def _render_limb_mask(self, limb: list[int], surfaces: Sequence[Surface]) -> BoolArray:
        """Return a band of the image, 0.3 m wide, along a limb of the first person."""
        camera, body = self._camera, surfaces[0].body
        assert body is not None
        joints = body.joints[limb]
        width_px = 0.3 * camera.focal_px / np.linalg.norm(joints[0] - camera.position)
        mask = np.zeros(camera.size[::-1], np.uint8)
        cv2.polylines(mask, [camera.project(joints).astype(np.int32)], False, 1, round(width_px))
        return mask.view(bool)


@contextmanager
def inject_faults(faults_by_take: Iterable[Sequence[SensorFault]]) -> Iterator[None]:
    """Within this context, apply the next list of faults to each take that `simulate` records."""
    fault_lists = iter(faults_by_take)

    def record_take_with_faults(*args: Any) -> None:
        with patch.object(takes, "sensor", partial(_FaultySensor, next(fault_lists))):
            takes.record_take(*args)

    with patch("simulation.take_simulator.record_take", record_take_with_faults):
        yield


def generate_faults(frame_count: int, interval: int, seed: int) -> Iterator[list[SensorFault]]:
    """Yield a list of faults per take: one fault per `interval` frames, cycling the kinds."""
    rng, kinds = np.random.default_rng(seed), cycle(FAULT_KINDS)
    while True:
        first_frames = [
            start + int(rng.integers(_MAX_FAULT_FRAMES, interval - _MAX_FAULT_FRAMES))
            for start in range(0, frame_count, interval)
        ]
        yield [SensorFault.sample_fault(next(kinds), frame, rng) for frame in first_frames]
