import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.ops.support import kernels_called
from tests.passes.support import (
    CustomForward,
    assert_ops,
    checked_fuse,
    every_spelling,
    maps,
    reasons,
    started,
)


@every_spelling
@pytest.mark.parametrize("act", ["relu", "relu6", None])
@pytest.mark.parametrize("add", ["norm first", "norm second", None])
def test_norm_add_and_activation(spelling, add, act):
    g, x = started(spelling)
    other, y = g.call(torch.mul, x, 5), g.batch_norm(x)
    if add:
        y = g.elementwise_add(*((y, other) if add == "norm first" else (other, y)))
    model = g.build(getattr(g, act)(y) if act else y)
    assert_ops(model, mul=1, batch_norm=1, add=bool(add), **({act: 1} if act else {}))
    assert_ops(checked_fuse(model, g.inputs), mul=1, fused_batch_norm_act=1)


@every_spelling
def test_the_end_of_a_stem(spelling):
    g, x = started(spelling)
    stem, other = (g.pool2d(g.relu(g.batch_norm(x)), "max", 3, 2, padding) for padding in (1, 0))
    fused = checked_fuse(g.build(stem, other), g.inputs)
    assert_ops(fused, fused_batch_norm_relu_pool=1, fused_batch_norm_act=1, max_pool=1)


def unused_result(m, x):
    y = m.norm(x)
    y += x
    y.relu_()
    return y


@pytest.mark.parametrize(
    "forward",
    [
        unused_result,
        lambda m, x: torch.relu(m.norm(x).add(x)),
        lambda m, x: torch.relu_(torch.add(input=x, other=m.norm(input=x))),
        lambda m, x: F.hardtanh(m.same(m.norm(x)), 0, 6),
    ],
)
def test_other_spellings(forward):
    assert_ops(
        checked_fuse(CustomForward(forward, same=nn.Identity()), maps()), fused_batch_norm_act=1
    )


class Renamed(nn.BatchNorm2d):
    pass


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (Renamed(4), (3, 4, 6, 5)),
        (nn.BatchNorm2d(4, momentum=None, affine=False), (3, 4, 6, 5)),
        (nn.BatchNorm2d(4, track_running_stats=False), (3, 4, 6, 5)),
        (nn.BatchNorm1d(4), (3, 4)),
        (nn.BatchNorm1d(4), (3, 4, 6)),
        (nn.BatchNorm3d(4), (3, 4, 2, 3, 2)),
    ],
)
def test_kinds_of_norm_reach_the_kernels(norm, shape):
    fused = checked_fuse(nn.Sequential(norm, nn.ReLU()).double(), maps(*shape))
    with kernels_called() as names:
        fused(*maps(*shape))
    assert "batch_norm_apply" in names


def test_a_subclass_that_computes_something_else_is_not_taken_for_its_base():
    class ReLU(nn.ReLU):
        def forward(self, x):
            return F.leaky_relu(x)

    fused = checked_fuse(nn.Sequential(nn.BatchNorm2d(4), ReLU()).double(), maps())
    assert_ops(fused, fused_batch_norm_act=1, leaky_relu=1)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: F.relu(m.norm(x) + x.mean((2, 3), keepdim=True)),
        lambda m, x: F.relu(m.norm(x) + x.float()),
        lambda m, x: F.relu(m.norm(x) + x.size(1)),
        lambda m, x: F.relu(operator.iadd(x.float() * 1, m.norm(x))),
        lambda m, x: F.relu(torch.add(m.norm(x), x, alpha=2)),
    ],
)
def test_an_add_that_the_kernel_cannot_do_is_done_as_written(forward):
    checked_fuse(CustomForward(forward), maps())


@pytest.mark.parametrize("spelling", ["module", "function"])
def test_a_value_with_another_reader_stays(spelling):
    g, x = started(spelling)
    y = g.batch_norm(x)
    fused = checked_fuse(g.build(g.relu(y), y), g.inputs)
    assert_ops(fused, fused_batch_norm_act=1, relu=1)
    assert reasons(fused) == ["its result has another reader"]


def input_overwritten(m, x):
    y = m.norm(x)
    x.view(-1).mul_(2)
    return F.relu(y)


def norm_used_again(m, x):
    first, second = m.norm(x), m.norm(x * 3 + 1)
    return second.tanh(), F.relu(first)


def adds_into_its_argument(m, x):
    x += m.norm(x * 2)
    return F.relu(x)


def adds_into_a_viewed_value(m, x):
    other = x * 2
    view = other.transpose(2, 3)
    other += m.norm(x)
    return view


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (input_overwritten, "an input is overwritten meanwhile"),
        (norm_used_again, "its running statistics are used meanwhile"),
        (adds_into_its_argument, "it writes to a tensor that others can see"),
        (adds_into_a_viewed_value, "it writes to a tensor that others can see"),
    ],
)
def test_nothing_moves_past_a_write(forward, reason):
    assert reasons(checked_fuse(CustomForward(forward), maps(), backward=False)) == [reason]


def test_an_eps_that_the_operator_refuses():
    fused = checked_fuse(nn.Sequential(nn.BatchNorm2d(4, eps=0.01), nn.ReLU()).double(), maps())
    assert_ops(fused, batch_norm=1, relu=1)
    assert reasons(fused) == ["its eps is above 0.001"]
