"""The mean of paired differences, with its confidence interval."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

_CONFIDENCE = 0.95
_STEPS = 100_000


def paired_difference(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, float]:
    """The mean of `ours - theirs`, and the ends of Student's 95% interval. It needs two pairs."""
    gaps = [a - b for a, b in zip(ours, theirs, strict=True)]
    mean = statistics.fmean(gaps)
    margin = _student_quantile(len(gaps) - 1) * statistics.stdev(gaps) / math.sqrt(len(gaps))
    return {"mean": mean, "low": mean - margin, "high": mean + margin}


def _student_quantile(freedom: int) -> float:
    # With t = sqrt(freedom) * tan(angle), the density is cos(angle)^(freedom - 1).
    edges = np.linspace(0, math.pi / 2, _STEPS + 1)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(_CONFIDENCE * mass[-1], mass, edges[1:]))
