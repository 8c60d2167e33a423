"""tests/checkpoints holds a run's last.ckpt for each format version. Never write them again."""

import shutil
from pathlib import Path

import pytest
import torch

from fusedet.checkpoints.migrations import FORMAT_VERSION
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.runs.history import read_rows
from tests.cli.conftest import fusedet, metrics_of

FILES = [
    Path(__file__).parents[1] / "checkpoints" / f"format_{n + 1}.ckpt"
    for n in range(FORMAT_VERSION)
]
every_format = pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)


@every_format
def test_it_scores_what_it_scored(file, tmp_path, path):
    fusedet("eval", f"ckpt={file}", f"ops={path}", "trainer.accelerator=cpu", "run_dir=scored")
    stored = read_checkpoint(file).metrics
    assert stored["map50"] > 0.05
    assert metrics_of(tmp_path / "scored")["map50"] == pytest.approx(stored["map50"], abs=0.002)


@every_format
def test_its_run_goes_on(file, tmp_path):
    last = tmp_path / "run" / "checkpoints" / "last.ckpt"
    last.parent.mkdir(parents=True)
    before = torch.load(shutil.copy(file, last))
    epochs = before["fusedet"]["finished_epochs"] + 1
    fusedet("train", f"resume={tmp_path / 'run'}", f"trainer.max_epochs={epochs}")
    after = torch.load(last)
    assert after["fusedet"]["finished_epochs"] == epochs
    assert [row["epoch"] for row in read_rows(tmp_path / "run")] == [epochs]
    page = (tmp_path / "run" / "report.html").read_text()
    assert f"no rows before epoch {epochs}" in page
    assert "did not record its command" in page
    assert after["fusedet"]["format_version"] == FORMAT_VERSION
    assert after["fusedet"]["config"]["model"] == read_checkpoint(file).config["model"]
    assert (
        after["optimizer_states"][0]["state"][0]["step"]
        == after["global_step"]
        > before["global_step"]
    )
