"""Joining folders, and holding out a split that stays put as they grow."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fusedet.data import DetectionData, Record, read_folder, splitting
from fusedet.data.config import DataConfig
from fusedet.data.dataset import load_data
from fusedet.data.split_record import ImageKey, SplitRecord
from fusedet.errors import UserError
from tests.data.files import CAT, DOG, FORMATS, image, understood, write, write_labels

BIRD = ("bird", (20, 10, 60, 30))


def folder(root, format, images):
    for stem in images:
        image(root / f"{stem}.png")
    write_labels(root, format, {f"{stem}.png": objects for stem, objects in images.items()})
    return root


def numbered(prefix, count, objects=(CAT,)):
    return {f"{prefix}{index}": objects for index in range(count)}


def loaded(*roots, task="detect", model=None, **keys):
    config = DataConfig(kind="folder", root=[*map(str, roots)], image_size=64, batch_size=1, **keys)
    return load_data(config, ["val"], task, **(model or {}))


def stems(data, split):
    return {record.path.stem for record in data.splits[split]}


@pytest.mark.parametrize("format", FORMATS)
def test_folders_are_joined_by_their_classes_names(tmp_path, format):
    first = folder(tmp_path / "first", "voc", {"a": [DOG, BIRD]})
    second = folder(tmp_path / "second", format, {"b": [CAT, DOG]})
    data = read_folder([first, second])
    assert data.classes == ["bird", "dog", "cat"]
    assert understood(data) == {"train": {"a": [DOG, BIRD], "b": [CAT, DOG]}}


def test_a_parent_of_two_formats_gives_both_even_with_the_same_file_names(tmp_path):
    folder(tmp_path / "old", "voc", numbered("", 3, [BIRD]))
    folder(tmp_path / "new", "yolo", numbered("", 2, [DOG]))
    image(tmp_path / "unlabelled" / "x.png")
    write(tmp_path / "README.txt", "Ours.")
    data = loaded(tmp_path)
    found = {
        split: [(r.path.parent.name, data.classes[r.truth.labels[0]]) for r in records]
        for split, records in data.splits.items()
    }
    assert found["val"] == [("new", "dog"), ("old", "bird")]
    assert found["train"] == [("new", "dog"), ("old", "bird"), ("old", "bird")]
    assert "1 images without labels are left out" in " ".join(data.notes)


def test_a_folder_gives_its_share_beside_one_that_has_its_own_split(tmp_path):
    folder(tmp_path / "a" / "train", "voc", numbered("t", 4))
    folder(tmp_path / "a" / "val", "voc", {"v": [CAT]})
    alone = stems(loaded(folder(tmp_path / "b", "voc", numbered("b", 10))), "val")
    assert stems(loaded(tmp_path / "a", tmp_path / "b"), "val") == {"v", *alone}
    assert stems(loaded(tmp_path), "val") == {"v", *alone}
    assert stems(loaded(tmp_path / "a" / "train", tmp_path / "a" / "val"), "val") == {"v"}


def test_classes_are_chosen_and_merged_over_all_folders(tmp_path):
    a = folder(tmp_path / "a", "voc", numbered("a", 2, [BIRD]))
    b = folder(tmp_path / "b", "yolo", numbered("b", 2, [CAT, DOG]))
    data = loaded(a, b, merge={"pet": ["bird", "cat"]}, classes=["dog", "pet"])
    assert [r.truth.labels.tolist() for r in data.splits["train"]] == [[1], [1, 0]]
    data = loaded(a, b, classes=["dog"])
    assert [r.truth.labels.tolist() for r in data.splits["train"]] == [[], [0]]
    with pytest.raises(UserError, match=r"no class birds\. Did you mean bird"):
        loaded(a, b, classes=["birds"])


def test_class_folders_are_joined(tmp_path):
    for name in ("a/cat/1", "a/cat/2", "a/dog/3", "a/dog/4", "b/bee/5", "b/bee/6"):
        image(tmp_path / f"{name}.png")
    data = loaded(tmp_path / "a", tmp_path / "b", task="classify")
    for records in data.splits.values():
        named = [(r.path.parent.name, data.classes[r.truth.labels[0]]) for r in records]
        assert named == [("cat", "cat"), ("dog", "dog"), ("bee", "bee")]


def test_folders_that_cannot_be_joined(tmp_path):
    a = folder(tmp_path / "a", "voc", numbered("a", 2))
    b = folder(tmp_path / "b", "yolo", numbered("b", 2))
    with pytest.raises(UserError, match="already holds"):
        loaded(a, tmp_path)
    with pytest.raises(UserError, match="gone is not a folder"):
        loaded(a, tmp_path / "gone")
    with pytest.raises(UserError, match=r"data\.val names a split's files"):
        loaded(a, b, val={"images": "x"})
    (b / "classes.txt").unlink()
    with pytest.raises(UserError, match=r"only numbers.*Add a classes\.txt"):
        loaded(a, b)


@pytest.fixture
def held_out(monkeypatch):
    """The names that are held out of images with these labels, which need no files."""
    monkeypatch.setattr(ImageKey, "of", lambda record: ImageKey("", str(record.path)))

    def choose(labels, history=()):
        truths = {name: SimpleNamespace(labels=np.array(own)) for name, own in labels.items()}
        records = [Record(Path(name), 1, 1, truth) for name, truth in truths.items()]
        data = DetectionData("", list("abcdef"), {"train": records})
        keys = {s: [ImageKey("", n) for n in history if history[n] == s] for s in ("train", "val")}
        splitting.Splitter(data, SplitRecord(keys), same_run=False).hold_out(0.2)
        return {str(record.path) for record in data.splits["val"]}

    return choose


def test_new_images_move_no_old_one_into_val(held_out):
    labels = {f"{index}.jpg": [index % 5] for index in range(300)}
    trained = set()
    for count in range(20, 301, 8):
        now = dict(list(labels.items())[:count])
        val = held_out(now)
        assert val.isdisjoint(trained)
        assert {labels[name][0] for name in val} == set(range(5))
        trained = now.keys() - val
    assert 45 <= len(val) <= 75


def test_a_rare_class_is_in_both_splits_and_a_single_image_is_trained_on(held_out):
    common = {f"{index}.jpg": [0] for index in range(20)}
    for index in range(30):
        pair, single = {f"a{index}.jpg": [1], f"b{index}.jpg": [0, 1]}, {f"c{index}.jpg": [2]}
        val = held_out(common | pair | single)
        assert (len(val & pair.keys()), val & single.keys()) == (1, set())


def test_images_that_differ_only_in_their_folders_are_shared_out(held_out):
    assert 10 <= len(held_out({f"scene{index}/left.jpg": [0] for index in range(100)})) <= 30


def test_a_new_label_moves_no_image_that_the_weights_were_trained_on(held_out):
    labels = {f"{index}.jpg": [0] for index in range(20)}
    val = held_out(labels)
    history = {name: "val" if name in val else "train" for name in labels}
    labels |= {name: [0, 1] for name in sorted(labels.keys() - val)[:3]}
    assert len(held_out(labels) - val) == 1
    assert held_out(labels, history) == val
