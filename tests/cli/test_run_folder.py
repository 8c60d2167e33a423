"""A second training, a damaged checkpoint and a failed write cost no more than they must."""

import errno
import os
import shutil

import filelock
import lightning
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter

import fusedet as api
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.errors import UserError
from fusedet.runs.run_folder import locked
from tests.cli.conftest import fusedet, metrics_of, train
from tests.configs import FEW_SHAPES, TINY, as_overrides
from tests.data.files import write
from tests.deploy.checkpoints import TRAINED


def test_a_run_cannot_be_resumed_while_it_trains(tmp_path):
    refusals = []

    class Rival(lightning.Callback):
        def on_train_start(self, trainer, task):
            with pytest.raises(UserError, match="run is in use: another process") as refusal:
                api.train(resume="run", epochs=9)
            refusals.append(refusal)

    api.train(run_dir="run", overrides=as_overrides(*TINY, *FEW_SHAPES), callbacks=[Rival()])
    api.train(resume="run", epochs=2, callbacks=[Rival()])
    assert len(refusals) == 2
    assert read_checkpoint(tmp_path / "run" / "checkpoints" / "last.ckpt").finished_epochs == 2


def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, caplog):
    def failing(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(filelock.FileLock, "acquire", failing)
    with locked(tmp_path):
        assert "No locks available). Start no second training there." in caplog.text


@pytest.mark.parametrize("epochs", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_damaged_best_checkpoint_is_set_aside(tmp_path, capsys, epochs):
    first = train(tmp_path / "run")
    best = tmp_path / "run" / "checkpoints" / "best.ckpt"
    best.write_bytes(damaged := best.read_bytes()[:1000])
    fusedet("train", "resume=run", f"trainer.max_epochs={epochs}")
    assert "best.ckpt cannot be read, and is kept as best.ckpt.damaged" in capsys.readouterr().out
    assert best.with_name("best.ckpt.damaged").read_bytes() == damaged
    assert read_checkpoint(best).metrics == metrics_of(tmp_path / "run")
    assert metrics_of(tmp_path / "run")["map"] >= first["map"]
    assert read_checkpoint(best.with_name("last.ckpt")).finished_epochs == epochs


def test_a_damaged_last_checkpoint_points_to_the_best(tmp_path, refused):
    write(tmp_path / "run" / "checkpoints" / "last.ckpt", "cut short")
    write(tmp_path / "run" / ".lock", "")
    shutil.copy(TRAINED, tmp_path / "run" / "checkpoints" / "best.ckpt")
    refused("last.ckpt .* model.pretrained=run/checkpoints/best.ckpt", "train", "resume=run")


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_training_goes_on_without_tensorboards_file(tmp_path, monkeypatch, capsys):
    def failing(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(RecordWriter, "write", failing)
    assert train(tmp_path / "run")["epoch"] == 1
    assert capsys.readouterr().out.count("cannot be written: Input/output error") == 1


@pytest.mark.slow
def test_tensorboard_drops_the_steps_that_a_resumed_run_repeats(tmp_path):
    train(tmp_path / "run")
    last = tmp_path / "run" / "checkpoints" / "last.ckpt"
    after_one_epoch = last.read_bytes()
    for _ in range(2):
        last.write_bytes(after_one_epoch)
        fusedet("train", "resume=run", "trainer.max_epochs=2")
    events = EventAccumulator("run").Reload().Scalars("val/map")
    assert [event.step for event in events] == [3, 6]


def test_another_files_failed_write_is_named(tmp_path, monkeypatch, capsys):
    def failing(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), "report.html")

    monkeypatch.setattr("fusedet.commands.train.write_report", failing)
    with pytest.raises(SystemExit, match="2"):
        train(tmp_path / "run")
    assert "report.html: Read-only file system. Check the disk" in capsys.readouterr().err
