"""An exported file resizes and tiles as `predict` does, within TensorRT's documented limits."""

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import fusedet
from fusedet import ops
from fusedet.data.shapes import Shapes
from fusedet.deploy.export.any_size import AnySize, Results, Views, suppressed
from fusedet.deploy.export.module import ExportModule
from fusedet.deploy.exported_model import format_module
from fusedet.deploy.runtime import above
from fusedet.detection import Detections
from fusedet.detection.boxes import iou
from tests.deploy.checkpoints import TRAINED, edited

TILED = {"tile": True, "tile_size": [128, 128]}
# Those of TensorRT's table of supported ONNX operators that the files may use.
TENSORRT_OPERATORS = """
    Abs Add And ArgMax Cast Ceil Clip Concat Constant ConstantOfShape Conv DequantizeLinear Div
    Equal Erf Exp Expand Floor Gather GatherElements GatherND Gemm Greater GreaterOrEqual Identity
    LayerNormalization Less LessOrEqual MatMul Max MaxPool Min Mod Mul Neg NonMaxSuppression Not Or
    Pad QuantizeLinear Range Reciprocal ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize
    Scan ScatterElements ScatterND Shape Sigmoid Sign Slice Softmax Split Squeeze Sub Tile TopK
    Transpose Unsqueeze Where
"""


def untraced(detector, nms=True):
    """What a file computes."""
    framing, postprocess = detector.framing, detector.model.postprocess
    network = ExportModule(detector, suppressed if nms else None)
    module = AnySize(Views(framing), network, Results(framing, postprocess, suppressed))
    return torch.no_grad()(ops.backend("reference")(module.forward))


def photo(height, width):
    paths = sorted(Shapes(train=9, val=6, test=5).folder().glob("train/*.png"))
    cells = [np.asarray(Image.open(path)) for path in paths]
    return np.vstack([np.hstack(cells[row::3]) for row in range(3)])[:height, :width].copy()


def assert_as_predict(run, detector, size):
    pixels = photo(*size)
    outputs = run(torch.tensor(pixels).permute(2, 0, 1)[None].contiguous() / 255)
    # Tiles are merged at the file's own threshold.
    expected = above(detector.predict(pixels, 0.01), 0.1)
    found = above(Detections(*(column[0] for column in outputs)), 0.1)
    assert len(expected.scores)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", [(64, 64), (40, 150), (128, 99)])
@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
def test_it_resizes_as_predict_does(tmp_path, resize, size):
    detector = fusedet.load(edited(tmp_path / "a.ckpt", resize=resize), "cpu")
    assert_as_predict(untraced(detector), detector, size)


@pytest.mark.parametrize("size", [(140, 150), (70, 384), (300, 333)])
def test_it_tiles_as_predict_does(tmp_path, size):
    detector = fusedet.load(edited(tmp_path / "a.ckpt", **TILED), "cpu")
    assert_as_predict(untraced(detector), detector, size)


def test_without_nms_every_tiles_anchors_are_in_the_images_pixels(tmp_path):
    detector, pixels = fusedet.load(edited(tmp_path / "a.ckpt", **TILED), "cpu"), photo(128, 224)
    boxes, scores = untraced(detector, nms=False)(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)
    half, right = boxes.shape[1] // 2, detector.predict(pixels[:, 96:], 0.01)
    best = half + scores[0, half:].amax(dim=1).argmax()
    torch.testing.assert_close(boxes[0, best], right.boxes[0] + torch.tensor([96, 0, 96, 0]))


def assert_within_tensorrts_limits(graph):
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    assert not {str(value.dtype) for value in values.values()} & {"uint8", "float64"}
    assert {node.op_type for node in graph.node} <= set(TENSORRT_OPERATORS.split())
    for node in graph.node:
        keys = {key.name: onnx.helper.get_attribute_value(key) for key in node.attribute}
        assert keys.get("to") not in (onnx.TensorProto.DOUBLE, onnx.TensorProto.UINT8)
        assert not keys.get("antialias")
        if node.op_type == "Scan":
            assert_within_tensorrts_limits(keys["body"])
        elif node.op_type == "TopK":
            assert values[node.input[1]] <= 3840
        elif node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            assert values[node.input[2]].dtype == np.int8
            assert not values[node.input[2]].any()


@pytest.mark.slow
@pytest.mark.parametrize("format_", ["onnx", "pt2"])
@pytest.mark.parametrize("data", [{}, TILED], ids=["whole", "tiled"])
def test_a_file_takes_any_size(tmp_path, format_, data):
    ckpt = edited(tmp_path / "a.ckpt", **data)
    content = fusedet.export(ckpt, format_, tmp_path / "out").read_bytes()
    for size in [(64, 64), (128, 99), *[(300, 333)] * bool(data)]:
        assert_as_predict(format_module(format_).runner(content), fusedet.load(ckpt, "cpu"), size)
    if format_ == "onnx":
        assert_within_tensorrts_limits(onnx.load_from_string(content).graph)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format_", "precision"), [("onnx", "int8"), ("onnx", "float16"), ("pt2", "float16")]
)
def test_lower_precisions_find_the_same_objects(tmp_path, format_, precision):
    path = fusedet.export(TRAINED, format_, tmp_path / "out", precision=precision)
    exported, pixels = fusedet.load(path), photo(128, 128)
    expected, found = (
        fusedet.load(TRAINED, "cpu").predict(pixels, 0.15),
        exported.predict(pixels, 0.1),
    )
    assert exported.model.metadata["precision"] == precision
    assert expected
    assert (iou(expected.boxes[:, None], found.boxes).amax(dim=1) > 0.8).all()
    if format_ == "onnx":
        graph = onnx.load(path).graph
        assert_within_tensorrts_limits(graph)
        kinds = {onnx.numpy_helper.to_array(t).dtype.name for t in graph.initializer if t.dims[3:]}
        assert precision in kinds


@pytest.mark.slow
def test_caps_beyond_tensorrts_topk_are_split(tmp_path):
    caps = {
        "model.postprocess.max_detections": 5000,
        "model.postprocess.candidates_per_class": 4000,
    }
    settings = caps | {"data.image_size": 256, "any_size": False}
    path = fusedet.export(TRAINED, "onnx", tmp_path / "out", overrides=settings)
    assert_within_tensorrts_limits(graph := onnx.load(path).graph)
    assert graph.output[0].type.tensor_type.shape.dim[1].dim_value == 5000
