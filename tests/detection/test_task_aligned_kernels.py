import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fusedet import ops
from fusedet.bench.measuring import peak_bytes
from fusedet.detection import Predictions, Targets, TaskAlignedLoss, boxes
from fusedet.detection.anchors import tile_anchors
from fusedet.detection.quality_losses import Assignment, summed_losses
from fusedet.selftest.parity import on_both_backends, results_of
from tests.detection.test_multibox_kernels import ANCHORS, random_targets
from tests.ops import support
from tests.ops.support import assert_parity, kernels_called, randn


def random_outputs(batch, classes, anchors=ANCHORS, **placement):
    sizes = {"offsets": 4, "logits": classes}
    return {name: randn(batch, len(anchors), size, **placement) for name, size in sizes.items()}


def loss_over_outputs(targets, loss=None, anchors=ANCHORS):
    def operator(offsets, logits):
        predictions = Predictions(offsets, logits, anchors.to(logits.device))
        return torch.stack(list((loss or TaskAlignedLoss())(predictions, targets).values()))

    return operator


def sums_over_outputs(targets, assignment, power=2.0):
    def operator(offsets, logits):
        predictions = Predictions(offsets, logits, ANCHORS.to(logits.device))
        return torch.stack(summed_losses(predictions, targets, assignment, power))

    return operator


@settings(max_examples=20)
@given(
    batch=st.integers(0, 3),
    objects=st.sampled_from([1, 2, 9]),
    repeats=st.sampled_from([1, 3]),
    top_k=st.sampled_from([1, 10, 10**6]),
    powers=st.sampled_from([(0.5, 6.0), (1.0, 0.0)]),
    min_side=st.sampled_from([0.0, 0.25, 0.7]),
    seed=support.seeds,
)
def test_the_assignment_is_the_references(
    target, batch, objects, repeats, top_k, powers, min_side, seed
):
    """Many of these boxes repeat, or hold no centre. With repeats a thread has several anchors."""
    torch.manual_seed(seed)
    anchors = ANCHORS.repeat(repeats, 1).to(target.device)
    offsets, logits = random_outputs(batch, 3, anchors, device=target.device).values()
    targets = random_targets(batch, objects, device=target.device)
    arguments = (boxes.decode(offsets, anchors), logits, anchors, targets)
    loss = TaskAlignedLoss(top_k, *powers, min_side=min_side)
    assert_close(*on_both_backends(loss.assign, *arguments))


@settings(max_examples=24)
@given(
    batch=st.integers(1, 3),
    classes=st.sampled_from([1, 3, 20]),
    power=st.sampled_from([0.0, 2.0, 2.0, 3.0]),
    spread=st.sampled_from([1, 15]),
    dtype=support.dtypes,
    seed=support.seeds,
)
def test_the_losses_and_their_gradients(target, batch, classes, power, spread, dtype, seed):
    torch.manual_seed(seed)
    device, table = target.device, (batch, len(ANCHORS))
    quality = torch.rand(table).where(torch.rand(table) < 0.3, 0)
    assignment = Assignment(torch.randint(4, table).to(device), quality.to(device))
    outputs = random_outputs(batch, classes, dtype=dtype, device=device)
    outputs["logits"] *= spread
    operator = sums_over_outputs(random_targets(batch, 4, classes, device), assignment, power)
    assert_parity(operator, outputs, torch.tensor([0.7, -1.3], device=device))


@pytest.mark.parametrize("power", [0.5, 1.0, 2.0])
def test_the_whole_loss_in_float64(target, power):
    operator = loss_over_outputs(
        random_targets(3, 6, device=target.device), TaskAlignedLoss(focal_power=power)
    )
    outputs = random_outputs(3, 3, dtype=torch.float64, device=target.device)
    with kernels_called() as called:
        assert_parity(operator, outputs, torch.tensor([0.7, -1.3], device=target.device))
    assert called == {"task_aligned_assign", "task_aligned_losses", "task_aligned_grad"}


