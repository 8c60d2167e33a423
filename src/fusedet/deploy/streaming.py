"""Running a predictor on the frames of a video file, a camera or a stream."""

import math
import os
import time
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from fusedet.data.images import DecodedImage
from fusedet.deploy.live import LiveReader, connect
from fusedet.deploy.runtime import above
from fusedet.deploy.sources import is_address, is_camera
from fusedet.deploy.video import VideoFrame, VideoReader
from fusedet.detection.structures import Size
from fusedet.errors import UserError

if TYPE_CHECKING:
    from fusedet.deploy.predictor import Predictor
    from fusedet.deploy.tracking import Tracker

KEPT_SIDE = 960
"""A larger frame is shrunk toward this longer side as it is decoded."""


class FrameResult(NamedTuple):
    frame: VideoFrame
    image: DecodedImage
    found: Any
    ids: Tensor | None
    close_calls: Any
    """`found` with the near misses, if they were asked for."""


class FrameStream:
    """An open source, and a predictor's results for its frames. `Predictor.stream` has the keys."""

    def __init__(
        self,
        predictor: "Predictor",
        source: str | os.PathLike[str] | int,
        score_threshold: float,
        track: bool,
        every: int,
        batch_size: int,
        reconnect_seconds: float,
    ) -> None:
        self._predictor, self._threshold = predictor, score_threshold
        self._every, self._batch_size = every, batch_size
        self.model_seconds = 0.0
        make_tracker = check_tracking(predictor) if track else None
        self.video = _opened(source, predictor, reconnect_seconds)
        rate = float(self.video.rate) / every
        self._tracker = make_tracker(rate) if make_tracker else None
        self._batches: Generator[list[tuple[VideoFrame, DecodedImage]], None, None] | None = None

    @property
    def problem(self) -> str | None:
        """After reading: why frames may be missing."""
        return self.video.problem and f"{self.video.name} {self.video.problem}."

    def objects(self) -> Counter[str]:
        """How many distinct objects of each class have been tracked."""
        counts = self._tracker.counts() if self._tracker else {}
        return Counter({self._predictor.classes[label]: n for label, n in counts.items()})

    def batches(self, near_misses: bool = False) -> Generator[list[FrameResult], None, None]:
        """A file's next frames are decoded meanwhile. A live frame is taken when it can run."""
        decoded = ((frame, self._decoded(frame)) for frame in self.video.frames(self._every))
        is_live = self.video.is_live
        self._batches = self._predictor.in_batches(
            decoded, 1 if is_live else self._batch_size, not is_live
        )
        lowest = self._threshold
        if near_misses:
            lowest = self._predictor.near_miss_threshold(lowest)
        with closing(self._batches):
            for batch in self._batches:
                started = time.perf_counter()
                results: list[Any] = self._predictor.infer([image for _, image in batch], lowest)
                self.model_seconds += time.perf_counter() - started
                yield [
                    self._result(*each, found, near_misses)
                    for each, found in zip(batch, results, strict=True)
                ]

    def close(self) -> None:
        if self._batches is not None:  # Its thread has to let go of the file first.
            self._batches.close()
        self.video.close()

    def _result(
        self, frame: VideoFrame, image: DecodedImage, found: Any, near_misses: bool
    ) -> FrameResult:
        kept = above(found, self._threshold) if near_misses else found
        ids = self._tracker.update(kept, frame.time) if self._tracker else None
        return FrameResult(frame, image, kept, ids, found)

    def _decoded(self, frame: VideoFrame) -> DecodedImage:
        """The frame for the model: as small as it is drawn if it can be, to convert it once."""
        zoom, predictor = 1.0, self._predictor
        if (least := predictor.framing.decoded_for) and not predictor.side_limits:
            needed = (length / side for length, side in zip(least, frame.size, strict=True))
            zoom = min(1, max(KEPT_SIDE / max(frame.size), *needed))
        return DecodedImage(self.video.pixels(frame, zoomed(frame.size, zoom)), frame.size)


def check_tracking(predictor: "Predictor") -> "type[Tracker]":
    """The tracker's class, if the model and the installed packages allow tracking."""
    if predictor.model.task != "detect":
        raise UserError("track is for detectors, but this model is a classifier. Remove it.")
    from fusedet.deploy.tracking import Tracker

    return Tracker


def zoomed(size: Size, zoom: float) -> Size:
    return math.ceil(round(size[0] * zoom, 6)), math.ceil(round(size[1] * zoom, 6))


def _opened(source: Any, predictor: "Predictor", patience: float) -> VideoReader | LiveReader:
    scaling = predictor.framing.scaling
    if isinstance(source, bool) or not isinstance(source, str | os.PathLike | int):
        raise UserError(
            f"source is of type {type(source).__name__}. Give a video's path, a camera's number "
            "or an address. `predict` takes frames."
        )
    if not (is_camera(source) or is_address(source)):
        return VideoReader(Path(str(source)).expanduser(), scaling)
    first = connect(source := source if isinstance(source, int) else str(source), scaling)
    # What has a length is a file on a server, and waits for its reader.
    return first if first.is_finite else LiveReader(source, scaling, first, patience)
