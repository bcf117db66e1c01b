"""Tests of a PHSPD export's contents against the simulator's ground truth."""

import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from scipy.io import loadmat
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from annotate.export.dataset.pinholes import PinholeView, create_pinhole_views
from annotate.export.dataset.warp import BilinearWarp
from annotate.export.run import export
from annotate.labels import load_labels
from annotate.reconstruction.masks import render_silhouette
from annotate.run import annotate
from annotate.verify.run import verify
from fitting.model_files import load_body_model
from polarrig.geometry.camera import Rig
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import normalize_vectors, transform_points
from polarrig.importers.phspd import import_phspd
from polarrig.phspd import published
from polarrig.phspd.dataset import Dataset
from polarrig.phspd.manifest import Manifest
from polarrig.polarization import demosaic_image
from polarrig.study import Study
from simulation.sensors.rig import build_phspd_rig
from simulation.truth import load_truth

FRAME = 5


def render_true_surface(truth, camera, time_s):
    """Return the ray hits and normals of the true clothed surface in an undistorted camera."""
    surface, pinhole = truth.surface(time_s), PinholeView(truth.rig[camera]).camera
    hits = cast_rays(pinhole, surface.vertices, surface.faces, closed=True)
    return hits, hits.pad_to_image(
        normalize_vectors(
            hits.interpolate_image(surface.normals @ pinhole.camera_from_world[:3, :3].T)
        )
    )


def measure_normal_error(normals, expected):
    """Return the mean angular error in degrees, and the fraction of true pixels with a label."""
    both = normals.any(-1) & expected.any(-1)
    error_deg = np.degrees(np.arccos((normals * expected).sum(-1)[both].clip(-1, 1)))
    return error_deg.mean(), both.sum() / expected.any(-1).sum()


@pytest.fixture
def original_dataset(export_copy):
    """The export, reduced to the files that the original dataset's download has."""
    for name in (
        ".export",
        "meta",
        "surface",
        "polar_normal",
        "polarization_lossless",
        "mask/color3_mask",
    ):
        shutil.rmtree(export_copy / name)
    for path in (export_copy / "manifest.json", *export_copy.glob("CamParams-*")):
        path.unlink()
    for directory in list(export_copy.glob("color/view*")):
        directory.rename(directory.with_name(f"color_{directory.name}"))
    return export_copy


def test_files_are_consistent_when_read_like_the_authors_readers(shared_export, first_take):
    """Use their paths, line splitting, quaternions, millimetres and mirroring, not our reader."""
    stored = pickle.loads((shared_export / "CamParams0909.pkl").read_bytes())
    line = (
        (shared_export / "pose" / first_take / "pose.txt")
        .read_text()
        .splitlines(True)[FRAME]
        .split(" ")
    )
    joints_mm = np.array([float(cell) for cell in line[1:]]).reshape(24, 3) * 1000

    def apply_transform(points, key):
        return Rotation.from_quat(np.roll(stored[key][:4], -1)).apply(points) + stored[key][4:]

    def project_points(points, key):
        return np.rint(points[:, :2] / points[:, 2:] * stored[key][:2] + stored[key][2:4]).astype(
            int
        )

    boxes = {}
    for view, points, intrinsics_key in (
        ("polar", joints_mm, "param_p"),
        ("color2", apply_transform(apply_transform(joints_mm, "d2p"), "cd2"), "param_c2"),
    ):
        path = shared_export / f"mask/{view}_mask/{first_take}/mask_{FRAME}.pkl"
        crop, *boxes[view] = pickle.loads(path.read_bytes())
        u, v = (project_points(points, intrinsics_key) - boxes[view][::2]).T
        assert crop[v, u].mean() > 0.85
    row = np.loadtxt(shared_export / "bbx" / first_take / "bbx.txt", int)[FRAME]
    assert row.tolist() == [FRAME, *boxes["polar"], *boxes["color2"]]

    depth = cv2.imread(str(shared_export / f"depth/view3/{first_take}/depth_{FRAME}.png"), -1)[
        :, ::-1
    ]
    uv = (
        loadmat(shared_export / f"depth_segmentation/view3/{first_take}/seg_depth_{FRAME}.mat")[
            "uv"
        ]
        - 1
    )
    rays = np.column_stack(
        [(uv - stored["param_d3"][2:4]) / stored["param_d3"][:2], np.ones(len(uv))]
    )
    distances_mm, _ = KDTree(apply_transform(joints_mm, "d3p")).query(
        rays * depth[uv[:, 1], uv[:, 0], None]
    )
    assert len(uv) > 1000 and distances_mm.max() < 350

    lossless = Dataset.open(shared_export).takes[first_take].image("polar", FRAME)
    for name, channels in (("polar0-45", [0, 1]), ("polar90-135", [2, 3])):
        packed = cv2.imread(
            str(shared_export / f"polarization_images/{first_take}/{name}_{FRAME}.jpg")
        )
        assert np.abs(packed[..., :2] - lossless[..., channels].astype(int)).mean() < 1
        assert packed[..., 2].mean() < 1


