"""A cache of folded and transformed filters, for inference with constant weights."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")

_thread = threading.local()


class FixedWeights:
    """A context manager in which the CPU's operators cast, fold and transform a filter once.

    The modules of `fusedet.nn` also record their kernels' calls, and replay them without checks.
    The cache takes four times the filters' memory, and lives as long as this object. Make a new
    one after any change to the weights or the running statistics.
    """

    def __init__(self) -> None:
        self._cache: dict[object, Any] = {}

    def __enter__(self) -> None:
        vars(_thread).setdefault("entered", []).append(self)

    def __exit__(self, *_: object) -> None:
        _thread.entered.pop()


def active_cache() -> dict[object, Any] | None:
    """The cache of the innermost `FixedWeights` on this thread, unless torch is compiling."""
    if torch.compiler.is_compiling() or not getattr(_thread, "entered", None):
        return None
    cache: dict[object, Any] = _thread.entered[-1]._cache
    return cache


def is_fixed(filter_: Tensor) -> bool:
    """Whether what is made of this filter is kept. Any but a parameter may be a temporary."""
    return isinstance(filter_, torch.nn.Parameter) and active_cache() is not None


def cached_for_filter(
    filter_: Tensor, others: Sequence[Tensor | None], make: Callable[[], Value], kind: object = None
) -> Value:
    """Return `make()`, cached in the active `FixedWeights`. It may depend only on these tensors.

    `kind` tells apart the things that are made of one filter.
    """
    cache, sources = active_cache(), (filter_, *others)
    if cache is None or not is_fixed(filter_):
        return make()
    kept = cache.get((id(filter_), kind))
    if kept is None or list(map(id, kept[0])) != list(map(id, sources)):
        kept = cache[id(filter_), kind] = (sources, make())
    result: Value = kept[1]
    return result
