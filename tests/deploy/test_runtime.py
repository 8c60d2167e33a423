"""A predictor prepares its weights once, serves threads, and on a GPU replays a graph."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

import fusedet
from fusedet import cuda_graphs, ops
from fusedet.deploy import inputs
from fusedet.deploy.export.self_check import generated_images
from fusedet.errors import UserError
from tests.deploy.checkpoints import TRAINED
from tests.deploy.test_predictor import PIXELS, assert_same

IMAGES = [image.pixels.copy() for size in ((64, 64), (90, 120)) for image in generated_images(size)]


@pytest.fixture
def detector():
    return fusedet.load(TRAINED, "cpu")


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, io.BytesIO])
def test_encoded_bytes_give_what_their_file_does(detector, tmp_path, form):
    Image.fromarray(PIXELS).resize((900, 400)).save(path := tmp_path / "a.jpg")
    found = detector.predict(form(path.read_bytes()), 0.01)
    assert_same(found, detector.predict(path, 0.01))
    assert found.plot().size == (900, 400)


def test_open_files_and_bad_bytes(detector, tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png")
    with path.open("rb") as file:
        assert_same(detector.predict([file], 0.01)[0], detector.predict(path, 0.01))
    with pytest.raises(UserError, match=r"images\[1\]"):
        detector.predict([path.read_bytes(), b"text"])
    with path.open() as file, pytest.raises(UserError, match="mode 'rb'"):
        detector.predict(file)


def test_a_result_is_true_if_something_was_found(detector):
    assert detector.predict(PIXELS, 0.01)
    assert not (nothing := detector.predict(PIXELS, 1))
    assert [len(column) for column in nothing] == [0, 0, 0]


@pytest.mark.parametrize("assign", [False, True])
def test_weights_are_prepared_once_and_again_after_a_change(detector, monkeypatch, assign):
    first, made = detector.predict(PIXELS, 0.01), []
    init = ops.FixedWeights.__init__
    monkeypatch.setattr(ops.FixedWeights, "__init__", lambda own: made.append(init(own)))
    assert_same(detector.predict(PIXELS, 0.01), first)
    assert made == []
    state = {
        key: (0.9 * value).to(value.dtype) for key, value in detector.model.state_dict().items()
    }
    (fresh := fusedet.load(TRAINED, "cpu")).model.load_state_dict(state)
    detector.model.load_state_dict(state, assign=assign)
    assert_same(found := detector.predict(PIXELS, 0.01), fresh.predict(PIXELS, 0.01))
    assert found.scores[0] != first.scores[0]


def test_threads_share_a_predictor_and_a_copy_predicts_alike(detector):
    calls = [(image, 0.01 * (1 + index % 3)) for index, image in enumerate(IMAGES * 3)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda call: detector.predict(*call), calls))
    copied = pickle.loads(pickle.dumps(detector))
    for found, call in zip(results, calls, strict=True):
        assert_same(found, copied.predict(*call))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_lower_precision_changes_the_scores_slightly(detector, precision):
    found = fusedet.load(TRAINED, "cpu", precision).predict(PIXELS, 0.01)
    assert found.boxes.dtype == found.scores.dtype == torch.float32
    assert 0 < abs(found.scores[0] - detector.predict(PIXELS, 0.01).scores[0]) < 0.02
    with pytest.raises(UserError, match="precision='half': it must be"):
        fusedet.load(TRAINED, precision="half")


def assert_close_to(detector, expected):
    for images, threshold in ((IMAGES[:2], 0.05), (IMAGES[3:5], 0.1), (IMAGES[5:6], 0.05)):
        tensors = [torch.tensor(image, device=detector.device) for image in images]
        for found, own in zip(
            detector.predict(tensors, threshold), expected.predict(images, threshold), strict=True
        ):
            assert own
            torch.testing.assert_close(found, own, atol=1e-3, rtol=0)


def test_one_graph_serves_each_batch_size(detector, fake_cuda, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "recorder_for", lambda *_, **__: fake_cuda.recorder())
    assert_close_to(fusedet.load(TRAINED, "cpu"), detector)
    assert [graph for _, graph in fake_cuda.events] == [0, 0, 0, 1, 1]  # A first replay checks it.


def test_a_graph_that_replays_wrongly_gives_way(detector, fake_cuda, monkeypatch, caplog):
    monkeypatch.setattr(cuda_graphs, "recorder_for", lambda *_, **__: fake_cuda.recorder())
    fake_cuda.loses = lambda func: "render" in str(func)
    assert_close_to(fusedet.load(TRAINED, "cpu"), detector)
    assert caplog.text.count("without a CUDA graph") == 1


def test_a_tensor_on_the_models_device_does_not_pass_through_pillow(detector, monkeypatch):
    large = torch.tensor(PIXELS).repeat(3, 1, 1).permute(2, 0, 1) / 255
    expected = detector.predict(large, 0.05)
    monkeypatch.setattr(inputs, "stays_on", lambda device, image: True)
    monkeypatch.delattr(inputs, "from_memory")
    assert detector.predict(large, 0.05).scores[0] == pytest.approx(
        expected.scores[0].item(), abs=0.005
    )


@pytest.mark.gpu
def test_on_a_gpu(detector, caplog):
    assert_close_to(fusedet.load(TRAINED, "cuda"), detector)
    assert "without a CUDA graph" not in caplog.text
