"""A ResNet-style stem and a list of stages."""

from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, validate_call
from torch import Tensor, nn

from fusedet.detection.structures import FeatureMap, Size
from fusedet.errors import SettingError, config_section
from fusedet.models.backbones.base import STEM_STRIDE, BaseBackbone
from fusedet.models.blocks import Basic, Block, Bottleneck, Depthwise, Inverted, convolution
from fusedet.models.factoring import Factored, FactoredConv
from fusedet.models.parts import construct, find_class
from fusedet.nn import BatchNormReluPool2d
from fusedet.settings import Settings

_IN_DETR = "model.backbone.conv_encoder.model."

BLOCKS: dict[str, type[Block]] = {
    "basic": Basic,
    "bottleneck": Bottleneck,
    "depthwise": Depthwise,
    "factored": Factored,
    "inverted": Inverted,
}
_HAVE_RESNET_WEIGHTS = ("basic", "bottleneck", "factored")


class Stage(Settings):
    """`depth` blocks of `width` channels. The first has the stride. Other keys go to the block."""

    model_config = ConfigDict(extra="allow")

    block: str = "basic"
    """A name in `BLOCKS`, or the import path of a `Block`."""
    width: PositiveInt
    depth: PositiveInt
    stride: PositiveInt = 1
    dilation: PositiveInt = 1

    def build(self, channels: int, key: str = "stage") -> nn.Sequential:
        """The blocks, for an input of `channels`. Errors name the stage by its config `key`."""
        if self.block not in BLOCKS and "." not in self.block:
            raise SettingError(
                f"block must be {', '.join(BLOCKS)} or a class's import path, got {self.block!r}."
            )
        kind = BLOCKS.get(self.block) or find_class(self.block, Block)
        shared = {"width": self.width, "dilation": self.dilation, **(self.model_extra or {})}
        inputs = [(channels, self.stride), *[(self.width, 1)] * (self.depth - 1)]
        return nn.Sequential(
            *(construct(key, kind, {"channels": c, "stride": s} | shared) for c, s in inputs)
        )


class ResNet(BaseBackbone):
    """ResNet's stem and any stages. It gives every stage's map, and has torchvision's keys.

    Args:
        stages: Each stage's `Stage`, or its keys.
        stem_width: The channels of the 7x7 convolution.
        imagenet_weights: The hub model that `model.pretrained=true` stands for.
        frozen_stages: Freezes the stem and that many stages.
        frozen_norms: Freezes every norm, statistics and all.
    """

    trial_batch_size = 0

    @validate_call
    def __init__(
        self,
        stages: Annotated[list[Stage], Field(min_length=1)],
        stem_width: PositiveInt = 64,
        imagenet_weights: str | None = None,
        frozen_stages: NonNegativeInt = 0,
        frozen_norms: bool = False,
    ) -> None:
        super().__init__()
        if frozen_stages > len(stages):
            raise SettingError(f"frozen_stages is {frozen_stages}, but there are {len(stages)}.")
        self.imagenet_weights = imagenet_weights
        self.conv1 = convolution(3, stem_width, kernel_size=7, stride=2)
        self.bn1 = BatchNormReluPool2d(stem_width)
        self.strides: dict[str, int] = {}
        channels, stride = stem_width, STEM_STRIDE
        for index, stage in enumerate(stages):
            with config_section(key := f"model.backbone.stages.{index}"):
                self.add_module(f"layer{index + 1}", stage.build(channels, key))
            channels, stride = stage.width, stride * stage.stride
            self.strides[f"layer{index + 1}"] = stride

        blocks = zip(self.strides, (stage.block for stage in stages), strict=True)
        self.never_pretrained = [name for name, b in blocks if b not in _HAVE_RESNET_WEIGHTS]
        if frozen_stages:
            self.freeze(["conv1", "bn1", *list(self.strides)[:frozen_stages]])
        if frozen_norms:
            self.freeze_norms()

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.bn1(self.conv1(images))
        maps = []
        for name in self.strides:
            x = getattr(self, name)(x)
            maps.append(x)
        return maps

    def feature_maps(self, image_size: Size) -> list[FeatureMap]:
        with self.probing(), torch.no_grad():
            maps = self(self._blank(0, image_size))
        return [
            FeatureMap(x.shape[1], x.shape[2], x.shape[3], stride)
            for x, stride in zip(maps, self.strides.values(), strict=True)
        ]

    def convert_weights(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        converted = {key.removeprefix(_IN_DETR): tensor for key, tensor in weights.items()}
        for name, conv in self.named_modules():
            if isinstance(conv, FactoredConv) and f"{name}.weight" in converted:
                factors = conv.factors_of(converted.pop(f"{name}.weight"))
                converted |= {f"{name}.{key}": tensor for key, tensor in factors.items()}
        return converted

    def part_of(self, key: str) -> str:
        return "stem" if key.startswith(("conv1.", "bn1.")) else super().part_of(key)
