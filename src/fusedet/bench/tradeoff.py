"""Compares detectors that were trained on the same data: mAP against latency and training time.

python -m fusedet.bench.tradeoff RUN RUN... --chart FILE.png
"""

import argparse
import itertools
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fusedet import ops
from fusedet.bench.measuring import Step, hardware, speedup, time_interleaved
from fusedet.checkpoints.reader import Checkpoint, read_checkpoint
from fusedet.errors import UserError
from fusedet.models.build import restore_model
from fusedet.reports.charts import save_chart
from fusedet.runs.history import RESULTS_FILE, read_rows

_CPU = torch.device("cpu")


class Trained(NamedTuple):
    """A run's best checkpoint, and the minutes and mAP at each of its validations."""

    best: Checkpoint
    progress: list[tuple[float, float]]


def read_runs(folders: Sequence[Path]) -> dict[str, Trained]:
    """Each run by its folder's name, or by its path where two names are the same."""
    names = [folder.resolve().name for folder in folders]
    runs = {}
    for name, folder in zip(names, folders, strict=True):
        rows = read_rows(folder)
        seconds = itertools.accumulate(row["seconds"] for row in rows)
        progress = [(s / 60, r["map"]) for s, r in zip(seconds, rows, strict=True) if "map" in r]
        if not progress:
            raise UserError(f"{folder / RESULTS_FILE} has no mAP. Give a detector's training run.")
        runs[name if names.count(name) == 1 else str(folder)] = Trained(
            read_checkpoint(folder), progress
        )
    first, *others = (run.best for run in runs.values())
    for other in others:
        if other.data_digest != first.data_digest:
            raise UserError(
                f"{first.path} and {other.path} were trained on different data, so their scores "
                "cannot be compared. Give runs on one data set."
            )
    return runs


def inference(stored: Checkpoint) -> Step:
    """A step that runs the network on one image in float32, as `predict` does on a CPU."""
    model, fixed = (
        restore_model(stored, stored.config["model"], stored.image_size),
        ops.FixedWeights(),
    )
    image = torch.randn(1, 3, *stored.image_size).contiguous(memory_format=torch.channels_last)

    def step() -> object:
        with torch.no_grad(), fixed:
            return model(image)

    return step


def table(runs: Mapping[str, Trained], seconds: Mapping[str, Sequence[float]]) -> Table:
    columns = ["Run", "Size", "mAP50", "mAP", "Training, min", "Latency, ms", "Against the first"]
    result, baseline = Table(*columns, box=None), next(iter(seconds.values()))
    for name, (best, progress) in runs.items():
        result.add_row(
            Text(name),
            "{}x{}".format(*best.image_size),
            *(f"{best.metrics[key]:.3f}" for key in ("map50", "map")),
            f"{progress[-1][0]:.0f}",
            f"{1000 * statistics.median(seconds[name]):,.1f}",
            str(speedup(baseline, seconds[name])),
        )
    return result


def chart(runs: Mapping[str, Trained], seconds: Mapping[str, Sequence[float]]) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    by_latency, by_training = figure.subplots(1, 2, sharey=True)
    lines = []
    for name, (best, progress) in runs.items():
        lines += by_training.plot(*zip(*progress, strict=True), marker=".")
        latency = 1000 * statistics.median(seconds[name])
        by_latency.plot(latency, best.metrics["map"], "o", color=lines[-1].get_color())
    by_latency.set(xlabel="Latency for one image, ms", ylabel="Validation mAP")
    by_training.set(xlabel="Training, minutes")
    for axes in (by_latency, by_training):
        axes.update_datalim([(0, 0)])
        axes.autoscale()
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
    for text in by_latency.legend(lines, list(runs), loc="lower right").get_texts():
        text.set_parse_math(False)
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="the folders of training runs")
    parser.add_argument("--chart", type=Path, help="a PNG file to write")
    options = parser.parse_args(arguments)
    try:
        runs = read_runs(options.runs)
        with ops.backend("fused"):
            steps = {name: inference(run.best) for name, run in runs.items()}
            seconds = time_interleaved(steps, _CPU, rounds=None)
        Console(width=120).print(hardware(_CPU), table(runs, seconds))
        if options.chart:
            save_chart(chart(runs, seconds), options.chart)
    except UserError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
