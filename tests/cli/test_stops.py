"""`predict` and `eval` keep their results when they are stopped."""

import errno
import json
import os
import shutil

import pytest

from fusedet.deploy import Predictor
from fusedet.errors import UserError
from fusedet.models import Detector
from fusedet.runs import growing_results
from fusedet.runs.growing_results import UNFINISHED_FILE, GrowingResults
from tests.cli.conftest import fusedet
from tests.cli.test_predict import read
from tests.data.files import image, write
from tests.deploy.cameras import wait_for
from tests.deploy.checkpoints import TRAINED


def stopped_in_the_third_batch(monkeypatch, owner, folder, is_written=lambda: True):
    """Gives the files as they are at that moment, which is all that a kill would leave."""
    infer, calls, left = owner.infer, [], folder.with_name("killed")

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            wait_for(is_written)
            shutil.copytree(folder, left)
            raise KeyboardInterrupt
        return infer(*arguments)

    monkeypatch.setattr(owner, "infer", interrupted)
    return left


def test_predict_keeps_the_images_that_it_has_done(tmp_path, monkeypatch, capsys):
    for name in "acdef":
        image(tmp_path / "photos" / f"{name}.png")
    write(tmp_path / "photos" / "b.png", b"")
    command = ("predict", f"ckpt={TRAINED}", "source=photos", "data.batch_size=2", "device=cpu")
    command += ("score_threshold=0", "draw=false")
    fusedet(*command, "run_dir=whole")
    listed = tmp_path / "out" / "images.json"  # which another thread writes
    killed = stopped_in_the_third_batch(
        monkeypatch,
        Predictor,
        listed.parent,
        lambda: listed.exists() and "d.png" in listed.read_text(),
    )
    with pytest.raises(SystemExit, match="130"):
        fusedet(*command, "run_dir=out")
    assert "Stopped. out has the results so far." in capsys.readouterr().out
    whole = tmp_path / "whole"
    assert [entry["id"] for entry in read(whole, "images")] == [1, 2, 3, 4, 5, 6]
    assert not (whole / UNFINISHED_FILE).exists()
    for folder in (killed, tmp_path / "out"):
        assert read(folder, "images") == read(whole, "images")[:4]
        assert read(folder) == [row for row in read(whole) if row["image_id"] <= 4] != []
        assert (folder / UNFINISHED_FILE).exists()


def test_eval_keeps_its_predictions_so_far(tmp_path, monkeypatch):
    killed = stopped_in_the_third_batch(monkeypatch, Detector, tmp_path / "out")
    with pytest.raises(SystemExit, match="130"):
        fusedet("eval", f"ckpt={TRAINED}", "data.batch_size=2", "run_dir=out")
    assert {row["image_id"] for row in read(killed)} == {1, 2, 3, 4}
    assert (killed / UNFINISHED_FILE).exists()
    assert not (killed / "metrics.json").exists()


def test_a_disk_that_fills_within_an_addition_leaves_the_list_whole(tmp_path, monkeypatch):
    replace_end = growing_results._replace_end

    def with_room_for_20_bytes(path, start, content):
        replace_end(path, start, content[: 20 - start])
        if start + len(content) > 20:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(growing_results, "_replace_end", with_room_for_20_bytes)
    files = GrowingResults(lambda: tmp_path)
    for entries in ([], ["é"], [], [1, 2]):
        files.add("a.json", entries)
    with pytest.raises(UserError, match=r"a\.json cannot be written: No space left"):
        files.add("a.json", ["too long to fit"])
    assert json.loads((tmp_path / "a.json").read_text()) == ["é", 1, 2]
