"""The formats that are a table with a row for each box."""

import json

import pytest

from fusedet.data import read_folder
from fusedet.errors import UserError
from tests.data.files import CAT, DOG, csv_text, cvat_xml, image, understood, write, yolo_text

BOTH = {"train": {"a": [CAT], "b": [DOG]}}


@pytest.fixture
def root(tmp_path):
    for stem in "ab":
        image(tmp_path / "images" / f"{stem}.jpg")
    return tmp_path


def kitti(name, box):
    return f"{name} 0.00 0 -1.42 {' '.join(map(str, box))} 1.5 1.7 3.9 -0.8 1.6 31.2 -1.4\n"


@pytest.mark.parametrize("separator", [" ", "\t", ", ", ";"])
def test_dotas_turned_boxes_become_upright_ones(root, separator):
    row = "15 5 30 10 25 25 10 20 cat 1".replace(" ", separator)
    write(root / "labelTxt" / "a.txt", f"imagesource:GoogleEarth\r\ngsd:0.25\r\n\r\n{row}\r\n")
    write(root / "labelTxt" / "b.txt", "imagesource:GF\ngsd:null\n")
    data = read_folder(root)
    assert (data.format, understood(data)) == ("DOTA", {"train": {"a": [CAT], "b": []}})
    assert data.splits["train"][0].truth.difficult.tolist() == [True]
    write(root / "labelTxt" / "b.txt", "15 5 30 10 25 25 cat 0")
    with pytest.raises(UserError, match=r"b\.txt, line 1: expected DOTA's 9 or 10 fields, found 8"):
        read_folder(root)


def test_kitti_as_it_is_downloaded(tmp_path):
    for part in ("training", "testing"):
        for stem in ("000000", "000001"):
            image(tmp_path / part / "image_2" / f"{stem}.png")
            image(tmp_path / part / "image_3" / f"{stem}.png")
            write(tmp_path / part / "calib" / f"{stem}.txt", "P0:" + " 7.07e+02" * 12)
    write(tmp_path / "training/label_2/000000.txt", kitti(*CAT) + kitti("DontCare", DOG[1]))
    write(tmp_path / "training/label_2/000001.txt", kitti(*DOG))
    for split, stem in (("train", "000000"), ("val", "000001"), ("test", "000000")):
        write(tmp_path / "ImageSets" / f"{split}.txt", stem)
    data = read_folder(tmp_path)
    assert understood(data) == {"train": {"000000": [CAT]}, "val": {"000001": [DOG]}}
    assert (data.splits["val"][0].path.parent.name, data.problems) == ("image_2", [])


def test_visdrone_and_its_conversion_to_yolo(root):
    write(root / "annotations" / "a.txt", "1,1,9,9,0,0,0,0\n10,5,20,20,1,4,0,1,\n")
    write(root / "annotations" / "b.txt", "50.0,10,40,30,1.0,1.0,0,0\n1,1,9,9,0,11,0,0\n")
    assert understood(read_folder(root)) == {
        "train": {"a": [("car", CAT[1])], "b": [("pedestrian", DOG[1])]}
    }
    write(root / "classes.txt", "cat\ndog")
    for stem, objects in BOTH["train"].items():
        write(root / "labels" / f"{stem}.txt", yolo_text(objects))
    assert understood(read_folder(root)) == BOTH
    write(root / "annotations" / "b.txt", "50,10,40,30,1,12,0,0")
    with pytest.raises(UserError, match="line 1: class '12', but VisDrone has the classes 0 to 11"):
        read_folder(root, "visdrone")


@pytest.mark.parametrize("cell", ["#DIV/0!", "about 10"])
def test_a_spoilt_first_row_is_no_title(root, cell):
    write(root / "annotations" / "a.txt", f"{cell},5,20,20,1,4,0,1\n50,10,40,30,1,1,0,0")
    with pytest.raises(UserError, match=r"a\.txt, line 1"):
        read_folder(root)


def test_classes_that_differ_only_in_case_are_named(root):
    write(root / "boxes.csv", csv_text({"a.jpg": [CAT], "b.jpg": [("Cat", DOG[1])]}))
    assert read_folder(root).notes == [
        "Cat and cat are separate classes. data.merge makes one of them."
    ]


@pytest.mark.parametrize(
    "text",
    [
        "0,0.2,0.3,0.2,0.4",
        "0, .2, .3, .2, .4,\r\n,,,,,\r\n",
        "0;0,2;0,3;0,2;0,4",
        '0,"0,2","0,3","0,2","0,4"',
        "0 0,2 0,3 0,2 0,4",
        "class_id,x_center,y_center,width,height\n0,0.2,0.3,0.2,0.4",
    ],
)
def test_yolo_rows_from_a_spreadsheet(root, text):
    write(root / "labels" / "a.txt", text)
    assert understood(read_folder(root))["train"]["a"] == [("0", CAT[1])]


