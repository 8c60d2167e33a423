"""A model of fusedet 0.2 finds its data as it was. The expected values are that version's."""

import shutil
from types import SimpleNamespace

import pytest

from fusedet.data.config import DataConfig
from fusedet.data.reading.dataset import load_data
from tests.data.files import CAT, image, voc_xml, write
from tests.data.test_cases import CASES


def stems(root, **model):
    config = DataConfig(kind="folder", root=str(root), image_size=64, batch_size=1)
    data = load_data(config, ["val"], "detect", **model)
    return data.digest(), {s: "".join(r.path.stem for r in data.splits[s]) for s in data.splits}


def model_of(digest, root="/moved"):
    data = {"root": str(root), "val_fraction": 0.2}
    return SimpleNamespace(data_digest=digest, config={"data": data}, split_history={}, path=CASES)


@pytest.fixture
def root(tmp_path):
    for name in ("train/a", "train/b", "train/c", "eval/d", "eval/e", "crash_test/f"):
        write(image(tmp_path / f"{name}.jpg").with_suffix(".xml"), voc_xml([CAT]))
    write(tmp_path / "train" / "b.xml", voc_xml([("cat", (7, 7, 7, 20))]))
    write(cut := tmp_path / "train" / "c.jpg", cut.read_bytes()[:-2])
    return tmp_path


EARLY = ("21ec56717c7f13ad", {"train": "dab", "val": "e", "test": "f"})


@pytest.mark.parametrize("use", ["resumed", "trained_on"])
def test_each_model_keeps_the_split_of_its_version(root, use):
    assert stems(root, **{use: model_of(EARLY[0])}) == EARLY
    today = stems(root)
    assert today[1] == {"train": "ac", "val": "de", "test": "f"}
    assert stems(root, **{use: model_of(today[0], root)}) == today


def test_other_data_is_read_by_todays_rules(root):
    assert stems(root, trained_on=model_of("0" * 16)) == stems(root)


@pytest.mark.parametrize(
    ("case", "digest"),
    [
        ("yolo_with_ultralytics_runs", "9caa07da7ab244c3"),
        ("labelimg_mixed_xml_and_txt", "354af9dbb179b378"),
    ],
)
def test_a_resumed_run_keeps_its_images_and_hears_of_a_change(tmp_path, caplog, case, digest):
    root = shutil.copytree(CASES / case, tmp_path / "data")
    assert stems(root, resumed=model_of(digest, root))[0] == digest
    assert "does not give the images" not in caplog.text
    image(next(root.rglob("a.jpg")).with_stem("new"))
    stems(root, resumed=model_of(digest, root))
    assert "does not give the images that the run was started on" in caplog.text
