from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedet import nn, ops
from fusedet.selftest.parity import relative_error, results_of
from tests.ops import support
from tests.ops.support import arranged, assert_parity, kernels_called, randn
from tests.ops.test_basic_block import random_block
from tests.targets import CPU_TARGETS

# The documented bound in float32, relative to the largest value of a result.
MAX_ERROR = 1e-4

on_every_cpu_build = pytest.mark.parametrize("target", CPU_TARGETS, indirect=True)
widths = st.sampled_from(
    [16, 32, 48, 80, 208]
)  # Two of the widest make a filter that is not stored.
sides = st.tuples(st.integers(1, 14), st.integers(2, 21))


def same_size(x, weight, bias=None, act="identity"):
    return ops.conv2d(x, weight, bias, padding=1, act=act)


@on_every_cpu_build
@settings(max_examples=30)
@given(
    batch=st.sampled_from([1, 2, 7]),
    inputs=widths,
    outputs=widths,
    sides=sides,
    act=st.sampled_from(["identity", "relu", "relu6"]),
    layout=support.layouts,
    seed=support.seeds,
)
def test_a_convolution(
    target, winograd_at_any_size, batch, inputs, outputs, sides, act, layout, seed
):
    torch.manual_seed(seed)
    shapes = {"x": (batch, inputs, *sides), "weight": (outputs, inputs, 3, 3), "bias": (outputs,)}
    given = {name: randn(*shape, dtype=torch.float64) for name, shape in shapes.items()}
    given["x"] = arranged(given["x"], layout)
    with kernels_called() as called:
        assert_parity(
            lambda **named: same_size(**named, act=act), given, randn(batch, outputs, *sides)
        )
    assert {"winograd_forward", "winograd_backward"} <= called
    with torch.no_grad():
        inferred = same_size(**given, act=act)
    with ops.backend("reference"):
        support.assert_near(inferred, same_size(**given, act=act), 1e-12)


@on_every_cpu_build
@settings(max_examples=30)
@given(
    batch=st.sampled_from([2, 7]),
    channels=st.sampled_from([16, 24, 48]),
    width=widths,
    sides=sides,
    stride=st.sampled_from([None, 1, 2]),
    training=st.booleans(),
    seed=support.seeds,
)
def test_a_block(
    target, winograd_at_any_size, batch, channels, width, sides, stride, training, seed
):
    torch.manual_seed(seed)
    channels, sides = channels if stride else width, (sides[0] + 2, sides[1] + 2)
    block, inputs = random_block(
        channels, width, stride or 1, shortcut=bool(stride), dtype=torch.float64
    )
    inputs["x"] = randn(batch, channels, *sides, dtype=torch.float64)
    with ops.backend("reference"):
        expected = block(training=training, **inputs)
    with kernels_called() as called:
        assert_parity(
            lambda **given: block(training=training, **given), inputs, torch.randn_like(expected)
        )
    assert "winograd_backward" in called
    support.assert_near(block(training=training, **inputs), expected, 1e-12)


@pytest.mark.parametrize("shape", [(2, 64, 75, 75), (2, 256, 38, 38), (3, 512, 19, 19)])
def test_float32_error_at_real_sizes(shape):
    channels = shape[1]
    inputs = {"x": randn(*shape).relu(), "weight": randn(channels, channels, 3, 3)}
    upstream = randn(*shape)
    with kernels_called() as called:
        fused = results_of(same_size, inputs, upstream, "fused")
    exact = results_of(same_size, {k: v.double() for k, v in inputs.items()}, upstream, "reference")
    assert "winograd_backward" in called
    assert max(relative_error(fused[name], exact[name]) for name in exact) < MAX_ERROR


def test_the_variance_survives_a_far_off_mean(winograd_at_any_size):
    block = nn.BasicBlock(16, 16, momentum=1.0)
    torch.nn.init.dirac_(block.conv1.weight)
    x = randn(4, 16, 22, 22) + 1000
    block(x)
    torch.testing.assert_close(block.bn1.running_var, x.var(dim=(0, 2, 3)), rtol=1e-3, atol=0)


