import pytest
import torch

from fusedet.detection import Targets
from fusedet.errors import UserError
from fusedet.models import build_detector
from tests.configs import TINY, compose


def test_ssd_resnet34_is_mlperfs_network():
    model = build_detector(compose("model=ssd_resnet34")["model"], 80, (300, 300))
    levels = [(level.channels, level.height) for level in model.neck.levels]
    assert levels == [(256, 38), (512, 19), (512, 10), (256, 5), (256, 3), (256, 1)]
    offsets, logits, anchors = model(torch.empty(0, 3, 300, 300))
    assert (offsets.shape, logits.shape, anchors.shape) == ((0, 8732, 4), (0, 8732, 81), (8732, 4))
    resnet34_less_its_fourth_stage = 21_797_672 - 13_114_368 - 513_000
    extras = [(256, 256, 512), (512, 256, 512), (512, 128, 256), (256, 128, 256), (256, 128, 256)]
    neck = sum((i + 1) * m + (9 * m + 1) * o for i, m, o in extras)
    head = sum((9 * c + 1) * a * 85 for (c, _), a in zip(levels, [4, 6, 6, 6, 4, 4], strict=True))
    assert (
        sum(p.numel() for p in model.parameters()) == resnet34_less_its_fourth_stage + neck + head
    )


@pytest.mark.parametrize(
    ("size", "levels"),
    [
        ((64, 64), 4),
        ((65, 65), 4),
        ((128, 128), 4),
        ((64, 200), 4),
        ((150, 97), 4),
        ((160, 200), 5),
    ],
)
def test_any_size_trains_on_a_batch_of_one(size, levels):
    model = build_detector(compose()["model"], 2, size)
    predictions = model(torch.randn(1, 3, *size))
    targets = Targets(torch.tensor([[[5.0, 5, 60, 40]]]), torch.tensor([[1]]))
    sum(model.loss(predictions, targets).values()).backward()
    assert len(model.neck.levels) == levels
    assert predictions.logits.shape == (1, len(predictions.anchors), 3)
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_an_output_belongs_to_the_anchor_at_its_place():
    model = build_detector(compose(*TINY)["model"], 2, (64, 96)).eval()

    def mark(_module, _inputs, maps):
        for level in maps:
            level.zero_()
        maps[1][0, 2 * 7 + 5, 3, 4] = 1  # anchor 2, logit 1, row 3, column 4

    model.head.register_forward_hook(mark)
    with torch.no_grad():
        _, logits, anchors = model(torch.zeros(1, 3, 64, 96))
    ((_, index, logit),) = logits.nonzero().tolist()
    assert logit == 1
    assert anchors[index].tolist() == pytest.approx(
        [4.5 * 16, 3.5 * 16, *model.anchor_shapes[1][2]]
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "model.backbone.stages.0.width=-1",
            "model.backbone.stages.0.width=-1: it must be greater",
        ),
        ("+model.neck.colour=red", "model.neck.colour is not a setting"),
        ("+model.head.colour=red", "model.head.colour is not a setting"),
        ("model.neck.first_stride=32", "model.neck: .*backbone ends at stride 8"),
        ("model.anchors.scales=[10,20]", "model.anchors: scales needs one entry more"),
        ("model.postprocess.nms_iou=2", "model.postprocess.nms_iou=2: it must be less than"),
        ("model.head._target_=no.such.Head", "model.head: the class no.such.Head cannot be"),
        ("model.head._target_=os.system", "needs a Head here, which os.system is not"),
    ],
)
def test_a_bad_part_is_named(override, message):
    with pytest.raises(UserError, match=message):
        build_detector(compose(override)["model"], 2, (64, 64))
