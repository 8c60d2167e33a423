"""The self-tests of augmentation, losses and NMS. `check_NAME` belongs to the operator NAME."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet import ops
from fusedet.data.loading.render import Sources, render
from fusedet.detection import (
    AnchorSpec,
    ClassAgnosticNMS,
    MultiBoxLoss,
    Postprocess,
    Predictions,
    Targets,
    TaskAlignedLoss,
    boxes,
)
from fusedet.detection.anchor_losses import UNMATCHED, fused_losses, reference_losses
from fusedet.detection.anchors import tile_anchors
from fusedet.detection.multibox import hardest_negatives, match
from fusedet.detection.postprocess import Padded
from fusedet.detection.quality_losses import Assignment, summed_losses
from fusedet.detection.structures import HeadMaps
from fusedet.ops.switch import use_kernels
from fusedet.selftest.parity import (
    Deviation,
    SeededTensors,
    differences,
    on_both_backends,
    relative_error,
)

# More anchors than a CUDA block has threads, and more classes than threads work on one anchor.
_IMAGE, _SIDES, _PER_CELL = (72, 88), [(9, 11), (5, 6)], [4, 6]
_BATCH, _OBJECTS, _CLASSES = 3, 7, 11
# A tenth of a grey level, in the normalised image.
_PIXEL_TOLERANCE = 0.1 / 255 / 0.225
# A quality is exp(a - b) for logarithms of up to about 64, which magnifies their rounding errors.
_QUALITY_ROUNDINGS = 256
# More candidates than a GPU suppresses in one round, on an image so small that few survive.
_NMS_IMAGE, _NMS_ANCHORS, _NMS_CLASSES, _NMS_ROWS = (16, 20), 300, 5, 8
# A union of up to 512 whole pixels has no IoU within 2e-4 of this.
_NMS_IOU = 1 / 4 + 1 / 4096
# A score or an edge takes an exponential and a few float32 operations, on either backend.
_NMS_TOLERANCE = 16 * torch.finfo(torch.float32).eps


def check_render(random: SeededTensors) -> Iterator[Deviation]:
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


def check_multibox_match(random: SeededTensors) -> Iterator[Deviation]:
    yield differences("match", *on_both_backends(match, _targets(random), _anchors(random), 0.5))


def check_multibox_mine(random: SeededTensors) -> Iterator[Deviation]:
    # The longer rows use larger CUDA blocks, and their losses are rounded so that some tie.
    for loss in (random(2, 300), random(2, 2500).round()):
        positive = random.integers(20, *loss.shape) == 0
        yield differences("negative", *on_both_backends(hardest_negatives, loss, positive, 3))


def check_multibox_loss(random: SeededTensors) -> Iterator[Deviation]:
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


def check_task_aligned_assign(random: SeededTensors) -> Iterator[Deviation]:
    (offsets, logits, anchors), targets = _predictions(random), _targets(random)
    predicted = boxes.decode(offsets, anchors.to(offsets.dtype))
    allowed = _QUALITY_ROUNDINGS * torch.finfo(random.dtype).eps
    for min_side in (0.0, 0.25):
        assign = TaskAlignedLoss(min_side=min_side).assign
        fused, reference = on_both_backends(assign, predicted, logits, anchors, targets)
        yield differences("box", fused.box, reference.box)
        error = relative_error(fused.quality, reference.quality.double())
        yield Deviation("quality", error, allowed)


def check_task_aligned_loss(random: SeededTensors) -> Iterator[Deviation]:
    (offsets, logits, anchors), targets = _predictions(random), _targets(random)
    table = logits.shape[:2]
    quality = (random.integers(64, *table) - 48).clamp(min=0) / 16
    assignment = Assignment(random.integers(_OBJECTS, *table), quality)

    def operator(offsets: Tensor, logits: Tensor, power: float) -> Tensor:
        predictions = Predictions(offsets, logits, anchors)
        return torch.stack(summed_losses(predictions, targets, assignment, power))

    # With a power below 2, the gradient would magnify the rounding of a nearly perfect score.
    for power in (2.0, 2.5):
        inputs = {"offsets": offsets, "logits": logits}
        yield from random.compare(partial(operator, power=power), inputs)


def check_batched_nms(random: SeededTensors) -> Iterator[Deviation]:
    """Check NMS on scores that tie exactly or lie far apart, so that rounding decides nothing."""
    offsets, anchors = _whole_pixel_boxes(random)
    corners = boxes.decode(offsets, anchors)
    # Each anchor has one of a few rows of logits. The classes' logits all differ, and the rows'
    # sums differ so little that softmax keeps their order.
    steps = random.integers(2**30, _NMS_ROWS, _NMS_CLASSES).argsort() * _NMS_ROWS
    rows = (steps + torch.arange(_NMS_ROWS, device=random.device)[:, None]) / 16 - 2
    rows = F.pad(rows, (1, 0), value=2).to(random.dtype)
    chosen = random.integers(_NMS_ROWS, *offsets.shape[:2])
    outputs = torch.cat((offsets, rows[chosen]), dim=2)
    shared: dict[str, Any] = {"candidates_per_class": _NMS_ANCHORS // 2, "nms_iou": _NMS_IOU}
    for loss, first, most in ((MultiBoxLoss(), 0, 10), (TaskAlignedLoss(), 1, 50)):
        scores = loss.scores(rows[:, first:])
        threshold = float(scores.flatten().sort().values[9:11].mean())
        postprocess = Postprocess(score_threshold=threshold, max_detections=most, **shared)
        predictions = Predictions(outputs[..., :4], outputs[..., 4 + first :], anchors)
        with ops.backend("fused"):
            found = postprocess.of_predictions(predictions, loss, _NMS_IMAGE)
        yield from _compare_detections(found, postprocess, corners, scores[chosen])
    # Precomputed scores can also tie between classes.
    postprocess, scores = ClassAgnosticNMS(**shared), steps[chosen] / 32
    with ops.backend("fused"):
        found = postprocess.of_boxes(corners, scores, _NMS_IMAGE)
    yield from _compare_detections(found, postprocess, corners, scores)


def _compare_detections(
    found: Padded, postprocess: Postprocess, corners: Tensor, scores: Tensor
) -> Iterator[Deviation]:
    with ops.backend("reference"):  # On the CPU, to avoid a GPU sync for each image.
        expected = postprocess.of_boxes(corners.cpu(), scores.cpu(), _NMS_IMAGE)
    for name, fused, reference in zip(("box", "score"), found, expected, strict=False):
        yield Deviation(name, relative_error(fused.cpu(), reference.double()), _NMS_TOLERANCE)
    yield differences("label", found[2].cpu(), expected[2])


def _whole_pixel_boxes(random: SeededTensors) -> tuple[Tensor, Tensor]:
    """Offsets for two images and anchors that decode to whole pixels, some beyond the edge."""
    offsets = random(_NMS_ANCHORS, 4)
    sides = 8 + random.integers(9, _NMS_ANCHORS, 2)
    centres = random.integers(16, _NMS_ANCHORS, 2) - 4 + sides / 2
    sizes = sides / (boxes.SIZE_VARIANCE * offsets[:, 2:].double()).exp()
    centres = centres - boxes.CENTRE_VARIANCE * offsets[:, :2].double() * sizes
    offsets = offsets.repeat(2, 1, 1)
    # Move a different set of boxes out of each image, so that the two results differ.
    offsets[..., 0].masked_fill_(random.integers(8, 2, _NMS_ANCHORS) == 0, 1000)
    return offsets, torch.cat((centres, sizes), dim=1).float()


def _anchors(random: SeededTensors) -> Tensor:
    return tile_anchors(AnchorSpec().shapes(2, _IMAGE), _SIDES, [8, 16], _IMAGE).to(random.device)


def _predictions(random: SeededTensors) -> Predictions:
    anchors = _anchors(random)
    offsets, logits = (random(_BATCH, len(anchors), values) for values in (4, _CLASSES))
    return Predictions(offsets, logits - 2, anchors)


def _targets(random: SeededTensors) -> Targets:
    """Targets with padding, an empty image, a repeated box, and a box between anchor centres."""
    corners = random.integers(50, _BATCH, _OBJECTS, 2)
    truth = torch.cat((corners, corners + 4 + random.integers(30, *corners.shape)), dim=2).float()
    truth[:, 1], truth[:, 2] = truth[:, 0], truth.new_tensor([13, 29, 17, 34])
    labels = random.integers(_CLASSES, _BATCH, _OBJECTS)
    labels[1], labels[2, 4:] = -1, -1
    return Targets(truth, labels)
