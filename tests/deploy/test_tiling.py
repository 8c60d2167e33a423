"""Tiles cover an image, and their boxes merge into each object's own."""

import numpy as np
import pytest
import torch
from PIL import Image

import fusedet
from fusedet.bench.measuring import peak_bytes
from fusedet.data import read_folder
from fusedet.data.shapes import Shapes
from fusedet.deploy.tiling import merge_tiles, tile_windows
from fusedet.detection import Detections, Postprocess
from fusedet.detection.boxes import area
from fusedet.detection.postprocess import ClassAgnosticNMS
from fusedet.errors import UserError
from tests.deploy.checkpoints import TINY_CLASSIFIER, edited, untrained

SIZE, TILE = (400, 640), (100, 160)


def merged(objects, labels=None, postprocess=None):
    """The result of a detector that boxes exactly what each tile shows, surer of larger parts."""
    objects, windows = torch.tensor(objects).double().reshape(-1, 4), tile_windows(SIZE, TILE)
    labels, found = torch.tensor(labels or [0] * len(objects), dtype=torch.int64), []
    for window in windows:
        parts = objects.clamp(window[:2].repeat(2), window[2:].repeat(2))
        shown = area(parts) > 0
        scores = (area(parts) / area(objects)).float()
        found.append(
            Detections((parts - window[:2].repeat(2))[shown], scores[shown], labels[shown])
        )
    return merge_tiles(found, windows, SIZE, postprocess or Postprocess())


@pytest.mark.parametrize("size", [(100, 160), (101, 161), (400, 640), (30, 1000), (977, 333)])
def test_tiles_cover_the_image_and_share_a_quarter(size):
    windows = tile_windows(size, TILE)
    for axis, length, side in ((0, size[1], TILE[1]), (1, size[0], TILE[0])):
        starts = windows[:, axis].unique()
        assert (starts[0], starts[-1] + side) == (0, max(length, side))
        assert (starts.diff() <= 0.75 * side).all()


def test_an_object_of_any_size_and_place_gets_one_box_and_its_own():
    rng = np.random.default_rng(0)
    for _ in range(40):
        sides = np.exp(rng.uniform(np.log(5), np.log(380), 2)).round()
        corner = rng.integers(0, SIZE[::-1] - sides + 1)
        box = [*corner, *(corner + sides)]
        assert merged([box]).boxes.tolist() == [box]


def test_neighbours_on_a_seam_stay_apart_and_so_do_classes():
    row = [[x, 60, x + 50, 130] for x in range(0, 590, 50)]
    assert sorted(merged(row).boxes.tolist()) == row
    assert merged([row[2]] * 2, [0, 1]).labels.sort().values.tolist() == [0, 1]
    assert len(merged([row[2]] * 2, [0, 1], ClassAgnosticNMS()).labels) == 1
    assert merged([]).boxes.shape == (0, 4)


@pytest.mark.parametrize("falling", [False, True])
def test_a_slanted_object_gets_one_box_across_seams(falling):
    along = torch.linspace(0, 1, 2001, dtype=torch.float64)[:, None]
    line = torch.tensor([30, 50]) + torch.cat((500 * along, 300 * (along - 1.0 * falling).abs()), 1)
    points, windows, found = torch.cat((line, line + 6)), tile_windows(SIZE, TILE), []
    for window in windows:
        seen = points[((points >= window[:2]) & (points <= window[2:])).all(dim=1)] - window[:2]
        boxes = torch.cat(seen.aminmax(dim=0))[None] if len(seen) else points.new_zeros(0, 4)
        found.append(Detections(boxes, torch.ones(len(boxes)) / 2, torch.zeros(len(boxes)).long()))
    boxes = merge_tiles(found, windows, SIZE, Postprocess()).boxes
    assert boxes.tolist() == [pytest.approx([30, 50, 536, 356], abs=1)]


def test_merging_takes_no_memory_for_all_pairs():
    windows, corners = tile_windows(SIZE, TILE), torch.rand(300, 2).double() * 90
    own = Detections(torch.cat((corners, corners + 3), 1), torch.rand(300), torch.arange(300) % 3)
    cpu = torch.device("cpu")
    peak = peak_bytes(lambda: merge_tiles([own] * len(windows), windows, SIZE, Postprocess()), cpu)
    assert peak < (300 * len(windows)) ** 2 / 4


@pytest.fixture(scope="module")
def shapes():
    return read_folder(str(Shapes(train=9, val=6, test=5).folder()))


@pytest.fixture(scope="module")
def detector(shapes, tmp_path_factory):
    size = [shapes.splits["val"][0].height, shapes.splits["val"][0].width]
    return fusedet.load(edited(tmp_path_factory.mktemp("tiles") / "a.ckpt", tile_size=size), "cpu")


def test_an_image_of_the_trainings_size_is_one_tile(detector, shapes):
    path = shapes.splits["val"][0].path
    whole = detector.predict(path, 0.01)
    assert len(whole.scores)
    torch.testing.assert_close(detector.predict(path, 0.01, tile=True), whole, rtol=0, atol=0)


def test_a_strip_is_not_stretched_and_its_boxes_stay_inside(detector, shapes):
    height, width = detector.framing.tile_size
    strip = Image.open(shapes.splits["val"][0].path).crop((0, 0, 5 * width, height // 2))
    boxes = detector.predict(strip, 0.01, tile=True).boxes
    assert len(boxes)
    assert (boxes >= 0).all()
    assert (boxes[:, 2:] <= torch.tensor(strip.size)).all()
    assert not detector.framing.tiled


def test_classes_are_chosen_in_tiles_too(detector, shapes):
    image = np.tile(np.asarray(Image.open(shapes.splits["val"][0].path)), (2, 2, 1))
    labels = detector.predict(image, 0.01, tile=True).labels
    assert len(labels.unique()) > 1
    assert detector.predict(image, 0.01, classes=[1], tile=True).labels.unique().tolist() == [1]


def test_tiles_run_a_few_at_a_time(detector, monkeypatch):
    sizes, forward = [], detector.model.forward
    monkeypatch.setattr(detector.model, "forward", lambda x: sizes.append(len(x)) or forward(x))
    detector.predict(np.zeros((2, 400, 400, 3), np.uint8), tile=True)
    assert max(sizes) <= 8 < sum(sizes) / 2


def test_mistakes_are_named(detector, tmp_path):
    image = np.zeros((70, 70), np.uint8)
    with pytest.raises(UserError, match="tile=640: it must be True, False or None"):
        detector.predict(image, tile=640)
    classifier = fusedet.load(untrained(tmp_path / "c.ckpt", *TINY_CLASSIFIER))
    with pytest.raises(UserError, match="tile=true is for detectors"):
        classifier.predict(image, tile=True)
