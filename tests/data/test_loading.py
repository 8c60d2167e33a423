import pickle
import threading

import numpy as np
import pytest
import torch
import torchvision
from torch.utils.data import DataLoader

from fusedet.data.config import DataConfig
from fusedet.data.loading import batches
from fusedet.data.loading.augmentation import Augmentation
from fusedet.data.loading.batches import EpochSampler, Samples, collate
from fusedet.data.loading.framing import Framing
from fusedet.data.loading.loader import make_loader
from fusedet.data.loading.render import render, to_pictures
from fusedet.data.loading.transfer import to_device
from fusedet.data.loading.worker_memory import ImageCache, PackedRecords
from fusedet.errors import UserError
from tests.cli.conftest import train

FRAMING = Framing((64, 64))
PLAIN = {"plain.jpg", "grey.jpg", "large.jpg", "progressive.jpg"}


def batch_of(samples):
    return collate([samples[0, index] for index in range(len(samples))])


def pictures_of(batch, device):
    return to_pictures(render(to_device(batch, device).sources, FRAMING.size)).float()


@pytest.mark.parametrize("mosaic", [0, 0.5])
def test_decoding_on_the_device_gives_the_same_images(records, device, mosaic, caplog):
    early, late = (
        batch_of(Samples(records, FRAMING, Augmentation(mosaic=mosaic), leave_jpegs=leave))
        for leave in (False, True)
    )
    assert {path.name for path in late.undecoded.paths} == PLAIN
    torch.testing.assert_close(late.targets, early.targets)
    # Decoders may differ in how they round and how they enlarge the colour planes.
    assert (pictures_of(late, device) - pictures_of(early, device)).abs().mean(
        dim=(1, 2, 3)
    ).max() < 2
    assert "could not be decoded" not in caplog.text


def test_pillow_takes_over_a_batch_that_the_device_refuses(records, monkeypatch):
    def refuse(*_):
        raise RuntimeError("nvjpegDecodeBatched failed")

    cpu, late = torch.device("cpu"), batch_of(Samples(records, FRAMING, leave_jpegs=True))
    monkeypatch.setattr(torchvision.io, "decode_jpeg", refuse)
    assert (
        pictures_of(late, cpu) - pictures_of(batch_of(Samples(records, FRAMING)), cpu)
    ).abs().mean() < 1
    broken = late.undecoded.paths[1]
    broken.write_bytes(broken.read_bytes()[:300])
    with pytest.raises(UserError, match=f"{broken.name} cannot be decoded"):
        to_device(late, cpu)


def test_what_workers_decode_is_cached_for_everyone(records):
    samples = Samples(records, FRAMING)
    samples.cache.open()
    keys = [(0, index) for index in range(len(samples))]
    first = list(
        DataLoader(
            samples, sampler=keys, num_workers=2, collate_fn=collate, multiprocessing_context="fork"
        )
    )
    for record in records:
        record.path.unlink()
    for key, batch in zip(keys, first, strict=True):
        assert torch.equal(collate([samples[key]]).sources.pixels, batch.sources.pixels)


def test_an_image_of_another_size_than_stated_is_not_cached():
    cache = ImageCache([(2, 3), (4, 4)])
    cache.open()
    assert cache.bytes_needed == 2 + 3 * (6 + 16)
    assert cache.get(0, lambda: np.ones((3, 2, 3), np.uint8)).shape == (3, 2, 3)
    assert cache.get(0, lambda: np.full((2, 3, 3), 5, np.uint8)).min() == 5
    assert cache.get(0, lambda: pytest.fail("it is cached")).min() == 5


def test_a_worker_that_is_not_forked_gets_no_copy_of_the_cache():
    cache = ImageCache([(1000, 1000)])
    cache.open()
    assert len(pickle.dumps(cache)) < 1000


def test_packed_records_read_like_the_list(records):
    packed = PackedRecords(records)
    for ours, original in zip(
        [*packed, packed[-1], *packed[1:3]], [*records, records[-1], *records[1:3]], strict=True
    ):
        assert (ours.path, ours.height, ours.width) == (
            original.path,
            original.height,
            original.width,
        )
        np.testing.assert_equal(ours.truth, original.truth)
    assert list(PackedRecords([])) == []


@pytest.mark.slow
def test_the_cache_changes_no_result_and_keeps_its_budget(tmp_path, records, capsys):
    data = ("data=folder", f"data.root={tmp_path}", "trainer.max_epochs=2")
    runs = tmp_path / ".runs"
    cached = train(runs / "cached", *data)
    assert "not cached" not in capsys.readouterr().out
    assert train(runs / "uncached", *data, "data.cache_gb=1e-6") == cached
    assert (
        "training images are not cached. That takes data.cache_gb=0.1." in capsys.readouterr().out
    )
    assert train(runs / "late", *data, "data.decode=device", "data.workers=1")["epoch"] >= 1


@pytest.mark.parametrize("decode", ["workers", "device"])
def test_the_training_thread_decodes_nothing(records, monkeypatch, decode):
    threads = []

    def noting(function):
        return lambda *args: threads.append(threading.current_thread()) or function(*args)

    monkeypatch.setattr(batches, "decode_image", noting(batches.decode_image))
    monkeypatch.setattr(torchvision.io, "decode_jpeg", noting(torchvision.io.decode_jpeg))
    samples = Samples(records, FRAMING, leave_jpegs=decode == "device")
    config = DataConfig(kind="shapes", image_size=64, batch_size=2, workers=0)
    loader = make_loader(samples, EpochSampler(samples, 1, 0), config, torch.device("cpu"))
    assert [batch.undecoded for batch in loader] == [None] * len(loader)
    assert threads
    assert threading.current_thread() not in threads
