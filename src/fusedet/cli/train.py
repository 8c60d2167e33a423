"""`fusedet train`: train or resume a run, and print its metrics."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from fusedet.cli.console import say
from fusedet.cli.hydra_app import Job, run_with_hydra
from fusedet.cli.tables import print_per_class
from fusedet.commands import train as command
from fusedet.reports.page import REPORT_FILE
from fusedet.runs.folder import command_line
from fusedet.training.allocator import keep_freed_memory


def main(arguments: Sequence[str]) -> None:
    run_with_hydra("train", arguments, _train)


def _train(job: Job) -> float:
    if job.on_cpu:
        keep_freed_memory()
    if job.values["resume"]:
        outcome = command.resume(
            Path(job.values["resume"]).expanduser(), job.overrides, arguments=job.arguments
        )
    else:
        outcome = command.train(job.values, job.overrides, arguments=job.arguments)
    say(f"\nBest epoch: {outcome.metrics['epoch']}, on the {outcome.metrics['ops']} backend.")
    print_per_class(outcome.metrics)
    say()
    if (report := outcome.run_dir / REPORT_FILE).is_file():
        say(f"Report    {report}")
    say(f"Metrics   {outcome.run_dir / 'metrics.json'}")
    say(f"Curves    tensorboard --logdir {shlex.quote(str(outcome.run_dir))}")
    say(f"Evaluate  {command_line('eval', f'ckpt={outcome.best}')}")
    return outcome.score
