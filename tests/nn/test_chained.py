import copy

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fusedet import nn, ops
from fusedet.models.blocks import Bottleneck, Depthwise, Inverted, conv_norm
from tests.ops.support import kernels_called, randn, with_each_thread_count
from tests.targets import CPU_TARGETS

BLOCKS = {
    "bottleneck": lambda: Bottleneck(16, 16, 1, 1),
    "strided bottleneck": lambda: Bottleneck(16, 24, 2, 1),
    "depthwise": lambda: Depthwise(16, 16, 1, 2),
    "strided depthwise": lambda: Depthwise(16, 20, 2, 1, kernel_size=5, multiplier=2),
    "inverted": lambda: Inverted(16, 16, 1, 1),
    "strided inverted": lambda: Inverted(16, 21, 2, 1, expansion=1),
    "relu6": lambda: conv_norm(16, 16, 3, act="relu6"),
    "identity": lambda: conv_norm(16, 9, 1, 2, act="identity"),
}
every_block = pytest.mark.parametrize("make", BLOCKS.values(), ids=BLOCKS)


def results(block, x, backend):
    block, x = copy.deepcopy(block), x.clone().requires_grad_()
    with ops.backend(backend):
        y = block(x)
        with torch.no_grad():
            inferred = [block(x)]
            with ops.FixedWeights():
                inferred += [block(x), block(x.flip(0))]  # recorded, then replayed
    grads = torch.autograd.grad(y.cos().sum(), [x, *block.parameters()])
    return y, inferred, grads, block.state_dict()


@every_block
@pytest.mark.parametrize("mode", ["train", "eval", "one norm frozen"])
def test_a_chain_gives_what_its_modules_give(make, mode, winograd_at_any_size):
    block, x = make().double().train(mode != "eval"), randn(3, 16, 9, 8, dtype=torch.float64)
    norms = [module for module in block.modules() if isinstance(module, nn.BatchNormAct2d)]
    for norm in norms:
        for vector in (norm.weight, norm.bias, norm.running_mean):
            torch.nn.init.normal_(vector, std=3)
    norms[0].train(mode == "train")
    torch.testing.assert_close(results(block, x, "fused"), results(block, x, "reference"))


@pytest.mark.parametrize("act", ["identity", "relu", "relu6"])
@pytest.mark.parametrize(("inputs", "outputs", "side"), [(1, 1, 1), (7, 33, 45), (700, 203, 9)])
def test_a_fixed_1x1_layer_is_one_kernel_at_any_size(inputs, outputs, side, act):
    layer = conv_norm(inputs, outputs, 1, act=act).double().eval()
    for vector in (layer[1].weight, layer[1].bias, layer[1].running_mean):
        torch.nn.init.normal_(vector, std=3)
    x = randn(2, inputs, side, side, dtype=torch.float64)
    x[1, 0, 0, 0] = torch.nan
    with torch.no_grad():
        with kernels_called() as called, ops.FixedWeights():
            y = layer(x)
        with ops.backend("reference"):
            torch.testing.assert_close(y, layer(x), equal_nan=True)
    assert set(called) == {"batch_norm_frozen_stats", "im2col_filter", "im2col_forward"}


@pytest.mark.parametrize("target", CPU_TARGETS, indirect=True)
@settings(max_examples=25)
@given(
    channels=st.sampled_from([1, 7, 16, 50]),
    width=st.sampled_from([None, 9, 80]),
    stride=st.sampled_from([1, 2]),
    kind=st.sampled_from([1, 2, 6, "depthwise"]),
    sides=st.sampled_from([(1, 1), (9, 8), (3, 70), (61, 40)]),
)
def test_an_inverted_block_is_one_kernel_in_inference(target, channels, width, stride, kind, sides):
    assume(channels > 1 or kind in (2, 6))
    shape = (channels, width or channels, stride, 1)
    block = Depthwise(*shape, kernel_size=5) if kind == "depthwise" else Inverted(*shape, kind)
    block, x = block.double().eval(), 3 * randn(2, channels, *sides, dtype=torch.float64)
    for parameter in block.requires_grad_(False).parameters():  # as in a frozen stage
        parameter += torch.randn_like(parameter)
    x[1, 0, 0, 0] = torch.nan
    with kernels_called() as called:
        first, *others = with_each_thread_count(lambda: block(x))
    assert {name for name in called if "filter" not in name} == {
        "inverted_block",
        "batch_norm_frozen_stats",
    }
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0, equal_nan=True)
    with ops.backend("reference"):
        torch.testing.assert_close(first, block(x), equal_nan=True)


@pytest.mark.parametrize("kind", [Bottleneck, Inverted])
@pytest.mark.parametrize("in_bfloat16", [False, True])
def test_only_the_last_norm_has_passes_of_its_own(kind, in_bfloat16):
    block, x = kind(16, 24, 2, 1), randn(2, 16, 8, 8).requires_grad_()
    with kernels_called() as called:
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bfloat16):
            y = block(x)
        y.sum().backward()
    assert {name for name in called if "norm" in name} == {
        "batch_norm_apply",
        "batch_norm_grad_sums",
    }


@pytest.mark.parametrize("name", ["conv2", "bn1", "downsample", "downsample.1"])
def test_a_hook_on_a_part_is_called(name):
    block, seen = Bottleneck(16, 24, 2, 1), []
    block.get_submodule(name).register_forward_hook(lambda *call: seen.append(call[2].shape))
    block(randn(2, 16, 8, 8))
    assert len(seen) == 1


def test_a_replaced_or_changed_part_is_honoured():
    block, x = Bottleneck(16, 16, 1, 1), randn(2, 16, 8, 8)
    for change in (
        lambda block: setattr(block, "bn1", torch.nn.GroupNorm(2, 4)),
        lambda block: setattr(block.bn2, "act", "relu6"),
        lambda block: setattr(block.conv1, "act", "relu"),
        lambda block: setattr(block, "downsample", torch.nn.Tanh()),
    ):
        change(changed := copy.deepcopy(block))
        fused = changed(x)
        with ops.backend("reference"):
            torch.testing.assert_close(fused, changed(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_fixed_1x1_layer_keeps_its_relu6_under_autocast():
    layer, x = conv_norm(16, 16, 1, act="relu6").eval(), 30 * randn(2, 16, 5, 5)
    with torch.autocast("cpu", torch.bfloat16), ops.FixedWeights():
        y = layer(x)
    assert (y.min(), y.max()) == (0, 6)
