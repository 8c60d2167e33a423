import json
import re

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode

from fusedet.bench.comparison import agreement, end_to_end, model_operators
from fusedet.bench.measuring import has_bfloat16, peak_bytes
from fusedet.commands import ab as command
from tests.cli.conftest import fusedet, metrics_of
from tests.configs import FEW_SHAPES, TINY, options

BFLOAT16 = "trainer.precision=bf16-mixed"


def ab(run_dir, *overrides):
    fusedet("ab", "rounds=2", "runtimes=false", *overrides, f"run_dir={run_dir}")
    return report_of(run_dir)


def report_of(run_dir):
    return json.loads((run_dir / "ab.json").read_text())


def workload_of(monkeypatch, *overrides):
    """The workload that `ab` would compare the backends on."""

    class Prepared(BaseException):
        pass

    def stop(workload, *_):
        raise Prepared(workload)

    monkeypatch.setattr(command, "_time_steps", stop)
    with pytest.raises(Prepared) as prepared:
        fusedet("ab", *FEW_SHAPES, *overrides)
    return prepared.value.args[0]


def failing_operators(rows):
    return {
        (name, operator)
        for name, row in rows.items()
        for operator, calls in row["calls"].items()
        if calls["verdict"] == "fails"
    }


def test_the_default_report(tmp_path, device, capsys):
    report = ab(
        tmp_path / "ab",
        *TINY,
        *FEW_SHAPES,
        f"trainer.accelerator={device.type}",
        "classes=7",
        "seed=3",
    )
    assert report["train_step_speedup"] == report["train_step"]["speedup"]["reference"]["median"]
    for key in ("train_step", "inference_1", "inference_batch"):
        ratio = report[key]["speedup"]["reference"]
        assert 0 < ratio["low"] <= ratio["median"] <= ratio["high"]
        fused, reference = (report[key]["rounds_ms"][name] for name in ("fused", "reference"))
        assert len(fused) == 2
        assert ratio["median"] == pytest.approx(sum(reference) / sum(fused))
    ms, best = report["train_step"]["ms"], report["best_peer"]
    assert ms[best] == min(time for name, time in ms.items() if name != "fused")
    assert report["train_step_speedup_vs_best"] == report["train_step"]["speedup"][best]["median"]
    assert ("reference bfloat16" in ms) == (device.type == "cpu" and has_bfloat16())
    assert report["agree"]
    assert report["agreement"]["gradients"]["largest_difference"] > 0
    assert report["setup"]["classes"] == 7
    assert 0 < report["setup"]["parameters"] < report["setup"]["multiply_adds"]
    assert report["setup"]["captured"] == ["reference", "fused"] * (device.type == "cuda")
    assert Image.open(tmp_path / "ab" / "ab.png").width > 800
    assert report["setup"]["seed"] == 3
    gradients, printed = report["agreement"]["gradients"], capsys.readouterr().out
    assert gradients["allowed_error"] == 2 * gradients["nudged_error"]
    for text in ("Training step, batch 4", "Nudged error", "share of 1e-05, and 2 times that"):
        assert text in printed


def test_in_bfloat16_the_backends_agree_and_float32_is_a_peer(tmp_path, capsys):
    report = ab(tmp_path / "ab", *TINY, *FEW_SHAPES, BFLOAT16)
    assert report["agree"]
    gradients = report["agreement"]["gradients"]
    assert gradients["verdict"] == "inconclusive"
    assert "whole model's gradients, so that row is no evidence" in capsys.readouterr().out
    assert gradients["calls"].keys() >= {"basic_block", "conv2d", "multibox_loss"}
    assert all(calls["allowed_error"] < 0.02 for calls in gradients["calls"].values())
    assert set(report["train_step"]["ms"]) == {"fused", "reference", "reference float32"}


