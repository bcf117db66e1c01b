"""Application of a trained run to one image at a time."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from fitting.model.body import BodyModel
from polarrig import polarization
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import normalize_vectors
from polarrig.utils.arrays import FloatArray
from sfp_models.checkpoints import TrainingRun
from sfp_models.datasets import crops
from sfp_models.datasets.frames import GENDERS
from sfp_models.inference.estimates import BodyEstimate, NormalEstimate
from sfp_models.integration.refinement import BodyMesh, deform_to_normals, deform_to_silhouette
from sfp_models.networks import factory
from sfp_models.networks.body_net import BodyNet

_MAX_CROP_REFINEMENTS = 2
_CROP_TOLERANCE_PX = 2


class Predictor:
    """The networks of a training run. The body network is loaded on first use.

    Args:
        run_directory: The output directory of `train`.
        body_model: The body model's file or directory, if it has moved since training.

    Raises:
        PolarrigError: If the run, its stage 1 checkpoint or its body model cannot be loaded.
    """

    def __init__(self, run_directory: Path, body_model: Path | None = None) -> None:
        self.run = TrainingRun.open(run_directory)
        self.recipe = self.run.info.recipe
        self.models = self.run.load_body_models(body_model)
        model_path = body_model or self.run.info.body_model
        self._has_single_model = model_path is None or model_path.expanduser().is_file()
        self._default_gender = next(iter(self.models))
        self._device = factory.select_device()
        self._normal_network = factory.build_normal_network(self.recipe).eval()
        self.run.load_weights(self._normal_network, "normals")
        factory.move_to_device(self._normal_network, self._device)

    @cached_property
    def _body_network(self) -> BodyNet:
        network = factory.build_body_network(self.recipe, self.models).eval()
        self.run.load_weights(network, "body")
        factory.move_to_device(network, self._device)
        return network

    def estimate_normals(self, image: FloatArray, camera: Camera) -> NormalEstimate:
        """Run stage 1. If the recipe crops, run it again on crops around the detected person.

        Args:
            image: Calibrated channels or BGR from 0 to 1, shape (height, width, channels).
            camera: The camera of `image`.
        """
        size = self.recipe.size
        crop_camera = crops.make_center_crop(camera, size, enclose_image=self.recipe.crop)
        estimate = self.estimate_in_crop(image, camera, crop_camera)
        for _ in range(_MAX_CROP_REFINEMENTS):
            if not (self.recipe.crop and estimate.has_person):
                break
            next_crop = crops.make_person_crop(camera, estimate.locate_person(camera), size)
            if np.abs(next_crop.matrix - crop_camera.matrix).max() < _CROP_TOLERANCE_PX:
                break
            crop_camera = next_crop
            estimate = self.estimate_in_crop(image, camera, crop_camera)
        return estimate

    @torch.no_grad()
    def estimate_body(self, estimate: NormalEstimate, gender: str | None = None) -> BodyEstimate:
        """Run stage 2.

        Args:
            estimate: The result of `estimate_normals`.
            gender: Selects the body model. The default is the most frequent gender in training.

        Raises:
            PolarrigError: If the stage 2 checkpoint cannot be loaded, or `gender` has no model.
        """
        gender = gender or self._default_gender
        model = self.get_body_model(gender)
        trained_gender = gender if gender in self.models else self._default_gender
        gender_index = torch.tensor([GENDERS.index(trained_gender)], device=self._device)
        output = self._body_network(estimate.batch | {"gender": gender_index})
        betas, parent_from_joint, translation = (
            tensor[0].cpu().double().numpy()
            for tensor in (output.betas, output.parent_from_joint, output.translation)
        )
        pose = Rotation.from_matrix(parent_from_joint).as_rotvec()
        keypoints = output.keypoints
        rays = (
            normalize_vectors(keypoints.positions[0].cpu().double().numpy()) if keypoints else None
        )
        return BodyEstimate(model, gender, betas, pose, translation, rays)

    def estimate_clothed_mesh(self, estimate: NormalEstimate, body: BodyEstimate) -> BodyMesh:
        """Deform `body` to the normals of `estimate` and, if the recipe says so, to its mask."""
        vertices, crop_camera = body.posed_body.vertices, estimate.crop_camera
        if self.recipe.outline:
            vertices = deform_to_silhouette(body.model, vertices, estimate.mask, crop_camera)
        normals = estimate.normals * estimate.mask[..., None]
        return deform_to_normals(body.model, vertices, normals, crop_camera)

    def get_body_model(self, gender: str) -> BodyModel:
        """Return the body model for `gender`. A single model file serves every gender.

        Raises:
            PolarrigError: If the models are gendered and the run was not trained on `gender`.
        """
        if gender not in self.models and not self._has_single_model:
            raise PolarrigError(
                f"{self.run.directory} was trained on no {gender} subject, so its betas do not "
                f"apply to that body model. Use one of: {', '.join(self.models)}."
            )
        return self.models.get(gender) or self.models[self._default_gender]

    @torch.no_grad()
    def estimate_in_crop(
        self, image: FloatArray, camera: Camera, crop_camera: Camera
    ) -> NormalEstimate:
        """Run stage 1 once, on the part of `image`, which `camera` describes, in `crop_camera`."""
        resized, resized_camera = crops.resize_to_crop_scale(image, camera, crop_camera)
        cropped = crops.warp_image(resized, resized_camera, crop_camera)
        batch = {
            name: torch.tensor(values[None], device=self._device)
            for name, values in crops.build_network_inputs(cropped, crop_camera).items()
        }
        maps = self._normal_network(batch)
        normals = normalize_vectors(maps.normals[0].permute(1, 2, 0).cpu().numpy())
        if self.recipe.normals.rays:
            normals = polarization.rotate_from_ray_frame(normals, crop_camera.pixel_rays)
        probability = maps.person_probability[0, 0].cpu().numpy()
        batch["estimated_normals"] = maps.masked_normals
        return NormalEstimate(
            crop_camera, normals, probability, batch, np.ones_like(probability, bool)
        )
