"""A score says what it is of, and how sure it is."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

import fusedet as api
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.config.job import compose_job
from fusedet.config.resolve import resolve
from fusedet.data.shapes import Shapes
from fusedet.errors import UserError
from fusedet.runs.history import read_rows
from fusedet.runs.scores import summarise_folds
from fusedet.training.assembly import new_model
from fusedet.training.callbacks.progress import ResultsTable
from tests.cli.conftest import fusedet, metrics_of, train
from tests.configs import FEW_SHAPES, TINY
from tests.data.test_more_data import folder, numbered
from tests.deploy.checkpoints import TRAINED


def predicted(run_dir):
    return json.loads(Path(run_dir, "predictions.json").read_text())


@pytest.fixture
def shapes(tmp_path):
    """Images that the `trained` run does not know."""
    return shutil.copytree(Shapes(train=8, val=12, test=4, seed=5).folder(), tmp_path / "shapes")


def tuned(trained, run_dir, *keys):
    """A run that starts from `trained`, and hardly moves."""
    start = (f"model.pretrained={trained}", "optim.lr=1e-9", *TINY[-5:])
    fusedet("train", *start, *keys, f"run_dir={run_dir}")
    return metrics_of(Path(run_dir))


def test_a_leaking_split_has_its_clean_score_beside_the_whole(trained, shapes, capsys):
    clean = tuned(trained, "clean", f"data={shapes}")
    assert "clean" not in clean
    shutil.copytree(shapes / "train", shapes / "val" / "again")
    leaking = tuned(trained, "run", f"data={shapes}")
    assert leaking["images"] == 20
    assert leaking["clean"] == pytest.approx(
        {key: clean[key] for key in ("images", "map", "map50")}
    )
    assert api.evaluate("run")["clean"] == pytest.approx(leaking["clean"])
    said = "8 of the 20 images are copies of training images or from their clips."
    said += f" On the other 12: mAP {clean['map']:.3f}"
    assert said in capsys.readouterr().out
    assert said in Path("run/report.html").read_text()


@pytest.mark.parametrize("epochs", [1, 2])
def test_after_the_labels_change_the_best_weights_are_scored_again(trained, shapes, epochs):
    before = tuned(trained, "run", f"data={shapes}", "patience=3")
    (file,) = (shapes / "val").glob("*.json")
    labels = json.loads(file.read_text())
    for annotation in labels["annotations"]:
        annotation["bbox"][2] *= 0.6
    file.write_text(json.dumps(labels))
    fusedet("train", "resume=run", f"trainer.max_epochs={epochs}")
    true = api.evaluate("run")["map"]
    assert metrics_of(Path("run"))["map"] == read_checkpoint(Path("run")).metrics["map"] == true
    assert true < 0.7 * before["map"]
    assert f"<b>{true:.3f}</b>" in Path("run/report.html").read_text()


def test_the_threshold_from_validation_is_the_default_everywhere(trained, shapes):
    chosen = metrics_of(trained)["best_f1"]["score_threshold"]
    on_test = api.evaluate(trained, split="test")
    assert on_test["score_threshold"] == chosen != 0.25
    assert "best_f1" not in on_test
    assert api.load(trained).score_threshold == chosen
    found = api.load(trained).predict(shapes / "val")
    assert chosen < min(score for result in found for score in result.scores) < chosen + 0.15
    fusedet("predict", f"ckpt={trained}", f"source={shapes}/val", "draw=false", "run_dir=out")
    assert len(predicted("out")) == sum(len(result.scores) for result in found)


def test_a_score_on_part_of_a_split_says_so(tmp_path, capsys):
    fusedet("train", "-m", *TINY, *FEW_SHAPES, "trainer.limit_val_batches=1", "run_dir=sweep")
    metrics, printed = metrics_of(run := tmp_path / "sweep" / "0"), capsys.readouterr().out
    assert (metrics["images"], metrics["split_images"]) == (4, 6)
    assert "(on 4 of 6 images)" in printed
    assert "Images scored" in printed
    for text in (printed, (run / "report.html").read_text().replace("&#39;", "'")):
        assert "only 4 of the split's 6 images" in text
    assert read_rows(run)[0]["share_of_split"] == pytest.approx(4 / 6)


@pytest.mark.parametrize(
    ("keys", "frozen", "every"),
    [
        ({}, 0, 5),
        ({"trainer.max_epochs": 10, "model.backbone.frozen_stages": 1}, 1, 2),
        ({"trainer.max_steps": 3}, 0, 1),
        ({"trainer.max_epochs": 10, "trainer.check_val_every_n_epoch": 5}, 0, 5),
    ],
)
def test_no_random_weight_is_frozen_and_a_short_run_validates_often(tmp_path, keys, frozen, every):
    settings = {"model": "ssd_resnet_plus", "model.pretrained": False, "data.image_size": 64}
    settings |= {"data": "folder", "data.root": folder(tmp_path, "voc", numbered("a", 5))}
    settings["model.backbone.stages"] = [{"width": 8, "depth": 1, "stride": 2}]
    config, data = resolve(job := compose_job("train", settings | keys))
    model, stored, _ = new_model(config, data, auto=job.auto)
    assert stored["backbone"]["frozen_stages"] == frozen
    assert model.backbone.conv1.weight.requires_grad == (not frozen)
    assert config.trainer.check_val_every_n_epoch == every


def test_two_models_are_compared_on_the_same_images(trained, tmp_path, capsys):
    fusedet(
        "eval", f"ckpt=[{TRAINED},{trained}]", "data=shapes", "data.shapes.val=40", "run_dir=out"
    )
    result = json.loads((tmp_path / "out" / "compare.json").read_text())
    (first, second), (low, high) = result["models"], result["map_interval"]
    assert first["labels_digest"] == second["labels_digest"]
    assert 0 < low < result["map_difference"] == second["map"] - first["map"] < high
    assert result["per_class"].keys() == first["per_class"].keys()
    assert "B is better in mAP, on these 40 images" in capsys.readouterr().out
    assert (tmp_path / "out" / "report.html").read_text().count("<img") == 24


@pytest.mark.slow
def test_a_comparison_leaves_out_what_only_one_model_has_seen(tmp_path, refused):
    data = f"data={folder(tmp_path / 'data', 'voc', numbered('a', 30))}"
    large, small = train(Path("a"), data, "data.val_fraction=0.5"), train(Path("b"), data)
    result = api.evaluate(["a", "b"])
    assert (result["images"], result["left_out"]) == (
        small["images"],
        large["images"] - small["images"],
    )
    refused("two to compare", "eval", "ckpt=[a,b,a]")


@pytest.mark.slow
def test_a_sweep_marks_the_trials_that_cannot_be_told_from_the_best(trained, shapes, tmp_path):
    start = (f"model.pretrained={trained}", f"data={shapes}", *TINY[-5:])
    fusedet("train", "-m", *start, "optim.lr=1e-9,1e-8,0.3", "run_dir=sweep")
    with (tmp_path / "sweep" / "sweep.csv").open() as file:
        ties = {row["trial"]: row["ties_with_best"] for row in csv.DictReader(file)}
    assert ties == {"0": "True", "1": "True", "2": "False"}


@pytest.mark.slow
def test_folds_are_resumed_and_audited(trained, shapes, monkeypatch, capsys):
    started, start = [], ResultsTable.on_train_epoch_start

    def stopping(self, trainer, task):
        started.append(self._run_dir.name)
        if started == ["fold_1", "fold_2"]:
            raise KeyboardInterrupt
        start(self, trainer, task)

    monkeypatch.setattr(ResultsTable, "on_train_epoch_start", stopping)
    with pytest.raises(SystemExit, match="130"):
        tuned(trained, "run", f"data={shapes}", "folds=3")
    assert "To continue: fusedet train resume=run\n" in capsys.readouterr().out
    assert "precision: auto" not in Path("run/config.yaml").read_text()
    labels = next((shapes / "train").glob("*.json"))
    before = labels.read_text()
    labels.write_text(
        json.dumps((coco := json.loads(before)) | {"annotations": coco["annotations"][1:]})
    )
    with pytest.raises(UserError, match="have changed since the first fold"):
        api.train(resume="run")
    labels.write_text(before)
    run = api.train(resume="run")
    assert started == ["fold_1", "fold_2", "fold_2", "fold_3"]
    folds, (low, high) = run.metrics["folds"], run.metrics["map_interval"]
    assert low < run.metrics["map"] == pytest.approx(sum(fold["map"] for fold in folds) / 3)
    assert high - low < min(fold["map_interval"][1] - fold["map_interval"][0] for fold in folds)
    assert sum(fold["images"] for fold in folds) == run.metrics["images"] == 20
    assert api.evaluate("run/fold_2")["map"] == folds[1]["map"]
    assert run.best.is_file()
    fusedet("audit", "ckpt=run", "pictures=0")
    assert "Agreement with the labels (best F1): val" in (said := capsys.readouterr().out)
    assert "Fold 3 of 3 holds out" in said.rpartition("fold_3")[2]
    assert Path("run/audit/audit.json").is_file()


def test_the_folds_clean_scores_are_joined(tmp_path):
    fold = {"map": 0.8, "images": 10, "split_images": 10, "labels_digest": "", "per_class": {}}
    for number, own in enumerate([{}, {"clean": {"images": 4, "map": 0.2}}], 1):
        (tmp_path / f"fold_{number}").mkdir()
        (tmp_path / f"fold_{number}/metrics.json").write_text(json.dumps(fold | own))
    assert summarise_folds(tmp_path, 2)["clean"] == {"images": 14, "map": 0.5}


def test_a_benchmark_has_no_folds(tmp_path):
    with pytest.raises(UserError, match="folds cannot divide it"):
        api.train(overrides={"data": "coco", "data.root": str(tmp_path), "folds": 2})


def seen_in_validation(trainee, run):
    trained_on = read_checkpoint(Path(trainee)).split.images["train"]
    return {*trained_on} & {
        *read_checkpoint(Path(run, "checkpoints/last.ckpt")).split.images["val"]
    }


@pytest.mark.slow
def test_a_teacher_that_joins_a_resumed_run_has_not_seen_its_validation(trained, shapes):
    data = f"data={shapes / 'val'}"
    tuned(trained, "teacher", data, "data.val_fraction=0.2")
    tuned(trained, "run", data, "data.val_fraction=0.5")
    assert seen_in_validation("teacher", "run")
    fusedet("train", "resume=run", "teacher=teacher", "trainer.max_epochs=2")
    assert not seen_in_validation("teacher", "run")


@pytest.mark.slow
def test_the_record_outlasts_a_run_on_generated_data(trained, shapes):
    data = f"data={shapes / 'val'}"
    tuned(trained, "a", data, "data.val_fraction=0.2")
    tuned("a", "b", *FEW_SHAPES)
    tuned("b", "c", data, "data.val_fraction=0.5")
    assert not seen_in_validation("a", "c")


@pytest.mark.slow
def test_an_exported_file_has_the_threshold_but_none_of_the_thumbnails(trained, shapes):
    chosen = tuned(trained, "run", f"data={shapes}")["best_f1"]["score_threshold"]
    assert torch.is_tensor(
        torch.load("run/checkpoints/best.ckpt")["fusedet"]["split"]["appearances"][1]
    )
    file = api.export("run", "pt2", overrides={"nms": False})
    assert api.load(file).score_threshold == chosen
    assert json.loads(file.with_name("metadata.json").read_text())["split"].keys() == {
        "images",
        "labels",
    }
