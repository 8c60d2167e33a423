"""`fusedet check-data`: validate a data set and print its statistics."""

from collections.abc import Sequence

from fusedet.cli.console import say
from fusedet.cli.hydra_app import Job, run_with_hydra
from fusedet.cli.tables import print_table
from fusedet.commands.check_data import check_data


def main(arguments: Sequence[str]) -> None:
    run_with_hydra("check-data", arguments, _check)


def _check(job: Job) -> float:
    run_dir, data, reports = check_data(job.values, job.overrides)
    with_boxes = any(report.sides for report in reports.values())
    rows = [["(images)", *(f"{len(records):,}" for records in data.splits.values())]]
    for name, report in reports.items():
        rows.append([name, *(f"{count:,}" for count in report.counts.values())])
        if report.sides:
            small, median, large = report.sides
            rows[-1] += [f"{median:.0f} ({small:.0f}-{large:.0f})", f"{report.coverage:.0%}"]
    print_table(["Class", *data.splits, *["Box side, px", "Fit an anchor"] * with_boxes], rows)
    if with_boxes:
        say("Sides are medians, with the 5th and 95th percentile, in the network's input.")
    for split in ("train", "val"):
        if absent := [name for name, report in reports.items() if report.counts.get(split) == 0]:
            say(f"No labels in {split}: {', '.join(absent)}.", "yellow")
    say(f"\nWrote SPLIT.coco.json and the contact sheets SPLIT.png to {run_dir}")
    return float(len(data.problems))
