"""The `phspd2022` format: the layout that the PHSPD authors' training code reads.

Their loader has no manifest. It assumes one window of the image and one of two calibrations, and
takes the split from the start of a take's name. So every take is resampled to the same camera, and
a take that is not named as PHSPD's are gets a prefix that selects its subject's split.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from annotate.export.dataset.chunk_inputs import ChunkInputs
from annotate.export.dataset.chunk_labeller import ChunkLabeller
from annotate.export.dataset.chunks import create_take_writer
from annotate.export.dataset.images import iterate_polarization_images
from annotate.export.dataset.pinholes import create_pinhole_views
from annotate.export.dataset.release import DatasetRelease
from annotate.export.dataset.takes import split_frames, transform_labels
from annotate.export.exporter import ExportContext, PerTakeExporter
from annotate.export.file_operations import remove_path, write_in_bulk
from annotate.export.state import ExportState
from annotate.export.study_index import StudyIndex
from annotate.export.take import ExportTake
from polarrig.geometry.camera import Camera, Rig
from polarrig.geometry.patch import ImagePatch
from polarrig.io.pickles import encode_pickle
from polarrig.io.png import encode_png
from polarrig.phspd import published
from polarrig.phspd.calibration import encode_rig, read_rig
from polarrig.phspd.labels import BodyLabels, encode_normals
from polarrig.phspd.layout import POLAR_CAMERA
from polarrig.phspd.views import is_blank
from polarrig.phspd.writer import encode_polarization_jpegs, write_if_changed
from polarrig.polarization import IDEAL_POLARIMETRY, calibrated, quantize_image
from polarrig.take import TakeInfo
from polarrig.utils.arrays import FloatArray, ImageArray
from polarrig.utils.files import escape_path_component

_DATASET_DIRECTORY = "dataset1"
_POSES, _IMAGES, _MASKS, _NORMALS = "polar_pose", "polar_images", "polar_mask", "polar_normal"
_BLUR_MARKER_FILE = "faces_blurred"
_LOADER_CACHE_PATTERN = "polar_*_files.pkl"
"""The loader stores its list of frames in these files, and never updates them."""
_FULL_SIZE = published.IMAGE_SIZES[POLAR_CAMERA]
_WINDOW_CORNER_PX, _WINDOW_SIDE_PX = (200, 50), 874
_SIZE = (512, 512)
_NAME_PREFIXES = {
    ("train", "female"): "subject01_study_",
    ("train", "male"): "subject02_study_",
    ("validation", "female"): "subject04_study_",
    ("validation", "male"): "subject04_study_",
    ("test", "female"): "subject07_study_",
    ("test", "male"): "subject11_study_",
}
"""By split and gender. The loader tests on subjects 04, 07 and 11."""


class Phspd2022Exporter(PerTakeExporter):
    """Writes the labelled frames to `dataset1/polar_{images,mask,normal,pose}/<take>/`."""

    _window_camera: Camera
    _directory_names: dict[str, str]

    def check_take(self, index: StudyIndex, info: TakeInfo, state: ExportState) -> None:
        """Also reject a take whose rig does not have exactly one polarization camera."""
        super().check_take(index, info, state)
        create_pinhole_views(index.study.rig(info))

    def find_output_paths(self, state: ExportState) -> list[Path]:
        root = state.output_directory / _DATASET_DIRECTORY
        name = escape_path_component(state.take_name)
        paths = (
            root / parent / (prefix + name)
            for parent in (_POSES, _IMAGES, _MASKS, _NORMALS)
            for prefix in sorted({"", *_NAME_PREFIXES.values()})
        )
        return [path for path in paths if path.exists()]

    def is_blurred(self, state: ExportState, release: DatasetRelease) -> bool:
        return any((path / _BLUR_MARKER_FILE).exists() for path in self.find_output_paths(state))

    def get_record_inputs(self, take: ExportTake) -> tuple[object, ...]:
        layout = self._directory_names[take.name], self._window_camera.matrix.tolist()
        return (*super().get_record_inputs(take), take.options.blur_faces, *layout)

    def export_takes(self, takes: Sequence[ExportTake], context: ExportContext) -> None:
        release, result = context.release, context.result
        root = release.output_directory / _DATASET_DIRECTORY
        result.failed |= release.find_conflicts(takes)
        if takes := [take for take in takes if take.name not in result.failed]:
            self._directory_names = {take.name: _choose_name(take, release) for take in takes}
            self._window_camera = _ensure_calibration(root, takes[0])
            super().export_takes(takes, context)
        for take in takes:
            if counts := result.counts.get(take.name):
                frame_count = len([*(root / _POSES / self._directory_names[take.name]).glob("*")])
                result.counts[take.name] = replace(counts, labelled_count=frame_count)
        if result.written or result.removed or result.failed:
            for path in root.glob(_LOADER_CACHE_PATTERN):
                remove_path(path)

    def write_take(self, take: ExportTake) -> None:
        """Start the take's directories afresh. Its frames follow in chunks."""
        for path in self.find_output_paths(take.state):
            remove_path(path)
        if take.options.blur_faces:
            write_if_changed(self._open_files(take).get_directory(_IMAGES) / _BLUR_MARKER_FILE, b"")

    def list_chunks(self, take: ExportTake) -> list[range]:
        return [frames for frames in split_frames(take) if take.labels.labelled[frames].any()]

    def write_chunk(self, take: ExportTake, frames: range) -> None:
        """Write each frame's pose last, because the loader lists the frames by their poses."""
        files, inputs = self._open_files(take), ChunkInputs(take, frames)
        labeller = ChunkLabeller(inputs, blur := take.options.blur_faces)
        bodies = transform_labels(take.labels, files.camera.camera_from_world)
        with write_in_bulk() as write_file:
            for frame, image in _iterate_window_images(inputs, files, blur):
                mask = files.warp_labels(labeller.render_mask(inputs.views[0], frame))
                if mask.values.any():
                    surface = labeller.observe_surface(frame)
                    normals = files.warp_labels(labeller.compute_surface_labels(frame, surface)[1])
                    for path, data in files.encode_frame(frame, image, mask, normals, bodies):
                        write_file(path, data)

    def _open_files(self, take: ExportTake) -> _TrainingFiles:
        return _TrainingFiles(
            take.state.output_directory / _DATASET_DIRECTORY,
            self._directory_names[take.name],
            create_take_writer(take).rig[POLAR_CAMERA],
            self._window_camera,
        )


