"""What a user gets whose GPU breaks some of the kernels."""

import json
import shutil
import sys

import pytest
import torch

import fusedet
from fusedet import gpus, ops
from fusedet.cache import cache_root
from fusedet.ops import switch
from fusedet.ops._extension import builder, verdicts
from tests.cli.conftest import metrics_of
from tests.configs import FEW_SHAPES, TINY, as_overrides
from tests.programs import run
from tests.selftest.faulty_device import faulty_recipe

CPU = torch.device("cpu")
FAULTS = {
    "multibox_match": "crashed with SIGSEGV",
    "multibox_mine": "hung for 8 s",
    "depthwise_conv2d": "gave a wrong grad small in float16",
    "spp": "raised 'CUDA error: an illegal memory access was encountered'",
}
# A model that uses all four.
MODEL = ("model/head=spp", "model.backbone.stages=[{block:depthwise,width:16,depth:1,stride:2}]")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache that shares the compiled kernels, and has no verdicts."""
    builder.build(builder.cpu_recipe())
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "kernels").symlink_to(cache_root() / "kernels")
    monkeypatch.setenv("FUSEDET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def library(cache):
    return builder.build(builder.cpu_recipe())


def on_faulty_device(*arguments):
    builder.build(faulty_recipe())  # Here, so that the command's output has no build message.
    return run(sys.executable, "-m", "tests.selftest.faulty_device", *arguments, check=False)


@pytest.mark.slow
def test_auto_trains_without_them_and_fused_stops(tmp_path, cache):
    train = ("train", *TINY, *MODEL, *FEW_SHAPES)
    auto = on_faulty_device(*train, f"run_dir={tmp_path / 'auto'}")
    assert auto.returncode == 0, auto.stderr
    (warning,) = [line for line in auto.stdout.splitlines() if line.startswith("Warning")]
    assert all(f"{operator} {fault}" in warning for operator, fault in FAULTS.items())
    assert auto.stdout.count("Checking the fused kernels") == 1
    metrics = metrics_of(tmp_path / "auto")
    assert (metrics["ops"], metrics["fallbacks"]) == ("mixed", FAULTS)

    fused = on_faulty_device(*train, "ops=fused", f"run_dir={tmp_path / 'fused'}")
    assert fused.returncode == 2
    assert "Error: Some fused operators failed their check on cpu: multibox_match" in fused.stderr
    assert "Checking" not in fused.stdout
    assert not (tmp_path / "fused").exists()

    other = ("model/loss=task_aligned", "ops=fused", f"run_dir={tmp_path / 'other'}")
    unaffected = on_faulty_device("train", *TINY, *FEW_SHAPES, *other)
    assert unaffected.returncode == 0, unaffected.stderr
    metrics = metrics_of(tmp_path / "other")
    assert (metrics["ops"], metrics["fallbacks"]) == ("fused", {})


@pytest.mark.slow
def test_doctor_finds_the_same_and_survives(cache):
    result = on_faulty_device("doctor")
    assert result.returncode == 1
    assert all(f"{operator} {fault}." in result.stdout for operator, fault in FAULTS.items())


@pytest.mark.parametrize("operator", ["render", "multibox_loss", "batched_nms", "spp"])
def test_fused_stops_before_it_writes_and_only_for_an_operator_of_the_model(
    operator, tmp_path, monkeypatch
):
    with ops.backend("fused"):
        ops.resolve_backend(CPU)
    monkeypatch.setattr(switch, "_faulty", {"cpu": {operator: "crashed"}})
    settings = (*TINY, *FEW_SHAPES, "ops=fused", "trainer.max_steps=1", f"run_dir={tmp_path}/run")
    if operator == "spp":
        metrics = fusedet.train(overrides=as_overrides(*settings)).metrics
        assert (metrics["ops"], metrics["fallbacks"]) == ("fused", {})
    else:
        with pytest.raises(ops.KernelsUnavailableError, match=f"This model needs {operator}"):
            fusedet.train(overrides=as_overrides(*settings))
        assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_what_the_time_did_not_allow_for_falls_back_and_is_checked_next(library, monkeypatch):
    monkeypatch.setattr(verdicts, "OPERATORS", ("spp", "render"))
    monkeypatch.setattr(switch, "CHECKED_DEVICES", ("cpu",))
    for state in ("_failures", "_faulty"):
        monkeypatch.setattr(switch, state, {})
    monkeypatch.setattr(verdicts, "SECONDS_IN_ALL", 0.01)
    with pytest.raises(ops.KernelsUnavailableError, match=r"None passed.*spp, render was not"):
        ops.resolve_backend(CPU)
    monkeypatch.setattr(verdicts, "SECONDS_IN_ALL", 600)
    switch._failures.clear()
    assert ops.resolve_backend(CPU) == "fused"


@pytest.mark.slow
def test_a_check_that_cannot_start_is_not_held_against_the_kernels(library, cache):
    with pytest.raises(
        ops.KernelsUnavailableError, match=r"could not be checked: .*fusedet doctor"
    ):
        verdicts.verdicts_for(library, torch.device("xpu"))
    assert list(cache.glob("verdicts/*.json")) == []


def test_a_verdict_holds_for_one_library_gpu_and_driver(library, cache, monkeypatch):
    checked, gpu, machine = [], torch.device("cuda", 0), {"gpu": "H100", "driver": "580.65"}
    passed = {"spp": verdicts.Verdict(None, {})}
    monkeypatch.setattr(verdicts, "_check", lambda *_: checked.append(1) or passed)
    monkeypatch.setattr(verdicts, "OPERATORS", ("spp",))
    monkeypatch.setattr(gpus, "describe", lambda index: machine["gpu"])
    monkeypatch.setattr(gpus, "driver_identity", lambda: machine["driver"])

    def checks_after(library=library, **changes):
        machine.update(changes)
        assert verdicts.verdicts_for(library, gpu) == passed
        return len(checked)

    assert [checks_after(), checks_after()] == [1, 1]
    assert [checks_after(gpu="T4"), checks_after(driver="590.1")] == [2, 3]
    assert checks_after(cache / "other" / library.name) == 4
    assert checks_after(gpu="H100", driver="580.65") == 4
    for file in cache.glob("verdicts/*.json"):
        assert json.loads(file.read_text()) == {"spp": [None, {}]}
        file.write_text("")
    assert checks_after() == 5
    shutil.rmtree(cache / "verdicts")
    (cache / "verdicts").touch()
    assert checks_after() == 6
    (cache / "verdicts").unlink()
    assert checks_after() == 7
    verdicts.verdicts_for(library, gpu, renew=True)
    assert checks_after() == 8
