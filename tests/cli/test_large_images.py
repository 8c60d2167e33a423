"""Large images go from check-data through training to eval, predict and export in tiles."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import fusedet as api
from fusedet.bench.tiled_grids import compare, paste_grids
from fusedet.data import read_folder
from fusedet.data.coco_json import to_coco
from fusedet.data.shapes import Shapes
from tests.cli.conftest import LEARNING, fusedet, train
from tests.deploy.checkpoints import TINY_CLASSIFIER, TRAINED, untrained


@pytest.fixture(scope="module")
def grids(tmp_path_factory):
    root, data = (
        tmp_path_factory.mktemp("grids"),
        read_folder(str(Shapes(train=9, val=6, test=5).folder())),
    )
    for split in ("train", "val"):
        (folder := root / split).mkdir()
        pasted = replace(data, splits={split: paste_grids(data.splits[split], folder, side=3)})
        (folder / "labels.json").write_text(json.dumps(to_coco(pasted, split, folder)))
    return root


def test_a_run_on_tiles_is_validated_and_used_on_tiles(grids, capsys):
    fusedet("check-data", f"data={grids}", "data.image_size=64", "recipe=none", "run_dir=check")
    assert "Set data.tile=true" in capsys.readouterr().out
    metrics = train(Path("run"), f"data={grids}", "data.tile=true", "data.tile_size=128")
    assert "Training crops tiles of 128x128 px" in capsys.readouterr().out
    assert Path("run/report.html").is_file()
    assert api.evaluate("run", grids)["coco"] == metrics["coco"]
    framing = api.load("run").framing
    assert (framing.tiled, framing.tile_size) == (True, (128, 128))


def test_eval_predict_and_python_give_the_same_boxes_in_the_same_tiles(trained, grids, capsys):
    fusedet("eval", f"ckpt={trained}", f"data={grids}", "tile=true", "run_dir=eval")
    assert "Tiles: 128x128 px." in capsys.readouterr().out
    image = grids / "val" / "grid_0.png"
    arguments = (f"source={image}", "score_threshold=0.01", "draw=false", "run_dir=predict")
    fusedet("predict", f"ckpt={trained}", "tile=true", *arguments)
    scored, predicted = (
        json.loads(Path(verb, "predictions.json").read_text()) for verb in ("eval", "predict")
    )
    assert [row["bbox"] for row in scored] == [pytest.approx(row["bbox"]) for row in predicted]
    scores = api.load(trained).predict(image, 0.01, tile=True).scores
    assert scores.tolist() == pytest.approx([row["score"] for row in predicted], abs=1e-5)


@pytest.mark.slow
def test_tiles_find_what_shrinking_loses(grids):
    train(Path("run"), *LEARNING, "trainer.max_epochs=12", "trainer.check_val_every_n_epoch=12")
    tiled = api.evaluate("run", grids, overrides={"tile": True})
    assert tiled["map50"] > 2 * api.evaluate("run", grids)["map50"] + 0.2


@pytest.mark.slow
def test_aquariums_grids_score_like_its_images(shared_data, tmp_path):
    run = api.train(
        "ssd_resnet_plus", shared_data / "aquarium", 12, overrides={"follow_data": False}
    )
    figures = compare(api.load(run.best), read_folder(str(shared_data / "aquarium")), tmp_path)
    assert figures["grids, tiled"] > figures["single images"] - 0.05
    assert figures["grids, shrunk"] < figures["single images"] / 2


def test_a_tile_size_without_tiles_gets_a_warning(grids, capsys):
    fusedet("predict", f"ckpt={TRAINED}", f"source={grids}/val", "data.tile_size=96", "draw=false")
    assert "data.tile_size has no effect without tiles. Add tile=true." in capsys.readouterr().out


def test_what_cannot_be_tiled_is_refused(refused):
    refused(r"no key data\.tile\. Did you mean tile\?", "eval", "data.tile=true")
    classifier = untrained("c.ckpt", *TINY_CLASSIFIER)
    refused("tile=true is for detectors", "predict", f"ckpt={classifier}", "tile=true")
    refused("tile=true needs a model", "eval", "predictions=a", "annotations=b", "tile=true")
    refused("data.tile_size=5: it must be a number", "eval", f"ckpt={TRAINED}", "data.tile_size=5")
