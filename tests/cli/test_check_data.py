import json
import re

import pytest
from PIL import Image

from fusedet.data import read_folder
from fusedet.data.reading.folder import SplitFiles
from tests.cli.conftest import fusedet, train
from tests.cli.test_train import curves
from tests.data.files import CAT, DOG, coco_json, image, understood, voc_xml, write
from tests.data.test_layouts import CONTENT, ultralytics

ODD_NAMES = ["[bold]x[/]", "$a^$", "${oops}", "a/b <i>", "кот"]


def check(root, *overrides):
    fusedet("check-data", "data=folder", f"data.root={root}", *overrides, "run_dir=report")
    return root.parent / "report"


def test_it_shows_what_was_understood_and_converts_it(tmp_path, capsys):
    root = tmp_path / "${my} data"
    ultralytics(root)
    write(next(root.rglob("c.*g")), next(root.rglob("a.*g")).read_bytes())
    report, shown = check(root, "data.image_size=100"), capsys.readouterr().out
    assert re.search(r"\(images\) +2 +1", shown)
    assert re.search(r"cat +1 +0 +28 \(28-28\) +100%", shown)
    assert "No labels in val: cat" in shown
    assert "is in train, and also in val, as" in shown
    splits = {split: SplitFiles(labels=str(report / f"{split}.coco.json")) for split in CONTENT}
    assert understood(read_folder(root, splits=splits)) == CONTENT
    assert Image.open(report / "train.png").width > 800


def test_every_problem_is_listed_with_its_line_and_the_status_is_zero(tmp_path, capsys):
    boxes = [("cat", (x, 7, x + 20 * (x < 9), 20)) for x in range(17)]  # The last 8 have no width.
    write(image(tmp_path / "data" / "a.jpg").with_suffix(".xml"), voc_xml(boxes))
    check(tmp_path / "data")
    shown = capsys.readouterr().out
    assert "boxes without area: 8" in shown
    assert re.findall(r"a\.xml, line (\d+)", shown) == [str(line) for line in range(12, 20)]


def test_crowds_ids_and_upright_pixels_are_kept(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (100, 50)).save(image(tmp_path / "data" / "a.jpg"), exif=exif)
    labels = json.loads(coco_json({"a.jpg": [CAT, DOG]}, {"cat": 5, "dog": 90}))
    labels["annotations"][1]["iscrowd"] = 1
    write(tmp_path / "data" / "train.json", json.dumps(labels))
    written = json.loads((check(tmp_path / "data") / "train.coco.json").read_text())
    assert written["images"] == [{"id": 40, "file_name": "a.jpg", "width": 50, "height": 100}]
    assert [(a["category_id"], a["bbox"], a["iscrowd"]) for a in written["annotations"]] == [
        (5, [25, 10, 20, 20], 0),
        (90, [10, 50, 30, 40], 1),
    ]


@pytest.mark.slow
def test_names_stay_text(tmp_path, capsys):
    root = tmp_path / "data"
    objects = [(name, CAT[1]) for name in ODD_NAMES]
    for split in ("train", "val"):
        named = {image(root / split / f"\x1b[2J[red]{split}.jpg", colour="grey").name: objects}
        write(
            root / split / "labels.json", coco_json(named, {n: i for i, n in enumerate(ODD_NAMES)})
        )
    check(root)
    train(tmp_path / "run", "data=folder", f"data.root={root}")
    shown = capsys.readouterr().out
    assert all(shown.count(f"\n{name} ") == 2 for name in ODD_NAMES)
    assert r"\x1b[2J[red]val.jpg" in shown
    assert "\x1b" not in shown
    assert {f"val_map_per_class/{name}" for name in ODD_NAMES} < set(
        curves(tmp_path / "run").Tags()["scalars"]
    )


@pytest.mark.slow
def test_chosen_classes_go_into_the_checkpoint_and_its_evaluation(tmp_path):
    ultralytics(tmp_path / "data")
    chosen = ("data=folder", f"data.root={tmp_path / 'data'}", "data.merge={pet:[cat,dog]}")
    assert list(train(tmp_path / "run", *chosen)["per_class"]) == ["pet"]
    fusedet("eval", f"ckpt={tmp_path / 'run'}", "run_dir=scored")
    assert list(json.loads((tmp_path / "scored" / "metrics.json").read_text())["per_class"]) == [
        "pet"
    ]


def test_a_classifiers_data(capsys):
    fusedet(
        "check-data",
        "model=spp_classifier",
        "data.shapes.train=9",
        "data.shapes.val=6",
        "data.shapes.test=5",
    )
    assert re.search(r"\(images\) +27 +18 +15", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "boxes"), [pytest.param("bccd", 4886, marks=pytest.mark.slow), ("chess_sample", 87)]
)
def test_public_data(tmp_path, shared_data, name, boxes):
    fusedet("check-data", "data=folder", f"data.root={shared_data / name}", "run_dir=report")
    files = (tmp_path / "report").glob("*.coco.json")
    assert sum(len(json.loads(file.read_text())["annotations"]) for file in files) == boxes
