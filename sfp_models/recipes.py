"""Training recipes. The baselines and the ablations are different settings of the same code.

Every field name is a key in run.json and in `--set`.
"""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from polarrig.errors import PolarrigError
from polarrig.utils.strict_model import StrictModel

StageName = Literal["normals", "body"]
STAGES: tuple[StageName, ...] = ("normals", "body")
"""Stage 1 estimates normals from an image, and stage 2 a body from the image and the normals."""

AUTOMATIC_SETTINGS = (
    *("normals.width", "normals.blocks", "normals.patch", "normals.batch"),
    *("body.backbone", "body.size", "body.batch"),
)
"""The default recipe's settings that training chooses for the hardware, unless they are set."""

_INITIAL_RATE_FACTOR = 0.1
_WARMUP_FRACTION = 0.03
_DECAY_FRACTION = 0.7


class TrainingSchedule(StrictModel):
    """The optimization settings that both stages have."""

    epochs: PositiveFloat
    """The number of passes over the data. It is ignored if the run has a time budget."""
    batch: Annotated[int, Field(ge=2)] = 16
    """The batch size of each process."""
    optimizer: Literal["muon", "adam"] = "muon"
    """The optimization algorithm."""
    learning_rate: PositiveFloat = 3e-3
    """The peak learning rate."""
    drop_at: PositiveFloat | None = None
    """The fraction of the schedule at which the rate falls tenfold. None decays it linearly."""

    def compute_learning_rate(self, completed_fraction: float) -> float:
        """Return the learning rate at `completed_fraction` of the schedule, from 0 to 1."""
        if self.drop_at is not None:
            return self.learning_rate * (1 if completed_fraction < self.drop_at else 0.1)
        warmup = _INITIAL_RATE_FACTOR + completed_fraction / _WARMUP_FRACTION
        decay = (1 - completed_fraction) / _DECAY_FRACTION
        return self.learning_rate * min(warmup, 1, decay)


class NormalStage(TrainingSchedule):
    """The settings of stage 1."""

    epochs: PositiveFloat = 40
    network: Literal["guided", "eccv2020", "tmm2022"] = "guided"
    """The architecture. `guided` is a U-Net whose coarse normal selects a candidate normal."""
    width: PositiveInt = 16
    """The number of channels at the finest level."""
    blocks: NonNegativeInt = 0
    """The number of residual blocks at each of the guided network's two coarsest levels."""
    priors: Literal["fused", "ambiguous", "none"] = "fused"
    """Whether the network gets the two candidate normals and their fusion, only them, or none."""
    rays: bool = True
    """Express normals relative to each pixel's ray. The papers assume parallel rays."""
    patch: Annotated[int, Field(ge=64, multiple_of=64)] | None = 64
    """Train on patches with this side, mostly on the body, which fills only a sixth of its crop."""
    class_weight: NonNegativeFloat = 0.5
    """The weight of the mask or candidate classification loss."""


class BodyStage(TrainingSchedule):
    """The settings of stage 2."""

    epochs: PositiveFloat = 30
    learning_rate: PositiveFloat = 6e-3
    normals: bool = True
    """Whether the network gets normals in addition to the image."""
    labels_until: Annotated[float, Field(ge=0, lt=1)] = 0.85
    """The fraction of the schedule that uses labelled normals. Estimates double a step's time."""
    size: Annotated[int, Field(ge=64, multiple_of=32)] | None = 128
    """A larger crop is downsampled to this side, since pose needs less detail than normals do."""
    backbone: Literal["slim", "medium", "resnet18", "resnet50"] = "slim"
    """The image encoder."""
    pretrained: bool = False
    """Initialize the backbone with ImageNet weights, which are downloaded."""
    head: Literal["heatmaps", "linear", "iterative"] = "heatmaps"
    """How the body's parameters are regressed from the encoder's features."""
    rotations: Literal["6d", "axis-angle"] = "6d"
    """The representation of joint rotations in the network's output."""
    squared: bool = False
    """Whether the losses are squared distances, as in the papers, or plain distances."""
    shape_weight: NonNegativeFloat = 0.02
    """The weight of the loss on the betas."""
    pose_weight: NonNegativeFloat = 0.3
    """The weight of the loss on the joint rotations."""
    translation_weight: NonNegativeFloat = 0.1
    """The weight of the loss on the translation."""
    joint_weight: NonNegativeFloat = 0.3
    """The weight of the loss on the 3D joints."""
    reprojection_weight: NonNegativeFloat = 0.3
    """The weight of the loss on the joints' positions in the image."""


