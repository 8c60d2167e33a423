"""TensorBoard's event file."""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

log = logging.getLogger(__name__)


class EventFile:
    """Writes summaries in the background. A failed write ends the file, with one warning.

    `SummaryWriter`'s thread would print a traceback, and its next call would end the run.
    TensorBoard drops what earlier files have from `purge_step` on.
    """

    def __init__(self, run_dir: Path, purge_step: int | None) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        self._path = run_dir / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._thread = ThreadPoolExecutor(max_workers=1)  # A picture's checksum is slow.
        self._failed = False
        self._add(file_version="brain.Event:2")
        if purge_step is not None:
            self._add(step=purge_step, session_log=SessionLog(status=SessionLog.START))

    def add_summary(self, summary: Any, step: int = 0) -> None:
        self._add(step=step, summary=summary)

    def close(self) -> None:
        self._thread.shutdown()

    def _add(self, **fields: Any) -> None:
        self._thread.submit(self._write, Event(wall_time=time.time(), **fields).SerializeToString())

    def _write(self, event: bytes) -> None:
        if self._failed:  # Nothing after half a record can be read.
            return
        try:
            with self._path.open("ab") as file:
                RecordWriter(file).write(event)
        except OSError as error:
            self._failed = True
            log.warning(
                "%s cannot be written: %s. Training goes on without TensorBoard's curves. "
                "Check the disk, which the checkpoints need too.",
                self._path,
                error.strerror,
            )
