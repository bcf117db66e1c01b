"""Rendering of single polarization images with the effects that real frames have.

`sfp_samples` renders the paper's ideal images. Here the lens, the distance, the materials, the
shadows, the background, the exposure and the sensor's errors all vary.
"""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from fitting.optimization.prior import get_joint_limits, load_pose_prior
from polarrig.geometry.camera import Camera
from polarrig.geometry.patch import ImagePatch
from polarrig.geometry.raycast import RayHits, cast_rays
from polarrig.geometry.transforms import normalize_vectors, transform_points
from polarrig.polarization import compute_reflected_channels, quantize_image
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray
from simulation.motion.clip import MotionClip
from simulation.sensors.render import GREY_FROM_BGR
from simulation.sfp_backgrounds import render_background
from simulation.sfp_outfits import DressedSubject, Reflectance, sample_reflectance
from simulation.sfp_samples import ARM_JOINTS, SyntheticSample, build_sample_camera, sample_pose
from simulation.sfp_sensor import simulate_sensor
from simulation.sfp_textures import sample_log_uniform

_FOCAL_SCALE_RANGE = (0.5, 2.0)
"""Relative to `build_sample_camera`. The field of view ranges from 53 degrees down to 14."""
_MAX_PRINCIPAL_POINT_OFFSET = np.array([0.3, 0.1])
"""As fractions of the image's side, because the image stands for a crop of a larger one."""
_NEAR_FILL_RANGE, _FAR_FILL_RANGE, _FAR_PROBABILITY = (0.72, 0.95), (0.3, 0.72), 0.12
"""The person's longer side, as a fraction of the image's."""
_MIN_PERSON_EXTENT_M = 1.3
_LIMB_JOINT_GROUPS = (
    ARM_JOINTS,
    [joint for joint in SmplJoint if joint.name.endswith(("HIP", "KNEE", "ANKLE", "FOOT"))],
    [joint for joint in SmplJoint if joint.name.startswith(("SPINE", "NECK", "HEAD"))],
)
_PRIOR_POSE_PROBABILITY = 0.3
_LIGHT_COUNT = 2
_SHADOW_MAP_SIDE, _SHADOW_MAP_SPAN_M, _LIGHT_DISTANCE_M = 128, 2.4, 6.0
_SHADOW_BIAS_M = 0.03
_NORMAL_INCIDENCE_REFLECTANCE = 0.04
_HIGH_GLOSS_PROBABILITY, _HIGH_GLOSS_RANGE = 0.3, (0.6, 1.8)
"""The full reflection of bright surroundings can cancel or reverse the diffuse polarization."""
_PEAK_BRIGHTNESS_RANGE = (0.25, 1.6)
"""The person's 98th percentile, as a fraction of full scale. Above 1, light clothes saturate."""


def sample_realistic_camera(size: int, rng: np.random.Generator) -> Camera:
    """Sample a camera of `size` x `size` pixels, with a random focal length and principal point."""
    camera = build_sample_camera(size)
    matrix = camera.matrix.copy()
    matrix[:2, :2] *= sample_log_uniform(_FOCAL_SCALE_RANGE, rng)
    matrix[:2, 2] += size * _MAX_PRINCIPAL_POINT_OFFSET * rng.uniform(-1, 1, 2)
    return replace(camera, matrix=matrix)


def sample_varied_pose(clips: Sequence[MotionClip], rng: np.random.Generator) -> FloatArray:
    """Extend `sample_pose`'s augmentation: draw the arms, legs or trunk from the pose prior."""
    pose, prior = sample_pose(clips, rng, augment=True), load_pose_prior()
    angles = np.linalg.solve(
        np.linalg.cholesky(prior.precision).T, rng.normal(size=len(prior.mean))
    )
    angles = (prior.mean + rng.uniform(0.5, 1.2) * angles).clip(*get_joint_limits())
    prior_pose = np.r_[pose[0], angles].reshape(-1, 3)
    for joints in _LIMB_JOINT_GROUPS:
        if rng.random() < _PRIOR_POSE_PROBABILITY:
            pose[joints] = prior_pose[joints]
    return pose


