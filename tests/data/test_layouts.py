import json

import pytest

from fusedet.data import read_folder
from fusedet.data.reading import fixed_layouts
from fusedet.data.reading.file_index import split_named
from fusedet.data.reading.fixed_layouts import read_class_folders
from fusedet.data.split_record import SplitRecord
from fusedet.data.splitting import Splitter
from fusedet.errors import UserError
from tests.data.files import CAT, DOG, coco_json, image, understood, voc_xml, write, yolo_text

CONTENT = {"train": {"a": [CAT, DOG], "b": []}, "val": {"c": [DOG]}}
ITEMS = [
    (split, stem, objects) for split, images in CONTENT.items() for stem, objects in images.items()
]


def roboflow_coco(root):
    for split, folder, ids in (("train", "train", None), ("val", "valid", {"dog": 3, "cat": 70})):
        images = {
            image(root / folder / f"{stem}.jpg").name: o for stem, o in CONTENT[split].items()
        }
        write(root / folder / "_annotations.coco.json", coco_json(images, ids))


def coco_2017(root):
    for split, images in CONTENT.items():
        named = {image(root / f"{split}2017" / f"{stem}.jpg").name: o for stem, o in images.items()}
        write(root / "annotations" / f"instances_{split}2017.json", coco_json(named))
        write(
            root / "annotations" / f"captions_{split}2017.json", '{"images": [], "annotations": []}'
        )


def coco_with_dead_paths(root):
    for split, images in CONTENT.items():
        named = {
            f"C:\\old\\{image(root / 'images' / f'{s}.PNG').name}": o for s, o in images.items()
        }
        write(root / f"{split}.json", coco_json(named))


def voc_with_lists(root):
    for _, stem, objects in [*ITEMS, (None, "unlisted", [CAT])]:
        image(root / "JPEGImages" / f"{stem}.jpg")
        image(root / "SegmentationClass" / f"{stem}.png")
        write(root / "Annotations" / f"{stem}.xml", voc_xml(objects))
    for name, text in {"trainval": "a\nb\nc\n", "val": "c\n", "cat_train": "a 1\n"}.items():
        write(root / "ImageSets" / "Main" / f"{name}.txt", text)


def labelimg(root):
    for split, stem, objects in ITEMS:
        write(image(root / split / f"{stem}.JPG").with_suffix(".xml"), voc_xml(objects))
    write(root / "__MACOSX" / "train" / "a.xml", b"\0\5")
    write(root / "train" / "._a.xml", b"\0\5")


def ultralytics(root):
    for split, stem, objects in ITEMS:
        folder = {"train": "one", "val": "two"}[split]
        image(root / "images" / folder / f"{stem}.jpg")
        if objects:
            write(root / "labels" / folder / f"{stem}.txt", yolo_text(objects))
    write(
        root / "pets.yaml", "train: /gone/images/one\nval: images/two\nnames:\n  0: cat\n  1: dog\n"
    )


def darknet(root):
    for _, stem, objects in ITEMS:
        write(image(root / "obj" / f"{stem}.jpg").with_suffix(".txt"), yolo_text(objects))
    write(root / "obj.names", "cat\r\ndog\r\n")
    write(root / "train.txt", "data/obj/a.jpg\ndata/obj/b.jpg\n")
    write(root / "valid.txt", "data/obj/c.jpg\n")


def cvat_yolo(root):
    for split, stem, objects in ITEMS:
        folder = {"train": "obj_Train_data", "val": "obj_Validation_data"}[split]
        write(image(root / folder / f"{stem}.png").with_suffix(".txt"), yolo_text(objects))
    write(root / "obj.names", "cat\ndog\n")
    write(root / "obj.data", "classes = 2\nnames = data/obj.names\n")
    write(root / "Train.txt", "data/obj_Train_data/a.png\ndata/obj_Train_data/b.png\n")


