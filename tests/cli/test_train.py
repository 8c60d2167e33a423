import re
import shutil
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fusedet.checkpoints.reader import read_checkpoint
from fusedet.ops import switch
from fusedet.training.callbacks.saving import Checkpoints
from tests.cli.conftest import LEARNING, fusedet, metrics_of, train
from tests.configs import FEW_SHAPES, TINY
from tests.programs import REPOSITORY, run
from tests.targets import NEEDS_GPU

# An untrained network scores below 0.02 here.
LEARNED = 0.2


def last_weights(run_dir):
    return read_checkpoint(run_dir / "checkpoints" / "last.ckpt").weights


def curves(run_dir):
    return EventAccumulator(str(run_dir)).Reload()


def test_the_fused_path_learns(trained):
    metrics = metrics_of(trained)
    assert metrics["ops"] == "fused"
    assert metrics["map50"] > LEARNED
    assert list(metrics["per_class"]) == ["disc", "square", "triangle"]
    assert "Operators: fused" in (trained / "log.txt").read_text()


@pytest.mark.slow
def test_the_reference_path_learns(tmp_path):
    metrics = train(tmp_path / "run", *LEARNING, "ops=reference")
    assert metrics["ops"] == "reference"
    assert metrics["map50"] > LEARNED


@NEEDS_GPU
def test_a_gpu_learns(tmp_path):
    metrics = train(tmp_path / "run", *LEARNING, "ops=fused", "trainer.accelerator=gpu")
    assert metrics["map50"] > LEARNED


def test_checkpoints_are_plain_and_the_best_is_the_one_reported(trained):
    for name in ("best", "last"):
        content = torch.load(trained / "checkpoints" / f"{name}.ckpt", weights_only=True)
        assert content["fusedet"]["format_version"] == 3
    assert read_checkpoint(trained).metrics == metrics_of(trained)
    scores = [event.value for event in curves(trained).Scalars("val/map")]
    assert metrics_of(trained)["map"] == pytest.approx(max(scores))


def test_tensorboard_has_everything_and_the_last_epoch_validates(trained):
    events = curves(trained)
    assert {
        *("loss/total", "loss/box", "loss/class", "train/learning_rate", "best/map"),
        *("speed/images_per_second", "speed/percent_waiting_for_data", "val_map_per_class/disc"),
    } <= set(events.Tags()["scalars"])
    assert set(events.Tags()["images"]) == {"train/augmented_images", "val/predictions"}
    assert b"optim.lr" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert [event.step for event in events.Scalars("val/map50")] == [120, 240, 300]


