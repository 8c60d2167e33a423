"""How far a student's feature maps are from a teacher's, which may have other channels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedet.detection.structures import FeatureMap, HeadMaps, Size
from fusedet.models.detector import Detector, Features

_FINEST_STRIDE = 8
_RIDGE = 0.1
# Fitted to one batch alone, a map with few cells would be rewarded for being mere noise.
_MEMORY = 0.95


class LinearFit(nn.Module):
    """The 1x1 convolution that has best turned one map into another, over the recent batches.

    It is solved for, so it needs no optimiser, and no place in a checkpoint.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.products = nn.Buffer(torch.zeros(inputs, inputs + outputs), persistent=False)

    def forward(self, own: Tensor, wanted: Tensor, confidence: Tensor) -> Tensor:
        """The share of the variance of `wanted` [N, D, H, W] that it does not get from `own`.

        Half of the weight goes to the cells by their `confidence` [N, 1, H', W'], or background
        would drown the objects.
        """
        weights = F.interpolate(confidence, own.shape[2:], mode="area").reshape(-1, 1) + 1e-6
        weights = (weights / weights.sum() + 1 / len(weights)) / 2
        weights = weights.to(self.products.dtype)
        inputs, outputs = _standardised(own, weights), _standardised(wanted, weights)
        with torch.no_grad():
            products = inputs.T @ torch.cat((inputs, outputs), dim=1)
            products.diagonal().add_(_RIDGE)
            self.products.mul_(_MEMORY).add_(products)
            gram, cross = self.products.split([own.shape[1], wanted.shape[1]], dim=1)
            best = torch.cholesky_solve(cross, torch.linalg.cholesky_ex(gram).L)
        return (inputs @ best - outputs).square().sum() / wanted.shape[1]


def _standardised(maps: Tensor, weights: Tensor) -> Tensor:
    """A row for each cell, such that the columns' products are their weighted correlations."""
    rows = maps.movedim(1, -1).flatten(0, 2).to(weights.dtype)
    rows = (rows - weights.T @ rows) * weights.sqrt()
    return rows * (rows.square().sum(dim=0) + 1e-5).rsqrt()


class FeatureMatching(nn.Module):
    """Compares two detectors' backbones, and their necks, at each stride that both have."""

    def __init__(self, student: Detector, teacher: Detector, size: Size) -> None:
        super().__init__()
        self.places: list[tuple[int, int, int]] = []
        """Of each pair: its field of `Features`, and its indices there."""
        self.fits = nn.ModuleList()
        shapes = ((m.backbone.feature_maps(size), m.neck.levels) for m in (student, teacher))
        for field, (own, others) in enumerate(zip(*shapes, strict=True)):
            theirs = _deepest_by_stride(others)
            for stride, index in _deepest_by_stride(own).items():
                if (other := theirs.get(stride)) is not None:
                    self.places.append((field, index, other))
                    self.fits.append(LinearFit(own[index].channels, others[other].channels))

    def forward(self, own: Features, wanted: Features, confidence: Tensor) -> Tensor:
        """The mean unexplained variance, on the first images, which `wanted` is of."""
        misfits = []
        for (field, index, other), fit in zip(self.places, self.fits, strict=True):
            ours, theirs = own[field][index][: len(confidence)], wanted[field][other]
            if theirs.shape[2:] != ours.shape[2:]:  # Backbones round odd sides differently.
                theirs = F.interpolate(theirs, ours.shape[2:])
            misfits.append(fit(ours, theirs, confidence))
        return torch.stack(misfits).mean()

    def forget(self) -> None:
        for products in self.buffers():
            products.zero_()


def _deepest_by_stride(maps: Sequence[FeatureMap]) -> dict[int, int]:
    return {m.stride: i for i, m in enumerate(maps) if m.stride and m.stride >= _FINEST_STRIDE}


def confidence_map(maps: HeadMaps, scores: Tensor) -> Tensor:
    """The highest of the scores [N, A, C] at each place of the finest level, as [N, 1, H, W]."""
    sizes = [x.shape[2:] for x in maps.maps]
    counts = [size.numel() * n for size, n in zip(sizes, maps.anchors_per_cell, strict=True)]
    levels = [
        F.interpolate(own.unflatten(1, (1, *size, -1)).amax(dim=4), sizes[0])
        for own, size in zip(scores.amax(dim=2).split(counts, dim=1), sizes, strict=True)
    ]
    return torch.stack(levels).amax(dim=0)
