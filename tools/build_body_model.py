"""Build the bundled body model from the CC0 MakeHuman assets in the `anny` package.

    pip install anny==0.6.2 pymeshlab==2025.7.post1
    python tools/build_body_model.py fitting/data/body_model.npz

The script samples adults, puts them in a T-pose, resamples them on a uniform symmetric mesh, and
reduces them to ten principal components. Neither package is needed to use the result.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import anny
import click
import numpy as np
import open3d as o3d
import pymeshlab
import torch
from scipy import sparse
from scipy.optimize import nnls
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu
from scipy.spatial.transform import Rotation

from fitting.model.body import BETA_COUNT, JOINT_COUNT
from polarrig.geometry.mesh import build_adjacency_matrix, compute_vertex_normals
from polarrig.geometry.transforms import normalize_vectors
from polarrig.skeleton import SmplJoint, get_mirror_permutation
from polarrig.utils.arrays import FloatArray, IntArray
from tools.closest_points import build_closest_point_matrix

FLIP_X = np.array([-1.0, 1.0, 1.0])
Y_UP_FROM_Z_UP = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])

# Each of SMPL's central and left joints, as a weighted mean of the heads of MakeHuman's bones.
JOINT_BONE_WEIGHTS = {
    "PELVIS": {"root": 0.65, "spine03": 0.35},
    "SPINE1": {"spine03": 0.9, "spine01": 0.1},
    "SPINE2": {"spine02": 0.6, "spine01": 0.4},
    "SPINE3": {"spine02": 0.5, "spine01": 0.15, "neck01": 0.35},
    "NECK": {"neck01": 0.93, "spine01": 0.07},
    "HEAD": {"neck03": 1.0},
    "LEFT_HIP": {"upperleg01.L": 0.6, "upperleg02.L": 0.22, "root": 0.18},
    "LEFT_KNEE": {"lowerleg01.L": 1.0},
    "LEFT_ANKLE": {"foot.L": 1.0},
    "LEFT_FOOT": {"toe1-1.L": 0.35, "toe3-1.L": 0.5, "foot.L": 0.15},
    "LEFT_COLLAR": {"clavicle.L": 0.25, "shoulder01.L": 0.55, "spine01": 0.2},
    "LEFT_SHOULDER": {"upperarm01.L": 1.0},
    "LEFT_ELBOW": {"lowerarm01.L": 1.0},
    "LEFT_WRIST": {"wrist.L": 1.0},
    "LEFT_HAND": {"finger3-1.L": 0.9, "wrist.L": 0.1},
}
# The MakeHuman bones whose skin weights each joint receives. A bone listed twice is split evenly.
JOINT_BONE_PATTERNS = {
    "PELVIS": "root|pelvis|spine0[45]",
    "SPINE1": "spine0[34]",
    "SPINE2": "spine02",
    "SPINE3": "spine01",
    "NECK": "neck0[12]",
    "HEAD": "neck03|head|eye",
    "HIP": "upperleg",
    "KNEE": "lowerleg",
    "ANKLE": "foot",
    "FOOT": "toe",
    "COLLAR": "clavicle|shoulder",
    "SHOULDER": "upperarm",
    "ELBOW": "lowerarm",
    "WRIST": "wrist|metacarpal|finger1",
    "HAND": "finger[2-5]",
}
# MakeHuman's sliders barely change proportions, so segment lengths also vary by this fraction.
SEGMENT_LENGTH_SIGMA = 0.03
COLLAR_LIFT_RAD = 0.17


@dataclass(frozen=True)
class MakeHumanPopulation:
    """MakeHuman's mesh and rig, with a population of adults in its A-pose."""

    faces: IntArray
    bones: list[str]
    parents: list[int]
    weights: FloatArray
    """Skin weights, shape (vertices, bones)."""
    vertices: FloatArray
    """Shape (people, vertices, 3)."""
    heads: FloatArray
    """The origins of the bones, shape (people, bones, 3)."""
    heights: FloatArray
    """Target statures in metres, shape (people,)."""