@dataclass(frozen=True)
class _TrainingFiles:
    """Resamples one take's frames from its `camera` to `window_camera`, and encodes them."""

    root: Path
    directory_name: str
    camera: Camera
    window_camera: Camera

    def get_directory(self, parent: str) -> Path:
        return self.root / parent / self.directory_name

    def warp_image(self, pixels: ImageArray) -> ImageArray:
        """Return 8-bit ideal channels in the window. The layout cannot store a polarimetry."""
        channels = calibrated(pixels, self.camera.polarimetry)
        target = self.window_camera.with_scale(2)
        supersampled = _warp_image(channels, self.camera, target, cv2.INTER_LINEAR)
        return quantize_image(cv2.resize(supersampled, _SIZE, interpolation=cv2.INTER_AREA))

    def warp_labels(self, patch: ImagePatch) -> ImagePatch:
        """Return a mask or normals in the window, without blending across edges."""
        source = self.camera.with_crop(patch.left, patch.top, 0, 0)
        values = patch.values.astype(np.float32, copy=False)
        if not values.size:
            return ImagePatch(np.zeros((*_SIZE[::-1], *values.shape[2:]), np.float32))
        return ImagePatch(_warp_image(values, source, self.window_camera, cv2.INTER_NEAREST))

    def encode_frame(
        self,
        frame: int,
        image: ImageArray,
        mask: ImagePatch,
        normals: ImagePatch,
        bodies: BodyLabels,
    ) -> Iterator[tuple[Path, bytes]]:
        """Yield the five files of a frame, which must be one of `bodies.frames`."""
        row = int(np.searchsorted(bodies.frames, frame))
        joints = bodies.joints[row]
        parameters = bodies.betas[row], bodies.poses[row].ravel(), bodies.translations[row]
        joints_px = self.window_camera.project(joints)
        pose = (*(values[None] for values in parameters), joints, joints_px)
        first_pair, second_pair = encode_polarization_jpegs(np.moveaxis(image, -1, 0))
        for parent, name, data in (
            (_IMAGES, "polar0-45_{:04}.jpg", first_pair),
            (_IMAGES, "polar90-135_{:04}.jpg", second_pair),
            (_MASKS, "mask_{:04}.png", encode_png(mask.values.astype(np.uint8))),
            (_NORMALS, "normal_{:04}.pkl", encode_normals(normals, _SIZE)),
            (_POSES, "pose_{:04}.pkl", encode_pickle(pose)),
        ):
            yield self.get_directory(parent) / name.format(frame), data


def _warp_image(
    image: FloatArray, source: Camera, target: Camera, interpolation: int
) -> FloatArray:
    """Resample an image between two cameras that differ only in their intrinsic matrices."""
    affine = (source.matrix @ np.linalg.inv(target.matrix))[:2]
    return cv2.warpAffine(image, affine, target.size, flags=interpolation | cv2.WARP_INVERSE_MAP)


def _iterate_window_images(
    inputs: ChunkInputs, files: _TrainingFiles, blur: bool
) -> Iterator[tuple[int, ImageArray]]:
    for frames in inputs.iterate_batches():
        for frame, pixels in iterate_polarization_images(inputs, frames, blur):
            if inputs.labels.labelled[frame] and not is_blank(pixels):
                yield frame, files.warp_image(pixels)


def _choose_name(take: ExportTake, release: DatasetRelease) -> str:
    """Return the name of a take's directories, whose start the loader takes as the subject."""
    subject, name = take.handle.subject, escape_path_component(take.name)
    if subject in published.SUBJECT_NAMES and name.startswith(f"{subject}_"):
        return name
    is_female = take.handle.study.get_subject(subject).gender == "female"
    return _NAME_PREFIXES[release.assign_split(subject), "female" if is_female else "male"] + name


def _ensure_calibration(root: Path, take: ExportTake) -> Camera:
    """Return the camera of the loader's window. A new dataset gets the camera of `take`."""
    first_path, second_path = (root / name for name in published.CALIBRATION_FILE_NAMES)
    if not first_path.exists():
        camera = create_take_writer(take).rig[POLAR_CAMERA]
        camera = camera.with_scale(_FULL_SIZE[1] / camera.size[1])
        camera = camera.with_crop((camera.size[0] - _FULL_SIZE[0]) // 2, 0, *_FULL_SIZE)
        write_if_changed(first_path, encode_rig(Rig((camera,))))
    (camera,) = read_rig(first_path, {POLAR_CAMERA: _FULL_SIZE}, IDEAL_POLARIMETRY, None)
    write_if_changed(second_path, first_path.read_bytes())
    # The loader scales the principal point without the half-pixel offset of `Camera.with_scale`.
    matrix = camera.with_crop(*_WINDOW_CORNER_PX, *_SIZE).matrix
    matrix[:2] *= _SIZE[0] / _WINDOW_SIDE_PX
    return replace(camera, matrix=matrix, size=_SIZE)
