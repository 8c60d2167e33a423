"""What lets an exported network take an image of any size: `predict`'s resizing, and its tiles.

Sizes are computed as tensors, so that tracing fixes none of them. TensorRT has no antialiasing
Resize, so the filter is made of gathers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedet.data.images import KEPT_DETAIL, SHRINK_ABOVE
from fusedet.data.loading.framing import MAX_UNTILED, Framing
from fusedet.data.loading.render import IMAGENET_MEAN
from fusedet.deploy import seams
from fusedet.deploy.export.module import Survivors
from fusedet.deploy.tiling import BORDER_COLOUR
from fusedet.detection.postprocess import (
    LARGEST_TOPK,
    ClassAgnosticNMS,
    Postprocess,
    best_rows,
    torchvision_nms,
)
from fusedet.detection.structures import PADDING_LABEL

# Only a tile's best boxes are joined across seams, since that takes their square in memory.
_JOINED_PER_TILE = 300
_JOINING_ROUNDS = 8


class _Axis(NamedTuple):
    """How one side of an image is divided and resized. Each value is a tensor."""

    length: Tensor
    view: Tensor
    """The length of the part that fills one input: a tile, or all of it."""
    starts: Tensor
    fitted: Tensor
    """The view's length in the input."""


def _axes(images: Tensor, framing: Framing) -> list[_Axis]:
    """The rows and the columns, by the rules of `Framing` and of `tile_windows`."""
    lengths = [torch.full((), side, dtype=torch.int64) for side in images.shape[2:]]
    views, starts = lengths, [torch.zeros(1, dtype=torch.int64)] * 2
    if framing.tiled:
        tile = framing.tile_size or framing.size
        large = [n > int(MAX_UNTILED * side) for n, side in zip(lengths, tile, strict=True)]
        other = [n != side for n, side in zip(lengths, framing.size, strict=True)]
        # An image of the input's own size has been resized by the caller.
        is_tiled = (large[0] | large[1]) & (other[0] | other[1])
        views = [torch.where(is_tiled, side, n) for n, side in zip(lengths, tile, strict=True)]
        starts = [*map(_starts, lengths, views)]
    zooms = [side / view.float() for side, view in zip(framing.size, views, strict=True)]
    fitted = [torch.full((), float(side)) for side in framing.size]
    if framing.resize == "letterbox":
        least = zooms[0].minimum(zooms[1])
        fitted = [side * (least / zoom) for side, zoom in zip(fitted, zooms, strict=True)]
    return [_Axis(*values) for values in zip(lengths, views, starts, fitted, strict=True)]


def _starts(length: Tensor, view: Tensor) -> Tensor:
    rest = (length - view).clamp(min=0)
    steps = (rest / (view * (1 - seams.OVERLAP))).ceil().long()
    return _count_to(steps + 1) * rest // steps.clamp(min=1)


def _count_to(count: Tensor) -> Tensor:
    value: Any = count.item()
    torch._check(value >= 1)
    return torch.arange(value)


class Views(nn.Module):
    """From images [N, 3, H, W] to the network's inputs [T, N, 3, h, w], for T tiles."""

    def __init__(self, framing: Framing) -> None:
        super().__init__()
        self.framing = framing
        self.border = nn.Buffer(torch.tensor(IMAGENET_MEAN)[:, None, None])
        self.tile_border = nn.Buffer(torch.tensor(BORDER_COLOUR)[:, None, None] / 255)

    def forward(self, images: Tensor) -> Tensor:
        axes = _axes(images, self.framing)
        x = self._tiles(images, *axes) if self.framing.tiled else images[None]
        is_padded = self.framing.resize == "letterbox"
        x = x - self.border if is_padded else x
        for axis, side in zip(axes, self.framing.size, strict=True):
            # As when a file is read, a long side is first shrunk to twice the input's.
            kept = torch.where(axis.view > int(SHRINK_ABOVE * side), KEPT_DETAIL * side, axis.view)
            x = _resampled(x, axis.view, _count_to(kept) + 0.5, axis.view / kept)
            places = torch.arange(side) + 0.5 - (side - axis.fitted) / 2
            x = _resampled(x, kept, places, kept / axis.fitted).transpose(3, 4)
        return x + self.border if is_padded else x

    def _tiles(self, images: Tensor, rows: _Axis, columns: _Axis) -> Tensor:
        x, inside = images, []
        for dim, axis in ((3, columns), (2, rows)):
            places = axis.starts[:, None] + _count_to(axis.view)
            x = x[(slice(None),) * dim + (places.minimum(axis.length - 1),)]
            inside.append(places < axis.length)
        shown = inside[1][:, None, None, None, :, None] & inside[0][:, None, None, None, :]
        return x.permute(2, 4, 0, 1, 3, 5).where(shown, self.tile_border).flatten(0, 1)


