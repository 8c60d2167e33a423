import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from fusedet.data import read_folder
from fusedet.data.images import decode_image
from fusedet.data.reading.selection import Selection
from fusedet.errors import UserError
from tests.data.files import CAT, DOG, coco_json, image, understood, voc_xml, write, yolo_text

COCO = coco_json({"a.jpg": [CAT]})


@pytest.fixture
def root(tmp_path):
    image(tmp_path / "a.jpg")
    write(tmp_path / "data.yaml", "names: [cat, dog]")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeff\r\n0\t0,2 0,3  0,2 0,4 \r\n\r\n"),
        ("a.txt", "0.0 0.1 0.1 0.3 0.1 0.2 0.5"),
        ("a.txt", yolo_text([CAT]).encode("utf-16")),
        ("a.xml", "\n<?xml version='1.0'?>" + voc_xml([(" cat ", ("10.0", " 5", 30, 25))], (0, 0))),
        ("a.xml", voc_xml([CAT]).encode("utf-8-sig")),
        (
            "labels.json",
            COCO.replace('"image_id": 40', '"image_id": "40"').replace("[10,", '["10",'),
        ),
        ("labels.json", COCO.encode("utf-16")),
        ("labels.json", COCO.replace("[10, 5, 20, 20]", '[], "segmentation": [[10,5,30,5,20,25]]')),
        ("a.xml", '<?xml version="1.0" encoding="utf-16"?>' + voc_xml([CAT])),
    ],
)
def test_ordinary_spellings_give_the_same_box(root, name, text):
    write(root / name, text)
    assert understood(read_folder(root)) == {"train": {"a": [CAT]}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_label_file_is_background_without_a_warning(root, caplog, encoding):
    write(root / "a.txt", yolo_text([CAT]))
    write(image(root / "b.jpg").with_suffix(".txt"), "".encode(encoding))
    assert (understood(read_folder(root)), caplog.text) == ({"train": {"a": [CAT], "b": []}}, "")


def test_yaml_with_tabs_and_a_no_break_space(root):
    write(root / "data.yaml", "nc:\u00a01\nnames:\t\r\n\t0:\tbig\u00a0cat\r\n")
    write(root / "a.txt", yolo_text([CAT]))
    assert read_folder(root).classes == ["big cat"]


def test_a_png_named_jpg(root):
    image(root / "a.png", colour="red").replace(root / "a.jpg")
    write(root / "a.txt", yolo_text([CAT]))
    (record,) = read_folder(root).splits["train"]
    assert decode_image(record.path)[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_class_names_stay_as_written(root, encoding):
    write(root / "data.yaml", "names: [no, Käfer, 007]".encode(encoding))
    write(root / "a.txt", yolo_text([CAT]))
    assert read_folder(root).classes == ["no", "Käfer", "007"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "\n2 .5 .5 .1 .1", r"a\.txt, line 2: class 2, but .*data\.yaml names 2 classes"),
        ("a.txt", "0 20 15 20 20", r"a\.txt, line 1: 20 looks like pixels"),
        ("a.txt", "0 .5 .5 .1", "line 1: expected `class x y width height`"),
        ("a.txt", "cat .5 .5 .1 .1", "line 1: expected a number, found 'cat'"),
        ("a.txt", "0 nan .5 .1 .1", "line 1: expected a number, found 'nan'"),
        ("a.txt", "0 .93 .2 .3 .2 .4", "line 1: .* the number after the class is a confidence"),
        ("a.txt", "", "hold no boxes"),
        ("a.xml", voc_xml([CAT])[:-5], r"a\.xml: not valid XML .*line 4"),
        (
            "a.xml",
            voc_xml([("cat", (1, 2, "", 4))]),
            r"a\.xml, line 3, object 1, <xmax>: expected a number",
        ),
        ("a.xml", voc_xml([("", CAT[1])]), "object 1: the box has no class"),
        ("train.json", COCO.replace('cat"', 'cat\\u0000"'), r"categories\[0\]: expected a class"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY e "x">]>' + voc_xml([CAT]), "declares XML entities"),
        ("a.xml", voc_xml([("cat", (40, 30, 20, 10))]), "corners and sizes mixed up"),
        ("a.xml", voc_xml([CAT], size=(100, 100)), "as 100x100, but it is 100x50"),
        ("train.json", COCO[:-9], r"train\.json, line 1, column \d+: not valid JSON"),
        (
            "train.json",
            COCO.replace('"category_id": 1', '"category_id": 9'),
            "category_id 9 is not",
        ),
        ("train.json", COCO.replace("[10, 5, ", "["), r"annotations\[0\]: bbox must be"),
        ("train.json", COCO.replace("file_name", "name"), r'images\[0\]: "file_name" is missing'),
        ("train.json", COCO.replace("a.jpg", "gone.jpg"), "1 of 1 labelled images cannot be used"),
        ("train.json", json.dumps({"images": []}), 'has no list "categories"'),
        ("a.xml", voc_xml([("cat", (0.1, 0.1, 0.3, 0.5))]), "object 1: .* look like fractions"),
        ("train.json", COCO.replace("10, 5, 20, 20", "60, 20, 90, 40"), "are two corners"),
        ("a.txt", "0 .1 .1 .6 .7", r"line 1: 1 of the 1 boxes .* are two corners"),
        ("train.json", "[" * 100_000, "nested too deeply"),
        ("train.json", COCO.replace("[10,", f"[{10**400},"), "expected a number"),
        ("tasks.json", '[{"label": [{"rectanglelabels": []}]}]', "Export the project again"),
        ("notes.md", "", "1 images, but no labels"),
    ],
)
def test_an_unreadable_label_file_is_named(root, name, text, message):
    write(root / name, text)
    with pytest.raises(UserError, match=message):
        read_folder(root)


