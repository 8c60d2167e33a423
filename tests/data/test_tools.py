"""What is particular to each labelling tool's files."""

import json

import pytest

from fusedet.data import read_folder
from fusedet.errors import UserError
from tests.data.files import (
    CAT,
    DOG,
    coco_json,
    csv_text,
    image,
    label_studio_json,
    label_studio_result,
    labelme_json,
    understood,
    voc_xml,
    write,
    yolo_text,
)
from tests.data.test_layouts import CONTENT, ultralytics

BOTH = {"train": {"a": [CAT], "b": [DOG]}}


@pytest.fixture
def root(tmp_path):
    image(tmp_path / "a.jpg")
    image(tmp_path / "b.jpg")
    write(tmp_path / "classes.txt", "cat\ndog")
    return tmp_path


def test_cvats_rotation_in_voc(root):
    turn = "<attribute><name>rotation</name><value>90.0</value></attribute>"
    extra = f"<attributes>{turn}</attributes>"
    write(root / "a.xml", voc_xml([("cat", (40, 20, 60, 30))], extra=extra))
    assert understood(read_folder(root)) == {"train": {"a": [("cat", (45, 15, 55, 35))]}}


def test_the_box_of_a_turned_mask_is_not_turned_again(root):
    document = json.loads(coco_json({"b.jpg": [DOG]}))
    document["annotations"][0] |= {"attributes": {"rotation": 90}, "segmentation": {"counts": []}}
    write(root / "labels.json", json.dumps(document))
    assert understood(read_folder(root)) == {"train": {"b": [DOG]}}


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("7", "12"),
        (".9 1", ".8 1"),
        (".9 31", ".8"),
        ("3 .9", "4 .8"),
        (".15 .2 2 0 0 0", ".6 .3 1 .95 .9 2"),
        (".15 .2 .25 .4", ".6 .3 .8 .7"),
        (".15 .2 .9 .25 .4 .7 .88 5", ".6 .3 .5 .8 .7 .6 .77 6"),
    ],
)
def test_numbers_after_a_yolo_box(root, a, b):
    write(root / "a.txt", f"{yolo_text([CAT]).strip()} {a}")
    write(root / "b.txt", f"{yolo_text([DOG]).strip()} {b}")
    data = read_folder(root)
    assert understood(data) == BOTH
    assert "a.txt, line 1, have numbers after their shape" in data.notes[0]


@pytest.mark.parametrize("more", ["", ".97", ".97 4"])
def test_numbers_after_a_yolo_polygon(root, more):
    write(root / "a.txt", f"0 .1 .1 .3 .1 .2 .5 {more}")
    write(root / "b.txt", f"1 .5 .2 .9 .2 .9 .8 .5 .8 {more}")
    assert understood(read_folder(root)) == BOTH


def test_a_polygon_among_tracked_boxes(root):
    write(root / "a.txt", f"{yolo_text([CAT]).strip()} .9 4\n0 .5 .5 .2 .2 .8 5")
    write(root / "b.txt", "1 .5 .2 .9 .2 .9 .8 .5 .8")
    assert understood(read_folder(root))["train"]["b"] == [DOG]


def test_masks_below_a_yolo_split_are_no_background(tmp_path):
    ultralytics(tmp_path)
    image(tmp_path / "images" / "one" / "masks" / "a.png")
    data = read_folder(tmp_path)
    assert [record.path.name for record in data.splits["train"]] == ["a.jpg", "b.jpg"]


def test_a_triangle_that_ends_on_the_edge_has_no_track_id(root):
    write(root / "a.txt", "0 .1 .1 .3 .1 .2 .5\n0 .4 .4 .6 .4 .5 1")
    write(root / "b.txt", "1 .5 .2 .9 .2 .9 .8 .5 .8")
    assert understood(read_folder(root))["train"]["a"] == [CAT, ("cat", (40, 20, 60, 50))]


def test_a_line_that_fits_a_polygon_and_keypoints_is_named(root):
    write(root / "a.txt", "0 .5 .5 .6 .5 .6 .6 .5 .6")
    data = read_folder(root)
    assert understood(data)["train"]["a"] == [("cat", (50, 25, 60, 30))]
    assert "For keypoints, add kpt_shape" in data.notes[1]


def test_a_comma_in_a_fraction_is_a_decimal_one(root):
    write(root / "a.txt", "0 0,500 0,500 1,000 1,000")
    assert understood(read_folder(root))["train"]["a"] == [("cat", (0, 0, 100, 50))]


