import torch
import torchvision

from fusedet import nn
from fusedet.bench.measuring import multiply_adds
from fusedet.models.build import parameter_count


def test_resnet18_has_torchvisions_published_size():
    published = torchvision.models.ResNet18_Weights.DEFAULT.meta
    model = torchvision.models.resnet18()
    assert parameter_count(model) == published["num_params"]
    assert round(multiply_adds(model, torch.zeros(2, 3, 224, 224)) / 1e9, 3) == published["_ops"]


def test_fused_layers_count_as_their_references():
    model = torch.nn.Sequential(nn.BasicBlock(64, 64), nn.DepthwiseConv2d(64, 3, padding=1))
    per_pixel = 2 * 9 * 64 * 64 + 9 * 64
    assert multiply_adds(model, torch.zeros(1, 64, 32, 32)) == 32 * 32 * per_pixel
    assert model.training
