import csv
import itertools
import json
import os
import shutil
import signal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import yaml
from PIL import ExifTags, Image

import fusedet
from fusedet.commands.prelabel import uncertainty
from fusedet.data import read_folder
from fusedet.data.reading.folder import SplitFiles
from fusedet.data.records import SPLITS
from fusedet.deploy import Predictor
from fusedet.errors import UserError
from tests.cli.conftest import fusedet as shell
from tests.cli.conftest import metrics_of
from tests.cli.test_predict import command, predict, read
from tests.data.files import image, write
from tests.deploy.checkpoints import TINY_CLASSIFIER, TRAINED, edited, untrained
from tests.deploy.videos import scene

CLASSES = ["no", "Möwe: <b> & 'co'", "=1+2"]
NAMES = [
    "a.png", "sub/a.png", "v1.2 (50%20) #1?.jpg", "=Jörg & <co>.PNG", "classes.png",
    os.fsdecode(b"\xff.png"), "turned.jpg", "upside down.jpg",
]  # fmt: skip


def photos(folder):
    for number, name in enumerate(NAMES):
        turns, exif = {"turned.jpg": 1, "upside down.jpg": 2}.get(name, 0), Image.Exif()
        exif[ExifTags.Base.Orientation] = (1, 6, 3)[turns]
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rot90(scene(2 * number, (130, 170)), turns)).save(
            folder / name, exif=exif
        )
    image(folder / "nothing.png")
    return folder


@pytest.mark.parametrize("format", ["yolo", "coco", "voc", "label-studio"])
def test_our_readers_read_the_same_boxes_back(tmp_path, format):
    source, ckpt = photos(tmp_path / "set" / "images"), edited(tmp_path / "a.ckpt", CLASSES)
    detector = fusedet.load(ckpt, "cpu")
    threshold = float(detector.predict(source / "nothing.png", 0).scores[0]) + 1e-3
    command(ckpt, source=str(source), labels=format, score_threshold=threshold)
    expected = {found.path: found for found in detector.predict(source, threshold)}
    assert all(len(expected[source / name].boxes) for name in NAMES)
    shutil.copytree("out/labels", "set/labels")
    apart = {"train": SplitFiles(images="set/images", labels="out/labels")}
    for data in (read_folder("set"), read_folder(tmp_path, splits=apart)):
        assert data.problems == []
        assert {record.path for record in data.splits["train"]} == expected.keys()
        for record in data.splits["train"]:
            found = expected[record.path]
            assert (record.height, record.width) == found.size
            assert [data.classes[label] for label in record.truth.labels] == found.names
            np.testing.assert_allclose(record.truth.boxes, found.boxes, rtol=0, atol=2e-3)


def test_the_least_sure_images_come_first(tmp_path, capsys):
    source, ckpt = photos(tmp_path / "in"), edited(tmp_path / "a.ckpt", CLASSES)
    options = ("source=in", "labels=label-studio", "score_threshold=0.1", "draw=false")
    predict(tmp_path / "out", *options, ckpt=ckpt)
    results = fusedet.load(ckpt, "cpu").predict(source, 0.01)
    doubts = sorted((uncertainty(found.scores, 0.1) for found in results), reverse=True)
    rows = list(csv.DictReader(Path("out/review.csv").read_text().splitlines()))
    assert [float(row["uncertainty"]) for row in rows] == pytest.approx(doubts, abs=2e-4)
    assert doubts[0] > doubts[-1]
    assert "'=Jörg & <co>.PNG" in [row["file_name"] for row in rows]
    assert "Check first" in capsys.readouterr().out
    tasks = read(tmp_path / "out" / "labels", "tasks")
    assert {"image": "/data/local-files/?d=in/sub/a.png"} in [task["data"] for task in tasks]
    sureness = [task["predictions"][0]["score"] for task in tasks]
    assert sureness == pytest.approx([1 / (1 + doubt) for doubt in doubts], abs=2e-4)
    config = ElementTree.parse("out/labels/config.xml")
    assert [label.get("value") for label in config.iter("Label")] == CLASSES
    # In an export, the predictions of a task that nobody has finished are no labels.
    done = tasks[0] | {"annotations": tasks[0]["predictions"]}
    write(source / "export.json", json.dumps([done, *(t | {"annotations": []} for t in tasks[1:])]))
    assert len(read_folder(source).splits["train"]) == 1


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([], 0), ([1, 0.2, 0.05], 0), ([0.4], 1), ([0.7], 0.25), ([0.3], 0.25), ([0.7, 0.4], 1.25)],
)
def test_uncertainty_counts_the_close_calls(scores, expected):
    assert uncertainty(torch.tensor(scores), 0.4) == expected


def test_the_threshold_is_that_of_the_best_f1(tmp_path):
    content = torch.load(TRAINED)
    content["fusedet"]["metrics"]["best_f1"] = {"score_threshold": 0.03}
    torch.save(content, tmp_path / "a.ckpt")
    Image.fromarray(scene(0)).save("a.png")
    detector = fusedet.load("a.ckpt", "cpu")
    counts = {t: len(detector.predict("a.png", t).scores) for t in (0.03, 0.05, 0.25)}
    assert len(set(counts.values())) == 3
    for index, (ckpt, options, threshold) in enumerate(
        [
            ("a.ckpt", {}, 0.03),
            ("a.ckpt", {"labels": "yolo"}, 0.03),
            ("a.ckpt", {"labels": "yolo", "score_threshold": 0.05}, 0.05),
            (TRAINED, {"labels": "yolo"}, 0.25),
        ]
    ):
        results = command(ckpt, str(index), source="a.png", **options).results
        assert len(results) == counts[threshold]
        if options:
            assert len(Path(f"{index}/labels/all/a.txt").read_text().splitlines()) == len(results)
    assert "does not hold the threshold" in Path("3/log.txt").read_text()
    assert Path("1/labels/all/classes.txt").read_text().split() == detector.classes


