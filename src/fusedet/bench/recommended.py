"""Times the recommended entries and ssd_resnet34 on a CPU, as their defaults run on a data set.

python -m fusedet.bench.recommended DATA --picture speed.png
"""

import argparse
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from fusedet import ops
from fusedet.bench import profile
from fusedet.bench.comparison.chart import draw_bars
from fusedet.bench.comparison.workload import TrainingStep, Workload
from fusedet.bench.measuring import Step, hardware, has_bfloat16, speedup, time_interleaved
from fusedet.bench.zoo import workload_from

ENTRIES = ("ssd_mobile", "ssd_resnet_plus", "ssd_resnet_max", "ssd_resnet34")
_PRECISIONS = {"float32": "32-true", "bfloat16": "bf16-mixed"}
_FAMILIES = ("Winograd", "Matrix products", "Depthwise", "Inverted blocks", "Norms")
_CPU = torch.device("cpu")

Seconds = Mapping[str, Sequence[float]]


class Row(NamedTuple):
    entry: str
    precision: str
    step: Seconds
    inference: Seconds
    kernels: Mapping[str, profile.Reached]


def measure(entry: str, workload: Workload, precision: str, rounds: int, compiled: bool) -> Row:
    workload = replace(workload, precision=_PRECISIONS[precision])
    fused = TrainingStep(workload, "fused")
    steps: dict[str, Step] = {"fused": fused, "PyTorch": TrainingStep(workload, "reference")}
    if compiled:
        torch.compiler.reset()
        losses = torch.compile(workload.task.compute_losses, dynamic=False)
        steps["compiled"] = TrainingStep(workload, "reference", losses)
    networks = {
        "fused": workload.inference("fused", 1),
        "PyTorch": workload.inference("reference", 1),
    }
    timed = time_interleaved(steps, _CPU, rounds), time_interleaved(networks, _CPU, 3 * rounds)
    return Row(entry, precision, *timed, profile.reached(fused, rounds=2))


def medians(seconds: Seconds) -> dict[str, float]:
    return {name: 1000 * statistics.median(samples) for name, samples in seconds.items()}


def cells(seconds: Seconds) -> list[str]:
    ms = medians(seconds)
    best = min(ms.keys() - {"fused"}, key=ms.__getitem__)
    return [
        ", ".join(f"{t:,.0f}" for t in ms.values()),
        str(speedup(seconds[best], seconds["fused"])),
    ]


def table_of(rows: Sequence[Row]) -> Table:
    step, inference = (f"ms: {', '.join(seconds)}" for seconds in rows[-1][2:4])
    timings = (f"Step, {step}", "Speed-up", f"One image, {inference}", "Speed-up")
    table = Table("Entry", "Precision", *timings, *_FAMILIES, box=None)
    table.caption = "Each family of kernels: its share of the step, and of its limit."
    for row in rows:
        kernels = (row.kernels.get(family) for family in _FAMILIES)
        shares = [f"{own.share:.0%}, {own.of_limit:.0%}" if own else "" for own in kernels]
        table.add_row(row.entry, row.precision, *cells(row.step), *cells(row.inference), *shares)
    return table


def draw(rows: Sequence[Row], path: Path) -> None:
    figure = Figure(figsize=(2.6 * len(rows), 3.4), layout="constrained")
    figure.suptitle(f"{rows[0].precision} on {hardware(_CPU)}", fontsize=10, parse_math=False)
    for row, column in zip(rows, figure.subplots(2, len(rows), squeeze=False).T, strict=True):
        for axes, title, seconds in zip(
            column, ("training step", "one image"), row[2:4], strict=True
        ):
            draw_bars(axes, medians(seconds), "ms")
            axes.set_title(f"{row.entry}, {title}", fontsize=9)
    figure.savefig(path, dpi=110)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--entries", nargs="+", default=ENTRIES)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--picture", type=Path, help="of the float32 rows")
    parser.add_argument("--eager", action="store_true", help="leaves out torch.compile in bfloat16")
    options = parser.parse_args(arguments)
    settings = {"data": "folder", "data.root": options.data, "trainer.accelerator": "cpu"}
    rows: list[Row] = []
    with ops.backend("fused"):
        for entry in options.entries:
            workload = workload_from(settings | {"model": entry})
            for precision in list(_PRECISIONS)[: 1 + has_bfloat16()]:
                compiled = precision == "bfloat16" and not options.eager
                rows.append(measure(entry, workload, precision, options.rounds, compiled))
    Console(width=200).print(hardware(_CPU), table_of(rows))
    if options.picture:
        draw([row for row in rows if row.precision == "float32"], options.picture)


if __name__ == "__main__":
    main()
