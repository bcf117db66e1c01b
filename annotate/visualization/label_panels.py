"""The panels that show a polarization image with its labels, for `show` and the report."""

from collections.abc import Sequence

import cv2
import numpy as np

from annotate.reconstruction.body_cloud import BodyPointCloud
from annotate.reconstruction.cloud_alignment import SurfaceObservation
from annotate.reconstruction.masks import render_silhouette
from annotate.reconstruction.occlusion import erase_other_people, remove_hidden_pixels
from annotate.reconstruction.surface_labels import SurfaceLabeller
from annotate.reconstruction.world import find_take_floor
from annotate.storage.takes import LoadedTake
from annotate.visualization.overlay import compute_crop_box, draw_body, pose_body_at_time
from fitting.model.body import PosedBody, ShapedBody
from fitting.model.motion import Motion
from polarrig.geometry.camera import Camera
from polarrig.geometry.patch import ImagePatch
from polarrig.polarization import calibrated
from polarrig.utils.arrays import FloatArray
from polarrig.visualization.panels import Panel, build_normal_panel, build_polarization_panels
from polarrig.visualization.skeleton import draw_skeleton

_SKELETON_BGR = (40, 140, 255)


def build_label_panels(
    camera: Camera,
    channels: FloatArray,
    normals: ImagePatch,
    mask: ImagePatch,
    body: PosedBody | FloatArray,
) -> list[Panel]:
    """Return the intensity, DoLP, AoLP, normals, mask and body, cropped around the subject.

    Args:
        camera: The polarization camera.
        channels: Its calibrated image, shape (height, width, 4).
        normals: The normal labels, in the camera's frame.
        mask: The body's silhouette.
        body: The body in the world, or only its joints, shape (24, 3), if its model is unknown.
    """
    joints = body.joints if isinstance(body, PosedBody) else body
    box = compute_crop_box(camera, joints)
    panels = build_polarization_panels(ImagePatch(channels).extract_region(*box))
    crop_camera, overlay = camera.with_crop(*box), panels[0].image.copy()
    if isinstance(body, PosedBody):
        draw_body(overlay, crop_camera, body)
    draw_skeleton(overlay, crop_camera.project(joints), _SKELETON_BGR)
    mask_image = cv2.cvtColor(mask.extract_region(*box) * np.uint8(255), cv2.COLOR_GRAY2BGR)
    return [
        *panels,
        build_normal_panel(normals.extract_region(*box)),
        Panel("Mask", mask_image),
        Panel("Body" if isinstance(body, PosedBody) else "Joints", overlay),
    ]


def build_take_panels(
    take: LoadedTake, camera: Camera, people: Sequence[tuple[ShapedBody, Motion]], frame: int
) -> list[Panel]:
    """Compute one frame's labels from a take's recordings, and return `build_label_panels`.

    Args:
        take: The take.
        camera: One of its polarization cameras.
        people: The shape and all frames of the subject, and then of anybody who may hide them.
            An unlabelled frame is NaN.
        frame: The frame's index. If it has no label, only the polarization panels are returned,
            and if it has no image, none.
    """
    frames = np.array([frame])
    if not (image := take.image(camera.name, frame)):
        return []
    channels = calibrated(image.pixels, camera.polarimetry)
    if np.isnan(people[0][1].translations[frame]).any():
        return build_polarization_panels(channels)

    def pose_people(view: Camera) -> list[PosedBody]:
        time_s = take.get_times_s(frames, view.name)
        return [body for each in people if (body := pose_body_at_time(*each, frame, time_s))]

    body, *others = pose_people(camera)
    floor, clouds = find_take_floor(take, frames, body.joints[None]), {}
    for view in take.get_cameras("depth"):
        if depth := take.image(view.name, frame):
            exposed, *exposed_others = pose_people(view)
            depth_m = erase_other_people(view, view.depth_m(depth.pixels), exposed, exposed_others)
            clouds[view] = BodyPointCloud.from_depth_image(view, depth_m, floor, exposed, body)
    surface = SurfaceObservation(body, clouds, floor)
    _, normals = SurfaceLabeller.from_samples(camera, [(surface, channels)]).compute_labels(surface)
    patches = normals, render_silhouette(camera, body.vertices, body.shaped.model)
    normals, mask = (remove_hidden_pixels(camera, patch, body, others) for patch in patches)
    return build_label_panels(camera, channels, normals, mask, body)
