from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from fusedet.data.scaling import Scaling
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


def encoded(path, frame, codec, colorspace=None):
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, 10, width=frame.width, height=frame.height)
        stream.pix_fmt = frame.format.name
        if colorspace:
            stream.codec_context.colorspace = colorspace
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(
    ("size", "tag", "is_709"),
    [
        ((720, 1280), None, True),
        ((1280, 720), None, True),
        ((534, 1280), None, True),
        ((720, 1280), 6, False),
        ((576, 720), None, False),
        ((480, 640), 1, True),
    ],
)
def test_colours_follow_the_tag_or_else_the_size(tmp_path, size, tag, is_709):
    colour, (red, blue) = np.array([40, 200, 40]), (0.2126, 0.0722) if is_709 else (0.299, 0.114)
    luma = colour @ [red, 1 - red - blue, blue]
    u, v = (128 + (40 - luma) / (1 - weight) * 112 / 255 for weight in (blue, red))
    planes = np.full((3, *size), np.round([16 + luma * 219 / 255, u, v])[:, None, None], np.uint8)
    path = encoded(tmp_path / "a.mkv", av.VideoFrame.from_ndarray(planes, "yuv444p"), "ffv1", tag)
    with closing(VideoReader(path)) as reader:
        frame = next(reader.frames())
        for shown in (size, (32, 48)):  # The other matrix is off by over 15.
            assert reader.pixels(frame, shown)[8, 8].tolist() == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("format", ["gray16le", "gbrp14le"])
def test_deep_frames_have_the_models_range(tmp_path, format):
    pixels = scene(0) if format == "gbrp14le" else scene(0)[..., [0, 0, 0]]
    values = 7800 + 2 * (pixels if format == "gbrp14le" else pixels[..., 0]).astype(np.uint16)
    path = encoded(tmp_path / "a.mkv", av.VideoFrame.from_ndarray(values, format), "ffv1")
    with closing(VideoReader(path, Scaling((7800.0, 8310.0)))) as reader:
        assert np.array_equal(reader.pixels(next(reader.frames()), SIZE), pixels)
