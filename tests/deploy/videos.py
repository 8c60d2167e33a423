"""Small generated videos of a shape that the test checkpoint finds."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

SIZE = (64, 96)


def scene(number, size=SIZE):
    """A red square in the upper half, which moves to the right."""
    picture = Image.new("RGB", SIZE[::-1], (90, 110, 100))
    left = 10 + 2 * (number % 20)
    picture.paste((230, 30, 30), (left, 6, left + 30, 30))  # Even, as colour is stored by 2x2.
    return np.asarray(picture.resize(size[::-1]))


def video(
    path, times=(0, 40, 80), size=SIZE, turn=0, mirrored=False, aspect=1, scene=scene, **options
):
    """A scene at each of the `times` in milliseconds, stored so that a player has to `turn` it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path.absolute()), "w", options=options) as file:
        stream = file.add_stream("libx264", 25, {"preset": "veryfast", "crf": "8"})
        stream.height, stream.width = size[::-1] if turn % 180 else size
        stream.codec_context.time_base = Fraction(1, 1000)
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        if turn or mirrored:
            stream.set_display_rotation(turn, hflip=mirrored)
        for number, time in enumerate(times):
            pixels = np.rot90(scene(number, size)[:, :: -1 if mirrored else 1], -turn // 90)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return path


def played(path):
    """The time and the pixels of each frame."""
    with av.open(str(path.absolute())) as file:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0)]
