import math

import pytest

from fusedet.bench.measuring import paired_difference


@pytest.mark.parametrize(("pairs", "tabled"), [(2, 12.706), (4, 3.182), (12, 2.201), (100, 1.984)])
def test_the_interval_is_students(pairs, tabled):
    theirs = [float(seed**2) for seed in range(pairs)]  # a spread that pairing cancels
    ours = [score + 5 + (-1) ** seed for seed, score in enumerate(theirs)]
    margin = tabled / math.sqrt(pairs - 1)
    expected = {"mean": 5, "low": 5 - margin, "high": 5 + margin}
    assert paired_difference(ours, theirs) == pytest.approx(expected, abs=1e-3)
