"""The raw `fusedet::` operators: their schemas, and their results' shapes for tracing.

csrc/kernels/ says what each computes. Activations must be dense and channels-last, and none of
these operators has a gradient of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusedet.ops.convolution import Convolution
from fusedet.ops.tensors import math_dtype, values_per_channel

ShapeRule = TypeVar("ShapeRule", bound=Callable[..., Any])

kernels = torch.ops.fusedet
SCHEMAS: dict[str, str] = {}


def _operator(schema: str) -> Callable[[ShapeRule], ShapeRule]:
    """Defines the operator that has the decorated shape rule's name."""

    def define(rule: ShapeRule) -> ShapeRule:
        name = rule.__name__
        SCHEMAS[name] = schema
        tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
        torch.library.define(f"fusedet::{name}", schema, tags=tags)
        torch.library.register_fake(f"fusedet::{name}", rule)
        return rule

    return define


def _image_like(like: Tensor, shape: Sequence[int]) -> Tensor:
    _, channels, height, width = shape
    strides = (channels * height * width, 1, channels * width, channels)
    return like.new_empty_strided(shape, strides)


def _per_channel_pair(x: Tensor) -> Tensor:
    return x.new_empty((2, x.shape[1]), dtype=math_dtype(x.dtype))


@_operator(
    "(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, float momentum, float eps)"
    " -> Tensor"
)
def batch_norm_stats(x: Tensor, *_: Any) -> Tensor:
    return _per_channel_pair(x)


@_operator(
    "(Tensor x, Tensor stats, Tensor? weight, Tensor? bias, Tensor? residual,"
    " Tensor? residual_stats, Tensor? residual_weight, Tensor? residual_bias, int act,"
    " bool with_mask) -> (Tensor, Tensor)"
)
def batch_norm_apply(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    with_mask = others[-1]
    mask_shape = (values_per_channel(x.shape), (x.shape[1] + 7) // 8) if with_mask else (0,)
    return torch.empty_like(x), x.new_empty(mask_shape, dtype=torch.uint8)


@_operator("(Tensor dy, Tensor? mask, Tensor x, Tensor stats) -> Tensor")
def batch_norm_grad_sums(dy: Tensor, *_: Any) -> Tensor:
    return _per_channel_pair(dy)


@_operator(
    "(Tensor dy, Tensor? mask, Tensor x, Tensor stats, Tensor? weight, Tensor? sums,"
    " SymInt count, bool with_residual) -> (Tensor, Tensor)"
)
def batch_norm_grad_input(
    dy: Tensor, mask: Tensor | None, x: Tensor, *others: Any
) -> tuple[Tensor, Tensor]:
    with_residual = others[-1]
    return torch.empty_like(x), torch.empty_like(x) if with_residual else x.new_empty(0)


@_operator("(Tensor(a!) dx, Tensor dy, Tensor mask) -> ()")
def add_masked_grad_(*_: Any) -> None:
    return None


_GEOMETRY = "int[] stride, int[] padding, int[] dilation"


@_operator(f"(Tensor x, Tensor filter, Tensor? bias, {_GEOMETRY}) -> Tensor")
def depthwise_forward(x: Tensor, filter_: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    convolution = Convolution._make((*geometry, x.shape[1]))
    return _image_like(x, convolution.output_shape("filter", x.shape, filter_))


@_operator(f"(Tensor dy, Tensor filter, SymInt[] input_size, {_GEOMETRY}) -> Tensor")
def depthwise_grad_input(dy: Tensor, filter_: Tensor, input_size: Sequence[int], *_: Any) -> Tensor:
    return _image_like(dy, input_size)


@_operator(f"(Tensor dy, Tensor x, SymInt[] filter_size, {_GEOMETRY}) -> Tensor")
def depthwise_grad_filter(dy: Tensor, x: Tensor, filter_size: Sequence[int], *_: Any) -> Tensor:
    return dy.new_empty(filter_size)


@_operator("(Tensor x, int levels, bool maximum) -> (Tensor, Tensor)")
def spp_forward(x: Tensor, levels: int, maximum: bool) -> tuple[Tensor, Tensor]:
    batch, channels, bins = x.shape[0], x.shape[1], (4**levels - 1) // 3
    argmax = x.new_empty((batch, bins, channels) if maximum else (0,), dtype=torch.int32)
    return x.new_empty(batch, channels * bins), argmax


@_operator("(Tensor dy, Tensor? argmax, SymInt[] input_size, int levels) -> Tensor")
def spp_backward(dy: Tensor, argmax: Tensor | None, input_size: Sequence[int], *_: Any) -> Tensor:
    return _image_like(dy, input_size)
