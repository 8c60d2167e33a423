"""Spatial pyramid pooling."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet.errors import SettingError
from fusedet.ops import tensors
from fusedet.ops.first_order import first_order_only
from fusedet.ops.schemas import kernels
from fusedet.ops.switch import use_kernels

MAX_PYRAMID_HEIGHT = 12


def spp(x: Tensor, pyramid_height: int = 3, pooling_type: str = "max") -> Tensor:
    """Spatial pyramid pooling into 1, 4, 16, ... windows: [N, C * (4^pyramid_height - 1) / 3].

    Levels run from coarse to fine, each as (channel, row, column). An empty window gives 0.

    Args:
        x: The input [N, C, H, W].
        pyramid_height: The number of levels, from 1 to 12.
        pooling_type: "max" sends the gradient to the first maximum. "avg" ignores the padding.
    """
    tensors.check_images("x", x)
    check_settings(pyramid_height, pooling_type)
    maximum = pooling_type == "max"
    if use_kernels(x.device, "spp"):
        y: Tensor = _FusedSPP.apply(tensors.channels_last(x), pyramid_height, maximum)
        return y
    levels = [_reference_level(x, 2**level, maximum).flatten(1) for level in range(pyramid_height)]
    return torch.cat(levels, dim=1)


def check_settings(pyramid_height: int, pooling_type: str) -> None:
    if not (isinstance(pyramid_height, int) and 1 <= pyramid_height <= MAX_PYRAMID_HEIGHT):
        raise SettingError(
            f"pyramid_height must be an integer from 1 to {MAX_PYRAMID_HEIGHT}, "
            f"got {pyramid_height!r}"
        )
    if pooling_type not in ("max", "avg"):
        raise SettingError(f"pooling_type must be 'max' or 'avg', got {pooling_type!r}")


class Windows(NamedTuple):
    """`number` windows of `size` that cover a side with padding `before` and `after` it."""

    side: int
    number: int
    size: int
    before: int
    after: int

    def real_pixels(self, device: torch.device) -> Tensor:
        edges = torch.arange(self.number + 1, device=device) * self.size - self.before
        return edges.clamp(0, self.side).diff()


def windows(side: int, number: int) -> Windows:
    """Split a side into `number` equal windows, with the padding shared between both ends."""
    size = (side + number - 1) // number
    spare = size * number - side
    return Windows(side, number, size, (spare + 1) // 2, spare // 2)


def _reference_level(x: Tensor, bins: int, maximum: bool) -> Tensor:
    rows, columns = windows(x.shape[2], bins), windows(x.shape[3], bins)
    size, padding = (rows.size, columns.size), (rows.before, columns.before)
    if 2 * rows.before <= rows.size and 2 * columns.before <= columns.size:
        if maximum:
            return F.max_pool2d(x, size, size, padding)
        return F.avg_pool2d(x, size, size, padding, count_include_pad=False)
    # PyTorch's pools refuse this much padding.
    margins = (columns.before, columns.after, rows.before, rows.after)
    pixels = rows.real_pixels(x.device)[:, None] * columns.real_pixels(x.device)
    if maximum:
        return F.max_pool2d(F.pad(x, margins, value=-torch.inf), size).where(pixels > 0, 0)
    padded = F.pad(x.to(tensors.math_dtype(x.dtype)), margins)
    return (F.avg_pool2d(padded, size, divisor_override=1) / pixels.clamp(min=1)).to(x.dtype)


class _FusedSPP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, levels: int, maximum: bool) -> Tensor:
        y: Tensor
        y, argmax = kernels.spp_forward(x, levels, maximum)
        ctx.save_for_backward(argmax if maximum else None)
        ctx.input_size, ctx.levels = x.shape, levels
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (argmax,) = ctx.saved_tensors
        return kernels.spp_backward(dy.contiguous(), argmax, ctx.input_size, ctx.levels), None, None
