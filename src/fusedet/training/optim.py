"""The optimiser, the length of a run, and the learning rate along it."""

import math
from typing import Any, NamedTuple

import lightning
import torch
from torch import nn

from fusedet.config.schema import OptimConfig
from fusedet.models.pretrained import PREDICTORS, started_at_random
from fusedet.training.muon import AdamWWithMuon

_SCALING_POWERS = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}
# A short run should not spend itself warming up.
_MAX_WARMUP_SHARE = 0.2


def can_fuse(device: torch.device, precision: str) -> bool:
    """Whether to use a fused optimiser. Under float16 it would unscale too late for clipping."""
    return precision != "16-mixed" and device.type in ("cpu", "cuda")


def make_optimizer(model: Any, config: OptimConfig, fused: bool) -> torch.optim.Optimizer:
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    by_muon: list[nn.Parameter] = []
    by_factor: dict[float, list[nn.Parameter]] = {1.0: []}
    for name, parameter in trainable.items():
        is_random = started_at_random(model, name)
        if is_random and _takes_muon(config, name, parameter):
            by_muon.append(parameter)
            continue
        factor = 1.0 if is_random else config.backbone_lr_factor
        by_factor.setdefault(factor, []).append(parameter)
    vector_decay = config.weight_decay if config.decay_norms_and_biases else 0.0
    groups = [
        {
            "params": [p for p in parameters if (p.dim() > 1) == matrices],
            "weight_decay": config.weight_decay if matrices else vector_decay,
            "lr": config.lr * factor,
            "lr_factor": factor,
        }
        for factor, parameters in by_factor.items()
        for matrices in (True, False)
    ]
    if config.name == "sgd":
        return torch.optim.SGD(groups, config.lr, config.momentum, fused=fused or None)
    if by_muon:
        groups.append({"params": by_muon, "weight_decay": config.weight_decay, "muon": True})
    kind = AdamWWithMuon if by_muon else torch.optim.AdamW
    return kind(groups, config.lr, (config.momentum, 0.999), fused=fused or None)


def _takes_muon(config: OptimConfig, name: str, weight: nn.Parameter) -> bool:
    """Whether it is a dense convolution other than a predictor."""
    dense = weight.dim() == 4 and weight.shape[1] > 1
    return config.muon and config.name == "adamw" and dense and not name.startswith(PREDICTORS)


def set_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("lr_factor", 1.0)  # Not every checkpoint has it.


def peak_rate(config: OptimConfig, images_per_step: int) -> float:
    growth = images_per_step / config.reference_batch_size
    return float(config.lr * growth ** _SCALING_POWERS[config.lr_scaling])


def rate_factor(config: OptimConfig, step: int, total_steps: int) -> float:
    """The share of the peak rate at `step`, counted from 0. It has no state to resume."""
    warmup = max(1.0, min(config.warmup_steps, _MAX_WARMUP_SHARE * total_steps))
    progress = step / total_steps
    if config.schedule == "step":
        decay = 0.1 ** sum(progress >= milestone for milestone in config.milestones)
    else:
        decay = (1 + math.cos(math.pi * progress)) / 2
    return min(1.0, (step + 1) / warmup) * decay


class RunLength(NamedTuple):
    """A run's length. Finished epochs count at the current batch size, which may have changed."""

    batches_per_epoch: int
    batches_per_step: int
    steps_done: int
    steps: int

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self._steps_per_epoch)

    @property
    def batches(self) -> int:
        whole_epochs, further_steps = divmod(self.steps, self._steps_per_epoch)
        return whole_epochs * self.batches_per_epoch + further_steps * self.batches_per_step

    @property
    def _steps_per_epoch(self) -> int:
        return math.ceil(self.batches_per_epoch / self.batches_per_step)


def run_length(trainer: lightning.Trainer, batches_per_epoch: float, batch: int = 0) -> RunLength:
    """The run's length and progress, just before `batch` of the current epoch."""
    per_step = trainer.accumulate_grad_batches
    steps_per_epoch = math.ceil(batches_per_epoch / per_step)
    done = trainer.current_epoch * steps_per_epoch + batch // per_step
    steps = (trainer.max_epochs or 1) * steps_per_epoch
    if trainer.max_steps > 0:
        steps = min(steps, done + trainer.max_steps - trainer.global_step)
    return RunLength(int(batches_per_epoch), per_step, done, steps)
