"""The files that `predict` writes for one image."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from polarrig.geometry.camera import Camera
from polarrig.io.ply import write_ply
from polarrig.io.png import encode_png
from polarrig.utils.arrays import FloatArray, ImageArray
from polarrig.utils.files import write_atomically, write_text
from polarrig.visualization.colormaps import render_normals
from sfp_models.datasets import crops
from sfp_models.inference.people import PersonEstimate
from sfp_models.inference.predictor import Predictor
from sfp_models.inference.source_image import SourceImage
from sfp_models.integration.refinement import BodyMesh
from sfp_models.visualization import render_mesh_overlay

OVERVIEW_FILE = "picture.png"

_PANEL_SIDE_PX = 512
_SIDE_VIEW_YAW_DEG = 60
_PERSON_FILE_PATTERN = re.compile(r"body(_\d+)?\.json|(body|clothed)(_\d+)?\.ply")


def write_results(
    directory: Path, predictor: Predictor, image: SourceImage, people: Sequence[PersonEstimate]
) -> float:
    """Write the normals, bodies and visualizations, and return the people's fraction of the pixels.

    The first person's files have no number, and the others' are numbered from 2.
    """
    # Files from an earlier prediction would be mistaken for this one's.
    for path in directory.glob("*"):
        if _PERSON_FILE_PATTERN.fullmatch(path.name):
            path.unlink()
    camera = image.camera
    normals, normal_image, pixel_count = _compose_normals(people, camera)
    rows = []
    for number, person in enumerate(people, start=1):
        suffix, body = f"_{number}" * (number > 1), person.body
        meshes = {
            "body": BodyMesh(body.posed_body.vertices, body.model.faces),
            "clothed": predictor.estimate_clothed_mesh(person.normals, body),
        }
        write_text(directory / f"body{suffix}.json", json.dumps(_serialize_person(person, camera)))
        for name, mesh in meshes.items():
            write_ply(directory / f"{name}{suffix}.ply", mesh.vertices, mesh.faces)
        panels = _render_panels(image, normal_image, person.normals.crop_camera, [*meshes.values()])
        rows.append(np.hstack(list(panels)))
    if not people:
        crop_camera = crops.make_center_crop(camera, _PANEL_SIDE_PX, enclose_image=True)
        rows.append(np.hstack(list(_render_panels(image, normal_image, crop_camera, []))))

    with write_atomically(directory / "normal.npy") as temporary_path:
        np.save(temporary_path, normals)
    for name, rendering in (("normal.png", normal_image), (OVERVIEW_FILE, np.vstack(rows))):
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(encode_png(rendering))
    return pixel_count / normals[..., 0].size


def _compose_normals(
    people: Sequence[PersonEstimate], camera: Camera
) -> tuple[FloatArray, ImageArray, int]:
    """Return everybody's normals in PHSPD's sign, their rendering, and their pixel count."""
    normals = np.zeros((*camera.size[::-1], 3), np.float32)
    rendering, pixel_count = np.zeros(normals.shape, np.uint8), 0
    for person in people:
        left, top, width, height = person.normals.find_image_box(camera)
        box = np.s_[top : top + height, left : left + width]
        box_normals, mask = person.normals.warp_to_image(camera.with_crop(left, top, width, height))
        # PHSPD's normals point away from the camera. Subtracting avoids negative zeros.
        cv2.copyTo(0 - box_normals, mask.view(np.uint8), normals[box])
        cv2.copyTo(render_normals(box_normals), mask.view(np.uint8), rendering[box])
        pixel_count += int(mask.sum())
    return normals, rendering, pixel_count


def _serialize_person(person: PersonEstimate, camera: Camera) -> dict[str, object]:
    """Return the contents of body.json."""
    body = person.body
    return {
        "version": 1,
        "body_model": body.model.name,
        "body_model_digest": body.model.digest,
        "gender": body.gender,
        "confidence": round(person.confidence, 3),
        "betas": body.betas.tolist(),
        "pose": body.pose.ravel().tolist(),
        "translation": body.translation.tolist(),
        "joints": body.posed_body.joints.tolist(),
        "camera_matrix": camera.matrix.tolist(),
    }


def _render_panels(
    image: SourceImage, normal_image: ImageArray, crop_camera: Camera, meshes: Sequence[BodyMesh]
) -> Iterator[ImageArray]:
    """Yield the image, the normals, each mesh over the image, and a side view of the last mesh."""
    panel_camera = crop_camera.with_scale(_PANEL_SIDE_PX / crop_camera.size[0])
    intensity = crops.warp_image(image.detector_image, image.camera, panel_camera)
    yield intensity
    yield crops.warp_image(normal_image, image.camera, panel_camera)
    for mesh in meshes:
        yield render_mesh_overlay(intensity, panel_camera, mesh.vertices, mesh.faces)
    if meshes:
        black, mesh = np.zeros_like(intensity), meshes[-1]
        yield render_mesh_overlay(
            black, panel_camera, mesh.vertices, mesh.faces, _SIDE_VIEW_YAW_DEG
        )
