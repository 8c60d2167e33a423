import pytest
import torch

import fusedet
from fusedet import ops
from fusedet.deploy.export import export, format_module, pt2_file, self_check
from fusedet.deploy.export.module import ExportModule
from fusedet.detection import Postprocess
from fusedet.errors import UserError
from tests.configs import options
from tests.deploy.checkpoints import TRAINED, untrained


@pytest.fixture
def detector():
    return fusedet.load(TRAINED, "cpu")


def checked(detector, module, damage=lambda outputs: outputs):
    """The self-check of a module that has not been traced, which would take seconds."""

    def run(images):
        with ops.backend("reference"):
            return damage(module(images))

    images = self_check.generated_images(detector.framing.size)
    return self_check.check(run, detector, images, nms=module.survivors is not None)


def survivors(boxes, scores, nms_iou):
    """The pt2 file's NMS, with Python's own loop."""

    def loop(go_on, step, state):
        while go_on(*state):
            state = step(*state)
        return state

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "while_loop", loop)
        return pt2_file.survivors(boxes, scores, nms_iou)


@pytest.mark.parametrize(
    "settings",
    [{}, {"nms_iou": 0}, {"nms_iou": 1}, {"score_threshold": 0.1}, {"candidates_per_class": 5}],
)
def test_the_modules_nms_is_the_checkpoints(detector, settings):
    detector.model.postprocess = postprocess = Postprocess(**settings)
    module, images = ExportModule(detector, survivors), torch.rand(2, 3, 64, 64)
    dense = ExportModule(detector, None)(images)
    for *padded, expected in zip(*module(images), postprocess(*dense, (64, 64)), strict=True):
        count = len(expected.scores)
        torch.testing.assert_close([column[:count] for column in padded], list(expected))
        assert (padded[2][count:] == -1).all()
        assert not padded[1][count:].any()
    assert checked(detector, module).detections > 0


@pytest.mark.slow
@pytest.mark.parametrize("format_", ["onnx", "pt2"])
def test_a_file_keeps_the_order_of_equal_scores(detector, format_):
    for parameter in detector.model.head.parameters():
        parameter.data.zero_()
    detector.model.postprocess = Postprocess(candidates_per_class=20, max_detections=30)
    file, images = format_module(format_), torch.rand(2, 3, 64, 64)
    content = file.serialise(ExportModule(detector, file.survivors), {})
    expected = detector.model.padded_detections(detector.model(images), (64, 64))
    assert len(expected[1][expected[2] >= 0].unique()) == 1
    torch.testing.assert_close(list(file.runner(content)(images)), list(expected))


def without_the_best(outputs):
    boxes, scores, labels = outputs
    return boxes, scores, labels.index_fill(1, torch.tensor([0]), -1)


@pytest.mark.parametrize(
    ("nms", "damage", "message"),
    [
        (None, lambda o: (o[0] + 0.01, o[1]), "size 1, its boxes are off"),
        (None, lambda o: (o[0], o[1] * 1.001), "its scores are off"),
        (None, lambda o: (o[0] * torch.nan, o[1]), "off by nan"),
        (None, lambda o: [t[:1] for t in o], "size 3, its outputs have the shapes"),
        (survivors, lambda o: (o[0] + 0.01, *o[1:]), "its boxes are off"),
        (survivors, lambda o: (*o[:2], o[2].clamp(max=0)), "are off"),
        (survivors, lambda o: [t.flip(0) for t in o], "size 3, its .* are off"),
        (survivors, without_the_best, "lacks"),
        (lambda boxes, scores, iou: scores, tuple, "keeps boxes"),
        (lambda boxes, scores, iou: 0 * scores, tuple, "lacks"),
        (lambda boxes, scores, iou: survivors(boxes, scores, 0.4), tuple, "lacks"),
    ],
)
def test_the_self_check_finds_a_fault(detector, nms, damage, message):
    with pytest.raises(self_check.MismatchError, match=message):
        checked(detector, ExportModule(detector, nms), damage)


def test_no_detections_do_not_let_a_wrong_network_pass(detector, monkeypatch):
    def wrongly_normalised(module, metadata):
        module.std *= 1.01
        return module

    monkeypatch.setattr(pt2_file, "serialise", wrongly_normalised)
    monkeypatch.setattr(pt2_file, "runner", lambda module: module)
    monkeypatch.setattr(pt2_file, "survivors", lambda boxes, scores, iou: scores)
    detector.model.postprocess = Postprocess(score_threshold=1)
    with pytest.raises(UserError, match="differs from the checkpoint"):
        export(detector, "pt2", nms=True)


@pytest.mark.slow
@pytest.mark.parametrize("format_", ["onnx", "pt2"])
@pytest.mark.parametrize("entry", options("model"))
def test_every_zoo_entry_exports(tmp_path, entry, format_):
    # Odd sides, so that pyramids are padded and the FPN's levels do not just double.
    low = ["model.postprocess.score_threshold=0.01"] * ("coco" in entry)  # or nothing is found
    checkpoint = untrained(tmp_path / "a.ckpt", f"model={entry}", *low, size=(70, 99))
    agreement = export(fusedet.load(checkpoint, "cpu"), format_, nms=True).agreement
    assert agreement.errors["scores"] < 1e-3
    assert agreement.detections or "classifier" in entry