def _resampled(x: Tensor, length: Tensor, places: Tensor, step: Tensor) -> Tensor:
    """`render`'s triangle filter along dimension 3, at `places` times `step`, and 0 beyond."""
    centres, reach = (places * step)[:, None], step.clamp(min=1)
    is_copy = (step == 1) & (places[0] == 0.5)
    taps = _count_to(torch.where(is_copy, 1, (2 * reach).ceil().long()))
    sources = (centres - reach + 0.5).floor().long() + taps
    weights = (1 - (sources + 0.5 - centres).abs() / reach).clamp(min=0)
    weights = weights * ((sources >= 0) & (sources < length) & (centres >= 0) & (centres < length))
    weights = weights / weights.sum(dim=1, keepdim=True).clamp(min=1e-6)
    return (x[:, :, :, sources.clamp(min=0).minimum(length - 1)] * weights[..., None]).sum(dim=4)


class Results(nn.Module):
    """From the images and the network's outputs [T, N, ...] to outputs in the images' pixels."""

    def __init__(
        self, framing: Framing, postprocess: Postprocess | None, survivors: Survivors | None
    ) -> None:
        super().__init__()
        self.framing, self.postprocess, self.survivors = framing, postprocess, survivors
        self.sides = nn.Buffer(torch.tensor(framing.size[::-1] * 2))

    def forward(self, images: Tensor, *outputs: Tensor) -> tuple[Tensor, ...]:
        if self.postprocess is None:  # a classifier
            return (outputs[0][0],)
        rows, columns = _axes(images, self.framing)
        fitted = torch.stack([columns.fitted, rows.fitted] * 2)
        view = torch.stack([columns.view, rows.view] * 2)
        margin = (self.sides - fitted) / 2
        boxes, scores, *labels = (output.transpose(0, 1) for output in outputs)
        boxes = (boxes - margin).clamp(min=0).minimum(fitted) * (view / fitted)
        corners = torch.stack(torch.broadcast_tensors(columns.starts, rows.starts[:, None]), dim=2)
        corners = corners.flatten(0, 1)
        windows = torch.cat((corners, corners + view[:2]), dim=1).float()[:, None]
        whole = F.pad(torch.stack((columns.length, rows.length)).float(), (2, 0))
        if not labels:
            boxes = (boxes + windows[..., :2].repeat(1, 1, 2)).minimum(whole[2:].repeat(2))
            scores = scores * _has_area(boxes)[..., None]
            return (boxes.flatten(1, 2), scores.flatten(1, 2))
        if not self.framing.tiled:  # A box on a letterbox's border has nothing left of it.
            scores = scores * _has_area(boxes)
            return _best_first(boxes[:, 0], scores[:, 0], labels[0][:, 0], scores.shape[2])
        parts = seams.placed(boxes, scores, labels[0], windows.expand_as(boxes), whole)
        return self._merged(parts, columns.starts.shape[0])

    def _merged(self, parts: seams.Parts, across: int) -> tuple[Tensor, ...]:
        """`merge_tiles`, for parts [N, T, D]."""
        assert self.postprocess is not None
        assert self.survivors is not None
        _, tiles, per_tile = parts.scores.shape
        strong = parts.at(np.s_[:, :, :_JOINED_PER_TILE])
        neighbours = _neighbours(strong, across).flatten(0, 2)
        in_rows = seams.Parts(*(column.flatten(0, 2) for column in strong))
        boxes, scores = seams.joined(in_rows, neighbours, _JOINING_ROUNDS)
        columns = [boxes.reshape(strong.boxes.shape), scores.reshape(strong.scores.shape)]
        if per_tile > _JOINED_PER_TILE:
            pairs = zip(columns, parts, strict=False)
            columns = [torch.cat((new, old[:, :, _JOINED_PER_TILE:]), dim=2) for new, old in pairs]
        most = max(LARGEST_TOPK, per_tile)
        boxes, scores, labels = (column.flatten(1, 2) for column in (*columns, parts.labels))
        boxes, scores, labels = _best_first(boxes, F.pad(scores, (0, most)), labels, most)
        # Classes are moved apart, so that one NMS serves them all.
        apart = (boxes.max() + 1) * (not isinstance(self.postprocess, ClassAgnosticNMS))
        is_tiled = torch.full((), tiles, dtype=torch.int64) > 1
        moved = boxes + labels[..., None] * apart
        kept = self.survivors(moved, scores * is_tiled, self.postprocess.nms_iou)
        found = _best_first(boxes, kept.where(is_tiled, scores), labels, most)
        rows = _count_to(torch.full((), tiles * per_tile, dtype=torch.int64).clamp(max=most))
        return tuple(column[:, rows] for column in found)


