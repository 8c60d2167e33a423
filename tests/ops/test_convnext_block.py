import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedet import ops
from fusedet.models import ConvNeXt
from fusedet.ops._convolution import algorithms
from fusedet.ops._norm.norm import PendingNorm, UpstreamGrad
from tests.ops import support
from tests.ops.support import assert_parity, kernels_called, randn
from tests.targets import CPU_TARGETS


@pytest.fixture(autouse=True)
def _without_amx(monkeypatch):
    monkeypatch.setattr(algorithms, "has_amx", lambda: False)


def block(x, **weights):
    return ops.convnext_block(x, ops.ConvNeXtWeights(**weights))


def random_inputs(shape, hidden, taps=7, dtype=torch.float32):
    channels = shape[1]
    shapes = dict.fromkeys(ops.ConvNeXtWeights._fields, (channels,))
    shapes |= {"filter": (channels, 1, taps, taps), "first_bias": (hidden,), "x": shape}
    shapes |= {"first": (hidden, channels), "second": (channels, hidden)}
    return {
        name: randn(*own, dtype=dtype) / (len(own) % 4 or 1) ** 2 for name, own in shapes.items()
    }


@pytest.mark.parametrize("target", CPU_TARGETS, indirect=True)
@settings(max_examples=15)
@given(
    shape=st.sampled_from([(1, 5, 1, 1), (2, 16, 9, 8), (3, 21, 4, 35), (1, 270, 7, 7)]),
    hidden=st.sampled_from([1, 64, 401]),
    taps=st.sampled_from([3, 7]),
    layout=support.layouts,
)
def test_it_is_the_reference_in_float64(target, shape, hidden, taps, layout):
    inputs = random_inputs(shape, hidden, taps, torch.float64)
    inputs["x"] = support.arranged(inputs["x"], layout)
    with kernels_called() as called:
        assert_parity(block, inputs, randn(*shape))
    assert "layer_norm_backward_" in called
    inferred = block(**inputs)
    with ops.backend("reference"):
        support.assert_near(inferred, block(**inputs), 1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_other_types_on_every_device(target, dtype):
    inputs = {k: v.to(target.device) for k, v in random_inputs((2, 24, 9, 8), 96, 7, dtype).items()}
    assert_parity(block, inputs, torch.randn_like(inputs["x"]))


@pytest.mark.parametrize(
    ("dtype", "rounding", "error"), [(torch.float32, 2e-7, 5e-7), (torch.bfloat16, 2**-8, 2.5e-4)]
)
def test_gelu_and_its_slope(dtype, rounding, error):
    values = torch.cat((torch.linspace(-8, 8, 4001), torch.tensor([-1e4, -50, 50, 1e4]))).to(dtype)
    x, one = values.reshape(-1, 1, 1, 1), torch.ones(1, 1, 1, 1)
    product = algorithms.Algorithm("im2col", dtype == torch.bfloat16, ((1, 1), (0, 0), (1, 1)))
    source = algorithms.Activated(PendingNorm(x, torch.tensor([[0.0], [1.0]]), None, None), "gelu")
    ops.resolve_backend("cpu")
    y = product.forward(source, product.pack(one))
    slope = product.backward(
        UpstreamGrad(torch.ones_like(x)), None, source, one, True, False
    ).source.dy
    exact = F.gelu(wide := x.double().requires_grad_())
    expected = [exact.detach(), *torch.autograd.grad(exact.sum(), wide)]
    torch.testing.assert_close([y.double(), slope.double()], expected, rtol=rounding, atol=error)


def test_any_number_of_threads_gives_the_same_bits():
    support.assert_repeatable(block, random_inputs((3, 40, 30, 29), 160), randn(3, 40, 30, 29))


def test_a_wrong_shape_is_named(path):
    with pytest.raises(ValueError, match=r"second must have shape \[8, 32\], got \[8, 31\]"):
        block(**random_inputs((1, 8, 4, 4), 32) | {"second": randn(8, 31)})


def test_it_compiles():
    inputs = {k: v.requires_grad_() for k, v in random_inputs((2, 8, 5, 5), 32).items()}
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    grads = (
        torch.autograd.grad(f(**inputs).square().sum(), [*inputs.values()])
        for f in (block, compiled)
    )
    torch.testing.assert_close(*grads)


def test_the_backbone_calls_a_part_with_a_hook():
    backbone, images, seen = ConvNeXt([{"width": 8, "depth": 1}]).eval(), randn(2, 3, 16, 16), []
    fused = backbone(images)
    backbone.stages[0].blocks[0].mlp.fc1.register_forward_hook(lambda *_: seen.append(1))
    torch.testing.assert_close(backbone(images), fused)
    assert seen == [1]


def test_the_backbone_calls_a_part_that_was_changed(path):
    backbone = ConvNeXt([{"width": 8, "depth": 1}])
    backbone.stages[0].blocks[0].mlp.fc2 = torch.nn.Linear(32, 8, bias=False)
    assert backbone(randn(2, 3, 16, 16))[0].shape == (2, 8, 4, 4)


def test_under_autocast_the_residual_keeps_its_type(path):
    with torch.autocast("cpu", torch.bfloat16):
        assert block(**random_inputs((1, 8, 4, 4), 32)).dtype == torch.float32


@torch.no_grad()
def test_bfloat16_weights_are_prepared_once_too():
    backbone = ConvNeXt([{"width": 8, "depth": 1}]).eval().bfloat16()
    with ops.FixedWeights():
        backbone(randn(1, 3, 16, 16, dtype=torch.bfloat16))
        with kernels_called() as called:
            backbone(randn(1, 3, 24, 16, dtype=torch.bfloat16))
    assert [name for name in called if name.endswith("_filter")] == []
