"""One size of batch's forward and backward as CUDA graphs, and their place in autograd."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedet.detection import Targets
from fusedet.detection.structures import PADDING_LABEL
from fusedet.ops.first_order import first_order_only
from fusedet.training.capture.recorder import Action, Recorder
from fusedet.training.tasks.averaging import WeightAverage

Losses = dict[str, Tensor]

# A fraction of DDP's buckets of 25 MB, so that none waits long for its last gradient.
PART_BYTES = 2**22


def with_total(losses: Losses) -> Losses:
    return losses | {"total": torch.stack(list(losses.values())).sum()}


class Outputs(NamedTuple):
    losses: Losses
    grads: dict[str, Tensor]
    """Of the scaled total, for the parameters that it depends on."""
    parts: list[list[str]]
    """The gradients that each graph finishes."""


class StepGraph:
    """A step as CUDA graphs, with their tensors. `module(images, targets)` gives the losses."""

    def __init__(
        self,
        module: nn.Module,
        average: WeightAverage | None,
        images: Tensor,
        targets: Targets,
        boxes: int,
    ) -> None:
        self.module, self.average = module, average
        self._parameters = {n: p for n, p in module.named_parameters() if p.requires_grad}
        self._images = torch.empty_like(images)
        self._targets = Targets(*(t.new_empty(len(t), boxes, *t.shape[2:]) for t in targets))
        self._loss_scale = images.new_ones((), dtype=torch.float32)
        self._average_share = images.new_zeros((), dtype=torch.float32)
        self._replays: list[Action] = []
        self._replayed = 0
        kind = images.device.type
        mixed, lower = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        self._autocast: Callable[..., Any] = partial(
            torch.autocast, kind, lower, cache_enabled=False
        )
        self._mixed = mixed
        self.dtype = lower if mixed else images.dtype

    def load(self, images: Tensor, targets: Targets, scaler: torch.amp.GradScaler | None) -> None:
        self._images.copy_(images)
        for own, given, padding in zip(self._targets, targets, (0, PADDING_LABEL), strict=True):
            own.fill_(padding)[:, : given.shape[1]] = given
        if scaler is not None:
            self._loss_scale.copy_(scaler.scale(torch.ones_like(self._loss_scale)))
        if self.average is not None:
            self._average_share.fill_(self.average.due)

    def record(self, recorder: Recorder, in_parts: bool) -> None:
        if in_parts:
            self.outputs, self._replays = recorder.record_parts(self.run_eagerly)
        else:
            self.outputs, replay = recorder.record(self.run_eagerly)
            self._replays = [replay]

    def run_eagerly(self, cut: Action | None = None) -> Outputs:
        """The step on what was loaded. It calls `cut` after every `PART_BYTES` of gradients."""
        if self.average is not None:  # before forward moves the running statistics
            self.average.move(self._average_share)
        # New leaves over the same memory. DDP's hooks and streams stay with the real ones.
        leaves = {name: p.detach().requires_grad_() for name, p in self._parameters.items()}
        with self._autocast(enabled=self._mixed):
            arguments = (self._images, self._targets)
            losses = with_total(torch.func.functional_call(self.module, leaves, arguments))
        parts = [list(leaves)] if cut is None else _cut_by_size(leaves, cut)
        # On this thread, since only the one that began a capture may end it.
        with self._autocast(enabled=False), torch.autograd.set_multithreading_enabled(False):
            scaled = losses["total"] * self._loss_scale
            grads = torch.autograd.grad(scaled, list(leaves.values()), allow_unused=True)
        found = {name: grad for name, grad in zip(leaves, grads, strict=True) if grad is not None}
        return Outputs({name: loss.detach() for name, loss in losses.items()}, found, parts)

    def start(self) -> None:
        """Replays the first part, which has all of forward."""
        self._replayed = 0
        self.replay_to(0)

    def replay_to(self, part: int | None = None) -> None:
        """Replays the parts up to this one, or all, that have not run since `start`."""
        for replay in self._replays[self._replayed : None if part is None else part + 1]:
            replay()
            self._replayed += 1

    def losses(self) -> Losses:
        """The latest `start`'s losses. Backward through the total replays the other parts."""
        total = self.outputs.losses["total"]
        for part, names in reversed(list(enumerate(self.outputs.parts))):
            total = _Handover.apply(self, part, total, *(self._parameters[n] for n in names))
        named = {name: loss for name, loss in self.outputs.losses.items() if name != "total"}
        copies = torch.stack(list(named.values()))
        return dict(zip(named, copies, strict=True)) | {"total": total}

    def gradients(self, part: int, upstream: Tensor) -> list[Tensor | None]:
        """Copies of a part's gradients, which the next replay would overwrite."""
        self.replay_to(part)
        grads = [self.outputs.grads.get(name) for name in self.outputs.parts[part]]
        if not (present := [grad for grad in grads if grad is not None]):
            return grads
        scaled = iter(torch._foreach_mul(present, upstream / self._loss_scale))
        return [None if grad is None else next(scaled) for grad in grads]


def _cut_by_size(leaves: Mapping[str, Tensor], cut: Action) -> list[list[str]]:
    """The names in each part, which backward fills in as their gradients are finished."""
    parts: list[list[str]] = [[]]
    sizes = {name: leaf.nbytes for name, leaf in leaves.items()}

    def finished(name: str, grad: Tensor) -> None:
        parts[-1].append(name)
        if sum(sizes[other] for other in parts[-1]) >= PART_BYTES:
            cut()
            parts.append([])

    for name, leaf in leaves.items():
        leaf.register_hook(partial(finished, name))
    return parts


class _Handover(torch.autograd.Function):
    """Passes the total on, and in backward gives one part's gradients to their parameters.

    Autograd accumulates those, and so lets DDP send them, before it comes to the next part.
    """

    @staticmethod
    def forward(
        ctx: Any, graph: StepGraph, part: int, total: Tensor, *parameters: Tensor
    ) -> Tensor:
        ctx.graph, ctx.part = graph, part
        return total.clone()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, upstream, *ctx.graph.gradients(ctx.part, upstream)
