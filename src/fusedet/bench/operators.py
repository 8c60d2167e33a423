"""Times each fused operator against eager PyTorch: forward and backward, or NMS alone.

Run it on an idle machine: `python -m fusedet.bench.operators [--device cuda]`.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torchvision.models.resnet import BasicBlock

from fusedet import nn, ops
from fusedet.bench.measuring import Step, hardware, table_cells, time_interleaved
from fusedet.detection import (
    AnchorSpec,
    MultiBoxLoss,
    Postprocess,
    Predictions,
    Targets,
    TaskAlignedLoss,
)
from fusedet.detection.anchors import tile_anchors
from fusedet.ops.schemas import OPERATORS
from fusedet.ops.switch import Backend

Random = Callable[..., Tensor]


@dataclass(frozen=True)
class Case:
    """One row of the benchmark: a function and the inputs whose gradients it is timed with."""

    operator: str
    setting: str
    function: Callable[..., Any]
    inputs: Sequence[Tensor] = ()
    baseline: Callable[..., Tensor] | None = None
    """What PyTorch's columns run, if it is not `function` on the reference backend."""
    has_backward: bool = True


def batch_norm_act_cases(random: Random, batch: int) -> Iterator[Case]:
    shape = (batch, 256, 38, 38)
    x, residual = random(*shape), random(*shape)
    mean, var, weight, bias = (random(256).float().abs() for _ in range(4))

    def function(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.batch_norm_act(x, mean, var, weight, bias, residual=residual)

    yield Case(
        "norm + add + ReLU", "x".join(map(str, shape)), function, (x, residual, weight, bias)
    )


def basic_block_cases(random: Random, batch: int) -> Iterator[Case]:
    """The basic block against torchvision's, at half the batch size."""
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


def convnext_block_cases(random: Random, batch: int) -> Iterator[Case]:
    def function(x: Tensor, *weights: Tensor) -> Tensor:
        return ops.convnext_block(x, ops.ConvNeXtWeights(*weights))

    x, width, hidden = random(max(1, batch // 2), 192, 32, 32), 192, 768
    shapes = {"filter": (width, 1, 7, 7), "first": (hidden, width), "second": (width, hidden)}
    shapes_of = (shapes | {"first_bias": (hidden,)}).get
    weights = [random(*shapes_of(name, (width,))) / 16 for name in ops.ConvNeXtWeights._fields]
    yield Case("ConvNeXt block", "x".join(map(str, x.shape)), function, (x, *weights))


def depthwise_conv2d_cases(random: Random, batch: int) -> Iterator[Case]:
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


def task_aligned_loss_cases(random: Random, batch: int) -> Iterator[Case]:
    """ssd_resnet_plus's anchors at 448 px and boxes of 8 to 100 px, at half the batch size."""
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


def batched_nms_cases(random: Random, batch: int) -> Iterator[Case]:
    """NMS on SSD300's 8732 anchors with a score threshold of 0.01, before and after training."""
    size, sides = (300, 300), [(side, side) for side in (38, 19, 10, 5, 3, 1)]
    anchors = tile_anchors(AnchorSpec().shapes(6, size), sides, [None] * 6, size)
    postprocess, losses = Postprocess(), {"sigmoid": TaskAlignedLoss(), "softmax": MultiBoxLoss()}
    for classes, (name, loss), trained in itertools.product((80, 3), losses.items(), (False, True)):
        prior = loss.initial_logits(classes)
        outputs = random(batch, len(anchors), 4 + len(prior))
        logits = outputs[..., 4:].add_(prior.to(outputs))
        if trained:  # A trained model predicts background for all but a few anchors.
            logits[..., -classes:] -= 12 * (random(batch, len(anchors), 1) < 2.5)
        predictions = Predictions(outputs[..., :4], logits, anchors.to(outputs.device))
        passing = float((loss.scores(logits) > postprocess.score_threshold).float().mean())
        setting = f"{batch}x{len(anchors)} anchors, {classes} classes, {name}, {passing:.1%} pass"
        detect = partial(postprocess.of_predictions, predictions, loss, size)
        yield Case("NMS", setting, detect, has_backward=False)


def find_benchmarks() -> dict[str, Callable[[Random, int], Iterator[Case]]]:
    """Return the function `<operator>_cases` for each declared operator that has one."""
    found = {name: globals().get(f"{name}_cases") for name in OPERATORS}
    return {name: cases for name, cases in found.items() if cases is not None}


def training_step(case: Case, backend: Backend, layout: torch.memory_format) -> Step:
    """Return a step that runs `case` forward and backward, with its 4D tensors in `layout`."""

    def arranged(tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=layout if tensor.dim() == 4 else torch.preserve_format)

    function = case.baseline if case.baseline and backend == "reference" else case.function
    inputs = [arranged(tensor).requires_grad_() for tensor in case.inputs]
    with ops.backend(backend), torch.no_grad():
        upstream = arranged(torch.randn_like(function(*inputs)))

    def step() -> object:
        with ops.backend(backend):
            return torch.autograd.grad(function(*inputs), inputs, upstream)

    return step


def measure(case: Case, device: torch.device, rounds: int) -> list[str]:
    """Time a case, and return its table row. The speed-up is over PyTorch's faster layout."""
    steps: dict[str, Step]
    if not case.has_backward:
        steps = {
            "reference": ops.backend("reference")(case.function),
            "fused": ops.backend("fused")(case.function),
        }
        # The reference NMS waits for the device, so neither backend runs as a CUDA graph.
        seconds = time_interleaved(steps, device, rounds, capture=False)
        return [case.operator, case.setting, *table_cells(seconds, ".4g")]
    steps = {
        "channels-last": training_step(case, "reference", torch.channels_last),
        "NCHW": training_step(case, "reference", torch.contiguous_format),
        "fused": training_step(case, "fused", torch.channels_last),
    }
    seconds = time_interleaved(steps, device, rounds)
    return [case.operator, case.setting, *table_cells(seconds, ".3g")]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--only", default="", help="time the operators whose name contains this")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--batch", type=int, help="default: 16 on the CPU, 64 on a GPU")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. Use --device cpu.")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    known = find_benchmarks()
    if not (benchmarks := [cases for name, cases in known.items() if options.only in name]):
        parser.error(f"--only must be part of one of {', '.join(known)}, got {options.only!r}")
    device = torch.device(options.device)
    dtype, batch = (torch.bfloat16, 64) if device.type == "cuda" else (torch.float32, 16)
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    rows: dict[bool, list[list[str]]] = {True: [], False: []}
    for cases in benchmarks:
        for case in cases(random, options.batch or batch):
            rows[case.has_backward].append(measure(case, device, options.rounds))
    setup = f"{hardware(device)}, {dtype}, torch {torch.__version__}"
    _print_table(f"Forward and backward in ms: {setup}", ["Channels-last", "NCHW"], rows[True])
    _print_table(f"Post-processing in ms: {setup}", ["Reference"], rows[False])


def _print_table(title: str, baselines: Sequence[str], rows: Sequence[list[str]]) -> None:
    if not rows:
        return
    columns = ["Operator", "Input", *baselines, "Fused", "Speed-up (quartiles)"]
    table = Table(*columns, title=title, box=None)
    for row in rows:
        table.add_row(*row)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
