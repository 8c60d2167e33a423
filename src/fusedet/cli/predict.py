"""`fusedet predict`: run a model on images or videos, and summarise the results."""

from collections.abc import Sequence

from fusedet.cli.console import say
from fusedet.cli.hydra_app import Job, run_with_hydra
from fusedet.cli.quoting import quote_names
from fusedet.cli.tables import print_table
from fusedet.commands.predict import predict
from fusedet.commands.prelabel import FRAMES_FOLDER, LABELS_FOLDER, REVIEW_FILE
from fusedet.data.reading.files import DRAWN_FOLDER

_LEAST_SURE_SHOWN = 5


def main(arguments: Sequence[str]) -> None:
    run_with_hydra("predict", [quote_names(a, "classes") for a in arguments], _predict)


def _predict(job: Job) -> float:
    run = predict(*job.for_checkpoint())
    if run.counts:
        rows = ([name, f"{count:,}"] for name, count in run.counts.most_common())
        print_table(["Class", "Found in all frames" if run.videos else "Found"], rows)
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
    written += [f"{FRAMES_FOLDER}/"] * bool(run.videos and run.review)
    written += [f"{LABELS_FOLDER}/", REVIEW_FILE] * bool(run.review)
    drawn = f" and the {'videos' if run.videos else 'pictures'} in {DRAWN_FOLDER}/"
    say(f"\nWrote {', '.join(written)}{drawn * job.values['draw']} to {run.run_dir}")
    return float(run.counts.total())
