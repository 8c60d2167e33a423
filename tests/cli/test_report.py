"""report.html, results.csv, and where `eval`, `predict` and `export` write."""

import csv
import json
import math
import os
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from bs4 import BeautifulSoup
from omegaconf import OmegaConf

import fusedet as api
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.config.hydra_calls import compose
from fusedet.config.job import compose_job
from fusedet.data.config import DataConfig
from fusedet.data.dataset import load_data
from fusedet.data.loading.batches import Samples, collate
from fusedet.data.loading.render import render
from fusedet.metrics.average_precision import coco_metrics
from fusedet.metrics.precision_recall import analyse_detections, analyse_guesses
from fusedet.runs.history import read_command, read_rows, record_command
from fusedet.runs.run_folder import beside_model, claim_run_dir
from fusedet.training import report
from fusedet.training.callbacks.saving import Checkpoints
from tests.cli.conftest import fusedet, metrics_of, train
from tests.cli.test_train import curves
from tests.configs import FEW_SHAPES, TINY, as_overrides
from tests.data.files import coco_json, image, write
from tests.deploy.checkpoints import TRAINED
from tests.detection import test_mistakes

NAMES = ["<script>alert(1)</script>", '猫 ねこ 고양이 "&amp;', "{{ 7 * 7 }}"]


def page_of(folder):
    return BeautifulSoup((folder / "report.html").read_text("utf-8"), "html.parser")


def class_table(page):
    rows = page.table.find_all("tr")[1:]
    return {row.td.text: [cell.text for cell in row.find_all("td")[1:]] for row in rows}


