"""An image classifier for inputs of any size."""

from pydantic import PositiveInt, validate_call
from torch import Tensor, nn

from fusedet.models.backbone import Backbone
from fusedet.models.heads import pooled_summary
from fusedet.nn import SpatialPyramidPool


class ClassifierHead(nn.Module):
    """Built from `channels` and `num_classes`. It maps the backbone's last map to logits."""


class SPPClassifierHead(ClassifierHead):
    """Pyramid pooling gives a vector of one length at any image size. An MLP reads it."""

    @validate_call
    def __init__(
        self,
        channels: int,
        num_classes: int,
        pyramid_height: int = 3,
        pooling_type: str = "max",
        hidden: PositiveInt = 256,
    ) -> None:
        super().__init__()
        self.pool = SpatialPyramidPool(pyramid_height, pooling_type)
        self.summary = pooled_summary(channels * self.pool.bins, hidden)
        self.predictors = nn.Linear(hidden, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.predictors(self.summary(self.pool(x)))


class Classifier(nn.Module):
    """Normalised images [N, 3, H, W] to logits [N, C]."""

    def __init__(self, backbone: Backbone, head: ClassifierHead) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images)[-1])
