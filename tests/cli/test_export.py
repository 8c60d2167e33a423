import json
import re
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import ExifTags, Image

from fusedet import load
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.data.images import read_image
from fusedet.data.loading.render import IMAGENET_MEAN, IMAGENET_STD
from fusedet.deploy.export import pt2_file
from fusedet.deploy.export.module import ExportModule, metadata_of
from fusedet.detection.boxes import to_xywh
from tests.cli.conftest import fusedet, metrics_of
from tests.cli.test_eval import evaluate, shapes_folder
from tests.cli.test_predict import read
from tests.deploy.checkpoints import TINY_CLASSIFIER, TRAINED, edited, untrained
from tests.deploy.test_any_size import untraced
from tests.programs import REPOSITORY, run, run_python

BLOCKS = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs" / "export.md").read_text(), re.S)
OPEN_ONNX, OPEN_PT2, DETECT = BLOCKS


def run_without(packages, *lines, cwd):
    """What the lines' `result` is in a fresh process that cannot import the packages."""
    start = f"import sys; sys.modules.update(dict.fromkeys({packages}))"
    code = "\n".join([start, *lines, "print(json.dumps(result))"])
    return json.loads(run_python(code, cwd=cwd).stdout.splitlines()[-1])


def assert_near_the_best(found, detector, path):
    boxes, scores, labels = detector.predict(path, 0.01)
    assert found[0] == detector.classes[labels[0]]
    assert found[1] == pytest.approx(float(scores[0]), abs=0.01)
    assert found[2] == pytest.approx(boxes[0].tolist(), abs=0.5)


@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
@pytest.mark.parametrize("onnx", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_manuals_lines_agree_with_predict_on_real_photos(tmp_path, shared_data, resize, onnx):
    ckpt = edited(tmp_path / "best.ckpt", resize=resize)
    detector, scope = load(ckpt, "cpu"), {}
    if onnx:
        fusedet("export", f"ckpt={ckpt}", "run_dir=.out")
        exec(OPEN_ONNX.replace("model.onnx", ".out/model.onnx"), scope)
    else:  # An export takes long.
        scope["meta"] = metadata_of(detector, ExportModule(detector, None))
        module = untraced(detector)
        scope["run"] = lambda images: [column.numpy() for column in module(torch.tensor(images))]
    exec(DETECT.removesuffix('print(detect("photo.jpg"))\n'), scope)
    paths = [min(shared_data.glob(f"{name}/**/*.jpg")) for name in ("chess_sample", "aquarium")]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(paths[0]).crop((0, 300, 2048, 700)).save("sideways.jpg", exif=exif)
    Image.open(paths[1]).resize((50, 150)).save("small.png")
    for path in (*paths, "sideways.jpg", "small.png"):
        boxes, scores, _ = detector.predict(Image.open(path), 0.1)
        found = scope["detect"](path, 0.05)[: len(scores)]
        assert [score for _, score, _ in found] == pytest.approx(scores.tolist(), abs=0.002)
        assert found[0][2] == pytest.approx(boxes[0].tolist(), abs=0.5)


@pytest.mark.slow
def test_onnxruntime_alone_gives_the_checkpoints_map(tmp_path, trained, capsys):
    fusedet("export", f"ckpt={trained}", "split=val", "run_dir=out")
    assert "agrees with the checkpoint at batch sizes 1 and 3, in" in capsys.readouterr().out
    folder = shapes_folder(trained) / "val"
    labels = read(folder, "annotations")
    detector, out = load(trained, "cpu"), tmp_path / "out"
    paths = [folder / entry["file_name"] for entry in labels["images"]]
    normalised = detector.rendered([read_image(path) for path in paths]).numpy()
    mean, std = (np.float32(values)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))
    np.save(out / "batch.npy", np.ascontiguousarray(normalised * std + mean))
    shutil.copy(paths[0], out / "photo.jpg")
    last = "result = meta, detect('photo.jpg', 0), [o.tolist() for o in run(np.load('batch.npy'))]"
    meta, found, outputs = run_without(["fusedet", "torch"], OPEN_ONNX, DETECT, last, cwd=out)
    assert meta == read(out, "metadata")
    assert_near_the_best(found[0], detector, paths[0])
    ids = {category["name"]: category["id"] for category in labels["categories"]}
    results = [
        {
            "image_id": entry["id"],
            "category_id": ids[meta["classes"][label]],
            "bbox": [value * entry["width"] / meta["image_size"][1] for value in to_xywh(box)],
            "score": score,
        }
        for entry, *columns in zip(labels["images"], *outputs, strict=True)
        for box, score, label in zip(*columns, strict=True)
        if label >= 0
    ]
    (tmp_path / "found.json").write_text(json.dumps(results))
    files = ("predictions=found.json", f"annotations={folder / 'annotations.json'}")
    scored, expected = evaluate(tmp_path / "scored", *files)["map"], metrics_of(trained)["map"]
    assert expected > 0.1
    assert scored == pytest.approx(expected, abs=0.002)
    assert str(REPOSITORY).encode() not in (tmp_path / "out" / "model.onnx").read_bytes()


