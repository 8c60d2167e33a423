import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedet import ops
from fusedet.cuda_graphs import Recorder
from fusedet.detection import (
    ClassAgnosticNMS,
    DistanceBoxCoder,
    MultiBoxLoss,
    Postprocess,
    Predictions,
    TaskAlignedLoss,
)
from fusedet.models import Detector
from fusedet.selftest.parity import on_both_backends
from tests.ops import support
from tests.ops.support import kernels_called, randn
from tests.targets import NEEDS_GPU

SIZE = (24, 32)
KINDS = [Postprocess, ClassAgnosticNMS]
LOSSES = [TaskAlignedLoss, MultiBoxLoss]


def tied_boxes_and_scores(batch, anchors, classes, device):
    """On whole pixels and in eighths, so that both tie. Some boxes are empty or outside."""
    corners = torch.randint(-6, 30, (batch, anchors, 2))
    boxes = torch.cat((corners, corners + torch.randint(20, corners.shape)), dim=2).float()
    return boxes.to(device), (torch.randint(9, (batch, anchors, classes)) / 8).to(device)


def random_predictions(batch, anchors, columns, dtype=torch.float32, device="cpu"):
    """Slices of one table, as a head gives them."""
    outputs = randn(batch, anchors, 4 + columns, dtype=dtype, device=device)
    places = torch.rand(anchors, 4) * torch.tensor([32, 24, 16, 16]) + torch.tensor([0, 0, 4, 4])
    return Predictions(outputs[..., :4], outputs[..., 4:], places.to(device))


def detector(postprocess=None, loss=None, kind=Detector):
    return kind(None, None, None, loss or TaskAlignedLoss(), [], postprocess or Postprocess())


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@settings(max_examples=25)
@given(
    kind=st.sampled_from(KINDS),
    batch=st.integers(0, 2),
    anchors=st.sampled_from([1, 7, 300]),
    classes=st.sampled_from([1, 3, 17]),
    score_threshold=st.sampled_from([0.0, 0.5, 1.0]),
    candidates_per_class=st.sampled_from([1, 40, 2**40]),
    nms_iou=st.sampled_from([0.0, 0.25, 0.5, 1.0]),
    max_detections=st.sampled_from([1, 30]),
    seed=support.seeds,
)
def test_given_boxes_and_scores_give_the_references_result_exactly(
    target, kind, batch, anchors, classes, seed, **keys
):
    torch.manual_seed(seed)
    boxes, scores = tied_boxes_and_scores(batch, anchors, classes, target.device)
    scores[:, 5::9, 0], boxes[:, 3::20, 1], boxes[:, 4::30, 2] = torch.nan, torch.nan, torch.inf
    with kernels_called() as called:
        assert_identical(*on_both_backends(kind(**keys).of_boxes, boxes, scores, SIZE))
    assert called == {"batched_nms"}


@pytest.mark.parametrize("kind", KINDS)
def test_raised_caps_reach_the_last_of_many_candidates(target, kind):
    boxes, scores = tied_boxes_and_scores(1, 900, 3, target.device)
    boxes[0, -1], scores[0, -1] = boxes.new_tensor([0, 0, 0.1, 0.1]), 0.02
    postprocess = kind(candidates_per_class=5000, max_detections=5000, nms_iou=0.125)
    found, expected = on_both_backends(postprocess.of_boxes, boxes, scores, SIZE)
    assert_identical(found, expected)
    assert found[1][found[2] >= 0][-1] == 0.02


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("dtype", "columns"),
    [(torch.float32, 81), (torch.bfloat16, 4), (torch.float16, 16), (torch.float64, 17)],
)
def test_a_heads_output_gives_the_references_detections(target, loss, dtype, columns):
    predictions = random_predictions(2, 96, columns, dtype, target.device)
    postprocess = Postprocess(candidates_per_class=10, max_detections=25)
    found, expected = on_both_backends(postprocess.of_predictions, predictions, loss(), SIZE)
    assert (found[2] >= 0).sum() > 20
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("loss", LOSSES)
def test_extreme_outputs_at_a_threshold_of_0(target, loss):
    offsets, logits, anchors = random_predictions(1, 16, 3, device=target.device)
    logits[0, :5, 1] = logits.new_tensor([torch.nan, torch.inf, -torch.inf, -95, -200])
    logits[0, 5], logits[0, 6, 2] = -torch.inf, -85
    offsets[0, 7:11, 2] = offsets.new_tensor([torch.nan, torch.inf, -torch.inf, 6e4])
    offsets[0, 11:13, 0] = offsets.new_tensor([torch.nan, torch.inf])
    detect = Postprocess(score_threshold=0, nms_iou=1).of_predictions
    found, expected = on_both_backends(detect, Predictions(offsets, logits, anchors), loss(), SIZE)
    assert 0 < found[1][found[2] >= 0][-1] < 1e-36
    torch.testing.assert_close(found, expected)