class Recipe(StrictModel):
    """The input, augmentation, networks and schedules of a training run."""

    name: str = "default"
    """The recipe's name, which `--recipe` selects."""
    image: Literal["polarization", "color"] = "polarization"
    """The kind of input image."""
    size: Annotated[int, Field(ge=64, le=2048, multiple_of=64)] = 256
    """The side of the networks' input crop in pixels. Training reduces it to fit smaller images."""
    crop: bool = True
    """Centre the crop on the person instead of on the image."""
    augment: bool = True
    """Randomly shift, zoom, roll and mirror the samples, and vary their gain."""
    rooms: Annotated[float, Field(ge=0, le=1)] = 0.3
    """The fraction of augmented samples that get a synthetic background and sensor errors."""
    outline: bool = True
    """Deform the body to the person's silhouette before refining its depth."""
    normals: NormalStage = NormalStage()
    """The settings of stage 1, which are changed as in `--set normals.width=32`."""
    body: BodyStage = BodyStage()
    """The settings of stage 2, which are changed as in `--set body.size=256`."""
    automatic: tuple[str, ...] = ()
    """The keys whose values training may replace. Changing a setting removes its key."""

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        priors, body = self.normals.priors, self.body
        if self.image == "color" and priors != "none":
            raise ValueError(f"image=color needs normals.priors=none, not {priors}")
        if self.normals.network == "tmm2022" and priors != "fused":
            raise ValueError(
                f"normals.network=tmm2022 needs normals.priors=fused, not {priors}; "
                "ablate the priors of eccv2020 or of the default recipe"
            )
        if body.pretrained and not body.backbone.startswith("resnet"):
            raise ValueError(
                f"body.pretrained needs body.backbone=resnet18 or resnet50, not {body.backbone}"
            )
        if body.head == "heatmaps" and body.rotations != "6d":
            raise ValueError(f"body.head=heatmaps needs body.rotations=6d, not {body.rotations}")
        return self

    @property
    def image_channels(self) -> int:
        return 4 if self.image == "polarization" else 3

    @property
    def is_published(self) -> bool:
        """Whether stage 1 is a paper's network. Such a run's predictions are not refined."""
        return self.normals.network != "guided"

    def get_setting(self, key: str) -> object:
        """Return the value of a key such as "size" or "body.batch"."""
        return attrgetter(key)(self)

    def changed(self, changes: Mapping[str, object]) -> "Recipe":
        """Return a copy with some settings replaced.

        Args:
            changes: Values by key, such as `{"body.normals": False}`. The string "null" means
                None. Unless they set "name", the changes are appended to the recipe's name.

        Raises:
            PolarrigError: If a key is unknown, or a value or a combination of values is invalid.
        """
        values = self.model_dump()
        assignments = (f"{key}={value}" for key, value in changes.items())
        values["name"] = " ".join([self.name, *assignments])
        values["automatic"] = [key for key in self.automatic if key not in changes]
        for key, value in changes.items():
            stage, _, setting = key.partition(".")
            section, name = (values[stage], setting) if stage in STAGES else (values, key)
            section[name] = None if value == "null" else value
        return Recipe.from_dict(values, "The recipe")


_ADAM = {"optimizer": "adam", "learning_rate": 1e-3}
_ECCV2020 = Recipe.model_validate(
    {
        "name": "eccv2020",
        "size": 512,
        "crop": False,
        "augment": False,
        "outline": False,
        "normals": _ADAM
        | {"network": "eccv2020", "width": 8, "rays": False, "patch": None}
        | {"epochs": 20, "drop_at": 15 / 20, "class_weight": 2},
        "body": _ADAM
        | {"backbone": "resnet50", "head": "linear", "rotations": "axis-angle", "squared": True}
        | {"labels_until": 0, "size": 256}
        | {"epochs": 30, "drop_at": 5 / 30, "shape_weight": 0.2, "pose_weight": 0.5}
        | {"translation_weight": 100, "joint_weight": 3, "reprojection_weight": 0},
    }
)
_TMM2022 = _ECCV2020.changed(
    {"name": "tmm2022", "normals.network": "tmm2022", "normals.class_weight": 0.1}
    | {"normals.epochs": 8, "normals.drop_at": 5 / 8, "body.epochs": 9, "body.drop_at": 5 / 9}
    | {"body.rotations": "6d", "body.shape_weight": 0.1, "body.pose_weight": 1}
    | {"body.translation_weight": 0.1, "body.joint_weight": 10, "body.reprojection_weight": 1}
)
_HMR = _ECCV2020.changed({"name": "hmr", "body.head": "iterative", "body.normals": False})
_DEFAULT = Recipe(automatic=AUTOMATIC_SETTINGS)
RECIPES = {recipe.name: recipe for recipe in (_DEFAULT, _ECCV2020, _TMM2022, _HMR)}


def get_recipe(name: str) -> Recipe:
    """Return the built-in recipe called `name`.

    Raises:
        PolarrigError: If `name` is not in `RECIPES`.
    """
    if name not in RECIPES:
        raise PolarrigError(f"There is no recipe {name!r}. Use one of: {', '.join(RECIPES)}.")
    return RECIPES[name]


def build_recipe(name: str, assignments: Iterable[str] = (), size: int | None = None) -> Recipe:
    """Build a recipe from a built-in one and textual overrides.

    Args:
        name: A key of `RECIPES`.
        assignments: Overrides such as "body.normals=false", which extend the recipe's name.
        size: The side of the input crop in pixels. It does not extend the name.

    Raises:
        PolarrigError: If `name` or a key is unknown, or a value is invalid.
    """
    changes = dict(assignment.partition("=")[::2] for assignment in assignments)
    recipe = get_recipe(name).changed(changes)
    return recipe if size is None else recipe.changed({"name": recipe.name, "size": size})
