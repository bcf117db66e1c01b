"""Load and save body models: the bundled model, and the published SMPL, SMPL+H and SMPL-X."""

import hashlib
import logging
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fitting.model.body import BETA_COUNT, JOINT_COUNT, POSE_FEATURE_COUNT, BodyModel
from fitting.model.families import MODEL_FAMILIES, SHARED_JOINT_COUNT, SMPL, ModelFamily
from polarrig.errors import PolarrigError
from polarrig.io.npz import read_npz
from polarrig.io.pickles import MAX_PICKLE_BYTES, load_pickle
from polarrig.skeleton import SMPL_PARENTS
from polarrig.utils.arrays import FloatArray
from polarrig.utils.files import write_atomically

logger = logging.getLogger(__name__)

BUNDLED_NAME = "polarrig-open-1"
BUNDLED_PATH = Path(__file__).parent / "data" / "body_model.npz"

_REQUIRED_KEYS = ("v_template", "shapedirs", "J_regressor", "weights", "f")
_ALL_KEYS = (*_REQUIRED_KEYS, "posedirs", "kintree_table")
_GENDER_TOKENS = {"female": {"f", "female"}, "male": {"m", "male"}, "neutral": {"neutral"}}
_MIN_HEIGHT_M, _MAX_HEIGHT_M = 0.5, 2.5
_WEIGHT_SUM_TOLERANCE = 0.02
_REMEDY = "Pass an SMPL file such as SMPL_NEUTRAL.pkl, or omit the path to use the bundled model."


def load_body_model(path: Path | str | None = None, gender: str = "neutral") -> BodyModel:
    """Load a body model. A file is cached until its modification time changes.

    Args:
        path: An SMPL, SMPL+H or SMPL-X file (`.pkl` or `.npz`), a directory of such files, or
            None for the bundled model.
        gender: "female", "male" or "neutral". It selects the file if `path` is a directory.

    Raises:
        PolarrigError: If `gender` is unknown, if `path` does not exist or is not an SMPL model, or
            if it is a directory with no model, or with different models, for `gender`.
    """
    if gender not in _GENDER_TOKENS:
        raise PolarrigError(f"Unknown gender {gender!r}; expected one of {list(_GENDER_TOKENS)}.")
    model_path = BUNDLED_PATH if path is None else Path(path).expanduser().resolve()
    if model_path.is_dir():
        model_path = _find_model_file(model_path, gender)
    if not model_path.is_file():
        raise PolarrigError(f"There is no body model at {path}. {_REMEDY}")
    if model_path.suffix.lower() == ".zip":
        raise PolarrigError(f"{path} is an archive. Extract it, and pass the extracted directory.")
    return _read_model_file(model_path, model_path.stat().st_mtime_ns)


def save_smpl_npz(model: BodyModel, path: Path) -> None:
    """Write `model` to `path` atomically, as an `.npz` file with SMPL's keys.

    `smplx.SMPL` accepts the arrays as its `data_struct`.
    """
    zero_pose_dirs = np.zeros((*model.template.shape, POSE_FEATURE_COUNT), np.float32)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(
            file,
            v_template=model.template,
            shapedirs=model.shape_dirs,
            posedirs=zero_pose_dirs if model.pose_dirs is None else model.pose_dirs,
            J_regressor=model.joint_regressor,
            weights=model.skin_weights,
            f=model.faces.astype(np.uint32),
            kintree_table=np.array([SMPL_PARENTS, np.arange(JOINT_COUNT)]).astype(np.uint32),
        )


def build_body_model(name: str, smpl_arrays: Mapping[str, Any]) -> BodyModel:
    """Validate arrays under SMPL's keys, and build a model with their first 10 betas.

    SMPL+H and SMPL-X are reduced to SMPL's 24 joints, with the fingers and the face at rest.

    Raises:
        ValueError: If an array is missing or is not valid for an SMPL model.
    """
    for key in _REQUIRED_KEYS:
        if not isinstance(smpl_arrays, Mapping) or key not in smpl_arrays:
            raise ValueError(f"it has no {key!r} array")
    arrays = {key: _convert_to_dense(smpl_arrays[key]) for key in _ALL_KEYS if key in smpl_arrays}
    arrays["shapedirs"] = np.atleast_3d(arrays["shapedirs"])[..., :BETA_COUNT]
    family = _identify_family(arrays)
    _validate_shapes(arrays, family)
    _validate_values(arrays, family)
    if family != SMPL:
        arrays = _reduce_to_smpl_joints(arrays, family)
    template, shape_dirs, joint_regressor, skin_weights, faces = (
        arrays[key].astype(np.int64 if key == "f" else float, order="C") for key in _REQUIRED_KEYS
    )
    has_pose_dirs = np.any(arrays.get("posedirs", 0))
    pose_dirs = arrays["posedirs"].astype(np.float32, order="C") if has_pose_dirs else None
    # Hashing in single precision gives a model the same digest in every file layout.
    hashed = (template, shape_dirs, joint_regressor, skin_weights, pose_dirs, faces)
    contents = b"".join(array.astype("<f4").tobytes() for array in hashed if array is not None)
    digest = hashlib.sha256(contents).hexdigest()[:16]
    return BodyModel(
        name, digest, template, shape_dirs, pose_dirs, joint_regressor, skin_weights, faces, family
    )


