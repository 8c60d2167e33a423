"""Faults that any format can have, tried in each."""

import pytest
from PIL import Image

from fusedet.data import read_folder
from fusedet.data.reading.selection import Selection
from fusedet.errors import UserError
from tests.data.files import CAT, DOG, FORMATS, image, understood, write, write_labels

every_format = pytest.mark.parametrize("format", FORMATS)


def labelled(folder, format, images):
    for name in images:
        image(folder / name)
    write_labels(folder, format, images)
    return folder


@every_format
def test_repeated_boxes_are_dropped_and_counted(tmp_path, format):
    twin = ("dog", CAT[1])
    data = read_folder(labelled(tmp_path, format, {"a.jpg": [CAT, twin] * 3}))
    assert (understood(data), data.tally) == ({"train": {"a": [CAT, twin]}}, {"repeated labels": 4})
    merged = read_folder(tmp_path, selection=Selection(merge={"cat": ["dog"]}))
    assert understood(merged) == {"train": {"a": [CAT]}}


@every_format
def test_a_box_drawn_backwards_is_the_same_box(tmp_path, format):
    images = {"a.jpg": [("cat", (10, 25, 30, 5))], "b.jpg": [DOG]}
    data = read_folder(labelled(tmp_path, format, images))
    assert understood(data) == {"train": {"a": [CAT], "b": [DOG]}}
    assert data.splits["train"][0].truth.areas.tolist() == pytest.approx([400])


@every_format
def test_an_image_whose_only_box_is_unusable_is_no_background(tmp_path, format):
    images = {"a.jpg": [("cat", (7, 7, 7, 20))], "b.jpg": [DOG]}
    data = read_folder(labelled(tmp_path, format, images))
    assert understood(data) == {"train": {"b": [DOG]}}
    assert data.tally == {"boxes without area": 1, "images without a usable box": 1}


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "yolo"])
def test_a_box_without_a_class_is_skipped_and_counted(tmp_path, format):
    images = {"a.jpg": [CAT, ("", DOG[1]), DOG], "b.jpg": [("", DOG[1])]}
    data = read_folder(labelled(tmp_path, format, images))
    assert (understood(data), data.classes) == ({"train": {"a": [CAT, DOG]}}, ["cat", "dog"])
    assert data.tally == {"boxes without a class": 2, "images without a usable box": 1}
    with pytest.raises(UserError, match="the box has no class"):
        read_folder(tmp_path, selection=Selection(strict=True))


@every_format
def test_names_that_a_tool_has_changed_are_matched(tmp_path, format):
    stems = {
        "my%20K%C3%A4fer": "my Käfer",
        "0a1b2c3d-part_1_copy": "part 1 (copy)",
        "0a1b2c3d__IMG_123": "IMG_12(3)",
        "0a1b2c3d-1111-2222-3333-444455556666-long": "long",
        "original": "ffff0000-original",
        "Gruner-Tee": "Grüner Tee",
        "with_suffix.jpg": "with_suffix",
    }
    for stem in stems.values():
        image(tmp_path / "images" / f"{stem}.jpg")
    write_labels(tmp_path / "labels", format, {f"{stem}.jpg": [CAT] for stem in stems})
    data = read_folder(tmp_path)
    assert (understood(data), data.problems) == ({"train": {s: [CAT] for s in stems.values()}}, [])


@every_format
def test_similar_names_are_not_matched_and_their_images_are_no_background(tmp_path, format):
    for stem in ("20240102-cam", "11_1", "a", "b", "c"):
        image(tmp_path / f"{stem}.jpg")
    written = ("20240101-cam", "1_11", "a", "b", "c")
    write_labels(tmp_path, format, {f"{stem}.jpg": [CAT] for stem in written})
    data = read_folder(tmp_path)
    assert understood(data) == {"train": {stem: [CAT] for stem in "abc"}}
    assert data.tally == {"labels without an image": 2}
    assert "2 images without labels are left out" in data.notes[-1]


@every_format
@pytest.mark.parametrize(
    ("photo", "mask", "mode"),
    [
        ("img/a.png", "mask/a.png", "RGB"),
        ("photos/a.jpg", "marks/trimaps/a.png", "RGB"),
        ("photos/a.png", "truth/a.png", "P"),
        ("marks/a.jpg", "marks/a.png", "L"),
        ("marks/a.jpg", "marks/a_mask.png", "RGB"),
    ],
)
def test_a_mask_is_not_taken_for_its_photo(tmp_path, format, photo, mask, mode):
    image(tmp_path / photo)
    Image.new(mode, (100, 50)).save(image(tmp_path / mask))
    write_labels(tmp_path / "marks", format, {photo.rpartition("/")[2]: [CAT]})
    assert [record.path for record in read_folder(tmp_path).splits["train"]] == [tmp_path / photo]


@every_format
def test_list_files_name_all_the_data(tmp_path, format):
    labelled(tmp_path / "all", format, {"a.jpg": [CAT], "b.jpg": [DOG], "rejected.jpg": [CAT]})
    write(tmp_path / "train.txt", "all/a.jpg\n")
    write(tmp_path / "eval.txt", "all/b.jpg\n")
    data = read_folder(tmp_path)
    assert understood(data) == {"train": {"a": [CAT]}, "val": {"b": [DOG]}}
    assert "rejected.jpg, are left out, because" in data.problems[0]


@pytest.mark.parametrize("format", ["coco", "voc", "cvat", "labelme", "csv"])
def test_a_comma_that_may_mark_thousands_is_refused(tmp_path, format):
    labelled(tmp_path, format, {"a.jpg": [("cat", (17, 5, 30, 25))]})
    (file,) = (path for path in tmp_path.iterdir() if path.suffix != ".jpg")
    text, quote = file.read_text(), "" if file.suffix == ".xml" else '"'
    write(file, text.replace("17", f"{quote}1,234{quote}"))
    with pytest.raises(UserError, match=rf"{file.name}, .*'1,234' is ambiguous.*1234 or 1\.234"):
        read_folder(tmp_path)
    write(file, text.replace("17", f"{quote}0,234{quote}"))
    assert understood(read_folder(tmp_path))["train"]["a"][0][1][0] == 0.234
