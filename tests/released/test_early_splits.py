"""A model of fusedet 0.2 finds its data as it was. The expected values are that version's."""

import os
import shutil

import pytest

from fusedet.checkpoints.reader import checkpoint_from
from fusedet.data import read_folder
from fusedet.data.config import DataConfig
from fusedet.data.dataset import load_data
from tests.data.files import CAT, image, voc_xml, write
from tests.data.test_cases import CASES
from tests.data.test_more_data import folder, numbered

EARLY_DIGEST, EARLY_SPLITS = "21ec56717c7f13ad", {"train": "dab", "val": "e", "test": "f"}
TODAYS_SPLITS = {"train": "ac", "val": "de", "test": "f"}


def loaded(root, **model):
    config = DataConfig(kind="folder", root=str(root), image_size=64, batch_size=1)
    return load_data(config, ["val"], "detect", **model)


def stems(root, **model):
    splits = loaded(root, **model).splits
    return {split: "".join(record.path.stem for record in splits[split]) for split in splits}


def model_of(digest, root="/moved", path=CASES, **entries):
    config = {"data": {"root": str(root), "val_fraction": 0.2}, "model": {}}
    section = {"format_version": 2, "config": config, "data_digest": digest, "classes": []}
    section |= {"metrics": {}, "finished_epochs": 1} | entries
    return checkpoint_from(path, {"fusedet": section, "state_dict": {}})


@pytest.fixture
def root(tmp_path):
    for name in ("train/a", "train/b", "train/c", "eval/d", "eval/e", "crash_test/f"):
        write(image(tmp_path / f"{name}.jpg").with_suffix(".xml"), voc_xml([CAT]))
    write(tmp_path / "train" / "b.xml", voc_xml([("cat", (7, 7, 7, 20))]))
    write(cut := tmp_path / "train" / "c.jpg", cut.read_bytes()[:-2])
    return tmp_path


@pytest.mark.parametrize("use", ["resumed", "scored"])
def test_each_model_keeps_the_split_of_its_version(root, use):
    assert stems(root, **{use: model_of(EARLY_DIGEST)}) == EARLY_SPLITS
    assert stems(root) == TODAYS_SPLITS
    assert stems(root, **{use: model_of(loaded(root).digest(20), root)}) == TODAYS_SPLITS


@pytest.mark.parametrize("use", ["resumed", "scored"])
def test_once_recorded_the_split_holds_whatever_the_rules_say(root, use):
    record = loaded(root, resumed=model_of(EARLY_DIGEST)).record
    later = model_of(EARLY_DIGEST, root, format_version=3, split=record.packed())
    assert stems(root, **{use: later}) == {"train": "acd", "val": "e", "test": "f"}


def test_other_data_is_read_by_todays_rules(root):
    assert stems(root, scored=model_of("0" * 16)) == TODAYS_SPLITS


@pytest.mark.parametrize(
    ("case", "digest"),
    [
        ("yolo_with_ultralytics_runs", "9caa07da7ab244c3"),
        ("labelimg_mixed_xml_and_txt", "354af9dbb179b378"),
    ],
)
def test_a_resumed_run_keeps_its_images_and_hears_of_a_change(tmp_path, caplog, case, digest):
    root = shutil.copytree(CASES / case, tmp_path / "data")
    assert loaded(root, resumed=model_of(digest, root)).digest() == digest
    assert "does not give the images" not in caplog.text
    image(next(root.rglob("a.jpg")).with_stem("new"))
    loaded(root, resumed=model_of(digest, root))
    assert "does not give the images that the run was started on" in caplog.text


def test_its_held_out_images_stay_when_it_is_resumed_or_fine_tuned(tmp_path):
    def val(**model):
        return {record.path.stem for record in loaded(root, **model).splits["val"]}

    root, released = folder(tmp_path / "old", "voc", numbered("", 20)), {"6", "0", "8", "18"}
    run = model_of(read_folder(root).digest(), root, write(tmp_path / "best.ckpt", ""))
    assert val() != released
    assert val(resumed=run) == val(scored=run) == val(learns_from=[run]) == released
    folder(root, "voc", numbered("new", 8))
    for file in root.glob("new*"):
        os.utime(file, (0, run.path.stat().st_mtime + 60))
    assert {stem for stem in val(learns_from=[run]) if stem.isdigit()} == released
