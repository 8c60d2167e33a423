"""Finding the checkpoint that a run's folder stands for, or a sweep's: its best trial's."""

import itertools
import json
import math
from pathlib import Path
from typing import Any

from fusedet.checkpoints.migrations import migrated_argument
from fusedet.errors import UserError

TRIAL_FILE = "trial.json"
TEACHER_FOLDER = "teacher"
FINISHED_FILE = "finished"
"""Marks a trial whose result could not be written. An empty file fits on a full disk."""
UNFINISHED: dict[str, Any] = {"overrides": {}, "score": None, "error": "It did not finish."}


def is_sweep(folder: Path) -> bool:
    return any(path.parent.name.isdecimal() for path in folder.glob(f"*/{TRIAL_FILE}"))


def read_trial(folder: Path) -> dict[str, Any]:
    """A trial's trial.json. One that has none counts as unfinished."""
    trial = UNFINISHED | _content(folder / TRIAL_FILE)
    if trial["error"] == UNFINISHED["error"] and (folder / FINISHED_FILE).is_file():
        trial["error"] = None
    typed = (f"{key}={value}" for key, value in trial["overrides"].items())
    trial["overrides"] = dict(migrated_argument(each).partition("=")[::2] for each in typed)
    if sweep := trial.get("sweep"):
        sweep["arguments"] = [*map(migrated_argument, sweep["arguments"])]
    return trial


def ranked_trials(sweep_dir: Path) -> list[dict[str, Any]]:
    """Each trial's trial.json with its present metrics and its folder's name, the best first."""
    trials = []
    folders = (f for f in sweep_dir.glob("*") if f.name.isdecimal() and f.is_dir())
    for folder in sorted(folders, key=lambda folder: int(folder.name)):
        trial = read_trial(folder)
        metrics = {} if trial["error"] else _content(folder / "metrics.json")
        score = metrics.get("map", metrics.get("top1", trial["score"]))
        trials.append(metrics | trial | {"trial": folder.name, "score": score})
    return sorted(trials, key=lambda trial: math.inf if trial["error"] else -(trial["score"] or 0))


def best_if_sweep(path: Path) -> Path:
    """The best trial's folder if `path` is a sweep's, and otherwise `path`."""
    if not is_sweep(path):
        return path
    best = ranked_trials(path)[0]
    if best["error"]:
        raise UserError(
            f"{path} is a sweep without a finished trial. Continue it with `fusedet train "
            f"resume={path}`, or name a trial's folder."
        )
    return path / str(best["trial"])


def _content(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} cannot be read ({error}). Restore or remove it.") from error


def checkpoint_path(run_dir: Path, name: str) -> Path:
    return run_dir / "checkpoints" / f"{name}.ckpt"


def fold_folder(run_dir: Path, number: int) -> Path:
    return run_dir / f"fold_{number}"


def fold_folders(run_dir: Path) -> list[Path]:
    """The folders of a cross-validation's folds, as far as they have started."""
    return list(
        itertools.takewhile(Path.is_dir, (fold_folder(run_dir, n) for n in itertools.count(1)))
    )


def best_if_run(path: Path) -> Path:
    """The best checkpoint if `path` is a run's or a sweep's folder, and otherwise `path`."""
    run_dir = best_if_sweep(path)
    # Not the fold that scores best, which may only have the easiest images.
    best = checkpoint_path(fold_folder(run_dir, 1) if fold_folders(run_dir) else run_dir, "best")
    return best if best.is_file() else path
