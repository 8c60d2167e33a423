"""Keeping a logger's faults, such as a server that goes away, from stopping a training."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch.loggers import Logger, MLFlowLogger

from fusedet.errors import first_line

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 30.0
"""How long the end of a run waits for a server to take one more value."""


@contextmanager
def guarded(logger: Logger) -> Iterator[Logger]:
    """Within the block, a logger's faults give one warning and no error.

    Its methods are replaced, since callbacks may ask a logger's type and Lightning calls it too.
    """
    guard = _Guard(type(logger).__name__)
    methods = {
        name: getattr(logger, name) for name in ("log_metrics", "log_hyperparams", "finalize")
    }
    with ExitStack() as stack:
        call: Callable[..., None] = guard.call
        if isinstance(logger, MLFlowLogger):  # Its client waits for minutes on a lost server.
            call = stack.enter_context(closing(_Outbox(guard))).send
            methods["log_hyperparams"] = partial(_log_first_params, logger, logger.log_hyperparams)
            # Lightning reports only what goes wrong within its own loops.
            end = partial(call, logger.finalize)
            stack.push(lambda failure, *_: end("failed" if failure else "success"))
        else:
            methods["save"] = logger.save
        for name, method in methods.items():
            setattr(logger, name, partial(call, method))
            stack.callback(delattr, logger, name)
        yield logger


def _log_first_params(logger: MLFlowLogger, log_params: Callable[[Any], None], params: Any) -> None:
    # MLflow refuses to change those of a run that is resumed.
    if not logger.experiment.get_run(logger.version).data.params:
        log_params(params)


class _Guard:
    def __init__(self, name: str) -> None:
        self._name, self._warned = name, False
        self.successes = 0

    def call(self, method: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        try:
            method(*args, **kwargs)
            self.successes += 1
        except Exception as error:  # Each service's client has errors of its own.
            self.warn(f"{type(error).__name__}: {first_line(error).rstrip('.')}")

    def warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "%s misses values (%s). The run is not affected, and TensorBoard has them all.",
                *(self._name, cause),
            )


class _Outbox:
    """Makes calls in their order, on a thread that cannot keep the process from ending."""

    def __init__(self, guard: _Guard) -> None:
        self._guard, self._abandoned = guard, False
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def send(self, method: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        self._calls.put(partial(self._guard.call, method, *args, **kwargs))

    def close(self) -> None:
        """Wait for as long as calls get through."""
        self._calls.put(None)
        before = None
        while self._thread.is_alive() and before != self._guard.successes:
            before = self._guard.successes
            self._thread.join(PATIENCE_SECONDS)
        if self._thread.is_alive():
            self._abandoned = True
            self._guard.warn("its server does not answer")

    def _work(self) -> None:
        while not self._abandoned and (call := self._calls.get()):
            call()
