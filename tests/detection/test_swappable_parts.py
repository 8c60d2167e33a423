import itertools
import math

import pytest
import torch

from fusedet.checkpoints.migrations import migrate
from fusedet.detection import (
    AnchorSpec,
    ClassAgnosticNMS,
    DistanceBoxCoder,
    MaxIoUAssigner,
    MultiBoxLoss,
    Postprocess,
    SSDBoxCoder,
    TaskAlignedAssigner,
)
from fusedet.detection.boxes import iou
from fusedet.models.parts import build_part
from tests.configs import TINY
from tests.models.test_zoo import (
    SIZE,
    TARGETS,
    assert_both_paths_take_the_same_step,
    model_of,
    overfit,
)

ANCHORS = torch.tensor([[10.0, 20, 10, 20]])
MIXES = [
    *itertools.product(
        ("multibox", "task_aligned"), ("max_iou", "task_aligned"), ("ssd", "distance")
    )
]


def mixed(loss, assigner, coder):
    return model_of(
        *TINY, f"model/loss={loss}", f"model/assigner={assigner}", f"model/coder={coder}"
    )


@pytest.mark.parametrize("coder", [SSDBoxCoder(), DistanceBoxCoder()], ids=repr)
def test_decoding_undoes_encoding(coder):
    box = torch.tensor([[4.0, 14, 17, 30]])
    torch.testing.assert_close(coder.decode(coder.encode(box, ANCHORS), ANCHORS), box)


def test_distances_are_in_tenths_of_the_anchor():
    moved, stretched = torch.tensor([[4.0, 14, 14, 34]]), torch.tensor([[4.0, 14, 17, 30]])
    assert DistanceBoxCoder().encode(moved, ANCHORS).tolist() == [[-1, 2, -1, 2]]
    assert DistanceBoxCoder(log_sides=False).encode(stretched, ANCHORS).tolist() == [[-1, 2, 2, 0]]


def test_a_step_changes_a_bars_length_and_its_thickness_by_the_same_share():
    coder, bar = DistanceBoxCoder(), torch.tensor([[0.0, 19, 100, 21]])
    stepped = coder.decode(coder.encode(bar, ANCHORS) + torch.tensor([0, 0, 1, 1]), ANCHORS)
    sides = stepped[0, 2:] - stepped[0, :2]
    torch.testing.assert_close(sides, torch.tensor([100, 2]) * math.exp(0.1))


def test_a_thin_box_has_one_code_and_its_edges_never_cross():
    coder, offsets = DistanceBoxCoder(), torch.zeros(40, 1, 4, dtype=torch.float64)
    offsets[:, 0, 0] = torch.arange(40)
    decoded = coder.decode(offsets, ANCHORS.double())
    widths = decoded[:, 0, 2] - decoded[:, 0, 0]
    assert (widths > 0).all()
    assert (widths.diff() < 0).all()
    torch.testing.assert_close(coder.encode(decoded, ANCHORS.double()), offsets)


def test_a_stored_model_keeps_the_swapped_edges_that_it_has_learned():
    model = {"coder": {"_target_": "fusedet.detection.coders.DistanceBoxCoder", "unit": 0.1}}
    migrate({"format_version": 2, "config": {"model": model, "data": {}}, "data_digest": ""})
    coder = build_part("model.coder", model["coder"], DistanceBoxCoder)
    assert coder.decode(torch.tensor([[12.0, 0, 0, 0]]), ANCHORS).tolist() == [[15, 10, 17, 30]]


@pytest.mark.parametrize("mix", MIXES, ids="-".join)
def test_every_mix_takes_the_same_step_on_both_backends(mix):
    model = mixed(*mix)
    assert type(model.loss.anchor_assigner) is (
        MaxIoUAssigner if mix[1] == "max_iou" else TaskAlignedAssigner
    )
    assert_both_paths_take_the_same_step(model)


@pytest.mark.parametrize(
    "mix",
    [("multibox", "task_aligned", "distance"), ("task_aligned", "max_iou", "distance")],
    ids="-".join,
)
def test_crossed_parts_learn_the_boxes(mix):
    model, images = mixed(*mix), torch.randn(4, 3, *SIZE)
    overfit(model, images, rate=1e-2, steps=100)
    with torch.no_grad():
        results = model.eval().infer(images[:3])
    for found, box, label in zip(results, *TARGETS, strict=False):
        assert found.labels[0] == label
        assert iou(found.boxes[0], box) > 0.75


def test_the_losss_released_keys_still_reach_its_assigner():
    for chosen in ([], ["model/assigner=max_iou"]):
        assert model_of(*TINY, "model.loss.iou_threshold=0.3", *chosen).loss.iou_threshold == 0.3


def test_class_agnostic_nms_gives_an_object_one_label():
    boxes = torch.tensor([[[0.0, 0, 10, 10], [1, 0, 10, 10], [20, 20, 30, 30]]])
    scores = torch.tensor([[[0.9, 0], [0, 0.8], [0, 0.7]]])
    assert Postprocess()(boxes, scores, SIZE)[0].labels.tolist() == [0, 1, 1]
    (found,) = ClassAgnosticNMS()(boxes, scores, SIZE)
    assert (found.labels.tolist(), found.boxes[1, 0]) == ([0, 1], 20)


def test_a_levels_anchors_follow_its_stride():
    def by_stride(first_stride):
        levels = (f"model.neck.first_stride={first_stride}", "model.neck.max_levels=4")
        model = model_of("model=ssd_resnet_plus", *levels, factor=8)
        return dict(
            zip([level.stride for level in model.neck.levels], model.anchor_shapes, strict=True)
        )

    finer, usual, coarser = map(by_stride, (4, 8, 16))
    assert (finer[4], usual[8]) == ([(16, 16)], [(32, 32)])
    assert all(finer[stride] == usual[stride] for stride in (8, 16, 32))
    assert all(coarser[stride] == usual[stride] for stride in (16, 32))


def test_levels_without_a_stride_or_beyond_the_scales_follow_on():
    shapes = AnchorSpec(first_stride=8).shapes(6, (300, 300), [16, 32, 64, None, None, None])
    assert [cell[0][0] for cell in shapes] == [45, 99, 153, 207, 261, 315]
    same_stride = AnchorSpec(first_stride=8).shapes(3, (300, 300), [8, 8, 16])
    assert [cell[0][0] for cell in same_stride] == [21, 45, 99]


def test_a_released_subclass_keeps_its_own_attributes():
    class Mine(MultiBoxLoss):
        def __init__(self):
            super().__init__()
            self.iou_threshold, self.coder, self.assigner = 0.4, torch.nn.ReLU(), "mine"

    loss = Mine()
    assert (loss.anchor_assigner.iou_threshold, MultiBoxLoss().iou_threshold) == (0.4, 0.5)
    assert isinstance(loss.coder, torch.nn.ReLU)
    assert loss.fits(torch.tensor([[5.0, 10, 15, 30]]), ANCHORS)
