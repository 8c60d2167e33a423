"""Recording a step's graph, and comparing a trial replay with an eager step."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from fusedet.cuda_graphs import Action
from fusedet.data.loading.batches import Batch
from fusedet.detection import Targets
from fusedet.training.capture.step_graph import Outputs, StepGraph

Results = Mapping[str, Tensor]

# A replay may differ from an eager step by this many times what a second eager step does.
_NOISE_FACTOR = 4
# A gradient that is zero but for rounding is measured against this share of the largest one.
_SMALLEST_SCALE = 1e-3
# A run's own rates start so low that rounding could hide a missing update.
_TRIAL_RATE = 0.125


class WrongReplayError(Exception):
    """A replay differs from the eager step. The message follows the words "the step"."""


def record_and_check(
    graph: StepGraph, record: Action, batch: Batch, scaler: torch.amp.GradScaler | None
) -> bool:
    """Calls `record`, and checks a replay of the whole graph on this batch.

    It gives False, before any recording, if the step overflows and so could prove nothing. In any
    case the model, the optimiser and the random numbers are left as they were.
    """
    start = _Start(graph)
    try:
        # First, while the graph does not hold a step's memory yet.
        graph.load(batch, scaler, _TRIAL_RATE)
        eager = start.results(graph.run_eagerly())
        start.restore()
        if not all(tensor.isfinite().all() for group in eager for tensor in group.values()):
            return False
        again = start.results(graph.run_eagerly())
        start.restore()
        # On another batch and at other rates, so that a value which is frozen into the graph shows.
        graph.load(_altered(batch), None, 0.0)
        record()
        start.restore()
        graph.load(batch, scaler, _TRIAL_RATE)
        graph.start()
        graph.replay_to()
        _compare(graph, start.results(graph.outputs), eager, again)
        if (update := graph.update) is not None:
            # From the replay's own gradients, since Adam turns their noise into whole steps.
            replayed = start.updates()
            start.undo_update()
            graph.give_gradients(graph.outputs.grads)
            with update.at_rates([_TRIAL_RATE] * len(update.rates())):
                update.apply(clip=False)
            expected = start.updates()
            _compare(graph, replayed, expected, expected)
    finally:
        start.restore()
    return True


def _altered(batch: Batch) -> Batch:
    boxes, labels = batch.targets
    return batch._replace(
        sources=batch.sources._replace(pixels=~batch.sources.pixels),
        targets=Targets(boxes.roll(1, 0) / 2, labels.roll(1, 0)),
    )


def _compare(graph: StepGraph, *replayed_eager_again: Iterable[Results]) -> None:
    # A GPU's float32 convolutions may keep only the 10 bits of float16.
    on_gpu = graph.device.type == "cuda"
    dtype = torch.float16 if on_gpu and graph.dtype == torch.float32 else graph.dtype
    for replayed, eager, again in zip(*replayed_eager_again, strict=True):
        if (name := first_difference(replayed, eager, again, dtype)) is not None:
            raise WrongReplayError(f"gives another {name} as a CUDA graph than without one")


class _Start:
    """What a step changes, as it was before."""

    def __init__(self, graph: StepGraph) -> None:
        self._graph = graph
        self._buffers = dict(graph.module.named_buffers())
        groups = [self._buffers, *self._written()]
        self._values = {name: t.clone() for group in groups for name, t in group.items()}
        self._generator = torch.cuda if graph.device.type == "cuda" else torch
        self._numbers = self._generator.get_rng_state()

    def restore(self) -> None:
        self._generator.set_rng_state(self._numbers)
        self._put_back(self._buffers)
        self.undo_update()

    def undo_update(self) -> None:
        for group in self._written():
            self._put_back(group)

    def results(self, outputs: Outputs) -> list[Results]:
        """A step's losses, gradients and changes of buffers, in groups of like size."""
        return [
            {f"{name} loss": loss for name, loss in outputs.losses.items()},
            {f"gradient of {name}": grad for name, grad in outputs.grads.items()},
            self._changes(self._buffers),
        ]

    def updates(self) -> list[Results]:
        """The changes of the weights, the optimiser's state and the average, likewise."""
        return [self._changes(group) for group in self._written()]

    def _written(self) -> list[Results]:
        update = self._graph.update
        kinds = {} if update is None else update.written(self._graph.module)
        return [{f"{kind} of {n}": t for n, t in group.items()} for kind, group in kinds.items()]

    def _put_back(self, tensors: Results) -> None:
        for name, tensor in tensors.items():
            if name in self._values:
                tensor.copy_(self._values[name])
            else:  # The optimiser has made it since, and its state starts at zero.
                tensor.zero_()

    def _changes(self, tensors: Results) -> Results:
        floats = {name: t for name, t in tensors.items() if t.is_floating_point()}
        # Someone's buffer may hold infinities.
        return {name: (t - self._values.get(name, 0)).nan_to_num() for name, t in floats.items()}


def first_difference(
    replayed: Results, eager: Results, again: Results, dtype: torch.dtype
) -> str | None:
    """The name of the first result that rounding in `dtype` does not explain.

    The same kernels run, but some add in an order that changes from call to call, and a deep
    network amplifies that. So half of the digits have to agree, beyond what two eager steps show.
    """
    if not eager:
        return None

    def distances(results: Results) -> Tensor:
        return torch.stack([(results[n].double() - x.double()).norm() for n, x in eager.items()])

    sizes = torch.stack([tensor.double().norm() for tensor in eager.values()])
    rounding = math.sqrt(torch.finfo(dtype).eps) * sizes.clamp(min=_SMALLEST_SCALE * sizes.max())
    agrees = distances(replayed) <= _NOISE_FACTOR * distances(again) + rounding
    return next((name for name, ok in zip(eager, agrees.tolist(), strict=True) if not ok), None)