def test_edges_that_tie_boxes_that_touch_and_sizes_that_are_capped(target):
    device = target.device
    own = boxes.to_corners(ANCHORS[0]).round()
    touching = own + (own[2] - own[0]) * torch.tensor([1, 0, 1, 0])
    truth = torch.stack((own, own + torch.tensor([0, 0, 5, 0]), touching, own * 0))[None]
    anchors = torch.cat(((own[:2] + own[2:]) / 2, own[2:] - own[:2])).repeat(6, 1).to(device)
    targets = Targets(truth.to(device), torch.zeros(1, 4, dtype=torch.int64, device=device))
    owners = torch.tensor([[0, 1, 2, 3, 0, 3]], device=device)
    offsets = torch.zeros(1, 6, 4, dtype=torch.float64, device=device)
    offsets[0, 4, 2], offsets[0, 5, 2:] = 50, -200

    def operator(offsets, logits):
        assignment = Assignment(owners, torch.full_like(logits[..., 0], 0.5))
        return torch.stack(
            summed_losses(Predictions(offsets, logits, anchors), targets, assignment, 2)
        )

    # A logit of 0 has exactly the score that is wanted.
    assert_parity(operator, {"offsets": offsets, "logits": offsets[..., :1] * 0}, owners[0, 1:3])


def test_each_backgrounds_loss_and_gradient_is_right_however_small(target):
    """Parity is measured against the largest value, which would hide these."""
    device, logits = target.device, torch.linspace(-25, 60, len(ANCHORS))[None, :, None]
    nothing = Assignment(
        *(torch.zeros(1, len(ANCHORS), dtype=t) for t in (torch.int64, torch.float32))
    )
    on_device = Assignment(*(table.to(device) for table in nothing))
    operator = sums_over_outputs(random_targets(1, 1, 1, device), on_device)
    inputs = {"offsets": torch.zeros(1, len(ANCHORS), 4).to(device), "logits": logits.to(device)}
    found = results_of(operator, inputs, torch.ones(2, device=device), "fused")["grad logits"]
    exact = logits.double().requires_grad_()
    (torch.logaddexp(exact, exact.new_zeros(())) * exact.sigmoid() ** 2).sum().backward()
    assert_close(found.cpu().double(), exact.grad, rtol=8 * torch.finfo().eps, atol=0)


@pytest.mark.parametrize(
    ("name", "bad"), [("logits", torch.nan), ("logits", torch.inf), ("offsets", torch.nan)]
)
def test_an_overflow_anywhere_shows_in_the_loss(everywhere, name, bad):
    outputs = random_outputs(2, 3, device=everywhere.device)
    outputs[name][1, -1, 1] = bad
    assert (
        not loss_over_outputs(random_targets(2, 2, 3, everywhere.device))(**outputs)
        .sum()
        .isfinite()
    )


@pytest.mark.parametrize(("owner", "label"), [(5, 0), (-2, 0), (0, 3)])
def test_an_owner_or_label_out_of_range_gives_nan_instead_of_a_stray_read(target, owner, label):
    device, table = target.device, (1, len(ANCHORS))
    box = torch.tensor([[[0.0, 0, 30, 30]]], device=device)
    targets = Targets(box, torch.tensor([[label]], device=device))
    assignment = Assignment(
        torch.full(table, owner, device=device), torch.ones(table, device=device)
    )
    outputs = random_outputs(1, 3, device=device)
    assert sums_over_outputs(targets, assignment)(**outputs).isnan().all()
    assert loss_over_outputs(targets)(**outputs).isnan().all() == (label == 3)


def test_a_subclass_keeps_its_own_assignment():
    class Nothing(TaskAlignedLoss):
        def assign(self, *arguments):
            box, quality = super().assign(*arguments)
            return box, quality * 0

    targets, outputs = random_targets(2, 3), random_outputs(2, 3)
    assert loss_over_outputs(targets)(**outputs)[0] > 0
    assert loss_over_outputs(targets, Nothing())(**outputs)[0] == 0


def test_any_number_of_threads_gives_the_same_bits():
    operator = loss_over_outputs(random_targets(5, 90, 20))
    support.assert_repeatable(operator, random_outputs(5, 20), torch.ones(2))


def test_memory_is_linear_in_anchors_and_boxes(device):
    anchors = tile_anchors([[(32, 32)]], [(56, 56)], [8], (448, 448))
    outputs = random_outputs(2, 3, anchors, device=device)

    def peak(objects):
        operator = loss_over_outputs(random_targets(2, objects, device=device), anchors=anchors)
        upstream = torch.ones(2, device=device)
        return peak_bytes(lambda: results_of(operator, outputs, upstream, "fused"), device)

    ops.resolve_backend(device)
    picks = 2 * 3000 * 10 * 4
    assert peak(3000) <= peak(1) + picks
