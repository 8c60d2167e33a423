import math

import pytest
import torch
import torch.nn.functional as F

from tests.ops.support import kernels_called
from tests.passes.support import CustomForward, assert_ops, checked_fuse, maps, reasons, started

WINDOWS_OF_13_BY_8 = [((13, 8), (0, 0)), ((7, 4), (1, 0)), ((4, 2), (2, 0))]


def pyramid(g, x, kinds, windows=WINDOWS_OF_13_BY_8):
    pools = [
        g.pool2d(x, kind, size, size, pad) for kind, (size, pad) in zip(kinds, windows, strict=True)
    ]
    return g.concat([g.flatten(pool) for pool in pools]), pools


def reaches_the_kernel(model, inputs):
    with kernels_called() as names:
        model(*inputs)
    return "spp_forward" in names


@pytest.mark.parametrize("spelling", ["module", "function"])
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_fixed_windows(spelling, kind):
    g, x = started(spelling, 2, 3, 13, 8)
    model = g.build(pyramid(g, x, [kind] * 3)[0])
    assert_ops(model, **{f"{kind}_pool": 3}, flatten=3, concat=1)
    fused = checked_fuse(model, g.inputs)
    assert_ops(fused, fused_spp=1)
    assert reaches_the_kernel(fused, g.inputs)
    assert not reaches_the_kernel(checked_fuse(model, maps(2, 3, 26, 8)), maps(2, 3, 26, 8))


def computed(m, x):
    levels = []
    for bins in (1, 2, 4):
        size = [math.ceil(side / bins) for side in (x.shape[2], x.shape[3])]
        padding = [(size[i] * bins - x.size(2 + i) + 1) // 2 for i in (0, 1)]
        pooled = F.max_pool2d(x, size, size, padding)
        levels.append(pooled.view(pooled.size(0), -1))
    return torch.cat(levels, dim=1)


def adaptive(m, x):
    return torch.cat([F.adaptive_avg_pool2d(x, n).reshape(x.shape[0], -1) for n in (1, 2, 4)], 1)


@pytest.mark.parametrize(
    ("forward", "size", "is_spp"),
    [
        (computed, (13, 8), True),
        (computed, (7, 22), True),
        (adaptive, (8, 12), True),
        (adaptive, (7, 8), False),
    ],
)
def test_windows_that_follow_the_map(forward, size, is_spp):
    inputs = maps(2, 3, *size)
    assert reaches_the_kernel(checked_fuse(CustomForward(forward), inputs), inputs) == is_spp


def test_what_is_not_a_pyramid_stays():
    g, x = started("module", 2, 3, 13, 8)
    read, pools = pyramid(g, x, ["max"] * 3)
    mixed, _ = pyramid(g, x, ["max", "avg", "max"])
    shifted, _ = pyramid(g, x, ["max"] * 2, [((13, 8), 0), ((6, 4), 0)])
    fused = checked_fuse(g.build(read, pools[1], mixed, shifted), g.inputs)
    assert_ops(fused, max_pool=7, avg_pool=1, flatten=8, concat=3)
    assert reasons(fused) == ["its result has another reader", "the windows are not SPP's"]
