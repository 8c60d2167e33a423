"""Tracing a module with torch.fx, and refusing it if the graph would differ from `forward`."""

import inspect
import operator
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torchvision.ops import FrozenBatchNorm2d

from fusedet.nn.chained import has_hooks
from fusedet.passes.torch_private import COMPILED_CALL, saved_tensor_hooks
from fusedet.passes.trace_guards import UntraceableError, guard_trace, modes, under_autocast

ROOT = "model"
"""A graph's targets start with this name, which stands for the traced module."""
TENSOR = "<tensor>"

_AUGMENTED = (
    "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor",
)  # fmt: skip
_TYPE_TESTS = frozenset(("isinstance", "is_tensor", "__class__"))
_TRACER_MODULES = ("torch.", "dataclasses.", "fusedet.passes.")
_PLAIN_CONTAINERS = ("builtins", "torch.fx.immutable_collections")
# torch.fx patches nn.Module for the whole process while it traces.
_one_at_a_time = threading.RLock()


class Call(NamedTuple):
    """The signature of a call: its plain arguments, with `TENSOR` in the place of each tensor."""

    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()


class Holder(nn.Module):
    """A parent for the traced module, so that even a lone layer can be a graph's target."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


def augmented_assignment(name: str, target: Any, other: Any) -> Any:
    """`target += other` and the like, which torch.fx would record as `target + other`."""
    return getattr(operator, f"i{name}")(target, other)


def why_opaque(module: nn.Module) -> str | None:
    """Why a module must stay one node instead of being traced into, or None."""
    if has_hooks(module):
        return "it has hooks"
    if has_foreign_forward(module) or getattr(module, COMPILED_CALL) is not None:
        return "its forward has been replaced"
    return None


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether something other than `fuse` has set a `forward` on this instance."""
    forward = vars(module).get("forward")
    return forward is not None and not type(forward).__module__.startswith("fusedet.passes")


def is_layer(module: nn.Module) -> bool:
    """Whether the module's `forward` is torch's or fusedet's own, and so is traced as one node."""
    if isinstance(module, torch.jit.ScriptModule):
        return True
    forward = type(module).forward
    home = getattr(forward, "__module__", None) or ""
    own = home.startswith(("torch.nn.", "torch.ao.", "torch._dynamo.", "fusedet.nn."))
    return own and forward is not nn.Sequential.forward


def default_call(module: nn.Module) -> Call:
    """The `Call` that passes a tensor for each required argument of `forward`."""
    positional = (p for p in _arguments(module) if p.kind <= p.POSITIONAL_OR_KEYWORD)
    return Call((TENSOR,) * max(1, sum(p.default is p.empty for p in positional)))


def has_optional_arguments(module: nn.Module) -> bool:
    return len(_arguments(module)) > len(default_call(module).args)


def _arguments(module: nn.Module) -> list[inspect.Parameter]:
    return list(inspect.signature(type(module).forward).parameters.values())[1:]


def trace(module: nn.Module, call: Call) -> fx.Graph:
    """Trace one call with torch.fx, in the module's present mode, leaving the module unchanged."""
    tracer, holder = _Tracer(call), Holder(module)
    with _one_at_a_time, guard_trace(module, tracer.refuse):
        try:
            graph = tracer.trace(holder)
        except Exception as error:  # A user's forward can raise anything when given a proxy.
            raise UntraceableError(tracer.refusal or _reason(error)) from error
    if tracer.refusal:  # The forward caught the refusal and went on.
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
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Refuse `isinstance` tests: a proxy is no Tensor, so forward would branch differently."""
        caller: Any = sys._getframe(1)
        while caller.f_code.co_name in ("__instancecheck__", "is_tensor"):
            caller = caller.f_back
        # torch's C++ code reads __class__ too, so check that the caller's own code tests a type.
        internal = f"{caller.f_globals.get('__name__')}.".startswith(_TRACER_MODULES)
        if _TYPE_TESTS.intersection(caller.f_code.co_names) and not internal:
            self.tracer.refuse("it tests a value's type")  # type: ignore[attr-defined]
        return type(self)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(Tensor, name) and name not in ("values", "indices"):
            self.tracer.refuse(f"it asks a value for {name!r}")  # type: ignore[attr-defined]
        return _Attribute(self, name)

    @property
    def keys(self) -> Any:
        return self.__getattr__("keys")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("tracer", "node", "root", "attr", "_node"):
            self.tracer.refuse(f"it sets a tensor's {name}")  # type: ignore[attr-defined]
        super().__setattr__(name, value)


class _Attribute(fx.proxy.Attribute, _Proxy):
    pass


def _recording(name: str) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    return lambda target, other: target.tracer.create_proxy(
        "call_function", augmented_assignment, (name, target, other), {}
    )


for _name in _AUGMENTED:
    setattr(_Proxy, f"__i{_name}__", _recording(_name))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.refusal: str | None = None
        self._call, self._thread, self._scope = call, threading.get_ident(), _scope()

    def refuse(self, reason: str) -> NoReturn:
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
            return _forward_of(module)(*args, **kwargs)

        return run, []

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return is_layer(m) or why_opaque(m) is not None

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        return super().call_module(m, _forward_of(m), args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        if threading.get_ident() != self._thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _scope() != self._scope:
            self.refuse("it switches gradients, autocast or checkpointing")
        node = super().create_node(*args, **kwargs)
        node.meta["place"] = node.target if node.op == "call_module" else self.scope.module_path
        return node

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor):
            if not any(a is own for own in (*self.root.parameters(), *self.root.buffers())):
                self.refuse("it makes a tensor that depends on no argument")
        elif type(a) is OrderedDict:
            return self.create_node("call_function", OrderedDict, (self.create_arg({**a}),), {})
        elif (
            isinstance(a, dict | list) and type(a).__module__ not in _PLAIN_CONTAINERS
        ) or hasattr(type(a), "__post_init__"):
            self.refuse(f"it passes on a {type(a).__name__}")
        return super().create_arg(a)


def _scope() -> tuple[Any, ...]:
    """The grad, autocast, inference and checkpointing state, which a `with` block can change."""
    return modes(), torch.is_inference_mode_enabled(), saved_tensor_hooks()


def _forward_of(module: nn.Module) -> Callable[..., Any]:
    """The module's original `forward`, even if the module is fused already."""
    # Under autocast, FrozenBatchNorm2d returns another dtype than F.batch_norm.
    if type(module).forward is FrozenBatchNorm2d.forward and not under_autocast():
        return partial(_frozen_norm, module)
    return partial(type(module).forward, module)


def _frozen_norm(norm: Any, x: Tensor) -> Tensor:
    vectors = (norm.running_mean, norm.running_var, norm.weight, norm.bias)
    return F.batch_norm(x, *vectors, False, 0.0, norm.eps)
