"""`predict labels=`: label files for a person to correct, and the order in which to do so."""

import logging
from collections.abc import Mapping, Sequence

from torch import Tensor

from fusedet.data import label_files
from fusedet.data.label_files import LabelFormat, LabelledImage
from fusedet.deploy.result import plain_values
from fusedet.deploy.sources import Source, is_video
from fusedet.detection.structures import Detections, Size
from fusedet.runs.growing_results import GrowingResults
from fusedet.runs.run_folder import cannot_write, write_csv

log = logging.getLogger(__name__)

LABELS_FOLDER, FRAMES_FOLDER, REVIEW_FILE = "labels", "images", "review.csv"
NEAR_MISS = 0.5
"""Boxes down to this share of the threshold count toward an image's uncertainty."""


def uncertainty(scores: Tensor, threshold: float) -> float:
    """An image's sum of close calls: a box counts 1 at the threshold, and 0 far from it."""
    above = (1 - scores) / max(1 - threshold, 1e-6)
    below = (scores / max(threshold, 1e-6) - NEAR_MISS) / (1 - NEAR_MISS)
    return round(float(above.where(scores > threshold, below).clamp(0, 1).square().sum()), 4)


class LabelWriter:
    """Writes `labels/` and `review.csv` into a command's own, new folder.

    The `first` source tells which folder the images are in.
    """

    def __init__(
        self,
        format: LabelFormat,
        files: GrowingResults,
        classes: Sequence[str],
        categories: Mapping[str, int],
        first: Source,
    ) -> None:
        root = first.path.absolute().parents[first.file_name.count("/")]
        self._folder = FRAMES_FOLDER if is_video(first.path) else root.resolve().name
        self._format, self._files = format, files
        self._classes, self._categories = classes, categories
        self.images: list[LabelledImage] = []
        """After `close`, the least sure come first."""

    def add(
        self, file_name: str, image_id: int | str, size: Size, found: Detections, doubt: float
    ) -> None:
        values = plain_values(found, self._classes)
        columns = values["boxes"], values["scores"], values["labels"]
        self.images.append(image := LabelledImage(file_name, image_id, size, *columns, doubt))
        self._write(label_files.image_files(self._format, image, self._classes))

    def close(self) -> None:
        if not self.images:
            return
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
            path = self._files.folder / LABELS_FOLDER / name
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:  # which replaces nothing
                    file.write(text.encode())
            except OSError as error:
                raise cannot_write(path, error) from error
