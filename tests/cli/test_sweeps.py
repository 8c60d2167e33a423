import csv
import re
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from fusedet.commands import train as train_command
from tests.cli.conftest import fusedet, metrics_of
from tests.configs import FEW_SHAPES, TINY
from tests.data.files import write
from tests.programs import run


def table_of(folder):
    with (folder / "sweep.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def hyperparameters_in(run_dir):
    tags = EventAccumulator(str(run_dir)).Reload().PluginTagToContent("hparams")
    content = tags["_hparams_/session_start_info"]
    return HParamsPluginData.FromString(content).session_start_info.hparams


def test_trials_are_ranked(tmp_path, capsys):
    swept = ("model=ssd_resnet,ssd_resnet_spp", "ops=fused,reference")
    fusedet("train", "-m", *swept, *TINY, *FEW_SHAPES, "run_dir=my sweep")
    rows = table_of(tmp_path / "my sweep")
    assert list(rows[0]) == ["rank", "trial", "model", "ops", "map", "map50", "error"]
    assert [row["rank"] for row in rows] == list("1234")
    assert [float(row["map"]) for row in rows] == sorted(
        (float(row["map"]) for row in rows), reverse=True
    )
    for row in rows:
        metrics = metrics_of(tmp_path / "my sweep" / row["trial"])
        assert (metrics["ops"], metrics["map"]) == (row["ops"], float(row["map"]))
    shown = [hyperparameters_in(tmp_path / "my sweep" / trial) for trial in "0123"]
    assert {key for key in shown[0] if any(s[key] != shown[0][key] for s in shown)} == {
        "model",
        "ops",
    }
    assert shown[0]["model.backbone.stem_width"].number_value == 8
    assert re.search(r"Rank +Trial +model +ops +mAP +mAP50", capsys.readouterr().out)


def test_it_goes_on_past_a_mistake_and_past_a_crash(tmp_path, monkeypatch, capsys):
    train = train_command.train
    monkeypatch.setattr(
        train_command, "train", lambda values, _: 1 / 0 if values["seed"] == 1 else train(values)
    )
    with pytest.raises(SystemExit):
        fusedet("train", "-m", *TINY, *FEW_SHAPES, "seed=-1,1,2", "run_dir=sweep")
    rows = [(row["rank"], row["seed"], row["error"][:7]) for row in table_of(tmp_path / "sweep")]
    assert rows == [("1", "2", ""), ("", "-1", "seed=-1"), ("", "1", "ZeroDiv")]
    assert "2 of the trials failed" in capsys.readouterr().err


def test_ctrl_c_ends_the_sweep_with_what_it_has(tmp_path, monkeypatch):
    def interrupted(values, _, train=train_command.train):
        if values["seed"] == 1:
            raise KeyboardInterrupt
        return train(values)

    monkeypatch.setattr(train_command, "train", interrupted)
    with pytest.raises(SystemExit, match="130"):
        fusedet("train", "-m", *TINY, *FEW_SHAPES, "seed=0,1,2", "run_dir=sweep")
    assert [row["error"] for row in table_of(tmp_path / "sweep")] == ["", "It did not finish."]


@pytest.mark.parametrize("several", ["trainer=ddp", "trainer.devices=2"])
def test_a_sweep_over_ddp_is_refused_with_the_way_that_works(capsys, several):
    with pytest.raises(SystemExit):
        fusedet("train", "-m", *TINY, *FEW_SHAPES, several, "seed=0,1")
    assert "loop in the shell" in capsys.readouterr().err


def test_an_optuna_search_goes_on_past_a_failed_trial(tmp_path):
    search = ("search=optuna", "hydra.sweeper.n_trials=4", "optim.momentum=choice(0.9,1.5)")
    with pytest.raises(SystemExit):
        fusedet("train", "-m", *TINY, *FEW_SHAPES, *search, "run_dir=search")
    rows = table_of(tmp_path / "search")
    assert len({row["optim.lr"] for row in rows}) == 4
    assert {(row["optim.momentum"], bool(row["error"])) for row in rows} == {
        ("0.9", False),
        ("1.5", True),
    }
    assert "optim.momentum: 0.9" in (tmp_path / "search" / "optimization_results.yaml").read_text()


@pytest.mark.slow
def test_submitit_runs_each_trial_in_a_process_of_its_own(tmp_path):
    arguments = ("train", "-m", *TINY, *FEW_SHAPES, "launcher=local", "seed=0,1", "run_dir=sweep")
    run(sys.executable, "-m", "fusedet", *arguments, cwd=tmp_path)
    assert [(row["rank"], row["error"]) for row in table_of(tmp_path / "sweep")] == [
        ("1", ""),
        ("2", ""),
    ]
    assert len(list((tmp_path / "sweep" / ".submitit").glob("*/*_result.pkl"))) == 2


@pytest.mark.parametrize(
    "choice", ["launcher=slurm", "launcher='slurm'", "hydra/launcher=submitit_slurm", "+site=mine"]
)
def test_slurm_is_refused_away_from_a_cluster(refused, monkeypatch, tmp_path, choice):
    own = "# @package _global_\ndefaults:\n  - override /hydra/launcher: submitit_slurm\n"
    write(tmp_path / "configs" / "site" / "mine.yaml", own)
    monkeypatch.setenv("PATH", str(tmp_path))
    refused("needs SLURM's srun", "train", "--config-dir", "configs", "-m", choice, "seed=0,1")
