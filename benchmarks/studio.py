"""The simulator's rendering speed, and MediaPipe's detection rate on its subjects."""

import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import open3d as o3d

from annotate.detection.detectors.blazepose import find_people
from benchmarks.common import ResourceUsage, print_metric, run_polarrig
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import transform_points
from simulation.conditions import DEFAULT_CONDITIONS
from simulation.motion.actions import ACTION_NAMES, generate_action_clip
from simulation.motion.placement import place_clip_on_stage
from simulation.scene import Surface
from simulation.scene.room import build_room
from simulation.scene.subject import SimulatedSubject, generate_subject
from simulation.sensors.color import SimulatedColorSensor
from simulation.sensors.rig import build_phspd_rig

SHORT_FRAME_COUNT, LONG_FRAME_COUNT = 15, 150


def measure_cpu_ms(function: Callable[[], object], repeat_count: int = 20) -> float:
    """Return the mean CPU time of a call, after one warm-up call."""
    function()
    start_s = time.process_time()
    for _ in range(repeat_count):
        function()
    return 1000 * (time.process_time() - start_s) / repeat_count


def build_posed_subject(action: str, seed: int) -> tuple[SimulatedSubject, Surface]:
    subject, rng = generate_subject(seed), np.random.default_rng(seed)
    motion = place_clip_on_stage(generate_action_clip(action, rng), subject.body, 2, rng)
    return subject, subject.build_surface_at(motion, 1.2)


def benchmark_ray_casting() -> None:
    camera = build_phspd_rig()["color1"]
    subject, surface = build_posed_subject("presenting", 0)
    assert surface.body is not None
    vertices, faces = surface.body.vertices, subject.body.model.faces
    directions = camera.pixel_rays[cast_rays(camera, vertices, faces).slices]
    to_tensor = o3d.core.Tensor.from_numpy
    rays = to_tensor(np.dstack([np.zeros_like(directions), directions]))

    def cast_with_open3d() -> None:
        scene = o3d.t.geometry.RaycastingScene(1)
        points = transform_points(camera.camera_from_world, vertices).astype(np.float32)
        scene.add_triangles(to_tensor(points), to_tensor(faces.astype(np.uint32)))
        scene.cast_rays(rays, nthreads=1)

    polarrig_ms = measure_cpu_ms(lambda: cast_rays(camera, vertices, faces, closed=True))
    baseline = f"open3d, same box: {measure_cpu_ms(cast_with_open3d):.1f} ms"
    print_metric("Casting a body at 1080p, CPU", f"{polarrig_ms:.1f} ms", baseline)


def benchmark_simulate_command(name: str, *options: str, target: str = "") -> None:
    """Separate the cost per frame from the start-up cost, with takes of two lengths."""

    def run_simulation(frame_count: int) -> ResourceUsage:
        with TemporaryDirectory() as directory:
            study_path = Path(directory, "study")
            return run_polarrig("simulate", study_path, "--frames", frame_count, *options)

    short, long = run_simulation(SHORT_FRAME_COUNT), run_simulation(LONG_FRAME_COUNT)
    frame_s = (long.cpu_s - short.cpu_s) / (LONG_FRAME_COUNT - SHORT_FRAME_COUNT)
    print_metric(f"{name}: CPU per frame", f"{1000 * frame_s:.0f} ms", target)
    print_metric(f"{name}: CPU to start", f"{short.cpu_s - SHORT_FRAME_COUNT * frame_s:.1f} s")
    print_metric(
        f"{name}: peak at {SHORT_FRAME_COUNT} and {LONG_FRAME_COUNT} frames",
        f"{short.peak_mb:.0f}, {long.peak_mb:.0f} MB",
    )


def benchmark_detection_rate() -> None:
    rng = np.random.default_rng(0)
    cameras = build_phspd_rig(5).get_cameras_of_kind("color")
    sensors = [
        SimulatedColorSensor(camera, build_room(), DEFAULT_CONDITIONS, rng) for camera in cameras
    ]
    surfaces = [build_posed_subject(action, seed)[1] for seed, action in enumerate(ACTION_NAMES)]
    images = (sensor.expose([surface])["color"] for surface in surfaces for sensor in sensors)
    is_detected = [bool(find_people(image)) for image in images]
    value = f"{sum(is_detected)} of {len(is_detected)}"
    print_metric("MediaPipe finds the subject, from five sides", value)


if __name__ == "__main__":
    benchmark_ray_casting()
    benchmark_simulate_command("Seven cameras", target="under 120 ms")
    benchmark_simulate_command("Without polarization", "--no-polarization")
    benchmark_detection_rate()
