"""A graph that computes something else, or a GPU that fails, must never pass for a good one."""

import copy
from functools import partial

import pytest
import torch

from fusedet import ops
from fusedet.errors import UserError, faults_explained
from fusedet.training.capture import CapturedStep
from fusedet.training.capture.replay_check import first_difference
from fusedet.training.update import WeightAverage, WeightUpdate, frozen_copy
from tests.standin.graphs import CAPTURE_UNSUPPORTED, ILLEGAL_ADDRESS, cuda_error
from tests.training.batches import images_of, random_batch

aten = torch.ops.aten


@pytest.fixture
def model():
    layers = (
        torch.nn.Conv2d(3, 4, 3),
        torch.nn.BatchNorm2d(4),
        torch.nn.Dropout(),
        torch.nn.Tanh(),
    )
    return torch.nn.Sequential(*layers)


def plain_loss(model):
    return lambda batch: {"own": model(images_of(batch)).square().mean()}


def stepped(model, recorder, loss_of=plain_loss):
    """The step, and all that three calls of it leave behind."""
    model = copy.deepcopy(model)
    averaged = frozen_copy(model)
    optimizer = torch.optim.AdamW(model.parameters(), 2**-20, fused=True)
    clip = partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()), 0.01)
    update = WeightUpdate(optimizer, clip, WeightAverage(averaged, model, 0.75))
    step = CapturedStep(model, loss_of(model), recorder, update)
    torch.manual_seed(1)
    for _ in range(3):
        step(random_batch(2, 1, (6, 6)))
    return step, (model.state_dict(), averaged.state_dict(), optimizer.state_dict(), torch.rand(3))


def test_a_right_graph_with_dropout_and_an_average_is_kept(model, fake_cuda, caplog):
    model.register_buffer("mask", torch.full((2,), -torch.inf), persistent=False)
    step, captured = stepped(model, fake_cuda.recorder())
    assert step.is_captured
    assert not caplog.text
    torch.testing.assert_close(captured, stepped(model, None)[1])
    assert any(call[0] is aten._foreach_add_.List for call in fake_cuda.graphs[0].calls)


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        (aten.tanh.default, "own loss"),
        (aten.convolution_backward.default, "gradient of model.0.weight"),
        (aten._foreach_mul_.Tensor, "gradient of model.0.weight"),
        (aten._fused_adamw_.tensor_lr, "value of model.0.weight"),
        (aten._foreach_add_.List, "average of 0.weight"),
    ],
)
def test_a_graph_that_lacks_a_kernel_gives_way_and_leaves_no_trace(
    model, fake_cuda, caplog, lost, named
):
    fake_cuda.loses = lambda func: func is lost
    with ops.backend("auto"):
        step, fallen_back = stepped(model, fake_cuda.recorder())
    assert not step.is_captured
    assert len(caplog.messages) == 1
    assert f"gives another {named} as a CUDA graph" in caplog.text
    torch.testing.assert_close(fallen_back, stepped(model, None)[1], rtol=0, atol=0)
    with pytest.raises(UserError, match=f"another {named}.*cuda_graph=false"):
        stepped(model, fake_cuda.recorder())


def test_a_value_that_is_frozen_into_the_graph_shows(model, fake_cuda):
    def behind_torchs_back(model):
        return lambda batch: {"own": plain_loss(model)(batch)["own"] * corner(batch)}

    def corner(batch):
        with torch.utils._python_dispatch._disable_current_modes():
            return float(batch.sources.pixels[0, 0, 0, 0])

    with pytest.raises(UserError, match="another own loss"):
        stepped(model, fake_cuda.recorder(), behind_torchs_back)


def test_steps_that_overflow_prove_nothing_and_the_check_waits(model, fake_cuda):
    fake_cuda.loses = lambda func: func is aten.convolution_backward.default
    step = CapturedStep(model, plain_loss(model), fake_cuda.recorder())
    step(random_batch(2, 1, (6, 6)), torch.amp.GradScaler("cpu", torch.inf))
    assert not step.is_captured
    assert fake_cuda.graphs == []
    with pytest.raises(UserError, match="another gradient"):
        step(random_batch(2, 1, (6, 6)), torch.amp.GradScaler("cpu", 4.0))


def test_the_noise_between_eager_steps_is_allowed_for():
    eager, noise = {"x": torch.ones(1000)}, lambda size: {"x": 1 + size * torch.randn(1000)}
    assert first_difference(noise(0.02), eager, noise(0.02), torch.float32) is None
    assert first_difference(noise(0.02), eager, eager, torch.float32) == "x"
    assert first_difference(noise(0.02), eager, eager, torch.bfloat16) is None
    assert first_difference(noise(torch.nan), eager, noise(0.02), torch.bfloat16) == "x"


def failing_in_capture(fake_cuda, error):
    def loss_of(model):
        def losses(batch):
            if fake_cuda.capturing:
                raise error
            return plain_loss(model)(batch)

        return losses

    return loss_of


@pytest.mark.parametrize(
    "error",
    [
        cuda_error(CAPTURE_UNSUPPORTED, "not permitted"),
        torch.OutOfMemoryError("CUDA out of memory"),
    ],
)
def test_a_refusal_to_capture_costs_only_the_graph(model, fake_cuda, caplog, error):
    step, results = stepped(model, fake_cuda.recorder(), failing_in_capture(fake_cuda, error))
    assert step.problem.startswith("cannot be captured")
    assert len(caplog.messages) == 1
    assert (fake_cuda.current, fake_cuda.sync_mode) == (fake_cuda.main, 0)
    torch.testing.assert_close(results, stepped(model, None)[1], rtol=0, atol=0)


def test_a_fault_of_the_gpu_stops_the_run_under_its_own_name(model, fake_cuda, caplog):
    fault = cuda_error(ILLEGAL_ADDRESS, "an illegal memory access was encountered")
    with pytest.raises(UserError, match=r"illegal memory access.*doctor"), faults_explained():
        stepped(model, fake_cuda.recorder(), failing_in_capture(fake_cuda, fault))
    assert not caplog.text
