"""Tracing a module, and refusing one whose graph would not do what its `forward` does."""

import builtins
import inspect
import operator
import random
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

ROOT = "model"
"""A graph's targets start with this name, which stands for the traced module."""
TENSOR = "<tensor>"
PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)

_AUGMENTED = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
)
_PLAIN_CONTAINERS = ("builtins", "torch.fx.immutable_collections")
# torch.fx patches nn.Module for the whole process while it traces.
_one_at_a_time = threading.RLock()


class UntraceableError(Exception):
    """Its message is the reason."""


class Call(NamedTuple):
    """A call's plain arguments, with `TENSOR` in the place of each tensor."""

    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()


class Holder(nn.Module):
    """Gives the traced module a name, so that even a lone layer can be a graph's target."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


def augmented(name: str, target: Any, other: Any) -> Any:
    """`target += other` and the like, which torch.fx would record as `target + other`."""
    return getattr(operator, f"i{name}")(target, other)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def why_sealed(module: nn.Module) -> str | None:
    """Why a module has to be called as it is."""
    if has_hooks(module):
        return "it has hooks"
    if has_foreign_forward(module) or module._compiled_call_impl is not None:
        return "its forward has been replaced"
    return None


def has_foreign_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return forward is not None and not type(forward).__module__.startswith("fusedet.passes")


def is_layer(module: nn.Module) -> bool:
    """Whether its `forward` is torch's or fusedet's own, and so one node."""
    if isinstance(module, torch.jit.ScriptModule):
        return True
    forward = type(module).forward
    home = getattr(forward, "__module__", None) or ""
    own = home.startswith(("torch.nn.", "torch.ao.", "torch._dynamo.", "fusedet.nn."))
    return own and forward is not nn.Sequential.forward


def usual_call(module: nn.Module) -> Call:
    """With a tensor for each required argument."""
    positional = (p for p in _arguments(module) if p.kind <= p.POSITIONAL_OR_KEYWORD)
    return Call((TENSOR,) * max(1, sum(p.default is p.empty for p in positional)))


def has_optional_arguments(module: nn.Module) -> bool:
    return len(_arguments(module)) > len(usual_call(module).args)


def _arguments(module: nn.Module) -> list[inspect.Parameter]:
    return list(inspect.signature(type(module).forward).parameters.values())[1:]


def trace(module: nn.Module, call: Call) -> fx.Graph:
    """The graph of one call, in the module's present mode. The module stays as it was."""
    tracer = _Tracer(call)
    with _one_at_a_time, _without_side_effects(module), _without_chance(), _no_type_tests():
        try:
            graph = tracer.trace(Holder(module))
        except Exception as error:  # Someone's forward can fail on a proxy in any way.
            raise UntraceableError(tracer.refusal or _reason(error)) from error
    if tracer.refusal:  # which the forward has caught
        raise UntraceableError(tracer.refusal)
    return graph


def _reason(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    if "cannot be iterated" in text or "'len' is not supported" in text:
        return "it loops over an argument or a shape"
    if "control flow" in text:
        return "it branches on a tensor or its shape"
    return f"{type(error).__name__}: {text[:120]}"


class _Proxy(fx.Proxy):
    def __getattr__(self, name: str) -> Any:
        if not hasattr(Tensor, name) and name not in ("values", "indices"):
            self.tracer.refuse(f"it asks a value for {name!r}")  # type: ignore[attr-defined]
        return _Attribute(self, name)

    @property
    def keys(self) -> Any:  # type: ignore[override]
        return self.__getattr__("keys")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("tracer", "node", "root", "attr", "_node"):
            self.tracer.refuse(f"it sets a tensor's {name}")  # type: ignore[attr-defined]
        super().__setattr__(name, value)


class _Attribute(fx.proxy.Attribute, _Proxy):
    pass


def _recording(name: str) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    return lambda target, other: target.tracer.create_proxy(
        "call_function", augmented, (name, target, other), {}
    )


for _name in _AUGMENTED:
    setattr(_Proxy, f"__i{_name}__", _recording(_name))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.refusal: str | None = None
        self._call, self._thread, self._modes = call, threading.get_ident(), _modes()

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason
        raise UntraceableError(reason)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_args_for_root(self, *_: Any, **__: Any) -> Any:
        def argument(name: str, value: Any) -> Any:
            return self.create_proxy("placeholder", name, (), {}) if value == TENSOR else value

        args = [argument(f"x{index or ''}", value) for index, value in enumerate(self._call.args)]
        kwargs = {name: argument(name, value) for name, value in self._call.kwargs}
        module = self.root.get_submodule(ROOT)

        def run() -> Any:
            if is_layer(module):
                return self.create_proxy("call_module", ROOT, tuple(args), kwargs)
            return type(module).forward(module, *args, **kwargs)

        return run, []

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return is_layer(m) or why_sealed(m) is not None

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        # Past a forward that is already fused, to the one that was written.
        return super().call_module(m, type(m).forward.__get__(m), args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        if threading.get_ident() != self._thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _modes() != self._modes:
            self.refuse("it switches gradients or autocast")
        node = super().create_node(*args, **kwargs)
        node.meta["place"] = node.target if node.op == "call_module" else self.scope.module_path
        return node

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor) and a not in self.tensor_attrs:
            if not any(a is own for own in (*self.root.parameters(), *self.root.buffers())):
                self.refuse("it makes a tensor that depends on no argument")
        elif type(a) is OrderedDict:
            return self.create_node("call_function", OrderedDict, (self.create_arg({**a}),), {})
        elif isinstance(a, dict | list) and type(a).__module__ not in _PLAIN_CONTAINERS:
            self.refuse(f"it passes on a {type(a).__name__}")
        return super().create_arg(a)


def _modes() -> tuple[Any, ...]:
    casts = [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")]
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *casts


@contextmanager
def _no_type_tests() -> Iterator[None]:
    """`isinstance(x, Tensor)` is false of a proxy, which would silently take the other branch."""
    real = builtins.isinstance

    def watching(value: Any, kinds: Any) -> bool:
        if type(value) in (_Proxy, _Attribute):
            caller = sys._getframe(1)
            internal = caller.f_globals.get("__name__", "").partition(".")[0]
            ours = internal in ("torch", "dataclasses") or caller.f_globals is globals()
            if not ours or caller.f_code.co_name == "is_tensor":
                value.tracer.refuse("it tests a value's type")
        return real(value, kinds)

    builtins.isinstance = watching
    try:
        yield
    finally:
        builtins.isinstance = real


@contextmanager
def _without_chance() -> Iterator[None]:
    """A number that is drawn while tracing would be the same in every call."""
    python, numpy, own = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        same = random.getstate() == python and torch.get_rng_state().equal(own)
        same = same and all(map(np.array_equal, np.random.get_state(), numpy))
        if not same:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(own)
    if not same:
        raise UntraceableError("it draws random numbers outside the graph")


@contextmanager
def _without_side_effects(root: nn.Module) -> Iterator[None]:
    """Undoes and refuses what a forward stores in its modules, since a graph would not."""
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
    return [t._version for t in tensors if not nn.parameter.is_lazy(t) and not t.is_inference()]