def _identify_family(arrays: dict[str, FloatArray]) -> ModelFamily:
    joint_count = np.atleast_2d(arrays["weights"]).shape[1]
    for family in MODEL_FAMILIES:
        if family.joint_count == joint_count:
            return family
    raise ValueError(
        f"it has {joint_count} joints; expected 24 for SMPL, 52 for SMPL+H or 55 for SMPL-X"
    )


def _reduce_to_smpl_joints(
    arrays: dict[str, FloatArray], family: ModelFamily
) -> dict[str, FloatArray]:
    """Return the arrays of a model with 24 joints and the same surface in every body pose.

    A joint at rest moves with its parent, which takes over its skinning weights. The two hand
    joints therefore move no vertex.
    """
    ancestors = np.arange(family.joint_count)
    for joint, parent in enumerate(family.parents):
        if joint >= SHARED_JOINT_COUNT:
            ancestors[joint] = ancestors[parent]
    reduced = {
        "weights": arrays["weights"] @ np.eye(JOINT_COUNT)[ancestors],
        "J_regressor": arrays["J_regressor"][family.smpl_joint_indices],
    }
    if "posedirs" in arrays:
        reduced["posedirs"] = arrays["posedirs"][..., :POSE_FEATURE_COUNT].copy()
        reduced["posedirs"][..., 9 * (SHARED_JOINT_COUNT - 1) :] = 0
    return arrays | reduced


def _get_model_name(path: Path) -> str:
    """Return the file's stem, or `smplh_male` for `male/model.npz`, as AMASS publishes it."""
    if path == BUNDLED_PATH:
        return BUNDLED_NAME
    if path.stem == "model" and path.parent.name in _GENDER_TOKENS:
        return f"smplh_{path.parent.name}"
    return path.stem


def _find_model_file(directory: Path, gender: str) -> Path:
    """Search two levels of subdirectories, because SMPL's archives use `smpl/models`."""
    tokens_by_path = {
        path: set(re.split(r"[^a-z]+", _get_model_name(path).lower()))
        for pattern in ("*", "*/*", "*/*/*")
        for path in directory.glob(pattern)
        if path.suffix.lower() in (".pkl", ".npz") and not path.name.startswith(".")
    }
    ranks = {
        path: _rank_family(tokens)
        for path, tokens in tokens_by_path.items()
        if tokens & _GENDER_TOKENS[gender]
    }
    paths = sorted(path for path, rank in ranks.items() if rank == min(ranks.values()))
    if not paths:
        raise PolarrigError(
            f"{directory} has no {gender} SMPL model. Add SMPL_{gender.upper()}.pkl to it, set the "
            "subject's gender in study.toml, or pass one model file to use for all subjects."
        )
    if len({load_body_model(path).digest for path in paths}) > 1:
        names = ", ".join(str(path.relative_to(directory)) for path in paths)
        raise PolarrigError(
            f"{directory} has different {gender} models ({names}). Keep only one of them there."
        )
    return paths[0]


def _rank_family(name_tokens: set[str]) -> int:
    """Return the index in `MODEL_FAMILIES` that a file's name suggests."""
    names = [family.name for family in MODEL_FAMILIES]
    return max((names.index(token) for token in name_tokens if token in names), default=0)


