import copy
from functools import partial

import pytest
import torch

from fusedet.detection import Targets
from fusedet.models import Classifier
from fusedet.training.assembly import TASKS
from fusedet.training.capture import CapturedObjective, Recorder, step_graph
from tests.configs import slow_unless_basic
from tests.detection.test_multibox_kernels import random_targets
from tests.models.test_zoo import ENTRIES, SIZE, model_of

# The images and boxes of each batch: two sizes of padding, a short batch, and all of them again.
BATCHES = [(3, 2), (3, 7), (3, 9), (2, 1), (3, 5), (3, 16), (2, 8)]


@pytest.fixture
def recorder(device, request):
    on_gpu = device.type == "cuda"
    return Recorder(device) if on_gpu else request.getfixturevalue("fake_cuda").recorder()


def objective_of(model, recorder, in_parts=False):
    task = TASKS["classify" if isinstance(model, Classifier) else "detect"]
    return CapturedObjective(
        model, partial(task.compute_losses, model), recorder, in_parts=in_parts
    )


def trained(model, recorder, device, dtype=None, scaler=None, in_parts=False):
    """Everything that steps over two batches each leave behind."""
    model = copy.deepcopy(model).to(device)
    objective = objective_of(model, recorder, in_parts)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    generator, history = torch.Generator().manual_seed(1), []
    for index, (images, boxes) in enumerate(BATCHES):
        torch.manual_seed(index)
        targets = random_targets(images, boxes, device=device)
        batch = torch.randn(images, 3, *SIZE, generator=generator).to(
            device, next(model.parameters()).dtype
        )
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            losses = objective(batch, targets, scaler)
        # A graph divides after backward, which in 16 bits would round differently.
        scaler.scale(losses["total"] / (1 if dtype else 2)).backward()
        history.append({name: loss.detach() for name, loss in losses.items()})
        if index % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert objective.is_captured == (recorder is not None)
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    return history, model.state_dict(), grads


@pytest.mark.parametrize("entry", slow_unless_basic(ENTRIES))
def test_captured_steps_equal_eager_ones(entry, device, recorder, path):
    model = model_of(f"model={entry}", factor=8).double()
    torch.testing.assert_close(trained(model, recorder, device), trained(model, None, device))


def test_each_size_is_recorded_once(fake_cuda):
    trained(model_of(factor=8), fake_cuda.recorder(), torch.device("cpu"))
    assert (len(fake_cuda.graphs), len(fake_cuda.events)) == (3, len(BATCHES))
    assert len({graph.pool for graph in fake_cuda.graphs}) == 1


@pytest.mark.parametrize("part_bytes", [1, 20_000])
def test_a_backward_in_parts_equals_an_eager_one(device, recorder, part_bytes, monkeypatch):
    monkeypatch.setattr(step_graph, "PART_BYTES", part_bytes)
    model = model_of("model=ssd_resnet_plus", factor=8).double()
    model.spare = torch.nn.Parameter(torch.ones(3, dtype=torch.float64))
    in_parts = trained(model, recorder, device, in_parts=True)
    torch.testing.assert_close(in_parts, trained(model, None, device))


def test_a_parts_gradients_reach_ddps_hooks_before_the_next_part_runs(fake_cuda, monkeypatch):
    monkeypatch.setattr(step_graph, "PART_BYTES", 2 * 3 * 3 * 4)
    model = torch.nn.Sequential(*(torch.nn.Conv2d(3, 3, 1, bias=False) for _ in range(5)))
    for index, layer in enumerate(model):
        layer.weight.register_post_accumulate_grad_hook(
            lambda _, i=index: fake_cuda.events.append(i)
        )
    objective = CapturedObjective(
        model, lambda x, _: {"own": model(x).sum()}, fake_cuda.recorder(), in_parts=True
    )
    for _ in range(2):  # The first replay runs whole, to be checked.
        fake_cuda.events.clear()
        objective(torch.randn(2, 3, 4, 4), random_targets(2, 1))["total"].backward()
    assert fake_cuda.events == [("replay", 0), 4, 3, ("replay", 1), 2, 1, ("replay", 2), 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_with_a_scale_that_moves(device, recorder, dtype):
    model = model_of(factor=8)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        captured, eager = (
            trained(
                model,
                each,
                device,
                dtype,
                torch.amp.GradScaler(device.type, 4.0, growth_interval=1),
            )
            for each in (recorder, None)
        )
    torch.testing.assert_close(captured, eager, rtol=0, atol=0)


def test_frozen_and_unused_parameters_get_no_gradient(device, recorder):
    model = model_of("model.backbone.frozen_stages=1", factor=8)
    model.spare = torch.nn.Parameter(torch.ones(3))
    *_, grads = trained(model, recorder, device)
    assert grads["spare"] is None
    assert grads["backbone.conv1.weight"] is None
    assert grads["backbone.layer2.0.conv1.weight"].any()


def test_a_step_that_needs_the_host_says_so_and_runs_eagerly(device, recorder, caplog):
    model = torch.nn.BatchNorm2d(3).to(device)

    def waits(images, targets):
        return {"loss": model(images).square().mean() * targets.labels.max().item()}

    objective = CapturedObjective(model, waits, recorder)
    images = torch.randn(2, 3, 4, 4, device=device)
    for label in (2, 3):
        targets = Targets(
            torch.ones(2, 1, 4, device=device), torch.full((2, 1), label, device=device)
        )
        assert objective(images, targets)["total"].item() == pytest.approx(label, rel=1e-3)
    assert caplog.text.count("cannot be captured as a CUDA graph") == 1
    assert model.num_batches_tracked == 2
