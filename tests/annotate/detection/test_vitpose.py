"""The ViTPose detector, with a tiny network of that architecture that is trained here."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from annotate.detection.detectors import create_detector
from annotate.detection.detectors.vitpose import COCO_JOINTS, compute_person_box
from annotate.storage.takes import TakeHandle
from polarrig.errors import PolarrigError
from polarrig.study import Study

INPUT_SIZE, HEATMAP_SIZE = (96, 128), (24, 32)


@pytest.fixture
def study(tmp_path):
    stored_study = Path(__file__).parents[2] / "stored/v1/study"
    return Study.open(shutil.copytree(stored_study, tmp_path / "study"))


def open_take(study, detector):
    with study.editing() as settings:
        settings["annotate"] = {"detector": detector}
    return TakeHandle.from_study(study, "walk").loaded


def train_tiny_model(directory, images, keypoints):
    """Overfit a network to the crops of `keypoints` (images, 25, 3), and save it."""
    torch.manual_seed(0)
    width, height = INPUT_SIZE
    processor = transformers.VitPoseImageProcessor(size={"width": width, "height": height})
    backbone = transformers.VitPoseBackboneConfig(
        image_size=[height, width],
        patch_size=[8, 8],
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        mlp_ratio=1,
        out_indices=[1],
    )
    config = transformers.VitPoseConfig(
        backbone_config=backbone, num_labels=len(COCO_JOINTS), scale_factor=2
    )
    model = transformers.VitPoseForPoseEstimation(config)
    torch.nn.init.normal_(model.backbone.embeddings.position_embeddings)
    boxes = np.array([compute_person_box(person) for person in keypoints])
    rgb_images = [image[..., ::-1].copy() for image in images]
    inputs = processor(rgb_images, boxes=boxes[:, None].tolist(), return_tensors="pt")
    # The processor widens a box to the input's aspect ratio, and then by a quarter.
    sizes = 1.25 * (boxes[:, 2:] / INPUT_SIZE).max(axis=1, keepdims=True) * INPUT_SIZE
    offsets = keypoints[:, COCO_JOINTS, :2] - (boxes[:, :2] + boxes[:, 2:] / 2)[:, None]
    cells = (offsets / sizes[:, None] + 0.5) * np.subtract(HEATMAP_SIZE, 1)
    grid = np.dstack(np.meshgrid(*map(np.arange, HEATMAP_SIZE)))
    targets = torch.tensor(np.exp(-np.square(grid - cells[:, :, None, None]).sum(-1) / 8)).float()
    optimizer = torch.optim.Adam(model.parameters(), 0.004)
    for _ in range(80):
        optimizer.zero_grad()
        (model(**inputs).heatmaps - targets).square().mean().backward()
        optimizer.step()
    model.save_pretrained(directory)
    processor.save_pretrained(directory)


def test_a_model_directory_gives_body25_keypoints_and_labels(study, run_cli):
    take = open_take(study, "mediapipe")
    names, teacher = [camera.name for camera in take.get_cameras("color")], create_detector(take)
    expected = np.array([teacher.detect_people(name, 0)[0] for name in names])
    train_tiny_model(study.root / "tiny", [take.image(name, 0).pixels for name in names], expected)

    detector = create_detector(open_take(study, "tiny"))
    for name, person in zip(names, expected, strict=True):
        keypoints = detector.track_person(name, 0, person)
        is_detected = keypoints[:, 2] > 0
        errors_px = np.linalg.norm((keypoints - person)[is_detected, :2], axis=1)
        assert is_detected.sum() >= 19
        assert 0 < np.median(errors_px) < 0.05 * compute_person_box(person)[3]
    output = run_cli("annotate", study.root, "--workers", 1).output
    assert "1 of 2 frames labelled\n  1 discarded: rejected in review" in output


def test_a_model_of_another_type_is_refused(study):
    transformers.ViTConfig().save_pretrained(study.root / "classifier")
    with pytest.raises(PolarrigError, match=r"its type is 'vit' .* expected 'vitpose'"):
        create_detector(open_take(study, "classifier"))
