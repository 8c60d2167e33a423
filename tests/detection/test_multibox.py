import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch.testing import assert_close

from fusedet.detection import AnchorSpec, MultiBoxLoss, Predictions, Targets, boxes
from fusedet.detection.anchors import tile_anchors
from fusedet.detection.multibox import hardest_negatives, match
from tests.detection.test_boxes_and_anchors import random_boxes

ANCHORS = tile_anchors(
    AnchorSpec().shapes(2, (160, 160)), [(20, 20), (10, 10)], [8, 16], (160, 160)
)


def loss_of_one_image(offsets, logits, truth, labels):
    """The paper's definition, written out for one image."""
    classes, wanted = torch.zeros(len(ANCHORS), dtype=torch.long), torch.zeros(len(ANCHORS), 4)
    if len(truth):
        overlap = torchvision.ops.box_iou(truth, boxes.to_corners(ANCHORS))
        pairs = [(overlap[:, a].argmax(), a) for a in torch.where(overlap.amax(0) > 0.5)[0]]
        for box, anchor in pairs + list(enumerate(overlap.argmax(1))):
            classes[anchor] = labels[box] + 1
            wanted[anchor] = boxes.encode(truth[box][None], ANCHORS[anchor][None])[0]
    positive = classes > 0
    count = max(1, int(positive.sum()))
    costs = F.cross_entropy(logits, classes, reduction="none")
    box_loss = F.smooth_l1_loss(offsets[positive], wanted[positive], reduction="sum")
    return box_loss / count, (
        costs[positive].sum() + costs[~positive].topk(3 * count)[0].sum()
    ) / count


def test_the_batched_loss_equals_a_loop_over_images():
    counts = [3, 0, 7, 1]
    truth, labels = torch.stack([random_boxes(7) for _ in counts]), torch.randint(4, (4, 7))
    offsets, logits = torch.randn(4, len(ANCHORS), 4), torch.randn(4, len(ANCHORS), 5)
    expected = []
    for image, count in enumerate(counts):
        labels[image, count:] = -1
        expected.append(
            loss_of_one_image(
                offsets[image], logits[image], truth[image, :count], labels[image, :count]
            )
        )
    losses = MultiBoxLoss()(Predictions(offsets, logits, ANCHORS), Targets(truth, labels))
    assert_close(torch.stack((losses["box"], losses["class"])), torch.tensor(expected).mean(0))


def test_a_box_too_small_for_any_anchor_still_gets_one():
    targets = Targets(torch.tensor([[[0.0, 0, 0, 0], [50, 50, 53, 52]]]), torch.tensor([[-1, 2]]))
    matched = match(targets, ANCHORS, 0.5)
    assert matched[matched >= 0].tolist() == [1]


def test_negatives_never_include_positives():
    positive = torch.tensor([[True, False, True, False]])
    assert torch.equal(hardest_negatives(torch.tensor([[9.0, 1, 9, 0]]), positive, 3), ~positive)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_image_without_objects_teaches_background(dtype):
    offsets, logits = (
        torch.randn(1, len(ANCHORS), n, dtype=dtype, requires_grad=True) for n in (4, 3)
    )
    empty = Targets(torch.zeros(1, 1, 4), torch.tensor([[-1]]))
    total = sum(MultiBoxLoss()(Predictions(offsets, logits, ANCHORS), empty).values())
    total.backward()
    assert total.dtype == torch.float32
    assert not offsets.grad.any()
    assert int((logits.grad[..., 0] < 0).sum()) == 3
