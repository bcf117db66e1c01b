"""Refinement and scaling of a body, against exact keypoints, masks and normals."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from fitting.model_files import load_body_model
from fitting.optimization.prior import load_pose_prior
from polarrig.errors import PolarrigError
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import normalize_vectors
from sfp_models.inference.body_fit import KeypointRays, locate_keypoints
from sfp_models.inference.estimates import BodyEstimate, NormalEstimate
from sfp_models.inference.people import SegmentedPerson, refine_person
from sfp_models.inference.scale import ScaleReference, compute_height_m, rescale_to_height
from simulation.sfp_samples import build_sample_camera


def make_body(yaw_deg):
    pose = np.r_[np.zeros(3), load_pose_prior().mean].reshape(24, 3)
    pose[0] = Rotation.from_euler("yx", [yaw_deg, 180], degrees=True).as_rotvec()
    return BodyEstimate(load_body_model(), "neutral", np.zeros(10), pose, np.array([0.1, 0, 4.5]))


def observe_body(body):
    camera, vertices, faces = build_sample_camera(256), body.posed_body.vertices, body.model.faces
    hits = cast_rays(camera, vertices, faces)
    normals = hits.pad_to_image(hits.interpolate_image(compute_vertex_normals(vertices, faces)))
    mask = hits.pad_to_image(hits.mask)
    estimate = NormalEstimate(
        camera, normalize_vectors(normals), 1.0 * mask, {}, np.ones_like(mask)
    )
    points = locate_keypoints(body)
    ranges_m = np.linalg.norm(points, axis=1)
    keypoints = KeypointRays(points / ranges_m[:, None], np.ones(25), ranges_m - ranges_m[8])
    return SegmentedPerson(estimate, keypoints, presence=1.0)


def compute_joint_error_m(body, expected):
    return np.linalg.norm(body.posed_body.joints - expected.posed_body.joints, axis=1).mean()


@pytest.mark.parametrize(("true_yaw_deg", "initial_yaw_deg"), [(20, 160), (170, 10), (0, 90)])
def test_the_keypoints_decide_front_and_back(true_yaw_deg, initial_yaw_deg):
    expected = make_body(true_yaw_deg)
    person = refine_person(observe_body(expected), make_body(initial_yaw_deg), ScaleReference())
    rotations = (Rotation.from_rotvec(body.pose[0]) for body in (person.body, expected))
    assert np.degrees((next(rotations) * next(rotations).inv()).magnitude()) < 15
    assert person.confidence > 0.8


def test_a_height_or_a_floor_gives_the_range():
    initial = make_body(20)
    expected = rescale_to_height(initial, 1.5)
    assert compute_height_m(expected) == pytest.approx(1.5, abs=1e-3)
    assert compute_joint_error_m(initial, expected) > 0.3
    floor = np.array([0, -1, 0, expected.posed_body.vertices[:, 1].max() + 0.01])
    for scale in (ScaleReference(height_m=1.5), ScaleReference(floor=2 * floor)):
        body = refine_person(observe_body(expected), initial, scale).body
        assert compute_joint_error_m(body, expected) < 0.1


def test_a_floor_that_nobody_could_touch_is_ignored(caplog):
    body = make_body(0)
    scale = ScaleReference(floor=np.array([0, -1, 0, 3.0]))
    assert refine_person(observe_body(body), body, scale).body.betas == pytest.approx(body.betas)
    assert "Ignoring the floor" in caplog.text


def test_a_mask_that_no_body_explains_gives_a_low_confidence():
    body = make_body(0)
    person = observe_body(body)
    box = np.pad(np.ones((200, 160)), ((28, 28), (48, 48)))
    person = replace(person, normals=replace(person.normals, person_probability=box))
    assert refine_person(person, body, ScaleReference()).confidence < 0.2


def test_implausible_references_are_refused():
    with pytest.raises(PolarrigError, match=r"--height is 175; expected 0\.9 to 2\.3 metres"):
        ScaleReference(height_m=175)
    with pytest.raises(PolarrigError, match="upward normal"):
        ScaleReference(floor=np.array([0, 1, 0, -1.2]))
