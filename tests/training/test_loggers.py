import csv
import importlib
import json
import sys

import pytest

import fusedet
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.errors import UserError
from fusedet.training.loggers import log_scalars, make_logger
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
