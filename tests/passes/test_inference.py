import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedet import passes
from fusedet.passes.testing import count_ops
from tests.passes.support import (
    CustomForward,
    assert_ops,
    assert_same,
    checked_fuse,
    checked_inference,
    every_spelling,
    maps,
    reasons,
    started,
)


@every_spelling
@pytest.mark.parametrize(("bias", "affine"), [(False, True), (True, True), (True, False)])
def test_a_norm_is_folded(spelling, bias, affine):
    g, x = started(spelling)
    y = g.relu(g.batch_norm(g.conv2d(x, 6, bias=bias), affine=affine))
    model = g.build(g.batch_norm(g.depthwise_conv2d(y)))
    assert_ops(model, conv2d=2, batch_norm=2, relu=1)
    assert_ops(checked_inference(model, g.inputs), fused_conv2d=1, fused_depthwise_conv2d=1)


def test_folding_changes_a_copy_and_its_keys():
    model = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)).eval()
    before = copy.deepcopy(model.state_dict())
    fused = passes.fuse(model, inference=True)
    assert list(fused.state_dict()) == ["0.weight", "0.bias"]
    assert passes.report(fused).counts == {"folded norm": 1, "conv2d": 1}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def half_functional(m, x):
    return m.norm(F.conv2d(x, m.conv.weight))


def test_a_folded_filter_is_saved_and_follows_the_dtype():
    model = CustomForward(half_functional)
    model(*maps())
    file = io.BytesIO()
    torch.save(checked_inference(model, maps()), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False).float()
    assert_ops(loaded, fused_conv2d=1)
    assert_same(loaded, model.eval().float(), [maps()[0].float()], backward=False)


@pytest.mark.parametrize("spelling", ["module", "function"])
def test_a_norm_in_training_mode_is_not_folded(spelling):
    g, x = started(spelling)
    model = g.build(g.dropout(g.batch_norm(g.conv2d(x, 4))))
    with pytest.warns(UserWarning, match=r"model\.eval"):
        fused = passes.fuse(model, inference=True)
    assert_same(fused, model, g.inputs)
    assert reasons(fused) == ["it is in training mode", "the norm uses the batch's statistics"]


@pytest.mark.parametrize("spelling", ["module", "function"])
def test_a_filter_that_is_used_twice_is_not_rescaled(spelling):
    g, x = started(spelling)
    conv = g.conv2d(x, 4)
    fused = checked_inference(g.build(g.again(conv, g.batch_norm(conv))), g.inputs)
    assert_ops(fused, fused_conv2d=2, fused_batch_norm_act=1)
    assert reasons(fused) == ["the filter is shared"]


def test_a_tied_filter_is_not_rescaled():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)).double()
    model[2].weight = model[0].weight
    model(*maps())
    assert_ops(checked_inference(model, maps()), fused_conv2d=2, fused_batch_norm_act=1)


def test_a_norm_that_is_used_twice_serves_both():
    g, x = started()
    norm = g.batch_norm(g.conv2d(x, 4))
    fused = checked_inference(g.build(g.again(norm, g.relu(norm))), g.inputs)
    assert_ops(fused, fused_conv2d=1, fused_batch_norm_act=1)


def test_a_convolution_with_another_reader_is_not_folded():
    g, x = started()
    conv = g.conv2d(x, 4)
    fused = checked_inference(g.build(g.batch_norm(conv), conv), g.inputs)
    assert reasons(fused) == ["the convolution's result has another reader"]


def test_a_filter_is_not_folded_with_another_norm_than_its_own():
    model = CustomForward(
        lambda m, x: [m.norm, m.other][m.k](m.conv(x)), other=nn.BatchNorm2d(4), k=0
    )
    model(*maps())
    fused = checked_inference(model, maps())
    assert_ops(fused, fused_conv2d=1)
    fused.k = model.k = 1
    assert_same(fused, model.eval(), maps(), backward=False)


def test_an_untraceable_parent_may_call_the_convolution_alone():
    inner = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    model = CustomForward(lambda m, x: (m.inner(x), m.inner[0](x)) if len(x) else x, inner=inner)
    model(*maps())
    assert passes.report(checked_inference(model, maps())).counts["folded norm"] == 1


def test_an_option_that_skips_the_norm_still_does():
    class Optional(CustomForward):
        def forward(self, x, raw=False):
            return self.conv(x) if raw else self.norm(self.conv(x))

    model = Optional(None)
    model(*maps())
    fused = checked_inference(model, maps())
    assert_ops(fused, fused_conv2d=1)
    assert_same(fused, model.eval(), maps(), backward=False, raw=True)


@every_spelling
def test_dropout_goes_only_for_inference(spelling):
    g, x = started(spelling)
    model = g.build(g.relu(g.dropout(g.batch_norm(x))))
    assert_ops(checked_inference(model, g.inputs), fused_batch_norm_act=1)
    assert_ops(checked_fuse(model, g.inputs), fused_batch_norm_act=1, dropout=1, relu=1)


def test_dropout_that_is_always_on_stays():
    assert_ops(checked_inference(CustomForward(lambda m, x: F.dropout(x, 0.5)), maps()), dropout=1)


@every_spelling
def test_a_product_and_its_bias(spelling):
    g, x = started(spelling, 3, 7)
    model = g.build(g.elementwise_add(g.mul(x, g.parameter(7, 5)), g.parameter(5)))
    assert_ops(model, matmul=1, add=1)
    assert_ops(checked_inference(model, g.inputs), linear=1, t=1)
    assert_ops(checked_fuse(model, g.inputs), matmul=1, add=1)


@pytest.mark.parametrize(
    ("forward", "adds"),
    [
        (lambda m, x: m.bias + m.linear(x), 0),
        (lambda m, x: F.linear(x, m.linear.weight) + m.bias, 0),
        (lambda m, x: x @ m.linear.weight.T + m.bias, 0),
        (lambda m, x: m.linear(x) + m.table, 1),
        (lambda m, x: m.linear(x) + x[..., :2], 1),
        (lambda m, x: (lambda y: (y + m.bias, y))(m.linear(x)), 1),
    ],
)
def test_other_products(forward, adds):
    bias, table = nn.Parameter(torch.randn(2)), nn.Parameter(torch.randn(6, 2))
    model = CustomForward(forward, linear=nn.Linear(5, 2, bias=False), bias=bias, table=table)
    assert count_ops(checked_inference(model, maps()))["add"] == adds
