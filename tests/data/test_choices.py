import pytest

from fusedet.data import read_folder
from fusedet.data.reading.fixed_layouts import read_class_folders
from fusedet.data.reading.folder import SplitFiles
from fusedet.data.reading.selection import Selection
from fusedet.data.splitting import shared_images
from fusedet.errors import UserError
from tests.data.files import CAT, DOG, coco_json, image, understood, voc_xml, write, yolo_text
from tests.data.test_layouts import CONTENT, ITEMS, roboflow_coco

# Names that say nothing, or the opposite of the truth.
FOLDERS = {"train": "test day", "val": "second"}


@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_keys_name_each_splits_images_and_labels(tmp_path, format):
    root, elsewhere = tmp_path / "root", tmp_path / "elsewhere"
    write(root / "classes.txt", "cat\ndog")
    for split, stem, objects in ITEMS:
        image(root / FOLDERS[split] / f"{stem}.jpg")
        if format != "coco":
            text, suffix = (voc_xml, "xml") if format == "voc" else (yolo_text, "txt")
            write(elsewhere / FOLDERS[split] / f"{stem}.{suffix}", text(objects))
    splits = {}
    for split, folder in FOLDERS.items():
        labels = elsewhere / folder
        if format == "coco":
            named = {f"{stem}.jpg": objects for stem, objects in CONTENT[split].items()}
            labels = write(elsewhere / f"{folder}.json", coco_json(named))
        splits[split] = SplitFiles(images=folder, labels=str(labels))
    data = read_folder(root, splits=splits)
    assert (data.classes, understood(data), data.problems) == (["cat", "dog"], CONTENT, [])


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"images": "gone"}, "data.train.images: .*gone is not a folder"),
        ({"labels": "gone.json"}, r"data.train.labels: .*gone\.json does not exist"),
        ({"images": "train", "labels": "valid"}, "1 of 1 labelled images cannot be used"),
    ],
)
def test_a_wrongly_named_split(tmp_path, where, message):
    roboflow_coco(tmp_path)
    with pytest.raises(UserError, match=message):
        read_folder(tmp_path, splits={"train": SplitFiles(**where)})


def test_validating_on_test_images_is_said(tmp_path):
    for folder in ("train", "test"):
        image(tmp_path / folder / "images" / f"{folder}_1.jpg")
        write(tmp_path / folder / "labels" / f"{folder}_1.txt", yolo_text([CAT]))
    write(tmp_path / "data.yaml", "names: [cat]")
    assert read_folder(tmp_path).notes == []
    write(tmp_path / "data.yaml", "train: train/images\nval: test/images\nnames: [cat]")
    assert "named as test ones" in read_folder(tmp_path).notes[0]


def test_a_subset_of_the_classes(tmp_path):
    roboflow_coco(tmp_path)
    data = read_folder(tmp_path, selection=Selection(classes=["cat"]))
    assert understood(data) == {"train": {"a": [CAT], "b": []}, "val": {"c": []}}
    assert "leaves out 2 labels" in data.notes[0]
    assert read_folder(tmp_path, selection=Selection(classes=["dog", "cat"])).classes == [
        "dog",
        "cat",
    ]


def test_merged_classes(tmp_path):
    roboflow_coco(tmp_path)
    data = read_folder(
        tmp_path, selection=Selection(merge={"pet": ["cat", "dog"]}, classes=["pet"])
    )
    assert data.classes == ["pet"]
    assert understood(data)["train"]["a"] == [("pet", CAT[1]), ("pet", DOG[1])]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"merge": {"pet": ["cats"]}}, "data.merge: the data has no class cats. Did you mean cat"),
        ({"merge": {"a": ["cat"], "b": ["cat"]}}, "puts cat into both a and b"),
        ({"merge": {"pet": ["cat"]}, "classes": [7]}, "no class 7. Choose from: pet, dog"),
    ],
)
def test_a_wrong_choice_of_classes(tmp_path, settings, message):
    roboflow_coco(tmp_path)
    with pytest.raises(UserError, match=message):
        read_folder(tmp_path, selection=Selection(**settings))


def test_a_classifier_drops_the_images_of_other_classes(tmp_path):
    for name in ("ant", "bee", "cow"):
        image(tmp_path / name / "1.jpg")
    data = read_class_folders(tmp_path, Selection(classes=["cow", "ant"]))
    assert [record.truth.labels.tolist() for record in data.splits["train"]] == [[1], [0]]


def test_copies_in_two_splits_are_found_under_any_name(tmp_path):
    roboflow_coco(tmp_path)
    write(next(tmp_path.rglob("c.jpg")), (tmp_path / "train" / "b.jpg").read_bytes())
    (shared,) = shared_images(read_folder(tmp_path).splits)
    assert (shared.path.name, shared.other_split, shared.other_path.name) == (
        "b.jpg",
        "val",
        "c.jpg",
    )
