import contextlib
import errno
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from fusedet.checkpoints.reader import read_checkpoint
from fusedet.training import batch_size, optim
from fusedet.training.callbacks import saving
from fusedet.training.loaders import Loaders
from fusedet.training.task import DetectionTask
from tests.cli.conftest import fusedet, metrics_of, train
from tests.configs import FEW_SHAPES, TINY
from tests.programs import REPOSITORY
from tests.targets import NEEDS_GPU

RECIPE = ("trainer.max_epochs=3", "optim.ema=0.9", "data.augment.mosaic=0.5")


def last_of(run_dir):
    return torch.load(run_dir / "checkpoints" / "last.ckpt")


def assert_same_end(run_dir, other):
    ours, theirs = last_of(run_dir), last_of(other)
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(
        *(c["optimizer_states"][0]["state"] for c in (ours, theirs)), rtol=0, atol=0
    )
    assert metrics_of(run_dir) == metrics_of(other)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.slow)])
def test_a_run_that_dies_at_any_write_ends_like_an_unbroken_one(tmp_path, monkeypatch, stride):
    replace, left = pathlib.Path.replace, 10**6

    def dying(partial, target):
        nonlocal left
        result = replace(partial, target)
        left -= 1
        if left == 0:
            raise Killed
        return result

    train(tmp_path / "warm", "trainer.max_steps=1")  # so that the cache's own writes are done
    monkeypatch.setattr(pathlib.Path, "replace", dying)
    train(tmp_path / "whole", *RECIPE)
    writes = 10**6 - left
    assert writes >= 6
    for count in range(1, writes + 1, stride):
        left = count
        with pytest.raises(Killed):
            train(tmp_path / str(count), *RECIPE)
        fusedet("train", f"resume={tmp_path / str(count)}")
        assert_same_end(tmp_path / str(count), tmp_path / "whole")


def started(run_dir, *overrides):
    """A real process, once it is in its second epoch."""
    command = [
        sys.executable,
        REPOSITORY / "train.py",
        *TINY,
        *FEW_SHAPES,
        *overrides,
        f"run_dir={run_dir}",
    ]
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while not (run_dir / "checkpoints" / "last.ckpt").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.01)
    return process


@pytest.mark.slow
def test_kill_9(tmp_path):
    longer = (*RECIPE, "trainer.max_epochs=12")
    process = started(tmp_path / "killed", *longer)
    process.kill()
    process.communicate()
    assert read_checkpoint(tmp_path / "killed" / "checkpoints" / "last.ckpt").finished_epochs < 12
    fusedet("train", f"resume={tmp_path / 'killed'}")
    train(tmp_path / "whole", *longer)
    assert_same_end(tmp_path / "killed", tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("extra", ["data.workers=1", "trainer.devices=2"])
@pytest.mark.slow
def test_a_signal_leaves_a_run_and_the_command_that_continues_it(tmp_path, number, extra):
    run_dir = tmp_path / "my run"
    process = started(run_dir, "trainer.max_epochs=9999", extra)
    os.killpg(process.pid, number)
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 128 + number, output
    assert f"To continue: python train.py resume='{run_dir}'" in output
    assert "Traceback" not in output
    epochs = read_checkpoint(run_dir / "checkpoints" / "last.ckpt").finished_epochs + 1
    fusedet("train", f"resume={run_dir}", f"trainer.max_epochs={epochs}", "trainer.devices=1")
    assert read_checkpoint(run_dir / "checkpoints" / "last.ckpt").finished_epochs == epochs


def test_the_loss_scale_is_resumed(tmp_path, monkeypatch):
    def scaled():
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=2)
        return [MixedPrecision("16-mixed", "cpu", scaler)]

    monkeypatch.setattr("fusedet.training.trainer.cluster_plugins", scaled)
    monkeypatch.setattr("fusedet.training.trainer.best_precision", lambda *_: None)
    train(tmp_path / "run", "optim=sgd", "trainer.precision=auto")
    assert last_of(tmp_path / "run")["MixedPrecision"]["scale"] == 2 * 2**1
    fusedet("train", f"resume={tmp_path / 'run'}", "trainer.max_epochs=2", "trainer.precision=auto")
    assert last_of(tmp_path / "run")["MixedPrecision"]["scale"] == 2 * 2**3


def test_a_resumed_optimiser_fuses_only_if_its_new_precision_allows(tmp_path, monkeypatch):
    train(tmp_path / "run")
    monkeypatch.setattr(optim, "can_fuse", lambda *_: False)
    fusedet("train", f"resume={tmp_path / 'run'}", "trainer.max_epochs=2")
    assert not last_of(tmp_path / "run")["optimizer_states"][0]["param_groups"][0]["fused"]


def test_a_run_that_stopped_early_stays_stopped(tmp_path):
    train(tmp_path / "run", "patience=1", "optim.lr=1e-12", "trainer.max_epochs=30")
    steps = last_of(tmp_path / "run")["global_step"]
    fusedet("train", f"resume={tmp_path / 'run'}")
    assert last_of(tmp_path / "run")["global_step"] == steps < 90


