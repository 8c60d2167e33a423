"""`fusedet eval`: evaluate a model and print its metrics."""

from collections.abc import Sequence

from fusedet.cli.console import say
from fusedet.cli.hydra_app import Job, run_with_hydra
from fusedet.cli.tables import print_coco_figures, print_errors, print_per_class
from fusedet.commands.evaluate import evaluate
from fusedet.training.allocator import keep_freed_memory


def main(arguments: Sequence[str]) -> None:
    run_with_hydra("eval", arguments, _evaluate)


def _evaluate(job: Job) -> float:
    if job.on_cpu:
        keep_freed_memory()
    outcome = evaluate(*job.for_checkpoint())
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
