"""`predict labels=`: label files for a person to correct, and the order in which to do so."""

import shutil
import signal
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, Self

from torch import Tensor

from fusedet.data import label_files
from fusedet.data.label_files import IMAGES_FOLDER, LabelFormat, LabelledImage
from fusedet.data.reading.file_index import UNFINISHED_LABELS
from fusedet.deploy.predictor import NEAR_MISS
from fusedet.deploy.result import plain_values
from fusedet.deploy.sources import Source
from fusedet.detection.structures import Detections, Size
from fusedet.runs.growing_results import GrowingResults
from fusedet.runs.run_folder import replaced_atomically, write_csv

REVIEW_FILE = "review.csv"


def uncertainty(scores: Tensor, threshold: float) -> float:
    """An image's sum of close calls: a box counts 1 at the threshold, and 0 far from it."""
    above = (1 - scores) / max(1 - threshold, 1e-6)
    below = (scores / max(threshold, 1e-6) - NEAR_MISS) / (1 - NEAR_MISS)
    return round(float(above.where(scores > threshold, below).clamp(0, 1).square().sum()), 4)


class LabelWriter:
    """Writes `labels/` and `review.csv` into a command's own, new folder.

    If its `with` block is stopped, the labels so far are kept, with a mark that they are not all.
    """

    def __init__(
        self,
        format: LabelFormat,
        files: GrowingResults,
        classes: Sequence[str],
        categories: Mapping[str, int],
        photos: Sequence[Source],
    ) -> None:
        self._folder = IMAGES_FOLDER  # for a video's frames
        for first in photos[:1]:
            self._folder = first.path.absolute().parents[first.file_name.count("/")].resolve().name
        self._format, self._files = format, files
        self._classes, self._categories = classes, categories
        self._images_folder, labels_folder = label_files.folders_of(format)
        self._mark = f"{labels_folder}/{UNFINISHED_LABELS}"
        self._first_files = {
            self._mark: "The pre-labelling is running or was stopped. Some images have no labels.\n"
        } | label_files.class_files(format, classes, [source.file_name for source in photos])
        self._previous_handler: Any = None
        self.images: list[LabelledImage] = []
        """After the `with` block, the least sure come first."""

    def __enter__(self) -> Self:
        # By default SIGTERM ends Python at once, and COCO's one file would never be written.
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            self._previous_handler = signal.signal(signal.SIGTERM, _exit)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if self.images:
                self._write_lists()
            if self.images and kind is None:
                (self._files.folder / self._mark).unlink()
        finally:
            if self._previous_handler is not None:
                signal.signal(signal.SIGTERM, self._previous_handler)

    def image_path(self, file_name: str) -> Path:
        """Where the output folder keeps an image of its own."""
        return self._files.folder / self._images_folder / file_name

    def add_photo(self, source: Source, size: Size, found: Detections, doubt: float) -> None:
        # YOLO's tools find the labels by the image's path. They may rewrite it, so it is no link.
        if self._format == "yolo":
            with (
                replaced_atomically(self.image_path(source.file_name)) as copy,
                source.path.open("rb") as original,
            ):
                shutil.copyfileobj(original, copy)
        self.add(source.file_name, source.image_id, size, found, doubt)

    def add(
        self, file_name: str, image_id: int | str, size: Size, found: Detections, doubt: float
    ) -> None:
        if not self.images:
            self._write(self._first_files)
        values = plain_values(found, self._classes)
        columns = values["boxes"], values["scores"], values["labels"]
        image = LabelledImage(file_name, image_id, size, *columns, doubt)
        self._write(label_files.image_files(self._format, image, self._classes))
        self.images.append(image)

    def _write_lists(self) -> None:
        self.images.sort(key=lambda image: -image.uncertainty)
        self._write(
            label_files.shared_files(
                self._format, self.images, self._classes, self._categories, self._folder
            )
        )
        rows = [
            {"file_name": i.file_name, "uncertainty": i.uncertainty, "boxes": len(i.boxes)}
            for i in self.images
        ]
        write_csv(self._files.folder / REVIEW_FILE, rows)

    def _write(self, texts: Mapping[str, str]) -> None:
        for name, text in texts.items():
            # Half of a label file would pass for an image with fewer objects.
            with replaced_atomically(self._files.folder / name) as file:
                file.write(text.encode(errors="surrogateescape"))


def _exit(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)  # A scheduler and a launcher may each send one.
    raise SystemExit(128 + number)
