"""Lightning's Trainer as fusedet uses it."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning
from lightning.fabric.utilities.exceptions import MisconfigurationException

from fusedet import ops
from fusedet.config.schema import TrainerConfig, autocast_dtype
from fusedet.errors import UserError
from fusedet.runs.run_folder import is_follower
from fusedet.training.callbacks.progress import Reporter
from fusedet.training.callbacks.saving import AtomicCheckpointIO
from fusedet.training.devices import (
    best_precision,
    check_process_count,
    cluster_plugins,
    fastest_cpu_precision,
    launched_placement,
    without_unusable_gpus,
)
from fusedet.training.lightning_private import skip_sigterm_broadcast

log = logging.getLogger(__name__)

_OWN_ARGUMENTS: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "use_distributed_sampler": False,
    "fast_dev_run": False,
    "overfit_batches": 0,
}


def make_trainer(config: TrainerConfig, quiet: bool = False) -> lightning.Trainer:
    """A Trainer that writes nothing, and reports progress unless it is `quiet`."""
    for library in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(library).setLevel(logging.WARNING)  # Its banners and tips are noise.
    # Lightning's sync_batchnorm would replace each fused norm, and so drop the activations.
    arguments = config.model_dump(exclude={"sync_batchnorm"})
    known = inspect.signature(lightning.Trainer).parameters.keys() - {"callbacks", "plugins"}
    for name, value in arguments.items():
        if name not in known:
            raise UserError(f"trainer.{name} is not an argument of Lightning's Trainer. Remove it.")
        if value != _OWN_ARGUMENTS.get(name, value):
            raise UserError(f"trainer.{name}={value} is not supported. Remove it.")
    reporter = Reporter(show_bar=config.enable_progress_bar)
    arguments |= _OWN_ARGUMENTS | {"enable_progress_bar": False}
    arguments.setdefault("benchmark", not arguments.get("deterministic"))
    devices, arguments["num_nodes"] = launched_placement(
        arguments.get("devices", "auto"), arguments.get("num_nodes", 1)
    )
    with trainer_errors():
        placement = without_unusable_gpus(arguments.get("accelerator", "auto"), devices)
        arguments["accelerator"], arguments["devices"] = placement
        if arguments.get("precision", "auto") == "auto":
            arguments["precision"] = best_precision(*placement)
    callbacks: list[lightning.Callback] = [] if quiet or is_follower() else [reporter]
    plugins = [AtomicCheckpointIO(), *cluster_plugins()]
    with trainer_errors(ValueError, TypeError, RuntimeError):  # how it refuses its arguments
        trainer = lightning.Trainer(**arguments, callbacks=callbacks, plugins=plugins)
        check_process_count(trainer.num_devices * trainer.num_nodes)
    skip_sigterm_broadcast(trainer)
    autocast_dtype(trainer.precision)
    return trainer


@contextmanager
def trainer_errors(*others: type[Exception]) -> Iterator[None]:
    """Reports Lightning's refusal of its arguments as the user's mistake that it is."""
    refusals: tuple[type[Exception], ...] = (MisconfigurationException, *others)
    try:
        yield
    except refusals as error:
        raise UserError(f"trainer: {' '.join(str(error).split())}") from error


def prepare_operators(trainer: lightning.Trainer) -> str:
    """Builds the kernels if they are wanted, and logs and returns the backend that will run."""
    device = trainer.strategy.root_device
    backend = ops.resolve_backend(device)
    devices = f"{trainer.world_size} x {device.type}" if trainer.world_size > 1 else device.type
    log.info("Operators: %s, on %s in %s.", backend, devices, trainer.precision)
    if device.type == "cpu" and trainer.precision not in ("32-true", fastest_cpu_precision()):
        log.warning("This CPU has no fast bfloat16. Set trainer.precision=32-true for more speed.")
    return backend
