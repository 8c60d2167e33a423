import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedet import ops
from fusedet.detection import AnchorSpec, MultiBoxLoss, Targets
from fusedet.detection.anchor_losses import fused_losses
from fusedet.detection.anchors import tile_anchors
from fusedet.detection.multibox import hardest_negatives, match
from fusedet.detection.structures import HeadMaps
from tests.ops import support
from tests.ops.support import arranged, assert_parity, kernels_called, randn

SIDES, PER_CELL = [(5, 7), (3, 4)], [4, 6]
ANCHORS = tile_anchors(AnchorSpec().shapes(2, (40, 56)), SIDES, [8, 16], (40, 56))


def random_targets(batch, objects, classes=3, device="cpu"):
    """On whole pixels, so that many overlaps tie. Some boxes repeat, and some are padding."""
    corners = torch.randint(30, (batch, objects, 2))
    boxes = torch.cat((corners, corners + torch.randint(1, 26, corners.shape)), dim=2).float()
    boxes[:, -1] = boxes[:, 0]
    return Targets(boxes.to(device), torch.randint(-1, classes, (batch, objects)).to(device))


def on_both_paths(function, *arguments):
    with ops.backend("reference"):
        expected = function(*arguments)
    return function(*arguments), expected


@settings(max_examples=20)
@given(
    batch=st.integers(0, 3),
    objects=st.sampled_from([1, 2, 9]),
    threshold=st.sampled_from([0.0, 0.25, 0.5]),
    seed=support.seeds,
)
def test_matches_are_the_references_exactly(target, batch, objects, threshold, seed):
    torch.manual_seed(seed)
    targets = random_targets(batch, objects, device=target.device)
    anchors = ANCHORS.repeat(2, 1).to(target.device)
    assert torch.equal(*on_both_paths(match, targets, anchors, threshold))


@settings(max_examples=30)
@given(
    anchors=st.sampled_from([1, 7, 300, 1500]),
    share=st.sampled_from([0, 0.02, 0.4, 1]),
    ratio=st.sampled_from([1, 3, 2**40]),
    ties=st.booleans(),
    seed=support.seeds,
)
def test_negatives_are_the_references_exactly(target, anchors, share, ratio, ties, seed):
    torch.manual_seed(seed)
    loss = randn(2, anchors).round() if ties else randn(2, anchors)
    loss[0, ::11], loss[1, 3::50] = torch.inf, torch.nan
    arguments = (loss.to(target.device), (torch.rand(2, anchors) < share).to(target.device), ratio)
    assert torch.equal(*on_both_paths(hardest_negatives, *arguments))


def loss_over_maps(targets, classes):
    def operator(fine, coarse):
        outputs = HeadMaps([fine, coarse], PER_CELL, classes + 5, ANCHORS.to(fine.device))
        return torch.stack(list(MultiBoxLoss().of_maps(outputs, targets).values()))

    return operator


def random_maps(batch, classes, padding=0, layout="channels_last", **placement):
    return {
        name: arranged(randn(batch, count * (classes + 5) + padding, *sides, **placement), layout)
        for name, count, sides in zip(("fine", "coarse"), PER_CELL, SIDES, strict=True)
    }


@settings(max_examples=20)
@given(
    batch=st.integers(1, 3),
    classes=st.sampled_from([1, 3, 20]),
    padding=st.sampled_from([0, 4, 13]),
    dtype=support.dtypes,
    layout=support.layouts,
    seed=support.seeds,
)
def test_the_loss_and_its_gradients(target, batch, classes, padding, dtype, layout, seed):
    torch.manual_seed(seed)
    operator = loss_over_maps(random_targets(batch, 4, classes, target.device), classes)
    maps = random_maps(batch, classes, padding, layout, dtype=dtype, device=target.device)
    with kernels_called() as called:
        assert_parity(operator, maps, torch.tensor([0.7, -1.3], device=target.device))
    assert called == {"multibox_match", "multibox_mine", "multibox_losses_", "multibox_grad"}


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_overflow_in_any_logit_shows_in_the_loss_and_the_gradient(everywhere, bad):
    maps = random_maps(2, 3, device=everywhere.device)
    maps["coarse"][1, 6, 2, 3] = bad
    leaves = {name: x.detach().requires_grad_() for name, x in maps.items()}
    loss = loss_over_maps(random_targets(2, 2, 3, everywhere.device), 3)(**leaves).sum()
    loss.backward()
    assert not loss.isfinite()
    assert not leaves["coarse"].grad.isfinite().all()


@pytest.mark.parametrize(("match_", "label"), [(5, 0), (-2, 0), (0, 3)])
def test_a_match_or_label_out_of_range_gives_nan_instead_of_a_stray_read(target, match_, label):
    device = target.device
    ops.resolve_backend(device)
    outputs = HeadMaps(
        list(random_maps(1, 3, device=device).values()), PER_CELL, 8, ANCHORS.to(device)
    )
    targets = Targets(torch.ones(1, 1, 4, device=device), torch.tensor([[label]], device=device))
    matched = torch.full((1, len(ANCHORS)), match_, device=device)
    assert fused_losses(outputs, targets, matched)[1].isnan().all()


def test_backward_reads_no_anchor_that_was_left_out(target):
    device = target.device
    maps = [x.detach().requires_grad_() for x in random_maps(1, 3, device=device).values()]
    loss = loss_over_maps(random_targets(1, 1, device=device), 3)(*maps).sum()
    before = torch.autograd.grad(loss, maps, retain_graph=True)
    for x, grad in zip(maps, before, strict=True):
        x.data[grad == 0] = torch.nan
    torch.testing.assert_close(torch.autograd.grad(loss, maps), before)


def test_a_subclass_keeps_its_own_forward():
    class Doubled(MultiBoxLoss):
        def forward(self, predictions, targets):
            return {name: 2 * loss for name, loss in super().forward(predictions, targets).items()}

    outputs = HeadMaps(list(random_maps(2, 3).values()), PER_CELL, 8, ANCHORS)
    targets = random_targets(2, 3)
    plain, doubled = (
        loss.of_maps(outputs, targets)["class"] for loss in (MultiBoxLoss(), Doubled())
    )
    torch.testing.assert_close(doubled, 2 * plain)


def test_any_number_of_threads_gives_the_same_bits():
    operator = loss_over_maps(random_targets(5, 4, 20), 20)
    support.assert_repeatable(operator, random_maps(5, 20), torch.ones(2))
