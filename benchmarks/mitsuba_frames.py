"""Polarization images of people from Mitsuba 3, which shares no shading code with the simulator.

The path tracer adds interreflections, soft shadows and a microfacet model of polarized reflection.
It needs `pip install mitsuba`, and LLVM 18 or later.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import CACHE_DIRECTORY, list_cmu_motions
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import normalize_vectors
from polarrig.io.images import encode_image
from polarrig.polarization import POLARIZER_ANGLES_DEG, quantize_image
from polarrig.utils.arrays import FloatArray, IntArray
from simulation.motion.clip import MotionClip
from simulation.motion.files import read_motion
from simulation.scene.subject import generate_subject
from simulation.sfp_outfits import dress_subject, sample_reflectance
from simulation.sfp_samples import NOISE_STD, build_sample_camera, sample_pose

CAMERA = build_sample_camera(256)
LABEL_FILE = "normals.npy"
SEED = 7
SAMPLES_PER_PIXEL = 256
DISTANCE_M = 4.3
ROUGHNESS_RANGE = (0.2, 0.5)
PEAK_BRIGHTNESS = 0.8


def list_frame_directories(indices: range) -> list[Path]:
    """Return the directories of frames, each of a new subject. Missing frames are rendered."""
    directories = [CACHE_DIRECTORY / "sfp" / "mitsuba" / f"frame{index}" for index in indices]
    clips = [read_motion(path) for path in list_cmu_motions("test")]
    for index, directory in zip(indices, directories, strict=True):
        if not (directory / LABEL_FILE).exists():
            write_frame(directory, index, clips)
    return directories


def write_frame(directory: Path, index: int, clips: Sequence[MotionClip]) -> None:
    """Write four 8-bit images with noise, and the true normals."""
    rng = np.random.default_rng((SEED, index))
    dressed = dress_subject(generate_subject((SEED, index, 2), None), rng)
    surface = dressed.subject.build_surface(sample_pose(clips, rng, augment=False), np.zeros(3))
    center = (surface.vertices.min(0) + surface.vertices.max(0)) / 2
    vertices = surface.vertices - center + [0, 0, DISTANCE_M]
    albedo = sample_reflectance(dressed.materials, dressed.rest_points, surface.albedo, rng).albedo
    stokes = render_stokes(vertices, surface.faces, surface.normals, albedo.mean(1), rng)
    hits = cast_rays(CAMERA, vertices, surface.faces, closed=True)
    normals = hits.pad_to_image(normalize_vectors(hits.interpolate_image(surface.normals)))
    stokes *= PEAK_BRIGHTNESS / np.quantile(stokes[normals.any(-1), 0], 0.98)
    directory.mkdir(parents=True, exist_ok=True)
    for angle_deg in POLARIZER_ANGLES_DEG:
        doubled_angle = np.radians(2 * angle_deg)
        channel = stokes @ [1, np.cos(doubled_angle), np.sin(doubled_angle)]
        levels = quantize_image(rng.normal(channel, NOISE_STD))
        (directory / f"polar_{angle_deg:g}.png").write_bytes(encode_image(".png", levels))
    np.save(directory / LABEL_FILE, normals)


def render_stokes(
    vertices: FloatArray,
    faces: IntArray,
    normals: FloatArray,
    albedo: FloatArray,
    rng: np.random.Generator,
) -> FloatArray:
    """Render S0, S1 and S2 of a mesh in `CAMERA`'s frame, on a floor, under a sky and two lamps."""
    import mitsuba as mi

    mi.set_variant("llvm_ad_mono_polarized")

    def describe_plastic(reflectance: Any) -> dict[str, Any]:
        roughness = rng.uniform(*ROUGHNESS_RANGE)
        return {"type": "pplastic", "diffuse_reflectance": reflectance, "alpha": roughness}

    mesh = mi.Mesh(
        "person",
        faces=mi.TensorXu(faces.astype(np.uint32)),
        positions=mi.TensorXf(vertices),
        normals=mi.TensorXf(normalize_vectors(normals)),
    )
    mesh.add_attribute("vertex_albedo", mi.TensorXf(albedo[:, None]))
    mesh.set_bsdf(
        mi.load_dict(describe_plastic({"type": "mesh_attribute", "name": "vertex_albedo"}))
    )
    transform, side = mi.ScalarTransform4f(), CAMERA.size[0]
    floor_center = [0, vertices[:, 1].max(), DISTANCE_M]
    scene = {
        "type": "scene",
        "integrator": {"type": "stokes", "inner": {"type": "path", "max_depth": 3}},
        "sensor": {
            "type": "perspective",
            "fov": np.degrees(2 * np.arctan(side / 2 / CAMERA.focal_px)),
            "to_world": transform.look_at([0, 0, 0], [0, 0, 1], [0, -1, 0]),
            "film": {
                "type": "hdrfilm",
                "width": side,
                "height": side,
                "pixel_format": "luminance",
                "filter": {"type": "box"},
            },
            "sampler": {"type": "ldsampler", "sample_count": SAMPLES_PER_PIXEL},
        },
        "person": mesh,
        "floor": {
            "type": "rectangle",
            "to_world": transform.translate(floor_center).rotate([1, 0, 0], 90).scale(6),
            "bsdf": describe_plastic(rng.uniform(0.1, 0.6)),
        },
        "sky": {"type": "constant", "radiance": rng.uniform(0.2, 0.6)},
    }
    for name in ("key_lamp", "fill_lamp"):
        direction = (rng.normal(0, 0.7, 3) + np.r_[0, 0.9, 0.8]).tolist()
        irradiance = rng.uniform(0.3, 1.5)
        scene[name] = {"type": "directional", "direction": direction, "irradiance": irradiance}
    # The channels are the luminance and the four Stokes parameters.
    return np.array(mi.render(mi.load_dict(scene)))[..., 1:4]
