"""Training shows a large image in tiles, at its full resolution."""

import numpy as np
import pytest
import torch
from PIL import Image

from fusedet.data import Record
from fusedet.data.loading.augmentation import Augmentation
from fusedet.data.loading.batches import Samples, collate
from fusedet.data.loading.framing import Framing
from fusedet.data.loading.large_images import part_in_view, share_shrunk_away, typical_view
from fusedet.data.loading.render import Sources, render, to_pictures
from fusedet.detection import GroundTruth

PLAIN = {"crop": 0, "zoom_out": 0, "brightness": 0, "contrast": 0, "saturation": 0, "hue": 0}


def record(path, size, boxes):
    boxes, flags = np.array(boxes, float).reshape(-1, 4), np.zeros(len(boxes), bool)
    return Record(path, *size, GroundTruth(boxes, flags.astype(int), flags + 1.0, flags, flags))


@pytest.fixture
def photo(tmp_path):
    """Black, with white squares of 8 px."""
    pixels = np.zeros((600, 900, 3), np.uint8)
    boxes = [[x, y, x + 8, y + 8] for x in range(20, 900, 170) for y in range(30, 600, 180)]
    for x0, y0, x1, y1 in boxes:
        pixels[y0:y1, x0:x1] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    return record(tmp_path / "a.png", (600, 900), boxes)


@pytest.mark.parametrize("patch", [1, 0.7])
def test_objects_keep_their_pixels_and_their_boxes(photo, patch):
    samples = Samples([photo], Framing((96, 96), tiled=True), Augmentation(**PLAIN, patch=patch))
    assert len(samples) == len(photo.truth.labels) == 24
    batch = collate([samples[0, index] for index in range(len(samples))])
    assert max(batch.sources.pixels.shape[1:3]) < 110
    assert batch.indices.tolist() == [0] * 24
    whole = 0
    for image, boxes, labels in zip(
        to_pictures(render(batch.sources, batch.size)), *batch.targets, strict=True
    ):
        for box in boxes[labels == 0]:
            x0, y0, x1, y1 = box.round().int().tolist()
            assert (image[y0 + 1 : y1 - 1, x0 + 1 : x1 - 1] == 255).all()
            whole += torch.allclose(box[2:] - box[:2], torch.tensor(8.0))
    assert whole >= 12


@pytest.mark.parametrize("window", [[300.5, 200, 90, 410.2], [-50, -20, 70, 60], [850, 0, 990, 99]])
def test_cropping_before_the_batch_changes_no_pixel(window):
    pixels = np.random.default_rng(0).integers(256, size=(600, 900, 3), dtype=np.uint8)

    def rendered(pixels, window):
        tables = (
            pixels[None],
            [pixels.shape[:2]],
            np.float32([window]),
            np.eye(3, 4, dtype="f")[None],
        )
        rest = torch.tensor([[0.0, 0, 1, 1]]), torch.zeros(0, dtype=torch.int64)
        return to_pictures(render(Sources(*map(torch.tensor, tables), *rest), (64, 64))).int()

    part = part_in_view(pixels, np.array(window, float), (64, 64))
    assert (rendered(*part) - rendered(pixels, window)).abs().max() <= 1  # a level's rounding


def test_the_scale_of_training_is_that_of_a_typical_image():
    def view(sizes, **framing):
        return typical_view([record(None, s, []) for s in sizes], Framing((100, 100), **framing))

    assert view([(480, 640)] * 3 + [(4800, 6400)]) == (480, 640)
    assert view([(400, 900), (900, 400)]) == (600, 600)
    assert view([(480, 640)], resize="letterbox") == (640, 640)
    assert view([(480, 640)], tiled=True) == (100, 100)


def test_only_objects_that_more_pixels_would_help_count_as_shrunk_away():
    boxes = [[0, 0, 30, 300], [0, 0, 200, 200], [0, 0, 4, 4], [0, 0, 500, 500]]
    framing = Framing((400, 400))
    assert share_shrunk_away([record(None, (4000, 4000), boxes)], framing) == 0.5
    assert share_shrunk_away([record(None, (600, 600), boxes)], framing) == 0