def rows_of(run_dir):
    with (run_dir / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_page_is_whole_and_has_the_best_epochs_figures(trained):
    page, metrics = page_of(trained), metrics_of(trained)
    assert [title.text for title in page.find_all("h2")] == [
        *("Data and warnings", "Curves", "Classes", "Errors", "The worst images"),
        *("An augmented batch", "To repeat it"),
    ]
    assert len(page.find_all("svg")) == 6
    assert [img["src"][:16] for img in page.find_all(src=True)] == ["data:image/jpeg;"] * 20
    assert not page.find_all(href=True)
    for name, row in metrics["per_class"].items():
        figures = (f"{row[key]:.3f}" for key in ("map", "map50", "precision", "recall"))
        assert class_table(page)[name] == [str(row["objects"]), *figures]


def test_every_epoch_has_a_row_and_tensorboard_has_its_figures(trained):
    rows, events = rows_of(trained), curves(trained)
    assert [(row["epoch"], row["step"]) for row in rows] == [
        (str(n), str(60 * n)) for n in range(1, 6)
    ]
    assert [bool(row["map"]) for row in rows] == [False, True, False, True, True]
    assert f"5/5  loss {float(rows[4]['train_loss']):.3f}" in (trained / "log.txt").read_text()
    for column in ("val_loss", "precision", "recall", "map"):
        logged = [event.value for event in events.Scalars(f"val/{column.removeprefix('val_')}")]
        assert logged == pytest.approx([float(row[column]) for row in rows if row[column]])


def test_the_validation_loss_is_the_models_on_whole_images(trained):
    stored, model = read_checkpoint(trained), api.load(trained, "cpu").model
    config = DataConfig(**stored.config["data"])
    samples = Samples(load_data(config, ["val"], "detect").splits["val"], config.framing)
    losses = []
    for start in range(0, 48, 8):
        batch = collate([samples[0, index] for index in range(start, start + 8)])
        with torch.no_grad():
            parts = model.loss(model(render(batch.sources, config.image_size)), batch.targets)
        losses.append(float(sum(parts.values())))
    row = read_rows(trained)[stored.metrics["epoch"] - 1]
    assert row["val_loss"] == pytest.approx(sum(losses) / 6, rel=1e-4)


def test_names_stay_text_and_the_command_repeats_the_run(tmp_path):
    root = tmp_path / "<b>my 'data' $(x)"
    for split in ("train", "val"):
        objects = [(name, (20 * n, 5, 20 * n + 18, 40)) for n, name in enumerate(NAMES)]
        image(root / split / f"<i>{split}.png", colour="red" if split == "val" else "grey")
        labels = {f"<i>{split}.png": [*objects, (NAMES[0], (5, 5, 5, 5))]}
        write(
            root / split / "labels.json",
            coco_json(labels, dict(zip(NAMES, (1, 2, 3), strict=True))),
        )
    first = train(tmp_path / "<u>", "data=folder", f"data.root={root}", "seed=5")
    page = page_of(tmp_path / "<u>")
    assert not page.find_all(["script", "i", "u"])
    assert page.h1.text == "<u>"
    assert set(class_table(page)) == {*NAMES, "all"}
    assert {box.text for box in page.select(".box.label")} <= set(NAMES)
    assert page.select(".box.label")
    assert "missed: <i>val.png" in page.text
    assert "boxes without area: 2" in page.ul.text

    words = shlex.split(page.find(id="command").text)
    assert words[:4] == ["cd", str(tmp_path), "&&", "fusedet"]
    fusedet(*words[4:], "run_dir=again")
    assert metrics_of(tmp_path / "again") == first


def test_a_python_calls_command_gives_its_config():
    settings = as_overrides(*TINY) | {"model": "ssd_resnet", "data": "folder", "patience": None}
    settings |= {"data.root": Path("my ${data}"), "data.classes": ["1", "true", "猫, b"]}
    settings |= {"data.merge": {"a pet": ["cat"]}, "trainer.val_check_interval": 1e-5}
    settings |= {"model.head": {"_target_": "a.B"}, "cuda_graph": False}
    job = compose_job("train", settings)
    config = compose("train", [*job.arguments, "model.name=ssd_resnet"])[0]
    assert OmegaConf.to_container(config, resolve=True) == job.values


def test_a_resumed_runs_keys_enter_its_command(tmp_path):
    record_command(tmp_path, ["a=1", "+b=2", "run_dir=x", "--config-dir", "my dir"], False)
    record_command(tmp_path, ["resume=x", "+b=3 4"], True)
    assert read_command(tmp_path).endswith("&& fusedet train a=1 +b='3 4' --config-dir 'my dir'")


def test_a_resumed_run_has_each_epoch_once_and_reports_an_earlier_best(tmp_path, monkeypatch):
    run_dir, save = tmp_path / "run", Checkpoints.on_train_epoch_end

    def stop_before_saving(self, trainer, task):
        if trainer.current_epoch == 1:
            raise KeyboardInterrupt
        save(self, trainer, task)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(Checkpoints, "on_train_epoch_end", stop_before_saving)
        train(run_dir, "trainer.max_epochs=2")
    before, best = rows_of(run_dir), metrics_of(run_dir)
    monkeypatch.setattr(Checkpoints, "on_validation_end", lambda *_: None)  # None is better.
    fusedet("train", f"resume={run_dir}", "trainer.max_epochs=3")
    assert [row["epoch"] for row in rows_of(run_dir)] == ["1", "2", "3"]
    assert rows_of(run_dir)[0] == before[0]
    page = page_of(run_dir)
    assert f"best epoch, {best['epoch']}," in page.text
    assert class_table(page)["all"][1:] == [
        f"{best[key]:.3f}" for key in ("map", "map50", "precision", "recall")
    ]


def test_a_failed_page_loses_nothing_and_can_be_made_later(tmp_path, monkeypatch, capsys):
    run_dir = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(report, "write_page", lambda *_, **__: 1 / 0)
        # Its only validation comes after the loop.
        metrics = train(run_dir, "trainer.limit_val_batches=0")
    assert "report.html was not written: division by zero" in capsys.readouterr().out
    assert [row["map50"] for row in read_rows(run_dir)] == [pytest.approx(metrics["map50"])]
    write(run_dir / "results.csv", "epoch;map\n1;0,5\n")  # as a spreadsheet may save it
    fusedet("train", f"resume={run_dir}")
    assert class_table(page_of(run_dir))["all"][2] == f"{metrics['map50']:.3f}"
    assert (run_dir / "results.csv.damaged").read_text().startswith("epoch;map")


@pytest.mark.slow
def test_a_classifier_that_stops_early(tmp_path, refused):
    small = [setting for setting in TINY if "neck" not in setting]
    settings = ("model=spp_classifier", *small, *FEW_SHAPES, "optim.lr=1e-9", "patience=1")
    fusedet("train", *settings, "trainer.max_epochs=9", "run_dir=run")
    rows, page = read_rows(tmp_path / "run"), page_of(tmp_path / "run")
    assert len(rows) == read_checkpoint(Path("run/checkpoints/last.ckpt")).finished_epochs < 9
    assert rows[0]["val_loss"] == pytest.approx(math.log(3), abs=0.3)
    assert class_table(page)["all"][1] == f"{metrics_of(tmp_path / 'run')['top1']:.3f}"
    assert ", taken for " in page.text
    refused("score_threshold is for detectors", "eval", "ckpt=run", "score_threshold=0.5")


def test_precision_and_recall():
    at = test_mistakes.at
    objects = [(at(0), 0, ""), (at(1), 0, ""), (at(2), 1, "")]
    boxes = [(at(0), 0, 0.9), (at(3), 0, 0.8), (at(4), 0, 0.7), (at(1), 0, 0.2), (at(5), 2, 0.6)]
    truth, found = test_mistakes.image(objects, boxes)
    metrics = coco_metrics([truth], [found], ["a", "b", "c"])
    analyse_detections(metrics, [truth], [found], 0.5)
    rows = [*metrics["per_class"].values(), metrics]
    expected = [(1 / 3, 1 / 2), (None, 0), (0, None), (1 / 4, 1 / 3)]
    assert [(row["precision"], row["recall"]) for row in rows] == expected

    metrics = {"per_class": {"a": {"images": 3}, "b": {"images": 1}, "c": {"images": 0}}}
    analyse_guesses(metrics, "aaab", [(name, 1.0) for name in "abcb"])
    assert (metrics["precision"], metrics["recall"]) == pytest.approx((3 / 4, 2 / 3))


@pytest.fixture
def run_dir(tmp_path):
    (tmp_path / "run" / "checkpoints").mkdir(parents=True)
    shutil.copy(TRAINED, tmp_path / "run" / "checkpoints" / "best.ckpt")
    write(tmp_path / "run" / "config.yaml", yaml.safe_dump(read_checkpoint(TRAINED).config))
    return tmp_path / "run"


def test_eval_writes_in_the_run_and_takes_a_threshold(run_dir, refused):
    few = ("trainer.accelerator=cpu", "data.batch_size=3", "trainer.limit_val_batches=1")
    fusedet("eval", "ckpt=run", *few)
    fusedet("eval", "ckpt=run/checkpoints/best.ckpt", "score_threshold=0.05", *few)
    first, second = (metrics_of(run_dir / name) for name in ("eval", "eval_2"))
    assert first["score_threshold"] == first["best_f1"]["score_threshold"]
    assert first["precision"] == first["best_f1"]["precision"]
    assert (second["score_threshold"], second["map"]) == (0.05, first["map"])
    results = json.loads((run_dir / "eval_2" / "predictions.json").read_text())
    found = sum(second["errors"]["found"].values())
    assert second["precision"] == found / sum(result["score"] > 0.05 for result in results) > 0
    assert "score_threshold=0.05" in page_of(run_dir / "eval_2").text
    refused("score_threshold=2", "eval", "ckpt=run", "score_threshold=2")


def test_predict_writes_in_the_run(run_dir, tmp_path):
    image(tmp_path / "a.png")
    fusedet("predict", "ckpt=run", "source=a.png")
    assert (run_dir / "predict" / "drawn" / "a.jpg").is_file()


@pytest.mark.slow
def test_export_writes_in_the_run(run_dir):
    assert api.export(run_dir, "pt2") == run_dir / "export" / "model.pt2"


def test_only_a_writable_run_takes_the_output(run_dir, tmp_path, monkeypatch):
    write(run_dir / "export" / "model.onnx", "")
    assert beside_model("run/export/model.onnx", "eval") == Path("run/eval")
    assert beside_model(shutil.copy(TRAINED, tmp_path), "eval") is None
    assert claim_run_dir(None, run_dir / "config.yaml" / "eval").parent == Path("runs")
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions do not stop root.
    assert beside_model("run", "eval") is None
