"""ConvNeXt, with each block as one fused operator."""

from collections import OrderedDict
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, validate_call
from torch import Tensor, nn

from fusedet import ops
from fusedet.models.backbones.base import STEM_STRIDE, BaseBackbone
from fusedet.nn import BatchNormAct2d, ConvAct2d, DepthwiseConv2d
from fusedet.nn.chained import has_global_hooks, is_plain
from fusedet.settings import Settings

_EPS, _EXPANSION, _KERNEL_SIZE = 1e-6, 4, 7
_FIRST_GAIN = 0.1  # From random weights, each block starts near the identity.
_GEOMETRY = tuple((value, value) for value in (_KERNEL_SIZE, 1, _KERNEL_SIZE // 2, 1))
_PARTS = (DepthwiseConv2d, nn.LayerNorm, nn.Sequential, nn.Linear, nn.GELU, nn.Linear)


class ConvNeXtStage(Settings):
    """`depth` blocks of `width` channels. Each stage after the first halves the map."""

    width: PositiveInt
    depth: PositiveInt


class _ChannelNorm(nn.LayerNorm):
    """Normalises each cell of a map [N, C, H, W]."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class _Patches(ConvAct2d):
    """Makes a cell of each square of `side` cells. Like other strided layers, it rounds up."""

    def __init__(self, channels: int, width: int, side: int) -> None:
        super().__init__(channels, width, side, side, act="identity")

    def forward(self, x: Tensor) -> Tensor:
        below, right = (-length % self.stride[0] for length in x.shape[2:])
        return super().forward(F.pad(x, (0, right, 0, below)) if below or right else x)


class _Block(nn.Module):
    """A depthwise convolution, a norm and an MLP on each cell, added to the input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), _FIRST_GAIN))
        self.conv_dw = DepthwiseConv2d(width, _KERNEL_SIZE, padding=_KERNEL_SIZE // 2)
        self.norm = nn.LayerNorm(width, _EPS)
        inner = _EXPANSION * width
        layers = {"fc1": nn.Linear(width, inner), "act": nn.GELU(), "fc2": nn.Linear(inner, width)}
        self.mlp = nn.Sequential(OrderedDict(layers))

    def forward(self, x: Tensor) -> Tensor:
        if weights := self._weights():
            return ops.convnext_block(x, weights, self.norm.eps)
        change = self.mlp(self.norm(self.conv_dw(x).movedim(1, -1)))
        return torch.addcmul(x.movedim(1, -1), change, self.gamma.to(change.dtype)).movedim(-1, 1)

    def _weights(self) -> ops.ConvNeXtWeights | None:
        """None if a part has to be called, since it has a hook or was changed."""
        parts: list[Any] = list(self.modules())[1:]
        if len(parts) != len(_PARTS) or has_global_hooks() or not all(map(is_plain, parts, _PARTS)):
            return None
        conv, norm, _, first, gelu, second = parts
        geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation)
        own = [t for layer in (conv, norm, first, second) for t in (layer.weight, layer.bias)]
        if geometry != _GEOMETRY or gelu.approximate != "none":
            return None
        is_whole = all(t is not None and t.dtype == self.gamma.dtype for t in own)
        return ops.ConvNeXtWeights._make((*own, self.gamma)) if is_whole else None


class ConvNeXt(BaseBackbone):
    """A stem of 4x4 patches and any stages, with timm's keys. It gives every stage's map.

    Args:
        stages: Each stage's `ConvNeXtStage`, or its keys.
        imagenet_weights: The hub model that `model.pretrained=true` stands for.
    """

    never_pretrained = ("output_norms",)

    @validate_call
    def __init__(
        self,
        stages: Annotated[list[ConvNeXtStage], Field(min_length=1)],
        imagenet_weights: str | None = None,
    ) -> None:
        super().__init__()
        self.imagenet_weights = imagenet_weights
        channels = stages[0].width
        self.stem = nn.Sequential(_Patches(3, channels, STEM_STRIDE), _ChannelNorm(channels, _EPS))
        self.stages = nn.ModuleList()
        for stage in stages:
            layers: OrderedDict[str, nn.Module] = OrderedDict()
            if self.stages:
                halving = _Patches(channels, stage.width, 2)
                layers["downsample"] = nn.Sequential(_ChannelNorm(channels, _EPS), halving)
            layers["blocks"] = nn.Sequential(*(_Block(stage.width) for _ in range(stage.depth)))
            self.stages.append(nn.Sequential(layers))
            channels = stage.width
        # A few of the pretrained channels are far larger than the rest, and would swamp the neck.
        self.output_norms = nn.ModuleList(
            BatchNormAct2d(stage.width, act="identity", affine=False) for stage in stages
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        x, maps = self.stem(images), []
        for index, (stage, norm) in enumerate(zip(self.stages, self.output_norms, strict=True)):
            x = stage(x)
            maps.append(x if index < self.first_read else norm(x))
        return maps

    def part_of(self, key: str) -> str:
        return ".".join(key.split(".")[:2]) if key.startswith("stages.") else super().part_of(key)
