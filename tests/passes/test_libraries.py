import copy

import pytest
import timm
import torch
from torch import nn
from torchvision import models
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.ops import FrozenBatchNorm2d

from fusedet import passes
from tests.passes.support import assert_same, checked_inference, maps

RESNET_18 = {"basic_block": 8, "batch_norm_relu_pool": 1, "conv2d": 1}


def awakened(model):
    """timm starts each block's last norm at zero, which would hide the block."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.uniform_(norm.weight, 0.5, 1)
    return model.double()


@pytest.mark.parametrize(
    ("make", "counts"),
    [
        (models.resnet18, RESNET_18),
        (lambda: timm.create_model("resnet18"), RESNET_18),
        # The same graph as ResNet-50's, with a quarter of the channels inside each block.
        (
            lambda: models.resnet50(width_per_group=16, num_classes=10),
            {"batch_norm_act": 52, "batch_norm_relu_pool": 1, "conv2d": 53},
        ),
        (models.mobilenet_v2, {"batch_norm_act": 52, "depthwise_conv2d": 17, "conv2d": 35}),
        (
            lambda: timm.create_model("mobilenetv2_050"),
            {"batch_norm_act": 52, "depthwise_conv2d": 17, "conv2d": 35},
        ),
    ],
    ids=["resnet18", "timm resnet18", "resnet50", "mobilenet_v2", "timm mobilenet"],
)
def test_classifiers(make, counts):
    plain, inputs = awakened(make()), maps(3, 3, 40, 40)
    fused = passes.fuse(copy.deepcopy(plain))
    report = passes.report(fused)
    assert (report.counts, report.left) == (counts, [])
    assert_same(fused, plain, inputs)
    folded = passes.report(checked_inference(plain, inputs)).counts
    assert folded["folded norm"] == sum(isinstance(m, nn.BatchNorm2d) for m in plain.modules())


def test_frozen_norms():
    plain, inputs = models.resnet18(norm_layer=FrozenBatchNorm2d).double(), maps(2, 3, 32, 32)
    fused = passes.fuse(copy.deepcopy(plain))
    assert passes.report(fused).counts == RESNET_18
    assert_same(fused, plain, inputs)


def test_a_feature_extractor_stays_in_evaluation_mode():
    plain, inputs = (
        create_feature_extractor(models.resnet18().double(), ["layer1"]),
        maps(2, 3, 32, 32),
    )
    fused = passes.fuse(plain.eval(), inference=True)
    assert_same(fused, plain, inputs, backward=False)
    assert passes.report(fused).counts["folded norm"] == 5
    assert passes.report(copy.deepcopy(fused).eval()).counts["folded norm"] == 5


@pytest.mark.slow
def test_ssdlite_is_fused_part_by_part():
    plain = models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    plain.double().transform.fixed_size = (96, 96)
    fused = passes.fuse(copy.deepcopy(plain))
    counts = passes.report(fused).counts
    assert counts["batch_norm_act"] == sum(isinstance(m, nn.BatchNorm2d) for m in plain.modules())
    images = list(torch.rand(3, 3, 60, 80).double())
    target = {"boxes": torch.tensor([[5.0, 5, 50, 40]]).double(), "labels": torch.tensor([1])}
    losses = [sum(model(images, [target] * 3).values()) for model in (fused, plain)]
    torch.testing.assert_close(*losses)
    gradients = [
        torch.autograd.grad(loss, m.parameters())
        for loss, m in zip(losses, (fused, plain), strict=True)
    ]
    torch.testing.assert_close(*gradients)
    features = [
        m.backbone(torch.stack(images)) for m in (passes.fuse(fused.eval(), True), plain.eval())
    ]
    torch.testing.assert_close(*features)
