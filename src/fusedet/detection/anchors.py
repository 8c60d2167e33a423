"""Anchors: which shapes each level has, and where they lie."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor

from fusedet.detection.structures import Size
from fusedet.settings import Positive, Settings

Shapes = list[tuple[float, float]]
"""The (width, height) of each anchor in one cell, in pixels."""


class AnchorSpec(Settings):
    """SSD's anchor shapes.

    Level i has squares of side `scales[i]` and `sqrt(scales[i] * scales[i + 1])`, and the first
    one stretched both ways by each of `ratios[i]`.
    """

    scales: tuple[Positive, ...] = (21, 45, 99, 153, 207, 261, 315)
    ratios: tuple[tuple[Positive, ...], ...] = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))
    reference_size: PositiveInt = 300
    """The image side at which `scales` are in pixels."""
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

    def shapes(self, levels: int, image_size: Size) -> list[Shapes]:
        """The shapes of the first `levels` levels."""
        if self.fitted is not None:
            if len(self.fitted) != levels or not all(self.fitted):
                raise ValueError(
                    f"fitted must have shapes for each of the neck's {levels} levels. "
                    "Set it to null."
                )
            return [list(cell) for cell in self.fitted]
        if levels > len(self.ratios):
            raise ValueError(
                f"the neck gives {levels} levels, but ratios describes {len(self.ratios)}. "
                "Add scales and ratios, or shorten the neck."
            )
        # The first level's stride is the same at any image size, so its scale stays. The last
        # scale has to span the image, so it follows in full.
        growth = math.sqrt(image_size[0] * image_size[1]) / self.reference_size
        scales = [s * growth ** (i / len(self.ratios)) for i, s in enumerate(self.scales)]
        shapes = []
        for scale, next_scale, ratios in zip(
            scales[:levels], scales[1:], self.ratios, strict=False
        ):
            between = math.sqrt(scale * next_scale)
            cell = [(scale, scale), (between, between)]
            for ratio in ratios:
                long, short = scale * math.sqrt(ratio), scale / math.sqrt(ratio)
                cell += [(long, short), (short, long)]
            shapes.append(cell[:1] if self.one_per_cell else cell)
        return shapes


def tile_anchors(
    shapes: Sequence[Shapes],
    map_sizes: Sequence[Size],
    strides: Sequence[int | None],
    image_size: Size,
) -> Tensor:
    """Centre-size anchors [A, 4], ordered by level, row, column and shape."""
    height, width = image_size
    levels = []
    for cell, (rows, columns), stride in zip(shapes, map_sizes, strides, strict=True):
        anchors = torch.empty(rows, columns, len(cell), 4, dtype=torch.float32)
        anchors[..., 0] = (torch.arange(columns)[:, None] + 0.5) * (stride or width / columns)
        anchors[..., 1] = (torch.arange(rows)[:, None, None] + 0.5) * (stride or height / rows)
        anchors[..., 2:] = torch.tensor(cell)
        levels.append(anchors.flatten(0, 2))
    return torch.cat(levels).minimum(torch.tensor([width, height, width, height]))