class AnySize(nn.Module):
    """A network between its `Views` and its `Results`. All tiles run at once."""

    def __init__(
        self, views: Views, network: Callable[[Tensor], Sequence[Tensor]], results: Results
    ) -> None:
        super().__init__()
        self.views, self.network, self.results = views, network, results

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        tiles = self.views(images)
        outputs = self.network(tiles.flatten(0, 1).contiguous())
        stacked = (output.unflatten(0, tiles.shape[:2]) for output in outputs)
        found: tuple[Tensor, ...] = self.results(images, *stacked)
        return found


def suppressed(boxes: Tensor, scores: Tensor, nms_iou: float) -> Tensor:
    """`Survivors` for `Results` that are not traced."""
    return torchvision_nms(boxes[:, None], scores[:, None], nms_iou)[:, 0]


def _neighbours(parts: seams.Parts, across: int) -> Tensor:
    """`seams.joined`'s argument [N, T, D, 4], with `across` tiles in each row of the image."""
    count, tiles, per_tile = parts.scores.shape
    rows = torch.arange(count * tiles * per_tile).reshape(count, tiles, per_tile)
    tile, ranks, links = torch.arange(tiles), torch.arange(per_tile), []
    starts = parts.windows[0, :, 0]
    for axis, step in enumerate((1, across)):
        after, before = (tile + step).clamp(max=tiles - 1), (tile - step).clamp(min=0)
        is_pair = (after - tile == step) & (starts[after, 1 - axis] == starts[:, 1 - axis])
        a, b = parts.at(np.s_[:, :, :, None]), parts.at(np.s_[:, after, None])
        table = seams.affinity(a, b, axis) * is_pair[:, None, None]
        of_a, of_b = table.argmax(dim=3), table.argmax(dim=2)
        forward = (table.amax(dim=3) > 0) & (of_b.gather(2, of_a) == ranks)
        backward = (table.amax(dim=2) > 0) & (of_a.gather(2, of_b) == ranks)
        backward = backward[:, before] & (tile - before == step)[:, None]
        links.append(rows[:, after].gather(2, of_a).where(forward, rows))
        links.append(rows.gather(2, of_b)[:, before].where(backward, rows))
    return torch.stack(links, dim=3)


def _has_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).amin(dim=-1) > 0


def _best_first(boxes: Tensor, scores: Tensor, labels: Tensor, count: int) -> tuple[Tensor, ...]:
    """`Padded` detections of `count` rows. `scores` may have further zeros."""
    scores, places = (table[..., 0] for table in best_rows(scores[..., None], count))
    places, real = places.clamp(max=labels.shape[1] - 1), scores > 0
    boxes = boxes.gather(1, places[..., None].expand(-1, -1, 4)) * real[..., None]
    return boxes, scores, labels.gather(1, places).where(real, PADDING_LABEL)


def example_images(framing: Framing) -> tuple[Tensor, Sequence[Any]]:
    """An input to trace with, and its free dimensions."""
    height, width = framing.tile_size if framing.tiled and framing.tile_size else framing.size
    free = torch.export.Dim.DYNAMIC
    return torch.zeros(2, 3, 2 * height + 1, 2 * width + 3), (free, None, free, free)
