from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from fusedet.deploy.video import VideoReader, VideoWriter
from tests.deploy.videos import SIZE, played, scene, video


def red_area(pixels):
    rows, columns = np.nonzero(pixels[..., 0] > 160)
    return [columns.min(), rows.min(), columns.max(), rows.max()]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_frames_come_upright(tmp_path, turn, mirrored):
    with closing(VideoReader(video(tmp_path / "a.mov", turn=turn, mirrored=mirrored))) as reader:
        *_, frame = reader.frames()
        assert frame.size == reader.size == SIZE
        assert red_area(reader.pixels(frame, SIZE)) == red_area(scene(2))
        assert reader.pixels(frame, (32, 48)).shape == (32, 48, 3)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_times_count_from_the_first_frame_at_a_variable_rate(tmp_path, suffix):
    path = video(tmp_path / f"12:30 %d.{suffix}", [2000, 2010, 2500, 2530, 4000])
    with closing(VideoReader(path)) as reader:
        assert [frame.time for frame in reader.frames()] == pytest.approx([0, 0.01, 0.5, 0.53, 2])
        assert reader.problem is None


def test_a_stream_without_times_goes_by_its_rate(tmp_path):
    with closing(VideoReader(video(tmp_path / "a.h264"))) as reader:
        assert [frame.time * reader.rate for frame in reader.frames()] == pytest.approx([0, 1, 2])


def test_the_written_video_keeps_times_and_colours_and_plays_before_it_is_closed(tmp_path):
    writer, times = VideoWriter(tmp_path / "a.mp4", Fraction(25)), np.arange(60) ** 2 / 100
    for time in times:
        writer.add(Image.new("RGB", (33, 17), (200, 40, 90)), time)
    assert len(played(tmp_path / "a.mp4")) > 10
    writer.close(end=40)
    frames = played(tmp_path / "a.mp4")
    assert [time for time, _ in frames] == pytest.approx(times)
    assert frames[0][1].shape == (18, 34, 3)
    # Limited range has 219 steps for 255, and BT.709's matrix would be off by 15.
    assert frames[0][1][8, 8].tolist() == pytest.approx([200, 40, 90], abs=4)
    with av.open(tmp_path / "a.mp4") as file:
        codec = file.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, file.duration) == ("h264", "yuv420p", 40 * av.time_base)
