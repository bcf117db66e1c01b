"""A simulated take as a real rig delivers it: PHSPD's layout at 15 fps, with sensor noise.

Noise makes a JPEG several times larger and slower to decode than a clean rendering.
"""

import os
import shutil
import time
import zlib
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from annotate.export.dataset.pinholes import PinholeView, create_pinhole_views
from annotate.labels import load_labels
from benchmarks.common import CACHE_DIRECTORY, list_cmu_motions
from polarrig.geometry.camera import Rig
from polarrig.geometry.transforms import transform_points
from polarrig.importers.phspd import import_phspd
from polarrig.io.images import encode_image
from polarrig.phspd.calibration import encode_rig
from polarrig.phspd.layout import POLAR_CAMERA, TakeFiles
from polarrig.phspd.views import read_times
from polarrig.phspd.writer import TakeWriter, encode_polarization_jpegs
from polarrig.study import Study
from polarrig.utils.arrays import ImageArray, IntArray
from polarrig.utils.processes import map_in_processes
from simulation.conditions import Conditions
from simulation.simulate import simulate
from simulation.truth import load_truth

FPS, NOISE_SIGMA, JPEG_QUALITY = 15, 2.0, 95
TAKE_NAME = "subject01_group1_time1"

_CALIBRATION_NAMES = "CamParams0906.pkl", "CamParams0909.pkl"


@dataclass(frozen=True)
class NoisyDataset:
    """A directory with a dataset of one take, and with its true joints in `truth.npz`."""

    directory: Path

    @classmethod
    def from_simulation(cls, frame_count: int, seed: int, clip: str) -> Self:
        """Return a dataset with the motion of a CMU `clip`. The first call simulates it."""
        dataset = cls(CACHE_DIRECTORY / f"noisy-{frame_count}-{seed}")
        if not dataset.truth_path.exists():
            shutil.rmtree(dataset.directory, ignore_errors=True)
            clips = [*list_cmu_motions("train"), *list_cmu_motions("test")]
            simulate(
                study_path := dataset.directory / "simulation",
                frames=frame_count,
                seed=seed,
                motions=[next(path for path in clips if path.stem == clip)],
                conditions=Conditions(fps=FPS, skeletons=False),
            )
            _convert_study(Study.open(study_path), dataset)
            shutil.rmtree(study_path)
        return dataset

    @property
    def files(self) -> TakeFiles:
        return TakeFiles(self.directory / "dataset", TAKE_NAME)

    @property
    def truth_path(self) -> Path:
        return self.directory / "truth.npz"

    def create_loop(self, directory: Path, frame_count: int) -> NoisyDataset:
        """Link a dataset into `directory` that plays this one forward and backward in turn."""
        loop, times_ns = NoisyDataset(directory), read_times(self.files)
        last_frame = len(times_ns[POLAR_CAMERA]) - 1
        cycles, phases = np.divmod(np.arange(frame_count), 2 * last_frame)
        frames = np.minimum(phases, 2 * last_frame - phases)
        for frame, source_frame in enumerate(frames):
            for source, path in zip(
                self.files.list_frame_paths(times_ns, source_frame),
                loop.files.list_frame_paths(times_ns, frame),
                strict=True,
            ):
                if source.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.hardlink_to(source)
        for name in _CALIBRATION_NAMES:
            (loop.files.root / name).hardlink_to(self.files.root / name)
        start_ns, end_ns = times_ns[POLAR_CAMERA][[0, -1]]
        TakeWriter(loop.files, Rig(())).write_times(
            {
                camera: 2 * (end_ns - start_ns) * cycles
                + np.where(phases > last_frame, 2 * end_ns - values[frames], values[frames])
                for camera, values in times_ns.items()
            }
        )
        with np.load(self.truth_path) as truth:
            np.savez(loop.truth_path, joints=truth["joints"][frames], angles=truth["angles"])
        return loop

    def import_study(self, directory: Path) -> Path:
        """Replace `directory` with a new study of the dataset, and return it."""
        shutil.rmtree(directory, ignore_errors=True)
        with np.load(self.truth_path) as truth:
            zero_deg, sign = truth["angles"]
        import_phspd(directory, self.files.root, polarizer_angles=(zero_deg, int(sign)))
        return directory

    def measure_decoding_ms(self, sample_count: int = 40) -> float:
        """Return the CPU time in which OpenCV decodes each image of a frame once."""
        cv2.setNumThreads(1)
        frames = np.linspace(0, self.files.count_frames() - 1, sample_count, dtype=int)
        cameras = self.files.find_cameras()
        paths = [path for frame in frames for path in self.files.list_frame_paths(cameras, frame)]
        paths, start_s = [*filter(Path.exists, paths)], time.process_time()
        for path in paths:
            cv2.imread(path, cv2.IMREAD_UNCHANGED)
        return 1000 * (time.process_time() - start_s) / sample_count

    def measure_joint_error_mm(self, study: Path) -> tuple[float, float]:
        """Return the mean joint error of a study's labels, and the fraction of frames labelled."""
        labels = load_labels(Study.open(study), TAKE_NAME)
        with np.load(self.truth_path) as truth:
            errors_m = np.linalg.norm(labels.joints - truth["joints"], axis=-1)
        return 1000 * errors_m[labels.labelled].mean(), labels.labelled.mean()