def cvat_coco(root):
    for split, subset in (("train", "Train"), ("val", "Validation")):
        named = {
            image(root / "images" / subset / f"{s}.jpg").name: o for s, o in CONTENT[split].items()
        }
        write(root / "annotations" / f"instances_{subset}.json", coco_json(named))


def cvat_own(root):
    elements = ["<meta><project><labels><label><name>cat</name></label></labels></project></meta>"]
    for split, stem, objects in ITEMS:
        subset = {"train": "Train", "val": "Validation"}[split]
        name = image(root / "images" / subset / f"{stem}.jpg").name
        elements.append(
            f'<image name="{name}" subset="{subset}" width="100" height="50"><tag label="cat"/>'
        )
        for label, (x0, y0, x1, y1) in objects:
            box = f'<box label="{label}" xtl="{x0}.00" ytl="{y0}" xbr="{x1}" ybr="{y1}"/>'
            polygon = f'<polygon label="{label}" points="{x0},{y0};{x1},{y0};{x1},{y1}"/>'
            elements.append(box if label == "cat" else polygon)
        elements.append("</image>")
    write(root / "annotations.xml", f"<annotations>{''.join(elements)}</annotations>")


def label_studio_task(address, objects, **extra):
    results = [
        {
            "type": "rectanglelabels",
            "original_width": 100,
            "original_height": 50,
            "value": {
                "x": x0,
                "y": 2 * y0,
                "width": x1 - x0,
                "height": 2 * (y1 - y0),
                "rectanglelabels": [name],
            }
            | extra,
        }
        for name, (x0, y0, x1, y1) in objects
    ]
    annotations = [{"result": results}, {"result": [], "was_cancelled": True}]
    return {"data": {"note": "x", "image": address}, "annotations": annotations}


def label_studio_own(root):
    addresses = {
        "a": "/data/upload/3/0a1b2c3d-a.jpg",
        "b": "/data/local-files/?d=my%20photos/b.jpg",
        "c": "s3://bucket/c.jpg?signature=1",
    }
    tasks = [label_studio_task(addresses[stem], objects) for _, stem, objects in ITEMS]
    for split, stem, _ in ITEMS:
        image(root / split / f"{stem}.jpg")
    unlabelled = {"data": {"image": "d.jpg"}, "annotations": []}
    write(root / "project-3-at-2026-01-01.json", json.dumps([*tasks, unlabelled]))


def label_studio_coco(root):
    for split, images in CONTENT.items():
        named = {
            f"images\\{image(root / split / 'images' / f'{s}.jpg').name}": o
            for s, o in images.items()
        }
        write(root / split / "result.json", coco_json(named, {"cat": 0, "dog": 1}))
    write(root / ".DS_Store", b"\0\0\0\1Bud1")


def label_studio_yolo(root):
    for split, stem, objects in ITEMS:
        image(root / split / "images" / f"{stem}.jpg")
        write(root / split / "labels" / f"{stem}.txt", yolo_text(objects))
        write(root / split / "classes.txt", "cat\ndog\n")
        write(root / split / "notes.json", '{"categories": [], "info": {}}')


def roboflow_darknet(root):
    for split, stem, objects in ITEMS:
        folder = root / {"train": "train", "val": "valid"}[split]
        write(image(folder / f"{stem}.jpg").with_suffix(".txt"), yolo_text(objects))
        write(folder / "_darknet.labels", "cat\ndog")
    write(root / "README.roboflow.txt", "Exported.")


@pytest.mark.parametrize(
    "layout",
    [
        cvat_yolo,
        cvat_coco,
        cvat_own,
        label_studio_own,
        label_studio_coco,
        label_studio_yolo,
        roboflow_darknet,
        roboflow_coco,
        coco_2017,
        coco_with_dead_paths,
        voc_with_lists,
        labelimg,
        ultralytics,
        darknet,
    ],
)
def test_every_layout_gives_the_same_data(tmp_path, layout):
    root = tmp_path / "test" / "Jörg's data (1)"  # Folders above the root name no split.
    layout(root)
    data = read_folder(root)
    assert (data.classes, understood(data)) == (["cat", "dog"], CONTENT)
    assert ["unlisted.xml" in p for p in data.problems] == [True] * (layout is voc_with_lists)


