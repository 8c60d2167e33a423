"""The caps on detections follow the data through every command."""

import json

import pytest
import torch

from fusedet import load
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.models import Detector
from tests.cli.conftest import fusedet, metrics_of, train
from tests.data.files import coco_json, image, write
from tests.deploy.checkpoints import TRAINED, edited
from tests.deploy.videos import video

DATA = ("data=folder", "data.root=data")
CELLS = [(x, y, x + 4, y + 3) for x in range(0, 100, 4) for y in range(0, 36, 3)]


@pytest.fixture(autouse=True)
def _dense_data_and_a_perfect_network(tmp_path, monkeypatch):
    for split in ("train", "val"):
        name = image(tmp_path / "data" / split / f"{split}.png", colour=(len(split), 0, 0)).name
        labels = coco_json({name: [("disc", box) for box in CELLS]}, {"disc": 1})
        write(tmp_path / "data" / split / "labels.json", labels)

    def boxes_and_scores(model, predictions):
        scores = torch.zeros_like(model.loss.scores(predictions.logits)[:, :1])
        scores[..., 0] = 0.9
        boxes = torch.tensor(CELLS) * 64 / torch.tensor([100, 50] * 2)
        return boxes.expand(len(scores), -1, -1), scores.expand(-1, len(CELLS), -1)

    monkeypatch.setattr(Detector, "boxes_and_scores", boxes_and_scores)


def test_training_raises_them_and_its_checkpoint_keeps_them(tmp_path, capsys):
    metrics = train(tmp_path / "run", *DATA, "trainer.max_epochs=2", "optim.ema=0.9")
    assert (metrics["map"], metrics["max_dets"]) == (pytest.approx(1), 600)
    printed = capsys.readouterr().out
    assert printed.count("up to 600 detections of a class in an image, where COCO counts 100") == 1
    assert "max_detections rises from 200 to 600" in printed
    assert len(load("run", "cpu").predict("data/val/val.png").scores) == 300


@pytest.mark.slow
def test_a_cap_that_the_user_chose_stays_in_training_and_in_resuming(tmp_path, capsys):
    train(tmp_path / "run", *DATA, "model.postprocess.max_detections=250")
    fusedet("train", "resume=run", "trainer.max_epochs=2")
    assert capsys.readouterr().out.count("max_detections=250 is too few") == 2
    last = read_checkpoint(tmp_path / "run" / "checkpoints" / "last.ckpt")
    assert last.config["model"]["postprocess"]["max_detections"] == 250


def test_eval_raises_a_released_checkpoints(tmp_path, capsys):
    fusedet("eval", f"ckpt={TRAINED}", *DATA, "trainer.accelerator=cpu", "run_dir=out")
    metrics = metrics_of(tmp_path / "out")
    assert (metrics["map"], metrics["best_f1"]["f1"]) == pytest.approx((1, 1))
    assert "where COCO counts 100" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("extra", "found"),
    [
        (DATA, 300),
        (["source=data/val"], 300),
        (["source=data/val", "model.postprocess.candidates_per_class=250"], 250),
        (["source=data/val", "model.postprocess.max_detections=220"], 220),
    ],
    ids=["labelled", "unlabelled", "candidates", "detections"],
)
def test_predict_raises_them_unless_the_user_set_them(tmp_path, capsys, extra, found):
    fusedet("predict", f"ckpt={TRAINED}", *extra, "draw=false", "device=cpu", "run_dir=out")
    assert len(json.loads((tmp_path / "out" / "predictions.json").read_text())) == found
    assert ("reached model.postprocess." in capsys.readouterr().out) == (found < 300)


def test_tiles_and_videos_lose_nothing_at_the_caps(tmp_path):
    detector = load(edited(tmp_path / "a.ckpt", tile_size=[50, 100]), "cpu")
    assert len(detector.predict("data/val/val.png", tile=True).scores) == 300
    assert [len(found.scores) for found in detector.stream(video(tmp_path / "a.mp4"))] == [300] * 3