def test_a_block_has_no_pass_of_its_own_for_the_hidden_norm():
    block, x = nn.BasicBlock(64, 64), randn(2, 64, 16, 16).requires_grad_()
    with kernels_called() as called:
        block(x).sum().backward()
    assert called == {
        "winograd_forward",
        "winograd_filter",
        "batch_norm_apply",
        "batch_norm_grad_sums",
        "winograd_backward",
    }
    with kernels_called() as called, torch.no_grad():
        block.eval()(x)
    assert called == {"batch_norm_frozen_stats", "winograd_filter", "winograd_forward"}


def test_inference_follows_a_change_of_the_weights():
    block, x = nn.BasicBlock(64, 64).eval().requires_grad_(False), randn(2, 64, 16, 16)
    block(x)
    block.bn1.running_mean += 1
    block.conv2.weight.data *= 2
    fused = block(x)
    with ops.backend("reference"):
        support.assert_near(fused, block(x), MAX_ERROR)


@pytest.mark.parametrize("make", [nn.BasicBlock, partial(nn.ConvAct2d, kernel_size=3, padding=1)])
@torch.no_grad()
def test_fixed_weights_are_transformed_once(make):
    block, x, fixed = make(64, 64).eval(), randn(2, 64, 16, 16), ops.FixedWeights()
    with fixed:
        before = block(x)
    with fixed, kernels_called() as called:
        assert torch.equal(block(x), before)
    assert called == {"winograd_forward"}
    next(block.parameters()).mul_(2)
    with ops.FixedWeights():
        after = block(x)
    assert torch.equal(after, block(x))
    assert not torch.equal(after, before)


@torch.no_grad()
def test_a_fixed_filter_may_be_shared_by_two_norms():
    block, x = nn.BasicBlock(64, 64).eval(), randn(2, 64, 16, 16)
    block.conv2.weight = block.conv1.weight
    block.bn2.weight *= 3
    with ops.FixedWeights():
        shared = block(x)
    assert torch.equal(shared, block(x))


@pytest.mark.parametrize("channels", [64, 144])
def test_any_number_of_threads_gives_the_same_bits(channels):
    block, inputs = random_block(channels, channels)
    inputs["x"], upstream = randn(2, 3, channels, 23, 29)
    support.assert_repeatable(block, inputs, upstream)


def assert_reaches_all_that_it_touches(bad, dtype):
    inputs = {"x": randn(2, 16, 9, 9, dtype=dtype), "weight": randn(16, 16, 3, 3, dtype=dtype)}
    upstream = randn(2, 16, 9, 9)
    inputs["x"][0, 3, 4, 4] = upstream[0, 5, 7, 0] = bad
    fused, plain = (results_of(same_size, inputs, upstream, p) for p in ("fused", "reference"))
    for name in plain:
        assert not (fused[name].isfinite() & ~plain[name].isfinite()).any(), name
    assert fused["output"][1].isfinite().all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_all_that_it_touches(winograd_at_any_size, bad):
    assert_reaches_all_that_it_touches(bad, torch.float32)


@pytest.mark.parametrize("shape", [(2, 256, 5, 5), (8, 16, 32, 32), (8, 72, 16, 16)])
def test_other_shapes_go_to_im2col(shape):
    with kernels_called() as called:
        same_size(randn(*shape), randn(shape[1], shape[1], 3, 3))
    assert called == {"im2col_filter", "im2col_forward"}


def test_it_compiles(winograd_at_any_size):
    block, x = nn.BasicBlock(16, 16), arranged(randn(2, 16, 6, 6), "channels_last")
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    grads = [
        torch.autograd.grad(f(x).square().sum(), block.conv1.weight) for f in (block, compiled)
    ]
    torch.testing.assert_close(*grads)
