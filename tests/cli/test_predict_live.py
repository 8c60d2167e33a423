"""Cameras and streams, against servers that the tests start."""

import itertools
import json
import logging
import signal
import threading
import traceback
from contextlib import closing
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import fusedet
from fusedet.deploy import Predictor, live, streaming
from fusedet.errors import UserError
from tests.cli.test_predict_video import predict
from tests.deploy.cameras import PASSWORD, camera, wait_for
from tests.deploy.checkpoints import TRAINED
from tests.deploy.videos import played, scene, video

SCHEMES = pytest.mark.parametrize("scheme", ["http", "rtsp"])


@pytest.fixture(scope="module")
def detector():
    return fusedet.load(TRAINED, "cpu")


def assert_no_password(text):
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert PASSWORD not in text + "".join(map(str, files))
    assert [path for path in files if PASSWORD.encode() in path.read_bytes()] == []


@SCHEMES
def test_a_slow_reader_gets_the_newest_frames(detector, scheme):
    with camera(scheme) as server, closing(detector.stream(server.address, 0.1)) as results:
        first = next(results)
        assert first.names[0] == detector.predict(scene(first.frame), 0.1).names[0]
        goal = server.sent + 60
        wait_for(lambda: server.sent > goal)
        later = next(results)
    assert later.frame > first.frame + 30
    assert later.time > first.time


@pytest.mark.parametrize(("scheme", "stop"), [("http", signal.SIGTERM), ("rtsp", signal.SIGINT)])
def test_it_connects_again_and_a_signal_leaves_whole_files(monkeypatch, capsys, scheme, stop):
    infer, connect, connections = Predictor.infer, live.connect, []

    def counted(*arguments):
        connections.append(connect(*arguments))
        return connections[-1]

    def stopping(*arguments):
        if connections:
            signal.raise_signal(stop)
        return infer(*arguments)

    monkeypatch.setattr(streaming, "connect", connect)  # The first connection is not counted.
    monkeypatch.setattr(live, "connect", counted)
    monkeypatch.setattr(Predictor, "infer", stopping)
    with camera(scheme, [70, 10_000]) as server:
        lines = predict(f"source='{server.address}'", "track=true")
    (entry,) = json.loads(Path("out/videos.json").read_text())
    assert entry["video"] == server.address.replace(f"admin:{PASSWORD}@", "")
    assert entry["reconnections"] == 1
    assert entry["frames"] == len(lines) == len(played(Path("out/drawn/door.mp4"))) > 1
    assert all(a["time"] < b["time"] for a, b in itertools.pairwise(lines))
    assert all(len(line["ids"]) == len(line["boxes"]) for line in lines)
    assert not Path("out/unfinished.txt").exists()
    assert_no_password("".join(capsys.readouterr()))


def test_a_source_that_stays_away_ends_the_stream(detector, caplog):
    with camera("http", [5]) as server, caplog.at_level(logging.DEBUG):
        assert list(detector.stream(server.address, reconnect_seconds=0.3))
    assert "was not back within reconnect_seconds=0.3" in caplog.text
    assert_no_password(caplog.text)


@SCHEMES
def test_a_wrong_password_is_named_but_not_shown(detector, refused, scheme):
    with camera(scheme) as server:
        address = server.address.replace("admin", "guest")
        with pytest.raises(UserError, match=r"401.*the password") as caught:
            next(detector.stream(address))
        refused("cannot be opened", "predict", f"ckpt={TRAINED}", f"source='{address}'")
    assert_no_password("".join(traceback.format_exception(caught.value)))


@pytest.mark.parametrize(
    "arguments",
    [
        ["source=rtsp://a:{}(@127.0.0.1/x"],
        ["sorce='rtsp://a:{}@127.0.0.1/x'"],
        ["source='ftp://a:{}@127.0.0.1/x'"],
        ["rtsp://a:{}@127.0.0.1/x"],
        ["source='a:{}@127.0.0.1/x'"],
        ["source='ftp://127.0.0.1/x?u=me@example.com&p={}'"],
        ["--multirun", "source='http://127.0.0.1/x?u=a&pw={}'", "every=1,2"],
        ["--multirun", "source='rtsp://a:{}@127.0.0.1/x'", "every=1,2"],
    ],
    ids=str,
)
def test_no_mistake_shows_the_password(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        predict(*(argument.format(PASSWORD) for argument in arguments))
    assert_no_password("".join(capsys.readouterr()))


def test_a_file_on_a_server_loses_no_frame_and_ends(detector, tmp_path):
    video(tmp_path / "a.ts", range(0, 1600, 40))
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        results = detector.stream(f"http://127.0.0.1:{server.server_port}/a.ts")
        frames = [result.frame for result in itertools.islice(results, 50)]
        server.shutdown()
    assert frames == list(range(40))


def test_a_camera_that_is_not_there(refused):
    refused(r"camera 999 cannot be opened.*plugged in", "predict", f"ckpt={TRAINED}", "source=999")
