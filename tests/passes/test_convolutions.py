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


def block(g, x, stride=1, shortcut=False, swapped=False, bias=False, **second_norm):
    channels = 6 if shortcut else g.shape(x)[1]
    hidden = g.relu(g.batch_norm(g.conv2d(x, channels, stride=stride, bias=bias)))
    y = g.batch_norm(g.conv2d(hidden, channels), **second_norm)
    around = g.batch_norm(g.conv2d(x, channels, 1, stride=stride)) if shortcut else x
    return g.relu(g.elementwise_add(*((around, y) if swapped else (y, around)))), hidden


@every_spelling
@pytest.mark.parametrize(
    "options", [{}, {"shortcut": True}, {"shortcut": True, "stride": 2, "swapped": True}]
)
def test_the_basic_block(spelling, options):
    g, x = started(spelling)
    model, layers = g.build(block(g, x, **options)[0]), 2 + bool(options)
    assert_ops(model, conv2d=layers, batch_norm=layers, relu=2, add=1)
    assert_ops(checked_fuse(model, g.inputs), fused_basic_block=1)


def test_a_block_runs_on_winograds_kernels(winograd_at_any_size):
    g, x = started("module", 2, 16, 6, 5)
    fused = checked_fuse(g.build(block(g, x)[0]), g.inputs)
    with kernels_called() as names:
        fused(*g.inputs)
    assert "winograd_forward" in names


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"bias": True}, "a convolution has a bias"),
        ({"momentum": 0.3}, "its norms differ in mode, momentum or eps"),
    ],
)
def test_a_block_with_other_options_is_fused_in_parts(options, reason):
    g, x = started()
    fused = checked_fuse(g.build(block(g, x, **options)[0]), g.inputs)
    assert_ops(fused, fused_conv2d=2, fused_batch_norm_act=2)
    assert reasons(fused) == [reason]


def test_a_block_whose_hidden_map_is_read_is_fused_in_parts():
    g, x = started()
    assert_ops(
        checked_fuse(g.build(*block(g, x)), g.inputs), fused_conv2d=2, fused_batch_norm_act=2
    )


def test_a_block_whose_add_broadcasts():
    g, x = started("module", 3, 1, 6, 5)
    y = g.batch_norm(g.conv2d(g.relu(g.batch_norm(g.conv2d(x, 4))), 4))
    checked_fuse(g.build(g.relu(g.elementwise_add(y, x))), g.inputs)


@every_spelling
@pytest.mark.parametrize(
    "options", [{}, {"multiplier": 2, "stride": 2, "bias": True}, {"dilation": 2}]
)
def test_depthwise(spelling, options):
    g, x = started(spelling)
    model = g.build(g.depthwise_conv2d(x, **options))
    assert_ops(model, conv2d=1)
    fused = checked_fuse(model, g.inputs)
    assert_ops(fused, fused_depthwise_conv2d=1)
    with kernels_called() as names:
        fused(*g.inputs)
    assert names == {"depthwise_forward"}


@every_spelling
def test_other_groups_are_not_depthwise(spelling):
    g, x = started(spelling)
    model = g.build(g.relu(g.conv2d(x, 4, groups=2, bias=True)))
    assert_ops(checked_fuse(model, g.inputs), fused_conv2d=1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("size", "padding"), [(3, "same"), (2, "same"), (3, "valid")])
@pytest.mark.parametrize("shape", [(3, 4, 6, 5), (4, 6, 5)])
def test_named_padding_and_unbatched_input_on_a_lone_layer(size, padding, shape):
    checked_fuse(nn.Conv2d(4, 4, size, padding=padding, groups=4).double(), maps(*shape))


def test_a_filter_that_the_forward_computes():
    model = CustomForward(lambda m, x: F.conv2d(x, m.conv.weight[:, :1] * 2, groups=x.size(1)))
    assert_ops(checked_fuse(model, maps()), fused_depthwise_conv2d=1, getitem=1, mul=1, size=1)


@pytest.mark.parametrize(
    ("conv", "reason"),
    [
        (nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect"), "it pads by reflect"),
        (
            nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 3)),
            "its weights are parametrized",
        ),
    ],
)
def test_what_the_operators_do_not_compute_stays(conv, reason):
    fused = checked_fuse(nn.Sequential(conv).double(), maps())
    assert_ops(fused, conv2d=1)
    assert reason in reasons(fused)


@pytest.mark.parametrize("last_weights", [False, True])
@pytest.mark.parametrize("last_input", [False, True])
def test_a_later_view_finds_the_layout_that_it_had(last_input, last_weights):
    def forward(m, x):
        y = F.max_pool2d(F.relu(m.norm(m.conv(x))), 2) * 2
        return (y.permute(0, 2, 3, 1) if last_input or last_weights else y).view(3, -1)

    formats = [
        torch.channels_last if last else torch.contiguous_format
        for last in (last_weights, last_input)
    ]
    model = CustomForward(forward).to(memory_format=formats[0])
    fused = checked_fuse(model, [maps()[0].contiguous(memory_format=formats[1])])
    assert reasons(fused) == []
