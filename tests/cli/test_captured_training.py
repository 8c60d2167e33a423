import sys

import lightning
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusedet import api
from fusedet.training import task as task
from tests.cli.conftest import fusedet, metrics_of, train
from tests.configs import FEW_SHAPES, TINY, as_overrides
from tests.programs import REPOSITORY, run
from tests.standin.graphs import NEEDS_THE_HOST

# Nine images in batches of four leave a last batch of one.
SETTINGS = (
    "trainer.max_epochs=2",
    "trainer.accumulate_grad_batches=2",
    "optim=sgd",
    "optim.ema=0.9",
)


def weights_of(run_dir):
    """The model's and the average's."""
    return torch.load(run_dir / "checkpoints" / "last.ckpt", weights_only=True)["state_dict"]


@pytest.fixture
def captures(device, request, monkeypatch):
    """Makes a run on the CPU capture its step too."""
    if device.type == "cpu":
        cuda = request.getfixturevalue("fake_cuda")
        monkeypatch.setattr(task, "recorder_for", lambda device: cuda.recorder())


@pytest.mark.usefixtures("captures")
@pytest.mark.parametrize("accumulated", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_captured_run_ends_like_an_eager_one(tmp_path, device, accumulated):
    exact = (
        f"trainer.accelerator={device.type}",
        "trainer.precision=32-true",
        "trainer.deterministic=true",
        f"trainer.accumulate_grad_batches={accumulated}",
        "data.augment.mosaic=0.5",
        "data.augment.rotate=10",
    )
    for captured in (True, False):
        metrics = train(tmp_path / str(captured), *SETTINGS, *exact, f"cuda_graph={captured}")
        assert (metrics["cuda_graph"], metrics["fallbacks"]) == (captured, {})
    torch.testing.assert_close(weights_of(tmp_path / "True"), weights_of(tmp_path / "False"))


class Launches(TorchDispatchMode, lightning.Callback):
    """Lists the operators that each step runs outside its graph."""

    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.steps = cuda, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        free = func.is_view or func.namespace == "profiler" or "empty" in func.name()
        if not (free or self.cuda.replaying):
            self.steps[-1].append(func)
        return func(*args, **(kwargs or {}))

    def on_train_batch_start(self, trainer, task, batch, index):
        if index >= 2:
            self.steps.append([])
            self.__enter__()

    def on_train_batch_end(self, trainer, task, outputs, batch, index):
        if index >= 2:
            self.__exit__(None, None, None)


def train_with(callback, run_dir, *overrides):
    settings = as_overrides(*TINY, "data.shapes.train=16", "data.shapes.val=4", *overrides)
    return api.train("ssd_resnet", run_dir=run_dir, overrides=settings, callbacks=[callback])


def test_a_steady_step_launches_little_beside_its_graph_and_never_waits(
    tmp_path, fake_cuda, monkeypatch
):
    monkeypatch.setattr(task, "recorder_for", lambda device: fake_cuda.recorder())
    launches = Launches(fake_cuda)
    train_with(launches, tmp_path / "run", "optim.muon=true", "optim.ema=0.9")
    assert len(fake_cuda.graphs) == 1
    assert len(launches.steps) == 2
    for operators in launches.steps:
        # On a GPU there are two more: the pixels' copy to it, and the losses' from it.
        assert 0 < len(operators) <= 10 - 2, operators
        assert not any(NEEDS_THE_HOST & set(operator.tags) for operator in operators)


@pytest.mark.usefixtures("captures")
def test_a_callback_still_sees_the_gradients(tmp_path, device):
    norms = []

    class Watcher(lightning.Callback):
        def on_before_optimizer_step(self, trainer, task, optimizer):
            norms.append(float(task.model.backbone.conv1.weight.grad.norm()))

    run = train_with(Watcher(), tmp_path / "run", f"trainer.accelerator={device.type}")
    assert run.metrics["cuda_graph"]
    assert len(norms) == 4
    assert min(norms) > 0


@pytest.mark.usefixtures("captures")
@pytest.mark.slow
def test_a_run_resumes_with_or_without_a_graph(tmp_path, device):
    exact = (f"trainer.accelerator={device.type}", "trainer.deterministic=true", "optim=sgd")
    for first in (True, False):
        train(run_dir := tmp_path / str(first), *exact, f"cuda_graph={first}")
        fusedet("train", f"resume={run_dir}", "trainer.max_epochs=2", f"cuda_graph={not first}")
    torch.testing.assert_close(weights_of(tmp_path / "True"), weights_of(tmp_path / "False"))


def test_metrics_tell_of_a_graph_that_was_given_up(tmp_path, fake_cuda, monkeypatch):
    monkeypatch.setattr(task, "recorder_for", lambda device: fake_cuda.recorder())
    fake_cuda.loses = lambda func: func is torch.ops.fusedet.multibox_grad.default
    metrics = train(tmp_path / "run", "ops=auto")
    assert (metrics["ops"], metrics["cuda_graph"]) == ("fused", False)
    assert metrics["fallbacks"]["cuda_graph"].startswith("gives another gradient of")


TWO_PROCESSES = """
import sys
from fusedet import cli
from fusedet.training.capture import step_graph
from fusedet.training import task
from tests.standin.graphs import FakeCuda

step_graph.PART_BYTES = 4000
if "trainer.accelerator=cuda" in sys.argv:
    cli.main(sys.argv[1:])
else:
    with FakeCuda().installed() as cuda:
        task.recorder_for = lambda device: cuda.recorder()
        cli.main(sys.argv[1:])
    assert len(cuda.graphs) > 4 or "cuda_graph=False" in sys.argv
"""


@pytest.mark.slow
def test_so_does_one_in_two_processes(tmp_path, device):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    script = tmp_path / "script.py"
    script.write_text(TWO_PROCESSES)
    shared = (
        f"trainer.accelerator={device.type}",
        "trainer.devices=2",
        "trainer.strategy=ddp",
        "trainer.deterministic=true",
        "trainer.precision=32-true",
    )
    for captured in (True, False):
        own = (f"cuda_graph={captured}", f"run_dir={tmp_path / str(captured)}")
        result = run(
            sys.executable,
            script,
            "train",
            *TINY,
            *FEW_SHAPES,
            *SETTINGS,
            *shared,
            *own,
            PYTHONPATH=REPOSITORY,
        )
        assert "AccumulateGrad" not in result.stdout + result.stderr
        assert metrics_of(tmp_path / str(captured))["cuda_graph"] == captured
    torch.testing.assert_close(weights_of(tmp_path / "True"), weights_of(tmp_path / "False"))
