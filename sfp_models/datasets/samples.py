"""Training samples: crops of cached frames, with physically consistent augmentation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import cv2
import numpy as np
from scipy.spatial.transform import Rotation
from torch.utils.data import Dataset

from fitting.optimization.prior import mirror_poses
from polarrig import polarization
from polarrig.geometry.camera import Camera, Polarimetry
from polarrig.skeleton import SmplJoint, get_mirror_permutation
from polarrig.utils.arrays import FloatArray, ImageArray, IntArray
from sfp_models.datasets import crops
from sfp_models.datasets.backgrounds import composite_on_random_background
from sfp_models.datasets.cache import FIXED_POINT_SCALE, PackedFrames
from sfp_models.datasets.frames import GENDERS
from sfp_models.recipes import Recipe, StageName

MIRROR_X = np.diag([-1.0, 1, 1])
_MIRRORED_JOINTS = get_mirror_permutation(SmplJoint)
ROLL_AND_ZOOM_PROBABILITY = {"normals": 0.1, "body": 0.5}
"""Rolling and zooming blur the image, which harms stage 1 more than stage 2."""
FULL_IMAGE_PROBABILITY = 0.15
"""How often stage 1 gets the full image, as it does at inference before it locates the person."""
PATCH_ON_PERSON_PROBABILITY = 0.9
MAX_SHIFT_DIVISOR = 16
"""A crop is shifted by at most its side divided by this."""
_ROLL_STD_RAD = 0.15
ZOOM_RANGE = (0.8, 1.1)
GAIN_RANGE = (0.8, 1.2)


class SampleDataset(Dataset[dict[str, FloatArray]]):
    """The samples of one stage. Indices beyond the length continue into later epochs.

    A sample depends only on the seed and its index, so runs repeat and resume exactly in any
    process. It has the keys of `crops.build_network_inputs`, and "normals", "mask" and "labelled".
    For stage 2 it also has "gender", "betas", "pose", "translation" and "joints", in the frame of
    the crop's camera.

    Args:
        takes: The cached frames.
        recipe: The crop and augmentation settings.
        stage: The stage whose labels the samples have.
        seed: Seeds the shuffling and the augmentation. None disables both.
    """

    def __init__(
        self, takes: Sequence[PackedFrames], recipe: Recipe, stage: StageName, seed: int | None
    ) -> None:
        self.takes = takes
        self.recipe = recipe
        self.stage = stage
        self.seed = seed
        self._take_offsets = np.cumsum([0, *(len(take.frames) for take in takes)])

    def __len__(self) -> int:
        return int(self._take_offsets[-1])

    def __getitem__(self, sample_index: int) -> dict[str, FloatArray]:
        take, frame_index = self._locate_frame(sample_index)
        image, labels, camera = take.read_frame(frame_index)
        recipe, rng = self.recipe, np.random.default_rng([self.seed or 0, sample_index])
        is_training = self.seed is not None

        crop_camera = self.make_crop_camera(take, frame_index, camera)
        rotation, gain = crops.IDENTITY_ROTATION, 1.0
        if is_training and recipe.augment:
            crop_camera, rotation = self._augment_crop(crop_camera, camera, rng)
            gain = rng.uniform(*GAIN_RANGE)
        if is_training and self.stage == "normals" and recipe.normals.patch:
            mask = crops.warp_image(labels, camera, crop_camera, rotation)[..., 3]
            crop_camera = _sample_patch(crop_camera, mask, recipe.normals.patch, rng)

        image = crops.warp_image(image, camera, crop_camera, rotation)
        labels = crops.warp_image(labels, camera, crop_camera, rotation)
        channels = image[..., : recipe.image_channels] * np.float32(gain / FIXED_POINT_SCALE)
        channels = rotate_polarizers(channels, rotation)
        if is_training and recipe.augment and rng.random() < recipe.rooms:
            alpha = labels[..., 3:] / np.float32(FIXED_POINT_SCALE)
            channels = composite_on_random_background(channels, alpha, rng)

        sample = crops.build_network_inputs(channels, crop_camera)
        sample |= _build_normal_labels(labels, rotation)
        if self.stage == "body":
            bodies = take.frames.bodies
            parameters = bodies.betas, bodies.poses, bodies.translations, bodies.joints
            sample |= rotate_body_labels(rotation, *(values[frame_index] for values in parameters))
            sample["gender"] = np.array(GENDERS.index(take.frames.gender))
        return sample

    def get_frame_location(self, index: int) -> tuple[PackedFrames, int]:
        """Return the take of the dataset's unshuffled frame `index`, and its index in the take."""
        take_index = int(np.searchsorted(self._take_offsets, index, "right")) - 1
        return self.takes[take_index], index - self._take_offsets[take_index]

    def make_crop_camera(self, take: PackedFrames, frame_index: int, camera: Camera) -> Camera:
        """Make the camera of a frame's crop, without augmentation, from that of its image."""
        size = self.recipe.size
        if self.recipe.crop:
            return crops.make_square_crop(camera, take.boxes[frame_index, :2], size, size)
        return crops.make_center_crop(camera, size)

    def _locate_frame(self, sample_index: int) -> tuple[PackedFrames, int]:
        """Return the take of a sample, and the frame's index within it."""
        epoch, index = divmod(sample_index, len(self))
        if self.seed is not None:
            index = get_epoch_permutation(len(self), self.seed, epoch)[index]
        return self.get_frame_location(index)

    def _augment_crop(
        self, crop_camera: Camera, camera: Camera, rng: np.random.Generator
    ) -> tuple[Camera, FloatArray]:
        """Randomly shift, roll, zoom and mirror a crop. Return it with the camera's rotation."""
        size, rotation, zoom = self.recipe.size, crops.IDENTITY_ROTATION, 1.0
        if self.stage == "normals" and self.recipe.crop and rng.random() < FULL_IMAGE_PROBABILITY:
            crop_camera = crops.make_center_crop(camera, size, enclose_image=True)
        left, top = rng.integers(
            -size // MAX_SHIFT_DIVISOR, size // MAX_SHIFT_DIVISOR, 2, endpoint=True
        )
        crop_camera = crop_camera.with_crop(left, top, size, size)
        if rng.random() < ROLL_AND_ZOOM_PROBABILITY[self.stage]:
            rotation = sample_roll(rng)
            zoom = rng.uniform(*ZOOM_RANGE)
        if rng.random() < 0.5:
            rotation = MIRROR_X @ rotation
        # This transform of pixel coordinates keeps the centre of the crop fixed.
        similarity = np.eye(3)
        similarity[:2, :2] = zoom * rotation[:2, :2]
        similarity[:2, 2] = (size - 1) / 2 * (1 - similarity[:2, :2].sum(1))
        return replace(crop_camera, matrix=similarity @ crop_camera.matrix @ rotation.T), rotation


