"""The images and skeletons of the simulated sensors, against the true geometry."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from annotate.detection.detectors.blazepose import find_landmarks, find_people
from polarrig.geometry.camera import Polarimetry
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import normalize_vectors, transform_points
from polarrig.polarization import ambiguous_normals, calibrated, dolp, find_saturated_pixels, stokes
from polarrig.skeleton import KinectJoint, KinectTrackingState
from simulation.conditions import Conditions
from simulation.motion.actions import generate_action_clip
from simulation.motion.placement import place_clip_on_stage
from simulation.scene import Surface
from simulation.scene.room import build_room
from simulation.scene.subject import generate_subject
from simulation.sensors import sensor
from simulation.sensors.rig import build_phspd_rig
from simulation.sensors.skeletons import compute_kinect_joints, simulate_kinect_skeleton

RIG, ROOM = build_phspd_rig(kinects=5), build_room()


def build_standing_person(seed=0):
    subject, rng = generate_subject(seed), np.random.default_rng(seed)
    motion = place_clip_on_stage(generate_action_clip("presenting", rng), subject.body, 1, rng)
    return subject.build_surface_at(motion, 0.5)


def render_samples(camera, surfaces, room=ROOM, **conditions):
    return sensor(camera, room, Conditions(**conditions), np.random.default_rng(0)).expose(surfaces)


def compute_interior_mask(hits):
    return cv2.erode(hits.pad_to_image(hits.mask).view(np.uint8), None, iterations=2).view(bool)


def render_normals(hits, surface):
    """Return the interpolated vertex normals in the camera's frame, at the full image size."""
    rotation = hits.camera.camera_from_world[:3, :3]
    return hits.pad_to_image(hits.interpolate_image(surface.normals @ rotation.T))


def test_depth_has_bias_noise_holes_and_flying_pixels():
    camera, person = replace(RIG["depth1"], depth_offset_m=0.004), build_standing_person()
    measured_m = render_samples(camera, [person])["depth"] / 1000
    hits = cast_rays(camera, person.vertices, person.faces)
    true_m, is_valid = hits.pad_to_image(hits.depth), measured_m > 0
    errors_m = measured_m - true_m
    cosines = -(render_normals(hits, person) * normalize_vectors(camera.pixel_rays)).sum(-1)

    is_interior = compute_interior_mask(hits)
    is_smooth = is_interior & is_valid & (cv2.dilate(true_m, None) - cv2.erode(true_m, None) < 0.1)
    is_frontal, is_grazing = is_smooth & (cosines > 0.95), is_smooth & (cosines < 0.6)
    assert errors_m[is_frontal].mean() == pytest.approx(-0.004, abs=3e-4)
    assert errors_m[is_frontal].std() == pytest.approx(0.001 * true_m[is_frontal].mean(), rel=0.15)
    assert errors_m[is_grazing].std() > 1.5 * errors_m[is_frontal].std()

    is_edge = hits.pad_to_image(hits.mask) & ~is_interior
    assert (~is_valid[is_edge]).mean() > 0.05 > (~is_valid[is_interior]).mean() > 0
    room_depth_m = cast_rays(camera, ROOM.vertices, ROOM.faces).depth
    is_flying = (errors_m > 0.1) & (measured_m < room_depth_m - 0.1)
    assert is_flying[is_edge].mean() > 0.05


def test_skeletons_have_jitter_outliers_and_swapped_sides_from_behind():
    person, rng = build_standing_person(), np.random.default_rng(0)

    def sample_joint_errors(camera):
        hits = cast_rays(camera, person.vertices, person.faces)
        depth = np.where(hits.pad_to_image(hits.mask), hits.pad_to_image(hits.depth), 9)
        skeletons = np.array(
            [
                simulate_kinect_skeleton(person.body, camera, depth, Conditions(), rng)
                for _ in range(400)
            ]
        )
        true_joints = transform_points(camera.camera_from_world, compute_kinect_joints(person.body))
        return skeletons[..., :3] - true_joints, skeletons[..., 3] == KinectTrackingState.TRACKED

    errors_m, is_tracked = sample_joint_errors(RIG["depth2"])
    is_outlier = np.linalg.norm(errors_m[is_tracked], axis=1) > 0.075
    assert is_outlier.mean() == pytest.approx(0.03, abs=0.007)
    assert errors_m[is_tracked][~is_outlier].std() == pytest.approx(0.015, rel=0.05)

    errors_m, _ = sample_joint_errors(RIG["depth4"])  # This Kinect is behind the person.
    assert np.linalg.norm(errors_m[:, KinectJoint.LEFT_SHOULDER].mean(0)) > 0.2

    errors_m, is_tracked = sample_joint_errors(RIG["depth2"].with_crop(0, 0, 512, 280))
    assert not is_tracked[:, KinectJoint.LEFT_ANKLE].any()
    assert errors_m[:, KinectJoint.LEFT_ANKLE].std() > 0.04


