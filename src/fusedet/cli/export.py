"""`fusedet export`: write a checkpoint as an ONNX or pt2 file."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fusedet.cli.console import say
from fusedet.cli.hydra_app import Job, run_with_hydra
from fusedet.cli.tables import TITLES, print_table
from fusedet.commands.export import INT8_FILE, export_checkpoint


def main(arguments: Sequence[str]) -> None:
    run_with_hydra("export", arguments, _export)


def _export(job: Job) -> float:
    path = export_checkpoint(*job.for_checkpoint())
    megabytes = path.stat().st_size / 1e6
    others = " and metadata.json"
    if (report := path.with_name(INT8_FILE)).is_file():
        _print_comparison(json.loads(report.read_bytes()))
        others = f", {INT8_FILE}{others}"
    say(f"\nWrote {path.name} ({megabytes:.1f} MB){others} to {path.parent}")
    return megabytes


def _print_comparison(report: Mapping[str, Any]) -> None:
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
