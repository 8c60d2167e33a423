"""What follows backward: clipping, the optimiser's step, and the weights' moving average."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Rate = float | Tensor
"""A number, or one on the device, which a CUDA graph reads anew in each replay."""


def frozen_copy(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).requires_grad_(False).eval()


class WeightAverage:
    """An exponential moving average of a model's parameters and running statistics.

    It holds on to both models' tensors, so make it once they are on their device.
    """

    def __init__(self, average: nn.Module, model: nn.Module, decay: float) -> None:
        self.tensors = {n: t for n, t in average.state_dict().items() if t.is_floating_point()}
        current = model.state_dict()
        self._averaged = list(self.tensors.values())
        self._current = [current[name] for name in self.tensors]
        self._decay = decay
        self.rate: Rate = 1 - decay
        """The share of the way to the model that `update` goes."""

    def set_step(self, step: int) -> None:
        """Sets the rate for the optimiser's `step`, counted from 0."""
        # Early on the average is short, or a run of few steps would keep its random start.
        self.rate = 1 - min(self._decay, (1 + step) / (10 + step))

    def update(self) -> None:
        if isinstance(self.rate, Tensor):  # _foreach_lerp_ would launch a kernel for each tensor.
            gaps = torch._foreach_sub(self._current, self._averaged)
            torch._foreach_mul_(gaps, self.rate)
            torch._foreach_add_(self._averaged, gaps)
        else:
            torch._foreach_lerp_(self._averaged, self._current, self.rate)


@dataclass(frozen=True)
class WeightUpdate:
    """The part of a step from the gradients to the new weights, in a form that can be captured.

    Args:
        optimizer: One of PyTorch's fused optimisers.
        clip: Clips the gradients of its parameters.
        average: Follows the weights after each step.
    """

    optimizer: torch.optim.Optimizer
    clip: Callable[[], object]
    average: WeightAverage | None = None

    def apply(self, clip: bool = True) -> None:
        """Uses up the parameters' gradients."""
        device = self.optimizer.param_groups[0]["params"][0].device
        try:
            with torch.autocast(device.type, enabled=False):  # which would round Muon differently
                if clip:
                    self.clip()
                self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        if self.average is not None:
            self.average.update()

    def rates(self) -> list[Any]:
        """What changes from step to step: each group's learning rate, and the average's."""
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return rates if self.average is None else [*rates, self.average.rate]

    def constants(self) -> str:
        """The optimiser's other settings, which a graph keeps as they were recorded."""
        groups = self.optimizer.param_groups
        return repr(
            [[v for k, v in group.items() if k not in ("lr", "params")] for group in groups]
        )

    @contextmanager
    def at_rates(self, rates: Sequence[Rate]) -> Iterator[None]:
        """Replaces `rates()` for a while. Checkpoints and callbacks see only the plain numbers."""
        groups, previous = self.optimizer.param_groups, self.rates()
        adam_groups = [group for group in groups if "capturable" in group]

        def install(values: Sequence[Rate], capturable: bool) -> None:
            for group, rate in zip(groups, values, strict=False):
                group["lr"] = rate
            for group in adam_groups:
                group["capturable"] = capturable
            if self.average is not None:
                self.average.rate = values[-1]

        install(rates, capturable=True)
        try:
            with warnings.catch_warnings():  # The warm-up of a capture is not captured.
                warnings.filterwarnings("ignore", "This instance was constructed with capturable")
                yield
        finally:
            install(previous, capturable=False)

    def written(self, model: nn.Module) -> dict[str, dict[str, Tensor]]:
        """The tensors that `apply` changes, by their kind and their name in `model`."""
        kinds: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in model.named_parameters():
            kinds["value"][name] = parameter.detach()
            for kind, tensor in self.optimizer.state.get(parameter, {}).items():
                if isinstance(tensor, Tensor):
                    kinds[kind][name] = tensor
        return dict(kinds) | ({} if self.average is None else {"average": self.average.tensors})
