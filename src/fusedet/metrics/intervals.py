"""How sure a score is: 95% intervals, from resampling groups of images.

The boxes are matched once. A resample only gives each group of images a random weight (the Bayesian
bootstrap), which unlike a draw with replacement never loses a rare class.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from fusedet.metrics.matching import COCO_IOUS, ImageMatches

Array = NDArray[Any]
Interval = list[float]
"""[low, high]"""

_RESAMPLES = 300
# Near a perfect score, a sample that happens to lack the hard objects shows too little variance.
_MOST_PER_OBJECT = 2
_VALUES_AT_ONCE = 2**22
# One clip is cut into this many stretches, which then stand in for groups.
_STRETCHES = 5


class Estimate(NamedTuple):
    """A score with its resamples. Those of two models on the same images form pairs."""

    score: float
    deviations: Array
    """Of each resample from their mean."""
    groups: float
    """How many independent groups of equal size its images are worth."""
    objects: float
    """How many objects of one class its objects are worth."""

    def interval(self) -> Interval:
        """Wilson's interval, at the sample size that gives the resamples' variance.

        Unlike a symmetric one, it stays between 0 and 1, and has a width at both of them.
        """
        if self.groups <= 1:
            return [0.0, 1.0]
        score = min(max(self.score, 0.0), 1.0)
        spread = score * (1 - score)
        size = spread / self.deviations.var() if spread > 0 < self.deviations.var() else self.groups
        width = _quantile(self.groups) ** 2 / min(size, _MOST_PER_OBJECT * self.objects)
        margin = math.sqrt(width * spread + width**2 / 4)
        low, high = ((score + width / 2 + side * margin) / (1 + width) for side in (-1, 1))
        return [min(max(float(low), 0.0), score), max(min(float(high), 1.0), score)]

    def gain_over(self, other: "Estimate") -> tuple[float, Interval]:
        """This score less another's on the same images, and the interval of that."""
        gain, spread = self.score - other.score, (self.deviations - other.deviations).std()
        margin = float(_quantile(self.groups) * spread) if self.groups > 1 else 2
        return gain, [max(-1.0, gain - margin), min(1.0, gain + margin)]


Estimates = dict[tuple[str, str | None], Estimate]
"""By the figure's key in the metrics, and by the class or None for all."""


def add_intervals(metrics: dict[str, Any], figures: Iterable[str], estimates: Estimates) -> None:
    """Adds `map_interval` and its like, which are None if there is no object to find."""
    for key in figures:
        estimate = estimates.get((key, None))
        metrics[f"{key}_interval"] = estimate.interval() if estimate else None


def map_estimates(
    images: Sequence[ImageMatches], groups: Sequence[int], metrics: Mapping[str, Any]
) -> Estimates:
    """Those of mAP and mAP50, whose scores are in `metrics`."""
    rows, numbers = metrics["per_class"], _numbered(groups)
    counts = np.zeros((numbers.max() + 1, len(rows)))
    for number, image in zip(numbers, images, strict=True):
        np.add.at(counts[number], image.object_labels, 1)
    if not len(present := np.flatnonzero(counts.any(axis=0))):
        return {}
    precision, counts = (
        _resampled_precision(images, numbers, counts)[:, present],
        counts[:, present],
    )
    sizes, objects = _effective_count(counts), counts.sum(axis=0)
    deviations = (precision - precision.mean(axis=0)) * _widening(sizes)[:, None]
    # In the mean of the classes, a rare one's objects and groups weigh more.
    overall = (
        _effective_count((counts / objects).sum(axis=1)),
        len(present) / (1 / objects).mean(),
    )
    estimates: Estimates = {}
    for key, values in (("map", deviations.mean(axis=2)), ("map50", deviations[..., 0])):
        estimates[key, None] = Estimate(metrics[key], values.mean(axis=1), *map(float, overall))
        for name, *own in zip(
            np.array([*rows], object)[present], values.T, sizes, objects, strict=True
        ):
            estimates[key, name] = Estimate(rows[name][key] or 0.0, *own)
    return estimates


