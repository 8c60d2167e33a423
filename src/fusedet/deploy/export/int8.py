"""Quantising an ONNX file's network with ONNX Runtime's tools. This needs the extra `onnx`."""

import copy
import logging
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization
from onnxruntime.quantization.quant_utils import load_model_with_shape_infer
from torch import Tensor

from fusedet.deploy.export import onnx_file

_LAYERS = ("Conv", "Gemm")
# Those between the convolutions, which would otherwise go to float32 and back.
_OPERATORS = [*_LAYERS, "Add", "Relu", "Clip", "MaxPool", "Concat", "Resize"]
# It has no zero points and no int32 biases, and each reader quantises its own input.
_AS_TENSORRT_TAKES_IT = {
    "ActivationSymmetric": True,
    "WeightSymmetric": True,
    "QuantizeBias": False,
    "DedicatedQDQPair": True,
}


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, images: Iterable[Tensor]) -> None:
        self._feeds = ({"images": image.contiguous().numpy()} for image in images)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


class Quantiser:
    """An exported model with its calibrated ranges, which quantises any choice of its layers.

    The last layers, box decoding and NMS always stay in float32, since 256 levels are too few for
    coordinates and for the order of scores.

    Args:
        content: The float32 file.
        images: Batches of its input, on which the activations' ranges are measured.
    """

    def __init__(self, content: bytes, images: Iterable[Tensor]) -> None:
        with tempfile.TemporaryDirectory() as scratch, _root_logger_muted():
            plain, folded, probed = (Path(scratch, f"{n}.onnx") for n in ("plain", "fold", "probe"))
            plain.write_bytes(content)
            # It folds the norms that follow a shared convolution, which the exporter leaves.
            quantization.quant_pre_process(plain, folded, skip_symbolic_shape=True)
            # Not `quantize_static`, which would calibrate again for each choice of layers.
            calibrator = quantization.create_calibrator(folded, _OPERATORS, str(probed))
            calibrator.collect_data(_Calibration(images))
            self._ranges = calibrator.compute_data()
            self._model = load_model_with_shape_infer(folded)
        original = onnx.load_from_string(content)
        self._stated = {prop.key: prop.value for prop in original.metadata_props}
        self._inner = set(_inner_nodes(self._model.graph))
        weights = {n.name: n.input[1] for n in original.graph.node if n.op_type in _LAYERS}
        self._nodes: dict[str, set[str]] = {}
        for node in self._model.graph.node:
            if node.op_type in _LAYERS and node.name in self._inner:
                # A node's own name is only a number. One weight may serve several nodes.
                name = weights.get(node.name, node.name).removeprefix("model.")
                self._nodes.setdefault(name.removesuffix(".weight"), set()).add(node.name)

    @property
    def layers(self) -> list[str]:
        """The convolutions and linear layers that can be quantised, by their modules' names."""
        return list(self._nodes)

    def with_readers(self, layers: Collection[str]) -> list[str]:
        """These layers and those that read their results, which would quantise them otherwise."""
        reached = self._reach(layers)
        return [name for name, nodes in self._nodes.items() if nodes & reached]

    def quantised(self, kept: Collection[str] = ()) -> bytes:
        """Return the int8 file, in which the `kept` layers and their readers stay in float32."""
        in_float = self._reach(kept).union(*(self._nodes[n] for n in self.with_readers(kept)))
        model = self._with_int8(self._model, self._inner - in_float)
        # The tools list every domain that they know, and other runtimes may refuse those.
        domains = {node.domain for node in model.graph.node}
        opsets = [opset for opset in model.opset_import if opset.domain in domains]
        del model.opset_import[:]
        model.opset_import.extend(opsets)
        onnx.helper.set_model_props(model, self._stated | {"precision": '"int8"'})
        onnx.checker.check_model(model)
        content: bytes = model.SerializeToString()
        return content

    def harms(self, images: Tensor) -> Iterator[tuple[str, float]]:
        """Yield each layer with the squared error that quantising it alone puts into the outputs.

        ONNX Runtime's own measure, a tensor's signal-to-noise ratio, is high just where a few large
        channels leave no levels for the others.
        """
        network = self._network()
        expected = onnx_file.runner(network.SerializeToString())(images)
        every_layer = set().union(*self._nodes.values())
        for name, own in self._nodes.items():
            model = self._with_int8(network, self._reach([name]) - (every_layer - own))
            actual = onnx_file.runner(model.SerializeToString())(images)
            errors = (a.double() - b for a, b in zip(actual, expected, strict=True))
            yield name, sum(float(error.square().sum()) for error in errors)

    def _reach(self, layers: Collection[str]) -> set[str]:
        """The layers' nodes, and the inner ones that follow, up to and with the next layers."""
        own = set().union(*(self._nodes[name] for name in layers))
        reached, results = set(own), set[str]()
        for node in self._model.graph.node:
            follows = node.name in self._inner and not results.isdisjoint(node.input)
            if follows:
                reached.add(node.name)
            # After any other operator, the next layer quantises a tensor with other values.
            passes_on = follows and node.op_type in _OPERATORS and node.op_type not in _LAYERS
            if node.name in own or passes_on:
                results.update(node.output)
        return reached

    def _network(self) -> onnx.ModelProto:
        """The model up to its last layers, whose results keep their places, unlike those of NMS."""
        model, nodes = copy.deepcopy(self._model), self._model.graph.node
        last = [n for n in nodes if n.op_type in _LAYERS and n.name not in self._inner]
        wanted = [node for node in nodes if node.name in self._inner] + last
        read = {name for node in wanted for name in node.input}
        graph = onnx.helper.make_graph(
            wanted,
            "network",
            model.graph.input,
            [onnx.helper.make_empty_tensor_value_info(node.output[0]) for node in last],
            [tensor for tensor in model.graph.initializer if tensor.name in read],
            value_info=model.graph.value_info,
        )
        model.graph.CopyFrom(graph)
        return model

    def _with_int8(self, model: onnx.ModelProto, nodes: Collection[str]) -> onnx.ModelProto:
        assert nodes, "ONNX Runtime takes no nodes to mean all of them"
        with _root_logger_muted():
            quantiser = quantization.QDQQuantizer(
                copy.deepcopy(model),
                per_channel=True,
                reduce_range=True,  # Without VNNI, x86 sums pairs of products in 16 bits.
                weight_qType=quantization.QuantType.QInt8,
                activation_qType=quantization.QuantType.QInt8,
                tensors_range=copy.deepcopy(self._ranges),  # It narrows those before a ReLU.
                nodes_to_quantize=list(nodes),
                nodes_to_exclude=[],
                op_types_to_quantize=_OPERATORS,
                extra_options=_AS_TENSORRT_TAKES_IT,
            )
            quantiser.quantize_model()
            quantiser.model.topological_sort()
        result: onnx.ModelProto = quantiser.model.model
        _keep_pairs_apart(result.graph)
        return result


def _keep_pairs_apart(graph: onnx.GraphProto) -> None:
    """Gives each further Q and DQ pair of one tensor a scale that is a millionth larger.

    ONNX Runtime would merge equal pairs, and on x86 then runs their readers in float32.
    """
    values = {tensor.name: tensor for tensor in graph.initializer}
    readers = {node.input[0]: node for node in graph.node if node.op_type == "DequantizeLinear"}
    seen: Counter[str] = Counter()
    for node in graph.node:
        if node.op_type == "QuantizeLinear":
            if earlier := seen[node.input[0]]:
                scale = onnx.numpy_helper.to_array(values[node.input[1]]) * (1 + 1e-6 * earlier)
                node.input[1] = readers[node.output[0]].input[1] = f"{node.output[0]}_scale"
                graph.initializer.append(onnx.numpy_helper.from_array(scale, node.input[1]))
            seen[node.input[0]] += 1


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
