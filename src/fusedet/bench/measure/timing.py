"""Interleaved timing, so that a drifting machine slows every contender alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from fusedet.training.capture.recorder import Recorder

Step = Callable[[], object]

_WARM_UP_CALLS = 2
_CALLS_PER_GPU_SAMPLE = 20
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 30


@dataclass(frozen=True)
class Ratio:
    """The ratio of two median times, and the quartiles of the ratios round by round.

    The quartiles are widened to hold the ratio, where noise puts it outside them.
    """

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.low:.2f}-{self.high:.2f})"


def speedup(baseline: Sequence[float], contender: Sequence[float]) -> Ratio:
    ratios = [slow / fast for slow, fast in zip(baseline, contender, strict=True)]
    low, _, high = statistics.quantiles(ratios, n=4, method="inclusive")
    # The median of `ratios` can exceed 1 while the times that are shown say the opposite.
    ratio = statistics.median(baseline) / statistics.median(contender)
    return Ratio(ratio, min(low, ratio), max(high, ratio))


def summary(seconds: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """Each column's times and their median, and how much faster `"fused"` is than the others."""
    return {
        "rounds": len(seconds["fused"]),
        "best_peer": _fastest_peer(seconds),
        "ms": {name: 1000 * statistics.median(samples) for name, samples in seconds.items()},
        "rounds_ms": {name: [1000 * s for s in samples] for name, samples in seconds.items()},
        "speedup": {
            name: vars(speedup(samples, seconds["fused"]))
            for name, samples in seconds.items()
            if name != "fused"
        },
    }


def _fastest_peer(seconds: Mapping[str, Sequence[float]]) -> str:
    return min(seconds.keys() - {"fused"}, key=lambda name: statistics.median(seconds[name]))


def table_cells(seconds: Mapping[str, Sequence[float]], ms_format: str) -> list[str]:
    """Format each step's median ms, then the speed-up of "fused" over the fastest other step."""
    baseline = seconds[_fastest_peer(seconds)]
    times = [format(1000 * statistics.median(samples), ms_format) for samples in seconds.values()]
    return [*times, str(speedup(baseline, seconds["fused"]))]


def time_interleaved(
    steps: Mapping[str, Step],
    device: torch.device,
    rounds: int | None,
    capture: bool = True,
    budget: float = 30.0,
) -> dict[str, list[float]]:
    """Time the steps in turn: seconds for each round. With `capture`, a GPU runs CUDA graphs.

    Without `rounds` it takes 5 to 30, as many as fit in `budget` seconds.
    """
    if capture and device.type == "cuda":
        steps = {name: Recorder(device).record(step)[1] for name, step in steps.items()}
    for step in steps.values():
        for _ in range(_WARM_UP_CALLS):
            step()
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    names, deadline = list(steps), time.monotonic() + budget
    for index in range(rounds or _MOST_ROUNDS):
        if rounds is None and index >= _FEWEST_ROUNDS and time.monotonic() > deadline:
            break
        first = index % len(names)
        for name in names[first:] + names[:first]:
            seconds[name].append(seconds_per_call(steps[name], device))
    return seconds


def seconds_per_call(step: Step, device: torch.device, calls: int | None = None) -> float:
    calls = calls or (_CALLS_PER_GPU_SAMPLE if device.type == "cuda" else 1)
    started = finished_at(device)
    for _ in range(calls):
        step()
    return (finished_at(device) - started) / calls


def kernel_seconds(step: Step, calls: int = 5) -> float:
    """The time that the GPU spends in one call's kernels and copies, without the gaps between."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
    on_device = (event for event in trace.events() if event.device_type == DeviceType.CUDA)
    spans = sorted((event.time_range.start, event.time_range.end) for event in on_device)
    microseconds, covered = 0.0, -math.inf
    for start, end in spans:  # cuDNN runs some kernels side by side.
        microseconds += max(0.0, end - max(start, covered))
        covered = max(covered, end)
    return microseconds / 1e6 / calls


def finished_at(device: torch.device) -> float:
    """Synchronise the device, and return the clock in seconds."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
