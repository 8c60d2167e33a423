"""`fusedet audit` finds labels that were spoiled on purpose."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image
from torchvision.ops import box_convert, nms

import fusedet as api
from fusedet.bench.spoiled_labels import recovered, spoil
from fusedet.data import read_folder
from fusedet.data.records import SPLITS, short_names
from fusedet.data.shapes import Shapes
from tests.cli.conftest import fusedet
from tests.deploy.checkpoints import TINY_CLASSIFIER, TRAINED, edited, untrained


def findings():
    return json.loads(Path("out/audit.json").read_text())


@pytest.fixture(scope="module")
def agreed(tmp_path_factory):
    """Images that are labelled with the model's own surest boxes, so that it is a good judge."""
    root, detector = tmp_path_factory.mktemp("agreed"), api.load(TRAINED, "cpu")
    paths = sorted(Shapes(train=36, val=6, test=5).folder().glob("train/*.png"))
    (root / "classes.txt").write_text("\n".join(detector.classes))
    for index, (path, found) in enumerate(zip(paths, detector.predict(paths, 0.01), strict=True)):
        (folder := root / SPLITS[index % 3]).mkdir(exist_ok=True)
        shutil.copy(path, folder)
        kept = nms(found.boxes, found.scores, 0.1)
        kept = kept[found.scores[kept] > 0.2]
        boxes = box_convert(found.boxes[kept], "xyxy", "cxcywh").numpy()
        rows = zip(found.labels[kept].tolist(), boxes / (Image.open(path).size * 2), strict=True)
        lines = (" ".join(map(str, [label, *box])) for label, box in rows)
        (folder / path.name).with_suffix(".txt").write_text("\n".join(lines))
    return root


def test_spoiled_labels_of_every_split_come_first(agreed, capsys):
    key = spoil(agreed, Path("data"), share=0.15)
    fusedet("audit", f"ckpt={TRAINED}", "data=data", "pictures=5", "run_dir=data/out")
    rows = json.loads(Path("data/out/audit.json").read_text())
    found = recovered(key, rows)
    assert found.total() >= 0.6 * len(key)
    assert found.keys() >= {"class", "position"}
    assert {row["split"] for row in rows} == {"train", "val", "test"}
    assert [row["score"] for row in rows] == sorted((row["score"] for row in rows), reverse=True)
    assert all(Path(row["path"]).name == row["image"] for row in rows)
    assert Image.open("data/out/audit_01.png").width > 1200
    assert "Warning" not in capsys.readouterr().out
    assert not read_folder("data").problems  # Its pictures are not taken for data.


def test_a_model_that_agrees_only_with_its_training_labels_gets_a_warning(agreed, capsys):
    spoil(agreed, Path("data"), share=0)
    for split in ("val", "test"):
        file = Path("data", split, "_annotations.coco.json")
        labels = json.loads(file.read_text())
        file.write_text(json.dumps(labels | {"annotations": labels["annotations"][::4]}))
    fusedet("audit", f"ckpt={TRAINED}", "data=data", "pictures=0", "run_dir=out")
    assert "seems to have memorised its training labels" in capsys.readouterr().out
    assert not any(Path("out").glob("*.png"))


def test_images_of_one_name_are_told_apart_by_their_folders(agreed, capsys):
    for root in ("A", "B"):
        shutil.copytree(agreed / "train", root)
        for labels in Path(root).glob("*.txt"):
            labels.write_text(labels.read_text().partition("\n")[2])
        shutil.copy(agreed / "classes.txt", root)
    fusedet("audit", f"ckpt={TRAINED}", "data=[A,B]", "pictures=1", "run_dir=out")
    first = Path(findings()[0]["path"])
    assert findings()[0]["image"] == first.name
    assert f"\n{first.parent.name}/{first.name} " in capsys.readouterr().out


def test_a_short_name_has_only_the_folders_that_it_needs():
    paths = ["/d/a.jpg", "/A/images/0.jpg", "/B/images/0.jpg", "/B/val/0.jpg", "/d/a.jpg", "0.jpg"]
    names = short_names([SimpleNamespace(path=Path(path)) for path in paths])
    assert names == ["a.jpg", "A/images/0.jpg", "B/images/0.jpg", "val/0.jpg", "a.jpg", "0.jpg"]


def test_mistakes_stop_it_before_any_work(refused, tmp_path):
    refused("ckpt is missing", "audit")
    refused("audit is for detectors", "audit", f"ckpt={untrained('c.ckpt', *TINY_CLASSIFIER)}")
    refused("pictures=-1", "audit", f"ckpt={TRAINED}", "pictures=-1")
    data = Shapes(train=9, val=6, test=5).folder()
    other = edited(
        tmp_path / "a.ckpt", [f"[b]{i}" for i in range(len(read_folder(str(data)).classes))]
    )
    refused("Classes are matched by name", "audit", f"ckpt={other}", f"data={data}")


@pytest.mark.slow
def test_spoiled_bccd(shared_data):
    key = spoil(shared_data / "bccd", Path("data"))
    fusedet("train", "model=ssd_resnet_plus", "data=data", "trainer.max_epochs=15", "run_dir=run")
    fusedet("audit", "ckpt=run", "run_dir=out")
    assert recovered(key, findings()).total() >= 0.6 * len(key)
