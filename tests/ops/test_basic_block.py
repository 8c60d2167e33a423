import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedet import ops
from fusedet.selftest.parity import results_of
from tests.ops import support
from tests.ops.support import arranged, assert_near, assert_parity, randn

LEARNED = ("filter", "scale", "bias")


@support.golden_cases("block", 13)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_golden_vectors(file, dtype, everywhere):
    case, attrs = support.load_golden(file, torch.float64, everywhere.device)
    numbers = "123" if attrs["has_shortcut"] else "12"
    names = ["x", *(name + number for number in numbers for name in LEARNED)]
    values = {key: value.to(dtype, copy=True) for key, value in case.items()}
    leaves = [values[name].requires_grad_() for name in names]
    layers = [
        ops.ConvNorm(
            *(values[name + number] for name in ("filter", "mean", "var", "scale", "bias")),
            *(attrs[name + number] for name in ("stride", "padding", "dilation")),
        )
        for number in numbers
    ]
    norm = support.paddle_norm_settings(attrs)
    switches = {key: attrs[key] for key in ("groups", "use_global_stats", "trainable_statistics")}
    hidden = []

    y = ops.basic_block(
        values["x"],
        *layers,
        training=not attrs["is_test"],
        observe_hidden=hidden.append,
        **norm,
        **switches,
    )

    tolerance = support.golden_tolerance(attrs, dtype)
    assert_near(y, case["y"], tolerance)
    for number, output in zip(numbers, (hidden[0], y, y), strict=False):
        var = case[f"var{number}_out"]
        if f"saved_mean{number}" in case:
            count = output[:, 0].numel()
            var = support.unbiased_running_var(case[f"var{number}"], var, norm["momentum"], count)
        assert_near(values[f"mean{number}"], case[f"mean{number}_out"], tolerance)
        assert_near(values[f"var{number}"], var, tolerance)
    if attrs["has_grad"]:
        for name, grad in zip(names, torch.autograd.grad(y, leaves, values["dy"]), strict=True):
            assert_near(grad, case[f"grad_{name}"], tolerance, name)


