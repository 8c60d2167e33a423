"""Network cameras on this machine, which want a password and send `scene`s without waiting."""

import base64
import io
import itertools
import re
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress

import av
from PIL import Image

from tests.deploy.videos import SIZE, scene

PASSWORD = "s3cret!"
RATE = 100


class _Camera(socketserver.StreamRequestHandler):
    def request_lines(self):
        lines = (self.rfile.readline().decode().strip() for _ in itertools.count())
        return list(itertools.takewhile(bool, lines))

    def is_allowed(self, lines):
        token = base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
        return f"Authorization: Basic {token}" in lines

    def numbers(self):
        """The frames of this connection, at the camera's own pace."""
        for number in range(next(self.server.lengths, 0)):
            if self.server.is_off.wait(1 / RATE):
                return
            self.server.sent += 1
            yield number

    def handle(self):
        with suppress(ConnectionError):
            self.serve()


class _MotionJpeg(_Camera):
    def serve(self):
        if not self.is_allowed(self.request_lines()):
            self.wfile.write(b'HTTP/1.0 401 No\r\nWWW-Authenticate: Basic realm="a"\r\n\r\n')
            return
        kind = b"multipart/x-mixed-replace;boundary=next"
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: %b\r\n\r\n" % kind)
        for number in self.numbers():
            Image.fromarray(scene(number)).save(file := io.BytesIO(), "JPEG", quality=95)
            head = b"--next\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % file.tell()
            self.wfile.write(head + file.getvalue() + b"\r\n")


class _Rtsp(_Camera):
    DESCRIPTION = "v=0\r\ns=a\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"

    def serve(self):
        while lines := self.request_lines():
            order = next(line for line in lines if line.startswith("CSeq"))
            if not self.is_allowed(lines):
                self.reply("401 Unauthorized", order, 'WWW-Authenticate: Basic realm="a"')
            elif lines[0].startswith("DESCRIBE"):
                self.reply("200 OK", order, "Content-Type: application/sdp", body=self.DESCRIPTION)
            else:
                transport = "Transport: RTP/AVP/TCP;unicast;interleaved=0-1"
                self.reply("200 OK", order, "Session: 1", transport)
                if lines[0].startswith("PLAY"):
                    return self.play()
        return None

    def reply(self, status, *headers, body=""):
        lines = (f"RTSP/1.0 {status}", *headers, f"Content-Length: {len(body)}", "", body)
        self.wfile.write("\r\n".join(lines).encode())

    def play(self):
        codec, order = av.CodecContext.create("libx264", "w"), itertools.count()
        codec.height, codec.width, codec.pix_fmt, codec.framerate = *SIZE, "yuv420p", RATE
        codec.options = {"preset": "ultrafast", "tune": "zerolatency", "crf": "8", "g": "5"}
        for number in self.numbers():
            frame = av.VideoFrame.from_ndarray(scene(number), "rgb24")
            frame.pts = number
            units = re.split(b"\0*\0\0\1", b"".join(map(bytes, codec.encode(frame))))[1:]
            for unit in units:
                kind = 96 | 128 * (unit is units[-1])
                head = struct.pack(">BBHII", 128, kind, next(order), number * 90_000 // RATE, 1)
                self.wfile.write(struct.pack(">cBH", b"$", 0, len(head + unit)) + head + unit)


@contextmanager
def camera(scheme, lengths=(10_000,)):
    """A server with an `address`. Each connection breaks after the next of `lengths` frames."""
    handler = {"http": _MotionJpeg, "rtsp": _Rtsp}[scheme]
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.lengths, server.sent, server.is_off = iter(lengths), 0, threading.Event()
        server.daemon_threads = True
        server.address = f"{scheme}://admin:{PASSWORD}@127.0.0.1:{server.server_address[1]}/door"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.is_off.set()
            server.shutdown()


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
