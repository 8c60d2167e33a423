import pytest

from fusedet.data import read_folder
from tests.data.files import CAT, DOG, coco_json, image, understood, voc_xml, write, yolo_text
from tests.data.test_layouts import CONTENT, ultralytics


@pytest.mark.parametrize(
    "folders",
    [
        {"train": "train", "Evaluation": "val", "testing": "test"},
        {"train": "train", "dev": "val"},
        {"train": "train", "hold-out": "val"},
        {"dev": "train", "street": "train"},
        {"crash_test": "train", "train_station": "train", "Val Gardena": "train"},
        {"train/test_tubes": "train", "val/train_station": "val", "val/test_tubes": "val"},
        {"train/train": "train", "val/train": "val", "val/bus": "val"},
        {"test_bench/train": "train", "test_bench/val": "val", "test_bench/more": "train"},
        {"training_data/train": "train", "training_data/val": "val"},
        {"pets_train": "train", "pets-val": "val"},
        {"train": "train", "night_val": "val"},
    ],
    ids="+".join,
)
def test_which_folders_are_splits(tmp_path, folders):
    for index, folder in enumerate(folders):
        write(image(tmp_path / folder / f"{index}.jpg").with_suffix(".xml"), voc_xml([CAT]))
    found = {
        record.path.parent.relative_to(tmp_path).as_posix(): split
        for split, records in read_folder(tmp_path).splits.items()
        for record in records
    }
    assert found == folders


def test_a_folder_that_might_be_a_split_is_named(tmp_path):
    write(image(tmp_path / "crash_test" / "a.jpg").with_suffix(".xml"), voc_xml([CAT]))
    assert "crash_test is trained on. If it is the test split" in read_folder(tmp_path).notes[0]
    write(image(tmp_path / "train" / "b.jpg").with_suffix(".xml"), voc_xml([CAT]))
    assert "crash_test is taken for test" in read_folder(tmp_path).notes[0]


@pytest.mark.parametrize(
    "labels",
    [
        {"test_tubes.json": "train"},
        {"val/train_station.json": "val"},
        {"train.json": "train", "instances_eval.json": "val"},
        {"train/pets_train.json": "train", "train/pets_val.json": "val"},
    ],
    ids="+".join,
)
def test_which_label_files_are_splits(tmp_path, labels):
    for name, split in labels.items():
        image(tmp_path / "test_tubes" / f"{split}.jpg")
        write(tmp_path / name, coco_json({f"test_tubes/{split}.jpg": [CAT]}))
    assert understood(read_folder(tmp_path)) == {s: {s: [CAT]} for s in labels.values()}


@pytest.mark.parametrize("run", ["runs/detect/predict2", "yolov5/runs/val/exp3"])
def test_ultralytics_runs_are_no_data_even_without_an_index(tmp_path, run):
    write(image(tmp_path / "a.jpg").with_suffix(".txt"), yolo_text([CAT]))
    image(tmp_path / run / "b.jpg")
    write(tmp_path / run / "labels" / "b.txt", yolo_text([DOG]))
    assert understood(read_folder(tmp_path)) == {"train": {"a": [("0", CAT[1])]}}


def test_a_data_yaml_names_all_the_data(tmp_path):
    ultralytics(tmp_path)
    image(tmp_path / "old" / "images" / "one" / "d.jpg")
    write(tmp_path / "old" / "labels" / "one" / "d.txt", "7 .5 .5 .1 .1")
    write(tmp_path / "old" / "labels" / "one" / "gone.txt", yolo_text([DOG]))
    write(tmp_path / "old" / "data.yaml", "train: images/one\nnames: [bird]")
    write(tmp_path / "train.txt", "old/images/one/d.jpg")
    write(tmp_path / "predicted" / "a.txt", yolo_text([DOG]))
    data = read_folder(tmp_path)
    assert (understood(data), len(data.problems)) == (CONTENT, 1)
    assert f"d.jpg, are left out, because {tmp_path / 'pets.yaml'} does not" in data.problems[0]


def test_exports_side_by_side_each_have_their_index(tmp_path):
    for export in ("first", "second"):
        for folder in ("one", "two"):
            file = image(tmp_path / export / folder / f"{export}_{folder}.jpg")
            write(file.with_suffix(".txt"), yolo_text([CAT]))
        write(tmp_path / export / "data.yaml", "train: one\nval: two\nnames: [cat]")
    assert {split: list(images) for split, images in understood(read_folder(tmp_path)).items()} == {
        "train": ["first_one", "second_one"],
        "val": ["first_two", "second_two"],
    }
