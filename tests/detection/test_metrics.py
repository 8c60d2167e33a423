import numpy as np
import pytest
import torch

from fusedet.detection import Detections, GroundTruth
from fusedet.metrics.average_precision import coco_metrics, voc07_average_precision

A, B, C = [0, 0, 50, 50], [100, 100, 200, 200], [300, 300, 340, 340]
INSIDE_B = [110, 110, 130, 130]


def truth(*boxes, crowd=(), difficult=()):
    corners = np.array(boxes, dtype=float).reshape(-1, 4)
    flags = (
        np.array([box in marked for box in boxes], dtype=bool) for marked in (crowd, difficult)
    )
    areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
    return GroundTruth(corners, np.zeros(len(boxes), dtype=int), areas, *flags)


def found(*boxes):
    """Best first."""
    scores = torch.linspace(0.9, 0.1, len(boxes))
    return Detections(
        torch.tensor(boxes).float().view(-1, 4), scores, torch.zeros(len(boxes)).long()
    )


@pytest.mark.parametrize(
    ("labelled", "detected", "expected"),
    [
        (truth(A), found(A), 1),
        (truth(A), found(), 0),
        (truth(A), found(C, A), 0.5),
        (truth(A, B, crowd=[B]), found(INSIDE_B, INSIDE_B, A), 1),
        (truth(A, B, difficult=[B]), found(A), 1),
        (truth(A, B, difficult=[B]), found(B, A), 1),
        # Unlike a crowd, a difficult box excuses only a detection that fits it.
        (truth(A, B, difficult=[B]), found(INSIDE_B, A), 0.5),
        (truth(), found(A), 0),
    ],
)
def test_coco_map(labelled, detected, expected):
    metrics = coco_metrics([labelled], [detected], ["thing"])
    assert (metrics["map"], metrics["map50"]) == pytest.approx((expected, expected))


def test_a_class_without_objects_has_no_figure_and_does_not_count():
    metrics = coco_metrics([truth(A), truth()], [found(A), found()], ["thing", "absent"])
    assert metrics["per_class"]["absent"] == {"map": None, "map50": None, "objects": 0}
    assert metrics["map"] == pytest.approx(1)
    assert metrics["coco"]["APs"] is None


@pytest.mark.parametrize(
    ("labelled", "detected", "expected"),
    [
        (truth(A), found(), 0),
        (truth(A, B), found(A), 6 / 11),
        (truth(A, B), found(A, C, B), (6 + 5 * 2 / 3) / 11),
        (truth(A, B), found(A, A, B), (6 + 5 * 2 / 3) / 11),
        (truth(A, B, difficult=[B]), found(B, B, A), 1),
        # COCO would hand the second detection the other, overlapping box.
        (truth(A, [0, 0, 50, 60]), found(A, A), 6 / 11),
    ],
)
def test_voc07(labelled, detected, expected):
    assert voc07_average_precision([labelled], [detected], 2) == [pytest.approx(expected), None]
