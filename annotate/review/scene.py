"""The 3D view: the body, each Kinect's point cloud, and a drag handle on the selected joint."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import viser
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from annotate.labels import Labels, get_labels_path
from annotate.pipeline.stages.body_shape import load_subject_model
from annotate.pipeline.stages.frame_fit import TakeAnnotator
from annotate.reconstruction.cloud import sample_person_points
from annotate.reconstruction.world import find_floor_and_up
from annotate.storage.takes import LoadedTake, TakeHandle
from annotate.visualization.closeups import Closeup, render_closeups
from annotate.visualization.overlay import pose_body_at_time
from fitting.model.body import JOINT_COUNT, PosedBody
from fitting.model.motion import Motion
from polarrig.geometry.camera import Rig
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray

VIEW_COLORS = ((255, 176, 59), (94, 214, 138), (240, 120, 200), (250, 240, 110), (170, 150, 255))
"""The RGB color of each color camera and of its paired depth camera's cloud, used cyclically."""

_CLOSEUP_HEIGHT_PX = 480
_POINTS_PER_CLOUD = 2000
_CLOUD_MARGIN_M = 0.5
"""Much wider than the fit's margin, so that a wrongly fitted limb's points are shown."""
_BODY_RGB, _REJECTED_RGB = (130, 200, 255), (235, 90, 90)


@dataclass(frozen=True, eq=False)
class FrameVisualization:
    """Everything that the review page draws for one frame."""

    closeups: list[Closeup]
    posed_body: PosedBody | None
    clouds: dict[int, FloatArray]
    """Each depth camera's world points, by the index of its paired color camera."""
    up: FloatArray
    """The world's unit up vector."""

    @classmethod
    def from_fits(cls, annotator: TakeAnnotator, fits: dict[str, FloatArray], frame: int) -> Self:
        """Render one frame of `fits`, which `annotator.load_corrected_fits` returned."""
        handle, take = annotator.handle, annotator.handle.loaded
        body = load_subject_model(handle.study, handle.subject).with_shape(annotator.shape.betas)
        times_s = take.get_times_s(np.arange(len(take)))
        motion = Motion(times_s, fits["poses"], fits["translations"])
        posed_body = pose_body_at_time(body, motion, frame, times_s[[frame]])
        floor, up = _get_floor_and_up(handle)
        clouds = _sample_clouds(take, frame, posed_body.joints, floor) if posed_body else {}
        closeups = render_closeups(handle, body, motion, frame, _CLOSEUP_HEIGHT_PX)
        return cls(closeups, posed_body, clouds, up)


@lru_cache(maxsize=16)
def _get_floor_and_up(handle: TakeHandle) -> tuple[FloatArray | None, FloatArray]:
    """Cached, so that the view does not rotate between frames or after an edit."""
    labels = Labels.load(get_labels_path(handle.study, handle.name))
    return find_floor_and_up(handle.loaded, labels.joints)


def _sample_clouds(
    take: LoadedTake, frame: int, joints: FloatArray, floor: FloatArray | None
) -> dict[int, FloatArray]:
    view_indices, depths_m = {}, {}
    for index, color_camera in enumerate(take.get_cameras("color")):
        camera = take.rig.find_paired_camera(color_camera)
        if camera and (decoded := take.image(camera.name, frame)):
            view_indices[camera], depths_m[camera] = index, camera.depth_m(decoded.pixels)
    clouds = {}
    for camera, depth_m in depths_m.items():
        samples = sample_person_points(
            camera, depth_m, joints, floor, _CLOUD_MARGIN_M, _POINTS_PER_CLOUD, seed=0
        )
        clouds[view_indices[camera]] = samples[0]
    return clouds


class ViewerScene:
    """The viser nodes of the 3D view.

    All nodes are children of the calibration's world frame, which is moved to center the subject.
    """

    def __init__(self, server: viser.ViserServer) -> None:
        scene, placeholder = server.scene, np.zeros((1, 3), np.float32)
        server.initial_camera.position, server.initial_camera.look_at = (0, -3.4, 0.5), (0, 0, 0.1)
        server.initial_camera.fov = 0.8
        scene.configure_default_lights(cast_shadow=False)
        scene.configure_environment_map(None)  # A map doubles the rendering time without a GPU.
        scene.add_light_hemisphere("/sky", intensity=1.5)
        self._world = scene.add_frame("/world", show_axes=False)
        self._cloud = scene.add_point_cloud(
            "/world/cloud", placeholder, (0, 0, 0), point_size=0.004, precision="float32"
        )
        self._body = scene.add_mesh_simple(
            "/world/body", placeholder, np.zeros((1, 3), np.uint32), opacity=0.7, cast_shadow=False
        )
        octahedron = 0.025 * np.r_[np.eye(3), -np.eye(3)]
        self.joint_markers = scene.add_batched_meshes_simple(
            "/world/joints",
            octahedron,
            ConvexHull(octahedron).simplices,
            np.tile([1.0, 0, 0, 0], (JOINT_COUNT, 1)),
            np.zeros((JOINT_COUNT, 3)),
            batched_colors=(255, 40, 70),
            side="double",
            cast_shadow=False,
        )
        self.drag_handle = scene.add_transform_controls(
            "/world/handle", 0.25, disable_rotations=True, depth_test=False, visible=False
        )

    def show_frame(
        self,
        visualization: FrameVisualization,
        rig: Rig,
        joint: SmplJoint | None,
        *,
        rejected: bool,
        recenter: bool = True,
    ) -> None:
        """Show a frame, with the drag handle on `joint`, and the body in red if `rejected`.

        Without `recenter`, the world stays where it is, so that the body moves through it.
        """
        body, clouds = visualization.posed_body, visualization.clouds
        self._body.visible = self.joint_markers.visible = body is not None
        self.drag_handle.visible = body is not None and joint is not None
        self._cloud.visible = bool(clouds)
        if body is None:
            return
        viewer_from_world = _compute_upright_rotation(rig, visualization.up)
        self._world.wxyz = viewer_from_world.as_quat(scalar_first=True)
        if recenter:
            self._world.position = -viewer_from_world.apply(body.joints[SmplJoint.PELVIS])
        self._body.vertices = body.vertices.astype(np.float32)
        self._body.faces = body.shaped.model.faces.astype(np.uint32)
        self._body.color = _REJECTED_RGB if rejected else _BODY_RGB
        self.joint_markers.batched_positions = body.joints.astype(np.float32)
        if joint is not None:
            self.drag_handle.position = body.joints[joint]
        if clouds:
            colors = [VIEW_COLORS[index % len(VIEW_COLORS)] for index in clouds]
            counts = [len(points) for points in clouds.values()]
            self._cloud.points = np.concatenate([*clouds.values()]).astype(np.float32)
            self._cloud.colors = np.repeat(np.array(colors, np.uint8), counts, axis=0)


def _compute_upright_rotation(rig: Rig, up: FloatArray) -> Rotation:
    """Return the rotation that maps up to z, and the first camera's optical axis towards y."""
    forward = rig.cameras[0].world_from_camera[:3, 2]
    return Rotation.align_vectors([(0, 0, 1), (0, 1, 0)], [up, forward], [np.inf, 1])[0]
