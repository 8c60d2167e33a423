import argparse

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch
import torchvision

from fusedet.errors import UserError
from fusedet.models import build_detector, load_pretrained
from tests.configs import compose


def backbone_of(name="ssd_resnet"):
    return build_detector(compose(f"model={name}")["model"], 2, (64, 64)).backbone


@pytest.mark.parametrize(
    ("model", "architecture", "file"),
    [("ssd_resnet", "resnet18", "a.pth"), ("ssd_resnet34", "resnet34", "a.safetensors")],
)
def test_it_computes_what_the_imagenet_network_does(tmp_path, model, architecture, file):
    source = torchvision.models.get_model(architecture)
    source(torch.randn(2, 3, 64, 64))  # moves the running statistics
    save = safetensors.torch.save_file if file.endswith("safetensors") else torch.save
    save(source.state_dict(), tmp_path / file)
    backbone = backbone_of(model)
    load_pretrained(backbone, str(tmp_path / file))
    source.layer3[0].conv1.stride = source.layer3[0].downsample[0].stride = (1, 1)
    trunk = torch.nn.Sequential(*list(source.children())[:7]).double().eval()
    x = torch.randn(1, 3, 64, 64, dtype=torch.float64)
    torch.testing.assert_close(backbone.double().eval()(x)[-1], trunk(x))


def test_wrapped_and_half_precision_weights_load(tmp_path):
    weights = torchvision.models.resnet18().half().state_dict()
    torch.save({"state_dict": {f"module.{k}": v for k, v in weights.items()}}, tmp_path / "a.pt")
    backbone = backbone_of()
    load_pretrained(backbone, str(tmp_path / "a.pt"))
    assert torch.equal(backbone.conv1.weight, weights["conv1.weight"].float())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is not a file"),
        ({"other": torch.ones(1)}, "does not fit the backbone"),
        ([1, 2], "must be a state_dict"),
        ({"args": argparse.Namespace()}, "does not unpickle objects"),
    ],
)
def test_an_unusable_file_is_refused(tmp_path, content, message):
    if content is not None:
        torch.save(content, tmp_path / "a.pt")
    with pytest.raises(UserError, match=message):
        load_pretrained(backbone_of(), str(tmp_path / "a.pt"))


def test_a_failed_download_stops_with_the_cure(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"(?s)could not be downloaded.*model\.pretrained=false"):
        load_pretrained(backbone_of(), "timm/not-in-the-cache")


@pytest.mark.slow
def test_the_default_weights_come_from_the_hub():
    backbone = backbone_of()
    load_pretrained(backbone, True)
    file = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    expected = safetensors.torch.load_file(file)["layer3.1.conv2.weight"]
    assert torch.equal(backbone.layer3[1].conv2.weight, expected)
