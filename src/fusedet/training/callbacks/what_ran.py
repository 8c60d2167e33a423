"""What metrics.json says about the operators, the CUDA graph and the decoder of a run."""

import logging
from typing import Any

import lightning
import torch

from fusedet import ops
from fusedet.training.datasets import Loaders

log = logging.getLogger(__name__)


class WhatRan(lightning.Callback):
    """Finds out which backend, step and decoder the ranks really use."""

    def __init__(self, loaders: Loaders, synchronized_norms: bool) -> None:
        self._loaders, self._synchronized_norms = loaders, synchronized_norms
        self._backend = ""
        self._fallbacks: dict[str, str] = {}

    def on_fit_start(self, trainer: lightning.Trainer, task: Any) -> None:
        device = trainer.strategy.root_device
        own = (ops.resolve_backend(device), ops.fallbacks(device))
        ranks = [own] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(ranks, own)
        self._backend = own[0]
        self._fallbacks = {name: why for _, failed in ranks for name, why in failed.items()}
        if all(other == own for other in ranks):
            return
        # The two backends' norms exchange different sums, and so cannot work together.
        self._backend = "reference" if self._synchronized_norms else "mixed"
        if self._synchronized_norms:
            ops.set_backend("reference")
        log.warning(
            "Not every rank has the same fused kernels, so %s plain PyTorch. Run `fusedet doctor` "
            "on each machine.",
            "with synchronised norms all run" if self._synchronized_norms else "some run more",
        )

    def facts(self, task: Any) -> dict[str, Any]:
        """The entries `ops`, `cuda_graph`, `decode` and `fallbacks`."""
        step, loaders = task.step, self._loaders
        others = {"cuda_graph": step and step.problem, "decode": loaders.decoder_problem}
        return {
            "ops": self._backend,
            "cuda_graph": step is not None and step.is_captured,
            "decode": "device" if loaders.train_samples.leave_jpegs else "workers",
            "fallbacks": self._fallbacks | {name: why for name, why in others.items() if why},
        }
