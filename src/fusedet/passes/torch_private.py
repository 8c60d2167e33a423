"""Every use of torch's private names in tracing. Each has a test, and the version has a bound."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

COMPILED_CALL = "_compiled_call_impl"
"""The attribute that `module.compile()` sets."""


def slots(module: nn.Module) -> tuple[Mapping[str, Any], ...]:
    """A module's own parameters, buffers and children. The public iterators are too slow."""
    return module._parameters, module._buffers, module._modules


def write_count(tensor: Tensor) -> int:
    """The tensor's version counter, which grows with every in-place write."""
    return tensor._version


def is_erased(node: fx.Node) -> bool:
    return node._erased


def is_operator(target: object) -> bool:
    """Whether `target` is an entry of `torch.ops`."""
    return isinstance(target, torch._ops.OpOverloadPacket | torch._ops.OpOverload)


def check_dimensions(norm: Any, x: Tensor) -> None:
    """Raise the error that the batch norm's own `forward` would for an input of this rank."""
    norm._check_input_dim(x)


def saved_tensor_hooks() -> object:
    """The active saved-tensor hooks, which activation checkpointing sets."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@contextmanager
def patch_attribute(owner: type, name: str, value: Any) -> Iterator[None]:
    """Set a class's attribute within a `with` block."""
    own = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if own is None else setattr(owner, name, own)


def on_function_applied(call: Callable[[type], None]) -> Any:
    """A context in which every `autograd.Function.apply` calls back, even through an alias."""
    context = torch.autograd.function.BackwardCFunction
    return patch_attribute(context, "__init__", lambda self: call(self._forward_cls))


class OnRandomOperator(TorchDispatchMode):
    """A context in which this thread calls back before any operator draws a random number."""

    def __init__(self, call: Callable[[], None]) -> None:
        super().__init__()
        self._call = call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._call()
        return func(*args, **(kwargs or {}))
