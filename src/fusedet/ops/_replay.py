"""Recording a layer's kernel calls under `FixedWeights`, so that inference skips its Python."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fusedet.ops import fixed_weights
from fusedet.ops.switch import resolve_backend
from fusedet.ops.tensors import convolution_dtype, needs_derivative

Forward = TypeVar("Forward", bound=Callable[..., Tensor])


class _Call(NamedTuple):
    operator: Callable[..., Any]
    arguments: list[Any]
    keywords: dict[str, Any]
    slots: list[tuple[int, int]]
    """For each argument that depends on the inputs: its position, and its index in the values."""


def _results(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


class _Recorder(TorchDispatchMode):
    """Records the calls that depend on the inputs. Results of other calls become constants."""

    def __init__(self, inputs: tuple[Any, ...]) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.values = list(inputs)

    def place_of(self, value: Any) -> int | None:
        found = (place for place, known in enumerate(self.values) if known is value)
        return next(found, None) if isinstance(value, Tensor) else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        places = [self.place_of(argument) for argument in args]
        if slots := [(at, place) for at, place in enumerate(places) if place is not None]:
            constants = [
                a if place is None else None for a, place in zip(args, places, strict=True)
            ]
            self.calls.append(_Call(func, constants, kwargs or {}, slots))
            self.values += _results(result)
        return result


def run_or_replay(
    owners: tuple[object, ...], forward: Callable[..., Tensor], *inputs: Any
) -> Tensor:
    """Return `forward(*inputs)`, by a replay if inputs of this shape, layout and dtype were seen.

    `forward` may depend only on its inputs and the `owners`' weights, and must have no side effect.
    """
    cache = fixed_weights.active_cache()
    if cache is None or torch.is_grad_enabled() or not _on_cpu_kernels(inputs):
        return forward(*inputs)
    if needs_derivative(*inputs):  # A replay would drop forward-mode tangents.
        return forward(*inputs)
    key = (owners, *((x.shape, x.stride(), x.dtype, convolution_dtype(x)) for x in inputs))
    if key not in cache:
        with _Recorder(inputs) as recorder:
            y = forward(*inputs)
        cache[key] = (recorder.calls, recorder.place_of(y))
        return y
    (calls, result), values = cache[key], list(inputs)
    for operator, constants, keywords, slots in calls:
        arguments = constants.copy()
        for at, place in slots:
            arguments[at] = values[place]
        values += _results(operator(*arguments, **keywords))
    return cast(Tensor, values[result])


def replayed_when(is_frozen: Callable[[Any], bool]) -> Callable[[Forward], Forward]:
    """Decorate a module's `forward` to use `run_or_replay` whenever `is_frozen(module)` holds.

    That `forward` must not call other modules, since a replay would skip their hooks.
    """

    def decorate(forward: Forward) -> Forward:
        @functools.wraps(forward)
        def wrapper(module: Any, *inputs: Any, **named: Any) -> Tensor:
            if fixed_weights.active_cache() is None or named or not is_frozen(module):
                return forward(module, *inputs, **named)
            if not type(module).__module__.startswith("fusedet."):  # A subclass may do anything.
                return forward(module, *inputs)
            return run_or_replay((module,), functools.partial(forward, module), *inputs)

        return cast(Forward, wrapper)

    return decorate


def _on_cpu_kernels(inputs: tuple[Any, ...]) -> bool:
    distinct = len(set(map(id, inputs))) == len(inputs)
    plain = distinct and all(type(x) is Tensor and x.is_cpu for x in inputs)
    return plain and resolve_backend(inputs[0].device) == "fused"
