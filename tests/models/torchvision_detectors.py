"""torchvision's two detectors with random weights, as the reference for the COCO entries."""

import functools
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torchvision.models import detection

from fusedet.models.torchvision_weights import RETINANET, SSDLITE

PUBLISHED = {"ssd_resnet_coco": RETINANET, "ssdlite_coco": SSDLITE}
ENTRIES = ["ssdlite_coco", pytest.param("ssd_resnet_coco", marks=pytest.mark.slow)]
SLOTS = SSDLITE.weights.meta["categories"]
IDS = [slot for slot, name in enumerate(SLOTS) if slot and name != "N/A"]
NAMES = [SLOTS[slot] for slot in IDS]
_BUILDERS = {
    "ssd_resnet_coco": detection.retinanet_resnet50_fpn_v2,
    "ssdlite_coco": detection.ssdlite320_mobilenet_v3_large,
}


def last_convolutions(tower):
    return [m for m in tower.modules() if isinstance(m, nn.Conv2d) and m.bias is not None]


@functools.cache
@torch.no_grad()
def reference(entry):
    """No two norms are alike, every layer passes its input on, and many anchors score high.

    The slots without a class score nothing, as after any training. Tests must not change it.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = _BUILDERS[entry](weights=None, weights_backbone=None)
        for name, module in model.named_modules():
            if isinstance(module, nn.BatchNorm2d | nn.GroupNorm):
                # Weak residual branches keep rounding errors from growing with each block.
                module.weight.uniform_(0.5, 1).mul_(0.25 if name.endswith("bn3") else 1)
                module.bias.normal_(0.2, 0.2)
                module.momentum = 1.0
            elif isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
                if module.bias is not None:
                    module.bias.normal_(0, 0.2)
        images = nn.functional.interpolate(torch.randn(4, 3, 12, 12), 96, mode="bilinear")
        model.head(list(model.backbone(images).values()))
        for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
            norm.running_var += 0.05 * norm.running_var.mean()  # A few channels hardly vary.
    is_retinanet = entry == "ssd_resnet_coco"
    for conv in last_convolutions(model.head.regression_head):
        conv.weight *= 0.2 if is_retinanet else 1
    unused = [0] * is_retinanet + [slot for slot, name in enumerate(SLOTS) if name == "N/A"]
    for conv in last_convolutions(model.head.classification_head):
        biases = conv.bias.view(-1, len(SLOTS))
        biases[:, 1:] -= 3
        biases[:, unused] = -99
    return model.eval()


@contextmanager
def hub_with(folder, *entries):
    """A TORCH_HOME that holds these entries' `reference` weights, and can download nothing."""

    def offline(*_, **__):
        raise OSError("Network is unreachable")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_HOME", str(folder))
        patch.setattr(torch.hub, "download_url_to_file", offline)
        (folder / "hub" / "checkpoints").mkdir(parents=True, exist_ok=True)
        for entry in entries:
            torch.save(reference(entry).state_dict(), PUBLISHED[entry].cached_file)
        yield