@pytest.mark.parametrize("names", [("cat", "dog"), ("0", "17")])
@pytest.mark.parametrize(
    "row",
    [
        "{file},{box},{name}",
        "{file},{name},{box}",
        "{file},{box},{name},100,50",
        "{file},100,50,{name},{box}",
    ],
)
def test_csv_without_a_header(root, row, names):
    wanted = {"a": [(names[0], CAT[1])], "b": [(names[1], DOG[1])]}
    lines = (
        row.format(file=f"{stem}.jpg", name=name, box=",".join(map(str, box)))
        for stem, [(name, box)] in wanted.items()
    )
    write(root / "boxes.csv", "\n".join(lines))
    assert understood(read_folder(root)) == {"train": wanted}


@pytest.mark.parametrize("row", ["cat,10,5,30,25,a.jpg", "a.jpg,0,10,5,30,25"])
def test_a_csv_of_doubtful_columns_asks_for_a_header(root, row):
    write(root / "boxes.csv", row)
    with pytest.raises(UserError, match=r"boxes\.csv.* Give the file a header"):
        read_folder(root)


@pytest.mark.parametrize(
    "text",
    [
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ncat,10,5,20,20,a.jpg",
        "file,x1,y1,x2,y2,x3,y3,x4,y4,class\na.jpg,15,5,30,10,25,25,10,20,cat",
    ],
)
def test_a_csv_of_sizes_or_of_four_corners(root, text):
    write(root / "boxes.csv", text)
    assert understood(read_folder(root)) == {"train": {"a": [CAT]}}


def test_a_part_of_open_images(root):
    rows = ["a,/m/01,.1,.3,.1,.5,-1", "b,/m/02,.5,.9,.2,.8,1"]
    rows += [f"{absent},/m/03,0,1,0,1,0" for absent in "cde"]
    header = "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf"
    write(root / "train-annotations-bbox.csv", "\n".join([header, *rows]))
    write(root / "class-descriptions-boxable.csv", "/m/01,cat\n/m/02,dog\n/m/03,bird")
    data = read_folder(root)
    assert (understood(data), data.classes, data.problems) == (BOTH, ["cat", "dog"], [])
    assert [record.truth.crowd.tolist() for record in data.splits["train"]] == [[False], [True]]
    assert "lists 3 more images" in data.notes[0]


CARD = """---
dataset_info:
  features:
  - name: objects
    sequence:
    - name: category
      dtype: {class_label: {names: {'0': cat, '1': dog}}}
---
"""


def metadata(root, **objects):
    lines = ({"file_name": f"images/{stem}.jpg", "objects": own} for stem, own in objects.items())
    write(root / "metadata.jsonl", "".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.parametrize(("name", "text"), [("README.md", CARD), ("classes.txt", "cat\ndog")])
def test_hugging_faces_metadata(root, name, text):
    image(root / "images" / "c.jpg")
    metadata(
        root,
        a={"bbox": [[10, 5, 20, 20]], "categories": [0]},
        b=[{"bbox": [50, 10, 40, 30], "category": 1}],
        c={"bbox": [], "category": []},
    )
    assert read_folder(root).classes == ["0", "1"]
    write(root / name, text)
    assert understood(read_folder(root)) == {"train": BOTH["train"] | {"c": []}}


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"bbox": [[1, 1, 5, 5]], "category": [0, 1]}, "line 1: bbox and category must be lists"),
        ({"bbox": [[1, 1, 5]], "category": [0]}, "line 1: bbox must be"),
        ({"bbox": [[1, 1, 5, 5]], "category": [2]}, "the class 2, but .*README.md names 2"),
        ({"bbox": [[50, 10, 90, 45]], "category": [0]}, "fit if their numbers are two corners"),
    ],
)
def test_faulty_metadata(root, objects, message):
    metadata(root, a=objects)
    write(root / "README.md", CARD)
    with pytest.raises(UserError, match=message):
        read_folder(root)


def with_splits(root, rows):
    header, *lines = csv_text({"a.jpg": [CAT, DOG], "b.jpg": [DOG]}).split()
    cells = zip([header, *lines], ["split", *rows], strict=True)
    write(root / "all.csv", "\n".join(map(",".join, cells)))


@pytest.mark.parametrize("value", ["hold-out", "holdout", "tset", "2", "UNASSIGNED"])
def test_an_unknown_split_is_refused(root, value):
    with_splits(root, ["val", "val", value])
    with pytest.raises(UserError, match=f"line 4: the split '{value}' is none of train, val"):
        read_folder(root)
    (root / "all.csv").unlink()
    text = cvat_xml({"a.jpg": [CAT], "b.jpg": [DOG]}).replace('"a.jpg"', '"a.jpg" subset="Val"')
    write(root / "annotations.xml", text.replace('"b.jpg"', f'"b.jpg" subset="{value}"'))
    with pytest.raises(UserError, match=f"the split '{value}' is none"):
        read_folder(root)


@pytest.mark.parametrize("cells", [["Held out", "", ""], ["", "valid", "train"]])
def test_a_split_on_one_of_an_images_rows_is_that_of_all(root, cells):
    with_splits(root, cells)
    assert understood(read_folder(root)) == {"train": {"b": [DOG]}, "val": {"a": [CAT, DOG]}}
