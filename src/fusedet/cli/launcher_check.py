"""Refusing a sweep whose launcher cannot work here, before the sweep writes anything."""

import shutil
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig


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
