"""Detecting in a large image tile by tile, and merging the boxes across the seams."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms

from fusedet.data.images import DecodedImage, from_memory
from fusedet.data.loading.framing import Framing
from fusedet.data.loading.render import IMAGENET_MEAN
from fusedet.data.scaling import Raster
from fusedet.deploy import seams
from fusedet.deploy.inputs import shrunk_on_device
from fusedet.deploy.overlap import batched
from fusedet.detection.postprocess import ClassAgnosticNMS, Postprocess
from fusedet.detection.structures import Detections, Size
from fusedet.errors import UserError

BORDER_COLOUR = tuple(round(255 * mean) for mean in IMAGENET_MEAN)

_TILES_AT_ONCE = 8
_PAIRS_AT_ONCE = 2**18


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
    crops = (crop_tile(image, window, framing.size) for window in windows)
    found = [own for batch in batched(crops, _TILES_AT_ONCE) for own in detect(batch)]
    return found[0] if len(found) == 1 else merge_tiles(found, windows, image.size, postprocess)


def tile_windows(image_size: Size, tile_size: Size) -> Tensor:
    """The corners [T, 4] of evenly spread tiles that cover an image."""

    def starts(length: int, side: int) -> list[int]:
        steps = max(0, math.ceil((length - side) / (side * (1 - seams.OVERLAP))))
        return [step * (length - side) // max(1, steps) for step in range(steps + 1)]

    height, width = tile_size
    corners = itertools.product(*map(starts, image_size, tile_size))
    return torch.tensor([(x, y, x + width, y + height) for y, x in corners], dtype=torch.float64)


def merge_tiles(
    found: Sequence[Detections], windows: Tensor, image_size: Size, postprocess: Postprocess
) -> Detections:
    """Merge each tile's detections, which are in its own pixels, into the image's."""
    whole = windows.new_tensor([0, 0, *image_size[::-1]])
    counts = torch.tensor([len(own.scores) for own in found])
    boxes, scores, labels = map(torch.cat, zip(*found, strict=True))
    parts = seams.placed(boxes, scores, labels, windows.repeat_interleave(counts, dim=0), whole)
    rows = torch.arange(len(scores)).split(counts.tolist())
    neighbours = torch.arange(len(scores))[:, None].repeat(1, 4)
    for first, second, axis in _adjacent_tiles(windows):
        i, j = _partners(parts, rows[first], rows[second], axis)
        neighbours[i, 2 + axis], neighbours[j, axis] = j, i
    boxes, scores = seams.joined(parts, neighbours, rounds=None)
    kept = scores.nonzero()[:, 0]
    groups = labels * (not isinstance(postprocess, ClassAgnosticNMS))
    kept = kept[batched_nms(boxes[kept], scores[kept].double(), groups[kept], postprocess.nms_iou)]
    return Detections(boxes[kept], scores[kept], labels[kept])


def _adjacent_tiles(windows: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each tile with the one to its right (axis 0), and with the one below it (axis 1)."""
    columns = int((windows[:, 1] == 0).sum())
    for tile in range(len(windows)):
        if (tile + 1) % columns:
            yield tile, tile + 1, 0
        if tile + columns < len(windows):
            yield tile, tile + columns, 1


def _partners(parts: seams.Parts, a: Tensor, b: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The rows among `a` and `b` that are each other's best match, in bounded memory."""
    if len(a) and len(b):
        edge, start = parts.windows[a[0], 2 + axis], parts.windows[b[0], axis]
        a, b = a[parts.boxes[a, 2 + axis] > start], b[parts.boxes[b, axis] < edge]
    if not (len(a) and len(b)):
        return a[:0], b[:0]
    others, rows = parts.at(b), []
    highest, choice_of_b = parts.boxes.new_zeros(len(b)), torch.full_like(b, -1)
    for some in a.split(math.ceil(_PAIRS_AT_ONCE / len(b))):
        table = seams.affinity(parts.at(some[:, None]), others, axis)
        rows.append(table.argmax(dim=1))
        values, places = table.max(dim=0)
        choice_of_b = some[places].where(values > highest, choice_of_b)
        highest = highest.maximum(values)
    choice_of_a = torch.cat(rows)
    mutual = choice_of_b[choice_of_a] == a
    return a[mutual], b[choice_of_a[mutual]]


def crop_tile(image: DecodedImage, window: Tensor, network_size: Size) -> DecodedImage:
    """A tile as if it were an image of its own. Beyond the image it has the border's colour."""
    zoom = torch.tensor(image.pixels.shape[1::-1]) / window.new_tensor(image.size[::-1])
    x0, y0, x1, y1 = (window * zoom.repeat(2)).round().int().tolist()
    part, shape = image.pixels[y0:y1, x0:x1], (y1 - y0, x1 - x0, 3)
    tile: Any
    if isinstance(part, Tensor):
        tile = part.new_tensor(BORDER_COLOUR).expand(shape).clone()
    else:
        tile = np.full(shape, BORDER_COLOUR, np.uint8)
    tile[: part.shape[0], : part.shape[1]] = part
    if isinstance(tile, Tensor):
        pixels = shrunk_on_device(tile, network_size).pixels
    else:
        pixels = from_memory(Raster.of(tile), network_size).pixels
    width, height = (window[2:] - window[:2]).int().tolist()
    return DecodedImage(pixels, (height, width))
