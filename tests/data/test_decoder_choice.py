"""Who decodes a run's JPEG files, and what happens if the device does it wrongly."""

from types import SimpleNamespace

import pytest
import torch
import torchvision
from PIL import Image

from fusedet.data import read_folder
from fusedet.data.config import DataConfig
from fusedet.data.loading.framing import Framing
from fusedet.data.loading.transfer import decoder_problem, first_jpegs
from fusedet.training.loaders import Loaders
from tests.cli.conftest import train
from tests.data.files import CAT, voc_xml, write
from tests.data.test_loading import FRAMING, PLAIN
from tests.standin.graphs import ILLEGAL_ADDRESS, cuda_error

CPU = torch.device("cpu")


@pytest.fixture
def decoder(monkeypatch):
    """Passes each image that the device decodes through the given function."""

    def install(change):
        real = torchvision.io.decode_jpeg
        monkeypatch.setattr(torchvision.io, "decode_jpeg", lambda *a: [*map(change, real(*a))])

    return install


def raising(error):
    def change(image):
        raise error

    return change


@pytest.mark.parametrize(
    ("decode", "cache_gb", "on_device"),
    [("auto", 2, False), ("auto", 0, True), ("device", 2, True), ("workers", 0, False)],
)
def test_a_gpu_decodes_only_what_the_cache_cannot_hold(
    records, monkeypatch, decode, cache_gb, on_device
):
    monkeypatch.setattr("fusedet.training.loaders.decoder_problem", lambda *_: None)
    config = DataConfig(
        kind="shapes", image_size=64, batch_size=2, decode=decode, cache_gb=cache_gb
    )
    loaders = Loaders(config, records, [])
    gpu = SimpleNamespace(root_device=torch.device("cuda", 0))
    loaders.trainer = SimpleNamespace(strategy=gpu, num_devices=1)
    loaders.setup("fit")
    samples = loaders.train_samples
    assert samples.leave_jpegs == on_device
    if decode == "auto" and cache_gb:
        first = samples[0, 0].tiles[0].pixels
        records[0].path.unlink()
        assert (samples[1, 0].tiles[0].pixels == first).all()


def test_a_right_decoder_passes(records, device):
    jpegs = first_jpegs(records, FRAMING, 8)
    assert {record.path.name for record in jpegs} == PLAIN
    assert decoder_problem(jpegs, FRAMING, device) is None


def test_it_passes_on_fine_detail_that_is_shrunk(tmp_path):
    stripes = torch.randint(2, (260, 301), dtype=torch.uint8).numpy() * 255
    Image.fromarray(stripes).resize((1501, 1301), Image.Resampling.NEAREST).save(tmp_path / "a.jpg")
    write(tmp_path / "a.xml", voc_xml([CAT], (1501, 1301)))
    assert decoder_problem(read_folder(tmp_path).splits["train"], Framing((300, 300)), CPU) is None


def blocky_colours(image):
    """As a decoder gives that enlarges the colour planes without interpolating."""
    grey = (image.float() * torch.tensor([0.299, 0.587, 0.114])[:, None, None]).sum(dim=0)
    halved = torch.nn.functional.avg_pool2d(image - grey, 2, ceil_mode=True)
    colour = halved.repeat_interleave(2, 1).repeat_interleave(2, 2)[:, : len(grey), : grey.shape[1]]
    return (grey + colour).round().clamp(0, 255).to(torch.uint8)


@pytest.mark.parametrize("name", ["bccd", "aquarium", "road_signs"])
def test_so_does_another_on_real_photos(shared_data, decoder, name):
    decoder(blocky_colours)
    photos = read_folder(shared_data / name).splits["train"]
    for framing in (Framing((128, 128)), Framing((448, 448))):
        assert decoder_problem(first_jpegs(photos, framing, 32), framing, CPU) is None


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda image: image.flip(0), "grey levels off in"),
        (lambda image: image.index_fill(1, torch.arange(8), 0), "grey levels off in"),
        (
            raising(RuntimeError("nvjpegDecodeBatched failed")),
            "raised 'nvjpegDecodeBatched failed'",
        ),
    ],
)
def test_a_wrong_one_is_found(records, decoder, change, problem):
    decoder(change)
    assert problem in decoder_problem(first_jpegs(records, FRAMING, 8), FRAMING, CPU)


def test_a_fault_of_the_gpu_is_not_taken_for_the_decoders(records, decoder):
    decoder(raising(cuda_error(ILLEGAL_ADDRESS, "an illegal memory access was encountered")))
    with pytest.raises(torch.AcceleratorError):
        decoder_problem(first_jpegs(records, FRAMING, 8), FRAMING, CPU)


@pytest.mark.usefixtures("records")
@pytest.mark.slow
def test_auto_leaves_it_to_pillow_and_fused_stops(tmp_path, decoder, capsys):
    data, runs = ("data=folder", f"data.root={tmp_path}"), tmp_path / ".runs"
    assert train(runs / "right", *data, "data.decode=device")["decode"] == "device"
    decoder(lambda image: image.flip(0))
    capsys.readouterr()
    metrics = train(runs / "auto", *data, "data.decode=device")
    assert capsys.readouterr().out.count("so Pillow does it") == 1
    assert "grey levels off" in metrics["fallbacks"].pop("decode")
    assert metrics == train(runs / "workers", *data, "data.decode=workers")
    with pytest.raises(SystemExit, match="2"):
        train(runs / "fused", *data, "data.decode=device", "ops=fused")
    assert "Add data.decode=workers" in capsys.readouterr().err
