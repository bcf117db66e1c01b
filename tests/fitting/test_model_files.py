"""Loading and saving body models, and the properties of the bundled model."""

import io
import pickle
import struct
import sys
import types
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from benchmarks.second_model import build_second_model
from fitting.model.families import SMPL_H, SMPL_X
from fitting.model.landmarks import LANDMARK_NAMES, find_landmark_vertices
from fitting.model_files import BUNDLED_NAME, load_body_model, save_smpl_npz
from polarrig.errors import PolarrigError
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.skeleton import SMPL_PARENTS, SmplJoint, get_mirror_permutation


@pytest.fixture(scope="module")
def second_model():
    return build_second_model(vertex_count=500)


def build_smpl_arrays(model, beta_count=10):
    extra_shape_dirs = np.random.default_rng(0).normal(
        0, 1e-3, (*model.template.shape, beta_count - 10)
    )
    return {
        "v_template": model.template,
        "shapedirs": np.concatenate([model.shape_dirs, extra_shape_dirs], axis=2),
        "posedirs": model.pose_dirs.astype(float),
        "J_regressor": model.joint_regressor,
        "weights": model.skin_weights,
        "f": model.faces.astype(np.uint32),
        "kintree_table": np.array([SMPL_PARENTS, np.arange(24)]).astype(np.uint32),
    }


class Python2Pickler(pickle._Pickler):
    """Python 2 wrote array data as `str`, which only `latin1` decodes."""

    def save_bytes(self, data):
        self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)

    dispatch = pickle._Pickler.dispatch | {bytes: save_bytes}


def encode_python2_pickle(arrays, protocol):
    """Mimic an official file: `chumpy` arrays and a sparse regressor, under old module names."""
    with pytest.MonkeyPatch.context() as patch:

        def create_instance(module, name, **state):
            patch.setitem(sys.modules, module, types.ModuleType(module))
            cls = classes.setdefault(name, type(name, (), {"__module__": module}))
            setattr(sys.modules[module], name, cls)
            value = cls()
            value.__dict__.update(state)
            return value

        classes = {}
        patch.setitem(sys.modules, "chumpy", types.ModuleType("chumpy"))
        contents = arrays | {"bs_style": "lbs", "bs_type": "lrotmin"}
        for key in ("v_template", "shapedirs", "posedirs", "weights"):
            contents[key] = create_instance(
                "chumpy.ch", "Ch", x=arrays[key], _dirty_vars={"x"}, _itr=None
            )
        regressor = vars(sparse.csc_matrix(arrays["J_regressor"]))
        contents["J_regressor"] = create_instance("scipy.sparse.csc", "csc_matrix", **regressor)
        with io.BytesIO() as file:
            Python2Pickler(file, protocol).dump(contents)
            return file.getvalue().replace(b"numpy._core", b"numpy.core")


def encode_python3_pickle(arrays):
    return pickle.dumps(arrays | {"J_regressor": sparse.csr_matrix(arrays["J_regressor"])})


def encode_npz(arrays):
    with io.BytesIO() as file:
        np.savez(file, **arrays)
        return file.getvalue()


