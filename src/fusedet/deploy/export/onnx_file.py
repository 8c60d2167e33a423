"""The ONNX file. Importing this needs the extra `onnx`."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import onnx
import onnxruntime
import torch
from onnxscript import opset18 as op
from torch import Tensor

from fusedet.deploy.export.any_size import Results, Views, example_images
from fusedet.deploy.export.module import ExportModule
from fusedet.detection.postprocess import stable_topk

OPSET = 18
_FLOAT, _INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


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
    model = _converted(traced, ["images"], module.outputs, ({0: "batch"},))
    if module.dtype == torch.float16:  # The exporter leaves the norms that it folds in float32.
        _halve_weights(model.graph)
    return _finished(model, metadata)


def any_size(content: bytes, views: Views, results: Results, metadata: Mapping[str, Any]) -> bytes:
    """The file between `views` and `results`. Tiles run in turn, in one tile's memory."""
    model = onnx.load_from_string(content)
    names = [output.name for output in model.graph.output]
    images, free = example_images(views.framing)
    tiles = views(images)
    inputs = (images, *(_example(output, tiles) for output in model.graph.output))
    stacked = ({0: torch.export.Dim.DYNAMIC if views.framing.tiled else None, 1: free[0]},)
    with stable_topk():
        first = torch.export.export(views, (images,), dynamic_shapes=(free,))
        last = torch.export.export(results, inputs, dynamic_shapes=(free, stacked * len(names)))
    before = _prefixed(_converted(first, ["images"], ["tiles"]).graph, "views_")
    stacks = [f"tiles_{name}" for name in names]
    after = _prefixed(_converted(last, ["images", *stacks], names).graph, "results_")
    network = _prefixed(model.graph, "network_")
    # What torch knew of the sizes has names that mean something else in each of the graphs.
    del before.value_info[:], after.value_info[:]

    make_node, (tiled, stacks) = onnx.helper.make_node, ("views_tiles", _names(after.input[1:]))
    nodes = [make_node("Identity", ["images"], [each.input[0].name]) for each in (before, after)]
    nodes += before.node
    weights = [*before.initializer, *after.initializer]
    if views.framing.tiled:
        nodes.append(make_node("Scan", [tiled], stacks, body=network, num_scan_inputs=1))
    else:
        weights += [*network.initializer, onnx.helper.make_tensor("first", _INT64, [1], [0])]
        nodes += [make_node("Squeeze", [tiled, "first"], _names(network.input)), *network.node]
        ends = zip(_names(network.output), stacks, strict=True)
        nodes += [make_node("Unsqueeze", [end, "first"], [stack]) for end, stack in ends]
    nodes += after.node
    nodes += [make_node("Identity", [f"results_{name}"], [name]) for name in names]

    source = onnx.helper.make_tensor_value_info("images", _FLOAT, ["batch", 3, "height", "width"])
    for output in model.graph.output if views.framing.tiled else []:
        output.type.tensor_type.shape.dim[1].dim_param = "rows"
    model.graph.CopyFrom(
        onnx.helper.make_graph(nodes, model.graph.name, [source], model.graph.output, weights)
    )
    return _finished(model, metadata)


def _converted(
    traced: torch.export.ExportedProgram,
    inputs: Sequence[str],
    outputs: Sequence[str],
    dimension_names: Any = None,
) -> onnx.ModelProto:
    program = torch.onnx.export(
        traced,
        input_names=inputs,
        output_names=outputs,
        dynamic_shapes=dimension_names,
        opset_version=OPSET,
        custom_translation_table={survivors: _survivors_in_onnx},
        verbose=False,
    )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, which name this machine's folders
    return model


def _halve_weights(graph: onnx.GraphProto) -> None:
    layers = (node for node in graph.node if node.op_type in ("Conv", "Gemm"))
    names = {name for node in layers for name in node.input[1:]}
    for weight in graph.initializer:
        if weight.name in names:
            halved = onnx.numpy_helper.to_array(weight).astype("float16")
            weight.CopyFrom(onnx.numpy_helper.from_array(halved, weight.name))
    del graph.value_info[:]


def _finished(model: onnx.ModelProto, metadata: Mapping[str, Any]) -> bytes:
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    onnx.checker.check_model(model)
    content: bytes = model.SerializeToString()
    return content


def _example(output: onnx.ValueInfoProto, tiles: Tensor) -> Tensor:
    kind = output.type.tensor_type
    shape = (*tiles.shape[:2], *(dim.dim_value for dim in kind.shape.dim[1:]))
    return torch.zeros(shape, dtype=torch.int64 if kind.elem_type == _INT64 else torch.float32)


def _prefixed(graph: onnx.GraphProto, prefix: str) -> onnx.GraphProto:
    return onnx.compose.add_prefix_graph(graph, prefix)


def _names(values: Iterable[onnx.ValueInfoProto]) -> list[str]:
    return [value.name for value in values]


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
