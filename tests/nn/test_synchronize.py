import copy

import pytest
import torch
import torch.distributed as dist

from fusedet import nn, ops
from fusedet.ops._convolution import winograd
from fusedet.selftest.parity import relative_error


def network():
    layers = [nn.BatchNormReluPool2d(16), nn.BasicBlock(16, 16), torch.nn.BatchNorm2d(16)]
    layers += [nn.BasicBlock(16, 32, 2), nn.BasicBlock(32, 8, 2), nn.BatchNormAct2d(8, act="relu6")]
    return torch.nn.Sequential(*layers).double()


def outcome(model, x, upstream):
    x = x.clone().requires_grad_()
    y = model(x)
    y.backward(upstream)
    return (
        y.detach(),
        x.grad,
        {name: p.grad for name, p in model.named_parameters()},
        model.state_dict(),
    )


def compare_with_one_large_batch(rank, meeting_place):
    dist.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=2)
    winograd.pays_off = lambda pixels, *_: pixels > 0
    torch.manual_seed(0)
    start, x, upstream = (
        network(),
        torch.randn(4, 16, 7, 8).double() + 30,
        torch.randn(4, 8, 1, 1).double(),
    )
    with ops.backend("reference"):
        y, dx, grads, state = outcome(copy.deepcopy(start), x, upstream)
    for path in ("fused", "reference"):
        # Unequal shares. The last map is 1x1, so one rank has a single value per channel.
        own, model = (slice(0, 1), slice(1, 4))[rank], copy.deepcopy(start)
        nn.synchronize_norms(model)
        with ops.backend(path):
            own_y, own_dx, own_grads, own_state = outcome(model, x[own], upstream[own])
        for grad in own_grads.values():
            dist.all_reduce(grad)
        expected = {"y": y[own], "dx": dx[own], **state} | {
            f"grad {k}": v for k, v in grads.items()
        }
        actual = {"y": own_y, "dx": own_dx, **own_state} | {
            f"grad {k}": v for k, v in own_grads.items()
        }
        for name, value in expected.items():
            assert relative_error(actual[name], value.double()) < 1e-9, (path, name)
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_equal_one_large_batch_on_both_paths(tmp_path):
    torch.multiprocessing.spawn(compare_with_one_large_batch, (tmp_path / "store",), nprocs=2)


def test_one_process_is_unchanged(path):
    plain, x = network(), torch.randn(3, 16, 7, 8).double()
    marked = copy.deepcopy(plain)
    nn.synchronize_norms(marked)
    torch.testing.assert_close(marked(x), plain(x))


def test_a_norm_that_cannot_be_synchronised_is_named():
    with pytest.raises(TypeError, match="1 is a BatchNorm1d"):
        nn.synchronize_norms(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.BatchNorm1d(3)))
