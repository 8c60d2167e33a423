"""Reading a video's frames upright and with their times, and writing one that a browser plays."""

import re
import struct
import threading
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fusedet.data.scaling import DEFAULT_SCALING, Raster, Scaling
from fusedet.detection.structures import Size
from fusedet.errors import UserError

try:
    import av
    from av.video.reformatter import Colorspace, VideoReformatter
except ModuleNotFoundError as error:
    raise UserError("A video needs the package av. Run: pip install '.[video]'") from error

_TIME_BASE = Fraction(1, 90_000)
_USUAL_RATE = 25
# In seconds. Streams end a little apart, and a last frame's length is often not stated.
_END_TOLERANCE = 0.5
# FFmpeg's code for a missing colour tag. Players then take BT.709 for a picture larger than PAL's.
_UNTAGGED, _HD_WIDTH, _PAL_HEIGHT = 2, 1280, 576
# Scientific cameras' lossless formats. Deep YUV is made for a screen, and fills its range.
_DEEP_FORMAT = re.compile(r"(gray|gbrp)(9|1[0246]|f32)[lb]e|rgb48[lb]e")
_Turn = Image.Transpose
# By whether the axes swap, and then whether x and y are reversed.
_TURNS = {
    (False, True, False): _Turn.FLIP_LEFT_RIGHT,
    (False, False, True): _Turn.FLIP_TOP_BOTTOM,
    (False, True, True): _Turn.ROTATE_180,
    (True, False, False): _Turn.TRANSPOSE,
    (True, True, False): _Turn.ROTATE_270,
    (True, False, True): _Turn.ROTATE_90,
    (True, True, True): _Turn.TRANSVERSE,
}


class VideoFrame(NamedTuple):
    number: int
    """It counts from 0, and counts the skipped frames too."""
    time: float
    """The seconds since the first frame."""
    size: Size
    """The upright (height, width)."""
    stored: av.VideoFrame


class VideoReader:
    """A video, opened and checked as far as its first frame.

    Args:
        name: A file's path, or what messages call the `container`.
        scaling: For frames of over 8 bits.
        container: One that is open already.
    """

    is_live = False

    def __init__(
        self, name: Path | str, scaling: Scaling = DEFAULT_SCALING, container: Any = None
    ) -> None:
        self.problem: str | None = None
        """After reading: why frames may be missing."""
        self.end = 0.0
        """When the latest frame that was read ends."""
        self.name, self._scaling = name, scaling
        self._thread = threading.local()  # A scaler serves one thread.
        cure = "Replace or remove it. An MP4 or MOV file that lost its end has often no index left."
        cure = cure if container is None else "Check that it sends a video."
        try:
            # Absolute, or FFmpeg would take `12:30.mp4` for an address.
            self._file = container or av.open(str(Path(name).absolute()), metadata_errors="replace")
        except (av.FFmpegError, OSError) as error:
            raise UserError(f"{name} cannot be decoded ({error.strerror}). {cure}") from error
        stream = self._file.streams.best("video")
        first = None
        if isinstance(stream, av.VideoStream) and stream.codec_context is not None:
            # A thread for each frame would hold a live source's frames back.
            self._stream, stream.thread_type = stream, "AUTO" if self._file.duration else "SLICE"
            self._decoded = self._decode()
            first = next(self._decoded, None)
        if first is None:
            self.close()
            raise UserError(f"{name} has no video frame that can be decoded. {cure}")
        self._first = first
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
        self._sideways = abs(b) > abs(a)
        self._turn = _TURNS.get((True, c < 0, b < 0) if self._sideways else (False, a < 0, d < 0))
        self.rate = Fraction(self._stream.average_rate or self._stream.guessed_rate or _USUAL_RATE)
        stated = (self._stream.duration or 0) * (self._stream.time_base or 0)
        self._duration = float(stated or (self._file.duration or 0) / av.time_base)
        self.length = self._stream.frames or round(self._duration * self.rate) or None
        """About how many frames there are, if the file says."""
        self.is_finite = bool(self.length) or (self._file.size or 0) > 0
        self.size = self._upright((first.height, first.width))
        self.shown_size = self._upright(
            (first.height, round(first.width * (self._stream.sample_aspect_ratio or 1)))
        )
        """The size in a player, which differs from `size` if the pixels are not square."""

    def close(self) -> None:
        self._file.close()

    def frames(self, every: int = 1) -> Iterator[VideoFrame]:
        """The first frame, and each `every`th after it. A video can be read once."""
        start, time, number = self._first.time, -1 / float(self.rate), 0
        frame: av.VideoFrame | None = self._first
        while frame is not None:
            stated = time if start is None or frame.time is None else frame.time - start
            # Raw streams have no times, and some files have them out of order.
            time = stated if stated > time else time + 1 / float(self.rate)
            self.end = time + float((frame.duration or 0) * (frame.time_base or 0) or 1 / self.rate)
            if number % every == 0:
                yield VideoFrame(number, time, self._upright((frame.height, frame.width)), frame)
            frame, number = next(self._decoded, None), number + 1

    def pixels(self, frame: VideoFrame, size: Size) -> NDArray[Any]:
        """The frame as upright RGB [H, W, 3] of `size`."""
        height, width = self._upright(size)
        stored = frame.stored
        if _DEEP_FORMAT.fullmatch(stored.format.name) and self._scaling.pixel_range != "legacy":
            picture = self._scaling.to_rgb(Raster.of(stored.to_ndarray()), self.name)
            pixels = np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR))
        else:
            short, long = sorted(frame.size)
            is_hd = long >= _HD_WIDTH or short > _PAL_HEIGHT
            matrix = Colorspace.ITU709 if is_hd and stored.colorspace == _UNTAGGED else None
            if not hasattr(self._thread, "scaler"):
                self._thread.scaler = VideoReformatter()
            scaled = self._thread.scaler.reformat(stored, width, height, "rgb24", matrix)
            pixels = scaled.to_ndarray()
        if self._turn is None:
            return pixels
        return np.asarray(Image.fromarray(pixels).transpose(self._turn))

    def _upright(self, size: Size) -> Size:
        return size[::-1] if self._sideways else size

    def _decode(self) -> Iterator[av.VideoFrame]:
        last = None  # The latest time in any stream, since the sound may outlast the picture.
        try:
            for packet in self._file.demux():
                if packet.pts is not None and packet.time_base:
                    ends = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                    last = max(last or 0.0, ends)
                if packet.stream is self._stream and packet.size:
                    yield from self._frames_of(packet)
        except (av.FFmpegError, OSError) as error:
            self.problem = f"cannot be read to its end ({error.strerror})"
        yield from self._frames_of(None)  # those that the decoder still holds
        stated = (self._file.duration or 0) / av.time_base
        if last is not None and last < stated - _END_TOLERANCE:
            self.problem = f"is cut off: it ends at {last:.1f} of {stated:.1f} s"

    def _frames_of(self, packet: Any) -> list[av.VideoFrame]:
        try:
            frames = self._stream.codec_context.decode(packet)
        except av.FFmpegError:  # Later frames may be good again.
            self.problem = "has damaged frames, which are left out"
            return []
        for frame in frames:  # The last ones come without a packet to take it from.
            frame.time_base = self._stream.time_base
        return frames