def _convert_study(study: Study, dataset: NoisyDataset) -> None:
    """Write the take's images with noise, its calibration, its timestamps and lastly its truth."""
    rig, take = study.rig(study.read_take_info(TAKE_NAME)), study.take(TAKE_NAME)
    views = create_pinhole_views(rig)
    writer = TakeWriter(dataset.files, Rig(tuple(view.camera for view in views)))
    chunks = np.array_split(np.arange(len(take)), worker_count := os.cpu_count() or 1)
    write_chunk = partial(_write_images, study, dataset.files)
    with map_in_processes(write_chunk, chunks, worker_count) as results:
        list(results)
    for name in _CALIBRATION_NAMES:
        writer.write_file(dataset.files.root / name, encode_rig(writer.rig))
    names = {view.camera.name: view.source_camera.name for view in views}
    writer.write_times(
        {
            new: take.views[old].images.times_ns[take.image_indices[old]]
            for new, old in names.items()
        }
    )
    camera, world_joints = views[0].camera, load_truth(study, TAKE_NAME).body().joints
    np.savez(
        dataset.truth_path,
        joints=transform_points(camera.camera_from_world, world_joints),
        angles=[camera.polarimetry.angle_zero_deg, camera.polarimetry.angle_sign],
    )


def _write_images(study: Study, files: TakeFiles, frames: IntArray) -> None:
    take, rig = study.take(TAKE_NAME), study.rig(study.read_take_info(TAKE_NAME))
    for frame, view in product(frames.tolist(), create_pinhole_views(rig)):
        cv2.setRNGSeed(zlib.crc32(f"{frame} {view.camera.name}".encode()) // 2)
        image = take.image(view.source_camera.name, frame)
        contents = _encode_noisy_image(view, view.undistort_image(image and image.pixels))
        paths = files.list_image_paths(view.camera.name, frame)
        for path, data in zip(paths, contents, strict=False):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)


def _encode_noisy_image(view: PinholeView, pixels: ImageArray) -> list[bytes]:
    """Return the contents of an image's files. Simulated depth has its own noise."""
    if view.camera.kind == "polarization":
        return encode_polarization_jpegs(_add_noise(np.moveaxis(pixels, -1, 0)))
    mirrored = cv2.flip(pixels, 1)
    if view.camera.kind == "depth":
        return [encode_image(".png", mirrored)]
    return [encode_image(".jpg", _add_noise(mirrored), (cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY))]


def _add_noise(pixels: ImageArray) -> ImageArray:
    noise = np.empty((len(pixels), pixels[0].size), np.int16)
    cv2.randn(noise, 0, NOISE_SIGMA)
    return (pixels + noise.reshape(pixels.shape)).clip(0, 255).astype(np.uint8)
