"""Tests of loading pretrained weights into the backbone."""

import pytest
import timm
import torch

from polarrig.errors import PolarrigError
from sfp_models.networks import backbone


def test_pretrained_rgb_filters_go_to_the_last_three_channels(monkeypatch):
    published = timm.create_model("resnet18").state_dict()
    monkeypatch.setattr(backbone, "load_state_dict_from_hf", lambda *_: dict(published))
    network = backbone.ResNetBackbone("resnet18", 7)
    network.load_imagenet_weights()
    assert torch.equal(network.conv1.weight[:, 4:], published["conv1.weight"])
    assert torch.equal(network.conv1.weight[:, 0], published["conv1.weight"].mean(1))
    assert torch.equal(network.layer4[1].conv2.weight, published["layer4.1.conv2.weight"])


def test_failed_download_names_the_remedy(monkeypatch):
    def raise_connection_error(*_):
        raise ConnectionError("no route")

    monkeypatch.setattr(backbone, "load_state_dict_from_hf", raise_connection_error)
    with pytest.raises(PolarrigError, match=r"Cannot download.*body\.pretrained=false"):
        backbone.ResNetBackbone("slim", 7).load_imagenet_weights()
