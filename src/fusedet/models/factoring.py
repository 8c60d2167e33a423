"""Depthwise blocks that start from a pretrained ResNet's dense ones."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from pydantic import PositiveInt, validate_call
from torch import Tensor, nn

from fusedet.errors import SettingError
from fusedet.models.blocks import Block, conv_norm, convolution
from fusedet.nn import BatchNormAct2d, DepthwiseConv2d

_SIDE = 3
# Where the images say little, the 1x1 convolution stays near the one from the SVD.
_RIDGE = 0.02


class FactoredConv(nn.Module):
    """A 3x3 convolution as a depthwise one with `multiplier` filters a channel, and a 1x1 one."""

    def __init__(
        self, channels: int, width: int, stride: int, dilation: int, multiplier: int
    ) -> None:
        super().__init__()
        self.multiplier = multiplier
        self.depthwise = DepthwiseConv2d(
            channels, _SIDE, stride, dilation, dilation, multiplier=multiplier, bias=False
        )
        self.pointwise = convolution(channels * multiplier, width, 1)
        self.dense: Tensor | None = None
        """The filters that it stands for, until `fit_to_dense` has used them."""

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.pointwise(self.depthwise(x))
        return y

    def factors_of(self, dense: Tensor) -> dict[str, Tensor]:
        """Its `state_dict` for filters [width, channels, 3, 3], by each input channel's SVD."""
        if dense.shape != (self.pointwise.out_channels, self.depthwise.in_channels, _SIDE, _SIDE):
            return {}
        self.dense = dense.float()
        banks = self.dense.flatten(2).transpose(0, 1)  # [channels, width, 9]
        columns, strengths, filters = torch.linalg.svd(banks, full_matrices=False)
        pointwise = (columns * strengths[:, None])[..., : self.multiplier].transpose(0, 1)
        return {
            "depthwise.weight": filters[:, : self.multiplier].reshape(-1, 1, _SIDE, _SIDE),
            "pointwise.weight": pointwise.flatten(1)[..., None, None],
        }


class Factored(Block):
    """ResNet's basic block, with a `FactoredConv` for each of its 3x3 convolutions."""

    @validate_call
    def __init__(
        self, channels: int, width: int, stride: int, dilation: int, multiplier: PositiveInt = 2
    ) -> None:
        super().__init__()
        if multiplier > (most := min(width, _SIDE**2)):
            raise SettingError(f"multiplier is {multiplier}, but {most} already loses nothing")
        self.conv1 = FactoredConv(channels, width, stride, dilation, multiplier)
        self.bn1 = BatchNormAct2d(width)
        self.conv2 = FactoredConv(width, width, 1, dilation, multiplier)
        self.bn2 = BatchNormAct2d(width)
        same_shape = (channels, stride) == (width, 1)
        self.downsample = (
            nn.Identity() if same_shape else conv_norm(channels, width, 1, stride, "identity")
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x))), self.downsample(x))
        return y


def unfitted(model: nn.Module) -> dict[FactoredConv, BatchNormAct2d]:
    """The convolutions that have just been factored, each with the norm that follows it."""
    blocks = [block for block in model.modules() if isinstance(block, Factored)]
    pairs = [pair for b in blocks for pair in ((b.conv1, b.bn1), (b.conv2, b.bn2))]
    return {conv: norm for conv, norm in pairs if conv.dense is not None}


@torch.no_grad()
def fit_to_dense(
    convolutions: Mapping[FactoredConv, BatchNormAct2d], run: Callable[[], object]
) -> None:
    """Fits the 1x1 convolutions to what the dense network gives, by least squares.

    `run` calls their network on some images, in evaluation mode. They are fitted in their order,
    so each also makes up for the errors of those before it.
    """
    wanted: dict[nn.Module, Tensor] = {}

    def as_dense(conv: FactoredConv, inputs: tuple[Tensor], _: Tensor) -> Tensor:
        assert conv.dense is not None
        own = conv.depthwise
        wanted[conv] = F.conv2d(inputs[0], conv.dense, None, own.stride, own.padding, own.dilation)
        return wanted[conv].clone()

    def fitted(conv: FactoredConv, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        middle = conv.depthwise(inputs[0])
        rows, gaps = (x.movedim(1, -1).flatten(0, 2) for x in (middle, wanted.pop(conv) - output))
        mean, spread = rows.mean(dim=0), rows.std(dim=0)
        spread += _RIDGE * spread.mean() + 1e-12  # A channel that these images hardly use stays.
        rows = (rows - mean) / spread
        gram = rows.T @ rows + _RIDGE * len(rows) * torch.eye(len(mean))
        change = torch.linalg.solve(gram, rows.T @ gaps) / spread[:, None]
        conv.pointwise.weight += change.T[..., None, None]
        convolutions[conv].running_mean -= gaps.mean(dim=0) - mean @ change
        y: Tensor = conv.pointwise(middle)
        return y

    for hook in (as_dense, fitted):
        with ExitStack() as hooks:
            for conv in convolutions:
                hooks.enter_context(conv.register_forward_hook(hook))
            run()
    for conv in convolutions:
        conv.dense = None
