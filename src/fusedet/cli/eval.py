"""`fusedet eval`"""

from collections.abc import Sequence

from fusedet.cli.console import say
from fusedet.cli.hydra_app import Job, run_with_hydra
from fusedet.cli.tables import print_coco_figures, print_per_class
from fusedet.training.evaluate import evaluate

_TRAINING_SECTIONS = ("data", "model", "optim")
# Another data set is still shown to the model as its own was.
_PREPROCESSING = ("image_size", "resize")


def main(arguments: Sequence[str]) -> None:
    run_with_hydra("eval", arguments, _evaluate)


def _evaluate(job: Job) -> float:
    values = {key: value for key, value in job.values.items() if key not in _TRAINING_SECTIONS}
    overrides = {k: v for k, v in job.overrides.items() if k.startswith(_TRAINING_SECTIONS)}
    if data_set := overrides.pop("data", None):
        replaced = {f"data.{k}": v for k, v in data_set.items() if k not in _PREPROCESSING}
        overrides = replaced | overrides
    outcome = evaluate(values, overrides)
    say()
    if "coco" in outcome.metrics:
        print_coco_figures(outcome.metrics["coco"])
        say()
    print_per_class(outcome.metrics)
    written = sorted(path.name for path in outcome.run_dir.glob("*.json"))
    say(f"\nWrote {' and '.join(written)} to {outcome.run_dir}")
    return outcome.score