@pytest.mark.parametrize(
    ("encoding", "name"), [("GBK", "猫"), ("Shift_JIS", "ねこ"), ("KOI8-R", "кот")]
)
def test_xml_is_read_in_the_encoding_that_it_declares(root, encoding, name):
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + voc_xml([(name, CAT[1])])
    write(root / "a.xml", text.encode(encoding))
    assert read_folder(root).classes == [name]


@pytest.mark.parametrize(
    ("start", "encoding", "name"),
    [
        ("<!-- 我的照片 -->", "gbk", "cat"),
        ("", "cp1252", "Größe 5µm, maçã, ääni"),
        ('<?xml version="1.0" encoding="UTF-8"?>', "cp1252", "Käfer"),
        ('<?xml version="1.0" encoding="ISO-8859-1"?>', "latin-1", "Käfer"),
        ("", "utf-8", "ÄÖÜ"),
    ],
)
def test_a_class_that_can_be_read_is(root, start, encoding, name):
    write(root / "a.xml", (start + voc_xml([(name, CAT[1])])).encode(encoding))
    assert read_folder(root).classes == [name]


def test_large_central_boxes_are_not_taken_for_corners(root):
    write(root / "train.json", coco_json({"a.jpg": [("cat", (5, 5, 101, 45))]}))
    assert understood(read_folder(root))["train"] == {"a": [("cat", (5, 5, 100, 45))]}


def test_small_faults_are_mended_or_skipped_and_named(tmp_path):
    faulty = [CAT, ("dog", (90, 40, 120, 50)), ("dog", (7, 7, 7, 20))]
    write(image(tmp_path / "a.jpg").with_suffix(".xml"), voc_xml(faulty))
    write(image(tmp_path / "b.jpg", (200, 100)).with_suffix(".xml"), voc_xml([CAT]))
    write(image(tmp_path / "c.jpg").with_suffix(".xml"), voc_xml([DOG]))
    write(tmp_path / "cut.jpg", (tmp_path / "a.jpg").read_bytes()[:-40])
    for stem in ("cut", "gone"):
        write(tmp_path / f"{stem}.xml", voc_xml([CAT]))
    data = read_folder(tmp_path)
    assert understood(data)["train"] == {
        "a": [CAT, ("dog", (90, 40, 100, 50))],
        "b": [("cat", (20, 10, 60, 50))],
        "c": [DOG],
    }
    places = [
        "gone.xml: no image",
        "a.xml, line 4, object 2",
        "a.xml, line 5, object 3",
        "b.xml",
        "cut.jpg cannot",
    ]
    assert all(place in problem for place, problem in zip(places, data.problems, strict=True))
    assert data.tally == {
        "labels without an image": 1,
        "boxes clipped": 1,
        "boxes without area": 1,
        "images with scaled boxes": 1,
        "undecodable images": 1,
    }
    with pytest.raises(
        UserError, match=r"3 labels cannot be used:\n.*gone.*\n.*no area.*\n.*cut.jpg"
    ):
        read_folder(tmp_path, selection=Selection(strict=True))


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_labels_made_without_the_exif_rotation_turn_with_the_image(tmp_path, orientation):
    stored = Image.new("RGB", (100, 50))
    stored.paste("white", CAT[1])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored.save(tmp_path / "a.png", exif=exif)
    write(tmp_path / "a.xml", voc_xml([CAT]))
    (record,) = read_folder(tmp_path).splits["train"]
    assert (record.height, record.width) == (100, 50)
    assert tuple(record.truth.boxes[0]) == Image.fromarray(decode_image(record.path)).getbbox()


@pytest.mark.parametrize("name", ["a.xml", "a.txt"])
def test_labels_made_on_the_upright_image_stay(root, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (50, 100)).save(root / "a.jpg", exif=exif)
    write(root / name, (voc_xml if name == "a.xml" else yolo_text)([CAT]))
    assert understood(read_folder(root))["train"] == {"a": [CAT]}


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
def test_any_mode_decodes_to_rgb(tmp_path, mode):
    grey = (
        Image.new("I;16", (8, 8), 153 * 257)
        if mode == "I;16"
        else Image.new("RGB", (8, 8), (153,) * 3).convert(mode)
    )
    grey.save(tmp_path / "a.tif")
    assert np.array_equal(decode_image(tmp_path / "a.tif"), np.full((8, 8, 3), 153))


@pytest.mark.parametrize(("dtype", "white"), [(np.uint16, 4095), (np.float32, 1)])
def test_images_that_use_little_of_their_range_are_not_black(tmp_path, dtype, white):
    Image.fromarray(np.array([[0, 0.2 * white, white]], dtype=dtype)).save(tmp_path / "a.tif")
    assert decode_image(tmp_path / "a.tif")[0, :, 0].tolist() == [0, 51, 255]


def test_a_large_photo_is_shrunk_as_it_is_decoded(tmp_path):
    assert decode_image(image(tmp_path / "a.jpg", (2000, 140)), (64, 100)).shape == (140, 200, 3)
