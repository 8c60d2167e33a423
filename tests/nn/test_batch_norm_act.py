import copy

import pytest
import torch
from torch.testing import assert_close

from fusedet import nn

pytestmark = pytest.mark.usefixtures("path")


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_it_follows_batchnorm2d_through_training_and_evaluation(options):
    ours, theirs = nn.BatchNormAct2d(5, **options), torch.nn.BatchNorm2d(5, **options)
    for training in (True, True, False, True):
        x, residual = torch.randn(2, 3, 5, 4, 4) + 1
        assert_close(
            ours.train(training)(x, residual), (theirs.train(training)(x) + residual).relu()
        )
        assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_it_trains_after_a_change_of_dtype(dtype):
    original = nn.BatchNormAct2d(5)
    converted = copy.deepcopy(original).to(dtype)
    x = (torch.randn(3, 5, 4, 4) + 1).to(dtype)
    y = converted(x)
    y.sum().backward()
    original(x.float())
    assert y.dtype == converted.weight.grad.dtype == converted.running_mean.dtype == dtype
    common = min(dtype, torch.float32, key=lambda d: d.itemsize)
    assert_close(converted.running_mean.to(common), original.running_mean.to(common))


def test_a_single_value_is_not_counted_as_a_batch():
    norm = nn.BatchNormAct2d(5)
    before = copy.deepcopy(norm.state_dict())
    norm(torch.randn(1, 5, 1, 1))
    assert_close(norm.state_dict(), before)


def test_bad_settings_fail_at_construction():
    with pytest.raises(ValueError, match="act must be"):
        nn.BatchNormAct2d(5, act="silu")
    with pytest.raises(ValueError, match="eps must lie"):
        nn.BatchNormAct2d(5, eps=0.1)
