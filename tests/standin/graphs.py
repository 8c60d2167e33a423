"""As much of `torch.cuda` as graph capture uses, on the host.

Like the real one, a graph replays operators on the tensors that they were recorded with, runs none
of the Python around them again, and has no results until it is replayed. It holds the caller to
CUDA's rules for streams and threads. It shows nothing about memory pools or speed.
"""

import gc
import inspect
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fusedet.cuda_graphs import Recorder

NEEDS_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, ILLEGAL_ADDRESS = 900, 901, 700


def cuda_error(code, text):
    error = torch.AcceleratorError(f"CUDA error: {text}\nFor debugging consider ...")
    error.error_code = code
    return error


class FakeCuda(TorchDispatchMode):
    """`recorder()` gives a real Recorder for CPU tensors, which works while `installed()` lasts."""

    def __init__(self):
        super().__init__()
        self.main = self.current = _Stream()
        self.graphs, self.capturing, self.sync_mode = [], None, 0
        self.replaying = False
        self.events = []
        """("replay", the graph's number), among whatever a test adds."""
        self.loses = lambda func: False
        """Which operators a capture misses, as it would those launched on another stream."""

    @contextmanager
    def installed(self):
        fakes = {
            "current_stream": lambda device=None: self.current,
            "stream": self._on_stream,
            "graph": self._capture,
            "graph_pool_handle": object,
            "get_sync_debug_mode": lambda: self.sync_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_mode", mode),
        }
        with ExitStack() as stack:
            for name, fake in fakes.items():
                stack.enter_context(mock.patch.object(torch.cuda, name, _called_like(name, fake)))
            stack.enter_context(mock.patch.object(torch.cuda, "CUDAGraph", partial(_Graph, self)))
            yield self

    def recorder(self):
        with mock.patch.object(torch.cuda, "Stream", return_value=_Stream()):
            return Recorder(torch.device("cpu"))

    @contextmanager
    def _on_stream(self, stream):
        assert self.main in stream.awaited, "the side stream may overtake its inputs"
        stream.awaited.clear()
        self.main.awaited.clear()
        previous, self.current, known = self.current, stream, len(self.graphs)
        try:
            with self:
                yield
        finally:
            self.current = previous
            for graph in self.graphs[known:]:
                graph.forget_results()

    @contextmanager
    def _capture(self, graph, pool, stream, error_mode):
        assert self.capturing is None
        assert stream is self.current is not self.main
        assert error_mode == "thread_local"
        assert not gc.isenabled()
        graph.stream, graph.pool, thread = stream, pool, threading.get_ident()
        self.graphs.append(graph)
        self.capturing = graph
        try:
            yield
        finally:
            self.capturing = None
            assert threading.get_ident() == thread
            if graph.invalidated:
                raise cuda_error(CAPTURE_INVALIDATED, "a previous error during capture")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        graph = self.capturing
        if _needs_the_host(func, args):
            if self.sync_mode == "error":
                raise RuntimeError("called a synchronizing CUDA operation")
            if graph is not None:
                graph.invalidated = True
                raise cuda_error(CAPTURE_UNSUPPORTED, "not permitted when stream is capturing")
        result = func(*args, **(kwargs or {}))
        if graph is not None and not func.is_view and torch.Tag.inplace_view not in func.tags:
            graph.calls.append((func, args, kwargs or {}, result))
        return result


def _called_like(name, fake):
    """So that a call which the installed torch would refuse fails here too."""
    real = inspect.signature(getattr(torch.cuda, name))

    def call(*arguments):
        real.bind(*arguments)
        return fake(*arguments)

    return call


class _Stream:
    def __init__(self):
        self.awaited = set()

    def wait_stream(self, other):
        self.awaited.add(other)


class _Graph:
    def __init__(self, cuda):
        self.cuda, self.calls, self.invalidated = cuda, [], False

    def forget_results(self):
        """Capturing computes nothing, though here it had to."""
        for _, args, kwargs, result in self.calls:
            given = {t.untyped_storage().data_ptr() for t in _tensors((args, kwargs))}
            for tensor in _tensors(result):
                if tensor.is_floating_point() and tensor.untyped_storage().data_ptr() not in given:
                    tensor.data.fill_(torch.nan)

    @torch.no_grad()
    def replay(self):
        assert self.stream in self.cuda.current.awaited, "it may overtake the warm-up"
        self.cuda.events.append(("replay", self.cuda.graphs.index(self)))
        replaying = mock.patch.object(self.cuda, "replaying", True)
        with replaying, torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.calls:
                if self.cuda.loses(func):
                    continue
                for old, new in zip(_tensors(result), _tensors(func(*args, **kwargs)), strict=True):
                    if old is not new:
                        old.data.copy_(new)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _needs_the_host(func, args):
    if func is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    # A tensor made from a Python list is copied from the host.
    from_list = func is torch.ops.aten.lift_fresh.default and args[0].dim() > 0
    return from_list or bool(NEEDS_THE_HOST & set(func.tags))
