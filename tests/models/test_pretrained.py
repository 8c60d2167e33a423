import argparse

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch
import torchvision

from fusedet.config.schema import RunConfig
from fusedet.data.dataset import load_data
from fusedet.errors import UserError
from fusedet.models import build_detector, load_pretrained
from fusedet.models.pretrained import started_at_random
from fusedet.training.assembly import new_model
from tests.configs import FEW_SHAPES, compose
from tests.deploy.checkpoints import saved


def model_of(name="ssd_resnet", *overrides):
    return build_detector(compose(f"model={name}", *overrides)["model"], 2, (64, 64))


@pytest.mark.parametrize(
    ("model", "architecture", "file"),
    [
        ("ssd_resnet", "resnet18", "a.pth"),
        ("ssd_resnet34", "resnet34", "a.safetensors"),
        ("ssd_resnet50", "resnet50", "a.pt"),
    ],
)
def test_it_computes_what_the_imagenet_network_does(tmp_path, model, architecture, file):
    source = torchvision.models.get_model(architecture)
    source(torch.randn(2, 3, 64, 64))  # moves the running statistics
    save = safetensors.torch.save_file if file.endswith("safetensors") else torch.save
    save(source.state_dict(), tmp_path / file)
    detector = model_of(model)
    load_pretrained(detector, str(tmp_path / file))
    first = source.layer3[0]
    first.conv1.stride = first.conv2.stride = first.downsample[0].stride = (1, 1)
    trunk = torch.nn.Sequential(*list(source.children())[:7]).double().eval()
    x = torch.randn(1, 3, 64, 64, dtype=torch.float64)
    torch.testing.assert_close(detector.backbone.double().eval()(x)[-1], trunk(x))


def test_wrapped_and_half_precision_weights_load(tmp_path):
    weights = torchvision.models.resnet18().half().state_dict()
    torch.save({"state_dict": {f"module.{k}": v for k, v in weights.items()}}, tmp_path / "a.pt")
    model = model_of()
    load_pretrained(model, str(tmp_path / "a.pt"))
    assert torch.equal(model.backbone.conv1.weight, weights["conv1.weight"].float())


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
        load_pretrained(model_of(), str(tmp_path / "a.pt"))


def test_a_failed_download_stops_with_the_cure(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"(?s)could not be downloaded.*model\.pretrained=false"):
        load_pretrained(model_of(), "timm/not-in-the-cache")


@pytest.mark.slow
def test_the_default_weights_come_from_the_hub():
    model = model_of()
    load_pretrained(model, True)
    file = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    expected = safetensors.torch.load_file(file)["layer3.1.conv2.weight"]
    assert torch.equal(model.backbone.layer3[1].conv2.weight, expected)


def changed_parts(model, source, classes=(), **options):
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    load_pretrained(model, str(source), classes, **options)
    changed = [key for key, tensor in model.state_dict().items() if not tensor.equal(before[key])]
    return {".".join(key.split(".")[:2]) for key in changed}


def test_stages_that_do_not_match_stay_random_and_are_listed(tmp_path, caplog):
    torch.save(torchvision.models.resnet34().state_dict(), tmp_path / "a.pt")
    entry = ("ssd_resnet_dw", "model/backbone=resnet_dw")
    with pytest.raises(UserError, match=r"only in part: backbone.layer1.2 differ.*partial_weights"):
        load_pretrained(model_of(*entry), str(tmp_path / "a.pt"))
    assert changed_parts(model_of(*entry), tmp_path / "a.pt", partial=True) == {
        "backbone.conv1",
        "backbone.layer1",
    }
    assert "Left out: backbone.layer1.2." in caplog.text
    assert "nothing that fits backbone.layer2, backbone.layer3, which" in caplog.text


@pytest.mark.parametrize("classes", [["cat", "dog"], ["dog", "cat"], []])
def test_a_detectors_predictors_are_taken_if_the_classes_are_named(tmp_path, classes):
    weights = model_of("ssd_resnet_spp").state_dict()
    saved(tmp_path / "a.ckpt", {"model": {}}, weights, ["cat", "dog"])
    changed = changed_parts(model_of("ssd_resnet_spp"), tmp_path / "a.ckpt", classes)
    assert changed >= {"backbone.layer3", "neck.layers", "head.summary"}
    assert ("head.predictors" in changed) == bool(classes)


def test_a_larger_image_size_keeps_the_levels_that_the_checkpoint_has(tmp_path, caplog):
    weights = model_of().state_dict()
    saved(tmp_path / "a.ckpt", {"model": {"anchors": {"fitted": [[[9, 9]]]}}}, weights)
    larger = build_detector(compose()["model"], 2, (160, 160))
    load_pretrained(larger, str(tmp_path / "a.ckpt"))
    assert torch.equal(larger.head.predictors[3].weight, weights["head.predictors.3.weight"])
    assert "nothing that fits neck.layers.3, head.predictors.4, which" in caplog.text
    assert "learned fitted anchors" in caplog.text


@pytest.mark.parametrize("parts", [("backbone",), ("backbone", "neck"), ("head",)])
def test_a_file_loads_into_any_part_and_a_run_passes_that_on(tmp_path, parts):
    def pretrained(model):
        names = (name for name, _ in model.named_parameters())
        return {name.partition(".")[0] for name in names if not started_at_random(model, name)}

    weights = {k: t + 1 for k, t in model_of().state_dict().items() if k.startswith(parts)}
    torch.save(weights, tmp_path / "parts.pt")
    record = load_pretrained(model := model_of(), str(tmp_path / "parts.pt"))
    assert (record.parts, pretrained(model)) == (parts, {*parts})
    assert all(torch.equal(p, weights[n]) for n, p in model.named_parameters() if n in weights)
    config = {"model": {"weights": record.model_dump()}}
    run = saved(tmp_path / "a.ckpt", config, model.state_dict(), ["cat", "dog"])
    load_pretrained(tuned := model_of(), str(run), ["cat", "dog"])
    assert pretrained(tuned) == {"backbone", *parts}


@pytest.mark.parametrize("auto", [[], ["model.backbone.frozen_stages"]], ids=["set", "auto"])
def test_a_stage_without_weights_is_frozen_only_on_request(tmp_path, caplog, auto):
    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "a.pt")
    keys = ("model.backbone.frozen_stages=2", f"model.pretrained={tmp_path / 'a.pt'}")
    config = RunConfig(**compose("model/backbone=resnet_dw", *keys, *FEW_SHAPES))
    model, stored, _ = new_model(config, load_data(config.data, ["train"], "detect"), auto=auto)
    assert stored["backbone"]["frozen_stages"] == (1 if auto else 2)
    assert ("stay random" in caplog.text) == (not auto)
    assert not model.backbone.conv1.weight.requires_grad
    assert torch.equal(model.backbone.conv1.weight, torch.load(tmp_path / "a.pt")["conv1.weight"])
