"""Running separate convolution and norm modules as one operator, unless they have hooks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from fusedet.nn import batchnorm
from fusedet.nn.batchnorm import BatchNormAct2d
from fusedet.nn.conv import ConvAct2d, DepthwiseConv2d
from fusedet.ops import tensors
from fusedet.ops._convolution.chain import Chain, Parameters
from fusedet.ops._convolution.geometry import Convolution
from fusedet.ops._norm.norm import Statistics
from fusedet.ops._replay import run_or_replay
from fusedet.ops.fixed_weights import active_cache
from fusedet.ops.switch import use_kernels

ConvAndNorm = Sequence[Any] | nn.Sequential


def chained(
    x: Tensor,
    layers: Sequence[ConvAndNorm],
    shortcut: nn.Module | None = None,
) -> Tensor:
    """Run pairs of a convolution and a `BatchNormAct2d` in turn, fused where possible.

    On the CPU's kernels all pairs form one operator, which writes only the convolutions' outputs
    and the result. That needs one activation between all pairs; otherwise each pair is an
    operator. Modules with hooks, or of other types, are called one by one.

    Args:
        x: The input [N, C, H, W].
        layers: The (convolution, norm) pairs.
        shortcut: A module whose result on `x` is added before the last activation.
    """
    adds_input = type(shortcut) is nn.Identity
    projection: list[Any] = [] if shortcut is None or adds_input else [shortcut]
    if not _fuses(x, layers, projection):
        *hidden, (convolution, norm) = layers
        y = x
        for layer in hidden:
            y = chained(y, [layer])
        if hidden and shortcut is None:
            return chained(y, layers[-1:])
        y = norm(convolution(y), *(() if shortcut is None else (shortcut(x),)))
        return y

    pairs: list[Any] = [*layers, *projection]
    run = partial(_as_one_operator, pairs, len(layers), adds_input)
    if any(norm.training for _, norm in pairs):
        return run(x)
    return run_or_replay(tuple(module for pair in pairs for module in pair), run, x)


def _as_one_operator(pairs: Sequence[Any], depth: int, adds_input: bool, x: Tensor) -> Tensor:
    chain, shape, batches = Chain(x, fused=True), list(x.shape), []
    for index, (conv, norm) in enumerate(pairs):
        used = batchnorm.vectors_of(norm, x.dtype)
        from_batch = norm.training or used.running_mean is None
        settings = (batchnorm.momentum_of(norm), norm.eps, batchnorm.is_synchronized(norm))
        shape = chain.add(
            f"layer {index}",
            Convolution(conv.stride, conv.padding, conv.dilation, conv.groups),
            Statistics(*used[:2], from_batch, *settings),
            Parameters(conv.weight, used.weight, used.bias),
            shape if index < depth else x.shape,
        )
        if norm.training:
            batches.append((norm, used, tensors.values_per_channel(shape)))
    y = chain.run(depth, pairs[depth - 1][1].act, adds_input, hidden_act=pairs[0][1].act)
    for batch in batches:
        batchnorm.record_batch(*batch)
    return y


class ConvNormAct(nn.Sequential):
    """A `Sequential` of a convolution and a `BatchNormAct2d`, which run as one operator."""

    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = chained(input, [self]) if len(self) == 2 else super().forward(input)
        return y


def _fuses(x: Tensor, layers: Sequence[ConvAndNorm], projection: Sequence[Any]) -> bool:
    usable = isinstance(x, Tensor) and x.dim() == 4 and x.dtype in tensors.FLOAT_DTYPES
    if not (usable and tensors.kernel_family(x) == "cpu" and use_kernels(x.device, "basic_block")):
        return False
    if has_global_hooks() or not all(
        is_plain(pair, ConvNormAct) and len(pair) == 2 for pair in projection
    ):
        return False
    hidden_act = "relu6" if getattr(layers[0][1], "act", None) == "relu6" else "relu"
    acts = [*[hidden_act] * (len(layers) - 1), None, "identity"]
    return all(
        is_plain(conv, ConvAct2d, DepthwiseConv2d)
        and is_plain(norm, BatchNormAct2d)
        and conv.bias is None
        and getattr(conv, "act", "identity") == "identity"
        and act in (None, norm.act)
        for (conv, norm), act in zip((*layers, *projection), acts, strict=False)
    )


def is_replayable(*networks: nn.Module) -> bool:
    """Whether these may be replayed as a whole: all fusedet's own, in evaluation and unhooked."""
    if (cache := active_cache()) is None or has_global_hooks():
        return False
    if (key := ("modules", *networks)) not in cache:
        modules = [module for network in networks for module in network.modules()]
        is_ours = all(type(m).__module__.startswith(("fusedet.", "torch.nn.")) for m in modules)
        cache[key] = modules if is_ours else None
    return cache[key] is not None and not any(
        m.training or "forward" in vars(m) or has_hooks(m) for m in cache[key]
    )


def is_plain(module: nn.Module, *kinds: type) -> bool:
    return type(module) in kinds and not has_hooks(module)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs hooks of its own. torch has no public way to ask."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """Whether any hook is registered for all modules."""
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