LAYOUTS = {
    "basicModel_f_lbs_10_207_0_v1.0.0.pkl": lambda model: encode_python2_pickle(
        build_smpl_arrays(model), 1
    ),
    "basicmodel_m_lbs_10_207_0_v1.1.0.pkl": lambda model: encode_python2_pickle(
        build_smpl_arrays(model, 300), 2
    ),
    "SMPL_NEUTRAL.pkl": lambda model: encode_python3_pickle(build_smpl_arrays(model)),
    "modèle du labo.NPZ": lambda model: encode_npz(build_smpl_arrays(model, 300)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_all_file_layouts_load_as_the_same_model(name, second_model, tmp_path):
    (tmp_path / name).write_bytes(LAYOUTS[name](second_model))
    loaded = load_body_model(tmp_path / name)
    assert (loaded.name, loaded.digest) == (name[:-4], second_model.digest)
    for field in (
        "template",
        "shape_dirs",
        "pose_dirs",
        "joint_regressor",
        "skin_weights",
        "faces",
    ):
        np.testing.assert_array_equal(getattr(loaded, field), getattr(second_model, field))


@pytest.mark.parametrize("bundled", [True, False])
def test_posing_a_saved_model_matches_smplx(bundled, second_model, tmp_path):
    import smplx
    import torch

    model, rng = load_body_model() if bundled else second_model, np.random.default_rng(0)
    save_smpl_npz(model, tmp_path / "model.npz")
    assert load_body_model(tmp_path / "model.npz").digest == model.digest
    with np.load(tmp_path / "model.npz") as contents:
        layer = smplx.SMPL(
            "", data_struct=smplx.utils.Struct(**contents), vertex_ids=build_dummy_landmarks()
        )
    betas, pose, translation = rng.normal(size=10), rng.normal(0, 0.4, (24, 3)), rng.normal(size=3)
    smplx_arguments = (
        torch.tensor(x, dtype=torch.float32).reshape(1, -1)
        for x in (betas, pose[1:], pose[0], translation)
    )
    expected, actual = layer(*smplx_arguments), model.with_shape(betas).with_pose(pose, translation)
    np.testing.assert_allclose(actual.vertices, expected.vertices[0].detach(), atol=1e-5)
    np.testing.assert_allclose(actual.joints, expected.joints[0, :24].detach(), atol=1e-5)
    without_pose_dirs = (
        replace(model, pose_dirs=None).with_shape(betas).with_pose(pose, translation)
    )
    assert (np.abs(without_pose_dirs.vertices - actual.vertices).max() > 0.003) != bundled


def build_dummy_landmarks():
    from smplx.vertex_ids import vertex_ids

    return dict.fromkeys(vertex_ids["smplh"], 0)


def build_finger_model_arrays(model, family):
    """Give `model` the finger and face joints of `family`, with weights and pose blend shapes."""
    rng, arrays = np.random.default_rng(0), build_smpl_arrays(model, 400)
    joint_count, vertex_count = family.joint_count, len(model.template)
    first_finger = joint_count - 30
    sources = np.array([*range(22), *[15] * (first_finger - 22), *[22] * 15, *[23] * 15])
    weights = model.skin_weights[:, sources] * rng.uniform(0.2, 1, (vertex_count, joint_count))
    return arrays | {
        "weights": weights / weights.sum(1, keepdims=True),
        "J_regressor": model.joint_regressor[sources],
        "posedirs": rng.normal(0, 1e-3, (vertex_count, 3, 9 * (joint_count - 1))),
        "kintree_table": np.array([family.parents, range(joint_count)]).astype(np.uint32),
        **{f"hands_components{side}": np.eye(45) for side in "lr"},
        **{f"hands_mean{side}": np.full(45, 0.1) for side in "lr"},
        "lmk_faces_idx": np.zeros(51, int),
        "lmk_bary_coords": np.full((51, 3), 1 / 3),
    }


@pytest.mark.parametrize(
    ("family", "name", "middle_fingers"),
    [(SMPL_H, "male/model.npz", [25, 40]), (SMPL_X, "SMPLX_MALE.npz", [28, 43])],
)
def test_model_with_fingers_is_posed_as_smplx_poses_it(
    family, name, middle_fingers, second_model, tmp_path, monkeypatch
):
    import smplx
    import torch

    path, rng = tmp_path / name, np.random.default_rng(0)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(encode_npz(build_finger_model_arrays(second_model, family)))
    model = load_body_model(tmp_path, "male")
    assert model.family == family and model.name.lower() == f"{family.name}_male"
    betas, poses = rng.normal(size=(1, 10)), rng.normal(0, 0.4, (1, 24, 3))
    actual = model.with_shape(betas[0]).with_pose(poses, np.ones((1, 3)))

    monkeypatch.setitem(smplx.body_models.VERTEX_IDS, family.name, build_dummy_landmarks())
    layer = getattr(smplx, family.name.upper())(
        str(path), ext="npz", use_pca=False, flat_hand_mean=True
    )
    arguments = family.split_poses(poses) | {"betas": betas, "transl": np.ones((1, 3))}
    expected = layer(**{key: torch.tensor(value).float() for key, value in arguments.items()})
    np.testing.assert_allclose(actual.vertices, expected.vertices.detach(), atol=1e-5)
    joints = expected.joints[:, [*range(22), *middle_fingers]].detach()
    np.testing.assert_allclose(actual.joints, joints, atol=1e-5)


@pytest.mark.parametrize("bundled", [True, False])
def test_landmarks_are_at_their_anatomical_positions(bundled):
    model = load_body_model() if bundled else build_second_model(vertex_count=3000)
    points = dict(zip(LANDMARK_NAMES, model.template[find_landmark_vertices(model)], strict=True))
    foot = model.template[model.template[:, 1] < model.template[:, 1].min() + 0.05]
    assert points["LHeel"][2] < foot[:, 2].min() + 0.01
    assert points["RBigToe"][2] > foot[:, 2].max() - 0.015
    assert points["LPSI"][2] < points["LASI"][2] - 0.12
    for lateral, medial, width_m in [
        ("LLFC", "LMFC", 0.11),
        ("LLMAL", "LMMAL", 0.07),
        ("LSmallToe", "LBigToe", 0.07),
        ("LASI", "RASI", 0.23),
    ]:
        assert points[lateral][0] - points[medial][0] == pytest.approx(width_m, abs=0.025)


def test_gender_selects_the_file_in_a_directory(second_model, tmp_path):
    model_directory = tmp_path / "smpl" / "models"
    save_smpl_npz(second_model, model_directory / "basicModel_f_lbs_10_207_0_v1.0.0.npz")
    save_smpl_npz(
        replace(second_model, template=1.1 * second_model.template),
        model_directory / "SMPL_MALE.npz",
    )
    (model_directory / "._SMPL_MALE.npz").write_bytes(b"macOS resource fork")
    (model_directory / "SMPLX_MALE.npz").write_bytes(b"a different model family")
    assert load_body_model(tmp_path, "female").digest == second_model.digest
    assert load_body_model(tmp_path, "male").name == "SMPL_MALE"
    with pytest.raises(PolarrigError, match="no neutral SMPL model"):
        load_body_model(tmp_path, "neutral")
    with pytest.raises(PolarrigError, match="Unknown gender 'woman'"):
        load_body_model(tmp_path, "woman")
    save_smpl_npz(second_model, model_directory / "basicmodel_m_lbs_10_207_0_v1.1.0.npz")
    with pytest.raises(PolarrigError, match="different male models"):
        load_body_model(tmp_path, "male")


@pytest.mark.parametrize(
    ("key", "corrupt", "message"),
    [
        ("weights", lambda a: np.zeros((len(a), 16)), "16 joints"),
        ("weights", lambda a: 2 * a, "sum to 1"),
        ("v_template", lambda a: 1000 * a, "not in metres"),
        ("v_template", lambda a: a * np.nan, "not finite"),
        ("shapedirs", lambda a: a[..., :5], "shapedirs"),
        ("f", lambda a: a + 1, "vertex indices from 1 to"),
        ("kintree_table", lambda a: a[:, ::-1], "'kintree_table' has the parent joints"),
        ("J_regressor", lambda a: np.array({}), "Object arrays"),
    ],
)
def test_invalid_array_is_rejected_with_its_cause(key, corrupt, message, second_model, tmp_path):
    arrays = build_smpl_arrays(second_model)
    (tmp_path / "model.npz").write_bytes(encode_npz(arrays | {key: corrupt(arrays[key])}))
    with pytest.raises(PolarrigError, match=message):
        load_body_model(tmp_path / "model.npz")


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.npz", b"", "not an .npz"),
        ("a.npz", encode_npz({"poses": np.zeros(3)}), "no 'v_template'"),
        ("a.pkl", pickle.dumps([1, 2]), "no 'v_template'"),
        ("a.pkl", b"<html>Please log in</html>", "not a pickle"),
    ],
)
def test_non_model_file_is_rejected(name, contents, message, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(PolarrigError, match=message):
        load_body_model(tmp_path / name)


def test_pickle_cannot_execute_code(tmp_path):
    (tmp_path / "a.pkl").write_bytes(f"cos\nmkdir\n(V{tmp_path.as_posix()}/ran\ntR.".encode())
    with pytest.raises(PolarrigError, match="would run code"):
        load_body_model(tmp_path / "a.pkl")
    assert not (tmp_path / "ran").exists()


def test_bundled_mesh_is_closed_and_outward_facing():
    model = load_body_model()
    assert model.name == BUNDLED_NAME
    edges = set(map(tuple, model.faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2).tolist()))
    assert len(edges) == model.faces.size
    assert edges == {(b, a) for a, b in edges}
    assert len(model.template) - len(edges) // 2 + len(model.faces) == 2
    assert (
        compute_vertex_normals(model.template, model.faces)[model.template[:, 1].argmax(), 1] > 0.9
    )
    assert np.count_nonzero(model.skin_weights, axis=1).max() == 4


def test_bundled_bodies_are_symmetric_adults_in_a_t_pose():
    model = load_body_model()
    bodies = [model.with_shape(betas) for betas in np.random.default_rng(0).normal(size=(200, 10))]
    heights = [np.ptp(body.vertices[:, 1]) for body in bodies]
    np.testing.assert_allclose(np.percentile(heights, [2, 98]), [1.52, 1.9], atol=0.04)
    for body in bodies:
        joints = body.joints
        np.testing.assert_allclose(
            joints[get_mirror_permutation(SmplJoint)] * (-1, 1, 1), joints, atol=1e-6
        )
        arm = joints[
            [
                SmplJoint.LEFT_SHOULDER,
                SmplJoint.LEFT_ELBOW,
                SmplJoint.LEFT_WRIST,
                SmplJoint.LEFT_HAND,
            ]
        ]
        assert (np.diff(arm[:, 0]) > 0.06).all()
        assert np.ptp(arm[:, 1:], axis=0).max() < 0.008
        assert joints[SmplJoint.LEFT_FOOT, 2] - joints[SmplJoint.LEFT_ANKLE, 2] > 0.08
