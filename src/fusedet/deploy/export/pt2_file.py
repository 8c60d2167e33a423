"""torch.export's file, which needs nothing but torch."""

import io
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedet.deploy.export.any_size import AnySize, Results, Views, example_images
from fusedet.deploy.export.module import ExportModule
from fusedet.detection.boxes import iou

METADATA_FILE = "metadata.json"


def survivors(boxes: Tensor, scores: Tensor, nms_iou: float) -> Tensor:
    """Greedy NMS in all groups at once. torchvision's takes one, and would have to be installed."""
    ranks = torch.arange(scores.shape[1])

    def any_waiting(waiting: Tensor, kept: Tensor) -> Tensor:
        return (waiting > 0).any()

    def keep_best(waiting: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        best = waiting.argmax(dim=1, keepdim=True)
        overlap = iou(boxes.gather(1, best[..., None].expand(-1, -1, 4)), boxes)
        chosen = ranks == best
        return waiting.masked_fill(chosen | (overlap > nms_iou), 0), kept + waiting * chosen

    _, kept = torch.while_loop(any_waiting, keep_best, (scores, torch.zeros_like(scores)))
    return kept


def serialise(module: ExportModule, metadata: Mapping[str, Any]) -> bytes:
    return _saved(module.traced(), metadata)


def any_size(content: bytes, views: Views, results: Results, metadata: Mapping[str, Any]) -> bytes:
    """The file between `views` and `results`. All tiles run at once."""
    module = AnySize(views, torch.export.load(io.BytesIO(content)).module(), results)
    images, free = example_images(views.framing)
    return _saved(torch.export.export(module, (images,), dynamic_shapes=(free,)), metadata)


def _saved(program: torch.export.ExportedProgram, metadata: Mapping[str, Any]) -> bytes:
    program.example_inputs, file = None, io.BytesIO()  # They can be larger than the weights.
    for graph_module in program.graph_module.modules():
        for node in graph_module.graph.nodes:
            node.meta.pop("stack_trace", None)  # which names this machine's folders
    torch.export.save(program, file, extra_files={METADATA_FILE: json.dumps(metadata)})
    return file.getvalue()


def read(content: bytes) -> tuple[Callable[[Tensor], Sequence[Tensor]], dict[str, Any]]:
    """The model as a function, and its metadata."""
    files = {METADATA_FILE: "{}"}
    program = torch.export.load(io.BytesIO(content), extra_files=files)
    return program.module().__call__, json.loads(files[METADATA_FILE])


def runner(content: bytes) -> Callable[[Tensor], Sequence[Tensor]]:
    return read(content)[0]
