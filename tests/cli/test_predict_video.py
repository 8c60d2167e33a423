import gc
import json
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import fusedet
from fusedet.data import read_folder
from fusedet.deploy import Predictor
from tests.cli.conftest import fusedet as shell
from tests.cli.test_predict import command
from tests.data.files import image, write
from tests.deploy.checkpoints import TINY_CLASSIFIER, TRAINED, untrained
from tests.deploy.videos import SIZE, played, video
from tests.programs import REPOSITORY

CLIP = REPOSITORY.parent / "shared" / "data" / "video" / "bottle-detection.mp4"


def predict(*overrides):
    shell(
        "predict", f"ckpt={TRAINED}", "device=cpu", "score_threshold=0.1", *overrides, "run_dir=out"
    )
    return frame_lines()


def frame_lines():
    return [json.loads(line) for line in Path("out/frames.jsonl").read_text().splitlines()]


def test_every_nth_frame_of_a_phones_video_has_its_time_and_upright_boxes(tmp_path):
    times = [0, 10, 20, 500, 530, 600, 1700, 1710]
    source = video(tmp_path / "Jörg's clip [1].MOV", times, turn=270)
    lines = predict(f"source={source}", "every=3", "data.batch_size=2")
    assert [(line["video"], line["frame"], line["time"]) for line in lines] == [
        (source.name, 0, 0),
        (source.name, 3, 0.5),
        (source.name, 6, 1.7),
    ]
    detector = fusedet.load(TRAINED, "cpu")
    drawn = played(tmp_path / "out" / "drawn" / "Jörg's clip [1].mp4")
    for line, (_, stored), (time, picture) in zip(lines, played(source)[::3], drawn, strict=True):
        expected = detector.predict(np.rot90(stored, 3), 0.1)
        assert line["names"] == expected.names != []
        assert line["labels"] == expected.labels.tolist()
        np.testing.assert_allclose(line["boxes"], expected.boxes, atol=1e-3)
        np.testing.assert_allclose(line["scores"], expected.scores, atol=1e-5)
        assert (time, picture.shape) == (pytest.approx(line["time"]), (428, 640, 3))
        plain = Image.fromarray(np.rot90(stored, 3)).resize((640, 428), Image.Resampling.BILINEAR)
        changed = np.abs(picture.astype(int) - plain).max(axis=2) > 50
        _, y0, x1, y1 = (np.array(line["boxes"][0]) * 640 / SIZE[1]).astype(int)
        assert changed[y0:y1, x1 - 1].mean() > 0.5 > changed.mean()
    assert not (tmp_path / "out" / "unfinished.txt").exists()


