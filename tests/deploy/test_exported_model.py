import hashlib
import json
import shutil

import pytest
import torch

import fusedet
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.data.config import DataConfig
from fusedet.data.reading.fixed_layouts import read_class_folders
from fusedet.data.split_record import ImageKey
from fusedet.detection import Postprocess
from fusedet.errors import UserError
from tests.cli.conftest import fusedet as shell
from tests.deploy.checkpoints import TINY_CLASSIFIER, TRAINED, untrained

AGNOSTIC = {"model/postprocess": "class_agnostic"}
SHAPES = DataConfig(**read_checkpoint(TRAINED).config["data"]).shapes


@pytest.mark.parametrize(
    ("format_", "settings"),
    [
        ("onnx", {"any_size": False}),
        pytest.param("onnx", {}, marks=pytest.mark.slow),
        pytest.param("pt2", AGNOSTIC, marks=pytest.mark.slow),
        pytest.param("pt2", {"nms": False} | AGNOSTIC, marks=pytest.mark.slow),
        pytest.param("pt2", {}, marks=pytest.mark.slow),
        pytest.param("onnx", AGNOSTIC, marks=pytest.mark.slow),
        pytest.param("onnx", {"nms": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_it_scores_and_predicts_as_its_checkpoint(tmp_path, format_, settings):
    file, folder = (
        fusedet.export(TRAINED, format_, tmp_path / "out", overrides=settings),
        SHAPES.folder(),
    )
    own = {key: value for key, value in settings.items() if key not in ("nms", "any_size")}
    expected = fusedet.evaluate(TRAINED, folder, overrides=own)
    shell(
        "eval",
        f"ckpt={file}",
        "data=folder",
        f"data.root={folder}",
        f"run_dir={tmp_path / 'scored'}",
    )
    metrics = json.loads((tmp_path / "scored" / "metrics.json").read_text())
    assert metrics["ops"] == format_
    assert expected["map"] > 0.02
    assert metrics["coco"] == pytest.approx(expected["coco"], abs=0.002)
    if own:
        assert expected["map"] != pytest.approx(read_checkpoint(TRAINED).metrics["map"], abs=1e-4)
        return
    images = sorted((folder / "val").glob("*.png"))[:3]
    ours, theirs = (fusedet.load(path, "cpu").predict(images, 0.1) for path in (file, TRAINED))
    assert sum(len(found.scores) for found in ours) > 0
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)

    def refused(message, *data, **overrides):
        with pytest.raises(UserError, match=message):
            fusedet.evaluate(file, *data, overrides=overrides)

    refused("names no data. Add data=folder data.root=PATH")
    refused(r"is fixed at \[64, 64\]", folder, **{"data.image_size": 96})
    refused("runs on the CPU alone", folder, **{"trainer.accelerator": "cuda"})
    if settings.get("nms", True):
        refused("model.postprocess is fixed", folder, **{"model.postprocess.nms_iou": 0.9})
        with pytest.raises(UserError, match=r"drops scores up to 0\.01"):
            fusedet.load(file).predict(images, 0.001)


@pytest.mark.slow
def test_a_classifier_holds_out_the_images_that_its_checkpoint_does(tmp_path):
    data = shutil.copytree(SHAPES.folder(as_class_folders=True) / "val", tmp_path / "unsplit")
    content = torch.load(untrained(tmp_path / "a.ckpt", *TINY_CLASSIFIER))
    content["fusedet"]["config"]["data"]["val_fraction"] = 0.5
    records = read_class_folders(data).splits["train"]
    low = [r for r in records if hashlib.sha256(r.path.name.encode()).digest()[0] < 128]
    files = [ImageKey.of(record).file for record in low]
    history = {"train": " ".join(files[:3]), "val": files[3]}  # as format 2 has them
    content["fusedet"]["split_history"] = history
    content["fusedet"]["data_digest"] = read_class_folders(data).digest(20)
    content["fusedet"]["config"]["data"] |= {"kind": "folder", "root": str(data)}
    torch.save(content, tmp_path / "a.ckpt")
    file = fusedet.export(tmp_path / "a.ckpt", "pt2", tmp_path / "out")
    ours, theirs = (
        fusedet.evaluate(path, data)["per_class"] for path in (file, tmp_path / "a.ckpt")
    )
    assert ours == theirs
    moved = shutil.copytree(data, tmp_path / "moved")
    assert fusedet.evaluate(file, moved)["per_class"] == ours
    next(data.glob("*/*")).unlink()  # Now only its place tells that it is the same data.
    assert (
        fusedet.evaluate(file, data)["top1"] == fusedet.evaluate(tmp_path / "a.ckpt", data)["top1"]
    )
    assert sum(row["images"] for row in ours.values()) == len(low) - 3


@pytest.mark.parametrize("name", ["a.onnx", "a.PT2"])
def test_a_file_that_is_none_of_ours(tmp_path, name):
    with pytest.raises(UserError, match="is not a file"):
        fusedet.load(tmp_path / name)
    (tmp_path / name).write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"cannot be read as .* Copy or export it again"):
        fusedet.load(tmp_path / name)
    with pytest.raises(UserError, match="is exported already"):
        fusedet.export(tmp_path / name)


class Broken(Postprocess):
    def suppress(self, boxes, scores, nms):
        return scores.no_such_method()


def test_a_bug_in_a_part_is_not_called_the_exporters_refusal(tmp_path):
    own = {"model.postprocess._target_": f"{__name__}.Broken"}
    with pytest.raises(AttributeError, match="no_such_method"):
        fusedet.export(TRAINED, "pt2", tmp_path, overrides=own)


def test_someone_elses_program(tmp_path):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), tmp_path / "a.pt2")
    with pytest.raises(UserError, match="lacks fusedet's metadata"):
        fusedet.load(tmp_path / "a.pt2")
