"""A module's `forward` as a rewritten graph, which is made again when the module changes."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn.modules import module as torch_module

from fusedet.passes.pipeline import rewritten
from fusedet.passes.tracing import PLAIN, ROOT, TENSOR, Call, UntraceableError, has_hooks

_KEPT_PROGRAMS = 8
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training", "_compiled_call_impl"}


class _Program(NamedTuple):
    call: Call
    state: list[Any]
    run: Callable[..., Any] | None
    """None where there is nothing to fuse, or no graph."""


class FusedForward:
    """Stands in the module's `__dict__`, so its class, keys and attributes all stay.

    A graph holds for one mode, one set of plain attributes and hooks, and one kind of call. Where
    there is none, the written `forward` runs, and calls submodules that are fused themselves.
    """

    def __init__(self, module: nn.Module, inference: bool) -> None:
        self.module, self.inference = module, inference
        self._programs: list[_Program] = []
        self._last_missed: tuple[Call, list[Any]] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        tensors = [value for value in values if isinstance(value, Tensor)]
        plain = all(isinstance(value, (Tensor, *PLAIN)) for value in values)
        if tensors and plain and not _has_global_hooks():
            named = tuple((name, _described(value)) for name, value in kwargs.items())
            run = self._program_for(Call(tuple(_described(value) for value in args), named))
            if run is not None:
                return run(*tensors)
        return type(self.module).forward(self.module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy traces again. The module goes as state, since it refers back to this.
        return FusedForward, (None, self.inference), {"module": self.module}

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.module).forward.__get__(self.module))

    def _program_for(self, call: Call) -> Callable[..., Any] | None:
        if torch.compiler.is_compiling():
            _prepare_while_compiling(self, call.args, call.kwargs)
        state = _state_of(self.module)
        for program in self._programs:
            if program.call == call and program.state == state:
                return program.run
        if torch.compiler.is_compiling():
            return None
        # An attribute that changes at every step is not worth a trace each time.
        if len(self._programs) == _KEPT_PROGRAMS and self._last_missed != (call, state):
            self._last_missed = (call, state)
            return None
        return self.prepare(call)

    def prepare(self, call: Call) -> Callable[..., Any] | None:
        state = _state_of(self.module)
        for program in self._programs:
            if program.call == call and program.state == state:
                return program.run
        run = self._compiled(call)
        self._programs = [_Program(call, state, run), *self._programs[: _KEPT_PROGRAMS - 1]]
        return run

    def _compiled(self, call: Call) -> Callable[..., Any] | None:
        try:
            rewrite = rewritten(self.module, call, self.inference)
        except UntraceableError:
            return None
        return runnable(self.module, rewrite.graph).forward if rewrite.report.fused else None


def runnable(module: nn.Module, graph: fx.Graph) -> fx.GraphModule:
    # It starts empty, since it would copy the tree, and those buffers would not follow `.to()`.
    program = fx.GraphModule(nn.Module(), fx.Graph())
    program.add_module(ROOT, module)
    program.graph = graph
    graph.owning_module = program
    return program


# torch.compile runs this in place of tracing it.
@torch.compiler.assume_constant_result
def _prepare_while_compiling(forward: FusedForward, args: Any, kwargs: Any) -> bool:
    return forward.prepare(Call(args, kwargs)) is not None


def _described(value: Any) -> Any:
    return TENSOR if isinstance(value, Tensor) else value


def _has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _state_of(root: nn.Module) -> list[Any]:
    """All that a trace can have taken for granted."""
    state: list[Any] = []
    waiting = [root]
    while waiting:
        module = waiting.pop()
        state.append(has_hooks(module))
        for name, value in module.__dict__.items():
            if name not in _TORCHS_OWN:
                state += (name, value if isinstance(value, PLAIN) else _frozen(value))
        for slots in (module._parameters, module._buffers):
            state += [name for name, tensor in slots.items() if tensor is not None]
        for name, child in module._modules.items():
            state += (name, child, type(child))
            if child is not None:
                waiting.append(child)
    return state


def _frozen(value: Any) -> Any:
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, (tuple, list)):
        return [_frozen(entry) for entry in value]
    if isinstance(value, dict):
        return [(key, _frozen(entry)) for key, entry in value.items()]
    # A graph reads a tensor by its name.
    return TENSOR if isinstance(value, Tensor) else id(value)
