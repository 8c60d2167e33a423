"""`data.augment.whole_objects` moves patches and mosaic tiles onto whole objects."""

from pathlib import Path

import numpy as np
import pytest

from fusedet.data import Record
from fusedet.data.loading.augmentation import Augmentation
from fusedet.data.loading.batches import Samples
from fusedet.data.loading.framing import WHOLE_IMAGE, Frame, Framing
from fusedet.data.loading.mosaic import aim_at_object
from fusedet.data.survey import share_cut
from fusedet.detection import GroundTruth

QUARTER = np.array([0.6, 0.0, 1.0, 0.3])
PATCHES = {"mosaic": 0.8, "patch": 0.57, "scale": (0.8, 2.0), "crop": 0, "zoom_out": 0}


def aimed(boxes, seed=0, within=WHOLE_IMAGE, **flips):
    frame = Frame(np.array([0.0, 0.0, 0.5, 0.5]), (64, 64), region=QUARTER, **flips)
    return aim_at_object(np.random.default_rng(seed), frame, np.array(boxes), within)


def extent(frame):
    return frame.window[2:] - frame.window[:2]


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("upside_down", [False, True])
@pytest.mark.parametrize("box", [[0.7, 0.6, 0.8, 0.7], [0.0, 0.9, 0.1, 1.0]])
def test_the_region_shows_the_object_whole_and_stays_in_the_image(box, flipped, upside_down):
    frames = [aimed([box], seed, flipped=flipped, upside_down=upside_down) for seed in range(10)]
    for frame in frames:
        assert frame.shares_shown(np.array([box])) == pytest.approx([1])
        assert extent(frame) == pytest.approx([0.5, 0.5])
        low, high = frame._in_input(WHOLE_IMAGE[None])[0].reshape(2, 2)
        assert (low <= QUARTER[:2] + 1e-9).all()
        assert (high >= QUARTER[2:] - 1e-9).all()
    places = {tuple(frame.window) for frame in frames}
    assert len(places) == (10 if box[0] else 1)  # In a corner there is no room to move.


def test_a_large_object_is_shrunk_to_fit_but_only_so_far():
    large, huge = [0.2, 0.2, 0.4, 0.47], [0.0, 0.0, 1.0, 1.0]
    assert extent(aimed([large])) == pytest.approx([1, 1])
    assert aimed([large]).shares_shown(np.array([large])) == pytest.approx([1])
    assert extent(aimed([huge])) == pytest.approx([1.25, 1.25])


def test_a_patch_of_background_stays_background():
    frame = aimed([[0.7, 0.6, 0.8, 0.7]], within=np.array([0.0, 0.0, 0.5, 0.5]))
    assert frame.window.tolist() == [0, 0, 0.5, 0.5]


def test_mosaics_cut_far_fewer_objects_and_show_more():
    rng, records = np.random.default_rng(0), []
    others = (np.zeros(6, int), np.ones(6), np.zeros(6, bool), np.zeros(6, bool))
    for _ in range(20):
        corners = rng.uniform(0, 400, (6, 2))
        boxes = np.hstack((corners, corners + rng.uniform(20, 100, (6, 2))))
        records.append(Record(Path(), 500, 500, GroundTruth(boxes, *others)))
    framing, cut, shown = Framing((448, 448)), [], []
    for whole_objects in (False, True):
        augmentation = Augmentation(**PATCHES, whole_objects=whole_objects)
        cut.append(share_cut(records, framing, augmentation))
        samples = Samples(records, framing, augmentation)
        frames = [pair for i in range(20) for pair in samples.draw_frames(rng, i, augmentation)[0]]
        shown.append(
            sum(f.to_network(records[i].training_objects()[0])[1].sum() for i, f in frames)
        )
    assert cut[1] < 0.1 < 0.25 < cut[0]
    assert shown[1] > 1.3 * shown[0]
    assert not augmentation.plain().whole_objects
