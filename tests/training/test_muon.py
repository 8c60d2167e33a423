"""`optim.muon` trains the neck's and the head's convolutions as torch.optim.Muon does matrices."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

from fusedet.config.schema import OptimConfig
from fusedet.models.build import build_detector
from fusedet.training import muon, optim
from fusedet.training.muon import orthogonalized
from tests.configs import compose


def optimizer_of(model, *overrides):
    settings = compose("data=folder", "recipe=none", "optim.muon=true", *overrides)["optim"]
    settings = OptimConfig(**settings)
    with mock.patch.object(optim, "started_at_random", lambda _, key: "backbone" not in key):
        return optim.make_optimizer(model, settings, fused=True)


def small_model():
    neck = nn.Sequential(nn.Conv2d(4, 6, 3), nn.Conv2d(4, 6, 3), nn.Conv2d(3, 8, 1))
    model = nn.ModuleDict({"backbone": nn.Conv2d(4, 6, 3), "neck": neck})
    return model.to(memory_format=torch.channels_last)


def give_gradients(model, seed):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return seed


@pytest.mark.parametrize("shape", [(2, 8, 40), (2, 40, 8)])
def test_singular_vectors_stay_and_singular_values_come_near_1(shape):
    matrices = torch.randn(shape) * torch.tensor([1e-3, 50])[:, None, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    values = left.mT @ orthogonalized(matrices) @ right.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(values, diagonal.diag_embed(), atol=1e-4, rtol=0)
    assert 0.65 < diagonal.min() <= diagonal.max() < 1.25
    assert not orthogonalized(torch.zeros(shape)).any()


def test_the_neck_moves_as_under_torchs_muon_and_the_rest_as_under_adamw():
    model = small_model()
    start, plain = copy.deepcopy(model), copy.deepcopy(model)
    matrices = [conv.weight.detach().flatten(1).clone() for conv in model.neck]
    ours, adamw = optimizer_of(model), optimizer_of(plain, "optim.muon=false")
    theirs = torch.optim.Muon(matrices, 1e-3, 0.05, adjust_lr_fn="match_rms_adamw")
    for seed in range(3):
        assert ours.step(lambda seed=seed: give_gradients(model, seed)) == seed
        adamw.step(lambda seed=seed: give_gradients(plain, seed))
        for matrix, conv in zip(matrices, model.neck, strict=True):
            matrix.grad = conv.weight.grad.flatten(1)
        theirs.step()
    for matrix, conv, first, other in zip(
        matrices, model.neck, start.neck, plain.neck, strict=True
    ):
        moved = (matrix - first.weight.flatten(1)).norm()
        assert (matrix - conv.weight.flatten(1)).norm() < 0.05 * moved  # torch's is in bfloat16
        assert torch.equal(conv.bias, other.bias)
    assert torch.equal(model.backbone.weight, plain.backbone.weight)


@pytest.mark.parametrize(("fast", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_its_products_are_in_bfloat16_where_the_device_has_it(monkeypatch, fast, dtype):
    seen = set()
    monkeypatch.setattr(muon, "has_bfloat16", lambda device: fast)
    monkeypatch.setattr(muon, "orthogonalized", lambda x: seen.add(x.dtype) or x)
    optimizer_of(model := small_model()).step(lambda: give_gradients(model, 0))
    assert seen == {dtype}


def test_it_goes_on_from_its_stored_state():
    model = small_model()
    first = optimizer_of(model)
    first.step(lambda: give_gradients(model, 0))
    resumed = copy.deepcopy(model)
    second = optimizer_of(resumed)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    first.step(lambda: give_gradients(model, 1))
    second.step(lambda: give_gradients(resumed, 1))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_it_leaves_out_the_backbone_the_predictors_and_depthwise_convolutions():
    config = compose("model=ssd_resnet_plus", "model.neck.separable=true")
    model = build_detector(config["model"], 2, (64, 64))
    names = {parameter: name for name, parameter in model.named_parameters()}
    *others, by_muon = optimizer_of(model).param_groups
    assert {names[p].split(".")[0] for p in by_muon["params"]} == {"neck", "head"}
    left = [p for group in others for p in group["params"] if p.dim() == 4]
    assert {p.shape[1] for p in left if names[p].startswith("neck")} == {1}
    assert [names[p] for p in left if names[p].startswith("head")] == ["head.predictors.0.weight"]
    assert type(optimizer_of(model, "optim=sgd")) is torch.optim.SGD