@pytest.mark.slow
def test_the_script_prints_a_summary_and_no_warnings(tmp_path):
    result = run(
        sys.executable,
        REPOSITORY / "train.py",
        *TINY,
        *FEW_SHAPES,
        "model.name='Käfer'",
        cwd=tmp_path,
        PYTHONIOENCODING="ascii",
    )
    (run_dir,) = (tmp_path / "runs").iterdir()
    assert result.stderr == ""
    assert "Warning" not in result.stdout
    for text in ("triangle", "tensorboard --logdir", f"python eval.py ckpt=runs/{run_dir.name}"):
        assert text in result.stdout


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.batch_size=1", "data.image_size=[64,100]", "data.resize=letterbox"],
        ["optim=sgd", "trainer.accumulate_grad_batches=2", "trainer.precision=bf16-mixed"],
        ["trainer.max_steps=2", "trainer.max_epochs=5", "trainer.check_val_every_n_epoch=3"],
        ["trainer.limit_val_batches=0", "trainer.limit_train_batches=1"],
        ["trainer.limit_val_batches=1", "+trainer.val_check_interval=2"],
    ],
    ids=" ".join,
)
def test_a_run_ends_with_scored_checkpoints(tmp_path, overrides):
    metrics = train(tmp_path / "run", *overrides)
    assert read_checkpoint(tmp_path / "run").metrics == metrics
    assert all(weight.isfinite().all() for weight in last_weights(tmp_path / "run").values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bccd", "aquarium", "chess_sample", "cards_sample"])
def test_public_data_trains_as_it_lies(tmp_path, shared_data, name):
    limits = ("recipe=none", "trainer.limit_train_batches=2", "trainer.limit_val_batches=2")
    metrics = train(tmp_path / "run", "data=folder", f"data.root={shared_data / name}", *limits)
    assert sum(row["objects"] for row in metrics["per_class"].values()) > 0


def test_norms_learn_again_after_validation(tmp_path, path):
    train(tmp_path / "run", "trainer.max_epochs=2", f"ops={path}")
    counts = [v for k, v in last_weights(tmp_path / "run").items() if k.endswith("batches_tracked")]
    assert set(map(int, counts)) == {6}


def test_workers_do_not_change_the_result(tmp_path):
    for workers in (0, 2):
        train(tmp_path / str(workers), "trainer.max_epochs=2", f"data.workers={workers}")
    torch.testing.assert_close(*(last_weights(tmp_path / n) for n in "02"), rtol=0, atol=0)


def test_only_a_profiled_run_has_a_profile(tmp_path, trained):
    train(tmp_path / "run", "trainer.profiler=simple")
    assert "training_step" in (tmp_path / "run" / "fit-profile.txt").read_text()
    assert not list(trained.glob("*profile*"))


def test_early_stopping(tmp_path, capsys):
    nothing_found = "model.postprocess.score_threshold=1"
    assert train(tmp_path / "run", "trainer.max_epochs=9", "patience=2", nothing_found)["map"] == 0
    assert len(curves(tmp_path / "run").Scalars("val/map")) == 3
    assert "Stopped early" in capsys.readouterr().out


@pytest.mark.parametrize(
    "extras",
    [
        pytest.param([], marks=pytest.mark.slow),
        ["optim.ema=0.9", "data.augment.mosaic=0.5"],
        pytest.param(["data.workers=1"], marks=pytest.mark.slow),
        pytest.param(["trainer.max_steps=8"], marks=pytest.mark.slow),
        ["trainer.max_steps=5", "trainer.accumulate_grad_batches=2"],
        ["trainer.check_val_every_n_epoch=2"],
    ],
    ids=str,
)
def test_a_resumed_run_ends_like_an_unbroken_one(tmp_path, monkeypatch, extras):
    expected = train(tmp_path / "whole", "trainer.max_epochs=3", *extras)
    save = Checkpoints.on_train_epoch_end

    def fail_in_the_second_epoch(self, trainer, task):
        if trainer.current_epoch == 1:
            raise OSError("power cut")
        save(self, trainer, task)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "on_train_epoch_end", fail_in_the_second_epoch)
        with pytest.raises(OSError, match="power cut"):
            train(tmp_path / "broken", "trainer.max_epochs=3", *extras)
    fusedet("train", f"resume={tmp_path / 'broken'}")
    weights = [last_weights(tmp_path / name) for name in ("whole", "broken")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert metrics_of(tmp_path / "broken") == expected


@pytest.mark.slow
def test_a_finished_run_goes_on_only_with_more_epochs(tmp_path, trained, capsys):
    run_dir = shutil.copytree(trained, tmp_path / "moved")
    fusedet("train", f"resume={run_dir}")
    assert "Raise trainer.max_epochs" in capsys.readouterr().out
    more = ("trainer.max_epochs=6", "data.batch_size=48", "ops=reference")
    fusedet("train", f"resume={run_dir}", *more)
    assert read_checkpoint(run_dir / "checkpoints" / "last.ckpt").finished_epochs == 6
    assert metrics_of(run_dir)["map"] >= metrics_of(trained)["map"]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [2, 3])
def test_a_run_that_used_up_its_steps_goes_on_only_with_more(tmp_path, capsys, steps):
    train(tmp_path / "run", "trainer.max_epochs=9", f"trainer.max_steps={steps}")
    capsys.readouterr()
    fusedet("train", "resume=run")
    assert "Raise trainer.max_steps" in capsys.readouterr().out
    fusedet("train", "resume=run", f"trainer.max_steps={steps + 4}")
    assert re.findall(r"Epoch (\S+)", capsys.readouterr().out) == ["2/3", "3/3"]
    last = read_checkpoint(tmp_path / "run" / "checkpoints" / "last.ckpt")
    assert (last.finished_epochs, last.finished_steps) == (3, steps + 4)


def test_a_run_that_stopped_before_its_only_validation_makes_up_for_it(tmp_path):
    expected = train(tmp_path / "run", "trainer.max_steps=2")
    for name in ("metrics.json", "checkpoints/best.ckpt"):
        (tmp_path / "run" / name).unlink()
    fusedet("train", "resume=run")
    assert metrics_of(tmp_path / "run") == expected


def test_auto_falls_back_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(switch, "_failures", {})
    monkeypatch.setattr(switch, "_warned", set())
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert train(tmp_path / "run")["ops"] == "reference"
    assert capsys.readouterr().out.count("no-such-compiler") == 1
