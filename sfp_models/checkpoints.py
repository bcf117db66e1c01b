"""The directory of a training run: its metadata, and checkpoints that load without running code."""

import logging
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import torch

from fitting.model.body import BodyModel
from fitting.model_files import load_body_model
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, Polarimetry
from polarrig.utils.files import write_atomically
from polarrig.utils.strict_model import StrictModel
from sfp_models import pretrained
from sfp_models.recipes import Recipe, StageName

logger = logging.getLogger(__name__)

RUN_INFO_FILE = "run.json"
_CHECKPOINT_VERSION = 2
_RENAMED_SINCE_VERSION_1 = {
    # GuidedNet
    "down": "encoder",
    "up": "decoder",
    "guess": "coarse_head",
    "refine": "refinement_head",
    # DecoderBlock and HeatmapHead
    "narrow": "projection",
    "mix": "conv_block",
    "to_middle": "middle_decoder",
    "to_fine": "fine_decoder",
    "maps": "heatmap_layer",
    "overall": "global_regressor",
    # RegressionHead
    "start": "initial_parameters",
    "hidden": "hidden_layers",
    "last": "output_layer",
    # Tmm2022Net
    "hint_encoder": "guidance_encoder",
    # TrainingProgress
    "share": "completed_fraction",
}
"""Attribute names in the keys of version 1 checkpoints, and their present names."""


class TrainingCamera(StrictModel):
    """The camera of the training set, which is assumed for an image without a calibration."""

    size: tuple[int, int]
    intrinsics: tuple[float, float, float, float]
    """fx, fy, cx and cy, in pixels."""
    polarimetry: Polarimetry

    @classmethod
    def from_camera(cls, camera: Camera) -> Self:
        """Copy the size, pinhole intrinsics and polarimetry of `camera`."""
        (fx, _, cx), (_, fy, cy) = camera.matrix[:2]
        return cls(size=camera.size, intrinsics=(fx, fy, cx, cy), polarimetry=camera.polarimetry)


class RunInfo(StrictModel):
    """The contents of run.json: the settings and data that a run was trained with."""

    version: Literal[1] = 1
    recipe: Recipe
    seed: int
    minutes: float | None
    """The training time of each stage, or None if the recipe's epochs set the length."""
    data: str
    """A fingerprint of the training and validation frames."""
    trained_on: list[str]
    """Each training subject's `LabelledFrames.subject_id`, including those of inherited weights."""
    camera: TrainingCamera
    body_model: Path | None
    """The body model's file or directory, or None for the bundled model."""
    body_model_digests: dict[str, str]
    """Digests by gender, with the most frequent gender first."""
    mean_joints: list[tuple[float, float, float]]
    """The training frames' mean joints in metres, without translation: the mean-pose baseline."""