def test_a_turned_box_gives_the_upright_one_around_it(tmp_path):
    image(tmp_path / "a.jpg")
    box = '<box label="cat" xtl="40" ytl="20" xbr="60" ybr="30" rotation="90"/>'
    write(
        tmp_path / "annotations.xml",
        f'<annotations><image name="a.jpg">{box}</image></annotations>',
    )
    write(
        tmp_path / "tasks.json",
        json.dumps([label_studio_task("a.jpg", [("cat", (55, 15, 75, 25))], rotation=90)]),
    )
    for name in ("cvat", "label_studio"):
        assert understood(read_folder(tmp_path, name))["train"] == {
            "a": [("cat", (45, 15, 55, 35))]
        }


@pytest.mark.parametrize(
    "shape",
    [
        '<mask label="cat" left="10" top="5" width="20" height="30" rle="0, 600"/>',
        '<ellipse label="cat" cx="20" cy="20" rx="15" ry="10" rotation="90"/>',
    ],
)
def test_cvats_other_shapes(tmp_path, shape):
    image(tmp_path / "a.jpg")
    shapes = f'{shape}<points label="cat" points="1,2"/>'
    write(tmp_path / "all.xml", f'<annotations><image name="a.jpg">{shapes}</image></annotations>')
    data = read_folder(tmp_path)
    assert understood(data)["train"] == {"a": [("cat", (10, 5, 30, 35))]}
    assert data.notes == ["1 shapes of the type 'points' give no box, so they are left out."]


def test_label_studios_other_shapes(tmp_path):
    image(tmp_path / "a.jpg")
    box, points = {"x": 10, "y": 10, "width": 20, "height": 40}, [[50, 20], [90, 20], [60, 80]]
    results = [
        {"type": "rectangle", "value": box},
        {"type": "labels", "value": box | {"labels": ["cat"]}},
        {"type": "polygonlabels", "value": {"points": points, "polygonlabels": ["dog"]}},
        {"type": "brushlabels", "value": {"rle": [0], "brushlabels": ["dog"]}},
    ]
    task = {"data": {"image": "a.jpg"}, "annotations": [{"result": results}]}
    write(tmp_path / "tasks.json", json.dumps([task]))
    data = read_folder(tmp_path)
    assert understood(data)["train"] == {"a": [CAT, DOG]}
    assert "1 shapes of the type 'brushlabels'" in data.notes[0]


def test_roboflows_parent_category_is_no_class(tmp_path):
    document = json.loads(coco_json({image(tmp_path / "a.jpg").name: [CAT]}))
    for category in document["categories"]:
        category["supercategory"] = "pets"
    document["categories"].insert(0, {"id": 0, "name": "pets", "supercategory": "none"})
    write(tmp_path / "_annotations.coco.json", json.dumps(document))
    assert read_folder(tmp_path).classes == ["cat", "dog"]


def test_accents_match_however_the_file_system_stores_them(tmp_path):
    image(tmp_path / "Ka\u0308fer.JPG")
    write(tmp_path / "labels.json", coco_json({"K\u00e4fer.jpg": [CAT]}))
    assert list(understood(read_folder(tmp_path))["train"].values()) == [[CAT]]


def test_namesakes_in_two_splits_keep_their_own_labels(tmp_path):
    for split, objects in (("train", [CAT]), ("val", [DOG])):
        image(tmp_path / "images" / split / "0.jpg")
        write(tmp_path / "labels" / split / "0.txt", yolo_text(objects))
    write(tmp_path / "classes.txt", "cat\ndog\n")
    assert understood(read_folder(tmp_path)) == {"train": {"0": [CAT]}, "val": {"0": [DOG]}}


