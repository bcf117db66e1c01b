"""The clothed surface and the normal labels of a frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from annotate.reconstruction.cloud_alignment import SurfaceObservation, estimate_cloud_biases
from annotate.reconstruction.masks import render_silhouette
from annotate.reconstruction.registration import EdgeProfiles, Registration, register_surface
from annotate.reconstruction.surface import estimate_clothing, inflate_surface
from fitting.model.body import PosedBody
from fitting.optimization.depth_bias import DepthBiases
from polarrig.geometry.camera import Camera
from polarrig.geometry.normal_map import GuideMesh, render_normal_map
from polarrig.geometry.patch import ImagePatch
from polarrig.phspd.labels import ClothingOffsets
from polarrig.utils.arrays import ImageArray


@dataclass(frozen=True, eq=False)
class SurfaceLabeller:
    """Computes labels with corrections of the sensors' errors, which hold for many frames."""

    biases: DepthBiases
    registration: Registration

    @classmethod
    def from_samples(
        cls, camera: Camera, samples: Sequence[tuple[SurfaceObservation, ImageArray]]
    ) -> Self:
        """Estimate the corrections. Those that the samples do not determine are zero.

        Args:
            camera: The polarization camera.
            samples: A few frames, each with its image in `camera`, shape (height, width, 4).
        """
        biases, profiles = estimate_cloud_biases([frame for frame, _ in samples]), []
        for frame, channels in samples:
            clothing = estimate_clothing(frame.body, frame.correct_clouds(biases))
            silhouette = _build_guide(camera, frame.body, clothing).silhouette
            distance_m = float(np.linalg.norm(frame.body.joints[0] - camera.position))
            profiles.append(EdgeProfiles.from_image(camera, channels, silhouette, distance_m))
        return cls(biases, register_surface(camera, profiles) or Registration(camera))

    def compute_labels(self, frame: SurfaceObservation) -> tuple[ClothingOffsets, ImagePatch]:
        """Return a frame's clothing, and its normals in the camera of `registration`.

        The normals are empty if no vertex was observed, so that those of the unclothed model are
        never presented as measurements.
        """
        body, clouds = frame.body, frame.correct_clouds(self.biases)
        clothing = estimate_clothing(body, clouds)
        clothing, clouds = inflate_surface(body, clothing, clouds, self.registration.inflation_m)
        observed_clouds = [each.cloud for each in clouds if clothing.observed.any()]
        guide = _build_guide(camera := self.registration.camera, body, clothing)
        return clothing, render_normal_map(camera, observed_clouds, guide)


def _build_guide(camera: Camera, body: PosedBody, clothing: ClothingOffsets) -> GuideMesh:
    model = body.shaped.model
    vertices = body.vertices + clothing.offsets_m[:, None] * body.vertex_normals
    return GuideMesh(vertices, model.faces, render_silhouette(camera, vertices, model))