def render_realistic_sample(
    dressed: DressedSubject, pose: FloatArray, camera: Camera, rng: np.random.Generator
) -> SyntheticSample:
    """Render a subject in a random room, with random materials, lights and sensor errors.

    Args:
        dressed: The person.
        pose: SMPL rotation vectors in the camera's frame, shape (24, 3).
        camera: A square camera at the origin, as from `sample_realistic_camera`.
        rng: The source of all random choices.
    """
    surface = dressed.subject.build_surface(pose, np.zeros(3))
    assert surface.body is not None
    coarse_vertices = surface.vertices[: len(surface.body.vertices)]
    translation = _sample_translation(coarse_vertices, camera, rng)
    vertices, coarse_vertices = surface.vertices + translation, coarse_vertices + translation
    hits = cast_rays(camera, vertices, surface.faces, closed=True)

    normal_map = normalize_vectors(hits.interpolate_image(surface.normals))
    normals, points = hits.gather_at_hits(normal_map), hits.interpolate_at_hits(vertices)
    reflectance = sample_reflectance(
        dressed.materials[_find_nearest_vertices(hits)],
        hits.interpolate_at_hits(dressed.rest_points),
        hits.interpolate_at_hits(surface.albedo),
        rng,
    )
    light_directions = normalize_vectors(rng.normal(size=(_LIGHT_COUNT, 3)) + np.r_[0, -0.9, -0.6])
    occluder = coarse_vertices, dressed.subject.body.model.faces
    visibility = [
        _compute_visibility(points, normals, light, *occluder) for light in light_directions
    ]
    channels, colors = _shade_points(
        points, normals, reflectance, light_directions, visibility, rng
    )

    left, top, width, height = hits.box
    rows, columns = np.divmod(hits.pixel_indices.astype(int), width)
    person_pixels, side = (top + rows, left + columns), camera.size[0]
    background = render_background(side, top + height * rng.uniform(0.2, 1), rng)
    background *= _render_floor_shadow(hits, rng)[..., None]
    # The operator exposes for the person, so a dark person would otherwise white out every room.
    person_peak = float(np.quantile(channels.mean(1), 0.98))
    background *= sample_log_uniform((0.3, 1.5), rng) * person_peak**0.6
    exposure = sample_log_uniform(_PEAK_BRIGHTNESS_RANGE, rng) / person_peak
    image = exposure * background
    color_image = cv2.transform(image, np.full((3, 4), 0.25))
    image[person_pixels], color_image[person_pixels] = exposure * channels, exposure * colors
    return SyntheticSample(
        pose=pose,
        translation=translation,
        joints=surface.body.joints + translation,
        clothed_vertices=coarse_vertices,
        channels=simulate_sensor(image, rng),
        color=quantize_image(color_image),
        normals=ImagePatch(normal_map, left, top),
        mask=ImagePatch(hits.mask, left, top),
    )


def _sample_translation(
    vertices: FloatArray, camera: Camera, rng: np.random.Generator
) -> FloatArray:
    """Sample a translation in metres at which `vertices` fill a random part of the image."""
    min_corner, max_corner = vertices.min(0), vertices.max(0)
    extent_m, side = max_corner - min_corner, camera.size[0]
    fill = rng.uniform(*(_FAR_FILL_RANGE if rng.random() < _FAR_PROBABILITY else _NEAR_FILL_RANGE))
    depth_m = camera.focal_px * max(*extent_m[:2], _MIN_PERSON_EXTENT_M) / (fill * side)
    depth_m += extent_m[2] / 4
    center_px = side / 2 + side * (1 - fill) / 2 * rng.uniform(-0.8, 0.8, 2)
    return depth_m * camera.compute_rays(center_px) - (min_corner + max_corner) / 2


def _find_nearest_vertices(hits: RayHits) -> IntArray:
    return hits.faces[hits.hit_faces, hits.barycentrics.argmax(1)]


