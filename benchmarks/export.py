"""The export's normal labels against PHSPD's own method, and its clothed surface."""

import shutil
from pathlib import Path

import cv2
import numpy as np

from annotate.export.dataset.pinholes import PinholeView
from benchmarks.common import (
    CACHE_DIRECTORY,
    list_cmu_motions,
    print_metric,
    run_polarrig,
)
from fitting.model_files import load_body_model
from polarrig.geometry.depth_normals import unproject_masked_pixels
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import normalize_vectors, transform_points
from polarrig.phspd.dataset import Dataset, DatasetTake
from polarrig.study import Study
from polarrig.utils.arrays import FloatArray
from simulation.conditions import CONDITION_PRESETS, Conditions
from simulation.scene import Surface
from simulation.simulate import simulate
from simulation.truth import load_truth
from tools.closest_points import build_closest_point_matrix

OUTPUT_DIRECTORY = CACHE_DIRECTORY / "export-out"


def compute_phspd_normals(take: DatasetTake, frame: int) -> FloatArray:
    """Compute a normal map by a reimplementation of PHSPD's depth2normal.py.

    Each view's points are projected into the polarization image. A plane is fitted to those within
    30 mm of the mean of each 9x9 window, the views' normals are summed with no occlusion test,
    and holes of one pixel are filled.
    """
    camera = take.rig["polar"]
    normal_sum = np.zeros((*camera.size[::-1], 3))
    for depth_camera in take.rig.get_cameras_of_kind("depth"):
        depth_m = depth_camera.depth_m(take.image(depth_camera.name, frame))
        mask = take.read_segmentation(frame, depth_camera.name)
        _, _, points = unproject_masked_pixels(depth_camera, depth_m, mask)
        points = transform_points(depth_camera.world_from_camera, points)
        pixels = camera.project(points)
        is_in_image = camera.contains_pixels(pixels)
        if is_in_image.sum() < 2000:
            continue
        columns, rows = pixels[is_in_image].astype(int).T
        z_m = np.zeros(camera.size[::-1])
        z_m[rows, columns] = points[is_in_image, 2]
        point_map = np.pad(camera.pixel_rays * z_m[..., None], [(4, 4), (4, 4), (0, 0)])
        point_counts = cv2.boxFilter((z_m > 0).astype(np.float32), -1, (9, 9), normalize=False)
        rows, columns = np.nonzero(point_counts > 5.5)
        windows = np.lib.stride_tricks.sliding_window_view(point_map, (9, 9), (0, 1))
        neighbors = windows[rows, columns].reshape(-1, 3, 81)
        is_valid = neighbors[:, 2:] > 0
        mean = neighbors.sum(2, keepdims=True) / is_valid.sum(2, keepdims=True).clip(1)
        is_valid &= np.linalg.norm(neighbors - mean, axis=1, keepdims=True) < 0.03
        neighbors *= is_valid
        gram_matrices = neighbors @ neighbors.transpose(0, 2, 1)
        planes = np.linalg.pinv(gram_matrices) @ neighbors.sum(2, keepdims=True)
        normals = normalize_vectors(planes[..., 0]) * (is_valid.sum(2) > 5)
        normal_sum[rows, columns] -= normals * np.sign(normals[:, 2:])
    normal_map = normalize_vectors(normal_sum)
    filled_map = normalize_vectors(cv2.blur(normal_map, (3, 3)).round(9))
    return np.where(normal_map.any(-1, keepdims=True), normal_map, filled_map)


def compare_normals(normals: FloatArray, true_normals: FloatArray) -> tuple[float, float, float]:
    """Return the mean error in degrees, and the labelled areas on and off the body.

    Both areas are fractions of the body's area.
    """
    is_labelled, is_body = normals.any(-1), true_normals.any(-1)
    cosines = (normals * true_normals).sum(-1)[is_labelled & is_body]
    error_deg = np.degrees(np.arccos(cosines.clip(-1, 1))).mean()
    return error_deg, len(cosines) / is_body.sum(), (is_labelled & ~is_body).sum() / is_body.sum()


