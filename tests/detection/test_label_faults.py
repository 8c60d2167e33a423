"""Each kind of fault is found, once, and right labels draw none."""

import numpy as np
import pytest
import torch

from fusedet.detection import Detections, GroundTruth
from fusedet.metrics.label_faults import find_faults

A, B, C = [0, 0, 50, 50], [100, 0, 150, 50], [200, 0, 250, 50]


def truth(boxes, labels, crowd=False):
    flags = np.full(len(labels), crowd)
    boxes = np.array(boxes, float).reshape(-1, 4)
    return GroundTruth(boxes, np.array(labels, int), np.ones(len(labels)), flags, flags)


def faults_of(labelled, boxes=(A, B, C), labels=(0, 1, 0)):
    """The faults of one image, among others whose labels the model repeats."""

    def sure(boxes, labels):
        boxes, labels = torch.tensor(boxes).reshape(-1, 4), torch.tensor(labels, dtype=torch.int64)
        return Detections(boxes.double(), torch.full((len(labels),), 0.9), labels)

    truths = [labelled, *[truth([A, B, C], [0, 1, 0])] * 20]
    faults = find_faults(truths, [sure(boxes, labels), *[sure([A, B, C], [0, 1, 0])] * 20], 2)
    assert all(fault.image == 0 and 0.5 < fault.score <= 1 for fault in faults)
    return [(f.kind, f.box, f.label, f.suggested_box, f.suggested_label) for f in faults]


@pytest.mark.parametrize(
    ("boxes", "labels", "expected"),
    [
        ([A, B, C], [0, 1, 0], []),
        ([A, C], [0, 0], [("missing", B, None, B, 1)]),
        ([A, B, C], [0, 0, 0], [("class", B, 0, B, 1)]),
        ([A, [125, 0, 175, 50], C], [0, 1, 0], [("position", [125, 0, 175, 50], 1, B, 1)]),
        ([A, [110, 10, 140, 40], C], [0, 1, 0], [("position", [110, 10, 140, 40], 1, B, 1)]),
        ([A, [102, 0, 152, 50], C], [0, 1, 0], []),
    ],
    ids=["right", "missing", "class", "moved", "too small", "nearly right"],
)
def test_a_fault_is_found_once_and_as_its_kind(boxes, labels, expected):
    assert faults_of(truth(boxes, labels)) == expected


def test_crowds_and_empty_images():
    assert faults_of(truth([[0, 0, 300, 60]], [0], crowd=True)) == []
    assert faults_of(truth([A], [0]), [], []) == []
    assert faults_of(truth([], []), [A, A], [0, 1])[0][:2] == ("missing", A)
    assert len(faults_of(truth([], []), [A, A], [0, 1])) == 1


def test_a_class_that_is_seldom_labelled_ranks_below_one_that_always_is():
    found = Detections(
        torch.tensor([A, B]).double(), torch.tensor([0.9, 0.6]), torch.tensor([0, 1])
    )
    truths = [truth([], []), *[truth([A, B], [0, 1])] * 20, *[truth([B], [1])] * 10]
    faults = find_faults(truths, [found] * len(truths), 2)
    assert [fault.suggested_label for fault in faults] == [1] + [0] * 11


def test_a_confusion_that_the_model_makes_all_the_time_ranks_below_a_rare_one():
    def seen(label):
        return Detections(torch.tensor([A]).double(), torch.tensor([0.9]), torch.tensor([label]))

    pairs = [(2, 0), *[(1, 0)] * 8, *[(label, label) for label in range(3)] * 20]
    faults = find_faults([truth([A], [a]) for a, _ in pairs], [seen(b) for _, b in pairs], 3)
    assert [fault.label for fault in faults] == [2] + [1] * 8
    assert faults[0].score > 5 * faults[1].score
