"""The bar chart of `fusedet ab`, ab.png: times and peak memory for each backend."""

from collections.abc import Mapping
from typing import IO, Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_FUSED, _PEER = "#1f6feb", "#8a8f98"


def timing_titles(report: Mapping[str, Any]) -> dict[str, str]:
    batch = report["setup"]["batch_size"]
    return {
        "train_step": f"Training step, batch {batch}",
        "inference_1": "Inference, batch 1",
        "inference_batch": f"Inference, batch {batch}",
    }


def describe(setup: Mapping[str, Any]) -> str:
    height, width = setup["image_size"]
    patch = tuple(setup.get("training_size", (height, width)))
    patches = "" if patch == (height, width) else f" (patches of {patch[0]}x{patch[1]})"
    return (
        f"{setup['model']} at {height}x{width} px{patches}, {setup['classes']} classes, "
        f"{setup['precision']}, on {setup['hardware']}"
    )


def draw(report: Mapping[str, Any], file: IO[bytes]) -> None:
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    figure.suptitle(describe(report["setup"]), fontsize=11, parse_math=False)
    step, memory, *inference = figure.subplots(2, 2).flat
    for axes, (key, title) in zip((step, *inference), timing_titles(report).items(), strict=True):
        peer = report[key].get("best_peer", "reference")
        ratio = report[key]["speedup"][peer]
        unclear = ": no clear difference" * (ratio["low"] <= 1 <= ratio["high"])
        draw_bars(axes, report[key]["ms"], "ms")
        axes.set_title(
            f"{title}\n{ratio['median']:.2f}x the speed of the best peer, {peer}\n"
            f"(quartiles {ratio['low']:.2f} to {ratio['high']:.2f}{unclear})",
            fontsize=9,
        )
    peaks = report["peak_memory_mb"]
    draw_bars(memory, peaks, "MB")
    memory.set_title(
        f"Peak memory in training\n{peaks['fused'] / peaks['reference']:.0%} of the reference's\n",
        fontsize=9,
    )
    figure.savefig(file, format="png", dpi=110)


def draw_bars(axes: Axes, values: Mapping[str, float], unit: str) -> None:
    names = sorted(values, key=values.__getitem__, reverse=True)
    colours = [_FUSED if name == "fused" else _PEER for name in names]
    bars = axes.barh(names, [values[name] for name in names], color=colours)
    axes.bar_label(
        bars, [f"{amount(values[name])} {unit}" for name in names], fontsize=8, padding=2
    )
    axes.margins(x=0.15)
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.set_xticks([])
    axes.spines[["bottom", "top", "right"]].set_visible(False)


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
