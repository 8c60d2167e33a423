import copy
from functools import partial

import pytest
import torch

from fusedet.config.schema import OptimConfig
from fusedet.models import Classifier
from fusedet.training import optim
from fusedet.training.capture import CapturedStep, Recorder, step_graph
from fusedet.training.distillation import Teacher
from fusedet.training.task import TASKS
from fusedet.training.update import WeightAverage, WeightUpdate, frozen_copy
from tests.configs import compose, slow_unless_basic
from tests.models.test_zoo import ENTRIES, SIZE, model_of
from tests.training.batches import images_of, random_batch

# The images and boxes of each batch: two sizes of padding, a short batch, and all of them again.
BATCHES = [(3, 2), (3, 7), (3, 9), (2, 1), (3, 5), (3, 16), (2, 8)]


@pytest.fixture
def recorder(device, request):
    on_gpu = device.type == "cuda"
    return Recorder(device) if on_gpu else request.getfixturevalue("fake_cuda").recorder()


def losses_of(model, batch):
    task = TASKS["classify" if isinstance(model, Classifier) else "detect"]
    images = images_of(batch).to(next(model.parameters()).dtype)
    return task.compute_losses(model, images, batch.targets)


def batches(device):
    for index, (images, boxes) in enumerate(BATCHES):
        torch.manual_seed(index)
        yield random_batch(images, boxes, SIZE, device)


def trained(model, recorder, device, dtype=None, scaler=None, in_parts=False):
    """Everything that steps over two batches each leave behind."""
    model = copy.deepcopy(model).to(device)
    step = CapturedStep(model, partial(losses_of, model), recorder, in_parts=in_parts)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    scaler, history = scaler or torch.amp.GradScaler(enabled=False), []
    for index, batch in enumerate(batches(device)):
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            losses = step(batch, scaler)
        # A graph divides after backward, which in 16 bits would round differently.
        scaler.scale(losses["total"] / (1 if dtype else 2)).backward()
        history.append({name: loss.detach() for name, loss in losses.items()})
        if index % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert step.is_captured == (recorder is not None)
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    return history, model.state_dict(), grads


def trained_whole(model, recorder, device, *overrides):
    """The same for steps that make their own update, at rates and a decay that change."""
    model = copy.deepcopy(model).to(device)
    averaged = frozen_copy(model)
    optimizer = optim.make_optimizer(model, OptimConfig(**compose(*overrides)["optim"]), fused=True)
    average = WeightAverage(averaged, model, 0.9)
    clip = partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()), 0.5)
    update = WeightUpdate(optimizer, clip, average)
    step, history = CapturedStep(model, partial(losses_of, model), recorder, update), []
    for index, batch in enumerate(batches(device)):
        # Numbers that float32 holds, in which a graph has them.
        optim.set_rate(optimizer, (1 + index) / 4096)
        average.rate = (1 + index) / 16
        optimizer.param_groups[0]["weight_decay"] = 0.25 if index < 4 else 0.5
        history.append(step(batch))
    assert step.is_captured == (recorder is not None)
    assert all(parameter.grad is None for parameter in model.parameters())
    return history, model.state_dict(), averaged.state_dict(), optimizer.state_dict()


@pytest.mark.parametrize(
    "choice",
    [
        *(pytest.param(c, marks=pytest.mark.slow) for c in ("optim=sgd", "optim.muon=false")),
        "optim.muon=true",
    ],
)
def test_whole_steps_equal_eager_ones(device, recorder, choice):
    model = model_of("model=ssd_resnet_plus", factor=8).double()
    settings = (choice, "optim.backbone_lr_factor=0.5")
    captured, eager = (trained_whole(model, each, device, *settings) for each in (recorder, None))
    torch.testing.assert_close(captured, eager)


def test_the_source_images_may_differ_in_number_and_size(device, recorder, path, request):
    model = torch.nn.Conv2d(3, 2, 3).to(device)

    def losses(batch):
        return {"own": model(images_of(batch)).square().mean()}

    captured, eager = (CapturedStep(model, losses, each) for each in (recorder, None))
    sizes = [(0, (40, 48)), (3, (40, 48)), (1, (30, 20)), (0, (70, 30)), (2, (80, 48))]
    for further_tiles, source in sizes:
        batch = random_batch(3, 2, (8, 8), device, further_tiles, source)
        torch.testing.assert_close(captured(batch), eager(batch))
    if device.type == "cpu":
        assert len(request.getfixturevalue("fake_cuda").graphs) == 3


@pytest.mark.parametrize("entry", slow_unless_basic(ENTRIES))
def test_captured_steps_equal_eager_ones(entry, device, recorder, path):
    model = model_of(f"model={entry}", factor=8).double()
    torch.testing.assert_close(trained(model, recorder, device), trained(model, None, device))


@pytest.mark.slow
def test_a_taught_step_is_captured_and_equals_an_eager_one(device, recorder, monkeypatch):
    teacher = Teacher(model_of("model=ssd_mobile", factor=8).double(), [0, 1, 2], share=0.5)
    teacher.take_on(student := model_of("model=ssd_resnet_plus", factor=8), SIZE)
    teacher.to(device)
    monkeypatch.setattr(TASKS["detect"], "compute_losses", teacher.losses)
    captured, eager = (trained_whole(student.double(), each, device) for each in (recorder, None))
    assert "features" in eager[0][0]
    torch.testing.assert_close(captured, eager, check_dtype=False)  # Scores are always float32.


def test_each_size_is_recorded_once(fake_cuda):
    trained(model_of(factor=8), fake_cuda.recorder(), torch.device("cpu"))
    assert (len(fake_cuda.graphs), len(fake_cuda.events)) == (3, 3 + len(BATCHES))  # 3 are trials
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
    step = CapturedStep(
        model, lambda b: {"own": model(images_of(b)).sum()}, fake_cuda.recorder(), in_parts=True
    )
    for _ in range(2):  # The first call also has a trial replay.
        fake_cuda.events.clear()
        step(random_batch(2, 1, (4, 4)))["total"].backward()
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

    def waits(batch):
        return {"loss": model(images_of(batch)).square().mean() * batch.targets.labels.max().item()}

    step, batch = CapturedStep(model, waits, recorder), random_batch(2, 1, (32, 32), device)
    for label in (2, 3):
        batch.targets.labels.fill_(label)
        assert step(batch)["total"].item() == pytest.approx(label, rel=1e-3)
    assert caplog.text.count("cannot be captured as a CUDA graph") == 1
    assert model.num_batches_tracked == 2
