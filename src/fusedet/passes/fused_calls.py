"""The functions that a rewritten graph calls in place of the nodes that were fused.

A graph knows no shapes or dtypes, so each function inspects its tensors, and runs the original ops
where the fused operator would differ. Feature maps come out channels-last.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedet import ops
from fusedet.nn import batchnorm
from fusedet.ops import tensors
from fusedet.ops._convolution.geometry import Convolution
from fusedet.ops._norm.norm import MAX_EPS, reference_activation
from fusedet.ops.spp import windows
from fusedet.ops.tensors import FLOAT_DTYPES, Pair
from fusedet.passes import torch_private


class Conv(NamedTuple):
    """`F.conv2d`'s arguments, which stand in for an `nn.Conv2d` by their names."""

    weight: Tensor
    bias: Tensor | None
    stride: Any
    padding: Any
    dilation: Any
    groups: int


class Norm(NamedTuple):
    """`F.batch_norm`'s arguments, which stand in for an `nn.BatchNorm2d` by their names."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    training: bool
    momentum: float
    eps: float
    track_running_stats: bool = True
    num_batches_tracked: None = None


def conv2d(x: Tensor, conv: Any, act: str = "identity") -> Tensor:
    if (geometry := _geometry(x, conv)) is None:
        settings = (conv.stride, conv.padding, conv.dilation, conv.groups)
        return reference_activation(F.conv2d(x, conv.weight, conv.bias, *settings), act)
    return ops.conv2d(tensors.channels_last(x), conv.weight, conv.bias, *geometry, act=act)


def depthwise_conv2d(x: Tensor, conv: Any) -> Tensor:
    geometry = _geometry(x, conv)
    if geometry is None or geometry.groups != x.shape[1]:
        return conv2d(x, conv)
    return ops.depthwise_conv2d(tensors.channels_last(x), conv.weight, conv.bias, *geometry[:3])


def batch_norm_act(
    x: Tensor, norm: Any, act: str = "identity", residual: Any = None, into: str | None = None
) -> Tensor:
    """Batch norm, add and activation. `into` names the operand that an in-place add wrote to.

    That operand, "norm" or "residual", decides the result's dtype and shape.
    """
    alike = isinstance(residual, Tensor) and _kind_of(residual) == _kind_of(x)
    if not _suits(x, norm):
        y = F.batch_norm(x, *norm[:7]) if isinstance(norm, Norm) else type(norm).forward(norm, x)
    elif residual is None or alike:
        source = tensors.channels_last(x)
        return batchnorm.call_with_state(
            ops.batch_norm_act, norm, source, act=act, residual=residual
        )
    else:
        y = batch_norm_act(x, norm)
    if into == "residual":
        y = (residual + y).to(residual.dtype)
    elif residual is not None:
        y = y.add_(residual) if into == "norm" else y + residual
    return reference_activation(y, act)


def batch_norm_relu_pool(x: Tensor, norm: Any) -> Tensor:
    if x.dim() != 4 or not _suits(x, norm):
        return F.max_pool2d(batch_norm_act(x, norm, "relu"), 3, 2, 1)
    return batchnorm.call_with_state(ops.batch_norm_relu_pool, norm, tensors.channels_last(x))


def basic_block(x: Tensor, layers: Sequence[tuple[Any, Any]], into: str | None) -> Tensor:
    """Run a basic block. `layers` has (conv, norm) for the first, second and optional shortcut."""
    found = _block_geometry(x, layers)
    # Under autocast, adding a float32 x promotes the sum to float32, unlike the fused block.
    promotes = len(layers) == 2 and into != "norm" and x.dtype != tensors.convolution_dtype(x)
    if found is None or promotes:
        (conv1, norm1), (conv2, norm2), *shortcut = layers
        y = conv2d(batch_norm_act(conv2d(x, conv1), norm1, "relu"), conv2)
        around = batch_norm_act(conv2d(x, shortcut[0][0]), shortcut[0][1]) if shortcut else x
        return batch_norm_act(y, norm2, "relu", around, into)
    vectors = [batchnorm.vectors_of(norm, x.dtype) for _, norm in layers]
    parts = [
        ops.ConvNorm(conv.weight, *own, *geometry[:3])
        for (conv, _), own, (geometry, _) in zip(layers, vectors, found, strict=True)
    ]
    norm = layers[0][1]
    y = ops.basic_block(
        tensors.channels_last(x),
        *parts,
        training=norm.training or vectors[0].running_mean is None,
        momentum=batchnorm.momentum_of(norm),
        eps=norm.eps,
    )
    if norm.training:
        for (_, norm), used, (_, shape) in zip(layers, vectors, found, strict=True):
            batchnorm.record_batch(norm, used, tensors.values_per_channel(shape))
    return y


def spp(x: Tensor, kind: str, levels: Sequence[Mapping[str, Any]]) -> Tensor:
    """Run pools as `ops.spp` if their windows match it. `levels` has each pool's arguments."""
    usable = x.dim() == 4 and x.dtype in FLOAT_DTYPES and x.numel() > 0
    if usable and is_pyramid((x.shape[2], x.shape[3]), kind, levels):
        return ops.spp(x, len(levels), "max" if "max" in kind else "avg")
    return torch.cat([getattr(F, f"{kind}2d")(x, **level).flatten(1) for level in levels], dim=1)


