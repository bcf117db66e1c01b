"""Tests of `verify` on exports with injected errors."""

import pickle

import cv2
import numpy as np
import pytest

from annotate.verify.run import verify
from polarrig.io.images import encode_image
from polarrig.phspd.manifest import Manifest
from polarrig.utils.files import compute_checksum

FULL_CHROMA = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444


def update_checksums(root):
    """Recompute all checksums, to simulate an error in the exporter itself."""
    manifest = Manifest.load(root)
    for name, take in manifest.takes.items():
        checksums_path = root / "meta" / name / "SHA256SUMS"
        paths = [line.split("  ")[1] for line in checksums_path.read_text().splitlines()]
        checksums_path.write_text(
            "".join(f"{compute_checksum(root / path)}  {path}\n" for path in paths)
        )
        manifest.takes[name] = take.model_copy(
            update={"checksums": compute_checksum(checksums_path)}
        )
    manifest.checksums.update({name: compute_checksum(root / name) for name in manifest.checksums})
    (root / "manifest.json").write_text(manifest.model_dump_json())


def edit_images(paths, edit):
    for path in paths:
        image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
        path.write_bytes(
            encode_image(path.suffix, edit(image), FULL_CHROMA * (path.suffix == ".jpg"))
        )


def collect_problems(root):
    return "\n".join(verify(root, workers=1).problems)


def test_new_export_passes(shared_export, run_cli):
    output = run_cli("verify", shared_export, "--workers", 1).output
    assert "OK: 16 frames" in output and "not SMPL v1.0.0" in output


def test_missing_altered_and_unlisted_files_are_reported(
    export_copy, run_cli, first_take, second_take
):
    (export_copy / f"depth/view2/{first_take}/depth_7.png").unlink()
    (export_copy / f"surface/{second_take}/notes.txt").touch()
    (export_copy / "CamParams0906.pkl").unlink()
    path = export_copy / f"mask/color1_mask/{second_take}/mask_2.pkl"
    path.write_bytes(path.read_bytes().replace(b"\x01" * 9, b"\x01" * 8 + b"\x00", 1))
    output = run_cli("verify", export_copy, "--workers", 1, status=1).stderr
    assert "depth_7.png is missing" in output and "CamParams0906.pkl is missing" in output
    assert "mask_2.pkl is altered" in output and "notes.txt is not part" in output


def test_export_without_manifest_is_not_accepted_as_original_dataset(export_copy):
    (export_copy / "manifest.json").unlink()
    assert "manifest.json is missing" in collect_problems(export_copy)


@pytest.mark.parametrize(
    ("directory", "camera"),
    [
        ("color/view1", "color1"),
        ("color/view3", "color3"),
        ("depth/view2", "depth2"),
        ("polarization_*", "polar"),
    ],
)
def test_mirrored_images_with_valid_checksums_are_detected(
    export_copy, first_take, directory, camera
):
    edit_images(export_copy.glob(f"{directory}/{first_take}/*"), lambda image: image[:, ::-1])
    update_checksums(export_copy)
    assert collect_problems(export_copy).startswith(
        f"{first_take}: in {camera}, the images are mirrored"
    )


def test_mirrored_jpegs_are_detected_despite_valid_lossless_image(export_copy, first_take):
    edit_images(
        export_copy.glob(f"polarization_images/{first_take}/polar90*"), lambda image: image[:, ::-1]
    )
    update_checksums(export_copy)
    assert "the JPEGs differ from the lossless images" in collect_problems(export_copy)


def test_unlisted_blank_image_is_detected(export_copy, first_take):
    edit_images([export_copy / f"color/view1/{first_take}/color_0.jpg"], np.zeros_like)
    update_checksums(export_copy)
    assert "color_0.jpg is blank" in collect_problems(export_copy)


def test_altered_frame_is_checked_individually(export_copy, first_take):
    edit_images(
        [export_copy / f"color/view2/{first_take}/color_3.jpg"], lambda image: image[:, ::-1]
    )
    assert "in color2 at frame 3, the images are mirrored" in collect_problems(export_copy)


def test_depth_in_centimetres_is_detected(export_copy, first_take):
    edit_images(export_copy.glob(f"depth/view1/{first_take}/*"), lambda image: image // 10)
    update_checksums(export_copy)
    assert "in depth1, the segmented points lie at 0.09" in collect_problems(export_copy)


@pytest.mark.parametrize(
    ("name", "columns", "factor", "message"),
    [
        ("pose.txt", np.s_[1:], 1000, "pose.txt is in the wrong unit"),
        ("shape_smpl.txt", np.s_[1:4], 1000, "translations in shape_smpl.txt are in another unit"),
        ("shape_smpl.txt", np.s_[14:], 180 / np.pi, "parameters do not reproduce its joints"),
        ("shape_smpl.txt", np.s_[:1], 2, "list different frames"),
    ],
)
def test_tables_in_wrong_unit_are_detected(export_copy, first_take, name, columns, factor, message):
    table = np.loadtxt(path := export_copy / "pose" / first_take / name)
    table[:, columns] *= factor
    np.savetxt(path, table)
    update_checksums(export_copy)
    assert message in collect_problems(export_copy)


def test_calibration_in_metres_is_detected(export_copy):
    for path in export_copy.glob("CamParams*"):
        stored = pickle.loads(path.read_bytes())
        for key in ("d1p", "d2p", "d3p"):
            stored[key][4:] /= 1000
        path.write_bytes(pickle.dumps(stored))
    update_checksums(export_copy)
    problems = collect_problems(export_copy)
    assert (
        "the joints do not project into the masks" in problems and "must be millimetres" in problems
    )


def test_normals_with_flipped_axis_are_detected(export_copy, first_take):
    for path in export_copy.glob(f"polar_normal/{first_take}/*"):
        angles, *box = pickle.loads(path.read_bytes())
        path.write_bytes(pickle.dumps([angles * np.int16([1, -1]), *box]))
    update_checksums(export_copy)
    assert "the normals point into the body" in collect_problems(export_copy)


def test_directory_without_dataset_is_rejected(tmp_path, run_cli):
    assert "holds no takes" in run_cli("verify", tmp_path / "missing", status=1).stderr
