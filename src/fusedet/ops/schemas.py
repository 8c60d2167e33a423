"""The declaration of every operator: its name, its dtypes, and its kernels' schemas and fakes.

The rest is found by the name. `use_kernels(device, NAME)` chooses the operator's backend,
`check_NAME` in `fusedet.selftest` is its self-test, and `NAME_cases` in `fusedet.bench.operators`,
if there is one, is its benchmark.

csrc/kernels/ says what each kernel computes. Kernels take dense, channels-last activations, and
have no autograd formula of their own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusedet.ops._convolution.geometry import Convolution
from fusedet.ops.tensors import FLOAT_DTYPES, math_dtype, values_per_channel

Fake = TypeVar("Fake", bound=Callable[..., Any])

kernels = torch.ops.fusedet


@dataclass(frozen=True)
class Operator:
    """A group of kernels that pass their self-test, or fall back to plain PyTorch, together.

    Args:
        name: The name in `use_kernels`, in warnings and in `fusedet doctor`.
        dtypes: The input dtypes that the self-test covers.
    """

    name: str
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES
    schemas: dict[str, str] = field(default_factory=dict, init=False)
    """Each kernel's schema. A kernel that several operators call is declared under one of them."""

    def kernel(self, schema: str) -> Callable[[Fake], Fake]:
        """Return a decorator that defines `kernels.F` from the function F, which becomes its fake.

        A fake returns empty tensors with the shapes and strides of the results, for tracing.
        """

        def define(fake: Fake) -> Fake:
            self.schemas[fake.__name__] = schema
            tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
            torch.library.define(f"fusedet::{fake.__name__}", schema, tags=tags)
            torch.library.register_fake(f"fusedet::{fake.__name__}", fake)
            return fake

        return define


def _image_like(like: Tensor, shape: Sequence[int]) -> Tensor:
    _, channels, height, width = shape
    strides = (channels * height * width, 1, channels * width, channels)
    return like.new_empty_strided(shape, strides)


