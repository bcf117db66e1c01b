"""The constants that the PHSPD authors' readers hard-code, and a compatibility check for them."""

from polarrig.phspd.layout import POLAR_CAMERA
from polarrig.phspd.manifest import Manifest
from polarrig.settings import Gender, Split


def _format_subject_names(*numbers: int) -> set[str]:
    return {f"subject{number:02}" for number in numbers}


CALIBRATION_FILE_NAMES = ("CamParams0906.pkl", "CamParams0909.pkl")
SUBJECT_NAMES = _format_subject_names(*range(1, 13))
IMAGE_SIZES = {POLAR_CAMERA: (1224, 1024)} | {
    f"{kind}{view}": size
    for kind, size in (("color", (1920, 1080)), ("depth", (512, 424)))
    for view in (1, 2, 3)
}
"""Each camera's (width, height) in pixels."""
BODY_MODELS = {
    gender: f"basicModel_{gender[0]}_lbs_10_207_0_v1.0.0" for gender in ("female", "male")
}
"""The name of the SMPL model file for each gender."""

_FIRST_CALIBRATION_SUBJECTS = _format_subject_names(4, 5, 6, 9, 11, 12)
_FEMALE_SUBJECTS = _format_subject_names(1, 7, 10)
_TEST_SUBJECTS = _format_subject_names(7, 11, 12)
_VALIDATION_SUBJECTS = _format_subject_names(4)


def parse_subject_name(take: str) -> str:
    """Return the subject's name from a take's name, such as `subject01_group1_time1`."""
    return take.partition("_")[0]


def get_calibration_file_name(subject: str) -> str:
    """Return the name of the calibration file that the authors' readers open for `subject`."""
    return CALIBRATION_FILE_NAMES[0 if subject in _FIRST_CALIBRATION_SUBJECTS else 1]


def get_gender(subject: str) -> Gender:
    """Return the gender of a PHSPD subject, or "neutral" for any other name."""
    if subject not in SUBJECT_NAMES:
        return "neutral"
    return "female" if subject in _FEMALE_SUBJECTS else "male"


def get_split(subject: str) -> Split:
    """Return the paper's split for a PHSPD subject, or "train" for any other name."""
    if subject in _TEST_SUBJECTS:
        return "test"
    return "validation" if subject in _VALIDATION_SUBJECTS else "train"


def select_published_calibrations(manifest: Manifest) -> dict[str, str]:
    """Map each of `CALIBRATION_FILE_NAMES` to the calibration file to copy under that name.

    A name that no subject uses gets the first take's calibration.
    """
    takes = list(manifest.takes.values())
    selected = {}
    for name in CALIBRATION_FILE_NAMES if takes else ():
        matching = (take for take in takes if get_calibration_file_name(take.subject) == name)
        selected[name] = next(matching, takes[0]).calibration
    return selected


def find_incompatibilities(manifest: Manifest) -> tuple[str, ...]:
    """Describe each assumption of the authors' readers that is violated, with one example."""
    subjects, takes = manifest.subjects, manifest.takes
    calibrations = select_published_calibrations(manifest)
    violations = {
        "the body model is not SMPL v1.0.0": [
            subject.body_model
            for subject in subjects.values()
            if BODY_MODELS.get(subject.gender, "v1.0.0").lower() not in subject.body_model.lower()
        ],
        "the rig is not three Kinects and a polarization camera at PHSPD's sizes": [
            name for name, take in takes.items() if take.sizes != IMAGE_SIZES
        ],
        "subjects are not named subject01 to subject12": [
            name for name in subjects if name not in SUBJECT_NAMES
        ],
        "takes' names do not begin with their subject's and an underscore": [
            name for name, take in takes.items() if not name.startswith(f"{take.subject}_")
        ],
        "genders are not PHSPD's, where 01, 07 and 10 are female and the others male": [
            name
            for name, subject in subjects.items()
            if get_gender(name) not in ("neutral", subject.gender)
        ],
        "calibrations are not one for subjects 04, 05, 06, 09, 11 and 12 and one for the others": [
            name
            for name, take in takes.items()
            if take.calibration != calibrations[get_calibration_file_name(take.subject)]
        ],
    }
    return tuple(
        f"{description} ({examples[0]}{', and others' if len(set(examples)) > 1 else ''})"
        for description, examples in violations.items()
        if examples
    )
