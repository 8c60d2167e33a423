import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch.testing import assert_close

from fusedet.detection import Predictions, Targets, TaskAlignedLoss, boxes
from fusedet.detection.anchors import tile_anchors
from tests.detection.test_boxes_and_anchors import random_boxes
from tests.detection.test_multibox import ANCHORS


def assign_one_image(predicted, scores, truth, labels):
    """{anchor: (box, quality)}, written out box by box."""
    overlap = torchvision.ops.box_iou(truth, predicted).double()
    alignment = scores.T[labels].double() ** 0.5 * overlap**6
    owners = {}
    for box, (x0, y0, x1, y1) in enumerate(truth.tolist()):
        inside = [
            a for a, (x, y, _, _) in enumerate(ANCHORS.tolist()) if x0 < x < x1 and y0 < y < y1
        ]
        for anchor in sorted(inside, key=lambda a: -alignment[box, a])[:10]:
            if anchor not in owners or overlap[box, anchor] > overlap[owners[anchor], anchor]:
                owners[anchor] = box
    assigned = {}
    for anchor, box in owners.items():
        own = [a for a in owners if owners[a] == box]
        assigned[anchor] = (
            box,
            alignment[box, anchor] / alignment[box, own].max() * overlap[box, own].max(),
        )
    return assigned


def test_the_batched_loss_equals_a_loop_over_boxes():
    counts = [5, 0, 2]
    truth = torch.stack([random_boxes(5) for _ in counts]) + torch.tensor([0, 0, 10, 10])
    truth[0, 1] = truth[0, 0] + 2  # so that two boxes want the same anchors
    labels = torch.randint(3, (3, 5))
    offsets, logits = torch.randn(3, len(ANCHORS), 4), torch.randn(3, len(ANCHORS), 3)
    predicted, wanted, box_loss = boxes.decode(offsets, ANCHORS), torch.zeros_like(logits), 0
    for image, count in enumerate(counts):
        labels[image, count:] = -1
        own = (
            predicted[image],
            logits[image].sigmoid(),
            truth[image, :count],
            labels[image, :count],
        )
        for anchor, (box, quality) in assign_one_image(*own).items():
            wanted[image, anchor, labels[image, box]] = quality
            pair = (predicted[image, anchor], truth[image, box])
            box_loss += quality.float() * torchvision.ops.generalized_box_iou_loss(*pair)
    entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    class_loss = (entropy * (logits.sigmoid() - wanted) ** 2).sum()
    losses = TaskAlignedLoss()(Predictions(offsets, logits, ANCHORS), Targets(truth, labels))
    assert_close(losses, {"box": 2 * box_loss / wanted.sum(), "class": class_loss / wanted.sum()})


def test_a_box_between_the_centres_still_gets_an_anchor():
    targets = Targets(torch.tensor([[[61.0, 61, 66, 66]]]), torch.tensor([[0]]))
    loss = TaskAlignedLoss()
    assignment = loss.assign(
        boxes.to_corners(ANCHORS)[None], torch.zeros(1, len(ANCHORS), 1), ANCHORS, targets
    )
    assert ANCHORS[assignment.quality[0] > 0][:, :2].tolist() == [[60, 60]]
    assert not loss.fits(targets.boxes[0], ANCHORS).any()


@pytest.mark.parametrize("upright", [False, True])
def test_a_thin_box_between_two_rows_gets_the_nearer_one(everywhere, upright):
    """The centres lie at 4, 12, 20 and so on, and a quarter of an anchor is one cell."""
    order, device = [1, 0, 3, 2] if upright else [0, 1, 2, 3], everywhere.device
    anchors = tile_anchors([[(32, 32)]], [(8, 8)], [8], (64, 64)).to(device)
    box = torch.tensor([[[10.0, 13, 42, 16]]], device=device)[..., order]
    targets = Targets(box, torch.tensor([[0]], device=device))

    def centres(min_side):
        outputs = box.expand(1, 64, 4), torch.zeros(1, 64, 1, device=device)
        assignment = TaskAlignedLoss(min_side=min_side).assign(*outputs, anchors, targets)
        return anchors[assignment.quality[0] > 0][:, order[:2]].tolist()

    assert centres(0.25) == [[x, 12] for x in (12, 20, 28, 36)]
    assert centres(0) == [[28, 12]]


def test_a_batch_without_objects_teaches_background():
    offsets, logits = (torch.randn(2, len(ANCHORS), n, requires_grad=True) for n in (4, 3))
    empty = Targets(torch.zeros(2, 1, 4), torch.full((2, 1), -1))
    sum(TaskAlignedLoss()(Predictions(offsets, logits, ANCHORS), empty).values()).backward()
    assert not offsets.grad.any()
    assert (logits.grad > 0).all()
