"""Modules over the fused operators. Their `state_dict`s are those of the PyTorch modules."""

from fusedet.nn.batchnorm import BatchNormAct2d, BatchNormReluPool2d, synchronize_norms
from fusedet.nn.conv import ConvAct2d, DepthwiseConv2d
from fusedet.nn.pooling import SpatialPyramidPool
from fusedet.nn.residual import BasicBlock

__all__ = [
    "BasicBlock",
    "BatchNormAct2d",
    "BatchNormReluPool2d",
    "ConvAct2d",
    "DepthwiseConv2d",
    "SpatialPyramidPool",
    "synchronize_norms",
]
