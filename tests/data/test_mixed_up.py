"""Folders with leftovers, namesakes and gaps, where a wrong guess would go unnoticed."""

import json

import pytest

from fusedet.data import read_folder
from fusedet.data.coco_json import to_coco
from fusedet.data.reading.folder import SplitFiles
from fusedet.data.reading.selection import Selection
from fusedet.errors import UserError
from tests.data.files import CAT, DOG, coco_json, image, understood, voc_xml, write, yolo_text
from tests.data.test_layouts import CONTENT, ITEMS, darknet, ultralytics, voc_with_lists


@pytest.mark.parametrize("orphan", ["gone.txt", "valid/labels/gone.txt"])
def test_a_yolo_label_without_an_image_is_named_wherever_it_lies(tmp_path, orphan):
    write(image(tmp_path / "a.jpg").with_suffix(".txt"), yolo_text([CAT]))
    write(tmp_path / orphan, yolo_text([DOG]))
    write(tmp_path / "README.txt", "2 classes")
    assert read_folder(tmp_path).problems == [
        f"{tmp_path / orphan}: no image of this name. Skipped."
    ]
    (tmp_path / "a.txt").unlink()
    with pytest.raises(UserError, match=r"1 of 1 labelled images .*gone\.txt: no image"):
        read_folder(tmp_path)


def test_coco_annotations_of_an_unlisted_image_are_skipped(tmp_path):
    document = json.loads(coco_json({image(tmp_path / "a.jpg").name: [CAT], "b.jpg": [DOG, DOG]}))
    del document["images"][1]
    write(tmp_path / "labels.json", json.dumps(document))
    data = read_folder(tmp_path)
    assert (understood(data), data.tally) == (
        {"train": {"a": [CAT]}},
        {"labels without an image": 1},
    )
    with pytest.raises(UserError, match=r"annotations\[1\]: no image has the id 41"):
        read_folder(tmp_path, selection=Selection(strict=True))


@pytest.mark.parametrize(
    "labels",
    [
        {"all.json": coco_json({"one/a.jpg": [DOG], "two/a.jpg": [CAT]})},
        {"val/x.json": coco_json({"a.jpg": [DOG]}), "train/x.json": coco_json({"a.jpg": [CAT]})},
        {
            "0.xml": voc_xml([DOG]).replace("<size>", "<filename>a.jpg</filename><size>"),
            "a.xml": voc_xml([CAT]),
        },
    ],
)
def test_a_deleted_images_labels_do_not_go_to_its_namesake(tmp_path, labels):
    image(tmp_path / "train" / "two" / "a.jpg")
    for name, text in labels.items():
        write(tmp_path / name, text)
    data = read_folder(tmp_path)
    assert (understood(data), data.tally) == (
        {"train": {"a": [CAT]}},
        {"labels without an image": 1},
    )


def test_two_versions_of_the_labels_are_refused(tmp_path):
    image(tmp_path / "a.jpg")
    write(tmp_path / "labels.json", coco_json({"a.jpg": [CAT]}))
    write(tmp_path / "labels_v2.json", coco_json({"a.jpg": [DOG]}))
    with pytest.raises(UserError, match=r"labels\.json and .*v2\.json give .*a\.jpg different"):
        read_folder(tmp_path)


def test_two_exports_that_number_their_classes_differently_are_refused(tmp_path):
    for stem, names in (("a", "[cat, dog]"), ("b", "[dog, cat]")):
        write(image(tmp_path / stem / f"{stem}.jpg").with_suffix(".txt"), yolo_text([CAT]))
        write(tmp_path / stem / "data.yaml", f"names: {names}")
    with pytest.raises(UserError, match="number the classes differently"):
        read_folder(tmp_path)
    (tmp_path / "b" / "data.yaml").rename(tmp_path / "a" / "old.yaml")
    write(tmp_path / "code" / "coco.yaml", "names: [person]")
    assert read_folder(tmp_path).classes == ["cat", "dog"]


