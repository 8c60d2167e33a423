import csv
import re
import shutil
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from fusedet import load
from fusedet import train as train_in_python
from fusedet.checkpoints.locating import best_if_sweep
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.cli.jobs import run_command
from fusedet.commands import train as train_command
from fusedet.errors import UserError
from fusedet.runs.run_folder import locked, write_csv, write_json
from fusedet.training.callbacks.progress import ResultsTable
from tests.cli.conftest import command_line_state, fusedet, metrics_of
from tests.configs import FEW_SHAPES, TINY
from tests.data.files import write
from tests.deploy.checkpoints import TRAINED, edited
from tests.programs import run


def table_of(folder):
    with (folder / "sweep.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def hyperparameters_in(run_dir):
    tags = EventAccumulator(str(run_dir)).Reload().PluginTagToContent("hparams")
    content = tags["_hparams_/session_start_info"]
    return HParamsPluginData.FromString(content).session_start_info.hparams


@pytest.mark.slow
def test_trials_are_ranked(tmp_path, capsys):
    write(tmp_path / "mine.yaml", "defaults: [ssd_resnet_spp, _self_]")
    swept = ("model=ssd_resnet,mine.yaml", "ops=fused,reference")
    fusedet("train", "-m", *swept, *TINY, *FEW_SHAPES, "run_dir=my sweep")
    rows = table_of(tmp_path / "my sweep")
    assert list(rows[0]) == [
        "rank",
        "trial",
        "model",
        "ops",
        "map",
        "map50",
        "ties_with_best",
        "error",
    ]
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
    command = (tmp_path / "my sweep" / "3" / "command.txt").read_text()
    assert "fusedet train model=mine.yaml ops=reference " in command
    assert re.search(r"Rank +Trial +model +ops +mAP +mAP50", capsys.readouterr().out)


def test_it_goes_on_past_a_mistake_and_past_a_crash(tmp_path, monkeypatch, capsys):
    train = train_command.train
    monkeypatch.setattr(
        train_command,
        "train",
        lambda job: 1 / 0 if job.values["seed"] == 1 else train(job),
    )
    with pytest.raises(SystemExit):
        fusedet("train", "-m", *TINY, *FEW_SHAPES, "seed=-1,1,2", "run_dir=sweep")
    rows = [(row["rank"], row["seed"], row["error"][:7]) for row in table_of(tmp_path / "sweep")]
    assert rows == [("1", "2", ""), ("", "-1", "seed=-1"), ("", "1", "ZeroDiv")]
    assert "2 of the trials failed" in capsys.readouterr().err


def test_ctrl_c_ends_the_sweep_with_what_it_has(tmp_path, monkeypatch):
    def interrupted(job, train=train_command.train):
        if job.values["seed"] == 1:
            raise KeyboardInterrupt
        return train(job)

    monkeypatch.setattr(train_command, "train", interrupted)
    with pytest.raises(SystemExit, match="130"):
        fusedet("train", "-m", *TINY, *FEW_SHAPES, "seed=0,1,2", "run_dir=sweep")
    assert [row["error"] for row in table_of(tmp_path / "sweep")] == ["", "It did not finish."]


def sweep_without_training(*arguments, blocking=""):
    """Its last trial scores best, and puts a folder where the file `blocking` belongs."""

    def scored(job):
        folder, score = Path(job.values["run_dir"]), 0.25 + job.values["seed"] / 4
        write_json(folder / "metrics.json", {"map": score})
        if score == 0.5:
            (folder.parent / blocking).mkdir(exist_ok=True)
        return score

    with command_line_state():
        run_command("train", arguments, scored)


def test_a_trial_whose_record_cannot_be_written_is_still_ranked(tmp_path, capsys):
    sweep_without_training("-m", "seed=0,1", "run_dir=sweep", blocking="1/trial.json.partial")
    assert "trial.json cannot be written" in capsys.readouterr().out
    rows = [(row["rank"], row["seed"], row["map"]) for row in table_of(tmp_path / "sweep")]
    assert rows == [("1", "1", "0.5"), ("2", "0", "0.25")]
    assert best_if_sweep(tmp_path / "sweep").name == "1"


@pytest.mark.slow
def test_a_summary_that_cannot_be_written_is_named_and_the_ranking_shown(tmp_path, capsys):
    with pytest.raises(UserError, match=r"sweep\.csv cannot be written.*\n.*resume=sweep"):
        sweep_without_training("-m", "seed=0,1", "run_dir=sweep", blocking="sweep.csv")
    assert re.search(r"1 +1 +1 +0\.5000", capsys.readouterr().out)
    (tmp_path / "sweep" / "sweep.csv").rmdir()
    (tmp_path / "sweep" / "multirun.yaml").unlink()
    (tmp_path / "sweep" / "multirun.yaml").mkdir()
    with pytest.raises(UserError, match=r"multirun\.yaml cannot be written"):
        sweep_without_training("resume=sweep")
    assert [row["map"] for row in table_of(tmp_path / "sweep")] == ["0.5", "0.25"]


def finished_sweep(folder, scores):
    """Each trial's classes are named after it. None stands for one that did not finish."""
    for trial, score in enumerate(scores):
        (folder / str(trial) / "checkpoints").mkdir(parents=True)
        edited(folder / str(trial) / "checkpoints" / "best.ckpt", [f"{trial}", "b", "c"])
        write_json(folder / str(trial) / "metrics.json", {"map": score or 0.99})
        error = None if score else "It did not finish."
        content = {"overrides": {"seed": str(trial)}, "score": score, "error": error}
        write_json(folder / str(trial) / "trial.json", content)


def test_its_folder_stands_for_the_best_finished_trial(tmp_path, refused):
    finished_sweep(tmp_path / "sweep", [0.2, 0.5, None, 0.3])
    assert load("sweep", "cpu").classes[0] == "1"
    finished_sweep(tmp_path / "young", [None])
    refused("young is a sweep without a finished trial", "eval", "ckpt=young")
    refused("did not record its command", "train", "resume=sweep")
    write(tmp_path / "sweep" / "0" / "trial.json", "{")
    refused("trial.json cannot be read", "predict", "ckpt=sweep")


def test_the_ranking_follows_a_resumed_trial(tmp_path):
    finished_sweep(tmp_path / "sweep", [1e-9, None])
    trial = tmp_path / "sweep" / "1"
    for name in ("best", "last"):
        shutil.copy(TRAINED, trial / "checkpoints" / f"{name}.ckpt")
    run = train_in_python(resume=trial)
    first = table_of(tmp_path / "sweep")[0]
    assert (first["trial"], first["seed"], float(first["map"])) == ("1", "1", run.score)
    assert read_checkpoint(tmp_path / "sweep").path == run.best


def stop_once(monkeypatch, trial):
    """Ctrl-C in that trial's second epoch. The list gets each trial and epoch that starts."""
    started, start = [], ResultsTable.on_train_epoch_start

    def stopping(self, trainer, task):
        started.append(place := (self._run_dir.name, trainer.current_epoch))
        if place == (trial, 1) and started.count(place) == 1:
            raise KeyboardInterrupt
        start(self, trainer, task)

    monkeypatch.setattr(ResultsTable, "on_train_epoch_start", stopping)
    return started


@pytest.mark.slow
def test_a_stopped_sweep_continues(tmp_path, monkeypatch, capsys, refused):
    started = stop_once(monkeypatch, "1")
    sweep = ("train", "-m", *TINY, *FEW_SHAPES, "trainer.max_epochs=2", "seed=0,1", "run_dir=s 1")
    sweep = (*sweep, "recipe=none")
    with pytest.raises(SystemExit, match="130"):
        fusedet(*sweep)
    assert "To continue the sweep: fusedet train resume='s 1'" in capsys.readouterr().out
    refused("holds a sweep with other settings", *sweep, "ops=reference")
    with locked(tmp_path / "s 1" / "1"):
        refused("is in use", "train", "resume=s 1")
    for file in (*tmp_path.glob("s 1/*/trial.json"), tmp_path / "s 1" / "1" / "command.txt"):
        file.write_text(file.read_text().replace("recipe", "schedule"))  # as 0.5 could have it
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    fusedet("train", "resume=../s 1")
    assert started == [("0", 0), ("0", 1), ("1", 0), ("1", 1), ("1", 1)]
    assert {(row["seed"], row["error"]) for row in table_of(tmp_path / "s 1")} == {
        ("0", ""),
        ("1", ""),
    }


@pytest.mark.slow
def test_a_continued_search_is_the_unbroken_one(tmp_path, monkeypatch):
    search = ("train", "-m", *TINY, *FEW_SHAPES, "trainer.max_epochs=2", "search=optuna")
    search += ("hydra.sweeper.sampler.n_startup_trials=2",)
    fusedet(*search, "hydra.sweeper.n_trials=4", "run_dir=unbroken")
    started = stop_once(monkeypatch, "2")
    with pytest.raises(SystemExit, match="130"):
        fusedet(*search, "hydra.sweeper.n_trials=3", "run_dir=stopped")
    fusedet(*search, "hydra.sweeper.n_trials=3", "run_dir=stopped")
    fusedet("train", "resume=stopped", "hydra.sweeper.n_trials=4")
    assert len(started) == 9
    assert table_of(tmp_path / "stopped") == table_of(tmp_path / "unbroken")

    best = tmp_path / "stopped" / table_of(tmp_path / "stopped")[0]["trial"]
    fusedet("train", "resume=stopped", "trainer.max_epochs=3")
    fusedet("train", "resume=stopped")
    assert started[9:] == [(best.name, 2)]
    assert float(table_of(tmp_path / "stopped")[0]["map"]) == metrics_of(best)["map"]


def test_no_cell_is_a_formula(tmp_path):
    write_csv(tmp_path / "sweep.csv", [{"a": "=1+A1", "b": "-1e-3", "c": "@x, 猫", "d": -2}])
    assert table_of(tmp_path) == [{"a": "'=1+A1", "b": "-1e-3", "c": "'@x, 猫", "d": "-2"}]


@pytest.mark.parametrize("several", ["trainer=ddp", "trainer.devices=2"])
def test_a_sweep_over_ddp_is_refused_with_the_way_that_works(capsys, several):
    with pytest.raises(SystemExit):
        fusedet("train", "-m", *TINY, *FEW_SHAPES, several, "seed=0,1")
    assert "loop in the shell" in capsys.readouterr().err


@pytest.mark.slow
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
