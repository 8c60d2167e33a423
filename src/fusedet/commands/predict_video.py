"""`predict` on a video: a line for each frame, and the video with its boxes."""

import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from rich.progress import Progress

from fusedet.commands.prelabel import LabelWriter
from fusedet.data.images import DecodedImage
from fusedet.data.reading.file_index import DRAWN_FOLDER
from fusedet.data.scaling import Scaling
from fusedet.deploy.drawing import with_result
from fusedet.deploy.result import plain_values
from fusedet.deploy.sources import Source
from fusedet.deploy.video import VideoFrame, VideoReader, VideoWriter
from fusedet.detection.structures import Classification, Size
from fusedet.errors import UserError, printable
from fusedet.runs.growing_results import GrowingResults
from fusedet.runs.run_folder import cannot_write, replaced_atomically

log = logging.getLogger(__name__)

# The longer side of the drawn video. The time to convert and encode a frame grows with its area.
_MIN_SIDE, _MAX_SIDE = 640, 960


@dataclass
class VideoJob:
    """What the videos of one command share."""

    infer: Callable[[Sequence[DecodedImage]], list[tuple[Any, float]]]
    """Gives each image's result and its uncertainty."""
    classes: Sequence[str]
    least_size: Size | None
    """A frame may be shrunk to this size for the model. With None, it may not be."""
    scaling: Scaling
    batch_size: int
    every: int
    draw: bool
    files: GrowingResults
    labels: LabelWriter | None
    counts: Counter[str]
    """Of each class's objects."""

    def run(self, source: Source, name: str, bar: Progress) -> dict[str, Any]:
        """Predicts one video, whose outputs go by `name`, and gives its entry in videos.json."""
        entry: dict[str, Any] = {"video": source.file_name}
        try:
            video = VideoReader(source.path, self.scaling)
        except UserError as error:
            return entry | {"error": str(error)}
        entry |= {"height": video.size[0], "width": video.size[1], "frames": 0}
        started, model_seconds = time.perf_counter(), 0.0
        with closing(video), ExitStack() as stack:
            if self.draw:
                entry["drawn"] = f"{DRAWN_FOLDER}/{name}"
                writer = stack.enter_context(_writing(self.files.folder / entry["drawn"], video))
            task = bar.add_task("Predicting", total=video.length, note="")
            stack.callback(bar.remove_task, task)
            drawn_size, frames = _drawn_size(video.shown_size), video.frames(self.every)
            while batch := list(itertools.islice(frames, self.batch_size)):
                images = [self._decoded(video, frame) for frame in batch]
                before = time.perf_counter()
                outcomes = self.infer(images)
                model_seconds += time.perf_counter() - before
                for frame, image, (found, doubt) in zip(batch, images, outcomes, strict=True):
                    self._record(source, frame, found)
                    if self.labels:
                        self._label(self.labels, video, frame, name, found, doubt)
                    if self.draw:
                        picture = Image.fromarray(image.pixels)
                        picture = picture.resize(drawn_size[::-1], Image.Resampling.BILINEAR)
                        picture = with_result(picture, frame.size, found, self.classes)
                        writer.add(picture, frame.time)
                entry["frames"] += len(batch)
                bar.update(task, completed=batch[-1].number + 1)
        rest = time.perf_counter() - started - model_seconds
        log.info(
            "%s: %d frames. The model took %.1f ms for each, decoding and drawing %.0f%% more.",
            *(printable(source.file_name), entry["frames"]),
            *(1000 * model_seconds / entry["frames"], 100 * rest / model_seconds),
        )
        if video.problem:
            entry["problem"] = f"{source.path} {video.problem}. The other frames' results are kept."
            log.warning("%s", entry["problem"])
        return entry

    def _decoded(self, video: VideoReader, frame: VideoFrame) -> DecodedImage:
        """The frame for the model: as small as it is drawn if it can be, to convert it once."""
        zoom = 1.0
        if self.least_size:
            needed = (least / side for least, side in zip(self.least_size, frame.size, strict=True))
            zoom = min(1, max(_MAX_SIDE / max(frame.size), *needed))
        return DecodedImage(video.pixels(frame, _zoomed(frame.size, zoom)), frame.size)

    def _record(self, source: Source, frame: VideoFrame, found: Any) -> None:
        if isinstance(found, Classification):
            found = Classification(found.scores[:1], found.labels[:1])
        line = {"video": source.file_name, "frame": frame.number, "time": round(frame.time, 6)}
        self.files.add_line("frames.jsonl", line | (values := plain_values(found, self.classes)))
        self.counts.update(values["names"])

    def _label(
        self,
        labels: LabelWriter,
        video: VideoReader,
        frame: VideoFrame,
        name: str,
        found: Any,
        doubt: float,
    ) -> None:
        """Saves the frame itself too, since labelling tools need an image."""
        file_name = f"{name.removesuffix('.mp4')}_{frame.number:06}.jpg"
        with replaced_atomically(labels.image_path(file_name)) as file:
            Image.fromarray(video.pixels(frame, frame.size)).save(file, "JPEG", quality=95)
        labels.add(file_name, len(labels.images) + 1, frame.size, found, doubt)


@contextmanager
def _writing(path: Path, video: VideoReader) -> Iterator[VideoWriter]:
    try:
        writer = VideoWriter(path, video.rate)
        try:
            yield writer
        finally:
            writer.close(video.end)
    except OSError as error:
        raise cannot_write(path, error) from error


def _drawn_size(size: Size) -> Size:
    return _zoomed(size, min(max(*size, _MIN_SIDE), _MAX_SIDE) / max(size))


def _zoomed(size: Size, zoom: float) -> Size:
    return math.ceil(round(size[0] * zoom, 6)), math.ceil(round(size[1] * zoom, 6))
