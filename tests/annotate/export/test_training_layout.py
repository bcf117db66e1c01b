"""`export --format phspd2022`, read with the assumptions of the PHSPD authors' training loader."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from annotate.export.dataset import images
from annotate.export.run import export
from annotate.export.take import ExportTake
from polarrig import Dataset


def load_sample(root, take, frame):
    """Read one frame using only OpenCV, pickle and the loader's fixed window."""
    root = root / "dataset1"

    def load_pickle(name):
        return pickle.loads((root / name).read_bytes())

    def read_image(name):
        return cv2.imdecode(np.fromfile(root / name, np.uint8), cv2.IMREAD_UNCHANGED)

    fx, fy, cx, cy = load_pickle("CamParams0909.pkl")["param_p"][:4]
    intrinsics = np.array([[fx, fy], [cx - 200, cy - 50]]) * 512 / (924 - 50)
    names = (f"polar_images/{take}/polar{pair}_{frame:04}.jpg" for pair in ("0-45", "90-135"))
    angles, top, bottom, left, right = load_pickle(f"polar_normal/{take}/normal_{frame:04}.pkl")
    zenith, azimuth = maps = np.zeros((2, 512, 512))
    maps[:, top:bottom, left:right] = np.moveaxis(angles, -1, 0) / 1e4
    x, y = np.sin(zenith) * [np.sin(azimuth), np.cos(azimuth)]
    *parameters, joints, joints_px = load_pickle(f"polar_pose/{take}/pose_{frame:04}.pkl")
    assert joints[:, :2] / joints[:, 2:] * intrinsics[0] + intrinsics[1] == pytest.approx(joints_px)
    return SimpleNamespace(
        image=np.dstack([read_image(name)[..., :2] for name in names]) / 255,
        normals=np.dstack([x, y, np.cos(zenith) * (zenith > 0)]),
        mask=read_image(f"polar_mask/{take}/mask_{frame:04}.png"),
        parameters=np.concatenate([values[0] for values in parameters]),
        joints=joints,
        intrinsics=intrinsics,
    )


@pytest.fixture
def export_two_frames(study, tmp_path, monkeypatch):
    """Return a function that exports `study` with every frame but 2 and 5 flagged."""
    from_handle = ExportTake.from_handle
    monkeypatch.setattr(
        ExportTake,
        "from_handle",
        lambda *arguments: replace(from_handle(*arguments), flagged_frames=(0, 1, 3, 4, 6, 7)),
    )
    return lambda **options: export(study, tmp_path / "out", "phspd2022", workers=1, **options)


def test_samples_agree_with_the_dataset_export(
    export_two_frames, shared_export, first_take, tmp_path
):
    result = export_two_frames(takes=[first_take])
    assert result.counts[first_take].labelled_count == 2
    names = {path.name for path in (tmp_path / "out").glob("dataset1/*/*/*")}
    assert {name[-8:-4] for name in names} == {"0002", "0005"}

    sample = load_sample(tmp_path / "out", first_take, 5)
    take = Dataset.open(shared_export).takes[first_take]
    bodies, row = take.bodies, list(take.bodies.frames).index(5)
    expected = np.r_[bodies.betas[row], bodies.poses[row].ravel(), bodies.translations[row]]
    assert sample.parameters == pytest.approx(expected, abs=1e-6)
    assert sample.joints == pytest.approx(bodies.joints[row], abs=1e-6)
    assert set(np.unique(sample.mask)) == {0, 1}
    rows, columns = np.nonzero(sample.mask)
    rays = (np.c_[columns, rows] - sample.intrinsics[1]) / sample.intrinsics[0]
    x, y = np.rint(take.camera.project(np.c_[rays, np.ones(len(rays))])).astype(int).T
    size = take.camera.size
    assert take.read_mask(5).full(size)[y, x].mean() > 0.99
    assert np.median(np.abs(take.polar(5)[y, x] - sample.image[rows, columns])) < 0.01
    normal_errors = take.normals(5).full(size)[y, x] + sample.normals[rows, columns]
    # Each export aligns the camera with the image in its own first frame of a chunk.
    assert np.quantile(np.abs(normal_errors), 0.95) < 0.03

    assert export_two_frames(takes=[first_take]).unchanged == [first_take]


def test_blur_persists_and_withdrawal_deletes_a_renamed_take(
    export_two_frames, study, first_take, second_take, tmp_path, monkeypatch
):
    def replace_with_grey(pixels_by_camera, *_):
        return {camera: np.full_like(pixels, 100) for camera, pixels in pixels_by_camera.items()}

    monkeypatch.setattr(images, "blur_faces", replace_with_grey)
    monkeypatch.setattr("polarrig.phspd.published.SUBJECT_NAMES", set())
    output_directory = tmp_path / "out"
    export_two_frames(takes=[first_take], blur_faces=True)
    assert export_two_frames().written == [second_take]
    names = sorted(path.name for path in output_directory.glob("dataset1/polar_pose/*"))
    # The first subject trains, and the second is among those that the loader tests on.
    assert names[0] in (f"subject{number}_study_{first_take}" for number in ("01", "02"))
    assert names[1] in (f"subject{number}_study_{second_take}" for number in ("07", "11"))
    assert load_sample(output_directory, names[1], 2).image.std() < 0.02

    loader_cache = output_directory / "dataset1" / "polar_test_files.pkl"
    loader_cache.touch()
    with study.editing() as settings:
        settings["subjects"]["subject02"]["withdrawn"] = True
    assert export_two_frames().removed == [second_take]
    assert not list(output_directory.rglob(f"*{second_take}"))
    assert not loader_cache.exists()
