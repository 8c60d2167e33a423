"""The logger that `logger=csv|mlflow|wandb` adds beside TensorBoard."""

import importlib.util
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, MLFlowLogger, WandbLogger

from fusedet.errors import UserError, config_section, first_line
from fusedet.models.parts import construct, find_class

log = logging.getLogger(__name__)

_WANDB_FINISH_SECONDS = 120
_PACKAGES: dict[type, str] = {MLFlowLogger: "mlflow", WandbLogger: "wandb"}


def make_logger(config: Mapping[str, Any], run_dir: Path) -> Logger:
    """Builds the Lightning logger under `_target_`, which keeps its files in the run's folder."""
    arguments = {"save_dir": str(run_dir), **config}
    with config_section("logger"):
        kind = find_class(arguments.pop("_target_", None), Logger)  # type: ignore[type-abstract]
    if (package := _PACKAGES.get(kind)) and not importlib.util.find_spec(package):
        raise UserError(f"logger={package} needs that package. Run: pip install {package}")
    if kind is MLFlowLogger and not arguments.get("tracking_uri"):
        # Lightning's default is a folder of files, which MLflow has stopped writing.
        arguments["tracking_uri"] = importlib.import_module("mlflow").get_tracking_uri()
    return construct("logger", kind, arguments)


@contextmanager
def open_logger(
    config: Mapping[str, Any], run_dir: Path, required: bool = True
) -> Iterator[tuple[list[Logger], dict[str, Any]]]:
    """Starts a logger's run. It also gives the config by which a resumed run continues that one.

    The list is empty if the logger cannot start and is not `required`.
    """
    logger: Any = make_logger(config, run_dir)
    with ExitStack() as closing:
        try:
            started = [logger], {**config, **_start(logger, closing)}
        except Exception as error:  # Each service's client has errors of its own.
            cause = f"logger cannot start: {first_line(error).rstrip('.')}."
            if required:
                raise UserError(
                    f"{cause} Check its address and your login, or resume the run without it by "
                    "adding ~logger."
                ) from error
            log.warning("%s Training goes on without it.", cause)
            started = [], dict(config)
        yield started


def _start(logger: Any, closing: ExitStack) -> dict[str, Any]:
    """Connects, and gives the arguments that name this run. Both libraries keep global state."""
    if isinstance(logger, WandbLogger):
        if "WANDB_FINISH_TIMEOUT" not in os.environ:  # It would wait for a lost server for ever.
            os.environ["WANDB_FINISH_TIMEOUT"] = str(_WANDB_FINISH_SECONDS)
            closing.callback(os.environ.pop, "WANDB_FINISH_TIMEOUT", None)
        closing.push(partial(_finish, logger.experiment))
        return {"id": logger.version}
    if not isinstance(logger, MLFlowLogger):
        return {}
    mlflow = importlib.import_module("mlflow")
    before = mlflow.get_tracking_uri()
    in_code = mlflow.is_tracking_uri_set() and before != os.environ.get("MLFLOW_TRACKING_URI")
    closing.callback(os.environ.update, dict(os.environ))  # set_tracking_uri changes it too
    closing.callback(mlflow.set_tracking_uri, before if in_code else None)
    uri = logger.experiment.tracking_uri
    # A local store depends on the working folder. Any other address may hold a password.
    return {"run_id": logger.run_id} | ({"tracking_uri": uri} if uri.startswith("sqlite:") else {})


def _finish(wandb_run: Any, failure: object, *_: object) -> None:
    try:
        wandb_run.finish(exit_code=int(failure is not None))
    except Exception as error:
        log.warning("The W&B run cannot be closed: %s", first_line(error))


def log_scalars(logger: Logger, scalars: Mapping[str, float], step: int) -> None:
    if isinstance(logger, MLFlowLogger):  # It drops most letters, so classes would share a curve.
        scalars = {_escaped(tag): value for tag, value in scalars.items()}
    logger.log_metrics(dict(scalars), step)


def _escaped(tag: str) -> str:
    group, _, name = tag.partition("/")
    return f"{group}/" + re.sub(r"[^a-zA-Z0-9_ -]", lambda m: f"_u{ord(m[0]):x}_", name)[:200]
