"""Compute the masks, clouds, clothing and normals of one chunk's frames."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from annotate.export.dataset.chunk_inputs import ChunkInputs
from annotate.export.dataset.face_blur import erase_heads
from annotate.export.dataset.head_regions import locate_subject_head
from annotate.export.dataset.pinholes import PinholeView
from annotate.reconstruction.body_cloud import BodyPointCloud
from annotate.reconstruction.cloud_alignment import SurfaceObservation
from annotate.reconstruction.masks import render_silhouette
from annotate.reconstruction.occlusion import erase_other_people, remove_hidden_pixels
from annotate.reconstruction.surface_labels import SurfaceLabeller
from polarrig.geometry.patch import ImagePatch
from polarrig.phspd.labels import ClothingOffsets
from polarrig.phspd.layout import POLAR_CAMERA

_SAMPLE_COUNT = 3
"""The number of frames, spread over the chunk, from which the sensors' errors are estimated."""


@dataclass(frozen=True, eq=False)
class ChunkLabeller:
    """Its methods accept any frame of the chunk that has a label."""

    inputs: ChunkInputs
    blur: bool
    """Whether faces are blurred, so that no label may be measured from the depth of a head."""

    def render_mask(self, view: PinholeView, frame: int) -> ImagePatch:
        """Return the visible silhouette, posed at the time of the view's own exposure."""
        source_camera = None if view.camera.name == POLAR_CAMERA else view.source_camera
        body = self.inputs.get_posed_body(frame, source_camera)
        mask = render_silhouette(view.camera, body.vertices, body.shaped.model)
        others = self.inputs.get_other_bodies(frame, source_camera)
        return remove_hidden_pixels(view.camera, mask, body, others)

    def observe_surface(self, frame: int) -> SurfaceObservation:
        """Return the subject's depth points, by source camera."""
        inputs, body, clouds = self.inputs, self.inputs.get_posed_body(frame), {}
        people = body, *inputs.get_other_bodies(frame)
        heads = [locate_subject_head(person) for person in people if self.blur]
        for camera, depth_m in inputs.read_depths_m(frame).items():
            exposed_body = inputs.get_posed_body(frame, camera)
            others = inputs.get_other_bodies(frame, camera)
            person_depth_m = erase_other_people(camera, depth_m, exposed_body, others)
            if heads:
                person_depth_m = erase_heads(camera, person_depth_m, heads)
            clouds[camera] = BodyPointCloud.from_depth_image(
                camera, person_depth_m, inputs.floor, exposed_body, body
            )
        return SurfaceObservation(body, clouds, inputs.floor)

    def compute_surface_labels(
        self, frame: int, observation: SurfaceObservation
    ) -> tuple[ClothingOffsets, ImagePatch]:
        """Return the clothing and the visible normals, given the frame's `observe_surface`."""
        labeller, others = self._surface_labeller, self.inputs.get_other_bodies(frame)
        clothing, normals = labeller.compute_labels(observation)
        camera = labeller.registration.camera
        return clothing, remove_hidden_pixels(camera, normals, observation.body, others)

    @cached_property
    def _surface_labeller(self) -> SurfaceLabeller:
        inputs, view, samples = self.inputs, self.inputs.views[0], []
        labelled_frames = [frame for frame in inputs.frames if inputs.labels.labelled[frame]]
        for frames in np.array_split(labelled_frames, _SAMPLE_COUNT):
            # The middle frame of each part is preferred, and the others replace an unusable one.
            for frame in np.roll(frames, -(len(frames) // 2)).tolist():
                observation = self.observe_surface(frame)
                if not any(len(each.vertex_indices) for each in observation.clouds.values()):
                    continue
                if (pixels := inputs.read_pixels(view.source_camera, frame)) is not None:
                    samples.append((observation, view.undistort_image(pixels)))
                    break
        return SurfaceLabeller.from_samples(view.camera, samples)
