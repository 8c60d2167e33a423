"""`eval`: scoring a checkpoint, an exported model or a file of detections."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import ConfigDict, NonNegativeFloat, NonNegativeInt

from fusedet import gpus, ops
from fusedet.commands.opening import LoadedModel, check_changeable, open_checkpoint
from fusedet.config.schema import EvalConfig, autocast_dtype
from fusedet.data import DetectionData
from fusedet.data.coco_json import read_results
from fusedet.data.dataset import seen_by
from fusedet.data.loading.batches import EpochSampler, Samples
from fusedet.data.loading.loader import batches_within, make_loader
from fusedet.deploy.evaluator import EVALUATORS, Analysis, DetectionEvaluator, Evaluator
from fusedet.deploy.exported_model import format_of
from fusedet.detection import Detections, GroundTruth
from fusedet.errors import UserError
from fusedet.metrics.average_precision import coco_metrics, voc07_average_precision
from fusedet.metrics.caps import raise_caps, report_max_dets
from fusedet.metrics.intervals import add_intervals, compare_scores, map_estimates
from fusedet.metrics.matching import ImageMatches
from fusedet.metrics.mistakes import error_breakdown
from fusedet.metrics.precision_recall import analyse_detections
from fusedet.reports import page
from fusedet.reports.console import progress_bar
from fusedet.reports.mistake_sections import differing_photos, mistake_sections
from fusedet.runs.growing_results import GrowingResults
from fusedet.runs.run_folder import Run, beside_model, is_follower, new_run, write_json
from fusedet.runs.scores import write_metrics
from fusedet.settings import Settings, checked

log = logging.getLogger(__name__)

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


class Scoring(NamedTuple):
    """What `eval` has found, before it is written."""

    metrics: dict[str, Any]
    write: Callable[[Path], None]
    """Writes it to a folder."""


class _ModelRun(NamedTuple):
    evaluator: Evaluator
    outputs: dict[int, Any]
    metrics: dict[str, Any]
    analysis: Analysis


def evaluate(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> Run:
    """Scores a model or compares two, and writes the figures and the pictures to `run_dir`.

    Args:
        values: The keys of `EvalConfig`.
        overrides: Dotted keys of the model's stored config.
    """
    config = checked(EvalConfig, values)
    ckpt = config.ckpt
    default = (
        beside_model(ckpt[1], "compare") if isinstance(ckpt, list) else beside_model(ckpt, "eval")
    )
    with new_run(config.run_dir, default) as make_folder, GrowingResults(make_folder) as files:
        keep = None if is_follower() else partial(files.add, "predictions.json")
        metrics, write = score(config, overrides, keep)
        run_dir = make_folder() if is_follower() else files.folder
        if not is_follower():
            write(run_dir)
    keys = ("map", "top1", "map_difference", "top1_difference")
    return Run(run_dir, metrics, next(metrics[key] for key in keys if key in metrics))


def score(
    config: EvalConfig, overrides: Mapping[str, Any], keep: KeepResults | None = None
) -> Scoring:
    """Does what `evaluate` does, but writes nothing. `keep` gets each batch's predictions."""
    check_changeable(overrides)
    with ops.backend(config.ops):
        if isinstance(config.ckpt, list):
            return _compare(config, [_open(config, ckpt, overrides) for ckpt in config.ckpt])
        if config.ckpt:
            return _score_model(config, _open(config, config.ckpt, overrides), keep)
    return _score_file(config)


def _score_file(config: EvalConfig) -> Scoring:
    files = (Path(name or "").expanduser() for name in (config.predictions, config.annotations))
    truths, detections, classes = read_results(*files)
    metrics = coco_metrics(truths, detections, classes, config.max_dets) | {"ops": None}
    matches = analyse_detections(metrics, truths, detections, config.score_threshold)
    estimates = map_estimates(matches, range(len(matches)), metrics)
    add_intervals(metrics, DetectionEvaluator.headline, estimates)
    _add_details(metrics, matches, truths, detections, config)

    def write(folder: Path) -> None:
        write_json(folder / "metrics.json", metrics)
        sections = mistake_sections(matches, metrics, pictures=folder)
        page.write_page(folder, metrics, summary=config.predictions, **sections)

    return Scoring(metrics, write)


