"""Running a step from CUDA graphs where that works, which takes the host out of its way."""

import logging
from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor, nn

from fusedet.cuda_graphs import Recorder, raise_if_broken, recorder_for
from fusedet.data.loading.batches import Batch
from fusedet.data.loading.transfer import to_device
from fusedet.errors import UserError, first_line
from fusedet.ops.switch import may_fall_back
from fusedet.training.capture.replay_check import WrongReplayError, record_and_check
from fusedet.training.capture.static_batch import fits, room_for_pixels
from fusedet.training.capture.step_graph import Losses, StepGraph, with_total
from fusedet.training.update import WeightUpdate

__all__ = ["CapturedStep", "Losses", "Recorder", "recorder_for", "with_total"]

log = logging.getLogger(__name__)

Objective = Callable[[Batch], Losses]

_FEWEST_BOXES = 8
_MAX_GRAPHS = 16


class CapturedStep:
    """Gives `with_total(objective(batch))` from a graph for each size of batch.

    With an `update`, a call is a whole training step. Without one, the total has a gradient, which
    must be taken before the next call. To optimisers and to DDP it looks like any other.

    Each new graph is compared with an eager step. Without a recorder, or once a capture or that
    check has failed, the step runs eagerly.

    Args:
        model: The module whose parameters `objective` uses.
        objective: From a batch on the device to its named losses.
        recorder: What captures the graphs.
        update: What follows backward.
        in_parts: Cuts backward into several graphs, so that DDP's all-reduce overlaps it.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        recorder: Recorder | None,
        update: WeightUpdate | None = None,
        in_parts: bool = False,
    ) -> None:
        self._module = _ObjectiveModule(model, objective)
        self._recorder, self.update, self._in_parts = recorder, update, in_parts
        self._graphs: dict[Hashable, StepGraph] = {}
        self._pixels: dict[Hashable, Tensor] = {}
        self.problem: str | None = None
        """Why it has given up its graphs, in words that follow "the step"."""

    @property
    def is_captured(self) -> bool:
        return bool(self._graphs)

    def __call__(self, batch: Batch, scaler: torch.amp.GradScaler | None = None) -> Losses:
        """Runs the step on a batch from the loader: pixels on the device, and the rest on the host.

        `scaler` is the one that is about to scale the total.
        """
        if (graph := self._graph_for(batch, scaler)) is not None:
            graph.load(batch, scaler)
            graph.start()
            return graph.losses()
        device = batch.sources.pixels.device
        losses = with_total(self._module(to_device(batch, device)))
        if self.update is None:
            return losses
        with torch.autocast(device.type, enabled=False):
            losses["total"].backward()
            self.update.apply()
        return {name: loss.detach() for name, loss in losses.items()}

    def _graph_for(self, batch: Batch, scaler: torch.amp.GradScaler | None) -> StepGraph | None:
        if self._recorder is None:
            return None
        boxes = max(_FEWEST_BOXES, 1 << (batch.targets.labels.shape[1] - 1).bit_length())
        shape = (len(batch.indices), *(batch.size or ()))
        key = (shape, boxes, batch.angles is None, self.update and self.update.constants())
        if key in self._graphs and fits(batch.sources.pixels, self._graphs[key].pixels):
            return self._graphs[key]
        if key not in self._graphs and len(self._graphs) == _MAX_GRAPHS:
            return None
        try:
            self._pixels[shape] = room_for_pixels(batch, self._pixels.get(shape))
            graph = StepGraph(self._module, self.update, batch, self._pixels[shape], boxes)
            record = partial(graph.record, self._recorder, self._in_parts)
            if record_and_check(graph, record, batch, scaler):
                self._graphs[key] = graph
                return graph
        except WrongReplayError as error:
            if not may_fall_back():
                raise UserError(
                    f"The step {error}. Add cuda_graph=false, or use ops=auto."
                ) from None
            self._give_up(str(error))
        except RuntimeError as error:
            raise_if_broken(batch.sources.pixels.device, error)
            self._give_up(f"cannot be captured as a CUDA graph ({first_line(error)})")
        return None

    def _give_up(self, problem: str) -> None:
        self._recorder, self._graphs, self._pixels, self.problem = None, {}, {}, problem
        log.warning(
            "The step %s, so it runs without a graph, more slowly. cuda_graph=false turns this "
            "warning off.",
            problem,
        )


class _ObjectiveModule(nn.Module):
    """The objective as a module, which `functional_call` needs."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Batch) -> Losses:
        return self.objective(batch)
