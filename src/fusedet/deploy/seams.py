"""Joining the boxes that neighbouring tiles have of one object.

No shape here depends on a value, so exported files hold these same steps.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedet.detection.boxes import area, intersection, iou

# Shares of a tile's side: what neighbours have in common, and how near an edge counts as on it.
OVERLAP, _EDGE = 0.25, 0.02
_SAME_OBJECT = 0.5
_BEYOND_ANY_IMAGE = 2**20


class Parts(NamedTuple):
    """Boxes in an image's pixels, each from one tile."""

    boxes: Tensor
    scores: Tensor
    """0 for a box that does not count."""
    labels: Tensor
    windows: Tensor
    """The corners of each box's tile."""
    cut: Tensor
    """[..., 4]: 1 for each side that lies on a seam, and 0 for the others."""

    def at(self, index: Any) -> "Parts":
        return Parts(*(column[index] for column in self))


def placed(boxes: Tensor, scores: Tensor, labels: Tensor, windows: Tensor, whole: Tensor) -> Parts:
    """Moves boxes from their tiles' pixels into those of the image, whose corners are `whole`."""
    boxes = _clipped(boxes + _twice(windows[..., :2]), whole)
    sides, extents = _twice(_sides(windows)), _twice(_sides(boxes))
    cut = (_clipped(windows, whole) != whole) & ((boxes - windows).abs() < _EDGE * sides)
    # The next tile sees all of such a sliver, and what lies beyond it.
    is_sliver = (cut & (extents < (OVERLAP - 2 * _EDGE) * sides)) | (extents <= 0)
    kept = scores * (1 - is_sliver.to(scores.dtype).amax(dim=-1))
    return Parts(boxes, kept, labels, windows, cut.to(boxes.dtype))


def affinity(a: Parts, b: Parts, axis: int) -> Tensor:
    """How well boxes fit as one object, or 0. `b`'s tile follows `a`'s along x (axis 0) or y.

    Most agree in the strip that both tiles see. A slanted object's boxes do not, since each also
    spans what lies outside the strip. They still share the object's part within it.
    """
    in_a, in_b = _clipped(a.boxes, b.windows), _clipped(b.boxes, a.windows)
    overlap = iou(in_a, in_b)
    # Were it a straight line, that part would have this area.
    least_a, least_b = (
        area(own) * _sides(own)[..., axis] / _sides(whole.boxes)[..., axis].clamp(min=1e-6)
        for own, whole in ((in_a, a), (in_b, b))
    )
    slack = 2 * _EDGE * _sides(a.windows)[..., axis]
    low, high = axis, 2 + axis
    a_is_cut, b_is_cut = a.cut[..., high] > 0, b.cut[..., low] > 0
    goes_on = ~a_is_cut | (b.boxes[..., high] > a.boxes[..., high] - slack)
    goes_on = goes_on & (~b_is_cut | (a.boxes[..., low] < b.boxes[..., low] + slack))
    is_shared = intersection(in_a, in_b) > _SAME_OBJECT * least_a.maximum(least_b)
    slanted = overlap * ((a_is_cut | b_is_cut) & goes_on & is_shared)
    # The surest pair goes first, so that weak boxes do not change what becomes of strong ones.
    both = (a.scores * b.scores).to(overlap.dtype)
    return (1 + both).where(overlap > _SAME_OBJECT, slanted) * ((a.labels == b.labels) & (both > 0))


def joined(parts: Parts, neighbours: Tensor, rounds: int | None) -> tuple[Tensor, Tensor]:
    """Each row's whole box [R, 4], and its score if it is its object's best row, or else 0.

    A side comes from the best box that no seam cuts there or beside it, or is the outermost.

    Args:
        parts: R rows.
        neighbours: [R, 4]: the same object's rows in the tiles around, or else the row itself.
        rounds: Each reaches at least one tile further. None goes on until nothing changes.
    """
    boxes, scores = parts.boxes, parts.scores.to(parts.boxes.dtype)[:, None]
    beside = _twice(parts.cut[:, :2].maximum(parts.cut[:, 2:]).flip(1))
    outward = torch.cat((-boxes[:, :2], boxes[:, 2:]), dim=1)
    doubtful = outward - _BEYOND_ANY_IMAGE  # so that any whole side's score goes first
    ranks = torch.cat((doubtful.where(parts.cut + beside > 0, scores), scores), dim=1)
    rows = torch.arange(boxes.shape[0])[:, None]
    best = rows.expand(-1, 5)
    for _ in itertools.count() if rounds is None else range(rounds):
        offered = torch.cat((best[:, None], best[neighbours]), dim=1)
        merits = ranks.gather(0, offered.flatten(0, 1)).reshape(offered.shape)
        # Of equals the first row, so that all of an object's rows agree.
        winners = offered.where(merits >= merits.amax(dim=1, keepdim=True), boxes.shape[0])
        chosen = winners.amin(dim=1)
        previous, best = best, chosen.gather(0, chosen)
        if rounds is None and torch.equal(previous, best):
            break
    boxes = boxes.gather(0, best[:, :4])
    is_first = (best[:, 4] == rows[:, 0]) & (_sides(boxes).amin(dim=1) > 0)
    return boxes, parts.scores * is_first


def _sides(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def _twice(pairs: Tensor) -> Tensor:
    return torch.cat((pairs, pairs), dim=-1)


def _clipped(boxes: Tensor, window: Tensor) -> Tensor:
    return boxes.maximum(_twice(window[..., :2])).minimum(_twice(window[..., 2:]))
