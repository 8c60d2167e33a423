import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fusedet import passes
from fusedet.passes.testing import GraphBuilder, count_ops

every_spelling = pytest.mark.parametrize("spelling", ["module", "function", "in_place"])


def outcome(model, inputs, backward=True, **options):
    """Results, overwritten inputs, gradients and state. Dropout draws the same in each call."""
    torch.manual_seed(1)
    leaves = [x.detach().clone().requires_grad_(backward) for x in inputs]
    given = [leaf.clone() for leaf in leaves]
    results = [y for y in tree_leaves(model(*given, **options)) if isinstance(y, torch.Tensor)]
    found = {"results": results, "inputs": given}
    if backward:
        model.zero_grad()
        sum((y * torch.randn(y.shape, dtype=y.dtype)).sum() for y in results).backward()
        found["gradients"] = {name: p.grad for name, p in model.named_parameters()}
        found["input gradients"] = [leaf.grad for leaf in leaves]
        found["state"] = model.state_dict()
    return found


def assert_same(fused, plain, inputs, backward=True, **options):
    actual, expected = (outcome(model, inputs, backward, **options) for model in (fused, plain))
    torch.testing.assert_close(actual, expected)
    for ours, theirs in zip(actual["results"], expected["results"], strict=True):
        assert ours.is_contiguous() == theirs.is_contiguous()


def checked_fuse(plain, inputs, backward=True):
    """A fused copy, once it has equalled the model in training and in evaluation."""
    plain, fused = copy.deepcopy(plain), passes.fuse(copy.deepcopy(plain))
    for training in (True, False, True):
        assert_same(fused.train(training), plain.train(training), inputs, backward)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())
    return fused


def checked_inference(plain, inputs):
    plain = copy.deepcopy(plain).eval()
    fused = passes.fuse(plain, inference=True)
    assert_same(fused, plain, inputs, backward=False)
    return fused


def started(spelling="module", *shape):
    builder = GraphBuilder(spelling)
    return builder, builder.data(*(shape or (3, 4, 6, 5)))


def assert_ops(model, **expected):
    """A name with `fused_` in front stands for the fused operator."""
    assert count_ops(model) == Counter(
        {k.replace("fused_", "fusedet."): n for k, n in expected.items()}
    )


def reasons(model):
    return [note.why_not for note in passes.report(model).left]


class CustomForward(nn.Module):
    """A float64 module around a forward, with a few layers for it to use."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        usual = {"conv": nn.Conv2d(4, 4, 3, padding=1, bias=False), "norm": nn.BatchNorm2d(4)}
        for name, layer in (usual | layers).items():
            setattr(self, name, layer)
        self.double()

    def forward(self, x):
        return self.function(self, x)


def maps(*shape):
    return [torch.randn(*(shape or (3, 4, 6, 5)), dtype=torch.float64)]
