"""Timing each of a model's operators at its real shapes, against the memory bandwidth limit."""

import copy
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedet import nn, ops
from fusedet.bench.comparison.workload import BACKENDS, Workload
from fusedet.bench.measuring import Step, summary, time_interleaved
from fusedet.data.loading.render import render
from fusedet.models import Detector
from fusedet.ops.switch import Backend
from fusedet.training.capture import with_total

_FUSED_MODULES = (
    nn.BasicBlock, nn.BatchNormAct2d, nn.BatchNormReluPool2d, nn.ConvAct2d, nn.DepthwiseConv2d,
    nn.SpatialPyramidPool,
)  # fmt: skip
# Far larger than any CPU or GPU cache, so that a copy measures main memory.
_COPIED_BYTES = 2**29
_SECONDS_PER_ROW = 2.0


class _Call(NamedTuple):
    name: str
    setting: str
    function: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    parameters: Sequence[Tensor] = ()


def operator_table(workload: Workload, rounds: int | None) -> dict[str, Any]:
    """Time each operator's forward and backward on both backends.

    The bandwidth limit is the time to move every input, result and gradient once.
    """
    bandwidth = _bandwidth(workload.device)
    calls = list(_calls(workload))
    counts = Counter(call[:2] for call in calls)
    rows = []
    for key, call in {call[:2]: call for call in calls}.items():
        steps, moved = zip(*(_step(workload, call, backend) for backend in BACKENDS), strict=True)
        named = dict(zip(BACKENDS, steps, strict=True))
        times = summary(
            time_interleaved(
                named, workload.device, rounds, workload.config.cuda_graph, _SECONDS_PER_ROW
            )
        )
        share = min(moved) / bandwidth / (times["ms"]["fused"] / 1000)
        rows.append(
            {
                "operator": call.name,
                "setting": call.setting,
                "count": counts[key],
                **times,
                "share_of_bandwidth": share,
            }
        )
    return {"gb_per_second": bandwidth / 1e9, "rows": rows}


def _bandwidth(device: torch.device) -> float:
    """The bytes that a plain copy reads and writes per second."""
    source, target = torch.ones(2, _COPIED_BYTES // 4, device=device)
    seconds = time_interleaved({"copy": lambda: target.copy_(source)}, device, rounds=5)
    return 2 * _COPIED_BYTES / statistics.median(seconds["copy"])


def _calls(workload: Workload) -> Iterator[_Call]:
    """Yield the augmentation, each fused module's call and the loss, with their real inputs."""
    size, batch = workload.config.data.training_size, workload.batch
    yield _Call(
        "augmentation",
        _sizes(workload.images),
        lambda _: render(batch.sources, size),
        [batch.sources.pixels],
    )
    model = copy.deepcopy(workload.model).train()
    calls = []

    def note(module: torch.nn.Module, arguments: tuple[Any, ...], output: Tensor) -> None:
        inputs = [_leaf(x) for x in arguments if x is not None]
        setting = f"{_sizes(inputs[0])} -> {_sizes(output)}" + " + residual" * (len(inputs) > 1)
        name = next(kind.__name__ for kind in _FUSED_MODULES if isinstance(module, kind))
        if isinstance(module, torch.nn.Conv2d):
            name += " {}x{}".format(*module.kernel_size)
        calls.append(_Call(name, setting, module, inputs, list(module.parameters())))

    hooks = [
        m.register_forward_hook(note) for m in model.modules() if isinstance(m, _FUSED_MODULES)
    ]
    with ops.backend("fused"), workload.autocast():
        outputs = (
            model.head_maps(workload.images)
            if isinstance(model, Detector)
            else model(workload.images)
        )
    for hook in hooks:
        hook.remove()
    yield from calls
    if isinstance(model, Detector):
        outputs = outputs._replace(maps=[_leaf(x) for x in outputs.maps])

        def loss(*maps: Tensor) -> Tensor:
            losses = model.loss.of_maps(outputs._replace(maps=maps), batch.targets)
            return with_total(losses)["total"]

        yield _Call(
            type(model.loss).__name__, f"{len(outputs.anchors)} anchors", loss, outputs.maps
        )


def _step(workload: Workload, call: _Call, backend: Backend) -> tuple[Step, int]:
    """Return a step that runs the call forward and backward, and the fewest bytes it could move."""

    def forward() -> Tensor:
        with ops.backend(backend), workload.autocast():
            return call.function(*call.inputs)

    operands = [*call.inputs, *call.parameters]
    trained = [tensor for tensor in operands if tensor.requires_grad]
    upstream = torch.randn_like(forward())
    moved = sum(tensor.nbytes for tensor in (*operands, upstream))
    if not trained:
        return forward, moved
    moved += sum(tensor.nbytes for tensor in (*trained, upstream))
    return lambda: torch.autograd.grad(forward(), trained, upstream), moved


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.requires_grad)


def _sizes(x: Tensor) -> str:
    return "x".join(map(str, x.shape[1:]))
