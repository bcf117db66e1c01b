"""`sfp predict` with the bundled run: joint errors, the real PHSPD frame, and CPU time.

python -m benchmarks.sfp_predict
"""

import time
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import cv2
import numpy as np
import torch

from benchmarks.common import (
    CACHE_DIRECTORY,
    get_real_data_directory,
    list_cmu_motions,
    print_metric,
)
from benchmarks.sfp import format_joint_errors
from polarrig.io.images import encode_image
from polarrig.io.polarization_files import group_input_files
from polarrig.phspd.calibration import read_rig
from polarrig.polarization import IDEAL_POLARIMETRY, quantize_image, sample_mosaic
from sfp_models.evaluation import evaluate
from sfp_models.inference.body_fit import get_marker_sets, locate_keypoints
from sfp_models.inference.detection import DETECTOR_SOURCE, detect_people
from sfp_models.inference.people import estimate_people
from sfp_models.inference.predictor import Predictor
from sfp_models.inference.scale import ScaleReference
from sfp_models.inference.source_image import SourceImage
from sfp_models.prediction import predict
from sfp_models.pretrained import PRETRAINED_DIRECTORY
from simulation.sfp_set import simulate_sfp_set

WINDOW_LEFT_PX, WINDOW_TOP_PX, WINDOW_SIDE_PX = 200, 50, 874
"""The part of PHSPD's 1224 x 1024 image that the real frame shows."""
JOINT_ROWS = {"Stage 2": "", "Refined": "refined_", "With the height": "known_height_"}


def benchmark_joints() -> None:
    dataset = CACHE_DIRECTORY / "sfp" / "prediction-set"
    if not dataset.exists():
        motions = {"motions": list_cmu_motions("train"), "test_motions": list_cmu_motions("test")}
        simulate_sfp_set(dataset, subjects=200, frames=5, realistic=True, **motions)
    with patch("sfp_models.evaluation.run._SLOW_METRIC_FRAME_COUNT", 1):
        metrics = evaluate(PRETRAINED_DIRECTORY, dataset).figures
    print_metric("Normals", f"{metrics['normals_deg']:.1f} deg")
    print_metric("Frames with a person found", f"{metrics['detected_percent']:.0f}%")
    for title, prefix in JOINT_ROWS.items():
        for translation, target in (("true", "< 30"), ("predicted", "< 80 with the height")):
            errors = format_joint_errors(metrics, f"{prefix}{translation}_translation")
            print_metric(f"{title}, {translation} translation", errors, target)


def read_real_frame() -> SourceImage:
    directory = get_real_data_directory() / "phspd"
    pixels = group_input_files([directory / "polar0-45_0001.jpg"])[0].read_pixels()
    sizes = {"polar": (1224, 1024)}
    (camera,) = read_rig(directory / "CamParams0906.pkl", sizes, IDEAL_POLARIMETRY, None)
    camera = camera.with_crop(WINDOW_LEFT_PX, WINDOW_TOP_PX, WINDOW_SIDE_PX, WINDOW_SIDE_PX)
    return SourceImage(pixels, camera.with_scale(len(pixels) / WINDOW_SIDE_PX))


def benchmark_real_frame(image: SourceImage) -> None:
    (person,) = estimate_people(Predictor(PRETRAINED_DIRECTORY), image, None, ScaleReference())
    keypoints = detect_people(image.detector_image)[0].keypoints
    is_used = get_marker_sets()[DETECTOR_SOURCE].is_used & (keypoints[:, 2] > 0)
    residuals_px = image.camera.project(locate_keypoints(person.body)) - keypoints[:, :2]
    errors_px = np.linalg.norm(residuals_px[is_used], axis=1)
    facing_deg = np.degrees(np.arccos(-person.body.posed_body.world_from_joint[0, 2, 2]))
    print_metric("Real frame: angle from facing the camera", f"{facing_deg:.0f} deg")
    value = f"mean {errors_px.mean():.1f} px, max {errors_px.max():.1f}"
    print_metric("Real frame: distance from the keypoints", value, "< 8")
    print_metric("Real frame: confidence", f"{person.confidence:.2f}")


def benchmark_speed(image: SourceImage, directory: Path) -> None:
    """Time the real mosaics, and the real frame enlarged to a noisy mosaic of the same size."""
    channels = cv2.resize(image.pixels, (WINDOW_SIDE_PX,) * 2) / 255
    channels = np.pad(channels, ((50, 100), (200, 150), (0, 0)), mode="edge")
    mosaic = np.random.default_rng(0).normal(sample_mosaic(channels), 1 / 255)
    (person_path := directory / "person.png").write_bytes(
        encode_image(".png", quantize_image(mosaic))
    )
    with patch("sfp_models.prediction.Predictor", cache(Predictor)):
        for path in [*sorted(get_real_data_directory().glob("mosaics/*.png")), person_path]:
            times_s = []
            for _ in range(4):
                start_s = time.process_time()
                (prediction,) = predict(PRETRAINED_DIRECTORY, [path], directory)
                times_s.append(time.process_time() - start_s)
            value = f"{len(prediction.confidences)} bodies in {np.median(times_s[1:]):.2f} s"
            print_metric(path.name, value, "< 0.3 s")


def main() -> None:
    torch.set_num_threads(1)
    image = read_real_frame()
    benchmark_real_frame(image)
    with TemporaryDirectory() as directory:
        benchmark_speed(image, Path(directory))
    benchmark_joints()


if __name__ == "__main__":
    main()