def test_a_format_can_be_chosen(tmp_path):
    write(image(tmp_path / "a.jpg").with_suffix(".xml"), voc_xml([CAT]))
    write(tmp_path / "a.txt", yolo_text([DOG]))
    assert read_folder(tmp_path).classes == ["cat"]
    assert read_folder(tmp_path, "yolo").classes == ["1"]
    with pytest.raises(UserError, match="no labels in the format COCO"):
        read_folder(tmp_path, "coco")


def test_a_missing_validation_split_comes_out_of_train_and_not_test(tmp_path):
    for index in range(11):
        file = image(tmp_path / ("train" if index else "test") / f"{index}.jpg")
        write(file.with_suffix(".xml"), voc_xml([CAT]))
    first, second = read_folder(tmp_path), read_folder(tmp_path)
    second.splits["train"].reverse()
    for data in (first, second):
        Splitter(data, SplitRecord(), same_run=False).hold_out(0.2)
    stems = understood(first)
    assert stems == understood(second)
    assert (len(stems["train"].keys() - stems["val"].keys()), len(stems["val"])) == (9, 1)
    assert list(stems["test"]) == ["0"]
    assert "1 of the 10 training images" in first.notes[0]


@pytest.mark.parametrize(("photos", "copies", "held_out"), [(10, 3, (3, 1, 0)), (1, 10, (3, 1, 1))])
def test_copies_of_a_photo_are_held_out_together(tmp_path, photos, copies, held_out):
    for index in range(photos * copies):
        file = image(tmp_path / f"{index % photos}_jpg.rf.{index:032x}.jpg")
        write(file.with_suffix(".xml"), voc_xml([CAT]))
    data = read_folder(tmp_path)
    Splitter(data, SplitRecord(), same_run=False).hold_out(0.2)
    train, val = ([r.path.name[0] for r in data.splits[split]] for split in ("train", "val"))
    assert (len(val), len(set(val)), len(set(val) & set(train))) == held_out


def test_official_coco(tmp_path):
    coco_2017(tmp_path)
    labels = tmp_path / "annotations" / "instances_val2017.json"
    document = json.loads(labels.read_text())
    document["annotations"][0] |= {"iscrowd": 1, "area": 7.5}
    write(labels, json.dumps(document))
    data = fixed_layouts.read_coco(tmp_path, ["train", "val"])
    assert understood(data) == CONTENT
    (record,) = data.splits["val"]
    assert (record.image_id, record.truth.crowd.tolist(), record.truth.areas.tolist()) == (
        40,
        [True],
        [7.5],
    )
    labels.unlink()
    with pytest.raises(UserError, match=r"instances_val2017\.json is missing. Unpack"):
        fixed_layouts.read_coco(tmp_path, ["val"])


def test_official_voc(tmp_path):
    for year, listing, stem in (
        ("2007", "trainval", "a"),
        ("2012", "trainval", "b"),
        ("2007", "test", "c"),
    ):
        folder = tmp_path / "VOCdevkit" / f"VOC{year}"
        image(folder / "JPEGImages" / f"{stem}.jpg")
        write(
            folder / "Annotations" / f"{stem}.xml", voc_xml([CAT], extra="<difficult>1</difficult>")
        )
        write(folder / "ImageSets" / "Main" / f"{listing}.txt", stem)
    data = fixed_layouts.read_voc(tmp_path, ["train", "val"])
    from_zero = [("cat", (9, 4, 30, 25))]
    assert understood(data) == {"train": {"a": from_zero, "b": from_zero}, "val": {"c": from_zero}}
    assert data.splits["val"][0].truth.difficult.tolist() == [True]
    [[trained_on]] = read_folder(tmp_path / "VOCdevkit/VOC2012").splits.values()
    assert SplitRecord.of(data).splits_of(trained_on) == {"train"}


