import copy
import math

import pytest
import torch
from torch.testing import assert_close
from torchvision.models import resnet

from fusedet import nn

pytestmark = pytest.mark.usefixtures("path")


def torchvision_block(channels, width, stride):
    shortcut = torch.nn.Sequential(
        resnet.conv1x1(channels, width, stride), torch.nn.BatchNorm2d(width)
    )
    return resnet.BasicBlock(
        channels, width, stride, shortcut if (channels, stride) != (width, 1) else None
    )


@pytest.mark.parametrize("arguments", [(8, 8, 1), (8, 16, 1), (8, 8, 2)])
def test_it_is_torchvisions_block(arguments):
    ours, theirs = nn.BasicBlock(*arguments).double(), torchvision_block(*arguments).double()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    for training in (True, False, True):
        x = torch.randn(2, 8, 7, 7, dtype=torch.float64)
        outputs = [block.train(training)(x) for block in (ours, theirs)]
        sum(y.square().sum() for y in outputs).backward()
        assert_close(*outputs)
        assert_close(ours.state_dict(), theirs.state_dict())
        assert_close(*([p.grad for p in block.parameters()] for block in (ours, theirs)))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("use_global_stats", [False, True])
@pytest.mark.parametrize("trainable_statistics", [False, True])
def test_which_statistics_are_used(training, use_global_stats, trainable_statistics):
    block = nn.BasicBlock(
        4, 6, use_global_stats=use_global_stats, trainable_statistics=trainable_statistics
    )
    block.train(training)(torch.randn(2, 4, 5, 5))
    frozen = use_global_stats or (not training and not trainable_statistics)
    for norm in (block.bn1, block.bn2, block.downsample[1]):
        assert bool(norm.running_mean.any()) != frozen
        assert norm.num_batches_tracked == (0 if frozen else 1)


def test_norms_put_in_evaluation_mode_are_frozen():
    block, x = nn.BasicBlock(4, 4), torch.randn(2, 4, 5, 5)
    expected = copy.deepcopy(block).eval()(x)
    block.bn1.eval()
    with pytest.raises(ValueError, match="must share their"):
        block(x)
    block.bn2.eval()
    assert_close(block(x), expected)


def test_each_convolution_has_its_own_geometry():
    block = nn.BasicBlock(4, 8, [1, (2, 1)], kernel_size=[5, (1, 3), 3], dilation=[2, 1], groups=2)
    convolutions = (block.conv1, block.conv2, block.downsample[0])
    assert [(c.kernel_size, c.stride, c.padding, c.dilation) for c in convolutions] == [
        ((5, 5), (1, 1), (4, 4), (2, 2)),
        ((1, 3), (2, 1), (0, 1), (1, 1)),
        ((3, 3), (2, 1), (1, 1), (1, 1)),
    ]
    assert block(torch.randn(2, 4, 9, 9)).shape == (2, 8, 5, 9)


def test_filters_start_normal_by_their_fan_in():
    weight = nn.BasicBlock(64, 256).conv1.weight.detach()
    assert float(weight.std()) == pytest.approx(math.sqrt(2 / (64 * 9)), rel=0.02)


def test_find_conv_max_records_and_changes_nothing():
    plain, recording = nn.BasicBlock(4, 8), nn.BasicBlock(4, 8, find_conv_max=True)
    recording.load_state_dict(plain.state_dict())
    x = torch.randn(2, 4, 5, 5)
    hidden = copy.deepcopy(plain.bn1)(plain.conv1(x)).relu()
    assert torch.equal(recording(x), plain(x))
    assert_close(recording.state_dict(), plain.state_dict())
    seen = {
        "conv1": (x, plain.conv1),
        "conv2": (hidden, plain.conv2),
        "shortcut": (x, plain.downsample[0]),
    }
    expected = {k: torch.stack((i.abs().max(), c.weight.abs().max())) for k, (i, c) in seen.items()}
    assert_close(recording.conv_max, expected)
    assert plain.conv_max == {}


def test_it_trains_in_half_precision():
    block = nn.BasicBlock(4, 8).half()
    block(torch.randn(2, 4, 5, 5).half()).sum().backward()
    assert all(p.grad.dtype == torch.float16 and p.grad.any() for p in block.parameters())
    assert block.bn2.running_mean.any()


def test_a_batch_of_one_trains_on_a_1x1_map():
    block = nn.BasicBlock(16, 32, 2)
    block(torch.randn(1, 16, 2, 2)).sum().backward()
    assert block.conv1.weight.grad.any()
    assert block.bn1.num_batches_tracked == 0
