"""Measuring for a benchmark: time, memory, multiply-adds, and the hardware's name."""

import copy
import itertools
import math
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from scipy import special
from torch import Tensor, nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from fusedet import ops
from fusedet.cuda_graphs import Recorder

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


def peak_bytes(step: Step, device: torch.device) -> int:
    """The peak bytes that the step takes from torch's allocator, workspaces included."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate((event.nbytes() for event in events), initial=0)))


def multiply_adds(model: nn.Module, images: Tensor) -> int:
    """Count the multiply-adds per image in a forward pass's convolutions and linear layers."""
    evaluated = copy.deepcopy(model).eval()
    with ops.backend("reference"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        evaluated(images[:1])
    return int(counter.get_total_flops()) // 2


def has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 itself. Others emulate it, very slowly."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    name = re.sub(r"\((R|TM)\)| Processor| CPU", "", named[1]) if named else platform.machine()
    vectors = torch.backends.cpu.get_cpu_capability()
    products = (
        ", AMX" if torch.cpu.get_capabilities().get("amx_bf16") else ", bfloat16" * has_bfloat16()
    )
    threads = torch.get_num_threads()
    return f"{threads} thread{'s' * (threads > 1)} of {name} ({vectors}{products})"


def paired_difference(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, float]:
    """The mean of `ours - theirs`, and the ends of Student's 95% interval. It needs two pairs."""
    gaps = [a - b for a, b in zip(ours, theirs, strict=True)]
    mean = statistics.fmean(gaps)
    quantile = float(special.stdtrit(len(gaps) - 1, 0.975))
    margin = quantile * statistics.stdev(gaps) / math.sqrt(len(gaps))
    return {"mean": mean, "low": mean - margin, "high": mean + margin}
