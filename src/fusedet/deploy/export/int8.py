"""Quantising an ONNX file's network with ONNX Runtime's tools. This needs the extra `onnx`."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization
from torch import Tensor

_LAYERS = ("Conv", "Gemm")
# Those between the convolutions, which would otherwise go to float32 and back.
_OPERATORS = [*_LAYERS, "Add", "Relu", "Clip", "MaxPool", "Concat", "Resize"]


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, images: Iterable[Tensor]) -> None:
        self._feeds = ({"images": image.contiguous().numpy()} for image in images)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def quantise(content: bytes, images: Iterable[Tensor]) -> bytes:
    """Quantise an exported model, with the ranges that it shows on batches of its input.

    The last layers, box decoding and NMS stay in float32, since 256 levels are too few for
    coordinates and for the order of scores.
    """
    with tempfile.TemporaryDirectory() as scratch, _root_logger_muted():
        plain, folded, result = (Path(scratch, f"{n}.onnx") for n in ("plain", "folded", "int8"))
        plain.write_bytes(content)
        # It folds the norms that follow a shared convolution, which the exporter leaves.
        quantization.quant_pre_process(plain, folded, skip_symbolic_shape=True)
        quantization.quantize_static(
            folded,
            result,
            _Calibration(images),
            op_types_to_quantize=_OPERATORS,
            nodes_to_quantize=_inner_nodes(onnx.load(folded).graph),
            per_channel=True,
            reduce_range=True,  # Without VNNI, x86 sums pairs of products in 16 bits.
            activation_type=quantization.QuantType.QUInt8,
        )
        model = onnx.load(result)
    # The tools list every domain that they know, and other runtimes may refuse those.
    domains = {node.domain for node in model.graph.node}
    opsets = [opset for opset in model.opset_import if opset.domain in domains]
    del model.opset_import[:]
    model.opset_import.extend(opsets)
    stated = {prop.key: prop.value for prop in onnx.load_from_string(content).metadata_props}
    onnx.helper.set_model_props(model, stated | {"precision": '"int8"'})
    onnx.checker.check_model(model)
    quantised: bytes = model.SerializeToString()
    return quantised


def _inner_nodes(graph: onnx.GraphProto) -> list[str]:
    """The names of the nodes that some later layer depends on."""
    needed: set[str] = set()
    names = []
    for node in reversed(graph.node):
        if is_inner := not needed.isdisjoint(node.output):
            names.append(node.name)
        if is_inner or node.op_type in _LAYERS:
            needed.update(node.input)
    return names


@contextmanager
def _root_logger_muted() -> Iterator[None]:
    """The tools log advice to the root logger, and would give it a handler for good."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
