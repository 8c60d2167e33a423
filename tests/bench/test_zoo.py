import re

import pytest

from fusedet.bench import zoo
from tests.configs import options

SMALL = ("--batch=2", "--size=64", "--rounds=2")


def test_it_knows_every_entry():
    assert zoo.entries()[0] == "ssd_resnet"
    assert sorted(zoo.entries()) == options("model")


@pytest.mark.slow
def test_entries_are_timed_against_the_first(capsys, monkeypatch):
    cost = {"ssd_resnet_dw": 0.012, "spp_classifier": 0.003}

    def clock(steps, device, rounds, capture):
        for step in steps.values():
            step()
        return {n: [cost[n.split()[0]] * (3 if "reference" in n else 1)] * rounds for n in steps}

    monkeypatch.setattr(zoo, "time_interleaved", clock)
    zoo.main([*cost, *SMALL])
    shown = capsys.readouterr().out
    assert len(re.findall(r"ssd_resnet_dw +36\.0 +12\.0 +3\.00x \S+ +1\.00x", shown)) == 2
    assert len(re.findall(r"spp_classifier +9\.0 +3\.0 +3\.00x \S+ +4\.00x", shown)) == 2


@pytest.mark.parametrize(
    ("argument", "message"),
    [("yolo", "no entry yolo"), ("--size=8", "data.image_size"), ("--rounds=1", "at least 2")],
)
def test_a_mistake_is_named(capsys, argument, message):
    with pytest.raises(SystemExit):
        zoo.main([argument])
    assert message in capsys.readouterr().err
