"""Tests of OpenPose JSON files and keypoint layout inference."""

import json

import numpy as np
import pytest

from polarrig.errors import PolarrigError
from polarrig.io.keypoint_layouts import (
    KEYPOINT_LAYOUTS,
    convert_to_keypoints,
    infer_keypoint_layout,
)
from polarrig.io.openpose import format_openpose_json, read_openpose_json
from polarrig.skeleton import Keypoint

# The left-side joints of a standing person in metres: x to their left, y up and z forward.
LEFT_JOINT_POSITIONS = {
    "EYE": (0.03, 1.64, 0.08), "EAR": (0.08, 1.62, 0), "SHOULDER": (0.18, 1.43, 0),
    "ELBOW": (0.25, 1.15, 0), "WRIST": (0.28, 0.95, 0.15), "HIP": (0.1, 0.92, 0),
    "KNEE": (0.11, 0.5, 0.03), "ANKLE": (0.12, 0.09, 0), "BIG_TOE": (0.11, 0.02, 0.17),
    "SMALL_TOE": (0.17, 0.02, 0.14), "HEEL": (0.12, 0.03, -0.05),
}  # fmt: skip
JOINT_POSITIONS = {f"LEFT_{part}": position for part, position in LEFT_JOINT_POSITIONS.items()}
JOINT_POSITIONS |= {f"RIGHT_{part}": (-x, y, z) for part, (x, y, z) in LEFT_JOINT_POSITIONS.items()}
JOINT_POSITIONS |= {"NOSE": (0, 1.6, 0.11), "NECK": (0, 1.43, 0), "MID_HIP": (0, 0.92, 0)}
JOINT_POSITIONS |= {"UPPER_NECK": (0, 1.52, 0), "HEAD_TOP": (0, 1.75, 0), "PELVIS": (0, 0.92, 0)}
JOINT_POSITIONS["FACE_OR_HAND"] = (0, 0, 0)


def project_person(layout, yaw=0.0):
    """Return keypoints, shape (1, joints, 3), from an orthographic view at `yaw` radians."""
    x, y, z = np.array([JOINT_POSITIONS[name] for name in KEYPOINT_LAYOUTS[layout]]).T
    image_x = x * np.cos(yaw) + z * np.sin(yaw)
    return np.column_stack([500 + 300 * image_x, 700 - 300 * y, np.full(len(x), 0.8)])[None]


@pytest.mark.parametrize("layout", KEYPOINT_LAYOUTS)
@pytest.mark.parametrize("yaw", np.linspace(0, np.pi, 5))
def test_each_layout_is_inferred_at_any_yaw_and_converts_to_the_same_keypoints(layout, yaw):
    assert infer_keypoint_layout([project_person(layout, yaw)], "the files") == layout
    body = convert_to_keypoints(project_person(layout, yaw), layout)
    expected = project_person("BODY_25", yaw)
    expected[:, Keypoint.LEFT_BIG_TOE :] *= layout not in ("COCO_17", "COCO_18")
    np.testing.assert_allclose(body, expected)


def test_ambiguous_keypoints_require_a_declared_layout():
    people = project_person("BODY_25")
    people[:, 2:] = 0
    with pytest.raises(PolarrigError, match="could be BODY_25 or BODY_25B"):
        infer_keypoint_layout([people], "the files")
    assert infer_keypoint_layout([people], "the files", declared_layout="BODY_25B") == "BODY_25B"


@pytest.mark.parametrize(
    ("frames", "declared_layout", "expected_message"),
    [
        ([project_person("BODY_25B")], "BODY_25", "not as BODY_25"),
        ([project_person("COCO_18")], "BODY_25", "laid out as COCO_18"),
        ([project_person("BODY_25"), project_person("BODY_25B")], None, "could be"),
        ([project_person("BODY_25"), project_person("COCO_18")], None, "18 and 25 joints"),
        ([np.zeros((0, 0, 3))], None, "nobody"),
    ],
)
def test_inconsistent_or_empty_keypoints_are_rejected(frames, declared_layout, expected_message):
    with pytest.raises(PolarrigError, match=expected_message):
        infer_keypoint_layout(frames, "the files", declared_layout)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_round_trip_with_windows_encodings(tmp_path, encoding):
    people = np.concatenate([project_person("BODY_25"), np.zeros((1, 25, 3))])
    people[0, 3] = np.nan
    text = json.dumps(json.loads(format_openpose_json(people)), indent=1)
    (tmp_path / "a.json").write_text(text, encoding=encoding, newline="\r\n")
    np.testing.assert_allclose(
        read_openpose_json(tmp_path / "a.json"), np.nan_to_num(people[:1]), atol=1e-3
    )


def test_file_with_too_many_people_is_rejected(tmp_path):
    (tmp_path / "a.json").write_text(
        format_openpose_json(project_person("BODY_25").repeat(201, axis=0))
    )
    with pytest.raises(PolarrigError, match="over 200 people"):
        read_openpose_json(tmp_path / "a.json")


def test_pose2sim_placeholder_people_are_omitted(tmp_path):
    people = [
        {},
        {"pose_keypoints_2d": [float("nan")] * 75},
        {"pose_keypoints_2d": [1, 2, 1.2] * 25},
    ]
    (tmp_path / "a.json").write_text(json.dumps({"people": people}))
    assert read_openpose_json(tmp_path / "a.json").tolist() == [[[1, 2, 1]] * 25]


@pytest.mark.parametrize(
    "text", ["", "[]", '{"people": [{"pose_keypoints_2d": [1, 2]}]}', '{"people": [3]}']
)
def test_malformed_files_are_rejected(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(PolarrigError, match="not OpenPose JSON"):
        read_openpose_json(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("directory_name", "layout", "expected_person_counts"),
    [("soccer", "BODY_25", [0, 10]), ("cosign", "BODY_25", [1]), ("viton", "COCO_18", [1, 1])],
)
def test_real_openpose_files_are_read(real_data, directory_name, layout, expected_person_counts):
    frames = [
        read_openpose_json(path)
        for path in sorted((real_data / "openpose" / directory_name).iterdir())
    ]
    assert infer_keypoint_layout(frames, directory_name) == layout
    assert [len(convert_to_keypoints(frame, layout)) for frame in frames] == expected_person_counts
