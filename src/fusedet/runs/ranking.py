"""sweep.csv: a sweep's trials, ranked."""

import logging
from pathlib import Path
from typing import Any

from fusedet.checkpoints.locating import TRIAL_FILE, is_sweep, ranked_trials, read_trial
from fusedet.errors import UserError
from fusedet.runs.run_folder import is_follower, write_csv, write_json

log = logging.getLogger(__name__)

RANKING_FILE = "sweep.csv"
FIGURES = ("map", "map50", "voc07", "top1")


def write_ranking(sweep_dir: Path) -> list[dict[str, Any]]:
    """Write and return the rows: rank, trial, the keys that differ, the figures and the error."""
    trials = ranked_trials(sweep_dir)
    given = [trial["overrides"] for trial in trials if trial["overrides"]]
    keys = dict.fromkeys(key for overrides in given for key in overrides)
    swept = [key for key in keys if len({overrides.get(key) for overrides in given}) > 1]
    figures = [key for key in FIGURES if any(key in trial for trial in trials)] or ["score"]
    rows: list[dict[str, Any]] = [
        {"rank": "" if trial["error"] else rank, "trial": trial["trial"]}
        | {key: trial["overrides"].get(key, "") for key in swept}
        | {key: trial.get(key) for key in [*figures, "error"]}
        for rank, trial in enumerate(trials, start=1)
    ]
    if rows:
        write_csv(sweep_dir / RANKING_FILE, rows)
    return rows


def rank_again(run_dir: Path, score: float) -> None:
    """If a resumed run is a sweep's trial, mark it as finished and bring the ranking up to date."""
    run_dir = run_dir.resolve()
    if is_follower() or not (run_dir.name.isdecimal() and is_sweep(run_dir.parent)):
        return
    try:
        write_json(run_dir / TRIAL_FILE, read_trial(run_dir) | {"score": score, "error": None})
        write_ranking(run_dir.parent)
    except UserError as error:
        log.warning("The sweep's ranking is out of date: %s", error)