def test_a_run_that_lost_its_last_checkpoint_is_not_started_again(tmp_path, trained, capsys):
    run_dir = shutil.copytree(trained, tmp_path / "run")
    (run_dir / "checkpoints" / "last.ckpt").unlink()
    with pytest.raises(SystemExit):
        fusedet("train", f"resume={run_dir}")
    assert "last.ckpt is gone" in capsys.readouterr().err


def test_a_full_disk_keeps_the_previous_checkpoints(tmp_path, monkeypatch, capsys):
    train(tmp_path / "run")
    folder, fsync = tmp_path / "run" / "checkpoints", os.fsync
    before = {path.name: path.read_bytes() for path in folder.iterdir()}

    def full(descriptor):
        if any(folder.glob("*.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SystemExit):
        fusedet("train", f"resume={tmp_path / 'run'}", "trainer.max_epochs=2")
    shown = capsys.readouterr()
    assert ".ckpt cannot be written: No space left on device" in shown.err
    assert "To continue: fusedet train resume=" in shown.out
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_weights_that_break_in_an_epochs_last_step_are_not_saved(tmp_path, monkeypatch, capsys):
    step = DetectionTask.optimizer_step

    def poisoned(task, *arguments):
        step(task, *arguments)
        if task.global_step == 5:  # which counts the steps before this one
            task.model.backbone.conv1.weight.data[0] = torch.nan

    monkeypatch.setattr(DetectionTask, "optimizer_step", poisoned)
    with pytest.raises(SystemExit):
        train(tmp_path / "run", "trainer.max_epochs=3")
    assert "The weights are not finite after step 6" in capsys.readouterr().err
    assert last_of(tmp_path / "run")["global_step"] == 3


def test_running_out_of_memory_names_the_keys(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(DetectionTask, "images_of", lambda *_: torch.empty(2**50))
    with pytest.raises(SystemExit):
        train(tmp_path / "run")
    assert "Out of memory. Lower data.batch_size" in capsys.readouterr().err


def test_an_image_that_breaks_overnight_is_named_without_a_traceback(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fusedet.data.images._loaded", lambda *_: open(tmp_path / "gone"))  # noqa: PTH123, SIM115
    with pytest.raises(SystemExit):
        train(tmp_path / "run", "data.workers=1")
    error = capsys.readouterr().err
    assert ".png cannot be decoded" in error
    assert "Traceback" not in error


@pytest.mark.parametrize(
    ("budget", "most", "expected"),
    [(100, 256, 8), (10**6, 20, 16), (10**6, 256, 32), (5, 256, 1), (100, 0, 2)],
)
def test_the_search_for_a_batch_size(budget, most, expected):
    def peak_bytes(size):
        if size > 40:
            raise torch.OutOfMemoryError
        return 10 * size

    assert batch_size.largest_fitting(peak_bytes, budget, most) == expected


@pytest.mark.parametrize(
    ("accelerator", "size"), [("cpu", 8), pytest.param("gpu", 2, marks=NEEDS_GPU)]
)
def test_the_batch_size_that_was_found_is_stored(tmp_path, accelerator, size):
    train(tmp_path / "run", "data.batch_size=auto", f"trainer.accelerator={accelerator}")
    assert read_checkpoint(tmp_path / "run").config["data"]["batch_size"] == size


def test_the_search_leaves_cudnn_no_plan_to_keep(tmp_path, monkeypatch):
    cudnn_was_on = []

    def choose(config, trainer, data, model):
        task = DetectionTask(model, data, config.data, config.optim)
        loaders = Loaders(config.data, data.splits["train"], [])
        model.backbone.register_forward_hook(
            lambda *_: cudnn_was_on.append(torch.backends.cudnn.enabled)
        )
        with mock.patch.multiple(
            torch.cuda,
            device=lambda _: contextlib.nullcontext(),
            reset_peak_memory_stats=mock.DEFAULT,
            max_memory_allocated=mock.DEFAULT,
        ):
            batch_size._peak_bytes(trainer, task, loaders, 2)
        return 2

    monkeypatch.setattr("fusedet.commands.train.choose_batch_size", choose)
    train(tmp_path / "run", "data.batch_size=auto")
    assert cudnn_was_on[:2] == [False, True]


def test_a_checkpoint_runs_no_code(tmp_path, capsys):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "run" / "checkpoints" / "last.ckpt"
    saving.AtomicCheckpointIO().save_checkpoint({"state_dict": Payload()}, path)
    for arguments in (
        ("eval", f"ckpt={path}"),
        ("train", f"resume={tmp_path / 'run'}"),
        ("train", *TINY, *FEW_SHAPES, f"model.pretrained={path}"),
    ):
        with pytest.raises(SystemExit):
            fusedet(*arguments)
        assert "does not unpickle" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
