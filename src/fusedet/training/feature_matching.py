"""How far a student's feature maps are from a teacher's, which may have other channels."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet.detection.structures import HeadMaps

_FINEST_STRIDE = 8
_RIDGE = 0.1
# Fitted to one batch alone, a map with few cells would be rewarded for being mere noise.
_MEMORY = 0.95


class LinearFit:
    """The 1x1 convolution that has best turned one map into another, over the recent batches.

    It is solved for, so it needs no optimiser, and no place in a checkpoint.
    """

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        self._ridge = F.pad(_RIDGE * torch.eye(inputs, device=device), (0, outputs))
        self._products = torch.zeros_like(self._ridge)

    def forget(self) -> None:
        self._products.zero_()

    def unexplained_variance(self, own: Tensor, wanted: Tensor, confidence: Tensor) -> Tensor:
        """The share of the variance of `wanted` [N, D, H, W] that it does not get from `own`.

        Half of the weight goes to the cells by their `confidence` [N, 1, H', W'], or background
        would drown the objects.
        """
        weights = F.interpolate(confidence, own.shape[2:], mode="area").flatten() + 1e-6
        weights = (weights / weights.sum() + 1 / len(weights)) / 2
        inputs, outputs = _standardised(own, weights), _standardised(wanted, weights)
        with torch.no_grad():
            products = inputs.T @ torch.cat((inputs, outputs), dim=1) + self._ridge
            self._products.mul_(_MEMORY).add_(products)
            gram, cross = self._products.split([own.shape[1], wanted.shape[1]], dim=1)
            best = torch.cholesky_solve(cross, torch.linalg.cholesky_ex(gram).L)
        return (inputs @ best - outputs).square().sum() / wanted.shape[1]


def _standardised(maps: Tensor, weights: Tensor) -> Tensor:
    """A row for each cell, such that the columns' products are their weighted correlations."""
    rows = maps.movedim(1, -1).flatten(0, 2).float()
    rows = (rows - weights @ rows) * weights.sqrt()[:, None]
    return rows * (rows.square().sum(dim=0) + 1e-5).rsqrt()


def paired_by_size(
    own: Iterable[Tensor], others: Iterable[Tensor], image_width: int
) -> list[tuple[Tensor, Tensor]]:
    """The deepest map of each size that both have, unless it is very fine or frozen."""
    ours, theirs = ({x.shape[2:]: x for x in maps} for maps in (own, others))
    widest = math.ceil(image_width / _FINEST_STRIDE)
    return [
        (x, theirs[size])
        for size, x in ours.items()
        if size in theirs and size[1] <= widest and x.requires_grad
    ]


def confidence_map(maps: HeadMaps, scores: Tensor) -> Tensor:
    """The highest of the scores [N, A, C] at each place of the finest level, as [N, 1, H, W]."""
    sizes: Sequence[torch.Size] = [x.shape[2:] for x in maps.maps]
    counts = [size.numel() * n for size, n in zip(sizes, maps.anchors_per_cell, strict=True)]
    levels = [
        F.interpolate(own.unflatten(1, (1, *size, -1)).amax(dim=4), sizes[0])
        for own, size in zip(scores.amax(dim=2).split(counts, dim=1), sizes, strict=True)
    ]
    return torch.stack(levels).amax(dim=0)
