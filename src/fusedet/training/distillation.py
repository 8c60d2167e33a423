"""Learning from a trained detector's features, scores and boxes, beside the labels."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet import ops
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.data import Record
from fusedet.deploy.predictor import load
from fusedet.detection import GroundTruth, Predictions, Targets, boxes
from fusedet.detection.structures import HeadMaps, Size
from fusedet.errors import UserError
from fusedet.models import Detector
from fusedet.models.build import restore_model, takes_size

log = logging.getLogger(__name__)

# Below this score the teacher's box is that of no object.
_LEAST_BOX_SCORE = 0.1
_BOX_WEIGHT, _FEATURE_WEIGHT = 2.0, 8.0
_ANCHORS_AT_ONCE = 512
# Keeps a map with few cells from fitting anything by chance.
_RIDGE = 0.1
_FINEST_STRIDE = 8


class Teacher:
    """A frozen detector. It is no module, so that it stays out of checkpoints and of DDP.

    Args:
        model: The detector.
        labels: Its label for each of the student's classes.
        share: Of each batch's images, how many it looks at.
    """

    def __init__(self, model: Detector, labels: Sequence[int], share: float = 1.0) -> None:
        self.model = model.requires_grad_(False).eval()
        self.labels = torch.tensor(labels)
        self.share = share
        self._nearest: dict[tuple[int, ...], Tensor] = {}
        self._fixed_weights = ops.FixedWeights()

    def to(self, device: torch.device) -> None:
        self.model, self.labels = self.model.to(device), self.labels.to(device)

    def losses(self, student: Detector, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        """The student's own losses, and its distances from the teacher's answers and features."""
        features = student.features(images)
        maps = student.head_maps(images, features)
        count = math.ceil(self.share * len(images))
        with torch.no_grad(), self._fixed_weights:
            wanted_features = self.model.features(images[:count])
            wanted = self.model.head_maps(images[:count], wanted_features)
        with torch.autocast(images.device.type, enabled=False):
            answers = maps._replace(maps=[x[:count] for x in maps.maps]).predictions()
            corners, scores = self.model.boxes_and_scores(wanted.predictions())
            scores = scores[..., self.labels]
            nearest = self._nearest_anchors(images, maps.anchors, wanted.anchors)
            taught = {
                "teacher": _answer_loss(student, answers, corners[:, nearest], scores[:, nearest])
            }
            pairs = [
                (own[:count], other)
                for kinds in zip(features, wanted_features, strict=True)
                for own, other in _of_equal_sizes(*kinds, images.shape[3] / _FINEST_STRIDE)
            ]
            if pairs:
                confidence = _confidence_map(wanted, scores)
                misfits = [unexplained_variance(*pair, confidence) for pair in pairs]
                taught["features"] = _FEATURE_WEIGHT * torch.stack(misfits).mean()
        return student.loss.of_maps(maps, targets) | taught

    def _nearest_anchors(self, images: Tensor, students: Tensor, own: Tensor) -> Tensor:
        if (size := tuple(images.shape[2:])) not in self._nearest:
            own, parts = boxes.to_corners(own), students.split(_ANCHORS_AT_ONCE)
            best = [boxes.iou(boxes.to_corners(some)[:, None], own).argmax(1) for some in parts]
            self._nearest[size] = torch.cat(best)
        return self._nearest[size]


def _answer_loss(
    student: Detector, answers: Predictions, wanted_corners: Tensor, wanted: Tensor
) -> Tensor:
    corners, scores = student.boxes_and_scores(answers)
    # Unlike binary_cross_entropy, this lets a diverged model's NaN reach the loss's check.
    entropy = F.binary_cross_entropy_with_logits(scores.logit(eps=1e-6), wanted, reduction="none")
    weights = F.threshold(wanted.amax(dim=2), _LEAST_BOX_SCORE, 0)
    misfit = 1 - boxes.generalized_iou(corners, wanted_corners)
    total = (entropy * (scores - wanted) ** 2).sum() + _BOX_WEIGHT * (misfit * weights).sum()
    return total / weights.sum().clamp(min=1)


def _of_equal_sizes(
    own: Iterable[Tensor], others: Iterable[Tensor], widest: float
) -> list[tuple[Tensor, Tensor]]:
    """The deepest map of each size that both have, unless it is too wide or frozen."""
    ours, theirs = ({x.shape[2:]: x for x in maps} for maps in (own, others))
    return [
        (x, theirs[size])
        for size, x in ours.items()
        if size in theirs and size[1] <= math.ceil(widest) and x.requires_grad
    ]


def _confidence_map(maps: HeadMaps, scores: Tensor) -> Tensor:
    """The highest of the scores [N, A, C] at each place of the finest level, as [N, 1, H, W]."""
    sizes = [x.shape[2:] for x in maps.maps]
    counts = [size.numel() * n for size, n in zip(sizes, maps.anchors_per_cell, strict=True)]
    levels = [
        F.interpolate(own.unflatten(1, (1, *size, -1)).amax(dim=4), sizes[0])
        for own, size in zip(scores.amax(dim=2).split(counts, dim=1), sizes, strict=True)
    ]
    return torch.stack(levels).amax(dim=0)


def unexplained_variance(own: Tensor, wanted: Tensor, confidence: Tensor) -> Tensor:
    """The share of the variance of maps [N, D, H, W] that no 1x1 convolution of `own` gives.

    The best convolution is solved for in each step, so nothing is trained or stored for it. Half
    of the weight goes to the cells by their `confidence`, or background would drown the objects.
    """
    weights = F.interpolate(confidence, own.shape[2:], mode="area").flatten() + 1e-6
    weights = (weights / weights.sum() + 1 / len(weights)) / 2

    def standardised(maps: Tensor) -> Tensor:
        rows = maps.movedim(1, -1).flatten(0, 2).float()
        rows = (rows - weights @ rows) * weights.sqrt()[:, None]
        return rows * (rows.square().sum(dim=0) + 1e-5).rsqrt()

    inputs, outputs = standardised(own), standardised(wanted)
    with torch.no_grad():  # At the optimum, the loss has no gradient through it.
        gram = inputs.T @ inputs + _RIDGE * torch.eye(inputs.shape[1], device=own.device)
        best = torch.cholesky_solve(inputs.T @ outputs, torch.linalg.cholesky_ex(gram).L)
    misfit = (inputs @ best - outputs).square().sum() + _RIDGE * best.square().sum()
    return misfit / outputs.shape[1]


def load_teacher(
    source: str, classes: Sequence[str], sizes: Sequence[Size], share: float = 1.0
) -> Teacher:
    """The detector in a checkpoint or a run's folder, to teach `classes` on images of `sizes`."""
    try:
        stored = read_checkpoint(Path(source).expanduser())
        model = restore_model(stored, stored.config["model"], stored.image_size)
        if not isinstance(model, Detector):
            raise UserError(f"{stored.path} is a classifier. Give a detector's checkpoint.")
        if unknown := [name for name in classes if name not in stored.classes]:
            raise UserError(f"{stored.path} lacks the classes {unknown}. Train it on this data.")
        for size in sizes:
            if not takes_size(model, size):
                raise UserError(
                    f"{stored.path} cannot run at {size[0]}x{size[1]} px. Change data.image_size "
                    "or data.augment.patch."
                )
    except UserError as error:
        raise UserError(f"teacher: {error}") from error
    return Teacher(model, [stored.classes.index(name) for name in classes], share)


def labelled_by(
    source: str, records: Sequence[Record], classes: Sequence[str], device: torch.device
) -> list[Record]:
    """The records with the boxes that the teacher finds above its own threshold."""
    log.info("The teacher labels %d images.", len(records))
    results = load(source, device).predict([record.path for record in records], classes=classes)
    labelled = []
    for record, result in zip(records, results, strict=True):
        areas = boxes.area(result.boxes).numpy()
        labels = np.array([classes.index(name) for name in result.names], dtype=np.int64)
        plain = np.zeros(len(labels), dtype=bool)
        columns = (result.boxes.numpy(), labels, areas, plain, plain)
        truth = GroundTruth(*(column[areas > 0] for column in columns))
        labelled.append(replace(record, truth=truth))
    log.info("  It found %d objects.", sum(len(record.truth.labels) for record in labelled))
    return labelled
