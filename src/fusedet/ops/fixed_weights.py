"""A cache of folded and transformed filters, for inference with constant weights."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")

_thread = threading.local()


class FixedWeights:
    """A context manager for CPU inference that casts, folds and packs each filter only once.

    The modules of `fusedet.nn` also record their kernel calls, and replay them without checks.
    The cache holds a copy of each filter, and lives as long as this object. Make a new one
    after any change to the weights or the running statistics.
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


def cached_for_filter(
    filter_: Tensor, others: Sequence[Tensor | None], make: Callable[[], Value], kind: object = None
) -> Value:
    """Return `make()`, from the active `FixedWeights` if the filter is fixed.

    Args:
        filter_, others: All the tensors that the value depends on.
        make: Computes the value.
        kind: Tells apart several values of the same filter.
    """
    cache, sources = active_cache(), (filter_, *others)
    if cache is None or not isinstance(filter_, torch.nn.Parameter):  # No other outlives the call.
        return make()
    kept = cache.get((id(filter_), kind))
    if kept is None or list(map(id, kept[0])) != list(map(id, sources)):
        kept = cache[id(filter_), kind] = (sources, make())
    result: Value = kept[1]
    return result
