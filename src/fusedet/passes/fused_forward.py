"""The `forward` that `fuse` installs: it runs a rewritten graph, and traces again on a change."""

import copy
import enum
import inspect
import weakref
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fusedet.nn.chained import has_global_hooks, has_hooks
from fusedet.passes.pipeline import run_passes
from fusedet.passes.torch_private import COMPILED_CALL, slots
from fusedet.passes.trace_guards import MODULE_INTERNALS, PLAIN, UntraceableError, modes
from fusedet.passes.tracing import ROOT, TENSOR, Call

_KEPT_PROGRAMS = 8
_INSTANCE_METHODS = ("forward", "__deepcopy__", "__reduce_ex__")
_IGNORED_ATTRIBUTES = MODULE_INTERNALS - {"training", COMPILED_CALL}
# torch 2.11 passes only constants to `_trace_while_compiling`, so it looks its forward up by key.
_FORWARDS: weakref.WeakValueDictionary[str, "FusedForward"] = weakref.WeakValueDictionary()


class _Program(NamedTuple):
    call: Call
    state: list[Any]
    run: Callable[..., Any] | None
    """None if the forward cannot be traced or has nothing to fuse."""


class FusedForward:
    """A replacement `forward` that runs cached, rewritten graphs of its module.

    It is stored in the module's `__dict__`, so the class, state_dict and attributes all stay. Each
    graph is valid for one mode, one set of plain attributes and hooks, and one `Call`. Without a
    valid graph the original `forward` runs, and its submodules are fused separately.
    """

    def __init__(self, module: nn.Module, inference: bool) -> None:
        self.module, self.inference = module, inference
        self._key = str(id(self))
        _FORWARDS[self._key] = self
        self._programs: list[_Program] = []
        self._last_missed: tuple[Call, list[Any]] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        tensors = [value for value in values if isinstance(value, Tensor)]
        plain = all(isinstance(value, (Tensor, *PLAIN)) for value in values)
        if tensors and plain and not (has_global_hooks() or torch.jit.is_tracing()):
            named = tuple((name, _placeholder_for(value)) for name, value in kwargs.items())
            run = self._program_for(Call(tuple(_placeholder_for(value) for value in args), named))
            if run is not None:
                return run(*tensors)
        return type(self.module).forward(self.module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy traces again. The module is pickled as state, since it refers back to this object.
        return FusedForward, (None, self.inference), {"module": self.module}

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.module).forward.__get__(self.module))

    @property
    def __code__(self) -> CodeType:
        """The original forward's code object, after which torch.export names the graph."""
        return type(self.module).forward.__code__

    def _program_for(self, call: Call) -> Callable[..., Any] | None:
        if torch.compiler.is_compiling():
            _trace_while_compiling(self._key, call.args, call.kwargs)
            program = self._lookup(call, _state_of(self.module))
            return None if program is None else program.run
        return self.trace(call)

    def _lookup(self, call: Call, state: list[Any]) -> _Program | None:
        for program in self._programs:
            if program.call == call and program.state == state:
                return program
        return None

    def trace(self, call: Call, always: bool = False) -> Callable[..., Any] | None:
        """Return the graph's function for this call, tracing it if needed. None runs unfused."""
        state = _state_of(self.module)
        if (program := self._lookup(call, state)) is not None:
            return program.run
        # An attribute that changes at every step is not worth a trace each time.
        recurs, self._last_missed = self._last_missed == (call, state), (call, state)
        if len(self._programs) == _KEPT_PROGRAMS and not (recurs or always):
            return None
        run = self._compile(call)
        self._programs = [_Program(call, state, run), *self._programs[: _KEPT_PROGRAMS - 1]]
        return run

    def _compile(self, call: Call) -> Callable[..., Any] | None:
        try:
            rewrite = run_passes(self.module, call, self.inference)
        except UntraceableError:
            return None
        return as_graph_module(self.module, rewrite.graph).forward if rewrite.report.fused else None


def as_graph_module(module: nn.Module, graph: fx.Graph) -> fx.GraphModule:
    """Wrap a graph whose targets are in `module`, without copying any of its state."""
    # Given the module, GraphModule would copy its tree, and the copy's buffers would miss `.to()`.
    program = fx.GraphModule(nn.Module(), fx.Graph())
    program.add_module(ROOT, module)
    program.graph = graph
    graph.owning_module = program
    return program


# torch.compile calls this at trace time, instead of tracing into it.
@torch.compiler.assume_constant_result
def _trace_while_compiling(key: str, args: Any, kwargs: Any) -> bool:
    return _FORWARDS[key].trace(Call(args, kwargs), always=True) is not None


def _placeholder_for(value: Any) -> Any:
    return TENSOR if isinstance(value, Tensor) else value


def _state_of(root: nn.Module) -> list[Any]:
    """A snapshot of the modes, attributes, hooks and submodules that a trace depends on."""
    state: list[Any] = [modes()]
    waiting = [root]
    while waiting:
        module = waiting.pop()
        state.append(has_hooks(module))
        for name, value in module.__dict__.items():
            if name not in _IGNORED_ATTRIBUTES:
                state += (name, value if isinstance(value, PLAIN) else _snapshot(value))
        parameters, buffers, children = slots(module)
        for own in (parameters, buffers):
            state += [(name, t.dtype, t.device) for name, t in own.items() if t is not None]
        for name, child in children.items():
            state += (name, child, type(child))
            if child is not None:
                waiting.append(child)
    return state


def _snapshot(value: Any) -> Any:
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, (tuple, list)):
        return [_snapshot(entry) for entry in value]
    if isinstance(value, dict):
        return [(key, _snapshot(entry)) for key, entry in value.items()]
    # The type is enough for other objects, since tracing refuses a forward that reads one.
    return id(value) if callable(value) or isinstance(value, enum.Enum) else type(value)


def keep_in_copies(module: fx.GraphModule) -> None:
    """Make copies and pickles of a fused `GraphModule` stay fused.

    torch rebuilds such a module from its graph, and drops what `fuse` stored on it. `copy` and
    `pickle` also find these methods on the instance, so the class need not change.
    """
    vars(module).update(
        __deepcopy__=partial(_deep_copy, module), __reduce_ex__=partial(_reduce, module)
    )


def _deep_copy(module: fx.GraphModule, memo: dict[int, Any]) -> fx.GraphModule:
    twin = type(module).__deepcopy__(module, memo)
    vars(twin).update(copy.deepcopy(_stored_by_fuse(module), memo))
    return twin


def _reduce(module: fx.GraphModule, protocol: int) -> tuple[Any, ...]:
    # These attributes refer back to the module, so they are pickled as its state.
    stored, (rebuild, (attributes, *rest)) = _stored_by_fuse(module), module.__reduce__()
    return rebuild, ({k: v for k, v in attributes.items() if k not in stored}, *rest), stored


def _stored_by_fuse(module: fx.GraphModule) -> dict[str, Any]:
    return {
        k: v
        for k, v in vars(module).items()
        if k in _INSTANCE_METHODS or k.endswith("_folded_with")
    }
