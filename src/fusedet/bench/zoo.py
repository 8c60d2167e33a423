"""Measures the size and speed of the model zoo's entries, all timed in the same rounds."""

import argparse
import statistics
from collections.abc import Callable, Mapping, Sequence
from importlib import resources

from rich.console import Console
from rich.table import Table

from fusedet import ops
from fusedet.bench.comparison.workload import BACKENDS, TrainingStep, Workload
from fusedet.bench.measuring import Step, hardware, multiply_adds, speedup, time_interleaved
from fusedet.config.job import compose_job
from fusedet.config.resolve import resolve
from fusedet.config.schema import CONFIGS
from fusedet.errors import UserError
from fusedet.models.build import parameter_count
from fusedet.ops.switch import Backend
from fusedet.training.assembly import new_model
from fusedet.training.trainer import make_trainer

_BASELINE = "ssd_resnet"


def entries() -> list[str]:
    """The names of the model zoo's entries, the default first."""
    files = [file.name for file in (resources.files(CONFIGS) / "model").iterdir()]
    names = [file.removesuffix(".yaml") for file in files if file.endswith(".yaml")]
    return sorted(names, key=lambda name: (name != _BASELINE, name))


def workload_of(
    entry: str, size: int, batch: int, device: str, precision: str = "auto"
) -> Workload:
    """Make an entry's workload from random weights and generated shapes, with no download."""
    settings = {"model": entry, "data.image_size": size, "data.batch_size": batch}
    settings |= {"trainer.accelerator": device, "trainer.precision": precision}
    return workload_from(settings)


def workload_from(settings: Mapping[str, object]) -> Workload:
    config, data = resolve(compose_job("train", settings))
    trainer = make_trainer(config.trainer, quiet=True)
    model = new_model(config, data)[0]
    return Workload.prepared(config, data, model, data.classes, trainer)


def size_table(workloads: Mapping[str, Workload]) -> Table:
    table = Table("Entry", "Parameters, M", "Multiply-adds, G", title="Size", box=None)
    for entry, workload in workloads.items():
        work = multiply_adds(workload.model, workload.images)
        table.add_row(entry, f"{parameter_count(workload.model) / 1e6:.1f}", f"{work / 1e9:.2f}")
    return table


def speed_table(
    title: str,
    workloads: Mapping[str, Workload],
    step_of: Callable[[Workload, Backend], Step],
    rounds: int,
    capture: bool,
) -> Table:
    baseline = next(iter(workloads))
    steps = {f"{entry} {b}": step_of(w, b) for entry, w in workloads.items() for b in BACKENDS}
    seconds = time_interleaved(steps, workloads[baseline].device, rounds, capture)
    columns = ["Entry", "Reference, ms", "Fused, ms", "Speed-up", f"Fused, against {baseline}"]
    table = Table(*columns, title=title, box=None)
    for entry in workloads:
        plain, fused = (seconds[f"{entry} {backend}"] for backend in BACKENDS)
        times = [f"{1000 * statistics.median(samples):,.1f}" for samples in (plain, fused)]
        ratios = [str(speedup(slow, fused)) for slow in (plain, seconds[f"{baseline} fused"])]
        table.add_row(entry, *times, *ratios)
    return table


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", default=entries(), help=", ".join(entries()))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=300)
    parser.add_argument("--precision", default="auto", choices=["auto", "32-true", "bf16-mixed"])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args(arguments)
    if unknown := [entry for entry in options.entries if entry not in entries()]:
        parser.error(f"there is no entry {unknown[0]}. Choose from: {', '.join(entries())}")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    console, rounds = Console(width=120), options.rounds
    with ops.backend("fused"):
        try:
            workloads = {
                entry: workload_of(
                    entry, options.size, options.batch, options.device, options.precision
                )
                for entry in options.entries
            }
        except UserError as error:
            parser.error(str(error))
        first = next(iter(workloads.values()))
        setup = f"{hardware(first.device)}, {first.precision}"
        console.print(f"Batch {options.batch} at {options.size} px: {setup}")
        console.print(size_table(workloads))
        # A training step captures itself.
        console.print(speed_table("Training step", workloads, TrainingStep, rounds, capture=False))
        console.print(speed_table("Inference", workloads, _inference, rounds, capture=True))


def _inference(workload: Workload, backend: Backend) -> Step:
    return workload.inference(backend, len(workload.images))


if __name__ == "__main__":
    main()
