"""The `gltf` format: a take's body as a skinned and animated mesh."""

import numpy as np
import pygltflib as gltf
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from annotate.export.armature import (
    JOINT_NAMES,
    compute_bone_vectors,
    compute_joint_offsets,
    get_children,
)
from annotate.export.exporter import PerTakeExporter
from annotate.export.motion import UprightMotion
from annotate.export.take import ExportTake
from fitting.model.body import JOINT_COUNT, ShapedBody
from fitting.model.motion import Motion
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.skeleton import SMPL_PARENTS, SmplJoint
from polarrig.utils.files import write_atomically

_COMPONENT_TYPES = {"f4": gltf.FLOAT, "u4": gltf.UNSIGNED_INT, "u1": gltf.UNSIGNED_BYTE}
_ACCESSOR_TYPES = {(): gltf.SCALAR, (3,): gltf.VEC3, (4,): gltf.VEC4, (4, 4): gltf.MAT4}
_JOINTS_PER_SET = 4
_BASE_COLOR = [0.55, 0.65, 0.8, 1]


class GltfExporter(PerTakeExporter):
    """Writes `<take>.glb`, in metres with Y up. A discarded frame has no keyframe."""

    suffix = ".glb"
    uses_local_workers = False

    def write_take(self, take: ExportTake) -> None:
        upright, labels = UprightMotion.from_take(take), take.labels
        builder = _GltfBuilder(upright.body)
        builder.add_armature()
        builder.add_mesh()
        if len(upright.motion):
            builder.add_animation(take.name, upright.motion)
        builder.document.scenes[0].extras = {
            "body_model": labels.body_model,
            "body_model_digest": labels.body_model_digest,
            "discarded_frames": np.flatnonzero(~labels.labelled).tolist(),
        }
        with write_atomically(self.get_output_path(take.state)) as temporary_path:
            temporary_path.write_bytes(builder.encode_glb())