@pytest.mark.slow
def test_everything_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr(end_to_end, "_SECONDS_PER_ROUND", 0.05)
    monkeypatch.setattr(model_operators, "_COPIED_BYTES", 2**20)
    asked = (
        f"{key}=true" for key in ("operators", "torchvision", "end_to_end", "trainings", "runtimes")
    )
    report = ab(tmp_path / "ab", *TINY, *FEW_SHAPES, *asked)
    assert set(report["train_step"]["ms"]) >= {"reference", "fused", "torchvision"}
    assert "onnxruntime" in report["inference_batch"]["speedup"]
    assert set(report["augmentation"]["speedup"]) == {"reference", "torchvision"}
    operators = {row["operator"] for row in report["operators"]["rows"]}
    assert {"augmentation", "BatchNormReluPool2d", "BasicBlock", "MultiBoxLoss"} < operators
    for path in ("reference", "fused"):
        assert report["end_to_end"][path]["images_per_second"] > 0
        assert metrics_of(tmp_path / "ab" / path)["ops"] == path
    curves = [
        EventAccumulator(str(tmp_path / "ab" / path)).Reload().Scalars("loss/total")
        for path in ("reference", "fused")
    ]
    assert curves[0][0].value == pytest.approx(curves[1][0].value, rel=1e-3)


@pytest.mark.slow
def test_paired_trainings(tmp_path, capsys):
    report = ab(tmp_path / "ab", *TINY, *FEW_SHAPES, "trainings=true", "seeds=2", "seed=4")
    paired, means = report["paired"], report["trainings"]
    assert paired["seeds"] == [4, 5]
    for path, scores in paired["scores"].items():
        assert scores["map50"] == [
            metrics_of(tmp_path / "ab" / f"{path}_{s}")["map50"] for s in (4, 5)
        ]
        assert len(set(scores["map50"])) == 2
    gap = means["fused"]["map"] - means["reference"]["map"]
    assert paired["difference"]["map"]["mean"] == pytest.approx(gap)
    assert "Fused less reference over 2 seeds" in capsys.readouterr().out


@pytest.mark.slow
def test_the_compiled_column(tmp_path, device):
    report = ab(
        tmp_path / "ab", *TINY, *FEW_SHAPES, f"trainer.accelerator={device.type}", "compile=true"
    )
    assert set(report["inference_1"]["speedup"]) >= {"reference", "compile"}
    assert ("compile" in report["setup"]["captured"]) == (device.type == "cuda")


@pytest.mark.slow
def test_a_checkpoint_is_scored_on_both_paths(trained, tmp_path):
    report = ab(tmp_path / "ab", f"ckpt={trained}", "data.batch_size=3", "trainer.accelerator=cpu")
    assert report["setup"]["batch_size"] == 3
    for scores in report["checkpoint"].values():
        assert scores["map"] == pytest.approx(metrics_of(trained)["map"], abs=0.002)


def test_a_classifier(tmp_path):
    small = [setting for setting in TINY if "neck" not in setting]
    assert ab(tmp_path / "ab", "model=spp_classifier", *small, *FEW_SHAPES)["agree"]


class Faulty(TorchDispatchMode):
    """Makes one kernel's first result slightly too large."""

    def __init__(self, name, dtype, factor):
        super().__init__()
        self.name, self.dtype, self.factor = name, dtype, factor

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ == self.name and args[0].dtype == self.dtype:
            (result[0] if isinstance(result, tuple) else result).mul_(self.factor)
        return result


@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        (("batch_norm_frozen_stats", torch.float32, 1.001), "outputs"),
        (("multibox_grad", torch.float32, 1.05), "gradients"),
        (("max_pool_grad_input", torch.float64, 1.0001), "gradients"),
    ],
)
def test_a_faulty_kernel_fails_the_command(tmp_path, fault, failing):
    with Faulty(*fault), pytest.raises(SystemExit, match="more than rounding explains"):
        ab(tmp_path / "ab", *TINY, *FEW_SHAPES)
    rows = report_of(tmp_path / "ab")["agreement"]
    assert [name for name, row in rows.items() if not row["passes"]] == [failing]


