"""`fusedet ab`: compare the fused and reference backends."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from fusedet.bench.comparison.chart import amount, describe, timing_titles
from fusedet.bench.measuring import Ratio
from fusedet.cli.jobs import run_command
from fusedet.cli.terminal import print_table
from fusedet.commands.ab import compare
from fusedet.config.job import Job
from fusedet.reports.console import TITLES, say

_ERRORS = {
    "largest_difference": "Largest difference",
    "fused_error": "Fused error",
    "reference_error": "Reference error",
    "nudged_error": "Nudged error",
    "allowed_error": "Allowed error",
    "float64_difference": "In float64",
}
_VERDICTS = {"ok": "ok", "fails": "FAILS", "inconclusive": "inconclusive"}


def main(arguments: Sequence[str]) -> None:
    unpassed: list[Mapping[str, Any]] = []

    def command(job: Job) -> float:
        run_dir, report = compare(job)
        _print(report)
        say(f"\nWrote ab.json and ab.png to {run_dir}")
        if "trainings" in report:
            say(f"Curves  tensorboard --logdir {shlex.quote(str(run_dir))}")
        unpassed.extend(row for row in report["agreement"].values() if not row["passes"])
        return float(report["train_step_speedup"])

    run_command("ab", arguments, command)
    if any(
        part["verdict"] == "fails" for row in unpassed for part in (row, *row["calls"].values())
    ):
        sys.exit(
            "The backends differ by more than rounding explains. `fusedet doctor` checks each "
            "kernel, and ops=reference trains without them."
        )
    if unpassed:
        sys.exit(
            "Rounding is too large in this precision to tell whether the backends agree. "
            "Compare them with trainer.precision=32-true."
        )


def _print_agreement(rows: Mapping[str, Any]) -> None:
    print_table(
        ["Whole model", *_ERRORS.values(), ""],
        (
            [name.title(), *(f"{row[key]:.1e}" for key in _ERRORS), _VERDICTS[row["verdict"]]]
            for name, row in rows.items()
        ),
    )
    for name, row in rows.items():
        if row["verdict"] == "inconclusive":
            say(
                f"Rounding explains an error of {row['allowed_error']:.0%} in the whole model's "
                f"{name}, so that row is no evidence. The calls below decide."
            )
    print_table(
        ["Call by call", "Operator", "Results", "Inconclusive", "Fused error", "Allowed error", ""],
        (
            [
                "" if index else name.title(),
                operator,
                *(str(calls[key]) for key in ("results", "inconclusive")),
                *(f"{calls[key]:.1e}" for key in ("fused_error", "allowed_error")),
                _VERDICTS[calls["verdict"]],
            ]
            for name, row in rows.items()
            for index, (operator, calls) in enumerate(row["calls"].items())
        ),
        names=2,
    )


def _print(report: Mapping[str, Any]) -> None:
    setup = report["setup"]
    say(f"\n{describe(setup)}", "bold")
    say(
        f"{setup['parameters'] / 1e6:.1f} M parameters, and "
        f"{amount(setup['multiply_adds'] / 1e9)} G multiply-adds per image."
    )
    if captured := setup["captured"]:
        say(f"Training steps captured as CUDA graphs: {', '.join(captured)}.")
    titles = timing_titles(report) | {"augmentation": "Files to a batch"}
    rows = []
    for key in filter(report.__contains__, titles):
        ms, speedups = report[key]["ms"], report[key]["speedup"]
        for index, (name, ratio) in enumerate(speedups.items()):
            times = [f"{amount(ms[column])} ms" for column in (name, "fused")]
            best = " (best)" * (name == report[key]["best_peer"] and len(speedups) > 1)
            rows.append(["" if index else titles[key], name + best, *times, str(Ratio(**ratio))])
    peaks = report["peak_memory_mb"]
    rows.append(["Peak memory", "reference", *(f"{amount(mb)} MB" for mb in peaks.values()), ""])
    print_table(["", "Against", "Its cost", "Fused", "Speed-up (quartiles)"], rows, names=2)
    if busy := report["train_step"].get("busy"):
        shares = ", ".join(f"{name} {share:.0%}" for name, share in busy.items())
        say(f"The share of a training step in which the GPU runs a kernel: {shares}.")
    if "compile" not in report["train_step"]["ms"]:
        say("torch.compile may be a faster peer. compile=true times it.")
    _print_agreement(report["agreement"])
    say(report["agreement_rule"])
    if operators := report.get("operators"):
        print_table(
            [
                "Forward and backward",
                "Per image",
                "Uses",
                "Reference, ms",
                "Fused, ms",
                "Speed-up (quartiles)",
                "Of the limit",
            ],
            (
                [
                    row["operator"],
                    row["setting"],
                    str(row["count"]),
                    *map(amount, row["ms"].values()),
                    str(Ratio(**row["speedup"]["reference"])),
                    f"{row['share_of_bandwidth']:.0%}",
                ]
                for row in operators["rows"]
            ),
            names=2,
        )
        bandwidth = amount(operators["gb_per_second"])
        say(f"The limit moves every tensor once, at the {bandwidth} GB/s of a copy.")
    if backends := report.get("end_to_end"):
        print_table(
            ["Images per second", "Resident batch", "From files", "Ratio (quartiles)"],
            (
                [
                    backend,
                    amount(row["resident_images_per_second"]),
                    amount(row["images_per_second"]),
                    str(Ratio(**row["share"])),
                ]
                for backend, row in backends.items()
            ),
        )
    for key in filter(report.__contains__, ("checkpoint", "trainings")):
        print_table(
            [key.title(), *(TITLES[figure] for figure in report[key]["fused"])],
            (
                [backend, *(f"{score:.4f}" for score in row.values())]
                for backend, row in report[key].items()
            ),
        )
    if paired := report.get("paired"):
        say(f"Fused less reference over {len(paired['seeds'])} seeds, with the 95% interval:")
        for key, gap in paired["difference"].items():
            say(f"  {TITLES[key]} {gap['mean']:+.4f} ({gap['low']:+.4f} to {gap['high']:+.4f})")
