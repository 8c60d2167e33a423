"""`predict` on a video, a camera or a stream: a line for each frame, and the video with boxes."""

import logging
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from rich.progress import Progress

from fusedet.commands.prelabel import LabelWriter, uncertainty
from fusedet.data.reading.file_index import DRAWN_FOLDER
from fusedet.deploy.drawing import with_result
from fusedet.deploy.live import LiveReader
from fusedet.deploy.overlap import write_behind
from fusedet.deploy.result import plain_values
from fusedet.deploy.streaming import KEPT_SIDE, FrameResult, FrameStream, zoomed
from fusedet.deploy.video import VideoReader, VideoWriter
from fusedet.detection.structures import Classification
from fusedet.errors import UserError, printable
from fusedet.runs.growing_results import GrowingResults
from fusedet.runs.run_folder import cannot_write, replaced_atomically

log = logging.getLogger(__name__)

# The longer side of the drawn video. The time to convert and encode a frame grows with its area.
_MIN_SIDE, _MAX_SIDE = 640, KEPT_SIDE


@dataclass
class VideoJob:
    """What the videos of one command share."""

    open: Callable[[Path | str], FrameStream]
    classes: Sequence[str]
    score_threshold: float
    draw: bool
    files: GrowingResults
    labels: LabelWriter | None
    counts: Counter[str]
    """Of each class's boxes."""
    objects: Counter[str] | None
    """Of each class's distinct objects, if they are tracked."""

    def run(self, source: Path | str, title: str, name: str, bar: Progress) -> dict[str, Any]:
        """Predicts one video, and gives its entry in videos.json. Its files go by `name`."""
        entry: dict[str, Any] = {"video": title}
        try:
            stream = self.open(source)
        except UserError as error:
            return entry | {"error": str(error)}
        video, writer, started = stream.video, None, time.perf_counter()
        entry |= {"height": video.size[0], "width": video.size[1], "frames": 0}
        with closing(stream), ExitStack() as stack:
            if isinstance(video, LiveReader):
                stack.enter_context(_stopped_by_signals(video))
                log.info("%s is live. Press Ctrl-C to end.", title)
            if self.draw:
                entry["drawn"] = f"{DRAWN_FOLDER}/{name}"
                writer = stack.enter_context(_writing(self.files.folder / entry["drawn"], video))
            task = bar.add_task("Predicting", total=video.length, note="")
            stack.callback(bar.remove_task, task)
            write = stack.enter_context(write_behind())
            for batch in stream.batches(near_misses=self.labels is not None):
                write(partial(self._write, batch, video, writer, title, name))
                entry["frames"] += len(batch)
                bar.update(task, completed=batch[-1].frame.number + 1)
        seconds, frames = time.perf_counter() - started, max(1, entry["frames"])
        log.info(
            "%s: %d frames, at %.1f a second. The model took %.1f ms for each.",
            *(printable(title), entry["frames"], frames / seconds),
            1000 * stream.model_seconds / frames,
        )
        if isinstance(video, LiveReader):
            entry |= {"dropped": video.dropped, "reconnections": video.reconnections}
            log.info("  To keep up, %d frames were dropped.", video.dropped)
        if self.objects is not None:
            entry["objects"] = dict(stream.objects())
            self.objects.update(entry["objects"])
        if stream.problem:
            entry["problem"] = f"{stream.problem} The other frames' results are kept."
            log.warning("%s", entry["problem"])
        return entry

    def _write(
        self,
        batch: Sequence[FrameResult],
        video: VideoReader | LiveReader,
        writer: VideoWriter | None,
        title: str,
        name: str,
    ) -> None:
        longer = max(video.shown_size)
        drawn_size = zoomed(video.shown_size, min(max(longer, _MIN_SIDE), _MAX_SIDE) / longer)
        for frame, image, found, ids, close_calls in batch:
            if isinstance(found, Classification):
                found = Classification(found.scores[:1], found.labels[:1])
            values = plain_values(found, self.classes, ids)
            line = {"video": title, "frame": frame.number, "time": round(frame.time, 6)}
            self.files.add_line("frames.jsonl", line | values)
            self.counts.update(values["names"])
            if labels := self.labels:  # It saves the frame too, since labelling tools need one.
                file_name = f"{name.removesuffix('.mp4')}_{frame.number:06}.jpg"
                with replaced_atomically(labels.image_path(file_name)) as file:
                    Image.fromarray(video.pixels(frame, frame.size)).save(file, "JPEG", quality=95)
                doubt = uncertainty(close_calls.scores, self.score_threshold)
                labels.add(file_name, len(labels.images) + 1, frame.size, found, doubt)
            if writer:
                picture = Image.fromarray(image.pixels)
                picture = picture.resize(drawn_size[::-1], Image.Resampling.BILINEAR)
                writer.add(with_result(picture, frame.size, found, self.classes, ids), frame.time)


@contextmanager
def _writing(path: Path, video: VideoReader | LiveReader) -> Iterator[VideoWriter]:
    try:
        writer = VideoWriter(path, video.rate)
        try:
            yield writer
        finally:
            writer.close(video.end)
    except OSError as error:
        raise cannot_write(path, error) from error


@contextmanager
def _stopped_by_signals(video: LiveReader) -> Iterator[None]:
    """A live source has no end of its own, so Ctrl-C and SIGTERM end it in good order."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, lambda *_: video.stop())
                undo.callback(signal.signal, number, previous)
        yield