class VideoWriter:
    """Writes H.264 in an MP4 file, at the given times. `rate` is only the nominal one."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        # In fragments of a second until it is closed, so that a killed command's video plays too.
        options = {"movflags": "hybrid_fragmented", "frag_duration": "1000000"}
        self._file = av.open(str(path.absolute()), "w", "mp4", options | {"flush_packets": "1"})
        self._stream: Any = self._file.add_stream(
            "h264", rate.limit_denominator(1001), {"preset": "ultrafast", "crf": "25"}
        )
        codec = self._stream.codec_context
        codec.pix_fmt, codec.time_base, codec.thread_type = "yuv420p", _TIME_BASE, "AUTO"
        self._stream.time_base = _TIME_BASE
        codec.colorspace = 6  # BT.601, as it is converted. Untold, players guess by the size.
        self._scaler = VideoReformatter()
        self._held: Any = None
        self._last = -1

    def add(self, picture: Image.Image, time: float) -> None:
        """Appends an RGB picture. All are scaled to the first one's size, made even."""
        if self._last < 0:
            self._stream.width, self._stream.height = (side + side % 2 for side in picture.size)
        frame = av.VideoFrame.from_numpy_buffer(np.asarray(picture), "rgb24")
        frame = self._scaler.reformat(frame, self._stream.width, self._stream.height, "yuv420p")
        self._last = max(self._last + 1, round(time / _TIME_BASE))
        frame.pts, frame.time_base = self._last, _TIME_BASE
        self._mux(self._stream.encode(frame))

    def close(self, end: float) -> None:
        """Finishes the file, with the last picture shown until the time `end`."""
        try:
            if self._last >= 0:
                self._mux(self._stream.encode(None))
            if self._held is not None:
                self._held.duration = max(1, round(end / _TIME_BASE) - self._last)
                self._file.mux(self._held)
        finally:
            self._file.close()

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:  # Each is held back until the next tells how long it lasts.
            held, self._held = self._held, packet
            if held is not None:
                held.duration = packet.dts - held.dts
                self._file.mux(held)
