"""The CPU's bfloat16 convolutions: implicit GEMM, im2col, and Winograd in integers."""

import platform
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from fusedet import nn, ops
from fusedet.ops._convolution import algorithms, winograd
from fusedet.ops._extension import builder, toolchain
from fusedet.selftest.parity import relative_error, results_of
from tests.ops import support
from tests.ops.support import kernels_called, randn
from tests.ops.test_basic_block import random_block
from tests.ops.test_winograd import assert_reaches_all_that_it_touches
from tests.targets import CORE_TARGETS

on_every_core = pytest.mark.parametrize("target", CORE_TARGETS, indirect=True)
bfloat16 = partial(randn, dtype=torch.bfloat16)
same_size = partial(ops.conv2d, padding=1)


def pairs(*values):
    return st.tuples(st.sampled_from(values), st.sampled_from(values))


def choose(monkeypatch, method):
    monkeypatch.setattr(algorithms, "has_amx", lambda: method == "implicit_gemm")
    monkeypatch.setattr(winograd, "pays_off", lambda *_: method == "winograd")


@pytest.fixture(params=["implicit_gemm", "im2col", "winograd"])
def method(request, monkeypatch):
    """The method of the 3x3 convolutions, whichever this CPU would choose."""
    choose(monkeypatch, request.param)
    return request.param


@on_every_core
@pytest.mark.parametrize("name", ["implicit_gemm", "im2col"])
@given(
    batch=st.sampled_from([1, 2, 5]),
    inputs=st.sampled_from([1, 3, 4, 16, 24, 51, 96]),
    outputs=st.sampled_from([1, 16, 21, 32, 100]),
    sides=pairs(1, 3, 8, 19, 45),
    taps=pairs(1, 2, 3, 7),
    geometry=st.tuples(pairs(1, 2, 3), pairs(0, 1, 3), pairs(1, 2)),
    need_x=st.booleans(),
    seed=support.seeds,
)
def test_small_integers_give_exact_results_at_any_geometry(
    target, monkeypatch, name, batch, inputs, outputs, sides, taps, geometry, need_x, seed
):
    choose(monkeypatch, name)
    assume(
        all(s + 2 * p > d * (k - 1) for s, k, _, p, d in zip(sides, taps, *geometry, strict=True))
    )
    torch.manual_seed(seed)
    x = torch.randint(-3, 4, (batch, inputs, *sides)).double().requires_grad_(need_x)
    weight = torch.randint(-3, 4, (outputs, inputs, *taps)).double().requires_grad_()
    exact = F.conv2d(x, weight, None, *geometry)
    with torch.autocast("cpu", torch.bfloat16), kernels_called() as called:
        y = ops.conv2d(x.float(), weight.float(), None, *geometry)
    assert f"{name}_forward" in called
    assert torch.equal(y, exact.bfloat16())
    upstream, leaves = torch.randint_like(exact, -3, 4), [weight, x][: 1 + need_x]
    found = torch.autograd.grad(y, leaves, upstream.bfloat16())
    dweight, *dx = torch.autograd.grad(exact, leaves, upstream)
    assert torch.equal(found[0], dweight)
    assert not need_x or torch.equal(found[1].bfloat16(), dx[0].bfloat16())


@on_every_core
@pytest.mark.parametrize("shape", [(3, 48, 47, 45), (1, 272, 19, 19)])
def test_at_real_sizes_it_errs_at_most_twice_as_much_as_pytorch(target, method, shape):
    """Channels differ tenfold in size, as do pixels, since rows and columns share a scale."""
    channels = shape[1]
    spread = 10 ** torch.rand(channels, 1, 1) * 10 ** torch.rand(shape[2:])
    inputs = {
        "x": (randn(*shape).relu() * spread).bfloat16(),
        "weight": randn(channels, channels, 3, 3),
    }
    upstream = (randn(*shape) * spread).bfloat16()
    with kernels_called() as called, torch.autocast("cpu", torch.bfloat16):
        fused = results_of(same_size, inputs, upstream, "fused")
    assert f"{method}_backward" in called
    # PyTorch's sums are float32, so these roundings are all its error. Many CPUs emulate it slowly.
    rounded = {name: value.bfloat16().float() for name, value in inputs.items()}
    plain = results_of(same_size, rounded, upstream, "reference")
    exact = results_of(same_size, {k: v.double() for k, v in inputs.items()}, upstream, "reference")
    for name, truth in exact.items():
        theirs = plain[name].bfloat16()
        assert (fused[name] - truth).norm() <= 2 * (theirs - truth).norm(), name
        assert relative_error(fused[name], truth) <= 2 * relative_error(theirs, truth), name


