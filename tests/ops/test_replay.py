from unittest import mock

import pytest
import torch

from fusedet import nn, ops
from fusedet.models import build_detector
from fusedet.models.blocks import Bottleneck, Depthwise
from fusedet.ops import tensors
from tests.configs import compose, options, slow_unless_basic
from tests.ops.support import arranged, kernels_called, randn


def network():
    layers = [nn.ConvAct2d(3, 8, 3), nn.BatchNormReluPool2d(8), nn.BasicBlock(8, 16, 2)]
    layers += [Bottleneck(16, 16, 1, 1), Depthwise(16, 8, 1, 1), nn.BatchNormAct2d(8)]
    return torch.nn.Sequential(*layers).eval()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_gives_the_same_bits_for_each_kind_of_input(mode):
    model, fixed, results = network(), ops.FixedWeights(), []
    kinds = [(2, "contiguous", False), (2, "channels_last", False), (1, "sliced", False)]
    for batch, layout, mixed in [*kinds, (2, "contiguous", True)] * 2:
        x = arranged(randn(batch, 3, 20, 24), layout)
        with mode(), torch.autocast("cpu", torch.bfloat16, mixed):
            with fixed:
                replayed = model(x)
            with ops.FixedWeights():  # A new one has recorded nothing, and takes the same kernels.
                results.append((replayed, model(x)))
    for replayed, expected in results:  # so no call has written into another's result
        assert torch.equal(replayed, expected)
        assert replayed.stride() == expected.stride()


@torch.no_grad()
def test_it_prepares_and_checks_nothing_again():
    model, x = network()[:4], randn(1, 3, 20, 24)
    with ops.FixedWeights(), torch.autocast("cpu", torch.bfloat16):
        model(x)
        with kernels_called() as called, mock.patch.object(tensors, "check_tensor") as check:
            model(x)
    assert {name.rpartition("_")[2] for name in called} & {"forward", "filter"} == {"forward"}
    assert not check.called


def test_training_gradients_and_the_reference_are_not_replayed():
    block, x = nn.BasicBlock(8, 8).eval(), randn(2, 8, 5, 5)
    with ops.FixedWeights():
        with torch.no_grad():
            block(x)
            with ops.backend("reference"), kernels_called() as called:
                block(x)
        assert not called
        assert block(x).requires_grad
        with torch.no_grad():
            block.train()(x)
    assert block.bn1.num_batches_tracked == 1


@torch.no_grad()
def test_a_residual_that_was_the_input_itself_may_be_another_tensor_later():
    norm, (x, other) = nn.BatchNormAct2d(8).eval(), randn(2, 2, 8, 5, 5)
    with ops.FixedWeights():
        norm(x, x), norm(x, None)
        replayed = norm(x, other), norm(other, x)
    torch.testing.assert_close(replayed, (norm(x, other), norm(other, x)), rtol=0, atol=0)


@torch.no_grad()
def test_a_subclass_is_not_replayed():
    class Doubled(nn.ConvAct2d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(torch.cat([x, x], dim=1), weight, bias)

    conv, (x, other) = Doubled(8, 4, 1).eval(), randn(2, 1, 4, 5, 5)
    with ops.FixedWeights():
        conv(x)
        later = conv(other)
    assert torch.equal(later, conv(other))


@pytest.mark.parametrize(
    "entry", slow_unless_basic([e for e in options("model") if "classifier" not in e])
)
@pytest.mark.parametrize("in_bfloat16", [False, True])
@torch.no_grad()
def test_a_whole_detector_is_replayed_until_it_gets_a_hook(entry, in_bfloat16):
    model, seen = build_detector(compose(f"model={entry}")["model"], 2, (70, 99)).eval(), []
    first, second = randn(2, 1, 3, 70, 99)
    with torch.autocast("cpu", torch.bfloat16, enabled=in_bfloat16):
        expected = model(second)
        with ops.FixedWeights():
            assert not torch.equal(model(first).offsets, expected.offsets)
            with mock.patch.object(type(model.neck), "forward"):
                torch.testing.assert_close(model(second), expected, rtol=0, atol=0)
            model.neck.register_forward_hook(lambda *_: seen.append(1))
            model(second)
    assert seen == [1]
