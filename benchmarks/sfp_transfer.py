"""The bundled run's normals on Mitsuba's images, without fine-tuning.

python -m benchmarks.sfp_transfer
"""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.common import print_metric
from benchmarks.mitsuba_frames import CAMERA, LABEL_FILE, list_frame_directories
from polarrig.io.polarization_files import group_input_files
from polarrig.polarization import calibrated
from sfp_models.evaluation.metrics import compute_angular_error_deg
from sfp_models.inference.predictor import Predictor
from sfp_models.pretrained import PRETRAINED_DIRECTORY

TEST_FRAMES = range(16, 40)
"""The earlier frames were used to develop the simulator and the training."""
IMAGE_FILE = "polar_0.png"


def measure_error_deg(run_directory: Path, frame_directories: Sequence[Path]) -> float:
    """Return the mean angular error as `evaluate` measures it, from the whole image."""
    predictor, errors_deg = Predictor(run_directory), []
    for directory in frame_directories:
        image = calibrated(group_input_files([directory / IMAGE_FILE])[0].read_pixels())
        normals, _ = predictor.estimate_normals(image, CAMERA).warp_to_image(CAMERA)
        errors_deg.append(compute_angular_error_deg(normals, np.load(directory / LABEL_FILE)))
    return float(np.mean(errors_deg))


def main() -> None:
    if not find_spec("mitsuba"):
        print_metric("Normals on Mitsuba's images", "skipped", "needs pip install mitsuba")
        return
    test_directories = list_frame_directories(TEST_FRAMES)
    error_deg = measure_error_deg(PRETRAINED_DIRECTORY, test_directories)
    print_metric("Normals without fine-tuning", f"{error_deg:.2f} deg", "< 10")


if __name__ == "__main__":
    main()
