"""A ResNet-style stem and a list of stages."""

from typing import Annotated

import torch
from pydantic import Field, PositiveInt, validate_call
from torch import Tensor, nn

from fusedet import ops
from fusedet.detection.structures import FeatureMap, Size
from fusedet.nn import BasicBlock, BatchNormAct2d
from fusedet.settings import Settings

_STEM_STRIDE = 4


class Stage(Settings):
    """`depth` blocks of `width` channels. The first one has the stride."""

    width: PositiveInt
    depth: PositiveInt
    stride: PositiveInt = 1


class Backbone(nn.Module):
    """Gives every stage's map. Its keys are those of torchvision's and timm's ResNets.

    `imagenet_weights` names the hub model that `model.pretrained=true` stands for.
    """

    @validate_call
    def __init__(
        self,
        stages: Annotated[list[Stage], Field(min_length=1)],
        stem_width: PositiveInt = 64,
        imagenet_weights: str | None = None,
    ) -> None:
        super().__init__()
        self.imagenet_weights = imagenet_weights
        self.conv1 = nn.Conv2d(3, stem_width, kernel_size=7, stride=2, padding=3, bias=False)
        nn.init.kaiming_normal_(self.conv1.weight, nonlinearity="relu")
        self.bn1 = BatchNormAct2d(stem_width)
        self.maxpool = nn.MaxPool2d(kernel_size=3, stride=2, padding=1)
        self.strides: dict[str, int] = {}
        channels, stride = stem_width, _STEM_STRIDE
        for number, stage in enumerate(stages, start=1):
            blocks = [BasicBlock(channels, stage.width, stage.stride)]
            blocks += [BasicBlock(stage.width, stage.width) for _ in range(stage.depth - 1)]
            self.add_module(f"layer{number}", nn.Sequential(*blocks))
            channels, stride = stage.width, stride * stage.stride
            self.strides[f"layer{number}"] = stride

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.maxpool(self.bn1(self.conv1(images)))
        maps = []
        for name in self.strides:
            x = getattr(self, name)(x)
            maps.append(x)
        return maps

    def feature_maps(self, image_size: Size) -> list[FeatureMap]:
        """The shapes that `forward` gives, measured on an empty batch."""
        training = self.training
        with ops.backend("reference"), torch.no_grad():
            maps = self.eval()(self.conv1.weight.new_empty(0, 3, *image_size))
        self.train(training)
        return [
            FeatureMap(x.shape[1], x.shape[2], x.shape[3], stride)
            for x, stride in zip(maps, self.strides.values(), strict=True)
        ]
