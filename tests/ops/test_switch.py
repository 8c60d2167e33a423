import warnings

import pytest
import torch

from fusedet import ops
from fusedet.ops import switch


def ran_kernels(x):
    return "_Fused" in type(ops.batch_norm_act(x, None, None).grad_fn).__name__


@pytest.fixture
def x():
    return torch.randn(4, 3, requires_grad=True)


@pytest.fixture
def nothing_loaded(monkeypatch):
    monkeypatch.setattr(switch, "_failures", {})
    monkeypatch.setattr(switch, "_warned", set())


def test_blocks_nest_and_restore_after_an_error(x):
    with ops.backend("reference"):
        assert not ran_kernels(x)
        with pytest.raises(ZeroDivisionError), ops.backend("auto"):
            assert ran_kernels(x) / 0
        assert ops.resolve_backend("cpu") == "reference"
    assert ran_kernels(x)


def test_unknown_backend():
    with pytest.raises(
        ValueError, match="backend must be 'auto', 'fused' or 'reference', got 'on'"
    ):
        ops.set_backend("on")


@pytest.mark.usefixtures("nothing_loaded")
@pytest.mark.parametrize(
    ("device", "cause"),
    [("cpu", "CXX names no-such-compiler"), ("mps", "for the CPU and for CUDA")],
)
def test_without_kernels_auto_warns_once_and_fused_fails(monkeypatch, device, cause):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with warnings.catch_warnings(record=True) as caught, ops.backend("auto"):
        warnings.simplefilter("always")
        assert [ops.resolve_backend(device) for _ in range(2)] == ["reference"] * 2
    assert [cause in str(warning.message) for warning in caught] == [True]
    with pytest.raises(ops.KernelsUnavailableError, match=f"{cause}.*ops=reference"):
        ops.resolve_backend(device)


@pytest.mark.usefixtures("nothing_loaded")
def test_the_reference_builds_nothing(x):
    with ops.backend("reference"):
        assert not ran_kernels(x)
    assert switch._failures == {}
