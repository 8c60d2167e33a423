"""`fusedet export precision=int8`."""

import itertools
import json
import logging
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import fusedet as api
from fusedet.commands import quantising
from fusedet.data.images import read_image
from fusedet.data.loading.render import denormalized
from fusedet.data.shapes import Shapes
from fusedet.detection.boxes import iou
from tests.cli.conftest import fusedet
from tests.configs import TINY
from tests.deploy.checkpoints import TINY_CLASSIFIER, TRAINED, edited, untrained

SHAPES = {"data.shapes.train": 16, "data.shapes.val": 32}


def report():
    return json.loads(Path("out/int8.json").read_text())


@pytest.mark.slow
def test_the_file_is_int8_and_scores_what_the_table_says(capsys):
    handlers, keys = list(logging.root.handlers), (f"+{k}={v}" for k, v in SHAPES.items())
    fusedet("export", f"ckpt={TRAINED}", "precision=int8", "any_size=false", *keys, "run_dir=out")
    figures, printed = report(), capsys.readouterr().out
    plain, small = figures["float32"], figures["int8"]
    assert plain["map"] == pytest.approx(api.evaluate(TRAINED, overrides=SHAPES)["map"], abs=1e-3)
    assert small["map"] == api.evaluate("out/model.onnx", "shapes", overrides=SHAPES)["map"]
    assert small["map"] >= plain["map"] - 0.01
    assert small["bytes"] == Path("out/model.onnx").stat().st_size < plain["bytes"]
    assert all(f"{row['map']:.3f}" in printed and row["ms"] > 0 for row in (plain, small))
    assert logging.root.handlers == handlers
    assert (figures["layers"], figures["kept_in_float"]) == ({"int8": 8, "float32": 0}, [])
    assert "8 of 8 layers are in int8. The loss on val is" in printed
    graph = onnx.load("out/model.onnx").graph
    assert any(tensor.data_type == onnx.TensorProto.INT8 for tensor in graph.initializer)
    assert api.load("out/model.onnx").model.metadata == json.loads(
        Path("out/metadata.json").read_text()
    )

    openvino = pytest.importorskip("openvino")
    detector = api.load("out/model.onnx")
    path = next(Shapes(train=9, val=6, test=5).folder().glob("val/*.png"))
    images = detector.rendered([read_image(path, detector.framing.size)])
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.compile_model("out/model.onnx", "CPU", settings)
    boxes, _, labels = compiled(np.ascontiguousarray(denormalized(images))).to_tuple()
    (expected,) = detector.model.infer(images, 0.15)
    same = iou(expected.boxes[:, None], torch.tensor(boxes[0])) > 0.9
    assert len(expected.labels)
    assert (same & (expected.labels[:, None] == torch.tensor(labels[0]))).any(dim=1).all()


def with_one_loud_channel(path, block):
    """The trained model's function, with one channel inside a block that dwarfs the others."""
    content = torch.load(TRAINED)
    for prefix in ("model", "average"):
        own = {
            key: content["state_dict"][f"{prefix}.{block}.{key}"]
            for key in ("bn1.weight", "bn1.bias", "conv2.weight")
        }
        own["bn1.weight"][0] *= 1024
        own["bn1.bias"][0] *= 1024
        own["conv2.weight"][:, 0] /= 1024
    torch.save(content, path)
    return path


@pytest.mark.slow
def test_the_layers_that_cause_a_loss_stay_in_float(capsys):
    block, keys = "backbone.layer2.0", (f"+{k}={v}" for k, v in SHAPES.items())
    ckpt = with_one_loud_channel("a.ckpt", block)
    fusedet("export", f"ckpt={ckpt}", "precision=int8", *keys, "run_dir=out")
    figures, printed = report(), capsys.readouterr().out
    assert figures["steps"][0]["float_layers"] == 0
    assert figures["steps"][0]["loss"]["map50"] > 0.05
    written = api.evaluate("out/model.onnx", "shapes", overrides=SHAPES)
    for key in ("map", "map50"):
        assert figures["loss"][key] == figures["float32"][key] - written[key] <= 0.02
    kept = figures["kept_in_float"]
    assert {f"{block}.conv1", f"{block}.conv2"} <= set(kept)
    assert figures["layers"] == {"int8": 8 - len(kept), "float32": len(kept)}
    assert len(kept) <= 3
    graph = onnx.load("out/model.onnx").graph
    floats = {t.name for t in graph.initializer if len(t.dims) == 4 and t.data_type == t.FLOAT}
    outside_head = {name.partition(".")[2] for name in floats if "head" not in name}
    assert outside_head == {f"{name}.weight" for name in kept}
    assert f"{figures['loss']['map50']:z.3f} mAP50, where 0.02 is allowed" in printed
    assert f"Kept in float32: {', '.join(kept)}." in printed


@pytest.mark.slow
@pytest.mark.parametrize("figure", ["map", "map50"])
def test_a_loss_in_either_figure_that_never_ends_leaves_float32(monkeypatch, capsys, figure):
    plain = {"map": 0.5, "map50": 0.5}
    scores = itertools.chain([plain], itertools.repeat(plain | {figure: 0.479}))
    monkeypatch.setattr(quantising, "_scores", lambda *_: next(scores))
    fusedet("export", f"ckpt={TRAINED}", "precision=int8", "calibration_images=4", "run_dir=out")
    figures = report()
    assert figures["layers"] == {"int8": 0, "float32": 8}
    assert figures["loss"] == {"map": 0, "map50": 0}
    assert 2 <= len(figures["steps"]) <= 4
    assert "QuantizeLinear" not in {node.op_type for node in onnx.load("out/model.onnx").graph.node}
    assert "nothing is in int8" in "".join(capsys.readouterr())


@pytest.mark.slow
def test_it_says_when_val_could_show_no_loss(capsys):
    ckpt = untrained("a.ckpt", *(setting for setting in TINY if setting.startswith("model.")))
    keys = (f"+{k}={v}" for k, v in SHAPES.items())
    fusedet("export", f"ckpt={ckpt}", "precision=int8", *keys, "run_dir=out")
    assert report()["float32"]["map50"] <= 0.02
    assert "no loss to int8 could show" in "".join(capsys.readouterr())


@pytest.mark.slow
def test_ssd_resnet_plus_has_under_a_third_of_the_size():
    ckpt = untrained("a.ckpt", "model=ssd_resnet_plus", size=(96, 96))
    api.export(ckpt, run_dir="out", precision="int8", overrides={"calibration_images": 4})
    assert 3 * report()["int8"]["bytes"] < report()["float32"]["bytes"]


@pytest.mark.slow
def test_a_classifier():
    api.export(untrained("a.ckpt", *TINY_CLASSIFIER), run_dir="out", precision="int8")
    assert report()["int8"].keys() == {"top1", "bytes", "ms"}
    assert report()["loss"] == {"top1": report()["float32"]["top1"] - report()["int8"]["top1"]}
    assert report()["loss"]["top1"] <= 0.02


def test_mistakes_stop_it_before_any_work(refused):
    arguments = ("export", f"ckpt={TRAINED}", "precision=int8")
    refused("precision=int8 is for ONNX", *arguments, "format=pt2")
    refused("calibration_images=0", *arguments, "calibration_images=0")
    refused("it must be 'float32', 'float16' or 'int8'", *arguments, "precision=fp16")
    moved = edited("a.ckpt", kind="folder", root="/gone")
    refused("calibrates on train .* data=PATH .*/gone", *arguments, f"ckpt={moved}")
