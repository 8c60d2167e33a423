"""The network on ONNX Runtime and OpenVINO, the CPU's peers for inference."""

import copy
import importlib
import logging
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from fusedet import ops
from fusedet.bench.measuring import Step, has_bfloat16
from fusedet.deploy.export import quietly
from fusedet.detection import Predictions
from fusedet.errors import first_line

log = logging.getLogger(__name__)


class _Network(nn.Module):
    """A model's forward without its anchors, which are constants."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).to(memory_format=torch.contiguous_format)

    def forward(self, images: Tensor) -> Any:
        outputs = self.model(images)
        return outputs[:2] if isinstance(outputs, Predictions) else outputs


def as_onnx(model: nn.Module, images: Tensor) -> bytes | None:
    """The network for images of that size and any batch. None comes with a line that says why."""
    if not (find_spec("onnxscript") and (find_spec("onnxruntime") or find_spec("openvino"))):
        log.info("To time ONNX Runtime and OpenVINO too, run: pip install '.[onnx]' openvino")
        return None
    example, batch = images.new_zeros(2, *images.shape[1:]), {0: "batch"}
    try:
        with ops.backend("reference"), torch.no_grad(), quietly():
            program = torch.onnx.export(
                _Network(model).eval(), (example,), dynamic_shapes=(batch,), verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        log.warning("ONNX Runtime and OpenVINO are left out: %s", first_line(error))
        return None
    assert program is not None
    content: bytes = program.model_proto.SerializeToString()
    return content


def runtime_steps(content: bytes, images: Tensor) -> dict[str, Step]:
    """A step for each installed runtime, on torch's number of threads and tuned to this batch."""
    array, threads = images.contiguous().numpy(), torch.get_num_threads()
    steps: dict[str, Step] = {}
    if find_spec("onnxruntime"):
        onnxruntime = importlib.import_module("onnxruntime")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_free_dimension_override_by_name("batch", len(array))
        # Its threads would otherwise go on spinning through the next contender's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        steps["onnxruntime"] = partial(session.run, None, {session.get_inputs()[0].name: array})
    if find_spec("openvino"):
        core = importlib.import_module("openvino").Core()
        model = core.read_model(content)
        model.reshape(list(array.shape))
        for name, hint in [("float32", "f32"), ("bfloat16", "bf16")][: 1 + has_bfloat16()]:
            settings = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": threads}
            # Pinning would also tie torch's main thread to one core.
            settings |= {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
            request = core.compile_model(model, "CPU", settings).create_infer_request()
            steps[f"openvino {name}"] = partial(
                request.infer, array, share_inputs=True, share_outputs=True
            )
    return steps
