import csv
import json
import logging
import os
import random
import signal
import sys
import warnings
from pathlib import Path

import hydra
import lightning
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from omegaconf import OmegaConf

import fusedet
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.data.shapes import Shapes
from fusedet.errors import UserError
from fusedet.training import allocator
from tests.cli.conftest import train as train_from_the_shell
from tests.configs import FEW_SHAPES, TINY, as_overrides, options
from tests.deploy.checkpoints import TRAINED
from tests.programs import run_python

SMALL = as_overrides(*TINY, *FEW_SHAPES)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "fusedet", "lightning.pytorch")]
    return {
        "argv": list(sys.argv),
        "environment": dict(os.environ),
        "folder": Path.cwd(),
        "loggers": [(each.level, list(each.handlers), each.propagate) for each in loggers],
        "signals": [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)],
        "warnings": (list(warnings.filters), warnings.showwarning),
        "generators": (torch.get_rng_state().tolist(), random.getstate()),
        "flags": (torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()),
    }


def test_it_trains_as_the_shell_does_twice_and_leaves_the_process_alone(tmp_path, monkeypatch):
    expected = train_from_the_shell(tmp_path / "shell", "trainer.deterministic=true")
    monkeypatch.setattr(allocator, "ctypes", None)  # mallopt cannot be undone
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG")
    settings = SMALL | {"trainer.deterministic": True, "data.workers": 1}
    before = process_state()
    runs = [fusedet.train(run_dir=name, overrides=settings) for name in ("a", Path("${b} (1)"))]
    assert fusedet.evaluate(runs[0].best)["map"] == runs[0].metrics["map"]
    assert process_state() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["${b} (1)", "a", "shell"]
    for run in runs:
        assert run.metrics == expected == json.loads((run.dir / "metrics.json").read_text())
        assert "Epoch 1/1" in (run.dir / "log.txt").read_text()
        weights = read_checkpoint(run.best).weights, read_checkpoint(tmp_path / "shell").weights
        torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_an_interrupted_run_leaves_the_process_alone_and_is_resumed(capsys):
    class Interrupt(lightning.Callback):
        def on_train_epoch_start(self, trainer, task):
            if trainer.current_epoch == 1:
                raise KeyboardInterrupt

    before, settings = process_state(), SMALL | {"trainer.max_epochs": 2}
    with pytest.raises(KeyboardInterrupt):
        fusedet.train(run_dir="run", overrides=settings, callbacks=[Interrupt()], verbose=False)
    assert process_state() == before
    printed = capsys.readouterr().out
    assert "To continue: fusedet train resume=run" in printed
    assert "Epoch" not in printed
    run = fusedet.train(resume="run", epochs=3)
    assert read_checkpoint(run.best.with_name("last.ckpt")).finished_epochs == 3


def test_a_folder_callbacks_and_a_logger(tmp_path):
    folder, logger = Shapes(train=9, val=6, test=5).folder(), CSVLogger(tmp_path, "own", 0)
    callbacks = [
        EarlyStopping("val/map50", min_delta=1, patience=1, mode="max"),
        ModelCheckpoint(tmp_path / "kept", filename="mine"),
    ]
    settings = as_overrides(*TINY) | {"trainer.max_epochs": 9}
    run = fusedet.train(data=folder, overrides=settings, callbacks=callbacks, logger=logger)
    with (tmp_path / "own" / "version_0" / "metrics.csv").open() as file:
        scores = [float(row["val/map"]) for row in csv.DictReader(file) if row["val/map"]]
    assert (len(scores), max(scores)) == (2, run.metrics["map"])
    assert run.dir.parent == Path("runs")
    assert any(run.dir.glob("events.out.tfevents.*"))
    assert fusedet.load(tmp_path / "kept" / "mine.ckpt").classes == ["disc", "square", "triangle"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "ssd_resnett"}, "model=ssd_resnett does not exist. Choose from"),
        ({"data": "My Data"}, "My Data is not a folder"),
        ({"epochs": 0}, "trainer.max_epochs=0"),
        ({"overrides": {"data.batchsize": 4}}, "data.batchsize is not a setting"),
        ({"overrides": {"modle/neck": "fpn"}}, "modle/neck"),
        ({"logger": "comet"}, "logger=comet does not exist. Choose from: csv, mlflow, wandb"),
        ({"callbacks": [EarlyStopping]}, "Give instances of Lightning's Callback"),
        ({"logger": "csv", "overrides": SMALL | {"logger.nme": "a"}}, "logger.nme is not a"),
    ],
)
def test_a_mistake_raises_and_writes_nothing(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        fusedet.train(**arguments)
    assert not any(tmp_path.iterdir())


def test_it_works_inside_someone_elses_hydra(tmp_path):
    (tmp_path / "mine.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        metrics = fusedet.evaluate(TRAINED, overrides={"trainer.limit_val_batches": 1})
        assert hydra.compose("mine").answer == 42
    assert metrics["map50"] > 0


@pytest.mark.parametrize("entry", options("model"))
def test_hydras_compose_resolves_each_entry(entry):
    with hydra.initialize_config_module("fusedet.configs", version_base="1.3"):
        config = hydra.compose("train", [f"model={entry}"])
    assert yaml.safe_load(OmegaConf.to_yaml(config, resolve=True))["model"]["name"] == entry


@pytest.mark.slow
def test_a_fresh_process_keeps_its_logging_and_scores_without_lightning():
    code = """
import logging, sys, fusedet
fusedet.evaluate(sys.argv[1])
log = logging.getLogger("fusedet")
assert (log.level, log.handlers, log.propagate) == (logging.NOTSET, [], True)
fusedet.load(fusedet.export(sys.argv[1], "pt2"))
assert "lightning" not in sys.modules
"""
    run_python(code, TRAINED, cwd=".")


@pytest.mark.slow
def test_the_first_config_of_a_process_knows_auto():
    code = "from fusedet.config.job import compose_job as c; print(c('train', {}).values['data'])"
    assert "'image_size': 128" in run_python(code).stdout
