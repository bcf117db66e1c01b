"""The settings of a simulation: the sensors, the scene content and the error sources."""

from typing import Literal, Self

from pydantic import Field

from polarrig.errors import PolarrigError
from polarrig.utils.strict_model import StrictModel


class Conditions(StrictModel):
    """Simulation settings. The defaults are the studio conditions of the accuracy benchmarks."""

    kinects: int = Field(default=3, ge=1, le=12)
    """The number of Kinects."""
    color_only: bool = False
    """Whether the rig has only the Kinects' color cameras."""
    polarization: bool = True
    """Whether the rig has the polarization camera."""
    skeletons: bool = True
    """Whether the Kinects record tracked skeletons."""
    infrared: bool = False
    """Whether the Kinects record infrared images."""
    body_index: bool = False
    """Whether the Kinects record body index images."""
    scale: float = Field(default=1.0, ge=0.1, le=2)
    """The factor applied to the width and height of every image."""
    fps: float = Field(default=30.0, ge=1, le=120)
    """The frame rate of every sensor."""
    synchronized: bool = False
    """Whether all sensors expose simultaneously, instead of running on their own clocks."""
    dropout: bool = False
    """Whether the last Kinect stops halfway through each take."""

    chair: bool = False
    """Whether the room has a chair."""
    bystander: bool = False
    """Whether a second person stands beside the stage."""
    interaction: Literal["none", "handshake", "hug", "passing"] = "none"
    """What the subject does with a partner, instead of the take's own actions."""
    hidden_person: Literal["none", "subject", "partner"] = "none"
    """Who of an interaction is not rendered, to measure the same motion without occlusion."""
    clutter: bool = False
    """Whether boxes of many sizes and colors stand around the stage."""
    props: bool = False
    """Whether the subject holds an object in the second of every four takes."""
    floor_work: bool = False
    """Whether the subject lies, kneels or is face down in the last of every four takes."""
    loose_clothing: bool = False
    """Whether the shirt and the trousers are patterned, hang off the body, and sway."""
    unmodelled_shape: bool = False
    """Whether bones and soft tissue vary in ways that the body model's betas do not."""

    calibration_error_m: float = Field(default=0.003, ge=0)
    """The translation error of each camera in the calibration that the study receives."""
    calibration_error_deg: float = Field(default=0.05, ge=0)
    """The rotation error of each camera in the calibration that the study receives."""
    depth_noise: float = Field(default=0.001, ge=0)
    """The standard deviation of depth as a fraction of the range, at normal incidence."""
    depth_bias_m: float = Field(default=0.004, ge=0)
    """The magnitude of each depth sensor's constant bias. Its sign is random."""
    multipath_bias_m: float = Field(default=0.0, ge=0)
    """The excess range at floor level. It decays with the height."""
    dark_bias_m: float = Field(default=0.0, ge=0)
    """The excess range on a black surface."""
    grazing_bias_m: float = Field(default=0.0, ge=0)
    """The excess range at grazing incidence."""
    hair_dropouts: bool = False
    """Whether dark hair returns no depth."""
    joint_drift_m: float = Field(default=0.0, ge=0)
    """The scale of the change in each Kinect joint's offset with the pose."""
    joint_jitter_m: float = Field(default=0.015, ge=0)
    """The standard deviation of a tracked Kinect joint along each axis."""
    gross_joint_errors: float = Field(default=0.03, ge=0, le=1)
    """The fraction of tracked joints that are outliers, with an error of 0.1 to 0.4 m."""

    shadows: bool = False
    """Whether people cast shadows on the floor in the color images."""
    motion_blur_s: float = Field(default=0.0, ge=0, le=0.05)
    """The exposure time of the color cameras."""
    rolling_shutter_s: float = Field(default=0.0, ge=0, le=0.05)
    """The delay from the first row of a color image to the last."""

    specular: float = Field(default=0.0, ge=0, le=1)
    """The peak of the highlights in the polarization image, as a fraction of full scale."""
    exposure: float = Field(default=1.0, gt=0, le=100)
    """The relative exposure of the polarization camera. Above about 1.2, bright cloth saturates."""
    shot_noise: bool = False
    """Whether the polarization image has photon shot noise."""

    @classmethod
    def from_preset(cls, name: str, **overrides: object) -> Self:
        """Return the "studio" or "field" conditions, with the fields in `overrides` replaced.

        Raises:
            PolarrigError: There is no preset `name`, or an override is invalid.
        """
        if name not in CONDITION_PRESETS:
            raise PolarrigError(f"Unknown conditions {name!r}; expected {list(CONDITION_PRESETS)}.")
        values = CONDITION_PRESETS[name].model_dump() | overrides
        return cls.from_dict(values, f"The {name} conditions")


DEFAULT_CONDITIONS = Conditions()
FIELD_CONDITIONS = Conditions(
    clutter=True,
    props=True,
    floor_work=True,
    loose_clothing=True,
    unmodelled_shape=True,
    calibration_error_m=0.01,
    calibration_error_deg=0.15,
    multipath_bias_m=0.025,
    dark_bias_m=0.012,
    grazing_bias_m=0.015,
    hair_dropouts=True,
    joint_drift_m=0.015,
    shadows=True,
    motion_blur_s=0.016,
    rolling_shutter_s=0.02,
)
CONDITION_PRESETS = {"studio": DEFAULT_CONDITIONS, "field": FIELD_CONDITIONS}