def test_a_large_video_has_boxes_in_its_own_pixels_and_is_drawn_as_it_is_shown(tmp_path):
    video(tmp_path / "in" / "large.mp4", [0], size=(1024, 1536), aspect=2)
    video(tmp_path / "in" / "small.mp4", [0])
    command(source="in", score_threshold=0.1, draw=True)
    large, small = frame_lines()
    np.testing.assert_allclose(np.array(large["boxes"][0]) / 16, small["boxes"][0], atol=1)
    assert played(tmp_path / "out" / "drawn" / "large.mp4")[0][1].shape == (320, 960, 3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_cut_off_file_keeps_its_first_frames(tmp_path, name):
    whole = video(tmp_path / name, range(0, 8000, 200), movflags="faststart").read_bytes()
    write(tmp_path / name, whole[: len(whole) * 4 // 5])
    run, lines = command(source=name, every=4, draw=True), frame_lines()
    assert 2 < len(lines) < 10
    assert len(played(tmp_path / "out" / "drawn" / "a.mp4")) == len(lines)
    assert f"{name} is cut off" in run.videos[0]["problem"] in Path("out/log.txt").read_text()


def test_ctrl_c_keeps_the_lines_the_video_and_the_labels(tmp_path, monkeypatch):
    infer, batches = Predictor.infer, iter(range(9))

    def interrupted(*arguments):
        if next(batches) == 2:
            raise KeyboardInterrupt
        return infer(*arguments)

    monkeypatch.setattr(Predictor, "infer", interrupted)
    video(tmp_path / "a.mp4", range(0, 400, 40))
    with pytest.raises(SystemExit, match="130"):
        predict("source=a.mp4", "data.batch_size=2", "labels=coco")
    assert [line["frame"] for line in frame_lines()] == [0, 1, 2, 3]
    assert len(played(tmp_path / "out" / "drawn" / "a.mp4")) == 4
    assert (tmp_path / "out" / "unfinished.txt").is_file()
    records = sorted(read_folder("out").splits["train"], key=lambda record: record.path)
    assert [record.path.name for record in records] == [f"a_00000{n}.jpg" for n in range(4)]
    for record, line in zip(records, frame_lines(), strict=True):
        np.testing.assert_allclose(record.truth.boxes, line["boxes"], atol=1e-3)


def test_a_folder_of_images_leaves_its_videos_to_a_glob(tmp_path, capsys):
    image(tmp_path / "in" / "a.png")
    write(tmp_path / "in" / "bad.mp4", "text")
    for name in ("a.mp4", "a.mkv"):
        video(tmp_path / "in" / name, [0])
    shell("predict", f"ckpt={TRAINED}", "source=in", "run_dir=in/first")
    assert not (tmp_path / "in" / "first" / "frames.jsonl").exists()
    assert "'source=in/**'" in capsys.readouterr().out
    assert [line["video"] for line in predict("source=in/**")] == ["a.mkv", "a.mp4"]
    assert sorted(p.name for p in Path("out/drawn").iterdir()) == ["a.jpg", "a.mp4", "a_2.mp4"]
    assert "cannot be decoded" in json.loads(Path("out/videos.json").read_text())[2]["error"]


def test_a_classifier_gives_each_frames_class(tmp_path):
    ckpt = untrained(tmp_path / "a.ckpt", *TINY_CLASSIFIER)
    command(ckpt, source=video(tmp_path / "a.mp4", [0]).name, draw=True)
    (line,) = frame_lines()
    assert line["names"] == fusedet.load(ckpt).predict(played(tmp_path / "a.mp4")[0][1]).names[:1]
    assert len(played(tmp_path / "out" / "drawn" / "a.mp4")) == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["source=cut.mp4"], "cut.mp4 cannot be decoded.*no index"),
        (["source=cut.mp4", "every=0"], "every=0"),
        (["source=a.png", "every=2"], "every=2 is for videos"),
        (["source=a.png", "track=true"], "track is for videos"),
        (["source=*", "labels=yolo"], "one kind at a time"),
    ],
)
def test_a_mistake_writes_nothing(refused, tmp_path, overrides, message):
    image(tmp_path / "a.png")
    write(tmp_path / "cut.mp4", video(tmp_path / "cut.mp4").read_bytes()[:900])
    refused(message, "predict", f"ckpt={TRAINED}", *overrides)


def test_without_pyav_it_names_the_extra(refused, tmp_path, monkeypatch):
    video(tmp_path / "a.mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    for name in ("deploy.video", "deploy.live", "deploy.streaming", "commands.predict_video"):
        monkeypatch.delitem(sys.modules, f"fusedet.{name}", raising=False)
    refused(r"pip install '\.\[video\]'", "predict", f"ckpt={TRAINED}", "source=a.mp4")


@pytest.mark.slow
@pytest.mark.skipif(not CLIP.is_file(), reason=f"{CLIP} is absent")
def test_a_real_clip(capsys):
    lines = predict(f"source={CLIP}", "every=297")
    assert [line["frame"] for line in lines] == [0, 297, 594, 891, 1188]
    assert lines[-1]["time"] == pytest.approx(1188 * 6 / 179)
    assert "results are kept" not in capsys.readouterr().out


@pytest.mark.slow
def test_memory_stays_flat_over_10000_frames(tmp_path, monkeypatch):
    infer, megabytes = Predictor.infer, []

    def measured(*arguments):
        megabytes.append(psutil.Process().memory_info().rss / 2**20)
        return infer(*arguments)

    video(tmp_path / "a.mp4", range(0, 400_000, 40))
    gc.collect()
    monkeypatch.setattr(Predictor, "infer", measured)
    assert len(predict("source=a.mp4", "data.batch_size=10")) == 10_000
    early, late = max(megabytes[:100]), max(megabytes)
    print(f"Peak over 1,000 frames: {early:.1f} MB, over 10,000: {late:.1f} MB")
    assert late - early < 20  # Keeping even these small frames would take 160.
