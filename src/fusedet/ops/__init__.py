"""Fused operators, each with a plain-PyTorch reference, and the choice of backend."""

from fusedet.ops._extension.toolchain import KernelsUnavailableError
from fusedet.ops.basic_block import ConvNorm, basic_block
from fusedet.ops.batch_norm_act import batch_norm_act
from fusedet.ops.batch_norm_relu_pool import batch_norm_relu_pool
from fusedet.ops.conv2d import conv2d
from fusedet.ops.convnext_block import ConvNeXtWeights, convnext_block
from fusedet.ops.depthwise_conv2d import depthwise_conv2d
from fusedet.ops.fixed_weights import FixedWeights
from fusedet.ops.spp import spp
from fusedet.ops.switch import backend, fallbacks, resolve_backend, set_backend

__all__ = [
    "ConvNeXtWeights",
    "ConvNorm",
    "FixedWeights",
    "KernelsUnavailableError",
    "backend",
    "basic_block",
    "batch_norm_act",
    "batch_norm_relu_pool",
    "conv2d",
    "convnext_block",
    "depthwise_conv2d",
    "fallbacks",
    "resolve_backend",
    "set_backend",
    "spp",
]
