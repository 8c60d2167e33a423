import re

import pytest
import torch

from fusedet.bench import fused_models, generated_photos, operators, scale
from fusedet.bench.measuring import Ratio, speedup, summary, time_interleaved
from fusedet.data import read_folder


def test_quartiles_are_taken_round_by_round():
    assert speedup([2, 30, 400, 5000, 60000], [2, 15, 100, 1000, 1000]) == Ratio(4, 2, 5)


def test_a_speed_up_is_the_ratio_of_the_times_shown():
    # Fused wins two rounds of three, but its median time is the longer one.
    timed = summary({"reference": [1.1, 2.0, 5.5], "fused": [1.0, 4.0, 5.0]})
    assert timed["ms"] == {"reference": 2000, "fused": 4000}
    assert timed["speedup"]["reference"] == {"median": 0.5, "low": 0.5, "high": 1.1}
    assert timed["rounds_ms"]["fused"] == [1000, 4000, 5000]


@pytest.mark.slow
def test_the_benchmark_of_fused_models_runs(capsys):
    fused_models.main(["mobilenet_v2", "--batch=2", "--size=32", "--rounds=2"])
    assert len(re.findall(r"mobilenet_v2 .* \d+\.\d\dx", capsys.readouterr().out)) == 2


def test_rounds_alternate_their_order():
    calls = []
    steps = {name: lambda name=name: calls.append(name) for name in "ab"}
    seconds = time_interleaved(steps, torch.device("cpu"), rounds=3)
    assert "".join(calls).endswith("ab" + "ba" + "ab")
    assert [len(samples) for samples in seconds.values()] == [3, 3]


@pytest.mark.slow
def test_the_operator_benchmark_runs(device, capsys):
    operators.main(["--device", device.type, "--rounds", "2", "--batch", "1"])
    printed = capsys.readouterr().out
    assert "norm + add + ReLU" in printed
    assert "1x8732 anchors, 80 classes" in printed


def test_every_benchmark_belongs_to_a_declared_operator():
    written = {name for name in vars(operators) if name.endswith("_cases")}
    assert written == {cases.__name__ for cases in operators.find_benchmarks().values()}


def test_only_chooses_operators_by_a_part_of_their_name(capsys):
    operators.main(["--only", "norm", "--rounds", "2", "--batch", "1"])
    printed = capsys.readouterr().out
    assert "norm + add + ReLU" in printed
    assert "NMS" not in printed
    with pytest.raises(SystemExit):
        operators.main(["--only", "softmax"])
    assert "batch_norm_act, basic_block" in capsys.readouterr().err


def test_without_a_number_of_rounds_the_budget_decides():
    counts = [
        len(time_interleaved({"a": list}, torch.device("cpu"), None, budget=budget)["a"])
        for budget in (-1, 1000)
    ]
    assert counts == [5, 30]


def test_generated_photos_have_cocos_proportions(tmp_path):
    generated_photos.write(tmp_path, 118, (48, 64))
    data = read_folder(tmp_path)
    assert [len(records) for records in data.splits.values()] == [118, 5]
    assert sum(len(record.truth.labels) for record in data.splits["train"]) == 860
    assert (len(data.classes), data.problems) == (80, [])


@pytest.mark.slow
def test_the_scale_benchmark_runs(capsys):
    scale.main(["--images", "100", "--epochs", "2", "--workers", "1"])
    assert "Ten times" in capsys.readouterr().out
