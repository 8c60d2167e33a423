"""Which of the CPU's methods runs a convolution."""

import functools
from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._convolution import winograd
from fusedet.ops._convolution.convolution import Convolution
from fusedet.ops._convolution.method import Method
from fusedet.ops.schemas import kernels

# Past this stride, padding or dilation, most of what implicit GEMM stages would be waste.
_MAX_SETTING = 8


class Core(IntEnum):
    """The instructions that multiply bfloat16, as in the kernels' `Core`."""

    PORTABLE = 0
    DOT_PRODUCTS = 1
    TILES = 2


@functools.cache
def core() -> Core:
    """The core of the CPU's kernels, which must be loaded."""
    return Core(int(kernels.implicit_gemm_core(torch.empty(0, device="cpu"))))


@torch.compiler.assume_constant_result
def _has_tiles() -> bool:
    return core() == Core.TILES


def method_for(
    convolution: Convolution, like: Tensor, shape: Sequence[int], filter_: Tensor
) -> Method | None:
    """The method for an input of `shape` and of `like`'s kind. None leaves it to `direct`."""
    dtype = tensors.convolution_dtype(like)
    empty = 0 in shape or filter_.numel() == 0
    if tensors.kernel_family(like) != "cpu" or dtype == torch.float16 or empty:
        return None
    in_bfloat16 = dtype == torch.bfloat16
    # AMX multiplies faster than Winograd transforms.
    on_tiles = in_bfloat16 and _has_tiles()
    if winograd.fits(convolution, shape, filter_, in_bfloat16) and not on_tiles:
        return winograd.METHOD
    geometry = convolution[:3]
    if in_bfloat16 and convolution.groups == 1 and max(map(max, geometry)) <= _MAX_SETTING:
        return Method("implicit_gemm", geometry)
    return None


def filter_for(method: Method | None, filter_: Tensor) -> Tensor:
    """The filter in the type that `method` takes. Under autocast, a method needs no copy."""
    if method is None:
        return tensors.autocast_filter(filter_)
    return filter_.to(tensors.math_dtype(filter_.dtype))
