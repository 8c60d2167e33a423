"""Where a run trains: its accelerator, devices and precision, and a cluster's processes."""

import logging
import os
from typing import Any

import torch
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.plugins.environments import (
    LSFEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from fusedet import gpus
from fusedet.errors import UserError

log = logging.getLogger(__name__)

_MAY_MEAN_CUDA = ("auto", "gpu", "cuda")

# In the order in which Lightning looks for them.
_LAUNCHERS = (TorchElasticEnvironment, SLURMEnvironment, LSFEnvironment, MPIEnvironment)


def without_unusable_gpus(accelerator: Any, devices: Any) -> tuple[Any, Any]:
    """Adjusts `trainer.accelerator` and `trainer.devices` to leave out the GPUs that cannot run."""
    count = torch.cuda.device_count()
    problems = {index: why for index in range(count) if (why := gpus.gpu_problem(index))}
    wanted = _indices(devices) if problems and accelerator in _MAY_MEAN_CUDA else []
    if gpus.driver_problem():
        # Even on the CPU, Lightning saves the random state of each GPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if not (problem := next((problems[index] for index in wanted if index in problems), None)):
        return accelerator, devices
    usable = [index for index in range(count) if index not in problems]
    everything, by_index = devices in ("auto", -1, "-1"), not str(devices).isdigit()
    if usable and (everything or (not by_index and len(wanted) <= len(usable))):
        chosen = usable[: len(wanted)]
        log.warning("Using %s. %s", ", ".join(f"cuda:{index}" for index in chosen), problem)
        return accelerator, chosen
    if usable:
        raise UserError(f"trainer.devices={devices}: {problem} Or set trainer.devices={usable}.")
    if accelerator != "auto":
        raise UserError(
            f"trainer.accelerator={accelerator}: {problem} Or set trainer.accelerator=cpu."
        )
    log.warning("No GPU can be used, so the CPU runs instead: %s", problem)
    return "cpu", 1 if everything else len(wanted)


def best_precision(accelerator: Any, devices: Any) -> str:
    """The fastest `trainer.precision` that all the devices have."""
    if accelerator in _MAY_MEAN_CUDA and torch.cuda.is_available():
        return gpus.fastest_precision(_indices(devices))
    if accelerator == "cpu" or (accelerator == "auto" and not MPSAccelerator.is_available()):
        return fastest_cpu_precision()
    return "32-true"


def fastest_cpu_precision() -> str:
    """bfloat16 on the CPUs for whose instructions the kernels have a core, else float32."""
    has = torch.cpu.get_capabilities().get
    return "bf16-mixed" if has("amx_bf16") or has("avx512_bf16") else "32-true"


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies faster in bfloat16 than in float32."""
    if device.type == "cuda":
        return gpus.fastest_precision([device.index]) == "bf16-mixed"
    return device.type == "cpu" and fastest_cpu_precision() == "bf16-mixed"


def _indices(devices: Any) -> list[int]:
    try:
        return CUDAAccelerator.parse_devices(-1 if devices == "auto" else devices) or [0]
    except (TypeError, ValueError) as error:  # how Lightning refuses its form
        raise UserError(f"trainer.devices={devices}: {error}") from error


def launched_placement(devices: Any, num_nodes: Any) -> tuple[Any, int]:
    """`trainer.devices` and `trainer.num_nodes`, with `"auto"` as the launcher has it."""
    per_node, nodes = None, 1
    if TorchElasticEnvironment.detect():
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // per_node
    elif SLURMEnvironment.detect():
        nodes = int(os.environ.get("SLURM_NNODES", 1))
        per_node = int(os.environ["SLURM_NTASKS"]) // nodes
    if devices == "auto" and per_node is not None:
        devices = per_node
    return devices, nodes if num_nodes == "auto" else num_nodes


def check_process_count(expected: int) -> None:
    """Refuses a launcher's processes unless the trainer will use them all together."""
    started = next((kind().world_size() for kind in _LAUNCHERS if kind.detect()), expected)
    if started != expected:
        raise UserError(
            f"{started} processes were started, but trainer.devices x trainer.num_nodes is "
            f"{expected}. Use trainer=ddp."
        )


def cluster_plugins() -> list[Any]:
    """Turns off SLURM requeueing, whose checkpoint any later run would pick up."""
    under_slurm = SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()
    return [SLURMEnvironment(auto_requeue=False)] if under_slurm else []
