"""Opening a camera or a stream, and keeping up with one that does not wait."""

import logging
import math
import re
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from fusedet.data.scaling import Scaling
from fusedet.deploy.sources import is_camera
from fusedet.deploy.video import VideoFrame, VideoReader, av
from fusedet.detection.structures import Size
from fusedet.errors import UserError

log = logging.getLogger(__name__)

# FFmpeg has others, which read this machine's files.
_SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "rtmps", "srt", "tcp", "udp", "rtp")
# In seconds: to connect, and for each read.
_TIMEOUTS = (10.0, 5.0)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 4.0
# UDP loses packets, which smears the picture. The analysis would take 5 s.
_OPTIONS = {"rtsp_flags": "prefer_tcp", "analyzeduration": "500000"}


def connect(source: str | int, scaling: Scaling) -> VideoReader:
    """Opens a camera or an address, as far as its first frame."""
    name = name_of(source)
    if is_camera(source):
        target, format_, options = _camera(source)
        cure = "Check that it is plugged in, that you may use it, and that no other program does."
    else:
        target, format_, options = str(source), None, _OPTIONS
        cure = (
            "Check the address, the user and the password. "
            "In a password, write / as %2F, ? as %3F, # as %23 and % as %25."
        )
        scheme, _, rest = target.partition("://")
        if scheme.lower() not in _SCHEMES:
            raise UserError(f"{name} is no stream. Use an address of {', '.join(_SCHEMES)}.")
        target = f"{scheme.lower()}://{rest}"
    try:
        container = av.open(
            target, format=format_, options=options, timeout=_TIMEOUTS, metadata_errors="replace"
        )
    except (av.FFmpegError, OSError) as error:
        cause = "no answer" if isinstance(error, av.error.ExitError) else error.strerror
    else:
        return VideoReader(name, scaling, container)
    # Outside of the handler, since PyAV's error holds the password.
    raise UserError(f"{name} cannot be opened ({cause}). {cure}")


def name_of(source: str | int) -> str:
    """What messages and results call a source: an address has no user, password or query."""
    if is_camera(source):
        return f"camera {source}"
    scheme, _, rest = str(source).partition("://")
    place, _, query = rest.partition("?")
    return f"{scheme}://{'***' if '@' in query else place.rpartition('@')[2]}"


def stem_of(source: str | int) -> str:
    """What the files that are written for a source are called."""
    if is_camera(source):
        return f"camera_{str(source).rpartition('/')[2].removeprefix('video')}"
    file = re.search(r"//[^/]*/(?:.*/)?([\w-]{1,100})(?:\.\w+)?$", name_of(source), re.ASCII)
    return file[1] if file else "stream"


def _camera(source: str | int) -> tuple[str, str | None, dict[str, str]]:
    if sys.platform == "darwin":  # whose default of 29.97 Hz most cameras refuse
        return str(source), "avfoundation", {"framerate": "30"}
    if sys.platform != "linux":
        raise UserError("Cameras work on Linux and macOS. Give a stream's address.")
    return f"/dev/video{source}" if str(source).isdigit() else str(source), "v4l2", {}


class LiveReader:
    """Decodes a source on a thread of its own, and keeps only the newest frame.

    After a break it connects again, for up to `patience` seconds.
    """

    is_live = True
    length = None

    def __init__(
        self, source: str | int, scaling: Scaling, first: VideoReader, patience: float
    ) -> None:
        self._source, self._scaling, self._patience = source, scaling, patience
        self._reader = first
        self.name, self.rate = first.name, first.rate
        self.size, self.shown_size = first.size, first.shown_size
        self.problem: str | None = None
        self.end = 0.0
        self.dropped = self.reconnections = 0
        self._newest: VideoFrame | None = None
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._is_over = self._is_stopped = False
        self._error: Exception | None = None
        self._thread: threading.Thread | None = None

    def frames(self, every: int = 1) -> Iterator[VideoFrame]:
        """Each time the newest of every `every`th frame, with the time at which it arrived."""
        self._thread = threading.Thread(None, self._receive, "fusedet-live", [every], daemon=True)
        self._thread.start()
        while not self._is_stopped:
            with self._changed:
                self._changed.wait_for(lambda: self._newest or self._is_over, timeout=0.1)
                frame, self._newest, is_over = self._newest, None, self._is_over
            if frame:
                self.end = frame.time + 1 / float(self.rate)
                yield frame
            elif self._error:
                raise self._error
            elif is_over:
                return

    def pixels(self, frame: VideoFrame, size: Size) -> NDArray[Any]:
        return self._reader.pixels(frame, size)

    def stop(self) -> None:
        """Ends `frames`. It takes no lock, so a signal's handler may call it."""
        self._is_stopped = True

    def close(self) -> None:
        self.stop()
        self._closing.set()
        if self._thread is None:
            self._reader.close()
        else:  # A source that has stalled ends its thread by the timeout.
            self._thread.join(1)

    def _receive(self, every: int) -> None:
        number, started, latest = 0, time.monotonic(), -math.inf
        try:
            while True:
                for frame in self._reader.frames():
                    if self._closing.is_set():
                        return
                    # Frames may arrive in a burst, but a video's times have to differ.
                    latest = max(latest + 1e-3, time.monotonic() - started if number else 0)
                    if number % every == 0:
                        self._offer(frame._replace(number=number, time=latest))
                    number += 1
                self._reader.close()
                if number == 1 or not self._reconnect():  # One frame alone is a photo.
                    return
        except Exception as error:
            self._error = error
        finally:
            self._reader.close()
            with self._changed:
                self._is_over = True
                self._changed.notify()

    def _offer(self, frame: VideoFrame) -> None:
        with self._changed:
            self.dropped += self._newest is not None
            self._newest = frame
            self._changed.notify()

    def _reconnect(self) -> bool:
        deadline, pause = time.monotonic() + self._patience, _FIRST_PAUSE
        if self._patience:
            log.warning("%s has broken off. Connecting again.", self.name)
        while (left := deadline - time.monotonic()) > 0:
            if self._closing.wait(min(pause, left)):
                return False
            try:
                self._reader = connect(self._source, self._scaling)
            except UserError as error:
                log.debug("%s", error)
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                log.info("%s is back.", self.name)
                self.reconnections += 1
                return True
        self.problem = f"broke off, and was not back within reconnect_seconds={self._patience:g}"
        return False
