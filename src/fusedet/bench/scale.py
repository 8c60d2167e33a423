"""Times data reading, loading and mAP at COCO's size and a tenth of it, with the loader's memory.

Run it on an idle Linux machine: `python -m fusedet.bench.scale`. The images are tiny, so that
what grows with their number is not hidden behind decoding.
"""

import argparse
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from rich.console import Console
from rich.table import Table

from fusedet.bench import generated_photos
from fusedet.config.schema import TrainerConfig
from fusedet.data.config import DataConfig
from fusedet.data.dataset import load_data
from fusedet.detection import Detections
from fusedet.metrics.average_precision import coco_metrics
from fusedet.training.loaders import Loaders
from fusedet.training.trainer import make_trainer

_SIZE = (48, 64)
_DETECTIONS_PER_BOX = 14


def measure(root: Path, workers: int, epochs: int) -> tuple[dict[str, float], list[float]]:
    """The seconds of each stage, and the megabytes of all processes as each epoch ends."""
    multiprocessing.set_start_method("fork", force=True)  # as in training
    config = DataConfig(
        kind="folder",
        root=str(root),
        image_size=(64, 64),
        batch_size=64,
        workers=workers,
        cache_gb=0,
    )
    trainer = make_trainer(TrainerConfig.model_validate({"accelerator": "cpu"}), quiet=True)
    marks = [time.perf_counter()]
    data = load_data(config, ("train", "val"), "detect")
    loaders = Loaders(config, data.splits["train"], data.splits["val"])
    marks.append(time.perf_counter())

    loaders.trainer = trainer
    loader: Any = loaders.train_dataloader()
    megabytes = []
    for epoch in range(epochs):
        loader.sampler.set_epoch(epoch)
        for _ in loader:
            pass
        family = [psutil.Process(), *psutil.Process().children()]
        # Proportional set size, which counts a shared page once.
        megabytes.append(sum(process.memory_full_info().pss for process in family) / 1e6)
    marks.append(time.perf_counter())

    truths = [record.truth for record in data.splits["val"]]
    coco_metrics(truths, [_guesses(truth.boxes, truth.labels) for truth in truths], data.classes)
    marks.append(time.perf_counter())
    read, loaded, scored = (end - start for start, end in itertools.pairwise(marks))
    return {"Reading": read, "An epoch": loaded / epochs, "mAP": scored}, megabytes


def _guesses(boxes: Any, labels: Any) -> Detections:
    near = torch.tensor(boxes).repeat(_DETECTIONS_PER_BOX, 1)
    scores = torch.rand(len(near)).sort(descending=True).values
    return Detections(
        near + torch.rand_like(near), scores, torch.tensor(labels).repeat(_DETECTIONS_PER_BOX)
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=118_000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 8])
    options = parser.parse_args(arguments)
    if options.images < 10 or options.epochs < 1 or min(options.workers) < 0:
        parser.error("it needs at least 10 images, 1 epoch and 0 workers")
    small, large = options.images // 10, options.images
    # The small set comes before and after each large one, so that a drifting machine cancels out.
    plan = [(small, options.workers[0])]
    for workers in options.workers:
        plan += [(large, workers), (small, workers)]
    table = Table(
        "Images", "Workers", "Reading, s", "An epoch, s", "mAP, s", "MB after each epoch", box=None
    )
    seconds: dict[int, list[dict[str, float]]] = {small: [], large: []}
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        for images in seconds:
            generated_photos.write(Path(folder, str(images)), images, _SIZE)
        for images, workers in plan:
            stages, megabytes = pool.submit(
                measure, Path(folder, str(images)), workers, options.epochs
            ).result()
            seconds[images].append(stages)
            times = (f"{value:.3g}" for value in stages.values())
            table.add_row(
                f"{images:,}", str(workers), *times, ", ".join(f"{mb:,.0f}" for mb in megabytes)
            )
    growth = [
        statistics.mean(run[stage] for run in seconds[large])
        / statistics.mean(run[stage] for run in seconds[small])
        for stage in stages
    ]
    table.add_row("Ten times", "", *(f"{factor:.1f}x" for factor in growth))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
