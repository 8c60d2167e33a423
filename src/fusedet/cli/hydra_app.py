"""Running a command under Hydra, once or as a sweep."""

import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from dataclasses import replace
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
from fusedet.cli.quoting import path_choices, quote_path, quoted_text
from fusedet.cli.shorthands import spelled_out
from fusedet.commands.compose import Job, make_job
from fusedet.commands.hydra_errors import EXTRAS, explain
from fusedet.errors import UserError
from fusedet.runs.faults import faults_explained
from fusedet.runs.folder import CONFIG_FILE, choose_run_dir, is_follower
from fusedet.training.config import CONFIGS


def run_with_hydra(verb: str, arguments: Sequence[str], command: Callable[[Job], float]) -> None:
    """Calls `command` once, or for each trial of a sweep, which ranks trials by its result."""
    if verb == "train" and (stopped := sweep.to_continue(arguments)):
        with chdir(stopped.directory):
            _run(verb, stopped.arguments, command, stopped.folder)
    else:
        _run(verb, arguments, command)


def _run(
    verb: str, arguments: Sequence[str], command: Callable[[Job], float], begun: Path | None = None
) -> None:
    """`begun` is the folder of a sweep to continue."""
    quiet_libraries(is_follower())
    sweeping, typed = bool(set(sweep.FLAGS) & set(arguments)), list(arguments)
    arguments = ["recipe=none" if a == "~schedule" else a for a in arguments]  # as released
    arguments = spelled_out(verb, arguments, sweeping)
    quoted = [quote_path(argument, sweeping) for argument in arguments]
    if sweeping:
        asked = [a.partition("=")[2] for a in arguments if a.startswith("run_dir=")]
        folder = begun or choose_run_dir(asked[-1] if asked else None)
        started = {"arguments": typed, "directory": str(Path.cwd())}
        quoted.insert(
            sweep.after_first_override(quoted), f"hydra.sweep.dir={quoted_text(str(folder))}"
        )
    elif chosen := [a for a in arguments if a.partition("=")[0] in EXTRAS]:
        raise UserError(f"{chosen[0]} is for sweeps. Add -m.")
    own_argv = sys.argv
    mistakes: list[UserError] = []

    def run(config: DictConfig) -> float:
        try:
            job = _job(config, typed, arguments)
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
                    Path(settings.runtime.output_dir),
                    settings.overrides.task,
                    lambda: run(config),
                    started,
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
