"""Choosing a run's `Scaling`: from its keys, the models that it learns from, and its images."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusedet.data.images import decode_image, read_raster
from fusedet.data.records import DetectionData, Record
from fusedet.data.scaling import Range, Scaling, display_range, range_text, robust_range
from fusedet.errors import UserError

log = logging.getLogger(__name__)

_MEASURED_IMAGES, _MEASURED_BOXES, _PIXELS_PER_BOX = 200, 32, 256
# Another model's range suits if it holds this share of the objects' values, and the images fill
# this share of it.
_LEAST_HELD, _LEAST_FILLED = 0.75, 1 / 8
# Up to this share of the images may be exceptions: this much wider than is usual, or narrower.
_FEW, _FAR = 0.25, 16


class ValueSample(NamedTuple):
    """Some values of one or several deep images."""

    everywhere: NDArray[np.float64]
    in_boxes: NDArray[np.float64]
    """Small hot objects would count as outliers among the others."""

    @property
    def span(self) -> float:
        ends = [robust_range(values) for values in self if len(values)]
        return float(np.ptp(ends)) if ends else 0.0

    def suits(self, pixel_range: Range | str | None) -> bool:
        """Whether a model's range shows these images with their objects and some contrast."""
        if not len(self.everywhere):
            return True
        least, most = robust_range(self.everywhere)
        if pixel_range == "legacy":
            pixel_range = display_range(np.array([max(most, 0)]))
        if not isinstance(pixel_range, tuple):
            return True
        low, high = pixel_range
        objects = self.in_boxes if len(self.in_boxes) else self.everywhere
        held = objects[(objects >= low) & (objects <= high)]
        if len(held) < _LEAST_HELD * len(objects):
            return False
        ends = np.clip([least, most, *robust_range(held)], low, high)
        return bool(np.ptp(ends) >= _LEAST_FILLED * (high - low))


def choose_scaling(
    asked: Scaling,
    data: DetectionData,
    *,
    tuned: Scaling | None = None,
    teacher: Scaling | None = None,
    resumed: bool = False,
) -> Scaling:
    """Fills in what `asked` leaves open, and checks the result against the data.

    Args:
        asked: The keys' values, or those that a `resumed` run has stored.
        data: The run's data, with its splits.
        tuned: That of the model to fine-tune, which is kept if it suits the images.
        teacher: The teacher's. It is shown the student's images, so the two have to agree.
        resumed: Whether the scaling is settled.
    """
    # One image for each number of bands, so that a misfit stops the run before it starts.
    examples = {r.bands: r for records in data.splits.values() for r in records if r.bands}
    bands = asked.bands
    for other in filter(None, (teacher, tuned)):
        if not (bands or resumed) and other.bands and max(other.bands) <= min(examples, default=0):
            bands = other.bands
    if bands and not examples:
        raise UserError("data.bands is set, but all the images are 8-bit grey or RGB. Remove it.")
    scaling = replace(asked, bands=bands)
    for record in examples.values():
        decode_image(record.path, scaling=Scaling(None, bands))
    if bands:
        log.info("  Bands: data.bands=[%s].", ",".join(map(str, bands)))
    if teacher and teacher.bands and examples and teacher.bands != bands:
        raise UserError(
            f"teacher: it was trained with data.bands={list(teacher.bands)}, and is shown the same "
            "images as its student. Give those bands, or another teacher."
        )

    deep = [record for record in data.splits["train"] if record.is_deep]
    if not deep:
        if asked.pixel_range is None and tuned and isinstance(tuned.pixel_range, tuple):
            return replace(scaling, pixel_range=tuned.pixel_range)
        return scaling
    origin = "as it was set"
    if asked.pixel_range is None and not resumed:
        scaling, origin = _open_range(scaling, deep, tuned, teacher)
    if teacher and teacher.pixel_range not in (None, scaling.pixel_range):
        raise UserError(
            f"teacher: it was trained with data.pixel_range={range_text(teacher.pixel_range)}, "
            f"but these images have {range_text(scaling.pixel_range)}, {origin}. It is shown the "
            "same images as its student, so set its range, or train a teacher on this data."
        )
    log.info(
        "  %d training images have over 8 bits: data.pixel_range=%s, %s.",
        *(len(deep), range_text(scaling.pixel_range), origin),
    )
    return scaling


def _open_range(
    scaling: Scaling, deep: Sequence[Record], tuned: Scaling | None, teacher: Scaling | None
) -> tuple[Scaling, str]:
    """The scaling with a range, and where that comes from."""
    samples, origin = _sample_images(deep, scaling), "as measured"
    spans = np.array([each.span for each in samples])
    sample = _pooled(samples, spans)
    if teacher and teacher.pixel_range and sample.suits(teacher.pixel_range):
        return replace(scaling, pixel_range=teacher.pixel_range), "as the teacher has it"
    if tuned and tuned.pixel_range not in (None, "legacy"):
        if sample.suits(tuned.pixel_range):
            return replace(scaling, pixel_range=tuned.pixel_range), "as the weights have it"
        origin += f", since the weights' {range_text(tuned.pixel_range)} does not suit them"
    low, high = display_range(*sample)
    labelled = spans[[len(each.in_boxes) > 0 for each in samples]]
    if np.sum((labelled > 0) & (_FAR * labelled < high - low)) > _FEW * len(labelled):
        return replace(scaling, pixel_range="per_image"), "since one range would leave many flat"
    return replace(scaling, pixel_range=(low, high)), origin


def _pooled(samples: Sequence[ValueSample], spans: NDArray[np.float64]) -> ValueSample:
    """All of the values, but only the boxes of a few images with the sun in them, say."""
    wide = spans > _FAR * np.median(spans)
    usual = np.flatnonzero(~wide).tolist() if wide.mean() <= _FEW else range(len(samples))
    everywhere = np.concatenate([samples[index].everywhere for index in usual])
    return ValueSample(everywhere, np.concatenate([each.in_boxes for each in samples]))


def _sample_images(deep: Sequence[Record], scaling: Scaling) -> list[ValueSample]:
    """Samples evenly spaced images, and gives each of their boxes the same weight."""

    def sampled(record: Record) -> ValueSample:
        raster = read_raster(record.path)
        bands, boxes = scaling.band_indices(raster, record.path), record.truth.boxes
        inside = [np.empty(0)]
        for box in boxes[_spread(len(boxes), _MEASURED_BOXES)]:
            (x0, y0), (x1, y1) = np.floor(box[:2]).astype(int), np.ceil(box[2:]).astype(int)
            crop = raster._replace(values=raster.values[y0:y1, x0:x1])
            inside.append(crop.sample(bands, _PIXELS_PER_BOX))
        return ValueSample(raster.sample(bands), np.concatenate(inside))

    with ThreadPoolExecutor() as pool:
        return list(pool.map(sampled, [deep[i] for i in _spread(len(deep), _MEASURED_IMAGES)]))


def _spread(length: int, most: int) -> NDArray[np.int64]:
    return np.linspace(0, length - 1, min(length, most), dtype=np.int64)
