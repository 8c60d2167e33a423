"""Drawing `audit`'s findings."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from fusedet.data import Record
from fusedet.data.images import decode_image
from fusedet.data.records import short_names
from fusedet.data.scaling import Scaling
from fusedet.deploy.drawing import add_captions, outline, titled
from fusedet.metrics.label_faults import Fault
from fusedet.reports.photos import contact_sheet

_SIDE, _PER_SHEET = 320, 16
_CONTEXT, _LEAST_VIEW = 2.2, 96  # times the boxes' extent, and in pixels
_LABEL, _MODEL, _OTHERS = "#ffd23f", "#4fd8ff", "white"


def fault_sheets(
    faults: Sequence[Fault], records: Sequence[Record], classes: Sequence[str], scaling: Scaling
) -> Iterator[tuple[str, Image.Image]]:
    """Sheets of close-ups in the order of `faults`, each with its file's name."""
    names = short_names(records)
    for start in range(0, len(faults), _PER_SHEET):
        ranked = enumerate(faults[start : start + _PER_SHEET], start + 1)
        sheet = contact_sheet(
            [
                _close_up(rank, f, records[f.image], names[f.image], classes, scaling)
                for rank, f in ranked
            ]
        )
        legend = "Yellow: the label. Blue: the model. White: other labels."
        yield f"audit_{1 + start // _PER_SHEET:02}.png", titled(sheet, legend)


def _close_up(
    rank: int, fault: Fault, record: Record, name: str, classes: Sequence[str], scaling: Scaling
) -> Image.Image:
    corners = np.reshape([fault.box, fault.suggested_box], (4, 2))
    low, high, size = corners.min(axis=0), corners.max(axis=0), (record.width, record.height)
    side = round(min(max(_CONTEXT * (high - low).max(), _LEAST_VIEW), max(size)))
    limits = np.sort([(0, 0), np.subtract(size, side)], axis=0)
    origin = ((low + high - side) / 2).clip(*limits).round()
    photo = Image.fromarray(decode_image(record.path, None, scaling))
    picture = photo.crop((*origin, *(origin + side))).resize((_SIDE, _SIDE))

    def shown(boxes: object) -> list[list[float]]:
        return ((np.asarray(boxes) - np.tile(origin, 2)) * _SIDE / side).tolist()

    others = shown(record.truth.boxes)
    outline(picture, others, [_OTHERS] * len(others))
    for box, label, ink in (
        (fault.suggested_box, fault.suggested_label, _MODEL),
        (fault.box, fault.label, _LABEL),
    ):
        if label is not None:
            outline(picture, shown([box]), [ink])
            add_captions(picture, shown([box]), [classes[label]], [ink], below=ink == _MODEL)
    named = titled(picture, name)
    return titled(named, f"{rank}. {fault.kind}, {fault.score:.2f}")
