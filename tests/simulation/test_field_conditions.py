"""Each error source of the field conditions, against its stated magnitude."""

from dataclasses import replace

import numpy as np
import pytest

from polarrig.errors import PolarrigError
from polarrig.geometry.raycast import cast_rays
from polarrig.skeleton import SmplJoint
from simulation.conditions import FIELD_CONDITIONS, Conditions
from simulation.motion.actions import generate_action_clip
from simulation.motion.placement import place_clip_on_stage
from simulation.scene.field_subject import add_unmodelled_shape, loosen_clothing
from simulation.scene.room import build_room
from simulation.scene.subject import generate_subject, subdivide_mesh
from simulation.sensors import sensor
from simulation.sensors.rig import build_phspd_rig
from simulation.sensors.skeletons import compute_kinect_joints
from simulation.truth import load_truth

RIG, ROOM, SUBJECT = build_phspd_rig(scale=0.4), build_room(), generate_subject(1)


def build_person(action="presenting"):
    rng = np.random.default_rng(0)
    motion = place_clip_on_stage(generate_action_clip(action, rng), SUBJECT.body, 1, rng)
    return SUBJECT.build_surface_at(motion, 0.5)


def render_image(kind, surface, **conditions):
    camera, rng = RIG[f"{kind}1"], np.random.default_rng(0)
    return sensor(camera, ROOM, Conditions(**conditions), rng).expose([surface])[kind].astype(int)


@pytest.mark.parametrize(
    ("joint", "above_joint_m", "expected_range_m"),
    [(SmplJoint.PELVIS, 0.08, (0.03, 0.06)), (SmplJoint.LEFT_KNEE, -0.15, (0.02, 0.045))],
)
def test_loose_clothing_sways_within_its_range(joint, above_joint_m, expected_range_m):
    appearance = loosen_clothing(SUBJECT, np.random.default_rng(0)).appearance
    ys = subdivide_mesh(SUBJECT.body.model).interpolation @ SUBJECT.body.vertices[:, 1]
    is_in_band = np.abs(ys - SUBJECT.body.joints[joint, 1] - above_joint_m) < 0.02
    offsets_m = [appearance.compute_offsets_m(phase)[is_in_band] for phase in range(6)]
    assert np.quantile(offsets_m, (0.03, 0.97)) == pytest.approx(expected_range_m, abs=0.004)


def test_unmodelled_shape_is_outside_the_shape_space():
    body = add_unmodelled_shape(SUBJECT, np.random.default_rng(0)).body
    shape_dirs = body.model.shape_dirs.reshape(-1, 10)
    offsets_m = (body.vertices - SUBJECT.body.vertices).ravel()
    residuals_m = offsets_m - shape_dirs @ np.linalg.lstsq(shape_dirs, offsets_m)[0]
    assert 0.002 < np.linalg.norm(residuals_m.reshape(-1, 3), axis=1).mean() < 0.01


@pytest.mark.parametrize("name", ["multipath_bias_m", "dark_bias_m", "grazing_bias_m"])
def test_depth_reads_long_by_up_to_each_bias(name):
    person, bias_m = build_person(), getattr(FIELD_CONDITIONS, name)
    person = replace(person, albedo=0 * person.albedo)
    plain_mm = render_image("depth", person)
    biased_mm = render_image("depth", person, **{name: bias_m})
    hits = cast_rays(RIG["depth1"], person.vertices, person.faces)
    excess_mm = (biased_mm - plain_mm)[hits.pad_to_image(hits.mask) & (plain_mm * biased_mm > 0)]
    assert np.quantile(excess_mm, 0.02) >= 0
    assert 600 * bias_m < np.quantile(excess_mm, 0.98) <= 1000 * bias_m + 1


def test_dark_hair_returns_no_depth():
    person = build_person()
    person = replace(person, is_dark_hair=person.vertices[:, 2] > 1.3)
    hits = cast_rays(RIG["depth1"], person.vertices, person.faces)
    is_hair = hits.pad_to_image(hits.interpolate_image(person.vertices)[..., 2] > 1.35)
    assert render_image("depth", person)[is_hair].any()
    assert not render_image("depth", person, hair_dropouts=True)[is_hair].any()


@pytest.mark.parametrize("name", ["motion_blur_s", "rolling_shutter_s"])
def test_shutter_effects_change_only_a_moving_surface(name):
    person = build_person()
    sharp = render_image("color", person)
    still, moving = (
        render_image(
            "color",
            replace(person, velocities=np.full_like(person.vertices, speed)),
            **{name: 0.02},
        )
        for speed in (0, 2)
    )
    assert not (np.abs(still - sharp) > 20).any()
    assert (np.abs(moving - sharp) > 20).sum() > 500


def test_shadow_only_darkens_the_image():
    person = build_person()
    differences = render_image("color", person, shadows=True) - render_image("color", person)
    assert not (differences > 20).any()
    assert (differences < -20).sum() > 500


def test_kinect_offsets_vary_with_the_pose():
    drifts_m = [
        np.linalg.norm(compute_kinect_joints(body, 0.015) - compute_kinect_joints(body), axis=1)
        for body in (build_person().body, build_person("sitting").body)
    ]
    assert 0.01 < np.abs(drifts_m[0] - drifts_m[1]).max() < 0.03


def test_field_preset_has_floor_work_in_the_fourth_take(run_cli, tmp_path):
    options = "--takes", 4, "--frames", 1, "--scale", 0.1, "--kinects", 1, "--no-polarization"
    run_cli("simulate", tmp_path / "study", "--conditions", "field", *options)
    truth = load_truth(tmp_path / "study", "subject01_group1_time2")
    assert truth.body().joints[0, SmplJoint.HEAD, 2] < 0.4
    model_joints = truth.subject.body.model.with_shape(truth.betas).joints
    assert np.abs(truth.subject.body.joints - model_joints).max() > 0.002


def test_unknown_preset_is_refused():
    with pytest.raises(PolarrigError, match=r"'outdoors'.*studio.*field"):
        Conditions.from_preset("outdoors")
