"""A run's scores on disk, and the summaries of a sweep's trials and of folds."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from fusedet.checkpoints.locating import (
    FINISHED_FILE,
    TRIAL_FILE,
    fold_folder,
    is_sweep,
    ranked_trials,
    read_trial,
)
from fusedet.errors import UserError
from fusedet.metrics.intervals import Estimate, Estimates, add_intervals, mean_estimate
from fusedet.runs.run_folder import is_follower, write_csv, write_json

log = logging.getLogger(__name__)

RANKING_FILE = "sweep.csv"
FIGURES = ("map", "map50", "voc07", "top1")

_RESAMPLES_FILE = "resamples.json"


def write_metrics(run_dir: Path, metrics: Mapping[str, Any], estimates: Estimates) -> None:
    """Write metrics.json, and the resamples by which it is compared with other runs'."""
    if overall := {key: own for (key, name), own in estimates.items() if name is None}:
        rounded = {
            k: e._replace(deviations=e.deviations.round(6).tolist()) for k, e in overall.items()
        }
        write_json(run_dir / _RESAMPLES_FILE, rounded, indent=None)
    write_json(run_dir / "metrics.json", metrics)


def _estimate(run_dir: Path, metrics: Mapping[str, Any], key: str) -> Estimate | None:
    """That of a run's figure, unless it is missing or of another score."""
    try:
        score, deviations, *sizes = json.loads((run_dir / _RESAMPLES_FILE).read_bytes())[key]
    except (OSError, ValueError, KeyError):
        return None
    return Estimate(score, np.array(deviations), *sizes) if score == metrics.get(key) else None


def summarise_folds(run_dir: Path, count: int) -> dict[str, Any]:
    """Write and return the metrics of a cross-validation, whose folds have all finished."""
    folders = [fold_folder(run_dir, number) for number in range(1, count + 1)]
    folds = [json.loads((folder / "metrics.json").read_bytes()) for folder in folders]
    figures = [key for key in (*FIGURES, "precision", "recall") if key in folds[0]]
    metrics = _joined(folds, figures, ["images"])
    metrics["split_images"] = sum(fold["split_images"] for fold in folds)
    metrics["labels_digest"] = "".join(fold["labels_digest"] for fold in folds)
    if any("clean" in fold for fold in folds):
        clean = [fold.get("clean", fold) for fold in folds]
        shared = [key for key in FIGURES if all(key in own for own in clean)]
        metrics["clean"] = _joined(clean, shared, ["images"])
    estimates: Estimates = {}
    for key in (headline := [key for key in figures if f"{key}_interval" in folds[0]]):
        each = [_estimate(folder, fold, key) for folder, fold in zip(folders, folds, strict=True)]
        if None not in each:
            estimates[key, None] = mean_estimate([*filter(None, each)])._replace(score=metrics[key])
    add_intervals(metrics, headline, estimates)
    counted = ["images" if "top1" in figures else "objects"]
    metrics["per_class"] = {
        name: _joined([fold["per_class"][name] for fold in folds], figures, counted)
        for name in folds[0]["per_class"]
    }
    write_metrics(run_dir, metrics := metrics | {"split": "val", "folds": folds}, estimates)
    return metrics


def _joined(
    rows: Sequence[Mapping[str, Any]], means: Sequence[str], sums: Sequence[str]
) -> dict[str, Any]:
    defined = {key: [row[key] for row in rows if row[key] is not None] for key in means}
    joined = {key: fmean(values) if values else None for key, values in defined.items()}
    return joined | {key: sum(row[key] for row in rows) for key in sums}


def _ties(sweep_dir: Path, trials: Sequence[Mapping[str, Any]]) -> list[bool | None]:
    """Whether each trial cannot be told from the best. None where there is nothing to go by."""
    key = "map" if "map" in trials[0] else "top1"
    estimates = [_estimate(sweep_dir / trial["trial"], trial, key) for trial in trials]

    def ties(trial: Mapping[str, Any], own: Estimate | None) -> bool | None:
        if own is None or (best := estimates[0]) is None:
            return None
        if trial["labels_digest"] == trials[0]["labels_digest"]:
            return best.gain_over(own)[1][0] <= 0
        return best.interval()[0] <= own.interval()[1]  # Other images give no pairs.

    return [*map(ties, trials, estimates)]


def ranking(sweep_dir: Path) -> list[dict[str, Any]]:
    """The rows of sweep.csv: rank, trial, the keys that differ, the figures and the error."""
    if not (trials := ranked_trials(sweep_dir)):
        return []
    given = [trial["overrides"] for trial in trials if trial["overrides"]]
    keys = dict.fromkeys(key for overrides in given for key in overrides)
    swept = [key for key in keys if len({overrides.get(key) for overrides in given}) > 1]
    figures = [key for key in FIGURES if any(key in trial for trial in trials)] or ["score"]
    partial = any(trial.get("images") != trial.get("split_images") for trial in trials)
    figures += ["images", "split_images"] * partial
    return [
        {"rank": "" if trial["error"] else rank, "trial": trial["trial"]}
        | {key: trial["overrides"].get(key, "") for key in swept}
        | {key: trial.get(key) for key in figures}
        | {"ties_with_best": ties, "error": trial["error"]}
        for rank, (trial, ties) in enumerate(zip(trials, _ties(sweep_dir, trials), strict=True), 1)
    ]


def record_trial(folder: Path, trial: Mapping[str, Any]) -> None:
    """Write a trial's outcome. If that fails, a trial with a score still counts as finished."""
    try:
        write_json(folder / TRIAL_FILE, trial)
    except UserError as error:
        log.warning("%s", error)
        if trial["error"] is None:
            with suppress(OSError):  # Then continuing the sweep finds that it has finished.
                (folder / FINISHED_FILE).touch()


def rank_again(run_dir: Path, score: float) -> None:
    """If a resumed run is a sweep's trial, mark it as finished and bring the ranking up to date."""
    run_dir = run_dir.resolve()
    if is_follower() or not (run_dir.name.isdecimal() and is_sweep(run_dir.parent)):
        return
    try:
        record_trial(run_dir, read_trial(run_dir) | {"score": score, "error": None})
        write_csv(run_dir.parent / RANKING_FILE, ranking(run_dir.parent))
    except UserError as error:
        log.warning("The sweep's ranking is out of date: %s", error)
