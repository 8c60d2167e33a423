"""What `trainer.precision=auto` means on a CPU."""

import pytest
import torch
import yaml

from fusedet.training.devices import best_precision
from tests.cli.conftest import fusedet, metrics_of, train


@pytest.fixture
def cpu_has(monkeypatch):
    real = dict(torch.cpu.get_capabilities())

    def pretend(*names):
        own = real | {name: name in names for name in ("amx_bf16", "avx512_bf16", "bf16")}
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: own)

    return pretend


def precision_of(run_dir):
    return yaml.safe_load((run_dir / "config.yaml").read_text())["trainer"]["precision"]


@pytest.mark.parametrize(
    ("instructions", "precision"),
    [
        ("amx_bf16", "bf16-mixed"),
        ("avx512_bf16", "bf16-mixed"),
        ("bf16", "32-true"),
        ("", "32-true"),
    ],
)
def test_it_is_bfloat16_where_the_kernels_have_a_core_for_that(cpu_has, instructions, precision):
    cpu_has(instructions)
    assert best_precision("cpu", 1) == precision


@pytest.mark.slow
def test_a_run_says_its_precision_keeps_it_and_is_scored_in_float32(tmp_path, cpu_has, capsys):
    run_dir, on_cpu = tmp_path / "run", "trainer.accelerator=cpu"
    cpu_has("avx512_bf16")
    train(run_dir, on_cpu, "trainer.precision=auto")
    assert "on cpu in bf16-mixed" in "".join(capsys.readouterr())
    cpu_has()
    fusedet("train", f"resume={run_dir}", "trainer.max_epochs=2")
    assert precision_of(run_dir) == "bf16-mixed"
    assert "Set trainer.precision=32-true" in "".join(capsys.readouterr())
    fusedet("eval", f"ckpt={run_dir}", on_cpu, f"run_dir={tmp_path / 'eval'}")
    assert metrics_of(tmp_path / "eval")["map"] == metrics_of(run_dir)["map"] > 0


def test_a_released_run_goes_on_in_float32_unless_auto_is_asked_for(tmp_path, cpu_has):
    run_dir = tmp_path / "run"
    train(run_dir, "trainer.accelerator=cpu", "trainer.precision=32-true")
    (run_dir / "checkpoints" / "last.ckpt").unlink()  # so that config.yaml is read
    config = run_dir / "config.yaml"
    config.write_text(config.read_text().replace("precision: 32-true", "precision: auto"))
    cpu_has("avx512_bf16")
    fusedet("train", f"resume={run_dir}")
    assert precision_of(run_dir) == "32-true"
    fusedet("train", f"resume={run_dir}", "trainer.precision=auto")
    assert precision_of(run_dir) == "bf16-mixed"