def test_a_trained_run_keeps_its_threshold(trained, tmp_path):
    Image.fromarray(scene(0)).save("a.png")
    predict(tmp_path / "out", "source=a.png", "labels=voc", ckpt=trained)
    threshold = metrics_of(trained)["best_f1"]["score_threshold"]
    assert f"score_threshold={threshold}, which had" in Path("out/log.txt").read_text()


def test_a_users_labels_stay_and_stay_the_ones_that_are_read(tmp_path, refused):
    Image.fromarray(scene(0)).save(image(tmp_path / "set" / "images" / "a.png"))
    own = write(tmp_path / "set" / "labels" / "a.txt", "0 0.5 0.5 0.5 0.5\n")
    arguments = ("predict", f"ckpt={TRAINED}", "source=set", "score_threshold=0.05", "draw=false")
    refused("not an empty folder", *arguments, "labels=yolo", "run_dir=set")
    shell(*arguments, "labels=coco", "run_dir=set/new")
    assert own.read_text() == "0 0.5 0.5 0.5 0.5\n"
    data = read_folder("set")
    assert data.splits["train"][0].truth.boxes.tolist() == [[24, 16, 72, 48]]
    assert "set/new is left out, because a model has labelled it" in data.problems[0]


def test_the_yolo_folder_is_a_whole_data_set(tmp_path):
    source, ckpt = photos(tmp_path / "in"), edited(tmp_path / "a.ckpt", CLASSES)
    command(ckpt, source="in", labels="yolo", score_threshold=0.05, draw=True)
    out = Path("out").rename("moved")
    described = yaml.safe_load((out / "data.yaml").read_bytes())
    assert described["names"] == dict(enumerate(CLASSES))
    train, val = (os.fsdecode((out / described[k]).read_bytes()).splitlines() for k in SPLITS[:2])
    assert (len(train), len(val)) == (7, 2)
    for name, line in zip(sorted([*NAMES, "nothing.png"]), train + val, strict=True):
        assert line == f"./images/all/{name}"
        assert (out / line).read_bytes() == (source / name).read_bytes()
        assert (out / "labels" / "all" / name).with_suffix(".txt").is_file()
    # fusedet holds out by its own rules, which keep a clip together.
    data = read_folder(out)
    assert ({s: len(own) for s, own in data.splits.items()}, data.notes) == ({"train": 9}, [])


@pytest.mark.parametrize(("own", "written"), [([0, 1, 2], [1, 2, 3]), ([7, 1, 4], [7, 1, 4])])
def test_no_coco_category_has_the_id_0(tmp_path, own, written):
    content = torch.load(TRAINED)
    classes = content["fusedet"]["classes"]
    content["fusedet"]["category_ids"] = dict(zip(classes, own, strict=True))
    torch.save(content, tmp_path / "a.ckpt")
    Image.fromarray(scene(0)).save("a.png")
    results = command("a.ckpt", source="a.png", labels="coco", score_threshold=0.03).results
    document = read(tmp_path / "out" / "labels", "annotations")
    names = {entry["id"]: entry["name"] for entry in document["categories"]}
    assert names == dict(zip(written, classes, strict=True))
    for boxes in (document["annotations"], results):
        assert [names[box["category_id"]] for box in boxes] == [r["category_name"] for r in results]
    assert results


@pytest.mark.parametrize("format", ["yolo", "coco", "voc", "label-studio"])
def test_sigterm_keeps_the_labels_so_far_and_marks_them(tmp_path, monkeypatch, format):
    for name in "abc":
        Image.fromarray(scene(0)).save(image(tmp_path / "in" / f"{name}.png"))
    infer, batches = Predictor.infer, itertools.count()

    def stopping(*arguments):
        if next(batches) == 1:
            signal.raise_signal(signal.SIGTERM)
        return infer(*arguments)

    monkeypatch.setattr(Predictor, "in_batches", lambda _, items, size: ([each] for each in items))
    monkeypatch.setattr(Predictor, "infer", stopping)
    with pytest.raises(SystemExit, match="143"):
        command(TRAINED, source="in", labels=format, score_threshold=0.05)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    shutil.copytree("out/labels", "in/labels")
    data = read_folder("in")
    assert [record.path.name for record in data.splits["train"]] == ["a.png"]
    assert set(data.classes) <= set(torch.load(TRAINED)["fusedet"]["classes"])
    assert "is unfinished" in data.problems[0]


def test_a_mistake_writes_nothing(tmp_path, refused):
    for name in ("a.jpg", "A.png"):
        image(tmp_path / "in" / name)
    arguments = ("predict", f"ckpt={TRAINED}", "source=in")
    refused("A.png and a.jpg would share the file a.txt.*labels=coco", *arguments, "labels=yolo")
    classifier = untrained(tmp_path / "a.ckpt", *TINY_CLASSIFIER)
    with pytest.raises(UserError, match="labels is for detectors"):
        command(classifier, source="in", labels="coco")