@pytest.mark.parametrize(
    ("name", "text"), [("b.xml", voc_xml([DOG])), ("b.json", labelme_json([DOG]))]
)
def test_a_yolo_background_with_a_label_in_another_format_gets_that(tmp_path, name, text):
    ultralytics(tmp_path)
    write(tmp_path / "images" / "one" / name, text)
    (tmp_path / "images" / "one" / "b.jpg").rename(tmp_path / "images" / "two" / "b.jpg")
    assert understood(read_folder(tmp_path)) == {
        "train": {"a": CONTENT["train"]["a"]},
        "val": {"b": [DOG], "c": [DOG]},
    }


def test_voc_with_one_yolo_label(root):
    write(image(root / "c.jpg").with_suffix(".xml"), voc_xml([CAT]))
    write(root / "a.xml", voc_xml([CAT]))
    write(root / "b.txt", yolo_text([DOG]))
    assert understood(read_folder(root)) == {"train": BOTH["train"] | {"c": [CAT]}}
    (root / "classes.txt").unlink()
    assert understood(read_folder(root)) == {"train": {"a": [CAT], "c": [CAT]}}


def test_an_image_with_a_label_of_an_unknown_format_is_no_background(root):
    write(root / "a.txt", yolo_text([CAT]))
    write(root / "b.json", '{"objects": []}')
    data = read_folder(root)
    assert understood(data) == {"train": {"a": [CAT]}}
    assert "1 images without labels are left out" in data.notes[0]


@pytest.mark.parametrize(
    ("fields", "first", "second"),
    [
        ({"right": "b.jpg", "left": "a.jpg"}, {"to_name": "left"}, {"to_name": "right"}),
        ({"pages": ["a.jpg", "b.jpg"]}, {"item_index": 0}, {"item_index": 1}),
        ({"one": "a.jpg", "two": "b.jpg"}, {"source": "$one"}, {"source": "$two"}),
    ],
)
def test_label_studio_tasks_of_several_images(root, fields, first, second):
    results = [label_studio_result(*CAT, **first), label_studio_result(*DOG, **second)]
    write(root / "tasks.json", label_studio_json((fields, results)))
    assert understood(read_folder(root)) == BOTH


def test_an_image_that_label_studio_only_shows_is_left_out(root):
    fields = {"reference": "a.jpg", "photo": "b.jpg"}
    results = [label_studio_result(*DOG, to_name="photo")]
    write(root / "tasks.json", label_studio_json((fields, results)))
    assert understood(read_folder(root)) == {"train": {"b": [DOG]}}
    results = [label_studio_result(*DOG, to_name="img")]
    write(root / "tasks.json", label_studio_json((fields, results)))
    with pytest.raises(UserError, match=r"task \[0\]: .*each <Image> needs the name of its field"):
        read_folder(root)


def test_a_choice_about_a_labelled_region_is_not_its_class(root):
    results = [
        {"id": key, "type": "choices", "value": {"choices": ["blurred"]}} for key in ("x", "y", "z")
    ]
    results += [label_studio_result(*CAT, id="x"), label_studio_result("", DOG[1], id="y")]
    write(root / "tasks.json", label_studio_json(({"image": "a.jpg"}, results)))
    data = read_folder(root)
    assert (understood(data), data.tally) == ({"train": {"a": [CAT]}}, {"boxes without a class": 1})


def other_coco_file(kind):
    document = json.loads(coco_json({"a.jpg": [CAT, DOG] if kind == "panoptic" else [CAT]}))
    if kind == "panoptic":
        document["categories"][1]["isthing"] = 0
        document["annotations"] = [{"image_id": 40, "segments_info": document["annotations"]}]
    if kind == "captions":
        document["annotations"] = [{"image_id": 40, "caption": "A cat."}]
    if kind == "tags":
        document["annotations"] = [{"id": 1, "image_id": 40, "category_id": 1}]
    return json.dumps(document)


@pytest.mark.parametrize("kind", ["panoptic", "person_keypoints", "stuff", "My_Keypoints"])
def test_cocos_other_files_serve_only_without_instances(tmp_path, kind):
    photo, labels = image(tmp_path / "train2017" / "a.jpg"), tmp_path / "annotations"
    image(labels / "panoptic_train2017" / "a.png")
    write(labels / f"{kind}_train2017.json", other_coco_file(kind))
    write(labels / "sentences_train2017.json", other_coco_file("captions"))
    write(labels / "labels_train2017.json", other_coco_file("tags"))
    write(labels / "image_info_unlabeled2017.json", '{"images": []}')
    data = read_folder(tmp_path)
    assert (understood(data), data.splits["train"][0].path) == ({"train": {"a": [CAT]}}, photo)
    write(labels / "instances_train2017.json", coco_json({"a.jpg": [DOG]}))
    assert understood(read_folder(tmp_path)) == {"train": {"a": [DOG]}}


