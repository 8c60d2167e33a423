"""The checks of the augmentation, and of each loss with its assignment."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fusedet import ops
from fusedet.data.loading.render import Sources, render
from fusedet.detection import AnchorSpec, Predictions, Targets, TaskAlignedLoss, boxes
from fusedet.detection.anchor_losses import UNMATCHED, fused_losses, reference_losses
from fusedet.detection.anchors import tile_anchors
from fusedet.detection.head_maps import HeadMaps
from fusedet.detection.multibox import hardest_negatives, match
from fusedet.detection.quality_losses import Assignment, summed_losses
from fusedet.ops.switch import use_kernels
from fusedet.selftest.parity import (
    Deviation,
    Sampler,
    differences,
    on_both_backends,
    relative_error,
)

# More anchors than a block has threads, and more classes than share an anchor's logits.
_IMAGE, _SIDES, _PER_CELL = (72, 88), [(9, 11), (5, 6)], [4, 6]
_BATCH, _OBJECTS, _CLASSES = 3, 7, 11
# A tenth of a grey level, in the normalised image.
_PIXEL_TOLERANCE = 0.1 / 255 / 0.225
# A quality is the exponential of a difference of logarithms up to about 64, with their roundings.
_QUALITY_ROUNDINGS = 256


def rendering(random: Sampler) -> Iterator[Deviation]:
    """Check `render` on a shrunk image, a flipped one beyond its edges, and an enlarged mosaic."""
    windows = [[0, 0, 50, 40], [41, -6, -5, 30], [3, 4, 15, 13], [20, 9, 9, 21]]
    regions = [[0, 0, 1, 1], [0, 0, 1, 1], [0, 0, 0.4, 1], [0.4, 0, 1, 1]]
    tensor = partial(torch.tensor, device=random.device)
    sources = Sources(
        random.integers(256, 4, 40, 50, 3).to(torch.uint8),
        tensor([[40, 50], [31, 37], [25, 50], [40, 22]]),
        tensor(windows, dtype=torch.float32),
        torch.eye(3, 4, device=random.device) + random(4, 3, 4) / 8,
        tensor(regions, dtype=torch.float32),
        tensor([2]),
    )
    fused, reference = on_both_backends(render, sources, (19, 21))
    yield Deviation("image", float((fused - reference).abs().max()), _PIXEL_TOLERANCE)


def multibox_match(random: Sampler) -> Iterator[Deviation]:
    yield differences("match", *on_both_backends(match, _targets(random), _anchors(random), 0.5))


def multibox_mine(random: Sampler) -> Iterator[Deviation]:
    # Long rows get larger blocks, and rounded losses tie.
    for loss in (random(2, 300), random(2, 2500).round()):
        positive = random.integers(20, *loss.shape) == 0
        yield differences("negative", *on_both_backends(hardest_negatives, loss, positive, 3))


def multibox_loss(random: Sampler) -> Iterator[Deviation]:
    anchors, targets, values = _anchors(random), _targets(random), _CLASSES + 5
    with ops.backend("reference"):
        matched = match(targets, anchors, 0.4)
    counted = (matched != UNMATCHED) | (random.integers(4, *matched.shape) == 0)

    def operator(fine: Tensor, coarse: Tensor) -> Tensor:
        outputs = HeadMaps([fine, coarse], _PER_CELL, values, anchors)
        if not use_kernels(fine.device, "multibox_loss"):
            return torch.stack(reference_losses(outputs.predictions(), targets, matched)) * counted
        return torch.stack(fused_losses(outputs, targets, matched)) * counted

    for padding in (0, 3):
        levels = zip(("fine", "coarse"), _PER_CELL, _SIDES, strict=True)
        maps = {name: random(_BATCH, n * values + padding, *sides) for name, n, sides in levels}
        yield from random.compare(operator, maps)


def task_aligned_assign(random: Sampler) -> Iterator[Deviation]:
    (offsets, logits, anchors), targets = _predictions(random), _targets(random)
    predicted = boxes.decode(offsets, anchors.to(offsets.dtype))
    allowed = _QUALITY_ROUNDINGS * torch.finfo(random.dtype).eps
    for min_side in (0.0, 0.25):
        assign = TaskAlignedLoss(min_side=min_side).assign
        fused, reference = on_both_backends(assign, predicted, logits, anchors, targets)
        yield differences("box", fused.box, reference.box)
        error = relative_error(fused.quality, reference.quality.double())
        yield Deviation("quality", error, allowed)


def task_aligned_loss(random: Sampler) -> Iterator[Deviation]:
    (offsets, logits, anchors), targets = _predictions(random), _targets(random)
    table = logits.shape[:2]
    quality = (random.integers(64, *table) - 48).clamp(min=0) / 16
    assignment = Assignment(random.integers(_OBJECTS, *table), quality)

    def operator(offsets: Tensor, logits: Tensor, power: float) -> Tensor:
        predictions = Predictions(offsets, logits, anchors)
        return torch.stack(summed_losses(predictions, targets, assignment, power))

    # Not below 2, where the gradient of a nearly perfect score magnifies its rounding.
    for power in (2.0, 2.5):
        inputs = {"offsets": offsets, "logits": logits}
        yield from random.compare(partial(operator, power=power), inputs)


def _anchors(random: Sampler) -> Tensor:
    return tile_anchors(AnchorSpec().shapes(2, _IMAGE), _SIDES, [8, 16], _IMAGE).to(random.device)


def _predictions(random: Sampler) -> Predictions:
    anchors = _anchors(random)
    offsets, logits = (random(_BATCH, len(anchors), values) for values in (4, _CLASSES))
    return Predictions(offsets, logits - 2, anchors)


def _targets(random: Sampler) -> Targets:
    """Targets with padding, an empty image, a repeated box, and a box between anchor centres."""
    corners = random.integers(50, _BATCH, _OBJECTS, 2)
    truth = torch.cat((corners, corners + 4 + random.integers(30, *corners.shape)), dim=2).float()
    truth[:, 1], truth[:, 2] = truth[:, 0], truth.new_tensor([13, 29, 17, 34])
    labels = random.integers(_CLASSES, _BATCH, _OBJECTS)
    labels[1], labels[2, 4:] = -1, -1
    return Targets(truth, labels)
