"""What each verb prints. It returns the figure by which a sweep ranks it.

Each imports its command when it is called, since only some need Lightning, which is slow to load.
"""

import json
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fusedet.cli.jobs import run_command
from fusedet.cli.terminal import (
    print_coco_figures,
    print_comparison,
    print_errors,
    print_per_class,
    print_table,
)
from fusedet.commands.prelabel import REVIEW_FILE
from fusedet.config.arguments import quote_names
from fusedet.config.job import Job
from fusedet.data.label_files import IMAGES_FOLDER
from fusedet.data.reading.file_index import DRAWN_FOLDER, LABELS_FOLDER
from fusedet.reports.console import TITLES, say
from fusedet.reports.page import REPORT_FILE
from fusedet.runs.run_folder import command_line
from fusedet.training.allocator import keep_freed_memory

_LEAST_SURE_SHOWN = 5

_FINDINGS_SHOWN = 10


def main(verb: str, arguments: Sequence[str]) -> None:
    if verb == "predict":
        arguments = [quote_names(argument, "classes") for argument in arguments]
    commands = {"train": train, "eval": evaluate, "predict": predict, "export": export}
    run_command(verb, arguments, (commands | {"audit": audit, "check-data": check_data})[verb])


def train(job: Job) -> float:
    from fusedet.commands import train as command

    if job.on_cpu:
        keep_freed_memory()
    outcome = command.train(job)
    if folds := outcome.metrics.get("folds"):
        keys = [key for key in TITLES if key in folds[0]]
        rows = (
            [str(n), f"{fold['images']:,}", str(fold["epoch"]), *(f"{fold[k]:.3f}" for k in keys)]
            for n, fold in enumerate(folds, start=1)
        )
        print_table(["Fold", "Images", "Best epoch", *(TITLES[key] for key in keys)], rows)
        say("\nThe means of the folds:")
    else:
        say(f"\nBest epoch: {outcome.metrics['epoch']}, on the {outcome.metrics['ops']} backend.")
    print_per_class(outcome.metrics)
    say()
    if (report := outcome.run_dir / REPORT_FILE).is_file():
        say(f"Report    {report}")
    say(f"Metrics   {outcome.run_dir / 'metrics.json'}")
    say(f"Curves    tensorboard --logdir {shlex.quote(str(outcome.run_dir))}")
    if folds:
        say(f"Audit     {command_line('audit', f'ckpt={outcome.run_dir}')}")
    else:
        say(f"Evaluate  {command_line('eval', f'ckpt={outcome.best}')}")
    return outcome.score


def evaluate(job: Job) -> float:
    from fusedet.commands import evaluate as command

    if job.on_cpu:
        keep_freed_memory()
    outcome = command.evaluate(*job.for_checkpoint())
    if "models" in outcome.metrics:
        print_comparison(outcome.metrics)
    else:
        say()
        if "coco" in outcome.metrics:
            print_coco_figures(outcome.metrics["coco"])
            say()
        print_per_class(outcome.metrics)
    if best := outcome.metrics.get("best_f1"):
        say(
            f"\nBest F1: {best['f1']:.3f} at score_threshold={best['score_threshold']} "
            f"(precision {best['precision']:.3f}, recall {best['recall']:.3f}, at IoU 0.5)."
        )
    if errors := outcome.metrics.get("errors"):
        threshold = outcome.metrics["score_threshold"]
        say(f"Precision, recall and the outcomes are counted at score_threshold={threshold}.")
        print_errors(errors)
    kinds = ("*.html", "*.json", "*.png")
    written = [p.name for kind in kinds for p in sorted(outcome.run_dir.glob(kind))]
    say(f"\nWrote {', '.join(written)} to {outcome.run_dir}")
    return outcome.score


