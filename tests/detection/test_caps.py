import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from faster_coco_eval import COCOeval_faster

from fusedet.detection import Postprocess
from fusedet.metrics import average_precision
from fusedet.metrics.average_precision import coco_metrics, in_pieces
from fusedet.metrics.caps import CAP_KEYS, raise_caps
from fusedet.metrics.matching import match_detections
from tests.detection.test_mistakes import at, image


def perfect(objects, classes=1):
    places = [(at(place), place % classes) for place in range(objects)]
    return image([(*place, "") for place in places], [(*place, 0.9) for place in places])


@pytest.mark.parametrize(
    ("objects", "classes", "max_dets"), [(100, 1, 100), (101, 1, 300), (300, 1, 600), (300, 3, 100)]
)
def test_perfect_detections_score_1(objects, classes, max_dets):
    truth, found = perfect(objects, classes)
    metrics = coco_metrics([truth], [found], "abc"[:classes])
    assert metrics["max_dets"] == max_dets
    assert (metrics["map"], metrics["coco"][f"AR{max_dets}"]) == pytest.approx((1, 1))
    assert metrics["coco"]["AR100"] == pytest.approx(min(1, 100 * classes / objects))
    assert match_detections(truth, found).mistakes == 0


def test_cocos_own_cap_can_be_asked_for():
    truth, found = perfect(300)
    assert coco_metrics([truth], [found], "a", max_dets=100)["map"] == pytest.approx(34 / 101)


def test_a_false_box_on_an_image_without_objects_counts():
    images = [perfect(1), image([], [(at(0), 0, 0.95)])]
    assert coco_metrics(*zip(*images, strict=True), "a")["map"] == pytest.approx(0.5)


@pytest.mark.parametrize("seed", range(3))
def test_pieces_give_the_figures_of_whole_images(seed):
    rng = np.random.default_rng(seed)

    def box():  # On a grid, so that overlaps tie and land on 0.5.
        corner = rng.integers(24, size=2)
        return [*corner, *(corner + rng.integers(2, 6, size=2))]

    kinds = [""] * 10 + ["crowd", "difficult"]
    images = [
        image(
            [(box(), rng.integers(2), rng.choice(kinds)) for _ in range(objects)],
            [(box(), rng.integers(2), rng.integers(1, 9) / 10) for _ in range(count)],
        )
        for objects, count in [(260, 700), (0, 20), (30, 0), (0, 0), (350, 400)]
    ]
    truths, detections = zip(*images, strict=True)
    whole = COCOeval_faster(
        average_precision._as_coco([*map(average_precision._truth_entries, truths)], 2),
        average_precision._as_coco([*map(average_precision._detection_entries, detections)], 2),
        "bbox",
    )
    whole.params.maxDets = [1, 10, 100, 300]
    whole.evaluate()
    whole.accumulate()
    figures = coco_metrics(truths, detections, "ab", max_dets=300)["coco"]
    expected = [whole.eval["precision"][:, :, :, 0, -1].mean()]
    expected += list(whole.eval["recall"][:, :, 0].mean(axis=(0, 1)))
    names = ("AP", "AR1", "AR10", "AR100", "AR300")
    assert [figures[name] for name in names] == pytest.approx(expected, abs=1e-12)
    assert figures["AP"] > 0.005


def test_the_evaluators_tables_grow_with_the_objects_and_not_their_square():
    truth, found = perfect(1000)
    pieces = in_pieces([truth], [found], 2000)
    assert sum(len(objects.labels) * len(own.labels) for objects, own in pieces) == 1000 * 100


def test_every_object_survives_post_processing():
    truth, _ = perfect(300)
    model = SimpleNamespace(task="detect", postprocess=Postprocess())
    # Ten anchors answer each object, and the surest object's all outscore the next one's.
    boxes = torch.tensor(truth.boxes).repeat_interleave(10, dim=0)[None]
    outputs = (boxes, torch.linspace(0.9, 0.5, 3000)[None, :, None], (10, 30000))
    assert len(model.postprocess(*outputs)[0].scores) == 40
    assert raise_caps(model, [truth], ()) == dict(zip(CAP_KEYS, (600, 3000), strict=True))
    assert coco_metrics([truth], model.postprocess(*outputs), "a")["map"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("objects", "cap", "fixed", "warns"),
    [(100, 200, (), False), (300, 200, CAP_KEYS, True), (300, 50, (), True), (300, 900, (), False)],
)
def test_a_cap_that_is_enough_or_was_chosen_stays(caplog, objects, cap, fixed, warns):
    model = SimpleNamespace(task="detect", postprocess=Postprocess(max_detections=cap))
    with caplog.at_level(logging.WARNING):
        raise_caps(model, [perfect(objects)[0]], fixed)
    assert model.postprocess.max_detections == cap
    assert (f"max_detections={cap} is too few" in caplog.text) == warns
