"""`fusedet train`"""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from fusedet.cli.console import say
from fusedet.cli.hydra_app import Job, run_with_hydra
from fusedet.cli.tables import print_per_class
from fusedet.models.weight_files import checkpoint_path
from fusedet.training import fit


def main(arguments: Sequence[str]) -> None:
    run_with_hydra("train", arguments, _train)


def _train(job: Job) -> float:
    if job.values["resume"]:
        outcome = fit.resume(Path(job.values["resume"]).expanduser(), job.overrides)
    else:
        outcome = fit.train(job.values)
    best = shlex.quote(str(checkpoint_path(outcome.run_dir, "best")))
    evaluate = "python eval.py" if Path(sys.argv[0]).name == "train.py" else "fusedet eval"
    say(f"\nBest epoch: {outcome.metrics['epoch']}, on the {outcome.metrics['ops']} path.")
    print_per_class(outcome.metrics)
    say(f"\nMetrics   {outcome.run_dir / 'metrics.json'}")
    say(f"Curves    tensorboard --logdir {shlex.quote(str(outcome.run_dir))}")
    say(f"Evaluate  {evaluate} ckpt={best}")
    return outcome.score
