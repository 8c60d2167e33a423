"""Running a command once or as a sweep, continuing a stopped sweep, and printing its ranking.

Each trial leaves a file in its folder, since a launcher may run it on another machine. A sweep
continues by running again: a finished trial only repeats its score, from which a seeded search
draws the same trials as before.
"""

import logging
import math
import re
import shlex
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fusedet.checkpoints.locating import TRIAL_FILE, UNFINISHED, is_sweep, ranked_trials, read_trial
from fusedet.cli.terminal import print_table, quiet_libraries, set_up_console
from fusedet.config.command_line import after_first_override, run_jobs
from fusedet.config.job import Job
from fusedet.errors import UserError, faults_explained, without_secrets
from fusedet.reports.console import TITLES, say
from fusedet.runs.run_folder import (
    cannot_write,
    choose_run_dir,
    command_line,
    is_follower,
    locked,
    write_csv,
    write_json,
)
from fusedet.runs.scores import FIGURES, RANKING_FILE, ranking, record_trial

log = logging.getLogger(__name__)

FLAGS = ("-m", "--multirun")


def run_command(verb: str, arguments: Sequence[str], command: Callable[[Job], float]) -> None:
    """Calls `command` once, or for each trial of a sweep, which ranks trials by its result."""
    quiet_libraries(is_follower())
    if verb == "train" and (stopped := _to_continue(arguments)):
        with chdir(stopped.directory):
            _run_sweep(verb, stopped.arguments, command, stopped.folder)
    elif set(FLAGS) & set(arguments):
        if verb == "predict" and any(without_secrets(word) != word for word in arguments):
            raise UserError(
                "A sweep would store source's address, with any password in it. Remove -m."
            )
        asked = [a.partition("=")[2] for a in arguments if a.startswith("run_dir=")]
        _run_sweep(verb, arguments, command, choose_run_dir(asked[-1] if asked else None))
    else:
        with faults_explained():
            run_jobs(verb, arguments, command)


def _run_sweep(
    verb: str, arguments: Sequence[str], command: Callable[[Job], float], folder: Path
) -> None:
    def in_one_process(job: Job) -> float:
        _check_one_process(job.values.get("trainer", {}))
        with faults_explained():
            return command(job)

    started = {"arguments": list(arguments), "directory": str(Path.cwd())}
    faults = []
    try:
        run_jobs(verb, arguments, in_one_process, (folder, partial(_run_trial, started)))
    except BrokenPipeError:
        raise
    except OSError as error:  # Hydra and its plug-ins write records of their own.
        faults.append(str(cannot_write(Path(error.filename or folder), error)))
    finally:
        rows = ranking(folder)
        faults += _report(folder, rows) if rows else []
    if faults and rows and verb == "train":
        resume = command_line("train", f"resume={folder}")
        faults.append(f"The finished trials are kept. To go on from them: {resume}")
    if failures := [f"trial {row['trial']}: {row['error']}" for row in rows if row["error"]]:
        faults += [f"{len(failures)} of the trials failed.", *failures]
    if faults:
        raise UserError("\n".join(faults))


def _check_one_process(trainer: Mapping[str, Any]) -> None:
    """Refuse a multi-device trial: Lightning would start each rank with the whole sweep."""
    devices = trainer.get("devices", 1)
    one_device = devices == 1 or (isinstance(devices, list) and len(devices) == 1)
    if not one_device or trainer.get("num_nodes", 1) != 1:
        raise UserError(
            "A sweep's trials run on one device each. For several, loop in the shell: "
            "for lr in 1e-3 3e-3; do fusedet train trainer=ddp optim.lr=$lr run_dir=sweep/$lr; done"
        )


class StoppedSweep(NamedTuple):
    folder: Path
    arguments: list[str]
    directory: Path
    """The working folder that it was started in."""