@dataclass(frozen=True)
class TrainingRun:
    """A directory with run.json and the checkpoints of each stage."""

    directory: Path
    info: RunInfo

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Open the run in `directory`. "pretrained" is the bundled run, unless a run has that path.

        Raises:
            PolarrigError: If run.json is missing or invalid.
        """
        directory = Path(directory)
        if (
            str(directory) == pretrained.PRETRAINED_NAME
            and not (directory / RUN_INFO_FILE).exists()
        ):
            directory = pretrained.PRETRAINED_DIRECTORY
        path = directory / RUN_INFO_FILE
        if not path.is_file():
            raise PolarrigError(
                f"{path} is missing. Pass the --out directory of `polarrig sfp train`, or "
                f"the name {pretrained.PRETRAINED_NAME}."
            )
        return cls(directory, RunInfo.from_json_file(path, "Copy the run again"))

    def get_best_checkpoint_path(self, stage: StageName) -> Path:
        """Return the path of the weights with the lowest validation error."""
        path = self.directory / f"{stage}.pt"
        published_path = path.with_suffix(pretrained.WEIGHTS_SUFFIX)
        return published_path if published_path.exists() else path

    def get_last_checkpoint_path(self, stage: StageName) -> Path:
        """Return the path of the latest weights, optimizer state and progress, for resuming."""
        return self.directory / f"{stage}.last.pt"

    def load_body_models(self, path: Path | None = None) -> dict[str, BodyModel]:
        """Load the body models that the run was trained with, by gender.

        Args:
            path: The models' file or directory, if it is no longer `info.body_model`.

        Raises:
            PolarrigError: If the models are missing, or their digests differ from the run's.
        """
        digests, stored_path = self.info.body_model_digests, self.info.body_model
        if path is None and stored_path and not stored_path.exists():
            raise PolarrigError(
                f"{self.directory} was trained with the body model at {stored_path}, which no "
                "longer exists. Pass the model's current path as --body-model."
            )
        models = {gender: load_body_model(path or stored_path, gender) for gender in digests}
        for gender, model in models.items():
            if model.digest != digests[gender]:
                raise PolarrigError(
                    f"{self.directory} was trained with a different body model: {model.name} has "
                    f"digest {model.digest}; expected {digests[gender]}. Betas do not transfer "
                    "between models, so pass the run's own model as --body-model."
                )
        return models

    def load_weights(self, network: torch.nn.Module, stage: StageName) -> None:
        """Load the best weights of `stage` into `network`.

        Raises:
            PolarrigError: If the checkpoint is missing or corrupt, or is for a different body
                model or architecture.
        """
        path = self.get_best_checkpoint_path(stage)
        if not path.is_file():
            raise PolarrigError(
                f"{path} is missing. Run `polarrig sfp train` to finish the {stage} stage."
            )
        checkpoint, expected_digests = load_checkpoint(path), self.info.body_model_digests
        if stage == "body" and checkpoint["body_model_digests"] != expected_digests:
            raise PolarrigError(
                f"{path} is for a different body model: its digests are "
                f"{checkpoint['body_model_digests']}; expected {expected_digests}. "
                "Restore this run's own checkpoint."
            )
        try:
            network.load_state_dict(checkpoint["weights"])
        except RuntimeError as error:
            raise PolarrigError(
                f"The weights in {path} do not match the architecture of the recipe's {stage} "
                "network. Use a run with the same network settings."
            ) from error

    def save_checkpoint(self, path: Path, contents: Mapping[str, Any]) -> None:
        """Write `contents` to `path` atomically, with the format version and the model digests."""
        header = {
            "version": _CHECKPOINT_VERSION,
            "body_model_digests": self.info.body_model_digests,
        }
        with write_atomically(path) as temporary_path:
            torch.save({**contents, **header}, temporary_path)


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint onto the CPU without executing code, migrating it if it is version 1.

    Raises:
        PolarrigError: If the file is corrupt, is not a checkpoint, or has an unknown version.
    """
    logger.info("Loading the checkpoint %s.", path)
    if path.suffix == pretrained.WEIGHTS_SUFFIX:
        return pretrained.read_weights(path)
    invalid = f"{path} is corrupt or is not a polarrig checkpoint. Copy the run again."
    try:
        # torch.load ignores the archive's CRCs, so it would accept overwritten weights.
        with zipfile.ZipFile(path) as archive:
            if member_name := archive.testzip():
                raise PolarrigError(
                    f"{path} is corrupt: {member_name} fails its checksum. Copy the run again."
                )
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (
        pickle.UnpicklingError,
        zipfile.BadZipFile,
        zlib.error,
        RuntimeError,
        EOFError,
        OSError,
        LookupError,
        ValueError,
    ) as error:
        raise PolarrigError(invalid) from error
    if not isinstance(checkpoint, dict) or "version" not in checkpoint:
        raise PolarrigError(invalid)
    if checkpoint["version"] == 1:
        return _migrate_version_1(checkpoint)
    if checkpoint["version"] != _CHECKPOINT_VERSION:
        raise PolarrigError(
            f"{path} has checkpoint version {checkpoint['version']!r}; expected 1 to "
            f"{_CHECKPOINT_VERSION}. Upgrade polarrig, or copy the run again."
        )
    return checkpoint


def _migrate_version_1(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Rename the keys of the weights and the progress. Optimizer state is keyed by index."""

    def rename_key(key: str) -> str:
        return ".".join(_RENAMED_SINCE_VERSION_1.get(name, name) for name in key.split("."))

    renamed = {
        section: {rename_key(key): value for key, value in checkpoint[section].items()}
        for section in ("weights", "progress")
        if section in checkpoint
    }
    return checkpoint | renamed | {"version": _CHECKPOINT_VERSION}
