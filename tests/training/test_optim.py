import pytest
import torch

from fusedet.config.schema import OptimConfig
from fusedet.models import WeightsRecord, build_detector
from fusedet.training import optim
from tests.configs import TINY, compose


def config(*overrides):
    return OptimConfig(**compose("data=folder", "recipe=none", *overrides)["optim"])


def test_the_rate_follows_the_batch_size():
    assert optim.peak_rate(config(), 32) == pytest.approx(2e-3)
    assert optim.peak_rate(config("optim=sgd"), 128) == pytest.approx(1e-2)


def test_warm_up_then_cosine():
    factors = [optim.rate_factor(config(), step, 1000) for step in (0, 24, 500, 999)]
    assert factors == pytest.approx([1 / 50, 0.5, 0.5, 0], abs=1e-3)


def test_a_short_run_shortens_its_warm_up():
    assert optim.rate_factor(config("optim.schedule=step"), 1, 10) == 1


def test_mlperfs_rate_falls_at_epochs_40_and_50():
    recipe = compose("experiment=mlperf_coco")
    settings, steps = OptimConfig(**recipe["optim"]), 1000 * recipe["trainer"]["max_epochs"]
    peak = optim.peak_rate(settings, recipe["data"]["batch_size"])
    rates = [peak * optim.rate_factor(settings, s, steps) for s in (39_999, 40_000, 49_999, 50_000)]
    assert rates == pytest.approx([2.5e-3, 2.5e-4, 2.5e-4, 2.5e-5])


def model_with(*pretrained):
    model = build_detector(compose(*TINY)["model"], 2, (64, 64))
    model.backbone.use_record(WeightsRecord(parts=pretrained))
    return model


def test_biases_do_not_decay_by_default():
    groups = optim.make_optimizer(model_with(), config(), fused=False).param_groups
    decays = [({p.dim() for p in group["params"]}, group["weight_decay"]) for group in groups]
    assert decays == [({4}, 0.05), ({1}, 0)]


@pytest.mark.parametrize("name", ["adamw", "sgd"])
@pytest.mark.parametrize("pretrained", [(), ("backbone",), ("backbone.layer1", "neck")])
def test_pretrained_weights_move_at_their_share_of_the_rate(name, pretrained):
    model = model_with(*pretrained)
    for parameter in model.parameters():
        parameter.data.zero_()
        parameter.grad = torch.ones_like(parameter)
    settings = config(f"optim={name}", "optim.backbone_lr_factor=0.25")
    optimizer = optim.make_optimizer(model, settings, fused=False)
    optim.set_rate(optimizer, 2.0)
    optimizer.step()
    for key, parameter in model.named_parameters():
        assert parameter.mean().item() == pytest.approx(-0.5 if key.startswith(pretrained) else -2)