def random_block(channels, width, stride=1, dilation=1, groups=1, shortcut=False, **placement):
    """An operator over named tensors, and values for them."""
    shapes = [(width, channels // groups, 3, 3), (width, width // groups, 3, 3)]
    shapes += [(width, channels // groups, 1, 1)] * shortcut
    geometry = [(stride, dilation, dilation), (1, 1, 1), (stride, 0, 1)]
    inputs = {}
    for index, shape in enumerate(shapes):
        inputs[f"filter{index}"] = randn(*shape, **placement) / 4
        inputs[f"scale{index}"], inputs[f"bias{index}"] = randn(2, width, **placement)

    def operator(x, training=True, **given):
        layers = []
        for index in range(len(shapes)):
            filter_, scale, bias = (given[f"{name}{index}"] for name in LEARNED)
            stats = (torch.full_like(scale, 0.1), torch.full_like(scale, 2))
            layers.append(ops.ConvNorm(filter_, *stats, scale, bias, *geometry[index]))
        return ops.basic_block(x, *layers, training=training, groups=groups)

    return operator, inputs


@settings(max_examples=30)
@given(
    batch=st.sampled_from([0, 2, 3]),
    per_group=st.tuples(st.integers(1, 17), st.integers(1, 17)),
    sides=st.tuples(st.integers(5, 9), st.integers(5, 9)),
    stride=st.sampled_from([1, 1, 2, (2, 1)]),
    dilation=st.integers(1, 2),
    groups=st.integers(1, 2),
    shortcut=st.booleans(),
    training=st.booleans(),
    layout=support.layouts,
    seed=support.seeds,
)
def test_fused_matches_reference(
    target, batch, per_group, sides, stride, dilation, groups, shortcut, training, layout, seed
):
    torch.manual_seed(seed)
    channels, width = (groups * count for count in per_group)
    if not shortcut:
        width, stride = channels, 1
    placement = {"dtype": torch.float64, "device": target.device}
    block, inputs = random_block(channels, width, stride, dilation, groups, shortcut, **placement)
    inputs["x"] = arranged(randn(batch, channels, *sides, **placement), layout)
    upstream = torch.randn_like(block(**inputs))
    assert_parity(lambda **given: block(training=training, **given), inputs, upstream)


@pytest.mark.parametrize("shortcut", [False, True])
def test_gradcheck(device, shortcut):
    block, inputs = random_block(2, 2, shortcut=shortcut, dtype=torch.float64, device=device)
    inputs["x"] = randn(2, 2, 3, 3, dtype=torch.float64, device=device)
    leaves = [tensor.clone().requires_grad_() for tensor in inputs.values()]
    assert torch.autograd.gradcheck(
        lambda *values: block(**dict(zip(inputs, values, strict=True))), leaves, nondet_tol=1e-12
    )


@pytest.mark.parametrize("shortcut", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("width", [4, 16], ids=["direct", "winograd"])
def test_each_gradient_alone_equals_its_part_of_all(
    winograd_at_any_size, width, shortcut, training
):
    block, inputs = random_block(width, width, shortcut=shortcut)
    inputs["x"], upstream = randn(2, 2, width, 5, 5)
    together = results_of(
        lambda **given: block(training=training, **given), inputs, upstream, "fused"
    )
    for name, tensor in inputs.items():
        leaf = tensor.detach().requires_grad_()
        block(training=training, **inputs | {name: leaf}).backward(upstream)
        torch.testing.assert_close(leaf.grad, together[f"grad {name}"], rtol=0, atol=0)


def test_it_is_one_node_that_keeps_no_hidden_activation():
    block, inputs = random_block(8, 8)
    x = arranged(randn(2, 8, 6, 6), "channels_last").detach().requires_grad_()
    y = block(x, **inputs)
    assert {type(node).__name__ for node, _ in y.grad_fn.next_functions if node} == {
        "AccumulateGrad"
    }
    # The input and the two convolutions' outputs.
    assert sum(t is not None and t.shape == x.shape for t in y.grad_fn.saved_tensors) == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_equals_casting_by_hand(device, path, dtype):
    block, inputs = random_block(8, 8, device=device)
    inputs["x"], upstream = randn(2, 2, 8, 6, 6, device=device)

    def under_autocast(**given):
        with torch.autocast(device.type, dtype):
            return block(**given)

    def by_hand(**given):
        return block(**{k: v.to(dtype) if v.dim() == 4 else v for k, v in given.items()})

    automatic, manual = (results_of(f, inputs, upstream, path) for f in (under_autocast, by_hand))
    assert automatic["output"].dtype == dtype
    for name in ("grad filter0", "grad filter1"):  # The CPU's kernels spare them this rounding.
        automatic[name] = automatic[name].to(dtype).float()
    torch.testing.assert_close(automatic, manual)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_narrow_strided_shortcut_avoids_onednns_overrun(path, dtype):
    block, inputs = random_block(8, 16, stride=2, shortcut=True)
    inputs = {name: t.to(dtype) if t.dim() == 4 else t for name, t in inputs.items()}
    inputs["x"] = arranged(randn(4, 8, 16, 16, dtype=dtype), "channels_last")
    with torch.profiler.profile(record_shapes=True) as profile:
        results_of(block, inputs, randn(4, 16, 8, 8), path)
    calls = [event for event in profile.events() if event.name == "aten::convolution_backward"]
    filter_grads = [c for c in calls if c.input_shapes[2][2] == 1 and c.concrete_inputs[-1][1]]
    assert [call.input_shapes[1] for call in filter_grads] == [[4, 8, 8, 8]] * (path == "reference")


def layer(outputs, inputs, size=3, **others):
    return ops.ConvNorm(
        torch.ones(outputs, inputs, size, size), None, None, **{"padding": size // 2} | others
    )


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (
            [layer(6, 4), layer(6, 6)],
            r"x must have the main branch's shape \[2, 6, 5, 5\], got \[2, 4",
        ),
        (
            [layer(4, 4, stride=2), layer(4, 4), layer(4, 4, 1)],
            "shortcut must have the main branch's",
        ),
        ([layer(4, 3), layer(4, 4)], r"first.filter must have shape \[4, 4, 3, 3\], got \[4, 3"),
        ([layer(4, 4), layer(4, 4, weight=torch.ones(5))], r"second.weight must have shape \[4\]"),
        ([layer(4, 4, stride=0), layer(4, 4)], "first.stride must be .* at least 1, got 0"),
        ([layer(4, 4, 7, padding=0), layer(4, 4)], "first.filter must span 1 to 5 pixels.* got 7"),
    ],
)
def test_bad_arguments_are_named(path, layers, message):
    with pytest.raises(ValueError, match=message):
        ops.basic_block(torch.zeros(2, 4, 5, 5), *layers)
