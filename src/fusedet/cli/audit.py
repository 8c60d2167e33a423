"""`fusedet audit`: rank the likely faults in a data set's labels."""

from collections import Counter
from collections.abc import Sequence

from fusedet.cli.console import say
from fusedet.cli.hydra_app import Job, run_with_hydra
from fusedet.cli.tables import print_table
from fusedet.commands.audit import audit

_LISTED = 10


def main(arguments: Sequence[str]) -> None:
    run_with_hydra("audit", arguments, _audit)


def _audit(job: Job) -> float:
    run_dir, findings, names = audit(*job.for_checkpoint())
    if findings:
        rows = (
            [name, f["kind"], f["class"] or "-", f["suggested_class"], f"{f['score']:.2f}"]
            for name, f in zip(names[:_LISTED], findings, strict=False)
        )
        print_table(["Image", "Fault", "Label", "Model", "Score"], rows, names=4)
    kinds = Counter(finding["kind"] for finding in findings)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    say(f"\nFindings, the likeliest first: {counts or 'none'}.")
    sheets = " and the pictures audit_*.png" * any(run_dir.glob("audit_*.png"))
    say(f"Wrote audit.json{sheets} to {run_dir}")
    return float(len(findings))
