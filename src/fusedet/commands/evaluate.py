"""`eval`: scoring a checkpoint, an exported model or a file of detections."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ConfigDict, NonNegativeFloat, NonNegativeInt

from fusedet import gpus, ops
from fusedet.commands.opening import check_changeable, open_checkpoint
from fusedet.config.schema import EvalConfig, autocast_dtype
from fusedet.data.coco_json import read_results
from fusedet.data.loading.batches import EpochSampler, Samples
from fusedet.data.loading.loader import batches_within, make_loader
from fusedet.deploy.evaluator import EVALUATORS, DetectionEvaluator
from fusedet.deploy.exported_model import format_of
from fusedet.detection import Detections, GroundTruth
from fusedet.errors import UserError
from fusedet.metrics.average_precision import coco_metrics, voc07_average_precision
from fusedet.metrics.caps import report_max_dets
from fusedet.metrics.matching import ImageMatches
from fusedet.metrics.mistakes import error_breakdown
from fusedet.metrics.precision_recall import analyse_detections
from fusedet.reports import page
from fusedet.reports.console import progress_bar
from fusedet.reports.mistake_sections import mistake_sections
from fusedet.runs.growing_results import GrowingResults
from fusedet.runs.run_folder import Run, beside_model, is_follower, new_run, write_json
from fusedet.settings import Settings, checked

log = logging.getLogger(__name__)

WriteReport = Callable[[Path], None]
KeepResults = Callable[[list[dict[str, Any]]], None]


class _Placement(Settings):
    """The keys under `trainer` that evaluation follows."""

    model_config = ConfigDict(extra="ignore")

    accelerator: str = "auto"
    devices: int | str | list[int] = 1
    precision: int | str = "auto"
    limit_val_batches: NonNegativeInt | NonNegativeFloat = 1.0
    enable_progress_bar: bool = True

    def device(self) -> str:
        """The torch device that these keys stand for. Of several, it is the first."""
        if self.devices not in (1, "auto") and not (
            isinstance(self.devices, list) and len(self.devices) == 1
        ):
            log.info("Evaluation runs on one device, whatever trainer.devices is.")
        index = self.devices[0] if isinstance(self.devices, list) and self.devices else None
        if self.accelerator == "gpu" and torch.backends.mps.is_available():
            return "mps"
        if self.accelerator in ("gpu", "cuda") or (
            self.accelerator == "auto" and index is not None
        ):
            return f"cuda:{next(iter(gpus.usable_gpus()), 0) if index is None else index}"
        return self.accelerator


def evaluate(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> Run:
    """Scores a model, and writes the metrics, the predictions and the pictures to `run_dir`.

    Args:
        values: The keys of `EvalConfig`.
        overrides: Dotted keys of the model's stored config.
    """
    config = checked(EvalConfig, values)
    default = beside_model(config.ckpt, "eval")
    with new_run(config.run_dir, default) as make_folder, GrowingResults(make_folder) as files:
        keep = None if is_follower() else partial(files.add, "predictions.json")
        metrics, write_report = score(config, overrides, keep)
        run_dir = make_folder() if is_follower() else files.folder
        if not is_follower():
            write_json(run_dir / "metrics.json", metrics)
            write_report(run_dir)
    return Run(run_dir, metrics, metrics["map"] if "map" in metrics else metrics["top1"])


def score(
    config: EvalConfig, overrides: Mapping[str, Any], keep: KeepResults | None = None
) -> tuple[dict[str, Any], WriteReport]:
    """The metrics, and a function that writes the other files to a folder.

    With `keep`, predictions.json is not among those: its rows go to `keep`, batch by batch.
    """
    check_changeable(overrides)
    if config.ckpt:
        with ops.backend(config.ops):
            return _score_model(config, config.ckpt, overrides, keep)
    files = (Path(name or "").expanduser() for name in (config.predictions, config.annotations))
    truths, detections, classes = read_results(*files)
    metrics = coco_metrics(truths, detections, classes, config.max_dets) | {"ops": None}
    matches = _match(metrics, truths, detections, config)

    def write_report(folder: Path) -> None:
        sections = mistake_sections(matches, metrics, pictures=folder)
        page.write_page(folder, metrics, summary=config.predictions, **sections)

    return metrics, write_report


def _score_model(
    config: EvalConfig, ckpt: str, overrides: Mapping[str, Any], keep: KeepResults | None
) -> tuple[dict[str, Any], WriteReport]:
    placement = checked(_Placement, config.trainer.model_dump(), "trainer")
    if placement.limit_val_batches == 0:
        raise UserError("trainer.limit_val_batches=0 scores nothing. Raise it.")
    loaded = open_checkpoint(ckpt, overrides, placement.device(), config.tile)
    predictor, exported = loaded.predictor, format_of(loaded.stored.path)
    device, precision = predictor.device, placement.precision
    if exported or precision == "auto":  # A file computes as it was exported.
        precision = gpus.fastest_precision([device.index]) if device.type == "cuda" else "32-true"
    dtype = autocast_dtype(precision)
    _check_detector_keys(config, predictor.model, loaded.stored.path)
    data = loaded.read_split(config.split)
    loaded.check_classes(data.classes)
    evaluator = EVALUATORS[predictor.model.task](
        predictor.classes, predictor.framing, data, config.split
    )
    samples = Samples(evaluator.records, predictor.framing)
    loader = make_loader(
        samples, EpochSampler(samples, 1, 0, shuffle=False), loaded.data_config, device
    )
    count = batches_within(placement.limit_val_batches, len(loader), "limit_val_batches")
    backend = exported or ops.resolve_backend(device)
    log.info("Operators: %s, on %s in %s.", backend, device.type, precision)

    with (
        progress_bar(placement.enable_progress_bar) as bar,
        torch.autocast(device.type, dtype, dtype is not None),
    ):
        task = bar.add_task("Scoring", note="")
        outputs = evaluator.run(
            predictor, bar.track(itertools.islice(loader, count), count, task_id=task), keep
        )
    if isinstance(evaluator, DetectionEvaluator):
        evaluator.max_dets = config.max_dets
    metrics = evaluator.metrics(outputs) | {"ops": backend, "split": config.split}
    metrics["fallbacks"] = ops.fallbacks(device)
    records = [evaluator.records[index] for index in outputs]
    if isinstance(evaluator, DetectionEvaluator):
        found = list(evaluator.detections(outputs).values())
        results = _match(metrics, [record.truth for record in records], found, config)
    else:
        results = evaluator.analyse(outputs, metrics)

    def write_report(folder: Path) -> None:
        if keep is None:
            write_json(folder / "predictions.json", evaluator.results(outputs), indent=None)
        sections = mistake_sections(results, metrics, records, folder)
        summary = f"{loaded.stored.path}, on {len(records):,} {config.split} images."
        page.write_page(folder, metrics, summary=summary, **sections)

    return metrics, write_report


def _check_detector_keys(config: EvalConfig, model: Any, path: Path) -> None:
    threshold = config.score_threshold
    if model.task != "detect":
        if config.voc07 or threshold is not None:
            key = "voc07=true" if config.voc07 else "score_threshold"
            raise UserError(f"{key} is for detectors, but {path} is a classifier. Remove it.")
    elif threshold is not None and threshold < model.postprocess.score_threshold:
        log.warning(
            "score_threshold=%s, but the model drops scores up to %s. Lower "
            "model.postprocess.score_threshold to count those too.",
            *(threshold, model.postprocess.score_threshold),
        )


def _match(
    metrics: dict[str, Any],
    truths: Sequence[GroundTruth],
    detections: Sequence[Detections],
    config: EvalConfig,
) -> list[ImageMatches]:
    """Matches each image's boxes, and adds to `metrics` what validation does not compute."""
    report_max_dets(metrics)
    matches = analyse_detections(metrics, truths, detections, config.score_threshold)
    threshold = metrics["score_threshold"]
    metrics["errors"] = error_breakdown([image.above(threshold) for image in matches])
    if config.voc07:
        rows = metrics["per_class"].values()
        scores = voc07_average_precision(truths, detections, len(rows))
        for row, figure in zip(rows, scores, strict=True):
            row["voc07"] = figure
        defined = [figure for figure in scores if figure is not None]
        metrics["voc07"] = sum(defined) / max(1, len(defined))
    return matches
