"""What a data.yaml names is obeyed or refused, and no labelled image is left out unseen."""

import shutil
from pathlib import Path

import pytest

from fusedet.data import read_folder
from fusedet.data.reading import file_index, namesakes
from fusedet.data.reading.selection import Selection
from fusedet.errors import UserError
from tests.data.files import CAT, DOG, coco_json, image, understood, voc_xml, write, yolo_text

NAMES = "names: [cat, dog]\n"
WANTED = {"train": {"a": [CAT]}, "val": {"b": [DOG]}}
STRICT = Selection(strict=True)


def labelled(path, *objects):
    label = "/labels/".join(str(image(path).with_suffix(".txt")).rsplit("/images/", 1))
    write(Path(label), yolo_text(objects))


@pytest.fixture
def root(tmp_path):
    labelled(tmp_path / "pets/images/site_a/a.jpg", CAT)
    labelled(tmp_path / "pets/images/site_b/b.jpg", DOG)
    return tmp_path / "pets"


def test_the_yaml_that_is_named_gives_the_splits_and_the_names(root):
    labelled(root / "images/test/c.jpg", CAT)
    write(root / "data.yaml", "train: images/site_b\nval: images/test\nnames: [fox, hare]")
    write(root / "night.yaml", f"train: images/site_a\nval: images/site_b\n{NAMES}")
    write(root / "labels.json", coco_json({"a.jpg": [DOG], "b.jpg": [CAT]}))
    data = read_folder(root / "night.yaml", selection=STRICT)
    assert understood(data) == WANTED
    assert "c.jpg, are left out, because" in data.notes[0]
    with pytest.raises(UserError, match=r"model\.yaml has none of the keys"):
        read_folder(write(root / "model.yaml", "depth: 3"))


@pytest.mark.parametrize(
    "text",
    [
        "path: {root}\ntrain: images/site_a\nval: [images/site_b]",
        "path: ../pets\ntrain: images/site_a\nval: images\\site_b\ntest:",
        "train: {root}/images/site_a\nval: ../pets/images/site_b",
        "train: one.txt\nval: ../pets/images/site_b\ntest: null",
    ],
)
def test_a_yaml_may_lie_anywhere(root, text):
    file = write(root.parent / "settings/pets.yaml", f"{text.format(root=root)}\n{NAMES}")
    write(file.with_name("one.txt"), f"{root}/images/site_a/a.jpg\n")
    assert understood(read_folder(file)) == understood(read_folder(file.parent)) == WANTED


def test_an_entry_outside_is_not_taken_for_its_namesake_inside(root):
    labelled(root.parent / "other/images/site_b/c.jpg", CAT)
    write(root / "data.yaml", f"train: images/site_a\nval: ../other/images/site_b\n{NAMES}")
    assert understood(read_folder(root))["val"] == {"c": [CAT]}


def test_a_copied_folder_is_read_and_not_its_original(root):
    write(root / "data.yaml", f"path: {root}\ntrain: images/site_a\nval: images/site_b\n{NAMES}")
    copy = shutil.copytree(root, root.with_name("copy"))
    assert read_folder(copy).splits["val"][0].path == copy / "images/site_b/b.jpg"
    (copy / "images/site_b").rename(copy / "images/other")
    with pytest.raises(UserError, match=r"out of the folder, write data=.*copy/data\.yaml"):
        read_folder(copy)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("train: images/site_a\nval: images/siteb", "val: images/siteb leads to no .*/site_b"),
        ("train: images/sitea\nval: images/site_b", "train: images/sitea leads to no images"),
        ("train: images/site_a\nval: images/site_b\ntest: x\nvalid: y", "valid: y leads to no"),
        ("train: images\nval: ../gone/images", r"val: \.\./gone/images leads to no images"),
        ("train: [images/site_a, images/c]\nval: images/site_b", "train: images/c leads to no"),
        ("train: images/site_a\ntest: images/b", "test: images/b leads to no images"),
        ("train: images\nval: new", "val: new has images, but none with labels"),
    ],
)
def test_an_entry_that_leads_nowhere_is_refused(root, entries, message):
    image(root / "new/c.jpg")
    with pytest.raises(UserError, match=message):
        read_folder(write(root / "data.yaml", f"{entries}\n{NAMES}").parent)


@pytest.mark.parametrize("names", [NAMES, "nc: 2"])
def test_an_entrys_letter_case_does_not_matter(root, names):
    write(root / "classes.txt", "cat\ndog")
    write(root / "data.yaml", f"train: images/site_a\nval: Images/Site_B\n{names}")
    assert understood(read_folder(root)) == WANTED


def test_roboflow_names_splits_that_it_does_not_export(tmp_path):
    labelled(tmp_path / "export/train/images/a.jpg", CAT)
    labelled(tmp_path / "valid/images/other.jpg", CAT)
    entries = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    data = read_folder(write(tmp_path / "export/data.yaml", entries + NAMES))
    assert understood(data) == {"train": {"a": [CAT]}}
    assert "val: ../valid/images leads to no images" in data.notes[0]


def prelabelled(folder):
    labelled(folder / "images/all/c.jpg", CAT)
    for name in ("log.txt", "images.json", "predictions.json"):
        write(folder / name, "[]")


def in_voc(folder):
    write(image(folder / "c.jpg").with_suffix(".xml"), voc_xml([CAT]))


def in_csv(folder):
    write(image(folder / "c.jpg").with_name("boxes.csv"), "c.jpg,10,5,30,25,cat")


@pytest.mark.parametrize(
    "add", [prelabelled, in_voc, in_csv, lambda folder: labelled(folder / "images/c.jpg", CAT)]
)
def test_labelled_images_that_are_not_used_are_a_problem(root, add):
    write(root / "data.yaml", f"train: images/site_a\nval: images/site_b\n{NAMES}")
    add(root / "second_batch")
    data = read_folder(root)
    assert understood(data) == WANTED
    assert ["second_batch" in problem for problem in data.problems] == [True]
    with pytest.raises(UserError, match=r"data\.strict=true, and .*second_batch"):
        read_folder(root, selection=STRICT)


def test_a_listed_image_that_is_absent_is_named(root):
    write(root / "train.txt", "images/site_a/a.jpg\nimages/site_b/b.jpg\nimages/gone.jpg")
    assert "images/gone.jpg" in read_folder(root).problems[0]


@pytest.mark.parametrize("pattern", ["clip_{}/images/0.jpg", "images/clip_{}/0.jpg"])
def test_namesakes_are_not_compared_with_each_label(tmp_path, monkeypatch, pattern):
    looks = []
    for module, name in ((namesakes, "_folder_at"), (file_index, "_is_photo")):
        own = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, own=own: looks.append(a) or own(*a))
    images = [write(tmp_path / pattern.format(number), "") for number in range(100)]
    files = file_index.FileIndex(tmp_path)
    for path in images:
        label = Path(str(path).replace("/images/", "/labels/")).with_suffix(".txt")
        assert files.image_beside(label) == path
    assert len(images) <= len(looks) <= len(images) * (len(images[0].parts) + 3)
