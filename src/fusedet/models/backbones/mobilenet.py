"""MobileNetV2's stem and stages, on fusedet's depthwise kernels."""

from typing import Annotated

from pydantic import Field, PositiveInt, validate_call
from torch import Tensor, nn

from fusedet.errors import config_section
from fusedet.models.backbones.base import STEM_STRIDE, BaseBackbone
from fusedet.models.backbones.resnet import Stage
from fusedet.models.blocks import convolution
from fusedet.nn import BatchNormAct2d
from fusedet.nn.chained import chained

_FIRST_STRIDE = 2


class MobileNet(BaseBackbone):
    """A 3x3 stem and any stages, with timm's keys. It gives the last map at each stride from 4.

    Args:
        stages: Each stage's `Stage`, or its keys.
        stem_width: The channels of the first convolution.
        imagenet_weights: The hub model that `model.pretrained=true` stands for.
    """

    trial_batch_size = 0

    @validate_call
    def __init__(
        self,
        stages: Annotated[list[Stage], Field(min_length=1)],
        stem_width: PositiveInt = 32,
        imagenet_weights: str | None = None,
    ) -> None:
        super().__init__()
        self.imagenet_weights = imagenet_weights
        self.conv_stem = convolution(3, stem_width, kernel_size=3, stride=_FIRST_STRIDE)
        self.bn1 = BatchNormAct2d(stem_width, act="relu6")
        self.blocks = nn.ModuleList()
        channels, stride, last_at = stem_width, _FIRST_STRIDE, {}
        for index, stage in enumerate(stages):
            with config_section(key := f"model.backbone.stages.{index}"):
                self.blocks.append(stage.build(channels, key))
            channels, stride = stage.width, stride * stage.stride
            last_at[max(stride, STEM_STRIDE)] = index
        self.given = list(last_at.values())

    def forward(self, images: Tensor) -> list[Tensor]:
        x, maps = chained(images, [(self.conv_stem, self.bn1)]), []
        for index, stage in enumerate(self.blocks):
            x = stage(x)
            if index in self.given:
                maps.append(x)
        return maps

    def part_of(self, key: str) -> str:
        return ".".join(key.split(".")[:2]) if key.startswith("blocks.") else "stem"
