"""One size of batch's step as CUDA graphs, and their place in autograd."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedet.cuda_graphs import Action, Recorder
from fusedet.data.loading.batches import Batch
from fusedet.ops.first_order import first_order_only
from fusedet.training.capture.static_batch import StaticBatch
from fusedet.training.update import WeightUpdate

Losses = dict[str, Tensor]

# A fraction of DDP's buckets of 25 MB, so that none waits long for its last gradient.
PART_BYTES = 2**22


def with_total(losses: Losses) -> Losses:
    return losses | {"total": torch.stack(list(losses.values())).sum()}


class Outputs(NamedTuple):
    losses: Losses
    grads: dict[str, Tensor]
    """Of the scaled total, for the parameters that it depends on. An update has clipped them."""
    parts: list[list[str]]
    """The gradients that each graph finishes."""


class StepGraph:
    """A step as CUDA graphs, with their tensors.

    Args:
        module: `module(batch)` gives the losses.
        update: What the graph does with the gradients. Without one they go to autograd.
        like, pixels, boxes: As for `StaticBatch`.
    """

    def __init__(
        self,
        module: nn.Module,
        update: WeightUpdate | None,
        like: Batch,
        pixels: Tensor,
        boxes: int,
    ) -> None:
        self.module, self.update, self.pixels, self.device = module, update, pixels, pixels.device
        self._parameters = {n: p for n, p in module.named_parameters() if p.requires_grad}
        self._inputs = StaticBatch(like, pixels, boxes, 1 + len(update.rates() if update else ()))
        self._loss_scale, *self._rates = self._inputs.scalars
        self._replays: list[Action] = []
        self._replayed = 0
        kind = self.device.type
        mixed, lower = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        self._autocast: Callable[..., Any] = partial(
            torch.autocast, kind, lower, cache_enabled=False
        )
        self._mixed = mixed
        self.dtype = lower if mixed else torch.float32

    def load(
        self, batch: Batch, scaler: torch.amp.GradScaler | None, rate: float | None = None
    ) -> None:
        """Sets the next replay's inputs. `rate` replaces all of the update's own."""
        rates = (
            [own if rate is None else rate for own in self.update.rates()] if self.update else []
        )
        self._inputs.load(batch, [1.0, *rates])
        if scaler is not None:
            self._loss_scale.copy_(scaler.scale(self._loss_scale))

    def record(self, recorder: Recorder, in_parts: bool) -> None:
        if in_parts:
            self.outputs, self._replays = recorder.record_parts(self.run_eagerly)
        else:
            self.outputs, replay = recorder.record(self.run_eagerly)
            self._replays = [replay]

    def run_eagerly(self, cut: Action | None = None) -> Outputs:
        """The step on what was loaded. It calls `cut` after every `PART_BYTES` of gradients."""
        # New leaves over the same memory. DDP's hooks and streams stay with the real ones.
        leaves = {name: p.detach().requires_grad_() for name, p in self._parameters.items()}
        with self._autocast(enabled=self._mixed):
            arguments = (self._inputs.batch,)
            losses = with_total(torch.func.functional_call(self.module, leaves, arguments))
        parts = [list(leaves)] if cut is None else _cut_by_size(leaves, cut)
        # On this thread, since only the one that began a capture may end it.
        with self._autocast(enabled=False), torch.autograd.set_multithreading_enabled(False):
            losses["total"].backward(self._loss_scale, inputs=list(leaves.values()))
            grads = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
            if self.update is not None:
                self.give_gradients(grads)
                with self.update.at_rates(self._rates):
                    self.update.apply()
        return Outputs({name: loss.detach() for name, loss in losses.items()}, grads, parts)

    def give_gradients(self, grads: Mapping[str, Tensor]) -> None:
        for name, parameter in self._parameters.items():
            parameter.grad = grads.get(name)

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
        """The latest `start`'s losses.

        Without an update, backward through the total replays the other parts.
        """
        copies = torch.stack(list(self.outputs.losses.values()))
        losses = dict(zip(self.outputs.losses, copies, strict=True))
        if self.update is None:
            for part, names in reversed(list(enumerate(self.outputs.parts))):
                parameters = (self._parameters[name] for name in names)
                losses["total"] = _Handover.apply(self, part, losses["total"], *parameters)
        return losses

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

    def finished(name: str, leaf: Tensor) -> None:
        parts[-1].append(name)
        if sum(sizes[other] for other in parts[-1]) >= PART_BYTES:
            cut()
            parts.append([])

    for name, leaf in leaves.items():
        leaf.register_post_accumulate_grad_hook(partial(finished, name))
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