def predict(job: Job) -> float:
    from fusedet.commands import predict as command

    keep_freed_memory()
    run = command.predict(*job.for_checkpoint())
    if run.counts:
        columns = {"Found in all frames" if run.videos else "Found": run.counts}
        columns |= {} if run.objects is None else {"Distinct objects": run.objects}
        names = [name for name, _ in run.counts.most_common()]
        rows = ([name, *(f"{counts[name]:,}" for counts in columns.values())] for name in names)
        print_table(["Class", *columns], rows)
    else:
        say(f"\nNothing scored above score_threshold={run.score_threshold}.", "yellow")
    if least_sure := run.review[:_LEAST_SURE_SHOWN]:
        rows = ([i.file_name, f"{i.uncertainty:.2f}", f"{len(i.boxes):,}"] for i in least_sure)
        print_table(["Check first", "Uncertainty", "Boxes"], rows)
    for name, entries in (("images.json", run.images), ("videos.json", run.videos)):
        if skipped := sum("error" in entry for entry in entries):
            say(f"\n{skipped:,} of {len(entries):,} files were skipped. {name} says why.", "yellow")
    written = ["predictions.json", "images.json"] * bool(run.images)
    written += ["frames.jsonl", "videos.json"] * bool(run.videos)
    written += [
        name for name in ("data.yaml", f"{IMAGES_FOLDER}/") if (run.run_dir / name).exists()
    ]
    written += [f"{LABELS_FOLDER}/", REVIEW_FILE] * bool(run.review)
    drawn = f" and the {'videos' if run.videos else 'pictures'} in {DRAWN_FOLDER}/"
    say(f"\nWrote {', '.join(written)}{drawn * job.values['draw']} to {run.run_dir}")
    return float(run.counts.total())


def export(job: Job) -> float:
    from fusedet.commands.export import INT8_FILE, export_checkpoint

    path = export_checkpoint(*job.for_checkpoint())
    megabytes = path.stat().st_size / 1e6
    others = " and metadata.json"
    if (report := path.with_name(INT8_FILE)).is_file():
        _print_int8(json.loads(report.read_bytes()))
        others = f", {INT8_FILE}{others}"
    say(f"\nWrote {path.name} ({megabytes:.1f} MB){others} to {path.parent}")
    return megabytes


def _print_int8(report: Mapping[str, Any]) -> None:
    if not report["layers"]["int8"]:  # The export has said so.
        return
    plain, small = report["float32"], report["int8"]
    keys = [key for key in TITLES if key in plain]
    rows = (
        [
            name,
            *(f"{row[key] or 0:.3f}" for key in keys),
            f"{row['bytes'] / 1e6:.1f}",
            f"{row['ms']:.1f}",
        ]
        for name, row in (("float32", plain), ("int8", small))
    )
    print_table(["Precision", *(TITLES[key] for key in keys), "Size, MB", "Latency, ms"], rows)
    say(
        f"int8 has {small['bytes'] / plain['bytes']:.0%} of the size and "
        f"{plain['ms'] / small['ms']:.2f}x the speed, for one image on {report['hardware']}."
    )


def audit(job: Job) -> float:
    from fusedet.commands import audit as command

    run_dir, findings, names = command.audit(*job.for_checkpoint())
    if findings:
        rows = (
            [name, f["kind"], f["class"] or "-", f["suggested_class"], f"{f['score']:.2f}"]
            for name, f in zip(names[:_FINDINGS_SHOWN], findings, strict=False)
        )
        print_table(["Image", "Fault", "Label", "Model", "Score"], rows, names=4)
    kinds = Counter(finding["kind"] for finding in findings)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    say(f"\nFindings, the likeliest first: {counts or 'none'}.")
    sheets = " and the pictures audit_*.png" * any(run_dir.glob("audit_*.png"))
    say(f"Wrote audit.json{sheets} to {run_dir}")
    return float(len(findings))


def check_data(job: Job) -> float:
    from fusedet.commands import check_data as command

    run_dir, data, reports = command.check_data(job)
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