def _mask_of(x: Tensor, wanted: bool, dtype: torch.dtype = torch.uint8) -> Tensor:
    """An empty mask for `x`, with one element for every eight channels of a pixel."""
    shape = (values_per_channel(x.shape), (x.shape[1] + 7) // 8) if wanted else (0,)
    return x.new_empty(shape, dtype=dtype)


def _per_channel_pair(x: Tensor) -> Tensor:
    return x.new_empty((2, x.shape[1]), dtype=math_dtype(x.dtype))


def _no_pair(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=math_dtype(x.dtype))


def _convolution_grads(x: Tensor, filter_: Tensor, needs: Sequence[bool]) -> tuple[Tensor, ...]:
    wanted = zip((x, filter_), needs, strict=True)
    return tuple(_image_like(t, t.shape) if asked else t.new_empty(0) for t, asked in wanted)


def _odd_pitch(size: int) -> int:
    """Round `size` up to an odd number of 16-value vectors, as `odd_pitch` in csrc does."""
    return (size + 15) // 32 * 32 + 16


def _panels(columns: int) -> tuple[int, int]:
    """The number and the width of `Panels` in csrc."""
    count = (columns + 63) // 64
    return count, (columns + 16 * count - 1) // (16 * count) * 16


_GEOMETRY = "int[] stride, int[] padding, int[] dilation"

# The self-test runs in this order, with the simplest operators first in case its time runs out.
_BATCH_NORM_ACT = Operator("batch_norm_act")


@_BATCH_NORM_ACT.kernel(
    "(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, float momentum, float eps)"
    " -> Tensor"
)
def batch_norm_stats(x: Tensor, *_: Any) -> Tensor:
    return _per_channel_pair(x)


@_BATCH_NORM_ACT.kernel(
    "(Tensor like, Tensor running_mean, Tensor running_var, float eps) -> Tensor"
)
def batch_norm_frozen_stats(like: Tensor, running_mean: Tensor, *_: Any) -> Tensor:
    return running_mean.new_empty(2, len(running_mean))


@_BATCH_NORM_ACT.kernel(
    "(Tensor x, Tensor stats, Tensor? weight, Tensor? bias, Tensor? residual,"
    " Tensor? residual_stats, Tensor? residual_weight, Tensor? residual_bias, int act,"
    " bool with_mask) -> (Tensor, Tensor)"
)
def batch_norm_apply(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), _mask_of(x, wanted=others[-1])


@_BATCH_NORM_ACT.kernel(
    "(Tensor dy, Tensor? mask, Tensor? x, Tensor? stats, bool with_masked) -> (Tensor, Tensor)"
)
def batch_norm_grad_sums(dy: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    with_masked = others[-1]
    return _per_channel_pair(dy), torch.empty_like(dy) if with_masked else dy.new_empty(0)


@_BATCH_NORM_ACT.kernel(
    "(Tensor dy, Tensor? mask, Tensor x, Tensor stats, Tensor? weight, Tensor? sums,"
    " SymInt count, bool with_residual) -> (Tensor, Tensor)"
)
def batch_norm_grad_input(
    dy: Tensor, mask: Tensor | None, x: Tensor, *others: Any
) -> tuple[Tensor, Tensor]:
    with_residual = others[-1]
    return torch.empty_like(x), torch.empty_like(x) if with_residual else x.new_empty(0)


_BASIC_BLOCK = Operator("basic_block")


@_BASIC_BLOCK.kernel("(Tensor(a!) dx, Tensor dy, Tensor mask) -> ()")
def add_masked_grad_(*_: Any) -> None:
    return None


@_BASIC_BLOCK.kernel(
    "(Tensor x, Tensor? expand, Tensor? expand_stats, Tensor? expand_weight, Tensor? expand_bias,"
    " Tensor filter, Tensor depthwise, Tensor? stats, Tensor? weight, Tensor? bias,"
    " Tensor project, Tensor project_stats, Tensor? project_weight, Tensor? project_bias,"
    " int hidden_act, int act, bool adds_input, int[] stride, int[] padding) -> Tensor"
)
def inverted_block(x: Tensor, *others: Any) -> Tensor:
    filter_, project_stats, geometry = others[4], others[10], (*others[-2:], (1, 1), 1)
    sides = Convolution._make(geometry).output_shape("filter", x.shape, filter_)[2:]
    return _image_like(x, (x.shape[0], project_stats.shape[1], *sides))


_CONV2D = Operator("conv2d")
_SOURCE = "Tensor x, Tensor? x_stats, Tensor? x_weight, Tensor? x_bias, int x_act, Tensor filter"
_FILTER = "(Tensor filter, Tensor? stats, Tensor? weight, bool for_bfloat16) -> Tensor"
_FORWARD = (
    f"{_SOURCE}, Tensor prepared, Tensor? stats, Tensor? weight, Tensor? bias, Tensor? residual,"
    " int act, bool with_stats, Tensor(a!)? running_mean, Tensor(b!)? running_var,"
    " float momentum, float eps"
)
_BACKWARD = (
    f"{_SOURCE}, Tensor dy, Tensor? mask, Tensor? y, Tensor? stats, Tensor? weight, Tensor? sums,"
    " SymInt count, Tensor? added, Tensor? added_mask, bool with_dx, bool with_dfilter"
)


@_CONV2D.kernel("(Tensor(a!) x, Tensor? bias, int act, bool with_mask) -> Tensor")
def bias_act_(x: Tensor, bias: Tensor | None, act: int, with_mask: bool) -> Tensor:
    return _mask_of(x, with_mask)


@_CONV2D.kernel(_FILTER)
def winograd_filter(filter_: Tensor, *_: Any) -> Tensor:
    outputs, inputs = filter_.shape[:2]
    panels, width = _panels(outputs)
    if inputs * outputs > 128 * 128:
        return filter_.new_empty(panels * width * 9 * inputs)
    return filter_.new_empty(panels * ((inputs + 63) // 64) * 36 * _odd_pitch(65 * width))


@_CONV2D.kernel(f"({_FORWARD}) -> (Tensor, Tensor)")
def winograd_forward(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return implicit_gemm_forward(x, *others, (1, 1), (1, 1), (1, 1))


@_CONV2D.kernel(f"({_BACKWARD}) -> (Tensor, Tensor, Tensor)")
def winograd_backward(x: Tensor, x_stats: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    filter_, with_dx, with_dfilter = others[3], *others[-2:]
    x_sums = _per_channel_pair(x) if with_dx and x_stats is not None else _no_pair(x)
    return *_convolution_grads(x, filter_, (with_dx, with_dfilter)), x_sums


@_CONV2D.kernel("(Tensor like) -> Tensor")
def implicit_gemm_has_amx(like: Tensor) -> Tensor:
    return like.new_empty((), dtype=torch.int64)


@_CONV2D.kernel(_FILTER)
def implicit_gemm_filter(filter_: Tensor, *_: Any) -> Tensor:
    outputs, inputs, rows, columns = filter_.shape
    steps = rows * (1 if columns * inputs <= 32 else columns * ((inputs + 31) // 32))
    return filter_.new_empty((outputs + 31) // 32 * steps * 512)


@_CONV2D.kernel(f"({_FORWARD}, {_GEOMETRY}) -> (Tensor, Tensor)")
def implicit_gemm_forward(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    filter_, with_stats = others[4], others[-8]
    y = _image_like(
        x, Convolution._make((*others[-3:], 1)).output_shape("filter", x.shape, filter_)
    )
    return y, _per_channel_pair(y) if with_stats else _no_pair(x)


@_CONV2D.kernel(f"({_BACKWARD}, {_GEOMETRY}) -> (Tensor, Tensor, Tensor)")
def implicit_gemm_backward(x: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return winograd_backward(x, *others[:-3])


@_CONV2D.kernel("(Tensor like, Tensor x, int[] padding, SymInt[] size) -> Tensor")
def space_to_depth(like: Tensor, x: Tensor, padding: Sequence[int], size: Sequence[int]) -> Tensor:
    return _image_like(like, (x.shape[0], 16, *size))


@_CONV2D.kernel(_FILTER)
def im2col_filter(filter_: Tensor, *others: Any) -> Tensor:
    (panels, width), depth = _panels(filter_.shape[0]), filter_[0].numel()
    return filter_.new_empty(panels * width * ((depth + 1) // 2 if others[-1] else depth))


@_CONV2D.kernel(f"({_FORWARD}, {_GEOMETRY}) -> (Tensor, Tensor)")
def im2col_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return implicit_gemm_forward(*arguments)


@_CONV2D.kernel(f"({_BACKWARD}, {_GEOMETRY}) -> (Tensor, Tensor, Tensor)")
def im2col_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return implicit_gemm_backward(*arguments)


@_CONV2D.kernel(_FILTER)
def planewise_filter(filter_: Tensor, *_: Any) -> Tensor:
    return filter_.new_empty((filter_.shape[0] + 15) // 16 * 16 * filter_[0].numel())


@_CONV2D.kernel(f"({_FORWARD}, {_GEOMETRY}) -> (Tensor, Tensor)")
def planewise_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return implicit_gemm_forward(*arguments)


@_CONV2D.kernel(f"({_BACKWARD}, {_GEOMETRY}) -> (Tensor, Tensor, Tensor)")
def planewise_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return implicit_gemm_backward(*arguments)


_CONVNEXT_BLOCK = Operator("convnext_block")


@_CONVNEXT_BLOCK.kernel("(Tensor(a!) x, float eps) -> Tensor")
def layer_norm_forward_(x: Tensor, eps: float) -> Tensor:
    return x.new_empty(values_per_channel(x.shape), dtype=math_dtype(x.dtype))


@_CONVNEXT_BLOCK.kernel("(Tensor(a!) grad, Tensor y, Tensor invstd, Tensor weight) -> ()")
def layer_norm_backward_(*_: Any) -> None:
    return None


_BATCH_NORM_RELU_POOL = Operator("batch_norm_relu_pool")


@_BATCH_NORM_RELU_POOL.kernel("(Tensor x, Tensor? weight, bool with_taps) -> (Tensor, Tensor)")
def max_pool_pick(x: Tensor, weight: Tensor | None, with_taps: bool) -> tuple[Tensor, Tensor]:
    picked = _image_like(x, (*x.shape[:2], *((side + 1) // 2 for side in x.shape[2:])))
    return picked, _mask_of(picked, with_taps, torch.int64)


@_BATCH_NORM_RELU_POOL.kernel(
    "(Tensor x, Tensor dpicked, Tensor taps, Tensor stats, Tensor? weight, Tensor? sums,"
    " SymInt count) -> Tensor"
)
def max_pool_grad_input(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


_RENDER = Operator("render", dtypes=(torch.float32,))


@_RENDER.kernel(
    "(Tensor pixels, Tensor sizes, Tensor windows, Tensor colours, Tensor regions, Tensor owners,"
    " int[] size, float[] mean, float[] deviation) -> Tensor"
)
def render(pixels: Tensor, sizes: Tensor, windows: Tensor, *others: Any) -> Tensor:
    owners, size = others[2:4]
    return _image_like(windows, (pixels.shape[0] - owners.shape[0], 3, *size))


_MULTIBOX_MATCH = Operator("multibox_match", dtypes=(torch.float32,))
_OBJECTS = "Tensor anchors, Tensor boxes, Tensor labels"


@_MULTIBOX_MATCH.kernel(f"({_OBJECTS}, float threshold) -> Tensor")
def multibox_match(anchors: Tensor, boxes: Tensor, labels: Tensor, threshold: float) -> Tensor:
    return labels.new_empty(labels.shape[0], anchors.shape[0])


_MULTIBOX_MINE = Operator("multibox_mine", dtypes=(torch.float32,))


@_MULTIBOX_MINE.kernel("(Tensor loss, Tensor positive, int ratio) -> Tensor")
def multibox_mine(loss: Tensor, positive: Tensor, ratio: int) -> Tensor:
    return torch.empty_like(positive)


_MULTIBOX_LOSS = Operator("multibox_loss")
_LEVEL = f"Tensor map, SymInt[] layout, {_OBJECTS}, Tensor matched"


@_MULTIBOX_LOSS.kernel(f"({_LEVEL}, Tensor(a!) losses, Tensor(b!) log_sums) -> ()")
def multibox_losses_(*_: Any) -> None:
    return None


@_MULTIBOX_LOSS.kernel(f"({_LEVEL}, Tensor dlosses, Tensor log_sums) -> Tensor")
def multibox_grad(map_: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(map_)


_TASK_ALIGNED_ASSIGN = Operator("task_aligned_assign", dtypes=(torch.float32, torch.float64))


@_TASK_ALIGNED_ASSIGN.kernel(
    f"(Tensor logits, Tensor predicted, {_OBJECTS}, int top_k, float score_power, float iou_power,"
    " float min_side=0.0) -> (Tensor, Tensor)"
)
def task_aligned_assign(logits: Tensor, predicted: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    table = logits.shape[:2]
    return logits.new_empty(table, dtype=torch.int64), predicted.new_empty(table)


_TASK_ALIGNED_LOSS = Operator("task_aligned_loss")
_ASSIGNED = (
    f"Tensor logits, Tensor offsets, {_OBJECTS}, Tensor owners, Tensor quality, float focal_power"
)


@_TASK_ALIGNED_LOSS.kernel(f"({_ASSIGNED}) -> Tensor")
def task_aligned_losses(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty((2, *logits.shape[:2]), dtype=math_dtype(logits.dtype))


@_TASK_ALIGNED_LOSS.kernel(f"({_ASSIGNED}, Tensor dsums) -> (Tensor, Tensor)")
def task_aligned_grad(logits: Tensor, offsets: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return logits.new_empty(logits.shape), offsets.new_empty(offsets.shape)


_BATCHED_NMS = Operator("batched_nms")


class Activation(IntEnum):
    """How `batched_nms` turns logits into scores. With SOFTMAX, logit 0 is the background."""

    NONE, SIGMOID, SOFTMAX = 0, 1, 2


@_BATCHED_NMS.kernel(
    "(Tensor logits, Tensor boxes, Tensor? anchors, int activation, SymInt height, SymInt width,"
    " float score_threshold, int candidates_per_class, float nms_iou, int max_detections,"
    " bool across_classes) -> (Tensor, Tensor, Tensor)"
)
def batched_nms(logits: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, anchors, columns = logits.shape
    activation, per_class, most = others[2], others[6], others[8]
    classes = columns - (activation == Activation.SOFTMAX)
    rows = (batch, torch.sym_min(most, classes * torch.sym_min(per_class, anchors)))
    scores = logits.new_empty(rows, dtype=torch.float32)
    return scores.new_empty(*rows, 4), scores, scores.new_empty(rows, dtype=torch.int64)


_DEPTHWISE_CONV2D = Operator("depthwise_conv2d")


@_DEPTHWISE_CONV2D.kernel(f"(Tensor x, Tensor filter, Tensor? bias, {_GEOMETRY}) -> Tensor")
def depthwise_forward(x: Tensor, filter_: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    convolution = Convolution._make((*geometry, x.shape[1]))
    return _image_like(x, convolution.output_shape("filter", x.shape, filter_))


@_DEPTHWISE_CONV2D.kernel(f"(Tensor dy, Tensor filter, SymInt[] input_size, {_GEOMETRY}) -> Tensor")
def depthwise_grad_input(dy: Tensor, filter_: Tensor, input_size: Sequence[int], *_: Any) -> Tensor:
    return _image_like(dy, input_size)


@_DEPTHWISE_CONV2D.kernel(f"(Tensor dy, Tensor x, SymInt[] filter_size, {_GEOMETRY}) -> Tensor")
def depthwise_grad_filter(dy: Tensor, x: Tensor, filter_size: Sequence[int], *_: Any) -> Tensor:
    return dy.new_empty(filter_size)


_SPP = Operator("spp")


@_SPP.kernel("(Tensor x, int levels, bool maximum) -> (Tensor, Tensor)")
def spp_forward(x: Tensor, levels: int, maximum: bool) -> tuple[Tensor, Tensor]:
    batch, channels, bins = x.shape[0], x.shape[1], (4**levels - 1) // 3
    argmax = x.new_empty((batch, bins, channels) if maximum else (0,), dtype=torch.int32)
    return x.new_empty(batch, channels * bins), argmax


@_SPP.kernel("(Tensor dy, Tensor? argmax, SymInt[] input_size, int levels) -> Tensor")
def spp_backward(dy: Tensor, argmax: Tensor | None, input_size: Sequence[int], *_: Any) -> Tensor:
    return _image_like(dy, input_size)


OPERATORS = {value.name: value for value in [*globals().values()] if isinstance(value, Operator)}
"""Every operator that is declared above, by name."""
