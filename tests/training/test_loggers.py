import csv
import importlib
import json
import sys
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger

import fusedet
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.errors import UserError
from fusedet.training import logger_faults, loggers
from fusedet.training.loggers import log_scalars, make_logger, open_logger
from tests.configs import FEW_SHAPES, TINY, as_overrides, compose

SMALL = as_overrides(*TINY, *FEW_SHAPES)


@pytest.fixture(autouse=True)
def _local_and_offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))


def test_csv():
    run = fusedet.train(logger="csv", overrides=SMALL)
    with (run.dir / "csv" / "version_0" / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["step"], float(row["val/map"])) for row in rows if row["val/map"]] == [
        ("3", run.metrics["map"])
    ]
    assert any(row["loss/total"] for row in rows)


@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_a_missing_package_is_named_before_anything_is_written(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UserError, match=f"pip install {name}"):
        fusedet.train(logger=name, overrides=SMALL)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_mlflows_run_goes_on_when_ours_is_resumed(monkeypatch):
    mlflow = importlib.import_module("mlflow")
    client, run = mlflow.MlflowClient(), fusedet.train(logger="mlflow", overrides=SMALL)
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", "sqlite:///another.db")
        fusedet.train(resume=run.dir, epochs=2)
        assert mlflow.get_tracking_uri() == "sqlite:///another.db"
    (theirs,) = client.search_runs([client.get_experiment_by_name("fusedet").experiment_id])
    history = client.get_metric_history(theirs.info.run_id, "val/map")
    assert [entry.step for entry in history] == [3, 6]
    assert history[0].value == run.metrics["map"]
    assert (theirs.data.params["model"], theirs.info.status) == ("ssd_resnet", "FINISHED")
    assert mlflow.get_tracking_uri() == client.tracking_uri

    logger = make_logger(compose("logger=mlflow")["logger"], run.dir)
    log_scalars(logger, {f"ap/{name}": 1 for name in ("猫", "犬", "../a", "a:b")}, 0)
    assert len(client.get_run(logger.run_id).data.metrics) == 4


@pytest.mark.slow
def test_a_logger_that_fails_stops_no_training(tmp_path):
    class Failing(CSVLogger):
        def save(self, *_, **__):
            raise ConnectionError("gone")

        log_metrics = log_hyperparams = finalize = save

    run = fusedet.train(logger=Failing(tmp_path), overrides=SMALL)
    assert read_checkpoint(run.best).finished_epochs == 1
    assert (run.dir / "log.txt").read_text().count("Failing misses values (ConnectionError") == 1


@pytest.mark.slow
def test_a_crash_outside_lightnings_loop_shows_as_failed_in_mlflow(monkeypatch):
    monkeypatch.setattr("fusedet.commands.train.write_report", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fusedet.train(logger="mlflow", overrides=SMALL | {"logger.experiment_name": "crash"})
    client = importlib.import_module("mlflow").MlflowClient()
    (theirs,) = client.search_runs([client.get_experiment_by_name("crash").experiment_id])
    assert theirs.info.status == "FAILED"


class Tracker(MLFlowLogger):
    """Its server answers only while `up` is set."""

    def __init__(self):
        self.up, self.received = threading.Event(), []

    def log_metrics(self, value):
        self.up.wait()
        self.received.append(value)

    finalize = log_metrics


def test_mlflow_gets_the_values_of_an_outage_once_it_is_back():
    with logger_faults.guarded(Tracker()) as logger:
        for value in range(3):
            logger.log_metrics(value)
        assert logger.received == []
        logger.up.set()
    assert logger.received == [0, 1, 2, "success"]


def test_a_run_ends_without_a_server_that_stays_away(monkeypatch, caplog):
    monkeypatch.setattr(logger_faults, "PATIENCE_SECONDS", 0.01)
    with logger_faults.guarded(Tracker()) as logger:
        logger.log_metrics(0)
    logger.up.set()
    assert "its server does not answer" in caplog.text


def test_a_crash_shows_as_failed_in_wandb(monkeypatch, tmp_path):
    codes = []
    run = SimpleNamespace(finish=lambda exit_code: codes.append(exit_code))
    monkeypatch.setattr(loggers, "make_logger", lambda *_: Mock(WandbLogger, experiment=run))
    with open_logger({}, tmp_path):
        pass
    with pytest.raises(MemoryError), open_logger({}, tmp_path):
        raise MemoryError
    assert codes == [0, 1]


def test_only_a_required_logger_has_to_start(monkeypatch, tmp_path):
    monkeypatch.setattr(loggers, "_start", Mock(side_effect=ConnectionError("gone")))
    config = {"_target_": "lightning.pytorch.loggers.CSVLogger"}
    with open_logger(config, tmp_path, required=False) as started:
        assert started == ([], config)
    with pytest.raises(UserError, match="cannot start: gone"), open_logger(config, tmp_path):
        pass


def test_each_run_is_its_own_in_wandb():
    wandb = importlib.import_module("wandb")
    ids = set()
    try:
        for name in "ab":
            settings = SMALL | {"logger.offline": True}
            run = fusedet.train(logger="wandb", run_dir=name, overrides=settings)
            (file,) = run.dir.glob("wandb/offline-run-*/run-*.wandb")
            assert json.dumps(run.metrics["map50"]).encode() in file.read_bytes()
            assert b"val/map50" in file.read_bytes()
            ids.add(read_checkpoint(run.best).config["logger"]["id"])
    finally:
        wandb.teardown()
    assert len(ids) == 2