def _to_continue(arguments: Sequence[str]) -> StoppedSweep | None:
    """The sweep that `resume=SWEEP`, or the sweep's own command once more, asks to continue."""
    values = dict(argument.partition("=")[::2] for argument in arguments)
    key = "resume" if "resume" in values else "run_dir"
    if not values.get(key) or not is_sweep(folder := Path(values[key]).expanduser()):
        return None
    own = _without(arguments, f"{key}=", "hydra.", *FLAGS)
    if (own and key == "resume") or (key == "run_dir" and not values.keys() & set(FLAGS)):
        return None  # For `resume` with changes, the folder stands for its best trial.
    trials = ranked_trials(folder)
    if not (started := next((trial["sweep"] for trial in trials if trial.get("sweep")), None)):
        raise UserError(
            f"{key}: the sweep in {folder} did not record its command, so it cannot continue. "
            f"Resume a trial with resume={folder / 'N'}, or start a sweep in another run_dir."
        )
    if key == "run_dir" and own != _without(started["arguments"], "run_dir=", "hydra.", *FLAGS):
        raise UserError(
            f"run_dir: {folder} holds a sweep with other settings. Name a new folder, or continue "
            f"that one with resume={folder}."
        )
    for trial in trials:
        if trial["error"] == UNFINISHED["error"] and (folder / trial["trial"] / "log.txt").exists():
            with locked(folder / trial["trial"]):  # which refuses a sweep that is still running
                pass
    # The last trial knows of a number of trials that was raised since.
    started = max(trials, key=lambda trial: int(trial["trial"])).get("sweep") or started
    changed = [argument for argument in arguments if argument.startswith("hydra.")]
    kept = _without(started["arguments"], *(f"{a.partition('=')[0]}=" for a in changed))
    at = after_first_override(kept)
    directory = Path(started["directory"])
    return StoppedSweep(
        folder.absolute(),
        [*kept[:at], *changed, *kept[at:]],
        directory if directory.is_dir() else Path(),
    )


def _run_trial(
    started: dict[str, Any], folder: Path, overrides: Sequence[str], command: Callable[[], float]
) -> float:
    """Run a trial and write trial.json. A failure scores -inf, as Optuna would stop at a NaN.

    `started` has the sweep's `arguments` and working `directory`.
    """
    set_up_console()  # A launcher runs this in a new process.
    quiet_libraries(follower=False)
    settings = {key.lstrip("+"): value for key, _, value in (o.partition("=") for o in overrides)}
    before = read_trial(folder)
    if before["overrides"] and before["overrides"] != settings:
        raise UserError(
            f"{folder} was run with other values than the sweep now chooses, so it cannot "
            "continue. A search needs its hydra.sweeper.sampler.seed and its configs unchanged."
        )
    # The score that the search was told, which a later `resume` of the trial does not change.
    if "reported" in before:
        return -math.inf if before["reported"] is None else float(before["reported"])
    say(f"\nTrial {folder.name}: {' '.join(_without(overrides, 'run_dir='))}", "bold")
    trial = UNFINISHED | {"overrides": settings, "sweep": started}
    write_json(folder / TRIAL_FILE, trial)
    score, cause = None, None
    try:
        score = command()
    except UserError as error:
        cause = str(error)
        log.error("Trial %s failed: %s", folder.name, cause)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        log.error("Trial %s failed:\n%s", folder.name, traceback.format_exc())
    record_trial(folder, trial | {"score": score, "reported": score, "error": cause})
    return -math.inf if score is None else score


def _report(sweep_dir: Path, rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Write the trials' ranking to sweep.csv and print it. Returns the write's error, if any."""
    faults = []
    try:
        write_csv(sweep_dir / RANKING_FILE, rows)
    except UserError as error:
        faults.append(str(error))
    figures = [key for key in rows[0] if key in (*FIGURES, "score")]
    others = ("rank", "trial", "error", "ties_with_best", "images", "split_images", *figures)
    swept = [key for key in rows[0] if key not in others]
    titles = ["Rank", "Trial", *swept, *(TITLES.get(key, "Score") for key in figures)]
    cells = []
    for row in rows:
        state = "stopped" if row["error"] == UNFINISHED["error"] else "failed"
        rank = f"{row['rank'] or state}{'*' if row['ties_with_best'] and row['rank'] != 1 else ''}"
        scores = ("-" if row[key] is None else f"{row[key]:.4f}" for key in figures)
        cells.append([rank, row["trial"], *(_short(row[key]) for key in swept), *scores])
        cells[-1] += ["{images} of {split_images}".format(**row)] if row.get("images") else []
    print_table([*titles, *["Images scored"] * ("images" in rows[0])], cells, names=2 + len(swept))
    if any(row["ties_with_best"] for row in rows[1:]):
        say("* It cannot be told from the best: the 95% interval of the difference includes 0.")
    if not faults:
        say(f"\nWrote {sweep_dir / RANKING_FILE}")
    if any(sweep_dir.glob("*/events.out.tfevents.*")):
        quoted = shlex.quote(str(sweep_dir))
        say(f"Compare the trials in the HParams tab: tensorboard --logdir {quoted}")
        if any(row["error"] == UNFINISHED["error"] for row in rows):
            say(f"To continue the sweep: {command_line('train', f'resume={sweep_dir}')}")
    return faults


def _without(arguments: Sequence[str], *starts: str) -> list[str]:
    return [argument for argument in arguments if not argument.startswith(starts)]


def _short(value: str) -> str:
    """Round a long decimal to four digits, since a search samples numbers with sixteen."""
    return f"{float(value):.4g}" if re.fullmatch(r"-?\d+\.\d{5,}(e-?\d+)?", value) else value
