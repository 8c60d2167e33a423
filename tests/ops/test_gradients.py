"""A derivative is right or refused, and never silently dropped."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import fusedet
from fusedet import ops
from fusedet.detection import MultiBoxLoss, TaskAlignedLoss
from fusedet.detection.structures import HeadMaps
from fusedet.training.capture import CapturedStep
from tests.detection.test_multibox_kernels import ANCHORS, PER_CELL, SIDES, random_targets
from tests.ops.support import randn
from tests.training.batches import images_of, random_batch

REFUSAL = r'create_graph=True .* fusedet\.ops\.backend\("reference"\)'


def loss_of(loss, x):
    values = 4 + len(loss.initial_logits(3))
    maps = [
        x.sum() * randn(2, count * values, *side, dtype=x.dtype)
        for count, side in zip(PER_CELL, SIDES, strict=True)
    ]
    outputs = HeadMaps(maps, PER_CELL, values, ANCHORS)
    return sum(loss.of_maps(outputs, random_targets(2, 3)).values())


OPERATORS = {
    "batch_norm_act": lambda x: ops.batch_norm_act(x, None, None),
    "batch_norm_relu_pool": lambda x: ops.batch_norm_relu_pool(x, None, None),
    "basic_block": lambda x: fusedet.nn.BasicBlock(4, 4).double()(x),
    "conv2d": lambda x: ops.conv2d(x, randn(3, 4, 3, 3, dtype=x.dtype), act="relu"),
    "depthwise_conv2d": lambda x: ops.depthwise_conv2d(x, randn(4, 1, 3, 3, dtype=x.dtype)),
    "spp": ops.spp,
    "multibox": lambda x: loss_of(MultiBoxLoss(), x),
    "task_aligned": lambda x: loss_of(TaskAlignedLoss(), x),
}


def maps():
    return (randn(2, 4, 6, 5, dtype=torch.float64) / 10).requires_grad_()


@pytest.mark.parametrize("name", OPERATORS)
def test_create_graph_is_refused_with_the_way_that_works(name):
    x = maps()
    y = OPERATORS[name](x)
    with pytest.raises(RuntimeError, match=REFUSAL):
        torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
    with ops.backend("reference"):
        y = OPERATORS[name](x)
    assert torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].requires_grad


def test_a_captured_step_refuses_it_too(fake_cuda):
    model = nn.Conv2d(3, 1, 1)
    step = CapturedStep(
        model, lambda batch: {"only": model(images_of(batch)).square().mean()}, fake_cuda.recorder()
    )
    total = step(random_batch(2, 3, (4, 4)))["total"]
    assert step.is_captured
    with pytest.raises(RuntimeError, match=REFUSAL):
        torch.autograd.grad(total, model.weight, create_graph=True)


def test_a_gradient_penalty_is_refused_or_counts():
    def gradients(model, x):
        y = model(x)
        (slope,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
        return torch.autograd.grad(y.mean() + slope.square().sum(), list(model.parameters()))

    plain = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).double()
    fused, x = fusedet.fuse(copy.deepcopy(plain)), maps()
    with pytest.raises(RuntimeError, match=REFUSAL):
        gradients(fused, x)
    with ops.backend("reference"):
        torch.testing.assert_close(gradients(fused, x), gradients(plain, x))


@pytest.mark.parametrize("name", OPERATORS)
def test_forward_mode_is_refused(name):
    with torch.no_grad(), forward_ad.dual_level():
        x = forward_ad.make_dual(maps(), maps())
        with pytest.raises(NotImplementedError, match="jvp"):
            OPERATORS[name](x)


def test_forward_mode_is_refused_where_a_layer_would_be_replayed():
    block = fusedet.nn.BasicBlock(4, 4).double().eval()
    with torch.no_grad(), ops.FixedWeights(), forward_ad.dual_level():
        block(maps())
        with pytest.raises(NotImplementedError, match="jvp"):
            block(forward_ad.make_dual(maps(), maps()))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("norm", [ops.batch_norm_act, ops.batch_norm_relu_pool])
def test_strided_vectors_give_the_gradients_of_dense_ones(path, norm, training, layout):
    x, table = maps().contiguous(memory_format=layout), torch.rand(4, 4, dtype=torch.float64) + 0.5

    def outcome(mean, var, weight, bias):
        leaves = (x, weight.requires_grad_(), bias.requires_grad_())
        y = norm(x, mean, var, weight, bias, training)
        return y, mean, var, torch.autograd.grad(y.square().sum(), leaves)

    dense = outcome(*(column.clone() for column in table.T))
    torch.testing.assert_close(outcome(*(table[:, index].detach() for index in range(4))), dense)
