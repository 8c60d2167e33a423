"""Anchor generation: each level's anchor shapes, and their tiling over the feature maps."""

import math
from collections.abc import Sequence
from typing import Literal, Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor

from fusedet.detection.structures import Size
from fusedet.errors import SettingError
from fusedet.settings import Positive, Settings

Shapes = list[tuple[float, float]]
"""The (width, height) of each anchor in one cell, in pixels."""

AnchorLayout = Literal["ssd", "retinanet"]

_SIZES_PER_OCTAVE = 3
_ROUNDS = 30
# With fewer boxes, a level's shapes would overfit them.
_MIN_BOXES_PER_SHAPE = 3


class AnchorSpec(Settings):
    """SSD's anchor shapes, or RetinaNet's.

    Entry i has squares of side `scales[i]` and `sqrt(scales[i] * scales[i + 1])`, and the first
    one stretched both ways by each of `ratios[i]`.

    In RetinaNet's `layout` it has three sides from `scales[i]` toward `scales[i + 1]`, each square
    and stretched both ways. They are the same at any image size, and lie on the cells' corners.
    """

    layout: AnchorLayout = "ssd"
    scales: tuple[Positive, ...] = (21, 45, 99, 153, 207, 261, 315)
    ratios: tuple[tuple[Positive, ...], ...] = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))
    reference_size: PositiveInt = 300
    """The image side at which `scales` are in pixels."""
    first_stride: PositiveInt | None = None
    """The stride of entry 0, which doubles with each entry. None gives level i entry i."""
    one_per_cell: bool = False
    """Keeps only the first square, for a loss that needs a point rather than a shape."""
    fit: bool = False
    """Asks training to fit the shapes to its boxes, and to store them under `fitted`."""
    fitted: tuple[tuple[tuple[Positive, Positive], ...], ...] | None = None

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not self.ratios or len(self.scales) != len(self.ratios) + 1:
            raise ValueError(
                f"scales needs one entry more than the {len(self.ratios)} of ratios, "
                f"got {len(self.scales)}"
            )
        return self

    def shapes(
        self, levels: int, image_size: Size, strides: Sequence[int | None] = ()
    ) -> list[Shapes]:
        """The anchor shapes of each of `levels` levels, which have these `strides`."""
        if self.fitted is not None:
            if len(self.fitted) != levels or not all(self.fitted):
                raise SettingError(
                    f"fitted must have shapes for each of the neck's {levels} levels. "
                    "Set it to null."
                )
            return [list(cell) for cell in self.fitted]
        entries, last = self._entries(strides or [None] * levels), len(self.ratios)
        if sum(entry >= 0 for entry in entries) > last:
            raise SettingError(
                f"the neck gives {levels} levels, but ratios describes {last}. "
                "Add scales and ratios, or shorten the neck."
            )
        # The first entry's stride is the same at any image size, so its scale stays. The last
        # scale has to span the image, so it follows in full.
        growth = math.sqrt(image_size[0] * image_size[1]) / self.reference_size
        if self.layout == "retinanet":
            growth = 1
        scales = [s * growth ** (i / last) for i, s in enumerate(self.scales)]
        shapes = []
        for entry in entries:
            # A level finer than entry 0 halves its scale with each halving of the stride.
            scale, next_scale = (
                scales[0] * 2.0**i if i < 0 else scales[min(i, last)] for i in (entry, entry + 1)
            )
            ratios = self.ratios[min(max(entry, 0), last - 1)]
            cell = _CELLS[self.layout](scale, next_scale, ratios)
            shapes.append([(scale, scale)] if self.one_per_cell else cell)
        return shapes

    def _entries(self, strides: Sequence[int | None]) -> list[int]:
        """Each level's index in `scales`. Without a larger stride, it follows the one before."""
        entries: list[int] = []
        for stride in strides:
            entry = entries[-1] + 1 if entries else 0
            if stride and self.first_stride:
                by_stride = round(math.log2(stride / self.first_stride))
                entry = max(entry, by_stride) if entries else by_stride
            entries.append(entry)
        return entries


