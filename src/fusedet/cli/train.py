"""`fusedet train`"""

import shlex
from collections.abc import Sequence
from pathlib import Path

from fusedet.cli.console import say
from fusedet.cli.hydra_app import Job, run_with_hydra
from fusedet.cli.tables import print_per_class
from fusedet.models.weight_files import checkpoint_path
from fusedet.training import fit
from fusedet.training.run_folder import command_line


def main(arguments: Sequence[str]) -> None:
    run_with_hydra("train", arguments, _train)


def _train(job: Job) -> float:
    if job.values["resume"]:
        outcome = fit.resume(Path(job.values["resume"]).expanduser(), job.overrides)
    else:
        outcome = fit.train(job.values, job.overrides)
    best = checkpoint_path(outcome.run_dir, "best")
    say(f"\nBest epoch: {outcome.metrics['epoch']}, on the {outcome.metrics['ops']} path.")
    print_per_class(outcome.metrics)
    say(f"\nMetrics   {outcome.run_dir / 'metrics.json'}")
    say(f"Curves    tensorboard --logdir {shlex.quote(str(outcome.run_dir))}")
    say(f"Evaluate  {command_line('eval', f'ckpt={best}')}")
    return outcome.score