def test_normals_can_be_recovered_from_the_mosaic_of_an_imperfect_sensor():
    polarimetry = Polarimetry(0.02, (1.03, 0.98, 1.0, 0.97), 7.0, -1)
    camera = replace(RIG["polar"].with_crop(400, 100, 480, 800), polarimetry=polarimetry)
    person = build_standing_person()
    person = replace(person, albedo=np.full_like(person.albedo, 0.8))
    mosaic = render_samples(camera, [person])["polarization"]
    assert (mosaic.shape, mosaic.dtype) == ((1600, 960), np.uint8)
    hits = cast_rays(camera, person.vertices, person.faces)
    true_normals = normalize_vectors(render_normals(hits, person))
    candidates = ambiguous_normals(calibrated(mosaic, polarimetry), camera.pixel_rays)
    cosines = np.maximum(*((normals * true_normals).sum(-1) for normals in candidates))
    assert np.degrees(np.arccos(np.median(cosines[compute_interior_mask(hits)]))) < 4


def test_exposure_shot_noise_and_specular_options_change_the_mosaic():
    camera, person = RIG["polar"].with_scale(0.2), build_standing_person()

    def render_mosaic(**conditions):
        return render_samples(camera, [person], **conditions)["polarization"]

    diffuse, wall_pixels = render_mosaic(), np.s_[10:50:2, 100:180:2]
    assert not find_saturated_pixels(diffuse).any()
    assert find_saturated_pixels(render_mosaic(exposure=2)).mean() > 0.1
    assert diffuse[wall_pixels].std() == pytest.approx(1.04, abs=0.15)
    assert render_mosaic(shot_noise=True)[wall_pixels].std() > 2
    glossy = render_mosaic(specular=0.3)
    assert (glossy.astype(int) - diffuse).max() > 40
    diffuse_dolp, glossy_dolp = (dolp(stokes(calibrated(mosaic))) for mosaic in (diffuse, glossy))
    assert np.abs(diffuse_dolp - glossy_dolp).max() > 0.1


@pytest.mark.parametrize("camera_name", ["polar", "color1", "depth1"])
def test_empty_view_contains_only_noise(camera_name):
    camera = RIG[camera_name].with_scale(0.1)
    distant_room = replace(ROOM, vertices=ROOM.vertices - [0, 0, 99])
    samples = render_samples(camera, [distant_room], distant_room, infrared=True)
    assert samples[camera.kind].max() <= 6


def test_occlusion_is_independent_of_surface_order():
    near = build_standing_person()
    far = replace(near, vertices=near.vertices + np.array([-0.1, 0.6, 0]))
    near_first, far_first = (
        render_samples(RIG["depth1"], people, body_index=True)["body_index"]
        for people in ([near, far], [far, near])
    )
    np.testing.assert_array_equal(near_first == 0, far_first == 1)
    assert (near_first == 0).sum() > 3 * (near_first == 1).sum() > 0


@pytest.mark.parametrize(("camera_name", "stream"), [("color1", "color"), ("depth1", "infrared")])
def test_texture_corner_is_rendered_at_its_projection(camera_name, stream):
    camera = RIG[camera_name]
    uv = np.array([(0, 0), (0, 1), (1, 1), (1, 0)], float)
    vertices = np.array([(-0.3, 0, 1.3), (-0.3, 0, 0.7), (0.3, 0.1, 0.7), (0.3, 0.1, 1.3)])
    checkerboard = np.kron(np.eye(2), np.full((300, 300), 255)).astype(np.uint8)
    quad = Surface(vertices, np.array([(0, 1, 2), (0, 2, 3)]), np.ones((4, 3)), checkerboard, uv)
    image = render_samples(camera, [quad], infrared=True)[stream]
    grey = np.atleast_3d(image).mean(2, dtype=np.float32)
    expected = camera.project(vertices.mean(0))
    corner = cv2.cornerSubPix(grey, np.float32([expected.round()]), (5, 5), (-1, -1), (3, 40, 1e-3))
    np.testing.assert_allclose(corner.ravel(), expected, atol=0.2)


def test_pose_detector_finds_shoulders_and_knees_in_every_color_view():
    for seed, full_size_camera in enumerate(RIG.get_cameras_of_kind("color")):
        camera, person = full_size_camera.with_scale(0.4), build_standing_person(seed)
        image = render_samples(camera, [person])["color"]
        landmarks = find_landmarks(image, find_people(image)[0]).points[[11, 12, 25, 26], :2]
        assert np.abs(landmarks - camera.project(person.body.joints[[16, 17, 4, 5]])).max() < 15