@lru_cache(maxsize=4)
def _read_model_file(path: Path, _modified_ns: int) -> BodyModel:
    """Read a model. `_modified_ns` serves only as part of the cache key."""
    try:
        if path.suffix.lower() == ".npz":
            smpl_arrays = read_npz(path, _ALL_KEYS)
        else:
            smpl_arrays = load_pickle(path, _CLASS_SUBSTITUTES)
        model = build_body_model(_get_model_name(path), smpl_arrays)
    except (ValueError, TypeError, KeyError) as error:
        raise PolarrigError(f"{path} is not an SMPL body model: {error}. {_REMEDY}") from error
    logger.debug("Loaded body model %s (digest %s) from %s", model.name, model.digest, path)
    return model


def _validate_shapes(arrays: dict[str, FloatArray], family: ModelFamily) -> None:
    """Raise ValueError unless every array has the family's shape and is finite."""
    vertex_count, joint_count = arrays["v_template"].size // 3, family.joint_count
    expected_shapes = {
        "v_template": (vertex_count, 3),
        "shapedirs": (vertex_count, 3, BETA_COUNT),
        "posedirs": (vertex_count, 3, 9 * (joint_count - 1)),
        "J_regressor": (joint_count, vertex_count),
        "weights": (vertex_count, joint_count),
        "f": (arrays["f"].size // 3, 3),
        "kintree_table": (2, joint_count),
    }
    for key, array in arrays.items():
        if array.shape != expected_shapes[key]:
            raise ValueError(f"{key!r} has shape {array.shape}; expected {expected_shapes[key]}")
        if not np.isfinite(array).all():
            raise ValueError(f"{key!r} contains values that are not finite")


def _validate_values(arrays: dict[str, FloatArray], family: ModelFamily) -> None:
    """Raise ValueError unless the faces, kinematic tree, weights and units are valid."""
    vertex_count = len(arrays["v_template"])
    min_index, max_index = arrays["f"].min(), arrays["f"].max()
    if not 0 <= min_index <= max_index < vertex_count:
        raise ValueError(
            f"'f' has vertex indices from {min_index:g} to {max_index:g}; expected 0 to "
            f"{vertex_count - 1}"
        )
    if "kintree_table" in arrays:
        parents = arrays["kintree_table"][0, 1:]
        if (parents != family.parents[1:]).any():
            raise ValueError(
                f"'kintree_table' has the parent joints {[int(parent) for parent in parents]}; "
                f"expected {family.parents[1:].tolist()}"
            )
    for key in ("weights", "J_regressor"):
        sums = arrays[key].sum(1)
        if not np.allclose(sums, 1, atol=_WEIGHT_SUM_TOLERANCE):
            raise ValueError(
                f"the rows of {key!r} sum to between {sums.min():.3g} and {sums.max():.3g}; "
                "each must sum to 1"
            )
    if not _MIN_HEIGHT_M < (height := np.ptp(arrays["v_template"][:, 1])) < _MAX_HEIGHT_M:
        raise ValueError(
            f"'v_template' spans {height:.3g} along Y instead of {_MIN_HEIGHT_M} to "
            f"{_MAX_HEIGHT_M}, so it is not in metres with Y up"
        )


class _PickledState:
    """Receives a pickled object's state, so that the original class is never imported."""

    state: dict[str, Any]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.state = state


class _ChumpyState(_PickledState):
    """The state of a `chumpy` array."""


class _CscState(_PickledState):
    """The state of a SciPy `csc_matrix` or `csc_array`."""


class _CsrState(_PickledState):
    """The state of a SciPy `csr_matrix` or `csr_array`."""


_CLASS_SUBSTITUTES: dict[tuple[str, str], type] = {("chumpy.ch", "Ch"): _ChumpyState} | {
    (f"scipy.sparse.{prefix}{layout}", f"{layout}_{kind}"): substitute
    for layout, substitute in (("csc", _CscState), ("csr", _CsrState))
    for prefix in ("", "_")
    for kind in ("matrix", "array")
}


def _convert_to_dense(value: Any) -> FloatArray:
    """Convert an array or a `_PickledState` to a dense float64 array."""
    state = getattr(value, "state", {})
    if isinstance(value, _ChumpyState):
        value = state["x"]
    elif isinstance(value, _CscState | _CsrState):
        layout = sparse.csc_array if isinstance(value, _CscState) else sparse.csr_array
        matrix = layout((state["data"], state["indices"], state["indptr"]), shape=state["_shape"])
        matrix.check_format()  # SciPy's conversion does not check the indices.
        if 8 * matrix.shape[0] * matrix.shape[1] > MAX_PICKLE_BYTES:
            raise ValueError(f"a sparse matrix of shape {matrix.shape} would expand to over 1 GB")
        value = matrix.toarray()
    return np.asarray(value, float)