def measure_surface_errors_mm(
    take: DatasetTake, row: int, true_surface: Surface, world_from_polar: FloatArray
) -> tuple[float, float, float]:
    """Return mean distances to the true surface, for one row of the take's body labels.

    They are from the observed clothed vertices, all clothed vertices and the unclothed vertices.
    """
    model, bodies = load_body_model(), take.bodies
    body = model.with_shape(bodies.betas[row])
    body_vertices = body.with_pose(bodies.poses[row], bodies.translations[row]).vertices
    clothing = take.read_clothing(bodies.frames[row])
    assert clothing is not None
    clothed_vertices = clothing.displace_vertices(body_vertices, model.faces)
    points = transform_points(world_from_polar, np.vstack([clothed_vertices, body_vertices]))
    interpolation = build_closest_point_matrix(true_surface.vertices, true_surface.faces, points)
    distances_mm = 1000 * np.linalg.norm(interpolation @ true_surface.vertices - points, axis=1)
    clothed_mm, body_mm = distances_mm.reshape(2, -1)
    return clothed_mm[clothing.observed].mean(), clothed_mm.mean(), body_mm.mean()


def open_annotated_study(motion: Path, seed: int, preset: str) -> Study:
    """Return an annotated study with one take of `motion`. The first call simulates it."""
    directory = CACHE_DIRECTORY / f"export-{preset}-{motion.stem}"
    if not directory.exists():
        conditions = Conditions.from_preset(preset)
        simulate(directory, frames=12, seed=seed, motions=[motion], conditions=conditions)
    run_polarrig("annotate", directory)
    return Study.open(directory)


def benchmark_quality(preset: str) -> None:
    """Evaluate six test motions, each with its own subject, rig and calibration error."""
    polarrig_results, phspd_results, surface_errors_mm = [], [], []
    for seed, motion in enumerate(list_cmu_motions("test"), start=200):
        study = open_annotated_study(motion, seed, preset)
        run_polarrig("export", study.root, OUTPUT_DIRECTORY, "--workers", 1, "--include-flagged")
        run_polarrig("verify", OUTPUT_DIRECTORY)
        (take,) = Dataset.open(OUTPUT_DIRECTORY)
        truth = load_truth(study, take.name)
        world_from_polar = study.rig(study.read_take_info(take.name))["polar"].world_from_camera
        camera, bodies = PinholeView(truth.rig["polar"]).camera, take.bodies
        for row in range(3, len(bodies), 8):
            frame = bodies.frames[row]
            surface = truth.surface(truth.frame_times_s[frame])
            hits = cast_rays(camera, surface.vertices, surface.faces, closed=True)
            vertex_normals = surface.normals @ camera.camera_from_world[:3, :3].T
            true_normals = hits.pad_to_image(
                normalize_vectors(hits.interpolate_image(vertex_normals))
            )
            exported_normals = take.normals(frame).full(camera.size)
            polarrig_results.append(compare_normals(exported_normals, true_normals))
            phspd_results.append(compare_normals(compute_phspd_normals(take, frame), true_normals))
            surface_errors_mm.append(
                measure_surface_errors_mm(take, row, surface, world_from_polar)
            )
        shutil.rmtree(OUTPUT_DIRECTORY)
    for name, results, target in (
        (f"Normal labels, {preset}", polarrig_results, "at most 7 deg over 93%"),
        ("  PHSPD's method, given our segmentation", phspd_results, ""),
    ):
        errors_deg, coverages, off_body_fractions = np.transpose(results)
        print_metric(name, f"{errors_deg.mean():.1f} deg over {coverages.mean():.1%}", target)
        print_metric("  worst frame", f"{errors_deg.max():.1f} deg, {coverages.min():.1%}")
        print_metric(
            "  labels off the body, as a fraction of it", f"{off_body_fractions.mean():.1%}"
        )
    observed_mm, clothed_mm, body_mm = np.mean(surface_errors_mm, axis=0)
    value = f"{observed_mm:.1f}, {clothed_mm:.1f} mm"
    print_metric("Clothed surface to the true one: observed, all vertices", value)
    print_metric("  the fitted body alone", f"{body_mm:.1f} mm")


def main() -> None:
    for preset in CONDITION_PRESETS:
        benchmark_quality(preset)


if __name__ == "__main__":
    main()