def _compute_visibility(
    points: FloatArray,
    normals: FloatArray,
    light_direction: FloatArray,
    vertices: FloatArray,
    faces: IntArray,
) -> BoolArray:
    """Return which `points` the mesh does not shadow, by rendering its depth from the light."""
    light_from_camera = np.eye(4)
    rotation = Rotation.align_vectors([0, 0, 1], -light_direction)[0]
    position = (vertices.min(0) + vertices.max(0)) / 2 + _LIGHT_DISTANCE_M * light_direction
    light_from_camera[:3] = np.c_[rotation.as_matrix(), -rotation.apply(position)]
    light = build_sample_camera(_SHADOW_MAP_SIDE)
    matrix = light.matrix.copy()
    matrix[0, 0] = matrix[1, 1] = _SHADOW_MAP_SIDE * _LIGHT_DISTANCE_M / _SHADOW_MAP_SPAN_M
    light = replace(light, matrix=matrix, camera_from_world=light_from_camera)
    hits = cast_rays(light, vertices, faces, closed=True)
    probes = transform_points(light_from_camera, points + _SHADOW_BIAS_M / 2 * normals)
    pixels = probes @ matrix[:2].T / probes[:, 2:]
    columns, rows = np.rint(pixels).astype(int).clip(0, _SHADOW_MAP_SIDE - 1).T
    occluder_depth_m = hits.pad_to_image(hits.depth)[rows, columns]
    return (occluder_depth_m == 0) | (probes[:, 2] < occluder_depth_m + _SHADOW_BIAS_M)


def _shade_points(
    points: FloatArray,
    normals: FloatArray,
    reflectance: Reflectance,
    light_directions: FloatArray,
    visibility: Sequence[BoolArray],
    rng: np.random.Generator,
) -> tuple[FloatArray, FloatArray]:
    """Return the ideal polarization channels (points, 4) and the BGR colors (points, 3)."""
    rays = normalize_vectors(points)
    cos_zenith = np.abs(np.einsum("pa,pa->p", normals, rays)).clip(0, 1)
    ambient = rng.uniform(0.12, 0.7)
    # The ceiling is brighter.
    ambient_gradient = rng.normal((0, -0.25, 0), 0.15).astype(np.float32)
    irradiance = ambient * np.exp(normals @ ambient_gradient)
    # Schlick's approximation of the Fresnel reflection of the surroundings.
    fresnel = _NORMAL_INCIDENCE_REFLECTANCE + 0.6 * (1 - cos_zenith) ** 5
    gloss = reflectance.gloss
    if rng.random() < _HIGH_GLOSS_PROBABILITY:
        gloss = np.maximum(gloss, rng.uniform(*_HIGH_GLOSS_RANGE))
    specular = irradiance * fresnel
    exponent = reflectance.specular_exponent
    for direction, is_visible in zip(light_directions.astype(np.float32), visibility, strict=True):
        direct = rng.uniform(0.05, 0.6) * is_visible * (normals @ direction).clip(0)
        half_vectors = normalize_vectors(direction - rays)
        lobe = np.einsum("pa,pa->p", normals, half_vectors).clip(1e-3) ** exponent
        irradiance += direct
        specular += direct * _NORMAL_INCIDENCE_REFLECTANCE * (exponent + 8) / 8 * lobe
    specular *= gloss
    colors = reflectance.albedo * irradiance[:, None]
    diffuse = colors @ GREY_FROM_BGR
    polarized = diffuse * reflectance.polarized_fraction
    # Microfacets that scatter the reflection of the surroundings also depolarize it.
    polarized_specular = specular * rng.uniform(0.4, 1)
    channels = compute_reflected_channels(
        normals, rays, polarized, polarized_specular, refractive_index=rng.uniform(1.4, 1.6)
    )
    unpolarized = diffuse - polarized + specular - polarized_specular
    return channels + unpolarized[:, None], colors + specular[:, None]


def _render_floor_shadow(hits: RayHits, rng: np.random.Generator) -> FloatArray:
    """Return the background's attenuation by a sheared, blurred copy of the silhouette."""
    foot_row = hits.box[1] + hits.box[3]
    shear, length = rng.normal(0, 0.6), rng.choice([-1, 1, 1]) * rng.uniform(0.1, 0.9)
    affine = np.array([[1, shear, -shear * foot_row], [0, length, (1 - length) * foot_row]])
    silhouette = hits.pad_to_image(hits.mask).astype(np.float32)
    shadow = cv2.warpAffine(silhouette, affine, hits.camera.size)
    blur_px = int(rng.integers(2, 2 + len(silhouette) // 12))
    return 1 - rng.uniform(0, 0.7) * cv2.blur(shadow, (blur_px, blur_px))