ALL = (conv2d, depthwise_conv2d, batch_norm_act, batch_norm_relu_pool, basic_block, spp)


def is_channels_last(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() >= 4 and x.stride(1) == 1 and x.stride(2) > 1


def restore_layout(y: Any, was_channels_last: bool, *convolutions: Any) -> Any:
    """Give `y` the layout that the unfused model would have given it.

    That is channels-last only if the input or a filter on the way was.
    """
    if was_channels_last or not isinstance(y, Tensor):
        return y
    return y if any(is_channels_last(conv.weight) for conv in convolutions) else y.contiguous()


def is_pyramid(size: Pair, kind: str, levels: Sequence[Mapping[str, Any]]) -> bool:
    """Whether these pools have SPP's windows on a map of `size`."""
    for index, level in enumerate(levels):
        rows, columns = (windows(side, 2**index) for side in size)
        window, padding = (rows.size, columns.size), (rows.before, columns.before)
        if kind.startswith("adaptive"):
            fits = pair(level["output_size"]) == (2**index,) * 2 and padding == (0, 0)
        else:
            given = [pair(level["kernel_size"]), pair(level["stride"] or level["kernel_size"])]
            fits = given == [window, window] and pair(level["padding"]) == padding
            # PyTorch would fit a further window into the padding of a very small map.
            fits = fits and all(w.before - w.after < w.size for w in (rows, columns))
            fits = fits and pair(level.get("dilation", 1)) == (1, 1)
            fits = fits and not (level["ceil_mode"] or level.get("divisor_override"))
            fits = fits and not (level.get("count_include_pad") and padding != (0, 0))
        if not fits:
            return False
    return True


def pair(value: Any) -> Any:
    """Return a size argument of PyTorch as (height, width)."""
    if isinstance(value, (tuple, list)):
        return tuple(value) * (2 if len(value) == 1 else 1)
    return value, value


def _kind_of(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.device


def _geometry(x: Tensor, conv: Any) -> Convolution | None:
    """The convolution's geometry, or None if the fused operators do not support this call."""
    if x.dim() != 4 or x.dtype not in FLOAT_DTYPES or x.numel() == 0:
        return None
    dilation, padding = pair(conv.dilation), conv.padding
    if padding == "same":
        reach = [d * (k - 1) for d, k in zip(dilation, conv.weight.shape[2:], strict=True)]
        if reach[0] % 2 or reach[1] % 2:
            return None
        padding = (reach[0] // 2, reach[1] // 2)
    padding = (0, 0) if padding == "valid" else pair(padding)
    return Convolution(pair(conv.stride), padding, dilation, conv.groups)


def _suits(x: Tensor, norm: Any) -> bool:
    if isinstance(norm, nn.Module):
        torch_private.check_dimensions(norm, x)
    usable = x.dtype in FLOAT_DTYPES and 2 <= x.dim() <= 5 and x.numel() > 0
    return usable and norm.eps <= MAX_EPS and 0 <= (norm.momentum or 0) <= 1


def _block_geometry(
    x: Tensor, layers: Sequence[tuple[Any, Any]]
) -> list[tuple[Convolution, list[int]]] | None:
    """Each layer's geometry and output shape, or None if the fused block does not take them."""
    found: list[tuple[Convolution, list[int]]] = []
    for index, (conv, norm) in enumerate(layers):
        if (geometry := _geometry(x, conv)) is None or not _suits(x, norm):
            return None
        source = found[0][1] if index == 1 else x.shape
        found.append((geometry, geometry.output_shape("weight", source, conv.weight)))
    settings = [
        (batchnorm.momentum_of(norm), norm.running_mean is None, norm.track_running_stats)
        for _, norm in layers
    ]
    added = found[2][1] if len(found) == 3 else list(x.shape)
    agree = all(other == settings[0] for other in settings)
    synchronized = any(batchnorm.is_synchronized(norm) for _, norm in layers)
    return found if agree and added == found[1][1] and not synchronized else None
