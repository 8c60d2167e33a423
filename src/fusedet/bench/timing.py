"""Interleaved timing, so that a drifting machine slows every contender alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

Step = Callable[[], object]

_WARM_UP_CALLS = 3
_REPLAYS_PER_SAMPLE = 20


@dataclass(frozen=True)
class Ratio:
    """The median of ratios taken round by round, and their quartiles."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.low:.2f}-{self.high:.2f})"


def speedup(baseline: Sequence[float], contender: Sequence[float]) -> Ratio:
    ratios = [slow / fast for slow, fast in zip(baseline, contender, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return Ratio(median, low, high)


def time_interleaved(
    steps: Mapping[str, Step], device: torch.device, rounds: int
) -> dict[str, list[float]]:
    """Each step's seconds in every round. On a GPU the steps are captured as CUDA graphs."""
    prepare = _graph_timer if device.type == "cuda" else _host_timer
    timers = {name: prepare(step) for name, step in steps.items()}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    names = list(steps)
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            seconds[name].append(timers[name]())
    return seconds


def _host_timer(step: Step) -> Callable[[], float]:
    for _ in range(_WARM_UP_CALLS):
        step()

    def timer() -> float:
        started = time.perf_counter()
        step()
        return time.perf_counter() - started

    return timer


def _graph_timer(step: Step) -> Callable[[], float]:
    # Capture needs the warm-up on a side stream.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_CALLS):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def timer() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(_REPLAYS_PER_SAMPLE):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / _REPLAYS_PER_SAMPLE

    return timer
