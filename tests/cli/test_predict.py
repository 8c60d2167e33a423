import json
import os

import numpy as np
import pytest
from PIL import Image

from fusedet.checkpoints.reader import read_checkpoint
from fusedet.commands.predict import predict as predict_command
from fusedet.deploy.sources import Source, picture_names
from tests.cli.conftest import fusedet, metrics_of, train
from tests.cli.test_eval import shapes_folder
from tests.data.files import CAT, DOG, coco_json, image, write
from tests.deploy.checkpoints import TINY_CLASSIFIER, TRAINED, edited, untrained


def read(folder, name="predictions"):
    return json.loads((folder / f"{name}.json").read_text())


def predict(run_dir, *overrides, ckpt=TRAINED):
    fusedet("predict", f"ckpt={ckpt}", "device=cpu", *overrides, f"run_dir={run_dir}")
    return read(run_dir)


def command(ckpt=TRAINED, run_dir="out", **keys):
    """Predicts without Hydra, which takes most of a small command's time."""
    values = {
        "split": "val",
        "score_threshold": None,
        "draw": False,
        "device": "cpu",
        "ops": "auto",
    }
    return predict_command(values | {"ckpt": str(ckpt), "run_dir": run_dir} | keys, {})


def uneven_shapes(folder):
    """Some of the shapes, labelled, as wide, tall and large JPEG files."""
    source = shapes_folder(TRAINED) / "val"
    document = read(source, "annotations")
    sizes = dict(enumerate([(150, 100), (70, 140), (900, 400), (128, 128), (33, 50)], start=1))
    document["images"] = document["images"][: len(sizes)]
    document["annotations"] = [a for a in document["annotations"] if a["image_id"] in sizes]
    folder.mkdir()
    for entry in document["images"]:
        entry["width"], entry["height"] = size = sizes[entry["id"]]
        name, entry["file_name"] = entry["file_name"], f"{entry['id']}.jpg"
        Image.open(source / name).resize(size).save(folder / entry["file_name"])
    for entry in document["annotations"]:
        entry["bbox"] = (np.array(entry["bbox"]) * (sizes[entry["image_id"]] * 2) / 128).tolist()
    write(folder / "labels.json", json.dumps(document))


@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
def test_it_gives_the_detections_of_eval(tmp_path, resize):
    ckpt, data = edited(tmp_path / "a.ckpt", resize=resize), ("data=folder", "data.root=data")
    uneven_shapes(tmp_path / "data")
    fusedet("eval", f"ckpt={ckpt}", *data, "trainer.accelerator=cpu", "run_dir=scored")
    expected, low = read(tmp_path / "scored"), ("score_threshold=0.01", "draw=false")
    assert len({result["file_name"] for result in expected}) == 5
    assert predict(tmp_path / "split", *data, *low, ckpt=ckpt) == expected
    assert predict(tmp_path / "files", "source=data", *low, ckpt=ckpt) == expected
    assert not (tmp_path / "files" / "drawn").exists()


def test_with_tta_it_gives_evals_detections_too_and_they_are_others(tmp_path):
    keys = (f"ckpt={TRAINED}", "data=folder", "data.root=data", "trainer.accelerator=cpu")
    uneven_shapes(tmp_path / "data")
    fusedet("eval", *keys, "tta=true", "run_dir=scored")
    assert read(tmp_path / "scored", "metrics")["tta"] is True
    low = ("source=data", "score_threshold=0.01", "draw=false")
    assert predict(tmp_path / "views", *low, "tta=true") == read(tmp_path / "scored")
    assert predict(tmp_path / "plain", *low) != read(tmp_path / "scored")


def test_an_awkward_folder_with_bad_files(tmp_path, capsys):
    source = tmp_path / "Jörg's photos (1), a=b"
    for name in ("a.jpg", "a.png", "sub/a.jpg", "[bold]$x$.png"):
        image(source / name)
    image(source / "large.jpg", (4000, 1000))
    write(source / "0 empty.png", b"")
    write(source / "cut.jpg", (source / "large.jpg").read_bytes()[:2000])
    write(source / "b.psd", b"?")
    for run_dir in (source / "first", source / "second"):
        results = predict(run_dir, f"source={source}", "score_threshold=0", "data.batch_size=1")
    files = {entry["file_name"]: entry for entry in read(run_dir, "images")}
    assert read(run_dir, "images") == read(source / "first", "images")
    assert [name for name in files if "error" in files[name]] == ["0 empty.png", "cut.jpg"]
    assert {(r["image_id"], r["file_name"]) for r in results} == {
        (entry["id"], name) for name, entry in files.items() if "error" not in entry
    }
    sizes = {
        path.relative_to(run_dir / "drawn").as_posix(): Image.open(path).size
        for path in run_dir.rglob("*.jpg")
    }
    small = dict.fromkeys(["a.jpg", "a_2.jpg", "sub/a.jpg", "[bold]$x$.jpg"], (640, 320))
    assert sizes == small | {"large.jpg": (1600, 400)}
    assert np.ptp(Image.open(run_dir / files["a.png"]["picture"]), axis=2).max() > 100
    printed = capsys.readouterr().out
    assert "2 of 7 files were skipped" in printed
    assert "1 .psd" in printed
    assert "0 empty.png cannot be decoded" in (run_dir / "log.txt").read_text()