@pytest.mark.parametrize(
    ("kernel", "failing"),
    [
        pytest.param("batch_norm_apply", ("loss", "basic_block"), marks=pytest.mark.slow),
        ("max_pool_grad_input", ("gradients", "batch_norm_relu_pool")),
    ],
)
def test_a_kernel_that_is_wrong_only_in_bfloat16_fails_the_command(
    tmp_path, capsys, kernel, failing
):
    fault = Faulty(kernel, torch.bfloat16, 1.03)
    with fault, pytest.raises(SystemExit, match="more than rounding explains"):
        ab(tmp_path / "ab", *TINY, *FEW_SHAPES, BFLOAT16)
    report = report_of(tmp_path / "ab")
    assert not report["agree"]
    assert failing in failing_operators(report["agreement"])
    assert report["agreement"]["gradients"]["verdict"] == "inconclusive"
    assert re.search(f"{failing[1]} .* FAILS", capsys.readouterr().out)


@pytest.mark.slow
def test_comparisons_that_cannot_fail_are_no_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "_rounding", lambda workload: 1.5)
    with pytest.raises(SystemExit, match=r"too large .* to tell whether the backends agree"):
        ab(tmp_path / "ab", *TINY, *FEW_SHAPES, BFLOAT16)
    assert not report_of(tmp_path / "ab")["agree"]


class Bfloat16Kernels(TorchDispatchMode):
    """Collects the names of the kernels whose first result is computed from bfloat16 values."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) else result
        ours = func.namespace == "fusedet" and args[0].dtype == torch.bfloat16
        if ours and first is not None and first.is_floating_point() and first.numel():
            self.names.add(func.overloadpacket.__name__)
        return result


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["ssd_resnet_spp", "ssd_mobile"])
def test_each_bfloat16_kernel_is_caught_if_it_is_wrong(monkeypatch, device, entry):
    small = ("data.image_size=64", "data.batch_size=4", f"trainer.accelerator={device.type}")
    workload = workload_of(monkeypatch, f"model={entry}", *small, BFLOAT16)
    with Bfloat16Kernels() as kernels:
        assert all(row["passes"] for row in agreement.compare(workload).values())
    assert len(kernels.names) >= 8
    missed = []
    for name in sorted(kernels.names):
        with Faulty(name, torch.bfloat16, 1.03):
            missed += [name] * (not failing_operators(agreement.compare(workload)))
    assert missed == []


def test_hidden_values_that_round_up_to_6_raise_no_false_alarm(monkeypatch):
    stages = "model.backbone.stages=[{block:inverted,width:8,depth:1,stride:2}]"
    workload = workload_of(monkeypatch, *TINY, stages, BFLOAT16)
    torch.nn.init.constant_(workload.model.backbone.layer1[0].bn1.bias, 6)
    assert all(row["passes"] for row in agreement.compare(workload).values())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("entry", options("model"))
def test_no_zoo_entry_raises_a_false_alarm(monkeypatch, device, entry, precision):
    small = ("data.image_size=96", "data.batch_size=4", f"trainer.accelerator={device.type}")
    workload = workload_of(monkeypatch, f"model={entry}", *small, f"trainer.precision={precision}")
    for row in agreement.compare(workload).values():
        assert row["passes"]
        assert {calls["verdict"] for calls in row["calls"].values()} == {"ok"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rounds=1"], "rounds=1: it must be greater than or equal to 2"),
        (["classes=2"], "classes=2, but the data has 3"),
        (["trainer.devices=2"], "Set trainer.devices=1"),
        (
            ["torchvision=true", "model/loss=task_aligned"],
            "needs a detector with model/loss=multibox",
        ),
        (["ckpt=x.ckpt"], "is fixed by the checkpoint"),
    ],
)
def test_mistakes_are_named_and_leave_no_folder(tmp_path, capsys, overrides, message):
    with pytest.raises(SystemExit):
        fusedet("ab", *TINY, *FEW_SHAPES, *overrides, f"run_dir={tmp_path / 'ab'}")
    assert message in capsys.readouterr().err
    assert not (tmp_path / "ab").exists()


def test_peak_memory_counts_what_is_alive_at_once(device):
    def step():
        first = torch.ones(2**20, device=device)
        second = first + 1
        del first
        return second + 1

    assert peak_bytes(step, device) == pytest.approx(2 * 4 * 2**20, rel=0.001)


def test_the_batch_size_can_be_left_to_it(tmp_path):
    assert (
        ab(tmp_path / "ab", *TINY, *FEW_SHAPES, "data.batch_size=auto")["setup"]["batch_size"] == 8
    )
