"""Recording a layer's kernel calls under `FixedWeights`, so that inference skips its Python."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fusedet.ops import fixed_weights
from fusedet.ops.switch import resolve_backend
from fusedet.ops.tensors import convolution_dtype, needs_derivative

Forward = TypeVar("Forward", bound=Callable[..., Tensor])
Result = TypeVar("Result", Tensor, list[Tensor])


class _Place(int):
    """Stands for a tensor that depends on the inputs, by its index among those."""


class _Call(NamedTuple):
    operator: Callable[..., Any]
    arguments: list[Any]
    keywords: dict[str, Any]
    varying: list[int]
    """The positions of the arguments that are a `_Place`, or a list with one."""
    spent: list[_Place]
    """The values that no later call reads."""


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else (value,)


def _places_in(argument: Any) -> list[_Place]:
    return [each for each in _listed(argument) if type(each) is _Place]


def _filled(argument: Any, values: Sequence[Any]) -> Any:
    if type(argument) is _Place:
        return values[argument]
    return [values[each] if type(each) is _Place else each for each in argument]


class _Recorder(TorchDispatchMode):
    """Records the calls that depend on the inputs. Results of other calls become constants."""

    def __init__(self, inputs: tuple[Any, ...]) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._values: list[weakref.ref[Tensor] | None] = [*map(weakref.ref, inputs)]

    def placed(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [*map(self.placed, value)]
        if not isinstance(value, Tensor):
            return value
        return next(
            (_Place(i) for i, own in enumerate(self._values) if own and own() is value), value
        )

    def finished(self, result: Any) -> tuple[list[_Call], Any]:
        result = self.placed(result)
        needed = set(_places_in(result))
        for call in reversed(self.calls):
            read = {place for at in call.varying for place in _places_in(call.arguments[at])}
            call.spent.extend(read - needed)
            needed |= read
        return self.calls, result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, arguments = func(*args, **(kwargs or {})), self.placed(args)
        if varying := [at for at, argument in enumerate(arguments) if _places_in(argument)]:
            self.calls.append(_Call(func, arguments, kwargs or {}, varying, []))
            self._values += [
                weakref.ref(t) if isinstance(t, Tensor) else None for t in _listed(result)
            ]
        return result


def run_or_replay(
    owners: tuple[object, ...], forward: Callable[..., Result], *inputs: Any
) -> Result:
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
        cache[key] = recorder.finished(y)
        return y
    (calls, result), values = cache[key], list(inputs)
    for operator, constants, keywords, varying, spent in calls:
        arguments = constants.copy()
        for at in varying:
            arguments[at] = _filled(arguments[at], values)
        values += _listed(operator(*arguments, **keywords))
        for place in spent:
            values[place] = None
    return cast(Result, _filled(result, values))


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