def block_errors(channels, width, stride, training):
    """For each result of a random block: the squared errors of both backends."""
    block, inputs = random_block(channels, width, stride or 1, shortcut=bool(stride))
    for name in ("0", "1"):
        # Each ReLU is on or off for a whole channel, since a rounding would switch it at its kink.
        inputs[f"filter{name}"] /= 64
        inputs[f"scale{name}"] = inputs[f"scale{name}"].tanh()
        inputs[f"bias{name}"] = inputs[f"bias{name}"].sign() * (6 if name == "0" else 64)
    inputs["x"] = bfloat16(3, channels, 9, 6)

    def operator(**given):
        with torch.autocast("cpu", torch.bfloat16):
            return block(training=training, **given)

    def results(given, backend):
        with ops.backend(backend), torch.no_grad():
            inferred = operator(**given)
        return results_of(operator, given, upstream, backend) | {"inferred": inferred}

    upstream = bfloat16(*operator(**inputs).shape)
    exact = results({name: value.double() for name, value in inputs.items()}, "reference")
    found = [results(inputs, backend) for backend in ("fused", "reference")]
    return {
        name: torch.stack([(own[name] - truth).square().sum() for own in found])
        for name, truth in exact.items()
    }


@on_every_core
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(32, 32, None), (40, 40, None), (48, 16, 1), (21, 64, 2)])
def test_a_block_errs_at_most_twice_as_much_as_pytorch(target, method, shape, training):
    """Over several blocks, since a norm's few gradients may all round luckily in one."""
    runs = [block_errors(*shape, training) for _ in range(4)]
    for name in runs[0]:
        fused, reference = sum(run[name] for run in runs).sqrt()
        assert fused <= 2 * reference + 1e-4, name


def test_the_statistics_are_those_of_the_stored_output(method):
    block = nn.BasicBlock(32, 32, momentum=1.0)
    x = (randn(4, 32, 40, 40) + 30).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        block(x)
        stored = same_size(x, block.conv1.weight).detach().double()
    var, mean = torch.var_mean(stored, dim=(0, 2, 3))
    torch.testing.assert_close(block.bn1.running_mean, mean.float())
    torch.testing.assert_close(block.bn1.running_var, var.float(), rtol=1e-4, atol=0)


def test_any_number_of_threads_gives_the_same_bits(method):
    block, inputs = random_block(64, 96, shortcut=True)
    inputs["x"], upstream = bfloat16(3, 64, 47, 45), randn(3, 96, 47, 45)
    with torch.autocast("cpu", torch.bfloat16):
        support.assert_repeatable(block, inputs, upstream)


def test_a_row_of_products_has_the_same_bits_in_any_place_of_a_block(monkeypatch):
    """26 tiles end in a block of 4 on one thread and of 2 on three. Few last bits show."""
    choose(monkeypatch, "winograd")
    weight = randn(64, 256, 3, 3).bfloat16()
    images = bfloat16(60, 1, 256, 8, 52)
    first, _, third = support.with_each_thread_count(lambda: [same_size(x, weight) for x in images])
    torch.testing.assert_close(first, third, rtol=0, atol=0)


@on_every_core
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_all_that_it_touches(target, method, bad):
    assert_reaches_all_that_it_touches(bad, torch.bfloat16)
    # Nor does it linger in a thread's working memory.
    assert same_size(bfloat16(1, 5, 3, 3), bfloat16(7, 5, 3, 3)).isfinite().all()


def test_zeros_and_tiny_values_keep_their_size(method):
    x, weight = bfloat16(1, 16, 8, 8), bfloat16(16, 16, 3, 3)
    assert not same_size(x * 0, weight).any()
    assert torch.equal(same_size(x * 2**-60, weight), same_size(x, weight) * 2**-60)


@pytest.mark.slow
def test_it_compiles(method):
    torch.compiler.reset()  # The core is a constant to it.
    block, x = nn.BasicBlock(16, 16, 2), support.arranged(randn(2, 16, 8, 8), "channels_last")
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        losses = [f(x).float().square().sum() for f in (block, compiled)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, block.conv1.weight) for loss in losses))


def test_the_kernels_use_amx_if_this_cpu_has_it():
    ops.resolve_backend("cpu")
    assert algorithms.has_amx() == bool(torch.cpu.get_capabilities().get("amx_bf16"))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize(
    ("processor", "instructions"),
    [
        ("haswell", {"vpmaddwd"}),
        ("alderlake", {"vpdpwssd"}),
        ("skylake-avx512", {"vpmaddwd"}),
        ("cooperlake", {"vpdpwssd", "vdpbf16ps"}),
        ("sapphirerapids", {"vpdpwssd", "vdpbf16ps", "tdpbf16ps"}),
    ],
)
def test_every_core_compiles_to_its_instructions(processor, instructions):
    command = [*toolchain.find_cxx(), "-std=c++20", "-O2", f"-march={processor}", "-S", "-o-"]
    assembly = "".join(
        toolchain.run([*command, f"-I{builder.SOURCES}", builder.SOURCES / "cpu" / f"{name}.cpp"])
        for name in ("matmul", "matmul_rounded", "block_product", "implicit_gemm")
    )
    assert instructions <= set(assembly.split())
