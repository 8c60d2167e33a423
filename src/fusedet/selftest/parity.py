"""Checking that the fused backend agrees with the reference, up to rounding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusedet import ops
from fusedet.ops.switch import Backend
from fusedet.ops.tensors import math_dtype

Operator = Callable[..., Tensor]
Result = TypeVar("Result")

# About this many float32 roundings lie between an input and its gradient.
_ROUNDINGS = 8
# float64 has no wider type to measure its reference against.
_FLOAT64_TOLERANCE = 1e-12


@dataclass(frozen=True)
class Deviation:
    """The fused backend's error in one result, and the error that is allowed."""

    name: str
    error: float
    allowed: float

    @property
    def passes(self) -> bool:
        return self.error <= self.allowed


def results_of(
    operator: Operator, inputs: Mapping[str, Tensor], upstream: Tensor, backend: Backend
) -> dict[str, Tensor]:
    """Run `operator(**inputs)` on a backend, and return its output and each input's gradient."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    with ops.backend(backend):
        output = operator(**leaves)
    grads = torch.autograd.grad(output, list(leaves.values()), upstream.to(output.dtype))
    return {"output": output.detach()} | {
        f"grad {name}": grad for name, grad in zip(leaves, grads, strict=True)
    }


def deviations(
    operator: Operator, inputs: Mapping[str, Tensor], upstream: Tensor
) -> list[Deviation]:
    """Measure the fused backend's error in each result, against the reference in float64.

    It is allowed twice the error of the reference in the same dtype, plus a few roundings.
    """
    widened = {name: tensor.double() for name, tensor in inputs.items()}
    exact = results_of(operator, widened, upstream, "reference")
    reference = results_of(operator, inputs, upstream, "reference")
    fused = results_of(operator, inputs, upstream, "fused")
    return [
        Deviation(
            name,
            relative_error(fused[name], exact[name]),
            2 * relative_error(reference[name], exact[name]) + _floor(fused[name].dtype),
        )
        for name in exact
    ]


def relative_error(actual: Tensor, exact: Tensor) -> float:
    """The largest error, relative to the largest value, or to 1 if all are smaller."""
    if actual.shape != exact.shape:
        return torch.inf
    if exact.numel() == 0:
        return 0.0
    return float((actual.double() - exact).abs().max() / exact.abs().max().clamp(min=1))


def _floor(dtype: torch.dtype) -> float:
    if dtype == torch.float64:
        return _FLOAT64_TOLERANCE
    return float(torch.finfo(dtype).eps + _ROUNDINGS * torch.finfo(math_dtype(dtype)).eps)


def on_both_backends(function: Callable[..., Result], *arguments: Any) -> tuple[Result, Result]:
    """Call `function` on each backend, and return the fused result and the reference's."""
    with ops.backend("reference"):
        reference = function(*arguments)
    with ops.backend("fused"):
        return function(*arguments), reference


def differences(name: str, fused: Tensor, reference: Tensor) -> Deviation:
    """Count the entries that differ, for results that have to be exactly equal."""
    return Deviation(name, float((fused != reference).sum()), 0)


def in_math_dtype(values: Tensor) -> Tensor:
    return values.to(math_dtype(values.dtype))


class SeededTensors:
    """Random tensors that are the same on every device. Calling it draws normal values."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        # In float64, whose values do not depend on the CPU's vector width.
        values = torch.randn(shape, generator=self._generator, dtype=torch.float64)
        return values.to(self.dtype).to(self.device)

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator).to(self.device)

    def compare(self, operator: Operator, inputs: Mapping[str, Tensor]) -> list[Deviation]:
        """Return the operator's `deviations` under a random upstream gradient."""
        with ops.backend("reference"):
            upstream = self(*operator(**inputs).shape)
        return deviations(operator, inputs, upstream)