def test_a_coco_file_that_was_filled_twice(root):
    document = json.loads(coco_json({"a.jpg": [CAT], "b.jpg": [DOG]}))
    document |= {key: 2 * document[key] for key in ("images", "annotations")}
    write(root / "labels.json", json.dumps(document))
    assert understood(read_folder(root)) == BOTH


def test_labelmes_parts_of_one_object_and_an_image_with_only_a_point(root):
    parts = [[[10, 5], [15, 5], [15, 9]], [[20, 20], [30, 20], [30, 25]]]
    shapes = [{"label": "cat", "points": points, "group_id": 1} for points in parts]
    write(root / "a.json", json.dumps({"shapes": shapes}))
    write(root / "b.json", labelme_json([DOG]).replace("rectangle", "line"))
    data = read_folder(root)
    assert understood(data) == {"train": {"a": [CAT]}}
    assert "1 images with only such shapes" in data.notes[1]


TABLE = csv_text({"a.jpg": [CAT], "b.jpg": [DOG]})


@pytest.mark.parametrize(
    "text",
    [
        TABLE + TABLE,
        TABLE.replace("ymax\n", "ymax\n,px,px,,px,px,px,px\n") + "Total,200,100,,60,15,120,65\nEnd",
        "My labels\r\n\r\n" + TABLE.replace(",", ";").replace(";10;", ";10,0;") + ";;;;;;;\n",
        TABLE.replace(",", "\t").replace("filename", "File Name").replace("xmin", "X_Min"),
        ",label,x1,y1,x2,y2,image\n0,cat,10,5,30,25,a.jpg\n1,dog,50,10,90,40,b.jpg",
        "/data/a.jpg,10,5,30,25,cat\n\n/data/b.jpg, 50, 10, 90, 40, dog\n",
    ],
)
def test_csv_as_it_is_saved(root, text):
    write(root / "boxes.csv", text)
    write(root / "classes.csv", "cat,0\ndog,1")
    write(root / "tags.csv", "a.jpg,indoors")
    assert understood(read_folder(root)) == BOTH


def test_csv_splits_and_backgrounds(root):
    write(root / "all.csv", TABLE)
    write(root / "train_labels.csv", "a.jpg,10,5,30,25,cat")
    write(root / "val_labels.csv", "b.jpg,,,,,")
    assert understood(read_folder(root)) == {"train": {"a": [CAT]}, "val": {"b": []}}


def test_a_csv_column_of_splits(root):
    rows = zip(TABLE.split(), ["split", "train", "valid"], strict=True)
    write(root / "all.csv", "\n".join(map(",".join, rows)))
    assert understood(read_folder(root)) == {"train": {"a": [CAT]}, "val": {"b": [DOG]}}


def test_a_csv_row_with_a_cell_too_many_is_named(root):
    write(root / "boxes.csv", TABLE.replace(",90,", ",1,090,"))
    with pytest.raises(UserError, match=r"boxes\.csv, line 3: expected 8 cells, found 9"):
        read_folder(root)


def test_a_missing_csv_column_is_named_but_stops_no_other_format(root):
    write(root / "boxes.csv", TABLE.replace("class", "kind"))
    with pytest.raises(UserError, match=r"boxes\.csv, line 1: there is no column class"):
        read_folder(root)
    write(root / "a.xml", voc_xml([CAT]))
    data = read_folder(root)
    assert understood(data) == {"train": {"a": [CAT]}}
    assert "there is no column class" in data.notes[0]


def test_cvats_tracks_cover_the_frames_of_their_job(tmp_path):
    for frame in range(4):
        image(tmp_path / "images" / f"frame_{frame:06d}.PNG")
    track = (
        '<track label="cat"><box frame="1" xtl="40" ytl="20" xbr="60" ybr="30" rotation="90"/>'
        '<box frame="2" outside="1"/></track>'
    )
    job = "<job><start_frame>1</start_frame><stop_frame>2</stop_frame></job>"
    write(tmp_path / "annotations.xml", f"<annotations><meta>{job}</meta>{track}</annotations>")
    assert understood(read_folder(tmp_path))["train"] == {
        "frame_000001": [("cat", (45, 15, 55, 35))],
        "frame_000002": [],
    }
    tasks = "<project><tasks><task/><task/></tasks></project>"
    write(tmp_path / "annotations.xml", f"<annotations><meta>{tasks}</meta>{track}</annotations>")
    with pytest.raises(UserError, match="tracks of several videos"):
        read_folder(tmp_path)
