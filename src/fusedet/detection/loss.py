"""The interface of a detection loss."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from fusedet.detection.assigners import Assigner, MaxIoUAssigner
from fusedet.detection.coders import SSD_CODER, BoxCoder
from fusedet.detection.structures import HeadMaps, Predictions, Targets


def assigner_setting(name: str) -> property:
    """An attribute of a loss that stands for its assigner's field of that name."""

    def replace(loss: "Loss", value: object) -> None:
        loss.anchor_assigner = loss.anchor_assigner.model_copy(update={name: value})

    return property(lambda loss: getattr(loss.anchor_assigner, name), replace)


class Loss(nn.Module, ABC):
    """The base class of detection losses (`model/loss`), which also turns logits into scores.

    `model/coder` and `model/assigner` replace its `offset_coder` and `anchor_assigner`.
    """

    offset_coder: BoxCoder = SSD_CODER
    anchor_assigner: Assigner = MaxIoUAssigner()
    cure_for_poor_fits: str | None = None
    """The advice to show if few boxes fit an anchor. None uses the assigner's."""

    @abstractmethod
    def initial_logits(self, num_classes: int) -> Tensor:
        """The K logits that every anchor starts from. K may include a background class."""

    @abstractmethod
    def scores(self, logits: Tensor) -> Tensor:
        """Convert logits [..., K] to a float32 confidence in each class [..., C]."""

    def fits(self, truth: Tensor, anchors: Tensor) -> Tensor:
        """Mask [M] of the corner boxes [M, 4] that some anchor can learn well."""
        return self.anchor_assigner.fits(truth, anchors)

    def of_maps(self, outputs: HeadMaps, targets: Targets) -> dict[str, Tensor]:
        """Compute the loss from the head's maps. A loss with kernels reads them without a copy."""
        losses: dict[str, Tensor] = self(outputs.predictions(), targets)
        return losses

    @abstractmethod
    def forward(self, predictions: Predictions, targets: Targets) -> dict[str, Tensor]:
        """Compute the named scalar losses, whose sum is minimised."""
