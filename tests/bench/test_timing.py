import torch

from fusedet.bench import operators
from fusedet.bench.timing import Ratio, speedup, time_interleaved


def test_ratios_are_taken_round_by_round():
    assert speedup([2, 30, 400, 5000, 60000], [2, 15, 100, 1000, 1000]) == Ratio(4, 2, 5)


def test_rounds_alternate_their_order():
    calls = []
    steps = {name: lambda name=name: calls.append(name) for name in "ab"}
    seconds = time_interleaved(steps, torch.device("cpu"), rounds=3)
    assert "".join(calls).endswith("ab" + "ba" + "ab")
    assert [len(samples) for samples in seconds.values()] == [3, 3]


def test_the_operator_benchmark_runs(device, capsys):
    operators.main(["--device", device.type, "--rounds", "2", "--batch", "1"])
    assert "norm + add + ReLU" in capsys.readouterr().out
