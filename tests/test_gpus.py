"""Machines whose driver, or one of whose GPUs, is too old."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from fusedet import gpus, ops
from fusedet.errors import UserError
from fusedet.ops._extension import builder, toolchain
from fusedet.training.devices import best_precision, without_unusable_gpus
from tests.cli.conftest import metrics_of
from tests.configs import FEW_SHAPES, TINY
from tests.programs import REPOSITORY, run, run_python

PASCAL, VOLTA, TURING, ADA, HOPPER, FUTURE = (6, 1), (7, 0), (7, 5), (8, 9), (9, 0), (13, 0)


@pytest.fixture(scope="module")
def old_driver(tmp_path_factory):
    """The environment in which the real torch meets such a driver."""
    if torch.version.cuda is None or torch.cuda.is_available():
        pytest.skip("needs a torch for CUDA, and no real driver")
    folder = tmp_path_factory.mktemp("driver")
    source = REPOSITORY / "tests" / "standin" / "old_driver.c"
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        run(*toolchain.find_cxx(), "-xc", "-shared", "-fPIC", source, "-o", folder / name)
    return {"LD_LIBRARY_PATH": folder}


@pytest.mark.parametrize(("accelerator", "warnings"), [("auto", 1), ("cpu", 0)])
@pytest.mark.slow
def test_under_an_old_driver_the_cpu_trains(old_driver, tmp_path, accelerator, warnings):
    settings = (*TINY, *FEW_SHAPES, f"trainer.accelerator={accelerator}", f"run_dir={tmp_path}")
    result = run(sys.executable, "train.py", *settings, **old_driver)
    assert (result.stdout + result.stderr).count("too old") == warnings
    assert "Warning" not in result.stdout + result.stderr
    assert metrics_of(tmp_path)["ops"] == "fused"


OTHERS = """
import fusedet, lightning
from fusedet import cli
from fusedet.ops._extension import verdicts

print(fusedet.load("tests/checkpoints/format_1.ckpt").device)
verdicts.OPERATORS = ("spp",)
for command in (["doctor"], ["train", "trainer.accelerator=gpu"]):
    try:
        cli.main(command)
    except SystemExit as stop:
        print("status", stop.code)
"""


@pytest.mark.slow
def test_and_the_other_commands_say_what_to_do(old_driver):
    result = run_python(OTHERS, **old_driver)
    assert result.stdout.startswith("cpu\n")
    assert "too old (found version 9000). Update NVIDIA's driver" in result.stdout
    statuses = [line for line in result.stdout.splitlines() if line.startswith("status")]
    assert statuses == ["status 1", "status 2"]
    assert "Or set trainer.accelerator=cpu" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.fixture
def machine(monkeypatch):
    """Fills it with GPUs of the given compute capabilities."""

    def install(*capabilities, built=("sm_75", "sm_80", "sm_86", "sm_90", "sm_120")):
        fakes = {
            "init": lambda: None,
            "is_available": lambda: True,
            "device_count": lambda: len(capabilities),
            "current_device": lambda: 0,
            "get_arch_list": lambda: list(built),
            "get_device_name": lambda index: "GPU",
            "get_device_capability": lambda d: capabilities[d if isinstance(d, int) else d.index],
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)

    with mock.patch.dict(os.environ):
        yield install


def test_which_gpus_torch_has_code_for(machine):
    machine(PASCAL, VOLTA, TURING, ADA, HOPPER, FUTURE)
    assert gpus.usable_gpus() == [2, 3, 4]
    assert gpus.default_device() == torch.device("cuda", 2)
    machine(PASCAL, HOPPER, FUTURE, built=("sm_90a", "compute_120"))
    assert gpus.usable_gpus() == [1, 2]


@pytest.mark.parametrize(
    ("devices", "chosen", "precision"),
    [(1, [1], "bf16-mixed"), (2, [1, 2], "16-mixed"), ("auto", [1, 2], "16-mixed")],
)
def test_a_run_passes_an_old_gpu_by(machine, caplog, devices, chosen, precision):
    machine(PASCAL, HOPPER, TURING)
    assert without_unusable_gpus("auto", devices) == ("auto", chosen)
    assert ["no code for cuda:0, the GPU (sm_61)" in text for text in caplog.messages] == [True]
    assert best_precision("auto", chosen) == precision


def test_an_old_gpu_that_is_asked_for_is_refused_and_one_that_is_not_is_ignored(machine, caplog):
    machine(HOPPER, PASCAL)
    assert without_unusable_gpus("auto", 1) == ("auto", 1)
    assert not caplog.text
    for devices in (2, [1], "0,1"):
        with pytest.raises(UserError, match=r"no code for cuda:1.*trainer.devices=\[0\]"):
            without_unusable_gpus("gpu", devices)
    machine(PASCAL)
    assert without_unusable_gpus("auto", 1) == ("cpu", 1)


def test_a_gpu_that_nvcc_does_not_know_loses_its_kernels_alone(machine, monkeypatch):
    machine(PASCAL, VOLTA, HOPPER, built=("sm_70", "sm_90"))
    monkeypatch.setattr(toolchain, "find_nvcc", lambda capabilities: Path("/cuda/bin/nvcc"))
    monkeypatch.setattr(toolchain, "nvcc_release", lambda nvcc: "13.0")
    monkeypatch.setattr(toolchain, "known_capabilities", lambda nvcc: {TURING, HOPPER})
    assert builder.recipe_for(torch.device("cuda", 2)).name == "cuda-sm90"
    for index, cause in enumerate(
        ("This torch has no code", r"cannot compile for the GPU \(sm_70")
    ):
        with pytest.raises(ops.KernelsUnavailableError, match=cause):
            builder.recipe_for(torch.device("cuda", index))