def _ssd_cell(scale: float, next_scale: float, ratios: Sequence[float]) -> Shapes:
    between = math.sqrt(scale * next_scale)
    cell = [(scale, scale), (between, between)]
    for ratio in ratios:
        long, short = scale * math.sqrt(ratio), scale / math.sqrt(ratio)
        cell += [(long, short), (short, long)]
    return cell


def _retinanet_cell(scale: float, next_scale: float, ratios: Sequence[float]) -> Shapes:
    """The widest shapes first. Sides are rounded as torchvision's weights have learned them."""

    def even(length: float) -> float:
        return 2.0 * max(1, round(length / 2))

    steps = [step / _SIZES_PER_OCTAVE for step in range(_SIZES_PER_OCTAVE)]
    sides = [int(scale * (next_scale / scale) ** step) for step in steps]
    aspects = sorted([1, *ratios, *(1 / ratio for ratio in ratios)], reverse=True)
    return [(even(side * a**0.5), even(side / a**0.5)) for a in aspects for side in sides]


_CELLS = {"ssd": _ssd_cell, "retinanet": _retinanet_cell}


def tile_anchors(
    shapes: Sequence[Shapes],
    map_sizes: Sequence[Size],
    strides: Sequence[int | None],
    image_size: Size,
    layout: AnchorLayout = "ssd",
) -> Tensor:
    """Centre-size anchors [A, 4], ordered by level, row, column and shape.

    SSD's lie on the cells' centres, and are no larger than the image. RetinaNet's lie on their top
    left corners, a whole number of pixels apart.
    """
    height, width = image_size
    levels = []
    for cell, (rows, columns), stride in zip(shapes, map_sizes, strides, strict=True):
        anchors = torch.empty(rows, columns, len(cell), 4, dtype=torch.float32)
        anchors[..., 0] = _centres(columns, width, stride, layout)[:, None]
        anchors[..., 1] = _centres(rows, height, stride, layout)[:, None, None]
        anchors[..., 2:] = torch.tensor(cell)
        levels.append(anchors.flatten(0, 2))
    anchors = torch.cat(levels)
    return anchors.minimum(torch.tensor([width, height] * 2)) if layout == "ssd" else anchors


def _centres(cells: int, length: int, stride: int | None, layout: AnchorLayout) -> Tensor:
    if layout == "ssd":
        return (torch.arange(cells) + 0.5) * (stride or length / cells)
    return torch.arange(cells) * (stride or length // cells)


def fit_shapes(shapes: Sequence[Shapes], sizes: Tensor) -> list[Shapes]:
    """Fit each level's anchor shapes by k-means to the box sizes [M, 2] (w, h) of its scale.

    Boxes stay with the level whose anchors suit them now. Sorting all clusters by area would put
    small shapes on coarse levels, whose cells are too far apart for them.
    """
    suitability = [shape_iou(sizes, torch.tensor(cell)).amax(dim=1) for cell in shapes]
    level_of = torch.stack(suitability).argmax(dim=0)
    return [_fit_level(cell, sizes[level_of == level]) for level, cell in enumerate(shapes)]


def shape_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU [M, K] of (width, height) pairs [M, 2] and [K, 2] about one centre."""
    shared = torch.minimum(a[:, None], b).prod(dim=2)
    return shared / (a.prod(dim=1)[:, None] + b.prod(dim=1) - shared)


def _fit_level(cell: Shapes, sizes: Tensor) -> Shapes:
    """Run k-means under IoU, starting from boxes evenly spread by area, so it needs no seed."""
    if len(sizes) < _MIN_BOXES_PER_SHAPE * len(cell):
        return cell
    by_area = sizes[sizes.prod(dim=1).argsort(stable=True)]
    centres = by_area[((torch.arange(len(cell)) + 0.5) / len(cell) * len(sizes)).long()]
    for _ in range(_ROUNDS):
        nearest = shape_iou(sizes, centres).argmax(dim=1)
        for index in nearest.unique():
            centres[index] = sizes[nearest == index].log().mean(dim=0).exp()
    before, after = (shape_iou(sizes, c).amax(dim=1).mean() for c in (torch.tensor(cell), centres))
    if after <= before:
        return cell
    return [(round(width, 1), round(height, 1)) for width, height in centres.tolist()]