def sample_roll(rng: np.random.Generator) -> FloatArray:
    """Sample a small rotation about the optical axis, shape (3, 3)."""
    return cv2.Rodrigues(np.array([0, 0, rng.normal(0, _ROLL_STD_RAD)]))[0]


def rotate_polarizers(image: FloatArray, rotation: FloatArray) -> FloatArray:
    """Remix polarization channels for a rolled or mirrored camera, whose polarizers move with it.

    Args:
        image: Channels, shape (..., 4). A colour image is returned unchanged.
        rotation: A roll about the optical axis, possibly mirrored, shape (3, 3).
    """
    if image.shape[-1] != 4 or rotation is crops.IDENTITY_ROTATION:
        return image
    polarimetry = Polarimetry(
        angle_zero_deg=-float(np.degrees(np.arctan2(rotation[0, 1], rotation[0, 0]))),
        angle_sign=round(np.linalg.det(rotation)),
    )
    remixed = polarization.apply_sensor_response(image.reshape(-1, 4), polarimetry)
    return remixed.reshape(image.shape)


@lru_cache(maxsize=2)
def get_epoch_permutation(frame_count: int, seed: int, epoch: int) -> IntArray:
    """Return the order of `frame_count` frames in one epoch."""
    return np.random.default_rng([seed, epoch, 1]).permutation(frame_count)


def _sample_patch(
    crop_camera: Camera, mask: ImageArray, side: int, rng: np.random.Generator
) -> Camera:
    """Sample a square patch of a crop, usually centred on a pixel of `mask`."""
    size = crop_camera.size[0]
    center = rng.integers(size, size=2)
    person_pixels = np.flatnonzero(mask)
    if len(person_pixels) and rng.random() < PATCH_ON_PERSON_PROBABILITY:
        center = np.array(divmod(rng.choice(person_pixels), size))
    side = min(side, size)
    top, left = np.clip(center - side // 2, 0, size - side)
    return crop_camera.with_crop(left, top, side, side)


def _build_normal_labels(labels: ImageArray, rotation: FloatArray) -> dict[str, FloatArray]:
    """Convert cached fixed-point labels to rotated unit normals and boolean masks."""
    normals = cv2.transform(labels, rotation @ np.eye(3, 4)).astype(np.float32)
    lengths = np.sqrt(cv2.transform(normals * normals, np.ones((1, 3))))
    labelled = lengths > FIXED_POINT_SCALE / 2
    normals *= cv2.merge([labelled / np.maximum(lengths, 1)] * 3)
    mask = labels[..., 3] > FIXED_POINT_SCALE // 2
    return {"normals": normals, "labelled": labelled, "mask": mask}


def rotate_body_labels(
    rotations: FloatArray,
    betas: FloatArray,
    poses: FloatArray,
    translations: FloatArray,
    joints: FloatArray,
) -> dict[str, FloatArray]:
    """Transform body labels to the frames of rolled, and possibly mirrored, cameras.

    The arguments are a (3, 3) matrix and one frame's fields of `BodyLabels`, or a batch of each.
    """
    is_mirrored = np.linalg.det(rotations)[..., None, None] < 0
    rotated_joints = joints @ rotations.mT
    root_rotations = rotations @ Rotation.from_rotvec(poses[..., 0, :]).as_matrix()
    # The template is nearly symmetric, so swapping left and right mirrors the body.
    poses = np.where(is_mirrored, mirror_poses(poses), poses)
    rotated_joints = np.where(is_mirrored, rotated_joints[..., _MIRRORED_JOINTS, :], rotated_joints)
    root_rotations = np.where(is_mirrored, root_rotations @ MIRROR_X, root_rotations)
    poses[..., 0, :] = Rotation.from_matrix(root_rotations).as_rotvec()
    # The root rotates about the pelvis, which is at a fixed offset from the translation.
    translations = rotated_joints[..., 0, :] - (joints[..., 0, :] - translations)
    labels = {"betas": betas, "pose": poses, "translation": translations, "joints": rotated_joints}
    return {name: values.astype(np.float32) for name, values in labels.items()}