def test_a_report_inside_the_folder_does_not_hide_corrected_labels(tmp_path):
    ultralytics(tmp_path)
    data, report = read_folder(tmp_path), tmp_path / "runs" / "first"
    write(report / "log.txt", "")
    for split in data.splits:
        image(report / f"{split}.png")
        write(report / f"{split}.coco.json", json.dumps(to_coco(data, split, tmp_path)))
    write(tmp_path / "labels" / "two" / "c.txt", yolo_text([CAT]))
    assert understood(read_folder(tmp_path)) == CONTENT | {"val": {"c": [CAT]}}


def test_other_json_that_names_a_split_hides_no_labels(tmp_path):
    write(tmp_path / "annotations.json", coco_json({image(tmp_path / "a.jpg").name: [CAT]}))
    write(tmp_path / "train_args.json", '{"epochs": 3}')
    assert understood(read_folder(tmp_path)) == {"train": {"a": [CAT]}}


def test_a_dead_path_may_name_the_split_that_an_image_once_had(tmp_path):
    image(tmp_path / "valid" / "a.jpg")
    write(tmp_path / "valid" / "labels.json", coco_json({"D:\\train\\a.jpg": [CAT]}))
    assert understood(read_folder(tmp_path)) == {"val": {"a": [CAT]}}


def test_an_absent_split_does_not_claim_the_test_images(tmp_path):
    image(tmp_path / "test" / "images" / "a.jpg")
    write(tmp_path / "test" / "labels" / "a.txt", yolo_text([CAT]))
    write(tmp_path / "data.yaml", "train: ../train/images\ntest: ../test/images\nnames: [cat]")
    assert list(read_folder(tmp_path).splits) == ["test"]


def test_voc_lists_reach_into_subfolders(tmp_path):
    for split, objects in (("train", [CAT]), ("val", [DOG])):
        day = objects[0][0]
        image(tmp_path / "JPEGImages" / day / "A.jpg")
        write(tmp_path / "Annotations" / day / "A.xml", voc_xml(objects))
        write(tmp_path / "ImageSets" / "Main" / f"{split}.txt", f"{day}/A\n")
    assert understood(read_folder(tmp_path)) == {"train": {"A": [CAT]}, "val": {"A": [DOG]}}


@pytest.mark.parametrize(
    ("layout", "listing", "text"),
    [(darknet, "test.txt", "obj/c.jpg"), (voc_with_lists, "ImageSets/Main/test.txt", "c")],
)
def test_an_image_in_the_lists_of_val_and_test_is_said(tmp_path, layout, listing, text):
    layout(tmp_path)
    write(tmp_path / listing, text)
    data = read_folder(tmp_path)
    assert understood(data) == CONTENT
    assert "are listed for both val and test, and serve only as val" in data.notes[0]


def test_named_splits_may_share_their_labels(tmp_path):
    for split, stem, _ in ITEMS:
        image(tmp_path / split / f"{stem}.jpg")
    named = {f"{stem}.jpg": objects for _, stem, objects in ITEMS}
    write(tmp_path / "all.json", coco_json(named | {"gone.jpg": []}))
    data = read_folder(
        tmp_path, splits={s: SplitFiles(images=s, labels="all.json") for s in CONTENT}
    )
    assert (understood(data), data.tally) == (CONTENT, {"labels without an image": 1})


def test_named_splits_may_share_their_images(tmp_path):
    write(tmp_path / "classes.txt", "cat\ndog")
    for split, stem, objects in ITEMS:
        image(tmp_path / "images" / f"{stem}.jpg")
        write(tmp_path / split / f"{stem}.txt", yolo_text(objects))
    data = read_folder(tmp_path, splits={s: SplitFiles(images="images", labels=s) for s in CONTENT})
    assert (understood(data), data.problems, data.notes) == (CONTENT, [], [])


def test_a_class_list_in_another_order_than_the_yaml_is_said(tmp_path):
    ultralytics(tmp_path)
    write(tmp_path / "labels" / "one" / "classes.txt", "dog\ncat")
    data = read_folder(tmp_path)
    assert understood(data) == CONTENT
    assert "pets.yaml in another order" in data.notes[1]
