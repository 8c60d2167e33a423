"""`fusedet.bench.tradeoff` sets trained runs' scores against their costs."""

import re
import shutil

import pytest
from PIL import Image

from fusedet.bench import tradeoff
from fusedet.runs.history import read_rows, write_rows
from tests.cli.conftest import metrics_of, train


@pytest.fixture
def slower(trained, tmp_path):
    """A copy of the run whose epochs each took two minutes."""
    folder = shutil.copytree(trained, tmp_path / "[b]$^$")
    rows = [row | {"seconds": 120} for row in read_rows(folder)]
    write_rows(folder, list(rows[-1]), rows)
    return folder


def test_each_run_has_its_scores_minutes_and_latency(trained, slower, monkeypatch, capsys):
    def clock(steps, device, rounds):
        assert [len(step().logits) for step in steps.values()] == [1, 1]
        return {slower.name: [0.03] * 2, trained.name: [0.01] * 2}

    monkeypatch.setattr(tradeoff, "time_interleaved", clock)
    tradeoff.main([str(slower), str(trained), "--chart", "chart.png"])
    shown, metrics = capsys.readouterr().out, metrics_of(trained)
    scores = f" +64x64 +{metrics['map50']:.3f} +{metrics['map']:.3f}"
    assert re.search(rf"{re.escape(slower.name)}{scores} +10 +30\.0 +1\.00x", shown)
    assert re.search(rf"{re.escape(trained.name)}{scores} +\d+ +10\.0 +3\.00x", shown)
    assert Image.open("chart.png").size == (900, 400)


def test_the_chart_has_each_validation_at_the_time_spent_so_far(slower):
    figure = tradeoff.chart(tradeoff.read_runs([slower]), {slower.name: [0.02, 0.03, 0.07]})
    point, curve = (axes.lines[0].get_xydata().tolist() for axes in figure.axes)
    scores = [row["map"] for row in read_rows(slower) if "map" in row]
    assert point == [[30, metrics_of(slower)["map"]]]
    assert curve == [list(pair) for pair in zip([4, 8, 10], scores, strict=True)]


def test_runs_of_one_name_are_both_kept(trained, tmp_path):
    namesake = shutil.copytree(trained, tmp_path / trained.name)
    assert list(tradeoff.read_runs([trained, namesake])) == [str(trained), str(namesake)]


def test_what_cannot_be_compared_is_refused(trained, tmp_path, capsys):
    train(tmp_path / "other")
    for folder, message in (("other", "different data"), ("missing", "results.csv has no mAP")):
        with pytest.raises(SystemExit):
            tradeoff.main([str(trained), folder])
        assert message in capsys.readouterr().err
