"""Layouts, dtypes and argument checks that the operators share."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn import Parameter

from fusedet.ops.fixed_weights import active_cache, cached_for_filter

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Pair = tuple[int, int]


def math_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that the kernels compute in for inputs of `dtype`: float32 or float64."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def values_per_channel(shape: Sequence[int]) -> int:
    return shape[0] * math.prod(shape[2:])


def channels_last(x: Tensor) -> Tensor:
    """Make `x` dense with dimension 1 innermost, without a copy if it already is."""
    if x.dim() == 4:
        # Under torch.compile in torch 2.11, a no-op `contiguous` inside an autograd function loses
        # the gradient.
        layout = torch.channels_last
        return x if x.is_contiguous(memory_format=layout) else x.contiguous(memory_format=layout)
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def in_layout_of(x: Tensor, y: Tensor) -> Tensor:
    """Make channels-last `y` contiguous if the input `x` was, so that `.view()` still works."""
    return y.contiguous() if x.stride(1) != 1 and x.shape[1] > 1 and x.is_contiguous() else y


def kernel_family(x: Tensor) -> str:
    """The device type whose kernels will run. Tests patch it to run CUDA's on the host."""
    return x.device.type


def autocast_enabled(x: Tensor) -> bool:
    return x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)


def convolution_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a convolution casts `x` to: autocast's if that is on, except for float64."""
    if autocast_enabled(x) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def autocast_filter(filter_: Tensor) -> Tensor:
    """Cast a filter as autocast would. Under `FixedWeights`, the CPU caches the result."""
    dtype = convolution_dtype(filter_)
    if dtype != filter_.dtype and filter_.device.type == "cpu" and not torch.is_grad_enabled():
        return cached_for_filter(filter_, (), partial(filter_.to, dtype), kind=dtype)
    return filter_.to(dtype)


def widened(tensor: Tensor) -> Tensor:
    """Cast a weight to `math_dtype`. Under `FixedWeights` the result is cached, and fixed too."""
    if tensor.dtype == (dtype := math_dtype(tensor.dtype)):
        return tensor
    if active_cache() is None or torch.is_grad_enabled() or not isinstance(tensor, Parameter):
        return tensor.to(dtype)
    return cached_for_filter(tensor, (), lambda: Parameter(tensor.to(dtype), False), kind=dtype)


def needs_backward(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def needs_derivative(*tensors: Tensor | None) -> bool:
    """Whether reverse-mode or forward-mode autograd tracks any of these tensors."""
    return needs_backward(*tensors) or any(
        t is not None and unpack_dual(t).tangent is not None for t in tensors
    )


def check_input(name: str, x: Tensor, ranks: Sequence[int]) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dim() not in ranks:
        expected = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else ranks[0]
        raise ValueError(f"{name} must have rank {expected}, got shape {list(x.shape)}")
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}")


def check_images(name: str, x: Tensor) -> None:
    check_input(name, x, ranks=(4,))
    if x.shape[2] == 0 or x.shape[3] == 0:
        raise ValueError(f"{name} must have at least one pixel, got shape {list(x.shape)}")


def check_tensor(
    name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")


def as_pair(name: str, value: int | Sequence[int], minimum: int) -> Pair:
    """Validate a setting of one number or two, and return it as (height, width)."""
    pair = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    if len(pair) != 2 or not all(isinstance(side, int) and side >= minimum for side in pair):
        raise ValueError(f"{name} must be one or two integers of at least {minimum}, got {value!r}")
    return pair