def share_estimate(hits: Sequence[bool], groups: Sequence[int]) -> Estimate:
    """The share of the images that are hits."""
    numbers = _numbered(groups)
    weights, size = _weights(numbers.max() + 1)[numbers], _effective_count(np.bincount(numbers))
    shares = np.asarray(hits, dtype=float) @ weights / weights.sum(axis=0)
    deviations = (shares - shares.mean()) * _widening(size)
    return Estimate(float(np.mean(hits)), deviations, float(size), len(hits) / _MOST_PER_OBJECT)


def mean_estimate(estimates: Sequence[Estimate]) -> Estimate:
    """The mean of scores on different images."""
    rng = np.random.default_rng(0)  # Their resamples are not pairs.
    deviations = np.mean([rng.permutation(each.deviations) for each in estimates], axis=0)
    scores, _, groups, objects = zip(*estimates, strict=True)
    return Estimate(float(np.mean(scores)), deviations, sum(groups), sum(objects))


def compare_scores(
    metrics: Sequence[Mapping[str, Any]], estimates: Sequence[Estimates]
) -> dict[str, Any]:
    """The figures of compare.json: the second model's gains over the first, on the same images."""
    figures = [key for key in ("map", "map50", "top1") if key in metrics[0]]
    result: dict[str, Any] = {f"{key}_difference": 0.0 for key in figures}
    result |= {f"{key}_interval": None for key in figures} | {"per_class": {}}
    for (key, name), first in estimates[0].items():
        row = result if name is None else result["per_class"].setdefault(name, {})
        gain, interval = estimates[1][key, name].gain_over(first)
        row |= {f"{key}_difference": gain, f"{key}_interval": interval}
    return (
        result | {key: metrics[0][key] for key in ("images", "split_images")} | {"models": metrics}
    )


def _resampled_precision(images: Sequence[ImageMatches], groups: Array, counts: Array) -> Array:
    """Average precision [resamples, classes, IoUs]. `counts` has each group's objects by class."""
    weights = _weights(len(counts))
    owners = np.repeat(groups, [len(image.scores) for image in images])
    scores, labels, hits = (
        np.concatenate([getattr(image, column) for image in images])
        for column in ("scores", "labels", "hits_by_iou")
    )
    objects, order = weights.T @ counts, np.lexsort((-scores, labels))
    starts = np.searchsorted(labels[order], np.arange(counts.shape[1] + 1))
    result = np.zeros((*objects.shape, len(COCO_IOUS)))
    for label in np.flatnonzero(counts.any(axis=0)):
        own = order[starts[label] : starts[label + 1]]
        own = own[: 1 + np.flatnonzero(hits[own].any(axis=1)).max(initial=-1)]
        step = max(1, _VALUES_AT_ONCE // max(1, len(own)))
        for part in (slice(start, start + step) for start in range(0, _RESAMPLES, step)):
            areas = _areas(weights[owners[own], part], hits[own])
            result[part, label] = areas / objects[part, label, None]
    return result


def _areas(weights: Array, hits: Array) -> Array:
    """Precision summed over the hits [resamples, IoUs], of ranked boxes' weights [D, resamples]."""
    answered, areas = weights.cumsum(axis=0), []
    for column in hits.T:
        found = weights[column]
        precision = found.cumsum(axis=0) / answered[column]
        areas.append((np.maximum.accumulate(precision[::-1])[::-1] * found).sum(axis=0))
    return np.stack(areas, axis=1)


def _weights(groups: int) -> Array:
    return np.random.default_rng(0).standard_exponential((groups, _RESAMPLES), np.float32)


def _effective_count(sizes: Array) -> Array:
    """Kish's number of equal groups that are worth those along the first axis."""
    return sizes.sum(axis=0) ** 2 / (sizes**2).sum(axis=0)


def _widening(groups: Array) -> Array:
    """These weights give only (groups - 1) / (groups + 1) of a mean's variance."""
    return np.sqrt((groups + 1) / np.maximum(groups - 1, 0.5))


def _numbered(groups: Sequence[int]) -> Array:
    numbers: dict[int, int] = {}
    numbered = np.array([numbers.setdefault(group, len(numbers)) for group in groups])
    if len(numbers) > 1:
        return numbered
    return np.arange(len(groups)) * min(_STRETCHES, len(groups)) // len(groups)


def _quantile(groups: float) -> float:
    return float(special.stdtrit(max(groups - 1, 1), 0.975))
