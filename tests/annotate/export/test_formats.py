"""Tests of the format table and of the formats that write each take separately."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import ezc3d
import numpy as np
import pybvh
import pytest
from pygltflib import GLTF2
from scipy.spatial.transform import Rotation

from annotate.export.armature import JOINT_NAMES
from annotate.export.formats import EXPORT_FORMATS
from annotate.export.formats.amass import find_segments
from annotate.export.formats.trc import format_trc
from annotate.export.markers import MARKER_NAMES
from annotate.export.motion import UprightMotion
from annotate.export.orientation import compute_upright_from_world
from annotate.export.run import export
from annotate.export.timing import select_uniform_times
from annotate.labels import load_labels
from annotate.pipeline.stages.subject_detection import load_keypoints
from annotate.run import annotate
from annotate.storage.decisions import RejectDecision, ReviewDecisions
from annotate.storage.takes import TakeHandle
from fitting.model.motion import Motion
from fitting.model_files import load_body_model, save_smpl_npz
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Rig
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.io.openpose import KeypointDirectory
from polarrig.io.video import VideoStream


@pytest.fixture
def study_with_gaps(study, first_take):
    ReviewDecisions(frames=8, history=(RejectDecision(start=2, stop=4),)).save(study, first_take)
    annotate(study, workers=1)
    return study


def test_motion_formats_hold_the_upright_joints_and_mark_discarded_frames(
    study_with_gaps, tmp_path, first_take
):
    for name in ("amass", "gltf", "bvh", "c3d", "opensim"):
        assert export(study_with_gaps, tmp_path, name, takes=[first_take]).written == [first_take]
    labels, stem = load_labels(study_with_gaps, first_take), tmp_path / first_take
    kept, expected = labels.labelled, labels.joints[..., [1, 2, 0]]
    body = load_body_model().with_shape(labels.betas)

    c3d = ezc3d.c3d(f"{stem}.c3d")
    np.testing.assert_allclose(c3d["data"]["points"][:3, :24].T / 1000, expected, atol=1e-5)
    assert c3d["parameters"]["POINT"]["LABELS"]["value"] == list(MARKER_NAMES)

    bvh = pybvh.read_bvh_file(f"{stem}.bvh")
    joints = bvh.node_positions()[:, [bvh.node_index[name] for name in JOINT_NAMES]]
    np.testing.assert_allclose(joints[kept], expected[kept], atol=1e-5)
    assert np.isfinite(joints).all() and bvh.frame_time == pytest.approx(1 / 30, rel=0.01)

    joints, vertices = pose_last_keyframe(GLTF2.load(f"{stem}.glb"))
    np.testing.assert_allclose(joints, expected[-1], atol=1e-5)
    posed = body.with_pose(labels.poses[-1], labels.translations[-1])
    np.testing.assert_allclose(vertices, posed.vertices[:, [1, 2, 0]], atol=1e-5)

    amass = np.load(f"{stem}_amass/000000_poses.npz")
    shapes = [amass[key].shape for key in ("poses", "dmpls", "betas")]
    assert shapes == [(8, 156), (8, 8), (16,)] and amass["mocap_framerate"] == 30
    assert np.flatnonzero(amass["interpolated"]).tolist() == [2, 3]
    joints = body.with_pose(amass["poses"][:, :72].reshape(8, 24, 3), amass["trans"]).joints
    np.testing.assert_allclose(joints[kept], labels.joints[kept], atol=1e-3)

    documents = {path.name: path for path in Path(f"{stem}_opensim").iterdir()}
    assert len(np.loadtxt(documents["motion.trc"], skiprows=5)) == kept.sum()
    bodies = {
        body.get("name") for body in ElementTree.parse(documents["generic.osim"]).iter("Body")
    }
    for marker in ElementTree.parse(documents["markers.xml"]).iter("Marker"):
        assert marker.get("name") in MARKER_NAMES and Path(marker[0].text).name in bodies


def pose_last_keyframe(document):
    """Return the joints and the skinned vertices of a glTF document, as its specification says."""

    def read_accessor(index, dtype="<f4"):
        accessor = document.accessors[index]
        view = document.bufferViews[accessor.bufferView]
        data = document.binary_blob()[view.byteOffset :][: view.byteLength]
        return np.frombuffer(data, dtype).reshape(accessor.count, -1)

    (animation,), (skin,) = document.animations, document.skins
    for channel in animation.channels:
        values = read_accessor(animation.samplers[channel.sampler].output)
        assert len(values) == 6
        setattr(document.nodes[channel.target.node], channel.target.path, values[-1].copy())
    transforms = np.tile(np.eye(4), (24, 1, 1))
    for index in skin.joints:
        node = document.nodes[index]
        rotation_vector = Rotation.from_quat(node.rotation).as_rotvec()
        transforms[index] @= make_rigid_transform(rotation_vector, np.array(node.translation))
        transforms[node.children] = transforms[index]
    attributes = document.meshes[0].primitives[0].attributes
    matrices = transforms @ read_accessor(skin.inverseBindMatrices).reshape(24, 4, 4).mT
    weights, joints = read_accessor(attributes.WEIGHTS_0), read_accessor(attributes.JOINTS_0, "u1")
    blended = np.einsum("vj,vjab->vab", weights, matrices[joints, :3])
    vertices = np.matvec(blended[..., :3], read_accessor(attributes.POSITION)) + blended[..., 3]
    return transforms[:, :3, 3], vertices


def test_take_without_labels_is_written_without_motion(study, tmp_path, first_take):
    ReviewDecisions(frames=8, history=(RejectDecision(start=0, stop=8),)).save(study, first_take)
    annotate(study, workers=1)
    for name in ("smpl", "amass", "gltf", "bvh", "trc", "c3d", "opensim"):
        assert export(study, tmp_path, name, takes=[first_take]).written == [first_take]
    assert not GLTF2.load(tmp_path / f"{first_take}.glb").animations
    assert not list((tmp_path / f"{first_take}_amass").iterdir())


def test_long_gap_starts_a_new_amass_file():
    is_labelled = np.array([0, 1, 0, 0, 1, 0, 0, 0, 1, 1, 0], bool)
    assert find_segments(is_labelled, 2) == [slice(1, 5), slice(8, 10)]


def test_uniform_times_keep_jittered_frames_and_resample_a_variable_rate():
    times_s = np.delete(np.arange(900), [5, 6]) / 29.97
    times_s[1:-1] += np.random.default_rng(0).normal(0, 0.001, len(times_s) - 2)
    samples_s, fps = select_uniform_times((1e9 * times_s).astype(int))
    assert fps == 29.97
    np.testing.assert_allclose(np.delete(samples_s, [5, 6]), times_s, atol=1e-8)
    upright = UprightMotion(None, Motion(times_s, None, None), times_s, fps)
    assert np.flatnonzero(~upright.find_labelled_times(samples_s)).tolist() == [5, 6]

    samples_s, fps = select_uniform_times(np.cumsum([0] + [40] * 20 + [28] * 10) * 1_000_000)
    assert fps == 25
    np.testing.assert_allclose(samples_s, np.arange(28) / 25)


def test_smplx_reproduces_exported_joints_from_exported_parameters(
    study_with_gaps, tmp_path, run_cli, first_take
):
    import smplx
    import torch

    run_cli("export", study_with_gaps.root, tmp_path / "out", "--format", "smpl")
    with np.load(tmp_path / "out" / f"{first_take}.npz") as file:
        stored = dict(file)
    assert stored["frames"].tolist() == [0, 1, 4, 5, 6, 7]
    assert stored["mocap_framerate"] == pytest.approx(30, abs=0.1)
    np.testing.assert_array_equal(
        stored["joints"], load_labels(study_with_gaps, first_take).joints[stored["frames"]]
    )

    save_smpl_npz(load_body_model(), tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as file:
        arrays = smplx.utils.Struct(**file)
    model = smplx.SMPL(
        "", data_struct=arrays, vertex_ids=dict.fromkeys(smplx.vertex_ids.vertex_ids["smplh"], 0)
    )
    poses, betas, trans = (torch.tensor(stored[key]).float() for key in ("poses", "betas", "trans"))
    body = model(betas.expand(len(poses), -1), poses[:, 3:], poses[:, :3], trans)
    assert (
        np.linalg.norm(body.joints[:, :24].detach().numpy() - stored["joints"], axis=-1).max()
        < 1e-4
    )


def test_trc_has_y_up_and_nan_row_for_discarded_frame(study_with_gaps, tmp_path, first_take):
    export(study_with_gaps, tmp_path, "trc")
    lines = [line.split("\t") for line in (tmp_path / f"{first_take}.trc").read_text().splitlines()]
    header = dict(zip(lines[1], lines[2], strict=True))
    assert (header["NumFrames"], header["NumMarkers"], header["Units"]) == ("8", "54", "m")
    assert lines[3][:6] == ["Frame#", "Time", "Pelvis", "", "", "LHip"]
    assert {len(line) for line in lines[3:]} == {2 + 162} and lines[5 + 2][2:] == ["NaN"] * 162
    joints = load_labels(study_with_gaps, first_take).joints[7]
    np.testing.assert_allclose(
        np.array(lines[-1][2 : 2 + 72], float), joints[:, [1, 2, 0]].ravel(), atol=0.01
    )


@pytest.mark.parametrize(
    "rotation_vector", [(0, 0, 0), (np.pi, 0, 0), (np.pi / 2, 0, 0), (0, np.pi / 2, 0), (1, 2, 0)]
)
def test_up_direction_is_found_in_any_world_orientation(shared_study, first_take, rotation_vector):
    old_from_new = make_rigid_transform(np.array(rotation_vector), np.zeros(3))
    loaded_take = TakeHandle.from_study(shared_study, first_take).loaded
    cameras = tuple(
        replace(camera, camera_from_world=camera.camera_from_world @ old_from_new)
        for camera in loaded_take.rig
    )
    take = SimpleNamespace(
        handle=SimpleNamespace(loaded=replace(loaded_take, rig=Rig(cameras)), person=None),
        labels=SimpleNamespace(
            joints=load_labels(shared_study, first_take).joints @ old_from_new[:3, :3]
        ),
    )
    upright = compute_upright_from_world(take)
    tolerance = 1e-9 if 0 in rotation_vector[:2] else 0.005
    np.testing.assert_allclose(upright @ old_from_new[2, :3], [0, 1, 0], atol=tolerance)
    assert np.linalg.det(upright) == pytest.approx(1)


def test_openpose_files_contain_stored_detections(shared_study, tmp_path, first_take, second_take):
    export(shared_study, tmp_path, "openpose", workers=1)
    directory = KeypointDirectory(tmp_path / f"{first_take}_openpose" / "color2_json", "BODY_25")
    (person,) = directory.read_keypoints(shared_study.take(first_take).image_indices["color2"][4])
    stored = load_keypoints(shared_study, first_take)["color2"][4]
    np.testing.assert_allclose(person, stored * (stored[:, 2:] > 0), atol=2e-3)
    directory.files[4].unlink()
    result = export(shared_study, tmp_path, "openpose", workers=1)
    assert (result.written, result.unchanged) == ([first_take], [second_take])


def test_export_does_not_replace_imported_keypoints(study, tmp_path, first_take):
    export(study, tmp_path, "openpose", takes=[first_take], workers=1)
    directories = {
        f"color{n}": str(tmp_path / f"{first_take}_openpose/color{n}_json") for n in (1, 2, 3)
    }
    keypoint_fields = {"keypoints": directories, "keypoint_layout": "BODY_25"}
    study.write_take_info(study.read_take_info(first_take).model_copy(update=keypoint_fields))
    failed = export(study, tmp_path, "openpose", takes=[first_take], workers=1).failed
    assert "reads its keypoints from" in failed[first_take]


def test_overlay_video_has_every_frame(shared_study, tmp_path, first_take):
    export(shared_study, tmp_path, "overlay", takes=[first_take])
    assert len(VideoStream(tmp_path / f"{first_take}.mp4").times_ns) == 8


@pytest.mark.parametrize("name", ["=1+1", "@SUM(A1)", "-2", "+2", "a,=1;=2", " =1"])
def test_take_name_starts_no_formula_in_a_trc_file(name):
    cell = format_trc(f"{name}.trc", np.zeros(0), np.zeros(0), 30).split("\n")[0].split("\t")[-1]
    assert cell.endswith(".trc") and cell[0] not in " -" and not set(cell) & set("=+@,;")


def test_format_table_imports_no_numerical_libraries():
    script = "import sys, annotate.export.formats; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "cv2", "numba"} & set(modules)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "fbx"}, f"Unknown format 'fbx'; expected one of: {', '.join(EXPORT_FORMATS)}"),
        ({"format": "trc", "blur_faces": True}, "--format trc cannot blur faces"),
    ],
)
def test_invalid_format_options_are_rejected(shared_study, tmp_path, options, message):
    with pytest.raises(PolarrigError, match=message):
        export(shared_study, tmp_path, **options)