def _score_model(config: EvalConfig, loaded: LoadedModel, keep: KeepResults | None) -> Scoring:
    evaluator, outputs, metrics, analysis = _run(
        config, loaded, loaded.read_split(config.split), keep
    )
    records = [evaluator.records[index] for index in outputs]
    if isinstance(evaluator, DetectionEvaluator):
        found = list(evaluator.detections(outputs).values())
        _add_details(metrics, analysis.results, [r.truth for r in records], found, config)

    def write(folder: Path) -> None:
        write_metrics(folder, metrics, analysis.estimates)
        scaling = evaluator.framing.scaling
        sections = mistake_sections(analysis.results, metrics, records, folder, scaling)
        summary = f"{loaded.stored.path}, on {len(records):,} {config.split} images."
        page.write_page(folder, metrics, summary=summary, **sections)

    return Scoring(metrics, write)


def _compare(config: EvalConfig, models: Sequence[LoadedModel]) -> Scoring:
    """Scores two models on the first one's images, less those that only one of them has seen."""
    first, second = models
    if first.predictor.model.task != second.predictor.model.task:
        raise UserError("ckpt names a detector and a classifier. Compare two of one kind.")
    data = first.read_split(config.split)
    unfair = data.leaked ^ seen_by(second.stored, data, first.data_config)
    if not (records := [r for r in data.splits[config.split] if r.path not in unfair]):
        raise UserError(
            f"Only one of the two models was trained on these {config.split} images, or on ones "
            "like them. Compare them on images that are new to both, with data=PATH or split=test."
        )
    if left_out := len(data.splits[config.split]) - len(records):
        log.warning("%d images are left out, since only one of the models has seen them.", left_out)
    data = replace(data, splits=data.splits | {config.split: records})
    truths = [record.truth for record in records]
    raise_caps(second.predictor.model, truths, second.predictor.fixed_caps)
    batches = {"batch_size": first.data_config.batch_size}  # which a limit on them counts in
    models = [first, second._replace(data_config=second.data_config.replaced(batches))]
    runs = [_run(config, model, data, None) for model in models]
    paths = [str(model.stored.path) for model in models]
    comparison = compare_scores([run.metrics for run in runs], [r.analysis.estimates for r in runs])
    comparison |= {"ckpt": paths, "split": config.split, "left_out": left_out}

    def write(folder: Path) -> None:
        write_json(folder / "compare.json", comparison)
        results = [run.analysis.results for run in runs]
        scalings = [model.predictor.framing.scaling for model in models]
        photos = differing_photos(results, comparison, records, scalings)
        page.write_comparison(folder, comparison, photos)

    return Scoring(comparison, write)


def _open(config: EvalConfig, ckpt: str, overrides: Mapping[str, Any]) -> LoadedModel:
    placement = checked(_Placement, config.trainer.model_dump(), "trainer")
    if placement.limit_val_batches == 0:
        raise UserError("trainer.limit_val_batches=0 scores nothing. Raise it.")
    loaded = open_checkpoint(ckpt, overrides, placement.device(), config.tile, tta=config.tta)
    _check_detector_keys(config, loaded.predictor.model, loaded.stored.path)
    return loaded


def _run(
    config: EvalConfig, loaded: LoadedModel, data: DetectionData, keep: KeepResults | None
) -> _ModelRun:
    placement, predictor = _Placement(**config.trainer.model_dump()), loaded.predictor
    device, precision, exported = (
        predictor.device,
        placement.precision,
        format_of(loaded.stored.path),
    )
    if exported or precision == "auto":  # A file computes as it was exported.
        precision = gpus.fastest_precision([device.index]) if device.type == "cuda" else "32-true"
    dtype = autocast_dtype(precision)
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
    metrics |= {"fallbacks": ops.fallbacks(device), "tta": config.tta}
    threshold = config.score_threshold
    # Only a model that has none may choose its threshold here, and never on the test split.
    if threshold is None and (loaded.stored.score_threshold is not None or config.split == "test"):
        threshold = predictor.score_threshold
    analysis = evaluator.analyse(outputs, metrics, threshold)
    if config.split == "test":
        metrics.pop("best_f1", None)
    return _ModelRun(evaluator, outputs, metrics, analysis)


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


def _add_details(
    metrics: dict[str, Any],
    matches: Sequence[ImageMatches],
    truths: Sequence[GroundTruth],
    detections: Sequence[Detections],
    config: EvalConfig,
) -> None:
    """Adds to a detector's `metrics` what validation does not compute."""
    report_max_dets(metrics)
    threshold = metrics["score_threshold"]
    metrics["errors"] = error_breakdown([image.above(threshold) for image in matches])
    if config.voc07:
        rows = metrics["per_class"].values()
        scores = voc07_average_precision(truths, detections, len(rows))
        for row, figure in zip(rows, scores, strict=True):
            row["voc07"] = figure
        defined = [figure for figure in scores if figure is not None]
        metrics["voc07"] = sum(defined) / max(1, len(defined))
