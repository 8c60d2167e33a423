"""Depthwise stages that are derived from a ResNet's weights."""

import pytest
import torch
from safetensors.torch import save_file

from fusedet.config.job import compose_job
from fusedet.config.resolve import resolve
from fusedet.errors import UserError
from fusedet.models import ResNet
from fusedet.models.factoring import FactoredConv, fit_to_dense, unfitted
from fusedet.models.pretrained import started_at_random
from fusedet.training.assembly import new_model
from tests.configs import FEW_SHAPES, TINY, as_overrides


def stages(**last):
    return [{"width": 8, "depth": 1}, {"width": 16, "depth": 2, "stride": 2} | last]


@pytest.fixture
def dense():
    torch.manual_seed(0)
    return ResNet(stages(), stem_width=8).eval()


def factored(dense, multiplier):
    backbone = ResNet(stages(block="factored", multiplier=multiplier), stem_width=8).eval()
    backbone.load_state_dict(backbone.convert_weights(dense.state_dict()))
    return backbone


@torch.no_grad()
def error(backbone, dense, images):
    wanted = dense(images)[-1]
    return float((backbone(images)[-1] - wanted).norm() / wanted.norm())


def test_nine_filters_a_channel_lose_nothing(dense):
    assert error(factored(dense, 9), dense, torch.randn(2, 3, 64, 64)) < 1e-5


def test_the_factors_hold_each_channels_strongest_filters():
    weights, conv = torch.randn(12, 5, 3, 3), FactoredConv(5, 12, 1, 1, multiplier=2)
    conv.load_state_dict(conv.factors_of(weights))
    impulses = torch.eye(5 * 9).view(-1, 5, 3, 3)
    held = conv(impulses)[..., 1, 1].square().sum()
    strengths = torch.linalg.svdvals(weights.flatten(2).transpose(0, 1))
    torch.testing.assert_close(held, strengths[:, :2].square().sum())


def test_the_fit_carries_over_to_other_images(dense):
    backbone, (seen, others) = factored(dense, 2), torch.randn(2, 8, 3, 96, 96)
    before = error(backbone, dense, others)
    fit_to_dense(unfitted(backbone), lambda: backbone(seen))
    assert error(backbone, dense, others) < before / 2
    assert not unfitted(backbone)


def started(dense, path, **last):
    save_file(dense.state_dict(), path)
    own = {"model.backbone.stages": stages(block="factored", **last), "model.pretrained": path}
    return new_model(*resolve(compose_job("train", as_overrides(*TINY, *FEW_SHAPES) | own)))[0]


def test_a_run_starts_from_fitted_stages_which_count_as_pretrained(dense, tmp_path):
    model, name = started(dense, tmp_path / "w.safetensors"), "layer2.0.conv1.pointwise.weight"
    assert not model.backbone.get_parameter(name).allclose(factored(dense, 2).get_parameter(name))
    assert not started_at_random(model, f"backbone.{name}")
    assert model.backbone.layer2.training


def test_weights_of_another_width_are_refused(dense, tmp_path):
    with pytest.raises(UserError, match=r"fits only in part: backbone\.layer2 differ"):
        started(dense, tmp_path / "w.safetensors", width=24)
