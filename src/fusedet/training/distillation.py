"""Learning from a trained detector's features, scores and boxes, beside the labels."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet import ops
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.data import Record
from fusedet.data.images import read_image
from fusedet.deploy.predictor import load
from fusedet.detection import GroundTruth, Predictions, Targets, boxes
from fusedet.detection.structures import Size
from fusedet.errors import UserError
from fusedet.models import Detector
from fusedet.models.build import restore_model, takes_size
from fusedet.training.feature_matching import FeatureMatching, confidence_map

log = logging.getLogger(__name__)

# Below this score the teacher's box is that of no object.
_LEAST_BOX_SCORE = 0.1
_BOX_WEIGHT, _FEATURE_WEIGHT = 2.0, 8.0
_ANCHORS_AT_ONCE, _LABELLED_AT_ONCE = 512, 8


class Teacher:
    """A frozen detector. It is no module, so that it stays out of checkpoints and of DDP.

    Args:
        model: Any detector. A student's anchor learns from the one that overlaps it most.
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

    def take_on(self, student: Detector, size: Size) -> None:
        """Has `losses` match the student's features too, on images of about this size."""
        # On the student, its buffers change device with it, and a graph's trial steps are undone.
        student.feature_matching = FeatureMatching(student, self.model, size)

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
            if (matching := getattr(student, "feature_matching", None)) and matching.places:
                misfit = matching(features, wanted_features, confidence_map(wanted, scores))
                taught["features"] = _FEATURE_WEIGHT * misfit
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
    teacher = load(source, device).selecting(classes, None)
    own = np.array([classes.index(name) if name in classes else -1 for name in teacher.classes])
    size, scaling = teacher.framing.decoded_for, teacher.framing.scaling
    images = (read_image(record.path, size, scaling) for record in records)
    batches = teacher.in_batches(images, _LABELLED_AT_ONCE)
    results: Any = (found for b in batches for found in teacher.infer(b, teacher.score_threshold))
    labelled = []
    for record, found in zip(records, results, strict=True):
        areas = boxes.area(corners := found.boxes.float()).numpy()
        plain = np.zeros(len(areas), dtype=bool)
        columns = (corners.numpy(), own[found.labels.numpy()], areas, plain, plain)
        truth = GroundTruth(*(column[areas > 0] for column in columns))
        labelled.append(replace(record, truth=truth))
    log.info("  It found %d objects.", sum(len(record.truth.labels) for record in labelled))
    return labelled
