"""The CPU's depthwise convolution with the norms around it."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from fusedet import ops
from fusedet.models.blocks import Inverted
from fusedet.selftest.parity import results_of
from tests.ops import support
from tests.ops.support import kernels_called, randn
from tests.targets import CPU_TARGETS

sides = st.sampled_from([1, 3, 8, 19, 75])


@pytest.mark.parametrize("target", CPU_TARGETS, indirect=True)
@given(
    shape=st.tuples(st.integers(1, 2), st.sampled_from([2, 16, 21, 40]), sides, sides),
    taps_and_stride=st.sampled_from([(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]),
    padding=st.tuples(st.integers(0, 8), st.integers(0, 8)),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16]),
)
def test_small_integers_give_exact_results(target, shape, taps_and_stride, padding, dtype):
    (taps, stride), channels = taps_and_stride, shape[1]
    assume(all(side + 2 * pad >= taps for side, pad in zip(shape[2:], padding, strict=True)))

    def operator(x, weight):
        return ops.conv2d(x, weight, None, stride, padding, groups=channels)

    shapes = {"x": shape, "weight": (channels, 1, taps, taps)}
    inputs = {name: torch.randint(-3, 4, own).double() for name, own in shapes.items()}
    upstream = torch.randint_like(operator(**inputs), -3, 4)
    exact = results_of(operator, inputs, upstream, "reference")
    with kernels_called() as called:
        found = results_of(operator, {k: v.to(dtype) for k, v in inputs.items()}, upstream, "fused")
    assert "planewise_backward" in called
    torch.testing.assert_close(found, {k: v.to(dtype) for k, v in exact.items()}, rtol=0, atol=0)


@pytest.mark.parametrize("stride", [1, 2])
def test_any_number_of_threads_gives_the_same_bits(stride):
    block, x = Inverted(24, 24, stride, 1), randn(3, 24, 45, 38)

    def operator(x, **parameters):
        return torch.func.functional_call(block, parameters, x)

    inputs = {"x": x, **dict(block.named_parameters())}
    support.assert_repeatable(operator, inputs, torch.randn_like(block(x)))
