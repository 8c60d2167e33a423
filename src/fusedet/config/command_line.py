"""Calling a function with each job of a command line: once, or for each trial of a sweep."""

import itertools
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from fusedet.config.arguments import path_choices, quote_path, spelled_out
from fusedet.config.hints import EXTRAS, explain
from fusedet.config.hydra_calls import quoted_text
from fusedet.config.job import Job, make_job
from fusedet.config.schema import CONFIGS
from fusedet.errors import UserError
from fusedet.runs.run_folder import CONFIG_FILE

RunTrial = Callable[[Path, Sequence[str], Callable[[], float]], float]
"""Given a trial's folder, its overrides and what runs it, it returns the score for the sweep."""


def run_jobs(
    verb: str,
    typed: Sequence[str],
    command: Callable[[Job], float],
    sweep: tuple[Path, RunTrial] | None = None,
) -> None:
    """Lets Hydra compose the `typed` arguments, and calls `command`.

    A `sweep` has its folder, and the function through which each trial runs.
    """
    spelled = spelled_out(verb, typed, bool(sweep))
    quoted = [quote_path(argument, bool(sweep)) for argument in spelled]
    if sweep:
        quoted.insert(after_first_override(quoted), f"hydra.sweep.dir={quoted_text(str(sweep[0]))}")
    elif chosen := [a for a in spelled if a.partition("=")[0] in EXTRAS]:
        raise UserError(f"{chosen[0]} is for sweeps. Add -m.")
    own_argv = sys.argv
    mistakes: list[UserError] = []

    def run(config: DictConfig) -> float:
        try:
            job = _job(config, typed, spelled)
        except OmegaConfBaseException as error:
            raise UserError(explain(error, verb, quoted)) from error
        return command(job)

    @hydra.main(config_path=f"pkg://{CONFIGS}", config_name=verb, version_base="1.3")
    def app(config: DictConfig) -> float:
        # Lightning starts further ranks with the command line as it was typed.
        with _command_line(own_argv):
            if sweep:
                settings = HydraConfig.get()
                folder = Path(settings.runtime.output_dir)
                return sweep[1](folder, settings.overrides.task, lambda: run(config))
            try:
                return run(config)
            except UserError as mistake:  # Raised from here, it would get a preamble from Hydra.
                mistakes.append(mistake)
                return math.nan

    # Hydra reads sys.argv, and prints errors itself unless it is asked for them in full.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    with _command_line([verb, *quoted]):
        try:
            app()
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise UserError(explain(error, verb, quoted)) from error
        except LauncherRefusal as refusal:
            raise UserError(str(refusal)) from None
    if mistakes:
        raise mistakes[0]


def after_first_override(arguments: Sequence[str]) -> int:
    """The index at which to insert an override. Hydra allows no flag between overrides."""
    places = (
        i + 1 for i, argument in enumerate(arguments) if "=" in argument and argument[0] != "-"
    )
    return next(places, len(arguments))


@contextmanager
def _command_line(argv: list[str]) -> Iterator[None]:
    previous, sys.argv = sys.argv, argv
    try:
        yield
    finally:
        sys.argv = previous


def _job(config: DictConfig, typed: Sequence[str], spelled: Sequence[str]) -> Job:
    settings = HydraConfig.get()
    keys = [override.partition("=")[0].lstrip("+~") for override in settings.overrides.task]
    job = make_job(config, keys, settings.runtime)
    if settings.mode != RunMode.MULTIRUN:
        return replace(job, arguments=typed)
    folder = job.values["run_dir"] = settings.runtime.output_dir
    if Path(folder, CONFIG_FILE).is_file():  # The sweep was stopped in this trial.
        return Job(job.values | {"resume": folder}, {})
    return replace(job, arguments=_trial_arguments(settings, typed, spelled))


def _trial_arguments(settings: Any, typed: Sequence[str], spelled: Sequence[str]) -> list[str]:
    """The command line that runs one trial of a sweep by itself."""

    def models(arguments: Sequence[str]) -> list[str]:
        values = [a.removeprefix("model=") for a in arguments if a.startswith("model=")]
        return [f"model={model}" for value in values for model in path_choices(value, True)]

    # The option made for a YAML file or a fine-tuned run exists only in this process.
    as_typed = dict(itertools.zip_longest(models(spelled), models(typed)))
    sources = settings.runtime.config_sources
    flags = [f"--config-dir={s.path}" for s in sources if s.provider == "command-line"]
    own = [as_typed.get(o, o) for o in settings.overrides.task if o.partition("=")[0] not in EXTRAS]
    paths = [o for o in settings.overrides.hydra if o.startswith("hydra.searchpath")]
    return [*flags, *paths, *filter(None, own)]


class LauncherRefusal(BaseException):
    """No `Exception`, since Hydra turns a callback's into a warning and goes on."""


class LauncherCheck(Callback):
    """Sees the composed launcher, whichever override or config file has chosen it."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        if config.hydra.launcher._target_.endswith(".SlurmLauncher") and not shutil.which("srun"):
            raise LauncherRefusal(
                "The SLURM launcher needs SLURM's srun, which is not on the PATH. "
                "Run this on a cluster's login node, or use launcher=local."
            )