def test_bodies_equal_labels_in_polarization_camera_frame(shared_study, shared_export, first_take):
    take, labels = (
        Dataset.open(shared_export).takes[first_take],
        load_labels(shared_study, first_take),
    )
    polar = shared_study.rig(shared_study.read_take_info(first_take))["polar"]
    body = load_body_model().with_shape(take.bodies.betas[0])
    posed = body.with_pose(take.bodies.poses, take.bodies.translations)
    world_vertices = body.with_pose(labels.poses, labels.translations).vertices
    np.testing.assert_allclose(
        posed.vertices, transform_points(polar.camera_from_world, world_vertices), atol=1e-5
    )
    np.testing.assert_allclose(posed.joints, take.bodies.joints, atol=1e-5)


def test_normals_clothing_and_segmentation_match_true_surface(
    shared_study, shared_export, first_take
):
    take, truth = (
        Dataset.open(shared_export).takes[first_take],
        load_truth(shared_study, first_take),
    )
    time_s = truth.frame_times_s[FRAME]
    _, expected = render_true_surface(truth, "polar", time_s)
    error_deg, coverage = measure_normal_error(take.normals(FRAME).full(take.camera.size), expected)
    assert error_deg < 9 and coverage > 0.95  # The rig has a quarter of the real depth pixels.

    bodies, model = take.bodies, load_body_model()
    body = model.with_shape(bodies.betas[0]).with_pose(
        bodies.poses[FRAME], bodies.translations[FRAME]
    )
    clothing, surface = take.read_clothing(FRAME), truth.surface(time_s)
    tree = KDTree(transform_points(truth.rig["polar"].camera_from_world, surface.vertices))
    clothed_error_m, body_error_m = (
        tree.query(vertices[clothing.observed])[0].mean()
        for vertices in (clothing.displace_vertices(body.vertices, model.faces), body.vertices)
    )
    assert clothed_error_m < 0.7 * body_error_m and 0.25 < clothing.observed.mean() < 0.75

    recorded = shared_study.take(first_take)
    time_ns = recorded.views["depth1"].images.times_ns[recorded.image_indices["depth1"][FRAME]]
    hits, _ = render_true_surface(truth, "depth1", time_ns / 1e9)
    segmentation, expected = take.read_segmentation(FRAME, "depth1"), hits.pad_to_image(hits.mask)
    assert (segmentation & expected).sum() > 0.95 * segmentation.sum() > 0.8 * expected.sum()


def test_original_layout_opens_with_estimated_normals_and_polarimetry(
    shared_study, original_dataset, first_take
):
    take, truth = (
        Dataset.open(original_dataset).takes[first_take],
        load_truth(shared_study, first_take),
    )
    assert (take.frame_count, take.subject_entry.gender, take.subject_entry.split) == (
        8,
        "female",
        "train",
    )
    _, true_normals = render_true_surface(truth, "polar", truth.frame_times_s[FRAME])
    error_deg, coverage = measure_normal_error(
        take.normals(FRAME).full(take.camera.size), true_normals
    )
    assert error_deg < 16 and coverage > 0.85
    estimated, expected = take.camera.polarimetry, truth.rig["polar"].polarimetry
    assert estimated.angle_sign == expected.angle_sign
    assert estimated.angle_zero_deg == pytest.approx(expected.angle_zero_deg, abs=5)
    assert verify(original_dataset, workers=1).problems == []


