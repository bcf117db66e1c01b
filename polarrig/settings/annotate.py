"""The `[annotate]` table of `study.toml`."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from polarrig.utils.strict_model import StrictModel

PeopleCount = Annotated[int, Field(ge=1)] | Literal["all"]

_RECIPE_DEFAULTS: dict[str, dict[str, object]] = {
    "zou2020": {
        "triangulated_joints": False,
        "kinect_repairs": False,
        "bone_orientations": False,
        "shift_vectors": False,
        "smoothing": False,
        "face_and_hands": False,
        "foot_contact": False,
        "exposure_times": False,
        "clothing": False,
        "depth_biases": False,
        "surface": "nearest_point",
    }
}


class AnnotateSettings(StrictModel):
    """Settings of the annotation pipeline. The field names are part of its cache keys."""

    recipe: Literal["default", "zou2020"] = "default"
    """Selects the defaults of the other settings. `zou2020` is the PHSPD paper's method: it fits
    the mean of the gated Kinect joints, and then each vertex to its nearest depth point."""

    people: PeopleCount = 1
    """How many people to label in each take, or `"all"`. Those nearest to `subject_near_m`
    count."""
    subject_near_m: tuple[float, float, float] | None = None
    """A point `[x, y, z]` in the calibration's world. Whoever stays nearest to it is the subject,
    and a take fails if nobody comes within 2 m. The default is the capture volume's centre."""
    detector: str = Field(default="mediapipe", min_length=1)
    """`"mediapipe"`, or a ViTPose model's Hugging Face name or directory (relative to the
    study)."""
    detect_every_s: float = Field(default=0.27, ge=0, le=0.3)
    """The longest interval between detector runs while the motion is smooth. Without depth, it is
    at most 1/30 s. With 0, the detector runs on every image."""
    gate_px: float = Field(default=50.0, gt=0)
    """Maximum distance between a projected joint and its 2D detection, as in Zou et al. 2020.

    It applies at an image height of 1080 and scales with the height; about 14 cm at 3 m.
    """
    max_missing_joints: int = Field(default=2, ge=0, le=10)
    """How many of the 14 main joints may be missing in a labelled frame, as in Zou et al. 2020."""
    synchronize: bool = True
    """Estimate the time offsets and clock drifts of imported footage from the people's motion."""
    moved_cameras: Literal["auto", "repair", "report", "ignore"] = "auto"
    """What to do about a camera that has moved since the calibration. `auto` repairs it if at least
    two depth cameras confirm the move, and otherwise refuses the take."""

    triangulated_joints: bool = True
    """Fit to the joints that are triangulated from the colour views."""
    kinect_joints: bool = True
    """Fit to the skeletons that Kinect V2 cameras report."""
    kinect_repairs: bool = True
    """Correct a Kinect's left/right swaps, and drop its joints that contradict other data."""
    reprojection: bool = False
    """Fit to each view's 2D joints, as MuVS does, instead of the triangulated joints."""
    silhouettes: bool = False
    """Also fit to the outline of the detector's mask in each colour view."""
    surface: Literal["cloud", "nearest_point", "none"] = "cloud"
    """How depth is used: as a robust point cloud, by each vertex's nearest point, or not at all."""

    bone_orientations: bool = True
    """Start each fit from the bones' orientations, which do not depend on the body shape."""
    shift_vectors: bool = True
    """Correct the constant offset between each detected joint and the body model's joint."""
    shape: bool = True
    """If false, every subject has the body model's mean shape."""
    clothing: bool = True
    """Estimate a clothing thickness over each bone, so that clothes do not enlarge the body."""
    depth_biases: bool = True
    """Solve for each depth camera's position error and range errors together with the body."""
    pose_prior: bool = True
    """Prefer poses that are common in motion capture data."""
    joint_limits: bool = True
    """Keep each joint's rotation within its anatomical range."""
    smoothing: bool = True
    """Penalize acceleration between frames."""
    face_and_hands: bool = True
    """Measure the rotation of the head and the hands with two more networks, without depth."""
    foot_contact: bool = True
    """Hold a planted foot still, in a take without depth."""
    exposure_times: bool = True
    """If false, all images of a frame are treated as simultaneous."""

    @model_validator(mode="before")
    @classmethod
    def _apply_recipe_defaults(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return _RECIPE_DEFAULTS.get(str(values.get("recipe")), {}) | values
        return values
