import copy
import re

import pytest
import torch
from torch.testing import assert_close

from fusedet.models import ResNet
from fusedet.models.build import takes_size
from tests.models.test_zoo import SIZE, loss_of, model_of


def test_kinds_of_stage_mix_and_report_their_maps():
    backbone = ResNet(
        stem_width=8,
        stages=[
            {"block": "depthwise", "width": 8, "depth": 2, "kernel_size": 5, "multiplier": 3},
            {"block": "bottleneck", "width": 16, "depth": 2, "stride": 2, "dilation": 2},
            {"block": "basic", "width": 12, "depth": 1, "stride": 3, "dilation": 4},
        ],
    )
    assert backbone.feature_maps((100, 64)) == [(8, 25, 16, 4), (16, 13, 8, 8), (12, 5, 3, 24)]
    assert backbone.layer1[1].depthwise.weight.shape == (24, 1, 5, 5)
    assert (backbone.layer2[1].conv2.dilation, backbone.layer3[0].conv2.dilation) == (
        (2, 2),
        (4, 4),
    )


@pytest.mark.parametrize(
    ("setting", "frozen"),
    [
        ("frozen_stages=1", r"backbone\.(conv1|bn1|layer1)\."),
        ("frozen_norms=true", r"backbone.*(bn\d|downsample\.1)\."),
    ],
)
def test_frozen_layers_stay_as_they_are_also_after_validation(path, setting, frozen):
    model = model_of(f"model.backbone.{setting}", "model.neck.max_levels=1", factor=4)
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.AdamW(model.parameters())
    loss_of(model.eval().train(), torch.randn(4, 3, *SIZE)).backward()
    optimizer.step()
    for key, tensor in model.state_dict().items():
        assert torch.equal(tensor, before[key]) == bool(re.match(frozen, key)), key


def test_the_spp_head_starts_as_ssds_and_can_use_the_whole_image():
    model = model_of("model=ssd_resnet_spp", factor=8)
    levels = [
        torch.randn(2, level.channels, level.height, level.width) for level in model.neck.levels
    ]
    deepest = torch.randn(2, 32, 8, 8)
    plain = [predict(x) for predict, x in zip(model.head.predictors, levels, strict=True)]
    assert_close(model.head(levels, deepest), plain, rtol=0, atol=0)
    torch.nn.init.normal_(model.head.modulation.weight)
    assert not torch.equal(model.head(levels, deepest)[2], model.head(levels, -deepest)[2])


def test_the_pyramid_passes_information_down():
    neck = model_of("model=ssd_resnet_plus", factor=8).neck
    assert [(level.channels, level.stride) for level in neck.levels] == [
        (12, 8),
        (12, 16),
        (12, 32),
    ]
    maps = [torch.randn(2, 8 << i, 16 >> i, 16 >> i, requires_grad=True) for i in range(4)]
    neck(maps)[0].square().sum().backward()
    assert [x.grad is not None and bool(x.grad.any()) for x in maps] == [False, True, True, True]


def test_the_classifier_takes_any_size():
    model = model_of("model=spp_classifier", factor=8)
    assert {model(torch.randn(2, 3, *size)).shape for size in [(9, 9), (64, 200)]} == {(2, 3)}


def test_any_module_can_be_asked_whether_it_takes_a_size():
    layer = torch.nn.Conv2d(3, 1, 5)
    assert (takes_size(layer, (5, 5)), takes_size(layer, (4, 5))) == (True, False)
