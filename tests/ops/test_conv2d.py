import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedet import nn, ops
from fusedet.ops import tensors
from fusedet.selftest.parity import results_of
from tests.ops import support
from tests.ops.support import arranged, assert_parity, kernels_called, randn
from tests.targets import CPU_TARGETS


@settings(max_examples=30)
@given(
    batch=st.sampled_from([0, 1, 3]),
    per_group=st.tuples(st.integers(1, 9), st.sampled_from([1, 4, 8, 19])),
    groups=st.integers(1, 2),
    size=st.sampled_from([1, 3]),
    stride=st.sampled_from([1, 2, (2, 1)]),
    with_bias=st.booleans(),
    act=st.sampled_from(["identity", "relu", "relu6"]),
    layout=support.layouts,
    seed=support.seeds,
)
def test_fused_matches_reference(
    target, batch, per_group, groups, size, stride, with_bias, act, layout, seed
):
    torch.manual_seed(seed)
    placement = {"dtype": torch.float64, "device": target.device}
    inputs = {
        "x": arranged(randn(batch, per_group[0] * groups, 7, 6, **placement), layout),
        "weight": randn(per_group[1] * groups, per_group[0], size, size, **placement),
    }
    if with_bias:
        inputs["bias"] = randn(per_group[1] * groups, **placement)

    def operator(**given):
        return ops.conv2d(**given, stride=stride, padding=size // 2, groups=groups, act=act)

    assert_parity(operator, inputs, torch.randn_like(operator(**inputs)))


@settings(max_examples=25)
@given(
    channels=st.integers(1, 4),
    sides=st.tuples(st.integers(7, 12), st.integers(7, 12)),
    taps=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    padding=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    seed=support.seeds,
)
def test_a_stem(target, channels, sides, taps, padding, seed):
    torch.manual_seed(seed)
    placement = {"dtype": torch.float64, "device": target.device}
    x, inputs = (
        randn(2, channels, *sides, **placement),
        {"weight": randn(8, channels, *taps, **placement)},
    )

    def operator(weight):
        return ops.conv2d(x, weight, stride=2, padding=padding)

    with kernels_called() as called:
        assert_parity(operator, inputs, torch.randn_like(operator(**inputs)))
    assert ("space_to_depth" in called) == (tensors.kernel_family(x) == "cuda")


@pytest.mark.parametrize("target", CPU_TARGETS, indirect=True)
@settings(max_examples=25)
@given(
    batch=st.sampled_from([1, 3]),
    channels=st.tuples(st.sampled_from([128, 144]), st.sampled_from([1, 15, 70])),
    sides=st.tuples(st.integers(7, 20), st.integers(7, 20)),
    taps=st.tuples(st.integers(1, 4), st.integers(2, 3)),
    geometry=st.tuples(*(st.tuples(st.integers(low, 2), st.integers(low, 3)) for low in (1, 0, 1))),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    seed=support.seeds,
)
def test_many_channels_at_any_geometry(target, batch, channels, sides, taps, geometry, dtype, seed):
    torch.manual_seed(seed)
    inputs = {
        "x": randn(batch, channels[0], *sides, dtype=dtype),
        "weight": randn(*channels[::-1], *taps, dtype=dtype),
    }

    def operator(x, weight):
        return ops.conv2d(x, weight, None, *geometry)

    upstream = torch.randn_like(operator(**inputs))
    with kernels_called() as called:
        assert_parity(operator, inputs, upstream)
    assert "im2col_backward" in called


@pytest.mark.parametrize("target", CPU_TARGETS, indirect=True)
@settings(max_examples=25)
@given(
    # The widest take several blocks of channels, and the largest several runs of pixels.
    channels=st.sampled_from([(1, 1), (3, 70), (24, 144), (144, 24), (330, 210), (256, 272)]),
    sides=st.sampled_from([(16, 16), (17, 19), (41, 39)]),
    learned=st.sampled_from([("x", "weight"), ("x",), ("weight",)]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    layout=support.layouts,
    seed=support.seeds,
)
def test_a_pointwise_convolution(target, channels, sides, learned, dtype, layout, seed):
    torch.manual_seed(seed)
    given = {
        "x": arranged(randn(2, channels[0], *sides, dtype=dtype), layout),
        "weight": randn(*channels[::-1], 1, 1, dtype=dtype),
    }

    def operator(**inputs):
        like = next(iter(inputs.values()))
        return ops.conv2d(**{name: value.to(like) for name, value in given.items()} | inputs)

    upstream = torch.randn_like(operator(**given))
    with kernels_called() as called:
        assert_parity(operator, {name: given[name] for name in learned}, upstream)
    assert {"im2col_forward", "im2col_backward"} <= set(called)


@pytest.mark.parametrize(("side", "taps", "stride"), [(13, 3, 2), (27, 1, 1)])
def test_any_number_of_threads_gives_the_same_gradients(side, taps, stride):
    x = randn(5, 192, side, side).requires_grad_()
    weight = randn(40, 192, taps, taps).requires_grad_()
    y = ops.conv2d(x, weight, stride=stride)
    upstream = torch.randn_like(y)
    first, *others = support.with_each_thread_count(
        lambda: torch.autograd.grad(y, (x, weight), upstream, retain_graph=True)
    )
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_it_errs_no_more_than_the_reference(target, dtype):
    x = randn(2, 3, 20, 22, device=target.device)
    inputs = {
        "weight": randn(16, 3, 7, 7, device=target.device),
        "bias": randn(16, device=target.device),
    }
    upstream = randn(2, 16, 10, 11, device=target.device)

    def operator(weight, bias):
        with torch.autocast(target.device.type, dtype):
            return ops.conv2d(x.to(weight.dtype), weight, bias, stride=2, padding=3)

    assert operator(**inputs).dtype == dtype
    assert_parity(operator, inputs, upstream)


def test_the_module_is_a_conv2d_with_its_activation(path):
    fused, plain = nn.ConvAct2d(5, 7, 3, 2, 1), torch.nn.Conv2d(5, 7, 3, 2, 1)
    plain.load_state_dict(fused.state_dict())
    x = randn(2, 5, 8, 9)
    torch.testing.assert_close(fused(x), plain(x).relu())
    assert fused(x).is_contiguous()


def test_the_result_may_be_changed_in_place():
    inputs = {
        "x": arranged(randn(2, 4, 5, 5), "channels_last"),
        "weight": randn(4, 4, 1, 1),
        "bias": randn(4),
    }
    fused, plain = (
        results_of(
            lambda **given: ops.conv2d(**given).mul_(2), inputs, torch.ones(2, 4, 5, 5), path
        )
        for path in ("fused", "reference")
    )
    torch.testing.assert_close(fused, plain)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": torch.ones(6, 3, 1, 1)}, r"weight must have shape \[6, 4, 1, 1\], got \[6, 3"),
        ({"bias": torch.ones(5)}, r"bias must have shape \[6\], got \[5\]"),
        ({"groups": 4}, "groups must divide the 4 inputs and 6 outputs of weight, got 4"),
        ({"groups": 0}, "groups must be an integer of at least 1, got 0"),
        ({"act": "gelu"}, "act must be .* got 'gelu'"),
    ],
)
def test_bad_arguments_are_named(path, arguments, message):
    with pytest.raises(ValueError, match=message):
        ops.conv2d(torch.zeros(2, 4, 5, 5), **{"weight": torch.ones(6, 4, 1, 1)} | arguments)


def test_fixed_weights_are_cast_once_and_still_serve_float32_and_training(
    path, winograd_at_any_size
):
    x, weight = torch.randn(1, 16, 8, 8), torch.nn.Parameter(torch.randn(16, 16, 3, 3))
    expected = ops.conv2d(x, weight, padding=1).detach()
    with ops.FixedWeights():
        with torch.no_grad():
            torch.testing.assert_close(ops.conv2d(x, weight, padding=1), expected)
            with torch.autocast("cpu", torch.bfloat16):
                first = ops.conv2d(x, weight, padding=1)
            torch.testing.assert_close(ops.conv2d(x, weight, padding=1), expected)
            weight.zero_()
        with torch.autocast("cpu", torch.bfloat16):
            assert ops.conv2d(x, weight, padding=1).requires_grad
            with torch.no_grad():
                assert torch.equal(ops.conv2d(x, weight, padding=1), first)