@pytest.mark.parametrize(
    ("dataset", "max_error_m"), [("export_copy", 0.015), ("original_dataset", 0.025)]
)
def test_dataset_can_be_imported_and_annotated_again(
    request, shared_study, tmp_path, first_take, dataset, max_error_m
):
    root, study = request.getfixturevalue(dataset), tmp_path / "reimported"
    blank_path = next(root.glob(f"color/*view1/{first_take}/color_2.jpg"))
    cv2.imencode(".jpg", np.zeros((540, 960, 3), np.uint8))[1].tofile(blank_path)
    assert [info.name for info in import_phspd(study, root, takes=[first_take], fps=30)] == [
        first_take
    ]
    assert import_phspd(study, root, takes=[first_take], fps=30) == []
    assert not annotate(study, workers=1).failed
    labels, truth = load_labels(Study.open(study), first_take), load_truth(shared_study, first_take)
    expected = transform_points(truth.rig["polar"].camera_from_world, truth.body().joints)
    assert np.linalg.norm(labels.joints - expected, axis=-1).mean() < max_error_m
    assert labels.evidence["missing_images"][2] == 1
    output_directory = tmp_path / "second export"
    assert export(study, output_directory, workers=1).written == [first_take]
    for parent in ("color/*view2", "depth/view2", "polarization_images"):
        before, after = (
            set(map(Path.read_bytes, directory.glob(f"{parent}/{first_take}/*")))
            for directory in (root, output_directory)
        )
        assert len(after) > 4 and after <= before
    assert Manifest.load(output_directory).takes[first_take].missing["color1"] == [2]
    assert (output_directory / "polarization_lossless").exists() == (dataset == "export_copy")


def test_each_incompatibility_with_authors_readers_is_reported(shared_export, first_take):
    manifest = Manifest.load(shared_export)
    take = manifest.takes[first_take].model_copy(update={"sizes": published.IMAGE_SIZES})
    subject = manifest.subjects["subject01"].model_copy(
        update={"gender": "female", "body_model": "basicModel_f_lbs_10_207_0_v1.0.0"}
    )

    def describe_incompatibilities(name="subject01", subject=subject, **takes):
        entries = {f"{name}_a": take.model_copy(update={"subject": name}), **takes}
        return " ".join(
            published.find_incompatibilities(Manifest(subjects={name: subject}, takes=entries))
        )

    assert describe_incompatibilities() == ""
    assert "not named subject01" in describe_incompatibilities("Ann")
    assert "genders" in describe_incompatibilities("subject02")
    assert "SMPL v1.0.0" in describe_incompatibilities(subject=manifest.subjects["subject01"])
    assert "three Kinects" in describe_incompatibilities(subject01_b=manifest.takes[first_take])
    assert "calibrations" in describe_incompatibilities(
        subject01_b=take.model_copy(update={"calibration": "b"})
    )
    assert "do not begin" in describe_incompatibilities(walk=take)


def test_cameras_with_custom_names_are_numbered_by_device():
    devices = {"1": "left", "2": "right", "3": "back"}
    cameras = [
        replace(
            camera,
            name=f"{camera.kind} {devices[camera.name[-1]]}",
            device=devices[camera.name[-1]],
        )
        if camera.device
        else camera
        for camera in build_phspd_rig()
        if camera.name != "depth1"
    ]
    exported_names = {
        view.source_camera.name: view.camera.name
        for view in create_pinhole_views(Rig(tuple(cameras)))
    }
    assert (
        exported_names["color back"],
        exported_names["depth back"],
        exported_names["color left"],
    ) == (
        "color1",
        "depth1",
        "color2",
    )


@pytest.mark.parametrize(
    ("dtype", "channel_count"), [(np.uint8, 3), (np.uint16, 1), (np.uint16, 4)]
)
def test_warp_matches_opencv_remap(dtype, channel_count):
    rng, max_value = np.random.default_rng(0), np.iinfo(dtype).max
    image = rng.integers(max_value + 1, size=(37, 150, channel_count), dtype=dtype).squeeze()
    grid = np.stack(np.meshgrid(np.arange(150), np.arange(37)), axis=-1)
    positions = (np.rint((grid * 1.04 - 2) * 32) / 32).astype(np.float32)
    expected = cv2.remap(image, positions, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    np.testing.assert_allclose(
        BilinearWarp.from_source_positions(positions, channel_count)(image),
        expected.astype(int),
        atol=1,
    )


def test_mosaic_is_resampled_to_one_grid():
    camera = replace(build_phspd_rig(scale=0.1)["polar"], distortion=np.zeros(5))
    mosaic = np.random.default_rng(0).integers(
        256, size=2 * np.array(camera.size[::-1]), dtype="u1"
    )
    np.testing.assert_allclose(
        PinholeView(camera).undistort_image(mosaic), 255 * demosaic_image(mosaic), atol=0.51
    )


@pytest.mark.parametrize("shift", [(0, 0, 0), (0.9, 0.3, 0.6), (30, 0, 0)])
def test_silhouette_matches_ray_casting(shared_study, first_take, shift):
    truth = load_truth(shared_study, first_take)
    camera, model = PinholeView(truth.rig["color2"]).camera, load_body_model()
    hits = cast_rays(camera, vertices := truth.body().vertices[0] + shift, model.faces)
    assert (
        render_silhouette(camera, vertices, model).full(camera.size) != hits.pad_to_image(hits.mask)
    ).sum() <= 2
