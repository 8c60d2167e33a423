"""The ONNX file. Importing this needs the extra `onnx`."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import onnx
import onnxruntime
import torch
from onnxscript import opset18 as op
from torch import Tensor

from fusedet.deploy.export.module import ExportModule
from fusedet.detection.postprocess import stable_topk

OPSET = 18


# Only ever traced: it holds the place of ONNX's own operator, and has a shape that is known.
torch.library.define(
    "fusedet_onnx::survivors", "(Tensor boxes, Tensor scores, float nms_iou) -> Tensor"
)
torch.library.register_fake(
    "fusedet_onnx::survivors", lambda boxes, scores, nms_iou: torch.empty_like(scores)
)
survivors = torch.ops.fusedet_onnx.survivors.default


def _survivors_in_onnx(boxes: Any, scores: Any, nms_iou: float) -> Any:
    constant: Any = op.Constant
    selected = op.NonMaxSuppression(
        boxes,
        op.Unsqueeze(scores, constant(value_ints=[1])),
        op.Shape(scores, start=1),
        constant(value_floats=[nms_iou]),
        constant(value_floats=[0.0]),
    )
    # Its rows are (group, class, box), and each group has one class.
    places = op.Gather(selected, constant(value_ints=[0, 2]), axis=1)
    zeros: Any = op.ConstantOfShape(op.Shape(scores))
    return op.ScatterND(zeros, places, op.GatherND(scores, places))


def serialise(module: ExportModule, metadata: Mapping[str, Any]) -> bytes:
    with stable_topk():  # which keeps float64 out of the file
        traced = module.traced()
    program = torch.onnx.export(
        traced,
        input_names=["images"],
        output_names=module.outputs,
        dynamic_shapes=({0: "batch"},),
        opset_version=OPSET,
        custom_translation_table={survivors: _survivors_in_onnx},
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, which name this machine's folders
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    onnx.checker.check_model(model)
    content: bytes = model.SerializeToString()
    return content


def read(content: bytes) -> tuple[Callable[[Tensor], Sequence[Tensor]], dict[str, Any]]:
    """The model as a function on onnxruntime, and its metadata."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would go on spinning while images are decoded, or another file is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    metadata = {}
    for key, text in session.get_modelmeta().custom_metadata_map.items():
        with suppress(ValueError):  # Other tools add plain text.
            metadata[key] = json.loads(text)
    return lambda images: [
        *map(torch.from_numpy, session.run(None, {"images": images.numpy()}))
    ], metadata


def runner(content: bytes) -> Callable[[Tensor], Sequence[Tensor]]:
    return read(content)[0]
