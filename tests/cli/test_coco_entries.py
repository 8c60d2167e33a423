"""The verbs on the COCO entries, with random weights in the place of the published ones."""

import json
import shutil

import pytest
from PIL import Image

import fusedet as api
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.data.shapes import Shapes
from tests.cli.conftest import fusedet, metrics_of
from tests.models.torchvision_detectors import ENTRIES, PUBLISHED, SLOTS, hub_with
from tests.programs import run_python

slow = pytest.mark.slow


@pytest.fixture(params=ENTRIES)
def entry(request, tmp_path):
    with hub_with(tmp_path, request.param):
        yield request.param


@pytest.fixture
def pets(tmp_path):
    """A labelled folder with two of COCO's classes and one other."""
    folder = shutil.copytree(Shapes(train=4, val=2, test=1).folder(), tmp_path / "pets")
    for file in folder.rglob("*.json"):
        file.write_text(file.read_text().replace('"disc"', '"dog"').replace('"square"', '"cat"'))
    return folder


def test_its_own_labels_score_in_full_without_training(entry, tmp_path):
    (tmp_path / "photos").mkdir()
    Image.effect_noise((12, 3), 60).resize((240, 40)).save("photos/a.png")
    scores = api.load(entry, "cpu").predict("photos/a.png", 0.0).scores
    threshold = f"score_threshold={float(scores[7:9].mean())}"
    fusedet("predict", f"ckpt={entry}", "source=photos", "labels=coco", threshold, "run_dir=out")
    results = json.loads((tmp_path / "out" / "predictions.json").read_text())
    assert len(results) == 8
    assert all(SLOTS[row["category_id"]] == row["category_name"] for row in results)
    shutil.copytree("out/labels", "photos", dirs_exist_ok=True)
    metrics = api.evaluate(entry, "photos", overrides={"trainer.accelerator": "cpu"})
    assert metrics["map"] == pytest.approx(1)


def test_what_is_missing_is_named(tmp_path, refused):
    with hub_with(tmp_path, "ssdlite_coco"):
        refused("ssdlite_coco names no data. Add data=", "eval", "ckpt=ssdlite_coco")


@slow
@pytest.mark.parametrize("format_", ["onnx", "pt2"])
def test_it_exports_without_training(entry, format_):
    size = ["data.image_size=[128,160]"] * (entry == "ssd_resnet_coco")  # for the time
    fusedet("export", f"ckpt={entry}", f"format={format_}", *size, "run_dir=out")
    exported, predictor = api.load(f"out/model.{format_}"), api.load(entry, "cpu")
    predictor.framing, predictor.side_limits = exported.framing, None
    photo = Image.effect_noise((12, 9), 60).resize((120, 90))
    found, expected = (each.predict(photo, 0.05) for each in (exported, predictor))
    assert (exported.classes, found.labels[0]) == (predictor.classes, expected.labels[0])
    assert float(found.scores[0]) == pytest.approx(float(expected.scores[0]), abs=1e-3)


@slow
def test_a_fine_tuned_run_resumes_scores_and_exports_offline(entry, pets, tmp_path, capsys):
    small = ("data.image_size=96", "data.batch_size=2", "trainer.accelerator=cpu", "data.workers=0")
    fusedet(
        "train", f"model={entry}", f"data={pets}", *small, "trainer.max_epochs=1", "run_dir=run"
    )
    assert "Classes kept: dog, cat; new: triangle; dropped: person" in capsys.readouterr().out
    published = PUBLISHED[entry]
    published.cached_file.unlink()
    fusedet("train", "resume=run", "trainer.max_epochs=2")
    last = read_checkpoint(tmp_path / "run" / "checkpoints" / "last.ckpt")
    record = last.config["model"]["weights"]
    assert (last.finished_epochs, record["source"]) == (2, published.name)
    assert (record["parts"], "COCO" in record["licence"]) == (["backbone", "neck", "head"], True)
    fusedet("eval", "ckpt=run", "trainer.accelerator=cpu", "run_dir=out")
    assert metrics_of(tmp_path / "out")["per_class"] == metrics_of(tmp_path / "run")["per_class"]
    assert api.load(api.export("run", "onnx")).classes == last.classes
    fewer = ("data.classes=[cat]", "trainer.max_epochs=1", "run_dir=again")
    fusedet("train", "model.pretrained=run", f"data={pets}", *small, *fewer)
    assert "Classes kept: cat; dropped: dog, triangle" in capsys.readouterr().out


@slow
def test_loading_needs_neither_lightning_nor_hydra(tmp_path):
    code = """
import sys
sys.modules.update(lightning=None, hydra=None, omegaconf=None)
import fusedet
assert len(fusedet.load("ssdlite_coco").classes) == 80
"""
    with hub_with(tmp_path, "ssdlite_coco"):
        run_python(code)
