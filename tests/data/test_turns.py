"""Vertical flips and rotation."""

import math

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from fusedet.data import read_folder
from fusedet.data.loading.augmentation import Augmentation, rotate_boxes, rotate_images
from fusedet.data.loading.batches import Samples, collate
from fusedet.data.loading.framing import Framing
from fusedet.data.loading.render import render, to_pictures
from fusedet.data.loading.transfer import to_device
from tests.data.files import voc_xml, write

SIZE = (96, 128)
STILL = dict.fromkeys(("crop", "zoom_out", "brightness", "contrast", "saturation", "hue"), 0)


@pytest.fixture
def records(tmp_path):
    """A black image with a white ellipse, above and left of its centre."""
    picture, box = Image.new("RGB", (256, 192)), (70, 50, 150, 90)
    ImageDraw.Draw(picture).ellipse((70, 50, 149, 89), "white")
    picture.save(tmp_path / "a.png")
    write(tmp_path / "a.xml", voc_xml([("egg", box)], picture.size))
    return read_folder(tmp_path).splits["train"]


def white_and_boxes(records, epoch, **settings):
    sample = Samples(records, Framing(SIZE), Augmentation(**STILL, **settings))[epoch, 0]
    batch = to_device(collate([sample]), torch.device("cpu"))
    images = render(batch.sources, SIZE)
    if batch.angles is not None:
        images = rotate_images(images, batch.angles)
    return (to_pictures(images)[0, ..., 0] > 140).numpy(), batch.targets.boxes[0]


def test_a_vertical_flip(records, path):
    white, boxes = white_and_boxes(records, 0, flip=0, vertical_flip=1)
    assert boxes.tolist() == [[35, 51, 75, 71]]
    assert Image.fromarray(white).getbbox() == pytest.approx((35, 51, 75, 71), abs=1)


def test_boxes_stay_on_turned_objects(records):
    heights = []
    for epoch in range(20):
        white, (box,) = white_and_boxes(records, epoch, rotate=180, vertical_flip=0.5)
        assert Image.fromarray(white).getbbox() == pytest.approx(box.tolist(), abs=1.5)
        heights.append(box[3] - box[1])
    assert min(heights) < 25 < 35 < max(heights)


def test_a_mosaic_of_flipped_tiles_has_its_boxes_on_the_objects(records):
    centres = []
    for epoch in range(10):
        white, boxes = white_and_boxes(records, epoch, mosaic=1, vertical_flip=0.5)
        centres += [white[int(y0 + y1) // 2, int(x0 + x1) // 2] for x0, y0, x1, y1 in boxes]
    assert len(centres) > 20
    assert all(centres)


def test_a_quarter_turn_is_clockwise_and_drops_what_leaves_the_image():
    boxes = np.array([[54.0, 8, 74, 18], [0, 40, 10, 50]])
    turned, in_view = rotate_boxes(boxes, math.pi / 2, SIZE)
    assert turned[0] == pytest.approx([94, 38, 104, 58])
    assert in_view.tolist() == [True, False]