@pytest.mark.parametrize(
    ("name", "classes", "images", "problems"),
    [
        ("bccd", 3, {"train": 205, "val": 87, "test": 72}, 2),
        ("aquarium", 7, {"train": 448, "val": 127, "test": 63}, 2),
        ("chess_sample", 13, {"train": 5, "val": 2, "test": 2}, 0),
        ("cards_sample", 5, {"train": 8, "test": 4}, 0),
    ],
)
def test_public_data_sets(shared_data, name, classes, images, problems):
    data = read_folder(shared_data / name)
    assert {split: len(records) for split, records in data.splits.items()} == images
    assert (len(data.classes), len(data.problems)) == (classes, problems)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("TrainSet", "train"),
        ("testset", "test"),
        ("valImages", "val"),
        ("VALID", "val"),
        ("latest", None),
        ("trainval", None),
        ("values", None),
    ],
)
def test_split_names(name, split):
    assert split_named(name) == split


def test_a_missing_image_is_not_replaced_by_another_splits_namesake(tmp_path):
    for name in ("train/0.jpg", "train/1.jpg", "val/1.jpg"):
        image(tmp_path / name)
    for split in ("train", "val"):
        write(tmp_path / f"{split}.json", coco_json({f"{split}/{n}.jpg": [CAT] for n in "01"}))
    write(tmp_path / "test.json", '{"images": [], "categories": []}')
    data = read_folder(tmp_path)
    assert [record.path for record in data.splits["val"]] == [tmp_path / "val" / "1.jpg"]
    assert "no image val/0.jpg" in data.problems[0]


def test_an_image_in_two_splits_is_reported(tmp_path):
    for split in ("train", "val"):
        write(tmp_path / f"{split}.json", coco_json({image(tmp_path / "a.jpg").name: [CAT]}))
    assert "both trained on and held out" in read_folder(tmp_path).problems[0]


def test_stray_files_do_not_replace_yolo_labels(tmp_path):
    ultralytics(tmp_path)
    write(tmp_path / "images" / "one" / "a.xml", voc_xml([DOG]))
    write(tmp_path / "labels_old" / "one" / "a.txt", yolo_text([DOG]))
    image(tmp_path / "images" / "one" / "backgrounds" / "d.jpg")
    image(tmp_path / "plots" / "e.png")
    data = read_folder(tmp_path)
    assert understood(data) == CONTENT | {"train": CONTENT["train"] | {"d": []}}
    assert "Pascal VOC labels too" in data.notes[1]
    assert "1 images without labels are left out" in data.notes[2]


def test_yolo_pose_labels_give_their_box(tmp_path):
    write(image(tmp_path / "a.jpg").with_suffix(".txt"), yolo_text([CAT]).strip() + " .9 .9 .8 .8")
    write(tmp_path / "data.yaml", "names: [cat]\nkpt_shape: [2, 2]")
    assert understood(read_folder(tmp_path)) == {"train": {"a": [CAT]}}


def test_class_lists_that_disagree_are_refused(tmp_path):
    darknet(tmp_path)
    write(tmp_path / "obj" / "classes.txt", "dog\ncat")
    with pytest.raises(UserError, match="number the classes differently"):
        read_folder(tmp_path)


@pytest.mark.parametrize("splits", [[""], ["train", "val"]])
def test_class_folders(tmp_path, splits):
    for split in splits:
        for name in ("train", "bus"):
            image(tmp_path / split / name / f"{name}.jpg")
    image(tmp_path / ("unlabelled" if len(splits) > 1 else "") / "stray.jpg")
    whole = {name: [(name, (0, 0, 100, 50))] for name in ("train", "bus")}
    assert understood(read_class_folders(tmp_path)) == {split or "train": whole for split in splits}


@pytest.mark.parametrize("layout", [ultralytics, voc_with_lists, labelimg])
def test_detection_data_is_not_taken_for_class_folders(tmp_path, layout):
    layout(tmp_path)
    with pytest.raises(UserError, match="no folders of classes"):
        read_class_folders(tmp_path)
