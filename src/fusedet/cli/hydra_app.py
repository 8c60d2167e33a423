"""Running a command under Hydra, once or as a sweep."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from fusedet.cli import sweep
from fusedet.cli.console import quiet_libraries, set_up_console
from fusedet.cli.launcher_check import LauncherRefusal
from fusedet.cli.quoting import quote_path, quoted_text
from fusedet.cli.shorthands import spelled_out
from fusedet.commands.compose import Job, make_job
from fusedet.commands.hydra_errors import EXTRAS, explain
from fusedet.errors import UserError
from fusedet.runs.faults import faults_explained
from fusedet.runs.folder import choose_run_dir, is_follower
from fusedet.training.config import CONFIGS


def run_with_hydra(verb: str, arguments: Sequence[str], command: Callable[[Job], float]) -> None:
    """Calls `command` once, or for each trial of a sweep, which ranks trials by its result."""
    quiet_libraries(is_follower())
    sweeping = bool({"-m", "--multirun"} & set(arguments))
    arguments = ["recipe=none" if a == "~schedule" else a for a in arguments]  # as released
    arguments = spelled_out(verb, arguments, sweeping)
    quoted = [quote_path(argument, sweeping) for argument in arguments]
    if sweeping:
        asked = [a.partition("=")[2] for a in arguments if a.startswith("run_dir=")]
        folder = choose_run_dir(asked[-1] if asked else None)
        quoted.insert(_after_first_override(quoted), f"hydra.sweep.dir={quoted_text(str(folder))}")
    elif chosen := [a for a in arguments if a.partition("=")[0] in EXTRAS]:
        raise UserError(f"{chosen[0]} is for sweeps. Add -m.")
    own_argv = sys.argv
    mistakes: list[UserError] = []

    def run(config: DictConfig) -> float:
        try:
            job = _job(config)
        except OmegaConfBaseException as error:
            raise UserError(explain(error, verb, quoted)) from error
        if sweeping:
            _check_one_process(job.values.get("trainer", {}))
        with faults_explained():
            return command(job)

    @hydra.main(config_path=f"pkg://{CONFIGS}", config_name=verb, version_base="1.3")
    def app(config: DictConfig) -> float:
        # Lightning starts further ranks with the command line as it was typed.
        with _command_line(own_argv):
            if sweeping:
                set_up_console()  # A launcher runs this in a new process.
                quiet_libraries(follower=False)
                settings = HydraConfig.get()
                return sweep.run_trial(
                    Path(settings.runtime.output_dir), settings.overrides.task, lambda: run(config)
                )
            try:
                return run(config)
            except UserError as mistake:  # Raised from here, it would get a preamble from Hydra.
                mistakes.append(mistake)
                return math.nan

    # Hydra reads sys.argv, and prints errors itself unless it is asked for them in full.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    failures: list[str] = []
    with _command_line([verb, *quoted]):
        try:
            app()
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise UserError(explain(error, verb, quoted)) from error
        except LauncherRefusal as refusal:
            raise UserError(str(refusal)) from None
        finally:
            if sweeping:
                failures = sweep.report(folder)
    if mistakes:
        raise mistakes[0]
    if failures:
        raise UserError("\n".join([f"{len(failures)} of the trials failed.", *failures]))


def _check_one_process(trainer: Mapping[str, Any]) -> None:
    """Refuse a multi-device trial: Lightning would start each rank with the whole sweep."""
    devices = trainer.get("devices", 1)
    one_device = devices == 1 or (isinstance(devices, list) and len(devices) == 1)
    if not one_device or trainer.get("num_nodes", 1) != 1:
        raise UserError(
            "A sweep's trials run on one device each. For several, loop in the shell: "
            "for lr in 1e-3 3e-3; do fusedet train trainer=ddp optim.lr=$lr run_dir=sweep/$lr; done"
        )


@contextmanager
def _command_line(argv: list[str]) -> Iterator[None]:
    previous, sys.argv = sys.argv, argv
    try:
        yield
    finally:
        sys.argv = previous


def _after_first_override(arguments: Sequence[str]) -> int:
    """The index at which to insert an override. Hydra allows no flag between overrides."""
    places = (
        i + 1 for i, argument in enumerate(arguments) if "=" in argument and argument[0] != "-"
    )
    return next(places, len(arguments))


def _job(config: DictConfig) -> Job:
    settings = HydraConfig.get()
    keys = [override.partition("=")[0].lstrip("+~") for override in settings.overrides.task]
    job = make_job(config, keys, settings.runtime)
    if settings.mode == RunMode.MULTIRUN:
        job.values["run_dir"] = settings.runtime.output_dir
    return job
