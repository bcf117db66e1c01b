"""Recording of a scene with the simulated rig, in the file format of the capture nodes."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from threadpoolctl import threadpool_limits

from polarrig.geometry.camera import Camera, Rig
from polarrig.recording import RecordingWriter
from polarrig.study import Study
from polarrig.utils.arrays import IntArray
from simulation.conditions import Conditions
from simulation.scene.surfaces import Scene
from simulation.sensors.cameras import sensor
from simulation.sensors.render import StreamSamples

_COLOR_AFTER_DEPTH_S = 0.00625  # As in CMU Panoptic's Kinect recordings.
_MAX_CLOCK_RATE_ERROR = 50e-6
_MAX_PHASE_FRAMES = 0.45


def compute_first_frame_time_s(conditions: Conditions) -> float:
    """Return the time of frame 0, which is late enough that no sensor exposes before time 0."""
    return 1 / conditions.fps


def compute_take_duration_s(frame_count: int, conditions: Conditions) -> float:
    """Return an upper bound on the time of a take's last exposure."""
    return (frame_count + 1) / conditions.fps * (1 + _MAX_CLOCK_RATE_ERROR)


def sample_exposure_times_ns(
    rig: Rig, frame_count: int, conditions: Conditions, rng: np.random.Generator
) -> dict[str, IntArray]:
    """Return the exposure times of each camera, by camera name.

    The first device defines the frame times. Unless `conditions.synchronized` is set, each other
    device has a random phase and clock rate.
    """
    devices = list(dict.fromkeys(map(_get_device_name, rig)))
    is_free_running = (np.arange(len(devices)) > 0) & (not conditions.synchronized)
    phases = is_free_running * rng.uniform(-_MAX_PHASE_FRAMES, _MAX_PHASE_FRAMES, len(devices))
    rate_errors = rng.uniform(-_MAX_CLOCK_RATE_ERROR, _MAX_CLOCK_RATE_ERROR, len(devices))
    rates = 1 + is_free_running * rate_errors
    first_frame_s = compute_first_frame_time_s(conditions)
    times_ns = {}
    for camera in rig:
        index = devices.index(_get_device_name(camera))
        has_dropout = conditions.dropout and 0 < index == len(devices) - 1
        frame_numbers = np.arange(frame_count // 2 if has_dropout else frame_count)
        times_s = (frame_numbers * rates[index] + phases[index]) / conditions.fps
        if camera.kind == "depth" and not conditions.synchronized:
            times_s -= min(_COLOR_AFTER_DEPTH_S, 0.25 / conditions.fps)
        times_ns[camera.name] = np.rint(1e9 * (first_frame_s + times_s)).astype(np.int64)
    return times_ns


def record_take(
    output_directory: Path,
    rig: Rig,
    scene: Scene,
    frames: int,
    conditions: Conditions,
    rng: np.random.Generator,
    advance: Callable[[int], None] = lambda _: None,
    frame_stride: int = 1,
) -> None:
    """Render a scene, and write one MCAP file per device, as the capture nodes would.

    Args:
        output_directory: The directory for the files.
        rig: The true cameras.
        scene: The scene to render.
        frames: The number of frames to write.
        conditions: The timing, the enabled streams and the sensor noise.
        rng: The source of the timing and the noise.
        advance: A progress callback, which is called with 1 after each frame.
        frame_stride: The sensors run at `conditions.fps`, and one exposure in this many is kept.
    """
    all_times_ns = sample_exposure_times_ns(rig, frames * frame_stride, conditions, rng)
    times_ns = {name: times[::frame_stride] for name, times in all_times_ns.items()}
    rngs = dict(zip(rig, rng.spawn(len(rig.cameras)), strict=True))
    cameras_by_device: dict[str, list[Camera]] = {}
    for camera in rig:
        cameras_by_device.setdefault(_get_device_name(camera), []).append(camera)

    with threadpool_limits(1), ExitStack() as stack:  # BLAS threads would compete with the pool.
        writers = {
            device: stack.enter_context(RecordingWriter(output_directory / f"{device}.mcap"))
            for device in cameras_by_device
        }
        for camera in (*rig.get_cameras_of_kind("color"), *rig.get_cameras_of_kind("depth")):
            lens = {"matrix": camera.matrix.tolist(), "distortion": camera.distortion.tolist()}
            writers[_get_device_name(camera)].set_sensor_details(
                camera.name, {"size": camera.size, **lens}
            )
        pool = stack.enter_context(ThreadPoolExecutor(os.cpu_count()))
        pending_sensors = pool.map(
            lambda camera: sensor(camera, scene.room, conditions, rngs[camera]), rig
        )
        sensors = dict(zip(rig, pending_sensors, strict=True))

        def render_frame(camera: Camera, frame: int) -> StreamSamples:
            if frame >= len(times_ns[camera.name]):
                return {}
            time_s = times_ns[camera.name][frame] / 1e9
            if camera.kind == "color" and conditions.motion_blur_s + conditions.rolling_shutter_s:
                return sensors[camera].expose(scene.build_surfaces_with_velocities(time_s))
            return sensors[camera].expose(scene.surfaces_at(time_s))

        def write_frame(device: str, frame: int, samples: dict[Camera, StreamSamples]) -> None:
            for camera in cameras_by_device[device]:
                for kind, sample in samples[camera].items():
                    time_ns = times_ns[camera.name][frame]
                    writers[device].write_sample(camera.name, kind, time_ns, sample, sequence=frame)

        # Each sensor and each writer processes its frames in order, so the output does not depend
        # on the number of threads.
        pending_samples = pool.map(render_frame, rig, repeat(0))
        for frame in range(frames):
            samples = dict(zip(rig, pending_samples, strict=True))
            pending_writes = pool.map(write_frame, writers, repeat(frame), repeat(samples))
            pending_samples = pool.map(render_frame, rig, repeat(frame + 1))
            list(pending_writes)
            advance(1)


@contextmanager
def create_take_directory(study: Study, name: str) -> Iterator[Path]:
    """Yield a temporary path to record into, and rename it to the take's directory on success."""
    with TemporaryDirectory(prefix=".simulating", dir=study.root) as temporary_directory:
        recording_directory = Path(temporary_directory, "take")
        yield recording_directory
        take_directory = study.get_take_directory(name)
        take_directory.parent.mkdir(exist_ok=True)
        recording_directory.rename(take_directory)


def _get_device_name(camera: Camera) -> str:
    return camera.device or camera.name