@pytest.mark.slow
def test_torch_alone_runs_a_letterboxed_pt2_at_any_batch_size(tmp_path, trained):
    names, source = ["größe", "$x$", "[b]"], read_checkpoint(trained).path
    ckpt = edited(tmp_path / "best.ckpt", names, source, resize="letterbox")
    fusedet("export", f"ckpt={ckpt}", "format=pt2", "run_dir=out")
    photo = Image.open(min(shapes_folder(trained).glob("val/*.png")))
    photo.crop((0, 16, 128, 112)).save("photo.jpg")
    shutil.move("out/model.pt2", tmp_path)
    sizes = "[run(np.zeros((n, 3, 64, 64), np.float32))[0].shape for n in (1, 2, 7)]"
    lines = (OPEN_PT2, DETECT, f"result = meta['classes'], {sizes}, detect('photo.jpg', 0)[0]")
    classes, shapes, best = run_without(["fusedet", "torchvision"], *lines, cwd=tmp_path)
    assert classes == names
    assert shapes == [[n, 200, 4] for n in (1, 2, 7)]
    assert_near_the_best(best, load(ckpt, "cpu"), "photo.jpg")


@pytest.mark.slow
def test_without_nms_and_at_another_size(tmp_path):
    settings = ("nms=false", "any_size=false", "data.image_size=[72,96]")
    fusedet("export", f"ckpt={TRAINED}", *settings, "run_dir=out")
    session = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx")
    anchors = len(load(TRAINED, "cpu").model(torch.zeros(1, 3, 72, 96)).anchors)
    assert {end.name: end.shape for end in session.get_inputs() + session.get_outputs()} == {
        "images": ["batch", 3, 72, 96],
        "boxes": ["batch", anchors, 4],
        "scores": ["batch", anchors, 3],
    }


@pytest.mark.slow
def test_a_classifier_gives_probabilities(tmp_path):
    ckpt = untrained(tmp_path / "a.ckpt", *TINY_CLASSIFIER)
    fusedet("export", f"ckpt={ckpt}", "format=pt2", "run_dir=out")
    images = torch.randint(256, (5, 3, 50, 81)) / 255
    (scores,) = pt2_file.runner((tmp_path / "out" / "model.pt2").read_bytes())(images)
    for row, expected in zip(scores, load(ckpt, "cpu").predict(images), strict=True):
        torch.testing.assert_close(row[expected.labels], expected.scores)


@pytest.mark.slow
def test_exporting_needs_no_compiler(tmp_path):
    environment = {"CXX": "false", "FUSEDET_CACHE": tmp_path / "cache"}
    done = run(
        sys.executable,
        "-m",
        "fusedet",
        "export",
        f"ckpt={TRAINED}",
        "run_dir=out",
        cwd=tmp_path,
        **environment,
    )
    assert (tmp_path / "out" / "model.onnx").is_file()
    assert "compil" not in (done.stdout + done.stderr).replace(str(tmp_path), "")


def test_a_model_that_differs_is_not_written(refused, monkeypatch):
    forward = ExportModule.forward
    monkeypatch.setattr(ExportModule, "forward", lambda self, x: forward(self, x.flip(0)))
    arguments = ("export", f"ckpt={TRAINED}", "format=pt2", "nms=false")
    refused("differs from the checkpoint: at batch size 3", *arguments)


def test_a_model_that_cannot_be_traced(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ExportModule, "forward", lambda self, x: (x if x.sum() > 0 else -x,))
    with pytest.raises(SystemExit):
        fusedet("export", f"ckpt={TRAINED}", "format=pt2")
    assert "Error: The model cannot be exported as pt2: " in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_onnxs_packages_are_named_when_they_are_missing(refused, monkeypatch):
    monkeypatch.delitem(sys.modules, "fusedet.deploy.export.onnx_file", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    refused(r"needs the package onnx\. Run: pip install '\.\[onnx\]'", "export", f"ckpt={TRAINED}")


def test_an_unknown_format(refused):
    refused("format='tflite': it must be 'onnx' or 'pt2'", "export", "format=tflite")
