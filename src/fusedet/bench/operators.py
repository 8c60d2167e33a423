"""Times each fused operator against eager PyTorch: forward and backward, or NMS alone.

Run it on an idle machine: `python -m fusedet.bench.operators [--device cuda]`.
"""

import argparse
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torchvision.models.resnet import BasicBlock

from fusedet import nn, ops
from fusedet.bench.measure.hardware import hardware
from fusedet.bench.measure.timing import Step, table_cells, time_interleaved
from fusedet.detection import (
    AnchorSpec,
    MultiBoxLoss,
    Postprocess,
    Predictions,
    Targets,
    TaskAlignedLoss,
)
from fusedet.detection.anchors import tile_anchors
from fusedet.ops.switch import Backend

Random = Callable[..., Tensor]


@dataclass(frozen=True)
class Case:
    operator: str
    setting: str
    function: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    baseline: Callable[..., Tensor] | None = None
    """What PyTorch's columns run, if it is not `function` on the reference backend."""


def norm_cases(random: Random, batch: int) -> Iterator[Case]:
    shape = (batch, 256, 38, 38)
    x, residual = random(*shape), random(*shape)
    mean, var, weight, bias = (random(256).float().abs() for _ in range(4))

    def function(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.batch_norm_act(x, mean, var, weight, bias, residual=residual)

    yield Case(
        "norm + add + ReLU", "x".join(map(str, shape)), function, (x, residual, weight, bias)
    )


def block_cases(random: Random, batch: int) -> Iterator[Case]:
    """Cases of the basic block against torchvision's, at half the batch."""
    for channels, side in ((64, 75), (128, 38), (256, 38)):
        x = random(max(1, batch // 2), channels, side, side)
        blocks = [kind(channels, channels).to(x.device) for kind in (nn.BasicBlock, BasicBlock)]
        weights = {
            name: parameter.detach().to(x.dtype if parameter.dim() == 4 else torch.float32)
            for name, parameter in blocks[0].named_parameters()
        }
        ours, theirs = (partial(_with_weights, block, list(weights)) for block in blocks)
        yield Case("basic block", "x".join(map(str, x.shape)), ours, (x, *weights.values()), theirs)


def _with_weights(
    module: torch.nn.Module, names: Sequence[str], x: Tensor, *weights: Tensor
) -> Any:
    return torch.func.functional_call(module, dict(zip(names, weights, strict=True)), x)


def depthwise_cases(random: Random, batch: int) -> Iterator[Case]:
    for channels, side, size, stride, multiplier in (
        (128, 75, 3, 1, 1),
        (128, 75, 3, 2, 1),
        (256, 38, 3, 1, 1),
        (256, 38, 5, 1, 1),
        (128, 38, 3, 1, 2),
    ):
        setting = f"{batch}x{channels}x{side}x{side}, {size}x{size}"
        setting += f", stride {stride}" * (stride > 1)
        setting += f", multiplier {multiplier}" * (multiplier > 1)
        function = partial(ops.depthwise_conv2d, stride=stride, padding=size // 2)
        inputs = (random(batch, channels, side, side), random(channels * multiplier, 1, size, size))
        yield Case("depthwise", setting, function, inputs)


def spp_cases(random: Random, batch: int) -> Iterator[Case]:
    for pooling_type in ("max", "avg"):
        function = partial(ops.spp, pyramid_height=3, pooling_type=pooling_type)
        setting = f"{batch}x256x38x38, height 3, {pooling_type}"
        yield Case("SPP", setting, function, [random(batch, 256, 38, 38)])


def loss_cases(random: Random, batch: int) -> Iterator[Case]:
    """Task-aligned loss cases: ssd_resnet_plus's 448 px anchors, 8-100 px boxes, half the batch."""
    strides, side, batch = (8, 16, 32), 448, max(1, batch // 2)
    shapes, maps = [[(4.0 * s, 4.0 * s)] for s in strides], [(side // s,) * 2 for s in strides]
    for classes, objects in ((3, 30), (80, 30), (3, 300)):
        offsets, logits = (random(batch, sum(h * w for h, w in maps), n) for n in (4, classes))
        anchors = tile_anchors(shapes, maps, strides, (side, side)).to(logits.device)
        corners, sizes = torch.rand(2, batch, objects, 2, device=logits.device)
        corners = corners * (side - 100)
        boxes = torch.cat((corners, corners + 8 + 92 * sizes), dim=2)
        targets = Targets(boxes, torch.randint(classes, (batch, objects), device=logits.device))
        setting = f"{batch}x{len(anchors)} anchors, {classes} classes, {objects} boxes"
        function = partial(_task_aligned_loss, anchors, targets)
        yield Case("task-aligned loss", setting, function, (offsets, logits - 4))


def _task_aligned_loss(anchors: Tensor, targets: Targets, offsets: Tensor, logits: Tensor) -> Any:
    return sum(TaskAlignedLoss()(Predictions(offsets, logits, anchors), targets).values())


CASES = {
    "norm": norm_cases,
    "block": block_cases,
    "depthwise": depthwise_cases,
    "spp": spp_cases,
    "loss": loss_cases,
}


def training_step(case: Case, path: Backend, layout: torch.memory_format) -> Step:
    """Forward and backward of `case`, with every image-shaped tensor in `layout`."""

    def arranged(tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=layout if tensor.dim() == 4 else torch.preserve_format)

    function = case.baseline if case.baseline and path == "reference" else case.function
    inputs = [arranged(tensor).requires_grad_() for tensor in case.inputs]
    with ops.backend(path), torch.no_grad():
        upstream = arranged(torch.randn_like(function(*inputs)))

    def step() -> object:
        with ops.backend(path):
            return torch.autograd.grad(function(*inputs), inputs, upstream)

    return step


def measure(case: Case, device: torch.device, rounds: int) -> list[str]:
    """Time a case, and return its table row. The speed-up is over PyTorch's faster layout."""
    steps = {
        "channels-last": training_step(case, "reference", torch.channels_last),
        "NCHW": training_step(case, "reference", torch.contiguous_format),
        "fused": training_step(case, "fused", torch.channels_last),
    }
    seconds = time_interleaved(steps, device, rounds)
    return [case.operator, case.setting, *table_cells(seconds, ".3g")]


def nms_rows(random: Random, batch: int, rounds: int) -> Iterator[list[str]]:
    """Time NMS on SSD300's 8732 anchors, with a threshold of 0.01, and yield its table rows."""
    size, sides = (300, 300), [(side, side) for side in (38, 19, 10, 5, 3, 1)]
    anchors = tile_anchors(AnchorSpec().shapes(6, size), sides, [None] * 6, size)
    postprocess, losses = Postprocess(), {"sigmoid": TaskAlignedLoss(), "softmax": MultiBoxLoss()}
    for classes, (name, loss), trained in itertools.product((80, 3), losses.items(), (False, True)):
        prior = loss.initial_logits(classes)
        outputs = random(batch, len(anchors), 4 + len(prior))
        logits = outputs[..., 4:].add_(prior.to(outputs))
        if trained:  # Only a few anchors of an image see anything but background.
            logits[..., -classes:] -= 12 * (random(batch, len(anchors), 1) < 2.5)
        predictions = Predictions(outputs[..., :4], logits, anchors.to(outputs.device))
        detect = partial(postprocess.of_predictions, predictions, loss, size)
        steps: dict[str, Step] = {
            "reference": ops.backend("reference")(detect),
            "fused": ops.backend("fused")(detect),
        }
        # The reference waits for the device, so neither is captured.
        seconds = time_interleaved(steps, outputs.device, rounds, capture=False)
        passing = float((loss.scores(logits) > postprocess.score_threshold).float().mean())
        setting = f"{batch}x{len(anchors)} anchors, {classes} classes, {name}, {passing:.1%} pass"
        yield ["NMS", setting, *table_cells(seconds, ".4g")]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--only", choices=[*CASES, "nms"], help="time one operator")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--batch", type=int, help="default: 16 on the CPU, 64 on a GPU")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. Use --device cpu.")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    device = torch.device(options.device)
    dtype, batch = (torch.bfloat16, 64) if device.type == "cuda" else (torch.float32, 16)
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    def show(what: str, baselines: Sequence[str], rows: Iterable[list[str]]) -> None:
        columns = ["Operator", "Input", *baselines, "Fused", "Speed-up (quartiles)"]
        title = f"{what} in ms: {hardware(device)}, {dtype}, torch {torch.__version__}"
        table = Table(*columns, title=title, box=None)
        for row in rows:
            table.add_row(*row)
        Console(width=120).print(table)

    batch = options.batch or batch
    if names := [name for name in CASES if options.only in (None, name)]:
        cases = (case for name in names for case in CASES[name](random, batch))
        rows = (measure(case, device, options.rounds) for case in cases)
        show("Forward and backward", ["Channels-last", "NCHW"], rows)
    if options.only in (None, "nms"):
        show("Post-processing", ["Reference"], nms_rows(random, batch, options.rounds))


if __name__ == "__main__":
    main()