def sample_adults(count: int, rng: np.random.Generator) -> MakeHumanPopulation:
    """Sample `count` adults of alternating sex. `count` must be at least 50."""
    model = anny.Anny()
    is_female = np.arange(count) % 2
    height_scores = rng.normal(size=count)
    sliders = {
        "gender": np.abs(is_female - rng.uniform(0, 0.2, count)),
        "age": rng.uniform(0.66, 0.92, count),
        "muscle": rng.beta(3, 3, count),
        "weight": rng.beta(2.2, 1.4, count),
        "height": np.clip(0.4 + 0.06 * height_scores, 0, 1),
        "proportions": rng.uniform(0.2, 0.8, count),
    }
    batches = [
        model(
            phenotype_kwargs={name: torch.tensor(values[rows]) for name, values in sliders.items()}
        )
        for rows in np.array_split(np.arange(count), count // 50)
    ]
    vertices, heads = (
        np.concatenate([batch[key].numpy() for batch in batches]) @ Y_UP_FROM_Z_UP.T
        for key in ("rest_vertices", "rest_bone_heads")
    )
    weights = np.zeros((vertices.shape[1], heads.shape[1]))
    rows = np.arange(len(weights))[:, None]
    np.add.at(weights, (rows, model.vertex_bone_indices.numpy()), model.vertex_bone_weights.numpy())
    heights = np.clip(np.where(is_female, 1.645, 1.775) + 0.068 * height_scores, 1.5, 1.95)
    bones, parents = list(model.bone_labels), list(model.bone_parents)
    return MakeHumanPopulation(
        model.faces.numpy(), bones, parents, weights, vertices, heads, heights
    )


def sample_t_pose_transforms(
    head: dict[str, FloatArray], rng: np.random.Generator
) -> dict[str, FloatArray]:
    """Return linear maps, with random stretches, that take central and left bones to the T-pose.

    `head` holds the bones' origins by name. A bone without a map inherits its parent's.
    """

    def sample_stretch(axis: FloatArray) -> FloatArray:
        direction = normalize_vectors(axis)
        return np.eye(3) + rng.normal(0, SEGMENT_LENGTH_SIGMA) * np.outer(direction, direction)

    def align_with_x_axis(axis: FloatArray, forward: FloatArray) -> FloatArray:
        up = normalize_vectors(np.cross(forward, axis))
        return np.array([normalize_vectors(axis), up, np.cross(normalize_vectors(axis), up)])

    def make_z_rotation(angle: float) -> FloatArray:
        return Rotation.from_rotvec([0, 0, angle]).as_matrix()

    upper_arm, forearm_axis = (
        head["lowerarm01.L"] - head["upperarm01.L"],
        head["wrist.L"] - head["lowerarm01.L"],
    )
    hand, thumb_direction = (
        head["finger3-1.L"] - head["wrist.L"],
        head["finger2-1.L"] - head["finger5-1.L"],
    )
    flexion_direction = np.cross(np.cross(upper_arm, forearm_axis), forearm_axis)
    leg = head["foot.L"] - head["upperleg01.L"]
    leg_rotation = make_z_rotation(0.01 - np.arctan2(leg[0], -leg[1]))
    x, y, _ = np.eye(3)
    forearm_stretch = sample_stretch(x)
    palm = align_with_x_axis(hand, thumb_direction)
    fingers = {
        f"finger{n}-1.L": Rotation.from_rotvec(angle_rad * y).as_matrix() @ palm
        for n, angle_rad in ((2, 0.14), (4, -0.1), (5, -0.24))
    }
    return fingers | {
        "root": sample_stretch(x),
        "spine04": sample_stretch(y),
        "neck01": np.eye(3),
        "clavicle.L": make_z_rotation(COLLAR_LIFT_RAD) @ sample_stretch(x) @ sample_stretch(x),
        "upperarm01.L": sample_stretch(x) @ align_with_x_axis(upper_arm, forearm_axis),
        "lowerarm01.L": forearm_stretch @ align_with_x_axis(forearm_axis, flexion_direction),
        "lowerarm02.L": forearm_stretch
        @ align_with_x_axis(
            forearm_axis, normalize_vectors(flexion_direction) + normalize_vectors(thumb_direction)
        ),
        "wrist.L": palm,
        "upperleg01.L": sample_stretch(y) @ leg_rotation,
        "lowerleg01.L": sample_stretch(y) @ leg_rotation,
        "foot.L": np.eye(3),
    }


def convert_to_t_pose(
    population: MakeHumanPopulation, person: int, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Return a person's vertices and 24 joints, scaled to height, with the origin in the chest."""
    heads = population.heads[person]
    transforms = sample_t_pose_transforms(dict(zip(population.bones, heads, strict=True)), rng)
    transforms |= {
        n[:-1] + "R": m * np.outer(FLIP_X, FLIP_X) for n, m in transforms.items() if n[-1] == "L"
    }
    linear, posed_heads = np.empty((len(heads), 3, 3)), heads.copy()
    for bone, (name, parent) in enumerate(zip(population.bones, population.parents, strict=True)):
        linear[bone] = transforms.get(name, linear[parent])
        if parent >= 0:
            posed_heads[bone] = posed_heads[parent] + linear[parent] @ (heads[bone] - heads[parent])
    blended = (population.weights @ linear.reshape(-1, 9)).reshape(-1, 3, 3)
    vertices = np.einsum("vab,vb->va", blended, population.vertices[person])
    vertices += population.weights @ (posed_heads - np.einsum("jab,jb->ja", linear, heads))

    joints = np.zeros((JOINT_COUNT, 3))
    for name, mixture in JOINT_BONE_WEIGHTS.items():
        position = sum(
            weight * posed_heads[population.bones.index(bone)] for bone, weight in mixture.items()
        )
        joints[SmplJoint[name]] = position
        joints[get_mirror_permutation(SmplJoint)[SmplJoint[name]]] = position * FLIP_X
    scale = population.heights[person] / np.ptp(vertices[:, 1])
    origin = joints[SmplJoint.PELVIS] + np.array([0, 0.13, -0.016]) * np.ptp(vertices[:, 1])
    return (vertices - origin) * scale, (joints - origin) * scale


def merge_skin_weights(population: MakeHumanPopulation) -> FloatArray:
    """Transfer MakeHuman's skin weights to SMPL's joints, shape (vertices, 24)."""
    bone_to_joint = np.zeros((len(population.bones), JOINT_COUNT))
    for joint in SmplJoint:
        side, _, part = joint.name.rpartition("_")
        pattern = f"({JOINT_BONE_PATTERNS[part]}).*{side[:1]}$"
        bone_to_joint[:, joint] = [bool(re.match(pattern, bone)) for bone in population.bones]
    return population.weights @ (bone_to_joint / bone_to_joint.sum(1, keepdims=True))


def find_occluded_vertices(
    vertices: FloatArray, faces: IntArray, min_occluded_fraction: float
) -> IntArray:
    """Find vertices by ambient occlusion: in the mouth, nostrils, eye sockets and between toes."""
    scene = o3d.t.geometry.RaycastingScene()
    scene.add_triangles(vertices.astype(np.float32), faces.astype(np.uint32))
    directions = normalize_vectors(np.random.default_rng(0).normal(size=(1, 200, 3)))
    starts = (vertices + 2e-4 * compute_vertex_normals(vertices, faces))[:, None]
    rays = np.concatenate(np.broadcast_arrays(starts, directions), axis=-1).astype(np.float32)
    occluded = scene.test_occlusions(rays).numpy().mean(1) > min_occluded_fraction
    # Dilating by one ring of neighbours includes the rims of the cavities.
    return np.flatnonzero(build_adjacency_matrix(faces) @ occluded)


def close_cavities(people: FloatArray, faces: IntArray, occluded: IntArray) -> None:
    """Move the `occluded` vertices of `people`, in place, to a membrane over each cavity."""
    adjacency = build_adjacency_matrix(faces)
    laplacian = (sparse.diags_array(adjacency.sum(1)) - adjacency).tocsr()[occluded]
    solver = splu(laplacian[:, occluded].tocsc())
    for vertices in people:
        vertices[occluded] = 0
        vertices[occluded] = solver.solve(-laplacian @ vertices)


def magnify_extremities(
    vertices: FloatArray, joints: FloatArray, weights: FloatArray
) -> FloatArray:
    """Enlarge the head, hands and feet, so that uniform remeshing gives them more vertices."""
    result = vertices.copy()
    for first, second, gain in [
        (SmplJoint.HEAD, SmplJoint.HEAD, 0.7),
        (SmplJoint.LEFT_WRIST, SmplJoint.LEFT_HAND, 1.2),
        (SmplJoint.LEFT_ANKLE, SmplJoint.LEFT_FOOT, 0.3),
    ]:
        weight = weights[:, list({first, second})].sum(1, keepdims=True)
        result += gain * weight * (vertices - joints[first])
    return result


def remesh_isotropically(
    vertices: FloatArray, faces: IntArray, edge_m: float
) -> tuple[FloatArray, IntArray]:
    """Return the vertices and faces of a uniform mesh with edges of about `edge_m`."""
    meshes = pymeshlab.MeshSet()
    meshes.add_mesh(pymeshlab.Mesh(vertices, faces))
    meshes.meshing_remove_unreferenced_vertices()
    meshes.meshing_isotropic_explicit_remeshing(
        iterations=15,
        targetlen=pymeshlab.PureValue(edge_m),
        featuredeg=180,
        maxsurfdist=pymeshlab.PureValue(edge_m / 8),
    )
    return meshes.current_mesh().vertex_matrix(), meshes.current_mesh().face_matrix()


def mirror_half_mesh(faces: IntArray) -> tuple[IntArray, IntArray, IntArray]:
    """Complete a left half. Return all faces, and each vertex's source index and mirror index."""
    edges = np.sort(faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2), axis=1)
    edges, face_counts = np.unique(edges, axis=0, return_counts=True)
    count = faces.max() + 1
    off_midline = np.setdiff1d(np.arange(count), edges[face_counts == 1])
    source_indices = np.concatenate([np.arange(count), off_midline])
    mirror_indices = source_indices.copy()
    mirror_indices[off_midline] = count + np.arange(len(off_midline))
    return np.concatenate([faces, mirror_indices[faces[:, ::-1]]]), source_indices, mirror_indices


def smooth_and_prune_weights(
    weights: FloatArray, faces: IntArray, mirror_indices: IntArray
) -> FloatArray:
    """Return smoothed, symmetric skin weights with at most four joints for each vertex."""
    adjacency = build_adjacency_matrix(faces)
    for _ in range(2):
        weights = (weights + adjacency @ weights / adjacency.sum(1)[:, None]) / 2
    weights = (weights + weights[mirror_indices][:, get_mirror_permutation(SmplJoint)]) / 2
    weights = np.where(weights > np.sort(weights)[:, [-5]] + 2e-3, weights, 0)
    return weights / weights.sum(1, keepdims=True)


def fit_joint_regressor(
    vertex_modes: FloatArray, joint_modes: FloatArray, mirror_indices: IntArray
) -> FloatArray:
    """Fit convex weights of nearby vertices that give each joint in the mean and all modes."""
    regressor = np.zeros((JOINT_COUNT, len(mirror_indices)))
    for joint in SmplJoint:
        offsets = vertex_modes - joint_modes[:, [joint]]
        distances = np.linalg.norm(offsets[0], axis=1)
        nearest = np.argsort(distances)[:700]
        residuals = offsets[:, nearest].transpose(0, 2, 1).reshape(-1, len(nearest))
        residuals[:3] *= 10
        system = np.vstack([np.ones(len(nearest)), residuals, 0.02 * np.diag(distances[nearest])])
        weights = nnls(system, np.eye(len(system))[0], maxiter=20_000)[0]
        regressor[joint, nearest] = weights / weights.sum()
    return (regressor + regressor[get_mirror_permutation(SmplJoint)][:, mirror_indices]) / 2


def build_smpl_arrays(people_count: int, edge_m: float, seed: int) -> dict[str, FloatArray]:
    """Build the model from `people_count` adults, and return its arrays under SMPL's keys."""
    rng = np.random.default_rng(seed)
    population = sample_adults(people_count, rng)
    posed = [convert_to_t_pose(population, person, rng) for person in range(people_count)]
    people, joints = (np.array(part) for part in zip(*posed, strict=True))
    weights = merge_skin_weights(population)

    components = connected_components(build_adjacency_matrix(population.faces))[1]
    # The smaller components are the eyeballs and the tongue.
    is_skin = components == np.bincount(components).argmax()
    occluded = find_occluded_vertices(people.mean(0), population.faces, 0.85)
    close_cavities(people, population.faces, occluded[is_skin[occluded]])
    is_left = population.vertices[0, population.faces, 0].mean(1) > 0
    left_faces = population.faces[is_left & is_skin[population.faces[:, 0]]]

    magnified = magnify_extremities(people.mean(0), joints.mean(0), weights)
    half_vertices, half_faces = remesh_isotropically(magnified, left_faces, edge_m)
    faces, source_indices, mirror_indices = mirror_half_mesh(half_faces)
    resample = build_closest_point_matrix(magnified, left_faces, half_vertices)[source_indices]
    is_right = np.arange(len(mirror_indices)) >= len(half_vertices)
    people = np.array([resample @ vertices for vertices in people])
    people[..., 0] *= np.sign(
        mirror_indices - np.arange(len(mirror_indices))
    )  # Left 1, midline 0, right -1.
    weights = resample @ weights
    weights[is_right] = weights[is_right][:, get_mirror_permutation(SmplJoint)]
    # The remesher smooths the lips away, but not on the midline, where they would leave a pit.
    pit_vertices = find_occluded_vertices(people.mean(0), faces, 0.6)
    pit_vertices = pit_vertices[
        (mirror_indices[pit_vertices] == pit_vertices)
        & (weights[pit_vertices, SmplJoint.HEAD] > 0.5)
    ]
    close_cavities(people, faces, pit_vertices)

    template = people.mean(0)
    scores, singular_values, _ = np.linalg.svd((people - template).reshape(people_count, -1), False)
    explained_fraction = (
        np.square(singular_values[:BETA_COUNT]).sum() / np.square(singular_values).sum()
    )
    print(f"{BETA_COUNT} modes explain {explained_fraction:.2%} of the variance")
    scores = scores[:, :BETA_COUNT] * np.sign(population.heights @ scores[:, :BETA_COUNT])
    mixtures = np.vstack([np.ones(people_count) / people_count, scores.T / people_count**0.5])
    vertex_modes, joint_modes = (np.tensordot(mixtures, x, 1) for x in (people, joints))
    return {
        "v_template": template.astype(np.float32),
        "shapedirs": vertex_modes[1:].transpose(1, 2, 0).astype(np.float16),
        "J_regressor": fit_joint_regressor(vertex_modes, joint_modes, mirror_indices).astype(
            np.float32
        ),
        "weights": smooth_and_prune_weights(weights, faces, mirror_indices).astype(np.float32),
        "f": faces.astype(np.uint16),
    }


@click.command(help=__doc__)
@click.argument("output_path", type=click.Path(path_type=Path))
@click.option("--people", default=500, help="Adults to sample.")
@click.option("--edge-mm", default=20.0, help="Edge length of the mesh on the trunk and limbs.")
@click.option("--seed", default=0)
def main(output_path: Path, people: int, edge_mm: float, seed: int) -> None:
    arrays = build_smpl_arrays(people, edge_mm / 1000, seed)
    np.savez_compressed(output_path, version=1, **arrays)
    print(f"{output_path}: {len(arrays['v_template'])} vertices")


if __name__ == "__main__":
    main()
