"""Splits a fused training step on the CPU by kind of kernel, and holds each against its limit."""

import argparse
import functools
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fusedet import ops
from fusedet.bench.comparison.workload import TrainingStep
from fusedet.bench.measuring import hardware, seconds_per_call
from fusedet.bench.zoo import entries, workload_of

_KINDS = {
    "Winograd": r"winograd_(for|back)ward",
    "Matrix products": r"(im2col|implicit_gemm)_(for|back)ward",
    "Inverted blocks": r"inverted_block",
    "Depthwise": r"planewise_(for|back)ward|depthwise",
    "Preparing filters": r"_filter",
    "Norms": r"batch_norm|layer_norm|bias_act|max_pool|add_masked",
    "Loss": r"multibox|task_aligned",
    "Optimiser and clipping": r"_fused_|_foreach_|vector_norm",
    "Other operators": r"",
}
_WINOGRAD_SAVING = 4
_MATRIX_SIDE = 1024
_CPU = torch.device("cpu")


@dataclass
class Spent:
    seconds: float = 0.0
    multiply_adds: float = 0.0
    copy_seconds: float = 0.0
    """What a plain copy takes to move the bytes of the operands and results."""


class Profile(TorchDispatchMode):
    """Adds up the time and the work of the operators that run under it, by their kind."""

    def __init__(self) -> None:
        super().__init__()
        self.kinds: dict[str, Spent] = defaultdict(Spent)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        started = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        seconds = time.perf_counter() - started
        kind = next(kind for kind, names in _KINDS.items() if re.search(names, func.name()))
        spent = self.kinds[kind]
        spent.seconds += seconds
        named = dict(zip((a.name for a in func._schema.arguments), args, strict=False))
        if "x_act" in named:  # an `Algorithm`
            saving = _WINOGRAD_SAVING if kind == "Winograd" else 1
            spent.multiply_adds += _multiply_adds(named, result) / saving
        elif kind == "Inverted blocks":
            expanded = 0 if named["expand"] is None else named["x"].numel()
            hidden, pixels = len(named["filter"]), result.numel() // result.shape[1]
            spent.multiply_adds += (
                hidden * (expanded + result.numel()) + pixels * named["filter"].numel()
            )
        if kind in ("Depthwise", "Norms"):
            moved = _bytes_in(args) + _bytes_in(result)
            spent.copy_seconds += moved * _seconds_per_byte(moved.bit_length())
        return result


def _multiply_adds(named: dict[str, Any], result: Sequence[Tensor]) -> int:
    passes = named["with_dx"] + named["with_dfilter"] if "dy" in named else 1
    return int(passes * named.get("dy", result[0]).numel() * named["filter"][0].numel())


def _bytes_in(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_bytes_in, value))
    return value.nbytes if isinstance(value, Tensor) else 0


def _fastest(call: Callable[[], object]) -> float:
    return min(seconds_per_call(call, _CPU) for _ in range(20))


@functools.cache
def _seconds_per_byte(bits: int) -> float:
    """Of a copy that moves about 2^bits bytes, and so meets the same level of cache."""
    source, target = torch.zeros(2, 1 + 2**bits // 12)
    return _fastest(lambda: target.copy_(source)) / (2 * source.nbytes)


def product_rate(dtype: torch.dtype) -> float:
    """The multiply-adds per second of a large product: PyTorch's, or ours if that is faster."""
    matrix = torch.rand(_MATRIX_SIDE, _MATRIX_SIDE).to(dtype)
    image, filter_ = matrix.T[None, :, None], torch.nn.Parameter(matrix[..., None, None])
    with torch.no_grad(), ops.FixedWeights():
        ours = _fastest(lambda: ops.conv2d(image, filter_))
    return _MATRIX_SIDE**3 / min(ours, _fastest(lambda: matrix @ matrix))


class Reached(NamedTuple):
    """What one kind of kernel takes of a step, and how near it comes to its limit."""

    seconds: float
    share: float
    of_limit: float
    limit: str


def reached(step: TrainingStep, rounds: int) -> dict[str, Reached]:
    """Each kind's figures in the round in which it was fastest, as the limits are measured."""
    profiles = [Profile() for _ in range(1 + rounds)]  # The first measures the copies.
    for profile in profiles:
        with profile:
            step()
    kinds = filter(profiles[0].kinds.__contains__, _KINDS)
    best = {
        kind: min((p.kinds[kind] for p in profiles[1:]), key=lambda s: s.seconds) for kind in kinds
    }
    rate, total = product_rate(step.workload.dtype), sum(spent.seconds for spent in best.values())
    return {
        kind: Reached(
            spent.seconds,
            spent.seconds / total,
            max(spent.multiply_adds / rate, spent.copy_seconds) / spent.seconds,
            "arithmetic" if spent.multiply_adds / rate > spent.copy_seconds else "memory",
        )
        for kind, spent in best.items()
    }


def profile_table(step: TrainingStep, rounds: int) -> Table:
    table = Table("Kernels", "ms", "Share", "Of the limit", box=None, min_width=70)
    for kind, own in reached(step, rounds).items():
        near = f"{own.of_limit:.0%} ({own.limit})" if own.of_limit else ""
        table.add_row(kind, f"{1000 * own.seconds:.1f}", f"{own.share:.0%}", near)
    return table


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entry", choices=entries())
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    with ops.backend("fused"):
        workload = workload_of(options.entry, options.size, options.batch, "cpu")
        console = Console(width=120)
        console.print(f"{options.entry}: {hardware(_CPU)}, {workload.precision}")
        console.print(profile_table(TrainingStep(workload, "fused"), options.rounds))


if __name__ == "__main__":
    main()
