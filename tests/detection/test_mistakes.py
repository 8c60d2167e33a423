"""Matching, precision and recall, the best threshold and the confusion matrix."""

import numpy as np
import pytest
import torch

from fusedet.detection import Detections, GroundTruth
from fusedet.metrics.average_precision import coco_metrics
from fusedet.metrics.matching import match_detections
from fusedet.metrics.mistakes import confusion_matrix, error_breakdown
from fusedet.metrics.precision_recall import best_f1, curve

CAT, DOG = 0, 1


def at(place, width=10):
    return [100 * place, 0, 100 * place + width, 10]


def image(objects, detections):
    """From objects (box, label, kind) and detections (box, label, score)."""
    boxes = np.array([box for box, _, _ in objects], dtype=float).reshape(-1, 4)
    kinds = (np.array([o[2] == kind for o in objects], bool) for kind in ("crowd", "difficult"))
    truth = GroundTruth(boxes, np.array([o[1] for o in objects], int), np.ones(len(boxes)), *kinds)
    return truth, Detections(
        torch.tensor([box for box, _, _ in detections], dtype=torch.float64).reshape(-1, 4),
        torch.tensor([score for _, _, score in detections]),
        torch.tensor([label for _, label, _ in detections], dtype=torch.int64),
    )


@pytest.fixture
def images():
    """Four objects. By score: a hit, its double, a hit, a dog taken for a cat, a hit, a ghost."""
    first = image(
        [(at(0), CAT, ""), (at(1), DOG, "")],
        [(at(1), CAT, 0.6), (at(0), CAT, 0.8), (at(0), CAT, 0.9)],
    )
    second = image([(at(0), CAT, ""), (at(1), DOG, "")], [(at(0), CAT, 0.7), (at(1), DOG, 0.5)])
    return [
        match_detections(*first),
        match_detections(*second),
        match_detections(*image([], [(at(0), DOG, 0.2)])),
    ]


def test_the_error_breakdown(images):
    large, medium = [0, 100, 200, 300], [500, 500, 550, 550]
    third = image(
        [(large, CAT, ""), (medium, DOG, "")],
        [
            ([0, 100, 60, 300], CAT, 0.9),
            ([150, 100, 200, 300], CAT, 0.8),
            ([500, 500, 510, 550], CAT, 0.7),
        ],
    )
    errors = error_breakdown([*images, match_detections(*third)])
    assert {kind: list(row.values()) for kind, row in errors.items()} == {
        "found": [3, 0, 0],
        "misplaced": [0, 0, 1],
        "wrong_class": [1, 0, 0],
        "missed": [0, 1, 0],
        "duplicate": [1, 0, 1],
        "background": [2, 0, 0],
    }


def test_the_curves(images):
    overall, dogs = curve(images), curve(images, DOG)
    assert overall.precision == pytest.approx([1, 1 / 2, 2 / 3, 2 / 4, 3 / 5, 3 / 6])
    assert overall.recall == pytest.approx([1 / 4, 1 / 4, 2 / 4, 2 / 4, 3 / 4, 3 / 4])
    assert (dogs.precision.tolist(), dogs.recall.tolist()) == ([1, 0.5], [0.5, 0.5])
    assert best_f1(overall) == pytest.approx(
        {"score_threshold": 0.499, "f1": 2 / 3, "precision": 3 / 5, "recall": 3 / 4}
    )


def test_the_confusion_matrix_follows_the_threshold(images):
    def matrix(threshold):
        return confusion_matrix([image.above(threshold) for image in images], 2).tolist()

    assert matrix(0) == [[2, 0, 0], [1, 1, 0], [1, 1, 0]]
    assert matrix(0.65) == [[2, 0, 0], [0, 0, 2], [1, 0, 0]]
    assert matrix(1) == [[0, 0, 2], [0, 0, 2], [0, 0, 0]]
    assert [image.mistakes for image in images] == [3, 0, 1]


def test_a_wrong_class_does_not_take_an_object_from_the_right_one():
    judged = match_detections(*image([(at(0), CAT, "")], [(at(0), DOG, 0.9), (at(0), CAT, 0.3)]))
    assert confusion_matrix([judged], 2).tolist() == [[1, 0, 0], [0, 0, 0], [0, 1, 0]]


def test_crowds_and_difficult_objects_count_neither_way():
    objects = [(at(0, 90), CAT, "crowd"), (at(0), CAT, ""), (at(1), CAT, "difficult")]
    objects.append((at(2), DOG, "difficult"))
    in_crowd = [(at(0), CAT, 0.9), (at(0), CAT, 0.8), (at(0.5), CAT, 0.7), (at(0.5), DOG, 0.6)]
    judged = match_detections(*image(objects, [*in_crowd, (at(1), CAT, 0.5), (at(1), CAT, 0.4)]))
    assert judged.scores == pytest.approx([0.9, 0.6, 0.4])
    assert judged.hits.tolist() == [True, False, False]
    assert not judged.missed.any()


@pytest.mark.parametrize(("hit", "ghost"), [(0.8, 0.1), (0.9, 0.1), (0.50004, 0.50001)])
def test_the_threshold_parts_the_scores_in_float32(hit, ghost):
    truth, found = image([(at(0), CAT, "")], [(at(0), CAT, hit), (at(1), CAT, ghost)])
    best = best_f1(curve([match_detections(truth, found)]))
    assert best["f1"] == 1
    assert (found.scores > best["score_threshold"]).tolist() == [True, False]


def test_equal_scores_are_kept_together():
    judged = match_detections(*image([(at(0), CAT, "")], [(at(0), CAT, 0.5), (at(1), CAT, 0.5)]))
    assert best_f1(curve([judged]))["precision"] == 0.5


@pytest.mark.parametrize("objects", [[], [(at(0), CAT, "")]])
@pytest.mark.parametrize("detections", [[], [(at(1), CAT, 0.5)]])
def test_without_a_hit_there_is_no_threshold(objects, detections):
    assert best_f1(curve([match_detections(*image(objects, detections))])) is None


@pytest.mark.parametrize("seed", range(5))
def test_the_curves_give_the_evaluators_ap50(seed):
    rng = np.random.default_rng(seed)

    def box():  # On a small grid, so that overlaps tie and land on 0.5.
        corner = rng.integers(6, size=2)
        return [*corner, *(corner + rng.integers(2, 6, size=2))]

    kinds = ["", "", "", "crowd", "difficult"]
    pairs = [
        image(
            [(box(), rng.integers(2), rng.choice(kinds)) for _ in range(12)],
            [(box(), rng.integers(2), rng.random()) for _ in range(count)],
        )
        for count in (0, 5, 30, 60, 260)
    ]
    expected = coco_metrics(*zip(*pairs, strict=True), ["cat", "dog"])["per_class"]
    for label, row in enumerate(expected.values()):
        points = curve([match_detections(*pair) for pair in pairs], label)
        best = [points.precision[points.recall >= r].max(initial=0) for r in np.linspace(0, 1, 101)]
        assert np.mean(best) == pytest.approx(row["map50"], abs=1e-12)
