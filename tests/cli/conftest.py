import json
import logging
import re
import warnings
from contextlib import contextmanager

import pytest
import torch

from fusedet import cli
from tests.configs import FEW_SHAPES, TINY


@contextmanager
def command_line_state():
    """Undoes what a command sets up for its whole process."""
    logger = logging.getLogger("fusedet")
    with warnings.catch_warnings():
        try:
            yield
        finally:
            logger.handlers, logger.propagate = [], True
            torch.use_deterministic_algorithms(False)


def fusedet(*arguments):
    with command_line_state():
        cli.main([str(argument) for argument in arguments])


def train(run_dir, *overrides):
    few = () if any(str(o).startswith("data=") for o in overrides) else FEW_SHAPES
    fusedet("train", *TINY, *few, *overrides, f"run_dir={run_dir}")
    return metrics_of(run_dir)


def metrics_of(run_dir):
    return json.loads((run_dir / "metrics.json").read_text())


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refused(tmp_path, capsys):
    """Runs a command that has to stop with one message and leave every file as it is."""

    def snapshot():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def check(message, *arguments):
        before = snapshot()
        with pytest.raises(SystemExit) as stop:
            fusedet(*arguments)
        assert stop.value.code == 2
        assert re.fullmatch(f"Error: [^\n]*{message}.*\n", capsys.readouterr().err)
        assert snapshot() == before

    return check


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run that has learned something. Tests must not change it."""
    run_dir = tmp_path_factory.mktemp("trained") / "Jörg's run (1)"
    train(run_dir, *LEARNING, "ops=fused")
    return run_dir


LEARNING = (
    "model.backbone.stem_width=16",
    "model.backbone.stages=[{width:16,depth:1},{width:32,depth:2,stride:2}]",
    "model.neck.layers=[{middle:32,width:32,stride:2,padding:1}]",
    "model.anchors.scales=[12,32,99,153,207,261,315]",
    "data.shapes.train=480",
    "data.shapes.val=48",
    "data.batch_size=8",
    "optim.lr=5e-3",
    "trainer.max_epochs=5",
    "trainer.check_val_every_n_epoch=2",
)