def test_a_glob_with_classes_and_an_nms_threshold(tmp_path):
    ckpt, low = edited(tmp_path / "a.ckpt", ["no", "Möwe (jung)", "1"]), "score_threshold=0.01"
    uneven_shapes(tmp_path / "data")
    every = predict(tmp_path / "a", "source=data", low, "model.postprocess.nms_iou=0.1", ckpt=ckpt)
    chosen = ("source=data/[12].jpg", "classes=[Möwe (jung),1]", "nms_iou=0.1")
    expected = [r for r in every if r["image_id"] < 3 and r["category_name"] != "no"]
    found = predict(tmp_path / "b", *chosen, low, ckpt=ckpt)
    assert {result["category_name"] for result in found} == {"Möwe (jung)", "1"}
    assert found == [r | {"score": pytest.approx(r["score"], abs=2e-6)} for r in expected]


def test_picture_names_never_collide():
    files = ["a.png", "A.jpg", "a_2.png", "b.png", "b.jpg/c.png", "é" * 125 + ".png"]
    files += [os.fsdecode(b"\xff.png"), os.fsdecode(b"\xfe.png")]
    names = picture_names([Source(None, 0, name) for name in files])
    assert names[:5] == ["a.jpg", "A_2.jpg", "a_2_2.jpg", "b_2.jpg", "b.jpg/c.jpg"]
    assert names[5:] == ["é" * 110 + ".jpg", "?.jpg", "?_2.jpg"]


def test_categories_have_the_training_datas_ids(tmp_path):
    labels = {image(tmp_path / "data" / f"{n}.png").name: [CAT, DOG] for n in range(6)}
    write(tmp_path / "data" / "labels.json", coco_json(labels, {"cat": 17, "dog": 90}))
    train(tmp_path / "run", "data=folder", "data.root=data")
    results = predict(tmp_path / "out", "source=data/0.png", "score_threshold=0", ckpt="run")
    assert {(r["category_name"], r["category_id"]) for r in results} == {("cat", 17), ("dog", 90)}


def test_a_classifier_gives_the_classes_of_eval(tmp_path):
    ckpt = untrained(tmp_path / "a.ckpt", *TINY_CLASSIFIER)
    for index, name in enumerate(read_checkpoint(ckpt).classes * 2):
        image(tmp_path / "data" / name / f"{index}.png", colour=(40 * index, 0, 90))
    data = ("data=folder", "data.root=data", "trainer.accelerator=cpu")
    fusedet("eval", f"ckpt={ckpt}", *data, "run_dir=scored")
    found, expected = predict(tmp_path / "out", "source=data", ckpt=ckpt), read(tmp_path / "scored")
    for key in ("category_name", "score"):
        assert [result[key] for result in found] == [result[key] for result in expected]
    assert len(list((tmp_path / "out" / "drawn").rglob("*.jpg"))) == 6
    assert metrics_of(tmp_path / "scored")["top1"] < 1
    drawn = {path.stem for path in (tmp_path / "scored").glob("*.png")}
    assert drawn == {"confusion_matrix", "worst_images"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("ckpt=null", "ckpt is missing"),
        ("source=nowhere", "nowhere is not a file or a folder"),
        ("source=empty", "empty holds no images"),
        ("source=bad.jpg", "no image could be read from bad.jpg"),
        ("source=*.png", "matches no images"),
        ("classes=cat,dog", "no class 'cat'"),
        ("score_threshold=30", "score_threshold=30"),
        ("device=cuda:99", "device=cuda:99 is not available"),
        ("+model.head.depth=2", "fixed by the checkpoint"),
    ],
)
def test_a_mistake_writes_nothing(refused, tmp_path, override, message):
    (tmp_path / "empty").mkdir()
    write(tmp_path / "bad.jpg", "text")
    refused(message, "predict", f"ckpt={TRAINED}", "source=bad.jpg", override)