def test_of_equal_scores_the_lower_class_comes_first_and_then_the_lower_anchor(everywhere):
    left = torch.arange(30.0, device=everywhere.device)[None, :, None]
    boxes = torch.cat((left, 0 * left, left + 1, 0 * left + 1), dim=2)
    postprocess = Postprocess(candidates_per_class=3, max_detections=5)
    (found,) = postprocess(boxes, boxes.new_full((1, 30, 4), 0.5), SIZE)
    assert found.labels.tolist() == [0, 0, 0, 1, 1]
    assert found.boxes[:, 0].tolist() == [0, 1, 2, 0, 1]


def test_an_overlap_is_as_exact_in_the_last_class_as_in_the_first(everywhere):
    boxes = [[0, 0, 1, 1], [0, 0, 1, 0.5001], [0, 0, 900, 900]]
    boxes = torch.tensor([boxes], device=everywhere.device)
    scores = boxes.new_tensor([[[0.9], [0.8], [0.7]]]).expand(-1, -1, 20)
    (found,) = Postprocess()(boxes, scores, (900, 900))
    assert found.scores.tolist() == pytest.approx(20 * [0.9] + 20 * [0.7])


def test_any_layout_and_mixed_dtypes(target):
    offsets, logits, anchors = random_predictions(2, 40, 3, device=target.device)
    predictions = Predictions(offsets.half(), logits.mT.contiguous().mT, anchors)
    detect = Postprocess(max_detections=10).of_predictions
    torch.testing.assert_close(*on_both_backends(detect, predictions, TaskAlignedLoss(), SIZE))


def test_any_number_of_threads_gives_the_same_bits():
    predictions, model = random_predictions(5, 300, 20), detector()
    first, *others = support.with_each_thread_count(lambda: model.decode(predictions, SIZE))
    assert_identical(others, [first] * len(others))


class HalvedScores(TaskAlignedLoss):
    def scores(self, logits):
        return super().scores(logits) / 2


class Mirrored(Detector):
    def boxes_and_scores(self, predictions):
        boxes, scores = super().boxes_and_scores(predictions)
        return boxes, scores.flip(2)


class NoSuppression(Postprocess):
    def suppress(self, boxes, scores, nms):
        return scores


class FewCandidates(Postprocess):
    def candidates(self, scores):
        return tuple(table[:, :2] for table in super().candidates(scores))


class OnlyTheBest(Postprocess):
    def __call__(self, *arguments):
        return [type(own)(*(c[:1] for c in own)) for own in super().__call__(*arguments)]


def with_distances():
    loss = TaskAlignedLoss()
    loss.offset_coder = DistanceBoxCoder()
    return loss


@pytest.mark.parametrize(
    ("model", "fused"),
    [
        (detector(loss=with_distances()), True),
        (detector(loss=HalvedScores()), True),
        (detector(kind=Mirrored), True),
        (detector(OnlyTheBest()), True),
        (detector(NoSuppression()), False),
        (detector(FewCandidates()), False),
    ],
)
def test_ones_own_parts_keep_their_behaviour(model, fused):
    predictions = random_predictions(2, 50, 3)
    with ops.backend("reference"):
        expected = model.postprocess(*model.boxes_and_scores(predictions), SIZE)
    with kernels_called() as called:
        torch.testing.assert_close(model.decode(predictions, SIZE), expected)
    assert bool(called) == fused


def test_a_batch_is_copied_to_the_host_once(device, monkeypatch):
    predictions, copies, cpu = random_predictions(3, 50, 3, device=device), [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copies.append(tensor) or cpu(tensor))
    found = detector().decode(predictions, SIZE)
    assert (len(found), len(copies)) == (3, 1)
    assert {column.device.type for own in found for column in own} == {"cpu"}


def assert_a_replay_follows_its_input(recorder, device):
    predictions, model = random_predictions(2, 300, 5, device=device), detector()
    captured, replay = recorder.record(lambda: model.padded_detections(predictions, SIZE))
    predictions.logits.normal_()
    replay()
    assert_identical(captured, model.padded_detections(predictions, SIZE))


def test_it_needs_nothing_of_the_host(fake_cuda):
    assert_a_replay_follows_its_input(fake_cuda.recorder(), "cpu")


@NEEDS_GPU
def test_it_can_be_captured():
    assert_a_replay_follows_its_input(Recorder(torch.device("cuda")), "cuda")


@NEEDS_GPU
@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_batch_in_which_most_scores_pass(kind):
    boxes, scores = tied_boxes_and_scores(64, 8732, 80, "cuda")
    found = kind().of_boxes(boxes, scores, SIZE)
    assert_identical([t.cpu() for t in found], [*kind().of_boxes(boxes.cpu(), scores.cpu(), SIZE)])