class _GltfBuilder:
    """Builds a document whose first 24 nodes are the joints, in SMPL's order."""

    def __init__(self, body: ShapedBody) -> None:
        self.document = gltf.GLTF2(scene=0, scenes=[gltf.Scene()])
        self._body = body
        self._buffer = bytearray()
        # Blender draws a bone along its node's Y axis, whereas SMPL's joints have the body's axes.
        vectors = compute_bone_vectors(body)
        rotations = [Rotation.align_vectors(vector, (0, 1, 0))[0] for vector in vectors]
        self._body_from_bone = Rotation.concatenate(rotations)
        parent_rotations = [Rotation.identity(), *(rotations[index] for index in SMPL_PARENTS[1:])]
        self._parent_from_body = Rotation.concatenate(parent_rotations).inv()

    def add_armature(self) -> None:
        """Add the joints in the rest pose, and the skin that binds a mesh to them."""
        joints, nodes = self._body.joints, self.document.nodes
        offsets = self._parent_from_body.apply(compute_joint_offsets(self._body))
        offsets[SmplJoint.PELVIS] = joints[SmplJoint.PELVIS]
        quaternions = (self._parent_from_body * self._body_from_bone).as_quat().tolist()
        for joint, name in enumerate(JOINT_NAMES):
            transform = {"translation": offsets[joint].tolist(), "rotation": quaternions[joint]}
            nodes.append(gltf.Node(name=name, children=get_children(joint), **transform))
        self._add_root_node(gltf.Node(name="Armature", children=[0]))

        bone_from_body = np.tile(np.eye(4), (JOINT_COUNT, 1, 1))
        bone_from_body[:, :3, :3] = self._body_from_bone.inv().as_matrix()
        bone_from_body[:, :3, 3] = self._body_from_bone.inv().apply(-joints)
        matrices = self._add_accessor(bone_from_body.mT)  # glTF's matrices are column-major.
        self.document.skins.append(
            gltf.Skin(name="Armature", joints=[*range(JOINT_COUNT)], inverseBindMatrices=matrices)
        )

    def add_mesh(self) -> None:
        """Add the body's surface in the rest pose, with all of its skinning weights."""
        vertices, model = self._body.vertices, self._body.model
        arrays = {"POSITION": vertices, "NORMAL": compute_vertex_normals(vertices, model.faces)}
        attributes = {
            name: self._add_accessor(values, target=gltf.ARRAY_BUFFER)
            for name, values in arrays.items()
        }
        weights = model.skin_weights.clip(0)
        joints = np.argsort(-weights, axis=1, kind="stable")
        weights = np.take_along_axis(weights / weights.sum(1, keepdims=True), joints, axis=1)
        joints[weights == 0] = 0
        for index, start in enumerate(range(0, weights.any(0).sum(), _JOINTS_PER_SET)):
            for name, values, dtype in (("JOINTS", joints, "u1"), ("WEIGHTS", weights, "f4")):
                columns = values[:, start : start + _JOINTS_PER_SET]
                attributes[f"{name}_{index}"] = self._add_accessor(
                    columns, dtype, gltf.ARRAY_BUFFER
                )
        indices = self._add_accessor(model.faces.ravel(), "u4", gltf.ELEMENT_ARRAY_BUFFER)
        primitive = gltf.Primitive(
            attributes=gltf.Attributes(**attributes), indices=indices, material=0
        )
        shading = gltf.PbrMetallicRoughness(baseColorFactor=_BASE_COLOR, metallicFactor=0)
        self.document.materials.append(gltf.Material(name="Body", pbrMetallicRoughness=shading))
        self.document.meshes.append(gltf.Mesh(name="Body", primitives=[primitive]))
        self._add_root_node(gltf.Node(name="Body", mesh=0, skin=0))

    def add_animation(self, name: str, motion: Motion) -> None:
        """Add a keyframe for each frame of `motion`."""
        rotations = Rotation.from_rotvec(motion.poses)
        quaternions = (self._parent_from_body * rotations * self._body_from_bone).as_quat()
        # q and -q are one rotation, but some players interpolate a change of sign as a full turn.
        is_flipped = np.vecdot(quaternions[1:], quaternions[:-1]) < 0
        quaternions[1:] *= np.where(is_flipped, -1, 1).cumprod(axis=0)[..., None]
        tracks = [(0, "translation", motion.translations + self._body.joints[SmplJoint.PELVIS])]
        tracks += [(joint, "rotation", quaternions[:, joint]) for joint in range(JOINT_COUNT)]
        animation, times = gltf.Animation(name=name), self._add_accessor(motion.times_s)
        for index, (node, path, values) in enumerate(tracks):
            sampler = gltf.AnimationSampler(input=times, output=self._add_accessor(values))
            target = gltf.AnimationChannelTarget(node=node, path=path)
            animation.samplers.append(sampler)
            animation.channels.append(gltf.AnimationChannel(sampler=index, target=target))
        self.document.animations.append(animation)

    def encode_glb(self) -> bytes:
        """Return the document and its arrays as the contents of a binary glTF file."""
        self.document.buffers = [gltf.Buffer(byteLength=len(self._buffer))]
        self.document.set_binary_blob(bytes(self._buffer))
        return b"".join(self.document.save_to_bytes())

    def _add_root_node(self, node: gltf.Node) -> None:
        self.document.scenes[0].nodes.append(len(self.document.nodes))
        self.document.nodes.append(node)

    def _add_accessor(self, values: NDArray, dtype: str = "f4", target: int | None = None) -> int:
        """Append `values` to the buffer as `dtype`, and return the index of their accessor."""
        values, index = values.astype(f"<{dtype}"), len(self.document.accessors)
        self.document.bufferViews.append(
            gltf.BufferView(
                buffer=0, byteOffset=len(self._buffer), byteLength=values.nbytes, target=target
            )
        )
        self.document.accessors.append(
            gltf.Accessor(
                bufferView=index,
                componentType=_COMPONENT_TYPES[dtype],
                type=_ACCESSOR_TYPES[values.shape[1:]],
                count=len(values),
                min=values.min(0).ravel().tolist(),
                max=values.max(0).ravel().tolist(),
            )
        )
        self._buffer += values.tobytes()
        return index
