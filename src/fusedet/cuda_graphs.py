"""Recording a function's work on a GPU as CUDA graphs."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TypeVar

import torch

from fusedet.data.loading.transfer import TRANSFER_LOCK

Result = TypeVar("Result")
Action = Callable[[], None]

_WARM_UP_CALLS = 3


def _no_cut() -> None:
    """Stands in for `cut` while a function is not being captured."""


class Recorder:
    """Records functions as CUDA graphs that share their memory, and so must run one at a time."""

    def __init__(self, device: torch.device, strict: bool = True) -> None:
        """A `strict` one first tries whether a function waits, which affects every thread."""
        self._device, self._strict = device, strict
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, function: Callable[[], Result]) -> tuple[Result, Action]:
        """Captures a function, which it calls several times. Returns its result and its replay."""
        result, (replay,) = self.record_parts(lambda cut: function())
        return result, replay

    def record_parts(self, function: Callable[[Action], Result]) -> tuple[Result, list[Action]]:
        """`record` as several graphs, which have to be replayed in order.

        The function ends one and begins the next by calling its argument, on its own thread.
        """
        # A stream cannot use what another has cached, and cuDNN's search needs room.
        torch.cuda.empty_cache()
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        try:
            # Around the capture too, which does not restore the stream when it fails.
            with TRANSFER_LOCK, torch.cuda.stream(self._stream):
                for _ in range(_WARM_UP_CALLS - 1):
                    function(_no_cut)
                # A failure is harmless here, unlike during capture.
                with _waiting_forbidden() if self._strict else nullcontext():
                    function(_no_cut)
                return self._capture(function)
        finally:
            main.wait_stream(self._stream)

    def _capture(self, function: Callable[[Action], Result]) -> tuple[Result, list[Action]]:
        graphs: list[torch.cuda.CUDAGraph] = []
        with _no_collection(), warnings.catch_warnings(), ExitStack() as capture:
            # Two cuts may have no work between them.
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")

            def cut() -> None:
                capture.close()
                graphs.append(torch.cuda.CUDAGraph())
                # thread_local: the loader's and NCCL's threads go on calling CUDA.
                part = torch.cuda.graph(graphs[-1], self._pool, self._stream, "thread_local")
                capture.enter_context(part)

            cut()
            return function(cut), [graph.replay for graph in graphs]


def recorder_for(device: torch.device, strict: bool = True) -> Recorder | None:
    return Recorder(device, strict) if device.type == "cuda" else None


def raise_if_broken(device: torch.device, error: RuntimeError) -> None:
    """Re-raises a device fault, which unlike a refused capture would come back later."""
    # CUDA numbers the errors of stream capture from 900 to 908.
    if isinstance(error, torch.AcceleratorError) and not 900 <= error.error_code <= 908:  # type: ignore[attr-defined]
        raise error
    if device.type == "cuda":  # cuDNN and our kernels report one as a plain RuntimeError.
        torch.cuda.synchronize(device)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pauses garbage collection, since freeing an earlier graph would break a capture."""
    enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It calls itself a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
