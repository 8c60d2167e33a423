"""What a detector needs of its loss."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from fusedet.detection.structures import Predictions, Targets


class Loss(nn.Module, ABC):
    """A training objective. It also says what the class logits mean."""

    @abstractmethod
    def initial_logits(self, num_classes: int) -> Tensor:
        """The K logits that every anchor starts from. K may include a background class."""

    @abstractmethod
    def scores(self, logits: Tensor) -> Tensor:
        """Logits [..., K] as a float32 confidence in each class [..., C]."""

    @abstractmethod
    def forward(self, predictions: Predictions, targets: Targets) -> dict[str, Tensor]:
        """Named scalars, whose sum is minimised."""
