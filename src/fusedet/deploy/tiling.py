"""Detecting in a large image tile by tile, and merging the boxes across the seams."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import batched_nms

from fusedet.data.images import DecodedImage, from_memory
from fusedet.data.loading.framing import Framing
from fusedet.data.loading.render import IMAGENET_MEAN
from fusedet.detection.boxes import intersection, iou
from fusedet.detection.postprocess import ClassAgnosticNMS, Postprocess
from fusedet.detection.structures import Detections, Size
from fusedet.errors import UserError

# Shares of a tile's side: what neighbours have in common, and how near an edge counts as on it.
_OVERLAP, _EDGE = 0.25, 0.02
_SAME_OBJECT = 0.5
_TILES_AT_ONCE = 8
_BORDER_COLOUR = tuple(round(255 * mean) for mean in IMAGENET_MEAN)


def check_tiling(model: Any, framing: Framing, key: str = "tile") -> None:
    """Refuse tiles for a model that gives no boxes to merge."""
    if framing.tiled and model.task != "detect":
        raise UserError(f"{key}=true is for detectors, but this model is a classifier. Remove it.")


def with_tiles(model: Any, framing: Framing, tile: bool) -> Framing:
    """The model's framing with tiles turned on or off."""
    if not isinstance(tile, bool):
        raise UserError(f"tile={tile!r}: it must be True, False or None.")
    check_tiling(model, framing := replace(framing, tiled=tile))
    return framing


def stored_tiles(data: Mapping[str, Any]) -> tuple[bool, Size | None]:
    """A framing's `tiled` and `tile_size`, from the `data` section of a stored config."""
    size = data.get("tile_size")
    sides = (size, size) if isinstance(size, int) else size and (size[0], size[1])
    return bool(data.get("tile")), sides


def detect_in_tiles(
    detect: Callable[[Sequence[DecodedImage]], list[Any]],
    image: DecodedImage,
    framing: Framing,
    postprocess: Postprocess,
) -> Detections:
    """Find an image's objects with `detect`, which takes batches of tiles as images."""
    windows = tile_windows(image.size, framing.view_of(image.size))
    pending, found = (crop_tile(image, window, framing.size) for window in windows), []
    while crops := list(itertools.islice(pending, _TILES_AT_ONCE)):
        found += detect(crops)
    return found[0] if len(found) == 1 else merge_tiles(found, windows, image.size, postprocess)


def tile_windows(image_size: Size, tile_size: Size) -> Tensor:
    """The corners [T, 4] of evenly spread tiles that cover an image."""

    def starts(length: int, side: int) -> list[int]:
        steps = max(0, math.ceil((length - side) / (side * (1 - _OVERLAP))))
        return [round(step * (length - side) / max(1, steps)) for step in range(steps + 1)]

    height, width = tile_size
    corners = itertools.product(*map(starts, image_size, tile_size))
    return torch.tensor([(x, y, x + width, y + height) for y, x in corners], dtype=torch.float64)


def merge_tiles(
    found: Sequence[Detections], windows: Tensor, image_size: Size, postprocess: Postprocess
) -> Detections:
    """Merge each tile's detections, which are in its own pixels, into the image's.

    Boxes of two tiles show one object if they agree in the region that both tiles see. Each side
    of that object comes from the best box that does not end at its tile's edge there.
    """
    whole = windows.new_tensor([0, 0, *image_size[::-1]])
    tiles = torch.arange(len(found)).repeat_interleave(torch.tensor([len(f.scores) for f in found]))
    boxes, scores, labels = map(torch.cat, zip(*found, strict=True))
    boxes = _clipped(boxes + windows[tiles, :2].repeat(1, 2), whole)
    sides = (windows[0, 2:] - windows[0, :2]).repeat(2)
    is_seam = _clipped(windows, whole) != whole
    cut = is_seam[tiles] & ((boxes - windows[tiles]).abs() < _EDGE * sides)
    extents = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    # The next tile sees all of such a sliver, and what lies beyond it.
    sliver = (cut & (extents < (_OVERLAP - 2 * _EDGE) * sides)).any(dim=1)
    order = scores.argsort(descending=True, stable=True)
    order = order[(~sliver & (extents > 0).all(dim=1))[order]]
    boxes, scores, labels, tiles, cut = (c[order] for c in (boxes, scores, labels, tiles, cut))

    count = len(scores)
    best = _first_of_component(count, list(_same_objects(boxes, labels, tiles, windows)))
    # A cut side ranks below every whole one, and among cut ones the outermost is the first.
    outward = boxes * boxes.new_tensor([1, 1, -1, -1])
    ranks = torch.where(cut, count + outward.argsort(dim=0).argsort(dim=0), _column(count))
    members = best[:, None].expand(-1, 4)
    chosen = ranks == ranks.scatter_reduce(0, members, ranks, "amin").gather(0, members)
    boxes = torch.zeros_like(boxes).index_add(0, best, boxes * chosen)
    kept = (boxes[:, 2:] > boxes[:, :2]).all(dim=1).nonzero()[:, 0]
    groups = labels * (not isinstance(postprocess, ClassAgnosticNMS))
    kept = kept[batched_nms(boxes[kept], scores[kept].double(), groups[kept], postprocess.nms_iou)]
    return Detections(boxes[kept], scores[kept], labels[kept])


def _same_objects(
    boxes: Tensor, labels: Tensor, tiles: Tensor, windows: Tensor
) -> Iterator[Tensor]:
    """Pairs [P, 2] of rows from two tiles that are each other's first match."""
    rows = [(tiles == tile).nonzero()[:, 0] for tile in range(len(windows))]
    for one, other in intersection(windows[:, None], windows).triu(diagonal=1).nonzero().tolist():
        a, b = rows[one], rows[other]
        if len(a) and len(b):
            shared = _clipped(windows[one], windows[other])
            overlap = iou(_clipped(boxes[a], shared)[:, None], _clipped(boxes[b], shared))
            match = (overlap > _SAME_OBJECT) & (labels[a, None] == labels[b])
            i, j = (match & (match.cumsum(0) == 1) & (match.cumsum(1) == 1)).nonzero().T
            yield torch.stack((a[i], b[j]), dim=1)


def _first_of_component(count: int, pairs: Sequence[Tensor]) -> Tensor:
    """For each row, the first row that a chain of pairs joins it to."""
    first = torch.arange(count)
    links = torch.cat([_column(0).expand(0, 2), *pairs])
    while (first[links[:, 0]] != first[links[:, 1]]).any():
        first = first.scatter_reduce(0, links.flatten(), first[links.flip(1).flatten()], "amin")
    return first


def _column(count: int) -> Tensor:
    return torch.arange(count)[:, None]


def _clipped(boxes: Tensor, window: Tensor) -> Tensor:
    return boxes.clamp(window[:2].repeat(2), window[2:].repeat(2))


def crop_tile(image: DecodedImage, window: Tensor, network_size: Size) -> DecodedImage:
    """A tile as if it were an image of its own. Beyond the image it has the border's colour."""
    zoom = torch.tensor(image.pixels.shape[1::-1]) / window.new_tensor(image.size[::-1])
    x0, y0, x1, y1 = (window * zoom.repeat(2)).round().int().tolist()
    tile = Image.new("RGB", (x1 - x0, y1 - y0), _BORDER_COLOUR)
    tile.paste(Image.fromarray(image.pixels[y0:y1, x0:x1]))
    width, height = (window[2:] - window[:2]).int().tolist()
    return DecodedImage(from_memory(tile, network_size).pixels, (height, width))
