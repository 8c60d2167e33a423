"""`fusedet export precision=int8`."""

import json
import logging
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import fusedet as api
from fusedet.data.images import read_image
from fusedet.data.loading.render import denormalized
from fusedet.data.shapes import Shapes
from fusedet.detection.boxes import iou
from tests.cli.conftest import fusedet
from tests.deploy.checkpoints import TINY_CLASSIFIER, TRAINED, edited, untrained

SHAPES = {"data.shapes.train": 16, "data.shapes.val": 32}


def report():
    return json.loads(Path("out/int8.json").read_text())


def test_the_file_is_int8_and_scores_what_the_table_says(capsys):
    handlers, keys = list(logging.root.handlers), (f"+{k}={v}" for k, v in SHAPES.items())
    fusedet("export", f"ckpt={TRAINED}", "precision=int8", *keys, "run_dir=out")
    figures, printed = report(), capsys.readouterr().out
    plain, small = figures["float32"], figures["int8"]
    assert plain["map"] == pytest.approx(api.evaluate(TRAINED, overrides=SHAPES)["map"], abs=1e-3)
    assert small["map"] == api.evaluate("out/model.onnx", "shapes", overrides=SHAPES)["map"]
    assert small["map"] >= plain["map"] - 0.01
    assert small["bytes"] == Path("out/model.onnx").stat().st_size < plain["bytes"]
    assert all(f"{row['map']:.3f}" in printed and row["ms"] > 0 for row in (plain, small))
    assert logging.root.handlers == handlers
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


@pytest.mark.slow
def test_ssd_resnet_plus_has_under_a_third_of_the_size():
    ckpt = untrained("a.ckpt", "model=ssd_resnet_plus", size=(96, 96))
    api.export(ckpt, run_dir="out", precision="int8", overrides={"calibration_images": 4})
    assert 3 * report()["int8"]["bytes"] < report()["float32"]["bytes"]


@pytest.mark.slow
def test_a_classifier():
    api.export(untrained("a.ckpt", *TINY_CLASSIFIER), run_dir="out", precision="int8")
    assert report()["int8"].keys() == {"top1", "bytes", "ms"}


def test_mistakes_stop_it_before_any_work(refused):
    arguments = ("export", f"ckpt={TRAINED}", "precision=int8")
    refused("precision=int8 is for ONNX", *arguments, "format=pt2")
    refused("calibration_images=0", *arguments, "calibration_images=0")
    refused("it must be 'float32' or 'int8'", *arguments, "precision=fp16")
    moved = edited("a.ckpt", kind="folder", root="/gone")
    refused("calibrates on train .* data=PATH .*/gone", *arguments, f"ckpt={moved}")
