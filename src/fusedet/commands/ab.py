"""`ab`: the fused backend against the reference, for one model on one data set."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt

from fusedet import ops
from fusedet.bench.comparison import agreement, chart, end_to_end, runtimes, torchvision_ssd
from fusedet.bench.comparison.model_operators import operator_table
from fusedet.bench.comparison.workload import BACKENDS, TrainingStep, Workload
from fusedet.bench.measuring import (
    hardware,
    kernel_seconds,
    multiply_adds,
    paired_difference,
    peak_bytes,
    summary,
    time_interleaved,
)
from fusedet.checkpoints.reader import Checkpoint, read_checkpoint
from fusedet.commands.evaluate import evaluate
from fusedet.commands.train import train
from fusedet.config.job import Job
from fusedet.config.resolve import resolve
from fusedet.config.schema import RunConfig
from fusedet.data import DetectionData
from fusedet.detection import MultiBoxLoss
from fusedet.errors import UserError
from fusedet.models.build import parameter_count, restore_model
from fusedet.runs.run_folder import new_run, replaced_atomically, write_json
from fusedet.settings import Settings, checked, with_overrides
from fusedet.training.assembly import new_model
from fusedet.training.batch_size import choose_batch_size
from fusedet.training.trainer import make_trainer

log = logging.getLogger(__name__)

_FOR_ONE_RUN = {"ops": "fused", "run_dir": None, "resume": None, "patience": None}
_INFERENCE_SECONDS = 5.0


class AbConfig(Settings):
    """The keys of configs/ab.yaml that training does not have."""

    ckpt: str | None
    split: Literal["val", "test", "train"]
    classes: PositiveInt | None
    rounds: Annotated[int, Field(ge=2)] | None
    run_dir: str | None
    compile: bool
    torchvision: bool
    operators: bool
    end_to_end: bool
    trainings: bool
    runtimes: bool
    seeds: PositiveInt


def compare(job: Job) -> tuple[Path, dict[str, Any]]:
    """Compares the backends for a job of configs/ab.yaml, and returns the folder and ab.json."""
    own = AbConfig.model_fields.keys()
    asked = checked(AbConfig, {key: job.values[key] for key in own & job.values.keys()})
    _check_combination(asked)
    overrides = _checkpoint_overrides(job) if asked.ckpt else {}
    stored = read_checkpoint(Path(asked.ckpt).expanduser()) if asked.ckpt else None
    training = replace(job, values={k: v for k, v in job.values.items() if k not in own})
    if stored is not None:
        # The trainer is this command's, since the checkpoint's may be that of another machine.
        values = stored.config | {"trainer": job.values["trainer"]} | _FOR_ONE_RUN
        training = Job(with_overrides(values, overrides), {})
    with new_run(asked.run_dir) as make_folder, ops.backend("fused"):
        config, data = resolve(training, {"train", asked.split if stored else "val"}, scored=stored)
        workload, classes = _workload(asked, config, data, stored, training)
        run_dir = make_folder()
        report: dict[str, Any] = {"setup": _setup(workload, classes)}
        _time_steps(workload, asked, report)
        log.info("Comparing both backends with float64.")
        report["agreement"] = agreement.compare(workload)
        report["agreement_rule"] = agreement.explanation(workload)
        report["agree"] = all(row["passes"] for row in report["agreement"].values())
        speedups, best = report["train_step"]["speedup"], report["train_step"]["best_peer"]
        report = {
            "train_step_speedup": speedups["reference"]["median"],
            "train_step_speedup_vs_best": speedups[best]["median"],
            "best_peer": best,
        } | report
        with replaced_atomically(run_dir / "ab.png") as file:
            chart.draw(report, file)
        # The extras can take long, and what is known by then must not be lost with them.
        write_json(run_dir / "ab.json", report)
        for key, result in _extras(workload, asked, overrides, training.auto, run_dir):
            report[key] = result
            write_json(run_dir / "ab.json", report)
    return run_dir, report


def _check_combination(asked: AbConfig) -> None:
    if asked.ckpt and (asked.classes or asked.trainings or asked.end_to_end):
        raise UserError("classes, trainings and end_to_end need a new model. Remove them, or ckpt.")
    if asked.seeds > 1 and not asked.trainings:
        raise UserError(f"seeds={asked.seeds} counts pairs of trainings. Add trainings=true.")


def _checkpoint_overrides(job: Job) -> dict[str, Any]:
    overrides = job.stored_overrides(("data", "model", "optim", "experiment", "seed", "cuda_graph"))
    for key in overrides:
        if key.startswith(("model", "experiment")) and not key.startswith("model.postprocess."):
            raise UserError(f"{key} is fixed by the checkpoint. Remove it, or ckpt.")
    return overrides


def _workload(
    asked: AbConfig,
    config: RunConfig,
    data: DetectionData,
    stored: Checkpoint | None,
    job: Job,
) -> tuple[Workload, int]:
    trainer = make_trainer(config.trainer)
    if trainer.world_size > 1:
        raise UserError("ab compares the backends on one device. Set trainer.devices=1.")
    if stored is not None:
        model, classes = restore_model(stored, config.model, config.data.image_size), stored.classes
    else:
        classes = data.classes
        if asked.classes is not None:
            if asked.classes < len(classes):
                raise UserError(
                    f"classes={asked.classes}, but the data has {len(classes)}. Raise it."
                )
            classes = [
                *classes,
                *(f"unseen {index}" for index in range(len(classes), asked.classes)),
            ]
        model = new_model(config, replace(data, classes=classes), auto=job.auto)[0]
    if asked.torchvision and not isinstance(getattr(model, "loss", None), MultiBoxLoss):
        raise UserError(
            "torchvision=true compares SSD's loss, so it needs a detector with model/loss=multibox."
        )
    if job.fits_batch_size:
        config = config.replaced(
            {"data.batch_size": choose_batch_size(config, trainer, data, model)}
        )
    return Workload.prepared(config, data, model, classes, trainer), len(classes)


def _time_steps(workload: Workload, asked: AbConfig, report: dict[str, Any]) -> None:
    device, size = workload.device, len(workload.images)
    log.info("Timing the training step%s.", ", once it is compiled" * asked.compile)
    peers, steps = workload.in_each_precision(), {"fused": TrainingStep(workload, "fused")}
    for suffix, peer in peers.items():
        steps[f"reference{suffix}"] = TrainingStep(peer, "reference")
        if asked.compile:
            compiled = torch.compile(peer.task.compute_losses, dynamic=False)
            steps[f"compile{suffix}"] = TrainingStep(peer, "reference", compiled)
    if device.type == "cuda" and workload.config.cuda_graph:
        steps["reference uncaptured"] = TrainingStep(workload, "reference", capture=False)
    if asked.torchvision:  # Its loss waits for the device, so it cannot be captured.
        steps["torchvision"] = TrainingStep(
            workload, "reference", torchvision_ssd.compute_losses, capture=False
        )
    report["train_step"] = summary(time_interleaved(steps, device, asked.rounds, capture=False))
    report["setup"]["captured"] = [n for n in reversed(steps) if steps[n].step.is_captured]
    if device.type == "cuda":
        busy = {name: 1000 * kernel_seconds(step) for name, step in steps.items()}
        report["train_step"]["busy"] = {n: busy[n] / report["train_step"]["ms"][n] for n in busy}
    del steps

    log.info("Timing inference, and measuring memory.")
    wanted = asked.runtimes and device.type == "cpu"
    exported = runtimes.as_onnx(workload.model, workload.whole_images(1)) if wanted else None
    for key, images in (("inference_1", 1), ("inference_batch", size)):
        networks = {"fused": workload.inference("fused", images)}
        for suffix, peer in peers.items():
            networks[f"reference{suffix}"] = peer.inference("reference", images)
            if asked.compile:
                networks[f"compile{suffix}"] = peer.inference("reference", images, compiled=True)
        if exported:
            networks |= runtimes.runtime_steps(exported, workload.whole_images(images))
        capture = workload.config.cuda_graph
        report[key] = summary(
            time_interleaved(networks, device, asked.rounds, capture, _INFERENCE_SECONDS)
        )
    report["peak_memory_mb"] = {}
    for backend in BACKENDS:
        # Uncaptured, since a graph's memory is set aside for good.
        step = TrainingStep(workload, backend, capture=False)
        step()
        report["peak_memory_mb"][backend] = (peak_bytes(step, device) + step.resident_bytes()) / 1e6


def _extras(
    workload: Workload,
    asked: AbConfig,
    overrides: Mapping[str, Any],
    auto: frozenset[str],
    run_dir: Path,
) -> Iterator[tuple[str, Any]]:
    training = workload.config.stored({})
    if asked.operators:
        log.info("Timing each operator.")
        yield "operators", operator_table(workload, asked.rounds)
    if asked.torchvision:
        log.info("Timing augmentation.")
        yield "augmentation", torchvision_ssd.compare_augmentation(workload, asked.rounds)
    if asked.end_to_end:
        log.info("Training from the files on disk.")
        yield (
            "end_to_end",
            {backend: end_to_end.measure(workload, backend, asked.rounds) for backend in BACKENDS},
        )
    if asked.trainings:
        yield from _paired_trainings(
            Job(training, {}, auto), asked.seeds, workload.task.headline, run_dir
        )
    if asked.ckpt:
        scoring = {"ckpt": asked.ckpt, "split": asked.split, "trainer": training["trainer"]}
        changes = {k: v for k, v in overrides.items() if k.startswith(("data.", "model."))}
        changes["data.batch_size"], metrics = workload.config.data.batch_size, {}
        for backend in BACKENDS:
            log.info("\nScoring on the %s backend.", backend)
            run = evaluate(scoring | {"ops": backend, "run_dir": str(run_dir / backend)}, changes)
            metrics[backend] = {key: run.metrics[key] for key in workload.task.headline}
        yield "checkpoint", metrics


def _paired_trainings(
    job: Job, pairs: int, figures: Collection[str], run_dir: Path
) -> Iterator[tuple[str, Any]]:
    """Trains both backends from each seed, which fixes start and data, and reports each pair."""
    scores: dict[str, dict[str, list[float]]] = {b: {key: [] for key in figures} for b in BACKENDS}
    seeds = range(job.values["seed"], job.values["seed"] + pairs)
    for done, seed in enumerate(seeds, start=1):
        for backend in BACKENDS:
            log.info("\nTraining on the %s backend, from seed %d.", backend, seed)
            folder = run_dir / (backend if pairs == 1 else f"{backend}_{seed}")
            own = {"ops": backend, "seed": seed, "run_dir": str(folder)}
            metrics = train(replace(job, values=job.values | own)).metrics
            for key in figures:
                scores[backend][key].append(metrics[key])
        yield "trainings", {b: {key: fmean(scores[b][key]) for key in figures} for b in BACKENDS}
        if done > 1:
            gaps = {
                k: paired_difference(scores["fused"][k], scores["reference"][k]) for k in figures
            }
            yield "paired", {"seeds": list(seeds[:done]), "scores": scores, "difference": gaps}


def _setup(workload: Workload, classes: int) -> dict[str, Any]:
    config = workload.config
    return {
        "model": config.model["name"],
        "image_size": config.data.image_size,
        "training_size": config.data.training_size,
        "batch_size": config.data.batch_size,
        "classes": classes,
        "seed": config.seed,
        "parameters": parameter_count(workload.model),
        "multiply_adds": multiply_adds(workload.model, workload.whole_images(1)),
        "precision": workload.precision,
        "hardware": hardware(workload.device),
        "torch": str(torch.__version__),
    }
