"""The processes that torchrun or SLURM has started."""

import os
from typing import Any

from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment


def placement(devices: Any, num_nodes: Any) -> tuple[Any, int]:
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


def plugins() -> list[Any]:
    """Lightning's requeueing would save a checkpoint in the working folder, for any later run."""
    under_slurm = SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()
    return [SLURMEnvironment(auto_requeue=False)] if under_slurm else []
