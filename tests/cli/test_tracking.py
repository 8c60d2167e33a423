"""Counting objects on a generated clip with known paths, crossings and short occlusions."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import fusedet
from fusedet.deploy import Predictor
from fusedet.deploy.tracking import Tracker
from fusedet.detection import Detections
from tests.cli.conftest import fusedet as shell
from tests.cli.test_predict_video import frame_lines
from tests.deploy.checkpoints import TRAINED
from tests.deploy.videos import video

SIZE, FRAMES, SIDE = (128, 128), 90, 22
PILLAR = (52, 92, 76, 128)
# Each object's colour, label, first frame, start and step. Two pairs cross, one passes behind the
# pillar, and the last comes in where another has left.
PATHS = [
    ((255, 0, 0), 0, 0, (0, 2), (1.2, 0)),
    ((0, 255, 0), 0, 0, (106, 12), (-1.2, 0)),
    ((0, 0, 255), 1, 0, (0, 36), (1.1, 0.35)),
    ((255, 255, 0), 1, 0, (100, 38), (-1.1, 0.3)),
    ((255, 0, 255), 2, 0, (0, 100), (3, 0)),
    ((0, 255, 255), 2, 62, (0, 100), (3, 0)),
]


def frame(number, _size):
    pen = ImageDraw.Draw(picture := Image.new("RGB", SIZE, (110, 110, 110)))
    for colour, _, first, start, step in PATHS:
        if number >= first:
            corner = np.add(start, np.multiply(step, number - first)).round()
            pen.rectangle([*corner, *(corner + SIDE)], colour)
    pen.rectangle(PILLAR, (110, 110, 110))
    return np.asarray(picture)


def by_colour(image, threshold):
    """Boxes what is visible of each object, surer of larger parts."""
    rows = []
    for colour, label, *_ in PATHS:
        y, x = np.nonzero(np.abs(image.pixels - np.array(colour)).max(axis=2) < 40)
        if (score := 0.9 * len(x) / SIDE**2) > threshold:
            rows.append([x.min(), y.min(), x.max() + 1, y.max() + 1, score, label])
    table = torch.tensor(rows, dtype=torch.float64).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4].float(), table[:, 5].long())


@pytest.fixture
def clip(tmp_path, monkeypatch):
    def infer(_, images, threshold):
        return [by_colour(image, threshold) for image in images]

    monkeypatch.setattr(Predictor, "infer", infer)
    return video(tmp_path / "a.mp4", range(0, 40 * FRAMES, 40), SIZE, scene=frame)


@pytest.mark.parametrize("every", [1, 2])
def test_the_counts_are_right(clip, capsys, every):
    keys = ("track=true", "score_threshold=0.4", f"every={every}", "draw=false", "run_dir=out")
    shell("predict", f"ckpt={TRAINED}", f"source={clip}", *keys)
    classes = fusedet.load(TRAINED).classes
    (entry,) = json.loads(Path("out/videos.json").read_text())
    assert entry["objects"] == dict.fromkeys(classes, 2)
    assert len(re.findall(r"(disc|square|triangle) +\d+ +2\n", capsys.readouterr().out)) == 3
    lines = frame_lines()
    assert lines[0]["ids"] == [-1] * 5
    assert lines[10]["ids"][:4] == lines[-1]["ids"][:4]
    assert min(len(line["ids"]) for line in lines[: 25 // every]) < 5  # One was hidden.


def test_python_gives_the_same(clip):
    results = list(fusedet.load(TRAINED, "cpu").stream(clip, 0.4, track=True))
    assert [result.frame for result in results] == list(range(FRAMES))
    assert len({each for result in results for each in result.ids.tolist()} - {-1}) == len(PATHS)
    assert (
        json.loads(results[9].to_json())["ids"] == results[9].to_supervision().tracker_id.tolist()
    )


def test_a_slow_model_on_a_fast_camera_still_counts():
    found = Detections(torch.tensor([[0.0, 0, 9, 9]]), torch.ones(1), torch.zeros(1).long())
    tracker = Tracker(frame_rate=25)
    assert [tracker.update(found, 1.5 * step).item() for step in range(5)] == [-1, -1, -1, 0, 0]
    assert tracker.counts() == {0: 1}
