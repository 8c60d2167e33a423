"""Guards against what a graph would silently lose: side effects, random draws, and stale reads."""

import enum
import operator
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from fusedet.passes import torch_private

PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
MODULE_INTERNALS = frozenset(vars(nn.Module()))

Refuse = Callable[[str], NoReturn]


class UntraceableError(Exception):
    """A forward cannot be traced faithfully. The message is the reason."""


def modes() -> tuple[Any, ...]:
    """Whether gradients are on, and autocast's dtype on each kind of device, or False."""
    casts = [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]
    return torch.is_grad_enabled(), *casts


def under_autocast() -> bool:
    return any(modes()[1:])


@contextmanager
def guard_trace(root: nn.Module, refuse: Refuse) -> Iterator[None]:
    """Refuse side effects, random draws and unguarded reads during one trace of `root`.

    Other threads are unaffected, and the modules are restored afterwards.
    """
    thread, own = threading.get_ident(), {id(module) for module in root.modules()}
    real_setattr = nn.Module.__setattr__

    def is_traced(module: nn.Module) -> bool:
        return threading.get_ident() == thread and id(module) in own

    def read(module: nn.Module, name: str) -> Any:
        if not is_traced(module) or name in MODULE_INTERNALS or name.startswith("__"):
            return object.__getattribute__(module, name)
        computed = isinstance(getattr(type(module), name, None), property)
        if computed or not _is_guarded(value := object.__getattribute__(module, name)):
            refuse(f"it reads self.{name}, which could change unnoticed")
        return value

    def write(module: nn.Module, name: str, value: Any) -> None:
        if is_traced(module):
            refuse("it changes its own attributes")
        real_setattr(module, name, value)

    def applied(function: type) -> None:
        if threading.get_ident() == thread:
            if function.__module__ == "torch.utils.checkpoint":
                refuse("it uses checkpointing")
            refuse(f"it calls {function.__name__}, which has a backward of its own")

    with (
        _without_side_effects(root),
        _without_random_draws(refuse),
        torch_private.patch_attribute(nn.Module, "__getattribute__", read),
        torch_private.patch_attribute(nn.Module, "__setattr__", write),
        torch_private.on_function_applied(applied),
    ):
        yield


def _is_guarded(value: Any) -> bool:
    """Whether a `FusedForward` would notice a change of this attribute value."""
    if isinstance(value, dict | list | tuple):
        return all(map(_is_guarded, _entries(value)))
    return isinstance(value, (*PLAIN, enum.Enum)) or callable(value)


@contextmanager
def _without_random_draws(refuse: Refuse) -> Iterator[None]:
    """Refuse random draws while tracing, since the graph would repeat the number in every call.

    torch's draws are caught on this thread before they happen. Python's and NumPy's can only be
    seen afterwards in their global states, so another thread's draw also refuses the trace. Those
    states are not restored.
    """

    def stop() -> NoReturn:
        refuse("it draws random numbers outside the graph")

    python, numpy = random.getstate(), np.random.get_state()
    with torch_private.OnRandomOperator(stop):
        yield
    if random.getstate() != python or not all(map(np.array_equal, np.random.get_state(), numpy)):
        stop()


@contextmanager
def _without_side_effects(root: nn.Module) -> Iterator[None]:
    """Undo and refuse any change that a forward makes to its modules' attributes."""
    saved = [(c, c.copy()) for module in root.modules() for c in _containers(vars(module), 3)]
    tensors = [t for c, _ in saved for t in _entries(c) if isinstance(t, Tensor)]
    versions = _versions(tensors)
    try:
        yield
    finally:
        changed = [(now, before) for now, before in saved if not _same_entries(now, before)]
        for container, before in changed:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(before)
    if changed or _versions(tensors) != versions:
        raise UntraceableError("it changes its own attributes")


def _containers(value: Any, depth: int) -> Iterator[Any]:
    if depth and isinstance(value, dict | list | set | deque):
        yield value
        for entry in _entries(value):
            yield from _containers(entry, depth - 1)


def _entries(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _same_entries(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(operator.is_, _entries(a), _entries(b)))


def _versions(tensors: list[Tensor]) -> list[int]:
    return [
        torch_private.write_count(t)
        for t in tensors
        if not nn.parameter.is_lazy(t) and not t.is_inference()
    ]
