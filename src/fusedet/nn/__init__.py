"""Modules over the fused operators. Their `state_dict`s are those of the PyTorch modules."""

from fusedet.nn.basic_block import BasicBlock
from fusedet.nn.batch_norm_act import BatchNormAct2d, BatchNormReluPool2d
from fusedet.nn.conv_act import ConvAct2d
from fusedet.nn.depthwise_conv2d import DepthwiseConv2d
from fusedet.nn.spatial_pyramid_pool import SpatialPyramidPool
from fusedet.nn.synchronize import synchronize_norms

__all__ = [
    "BasicBlock",
    "BatchNormAct2d",
    "BatchNormReluPool2d",
    "ConvAct2d",
    "DepthwiseConv2d",
    "SpatialPyramidPool",
    "synchronize_norms",
]
