import numpy as np
import pytest

from fusedet.bench.coverage import Simulation, _scene, coverage
from fusedet.metrics.average_precision import coco_metrics
from fusedet.metrics.intervals import _resampled_precision, map_estimates, share_estimate


def frames(scenes, each=1):
    return [frame for seed in range(scenes) for frame in _scene(seed, Simulation(0, each, 3, 1))]


def estimate(images, groups):
    truths, found, matches = zip(*images, strict=True)
    return map_estimates(matches, groups, coco_metrics(truths, found, "abc"))["map", None]


def test_about_95_percent_of_the_intervals_hold_the_truth():
    for share in coverage(Simulation(25, 2, 3, 1), trials=60, population=300).values():
        assert 0.87 <= share < 1


def test_with_equal_weights_a_resample_is_cocos_map(monkeypatch):
    monkeypatch.setattr("fusedet.metrics.intervals._weights", lambda groups: np.ones((groups, 300)))
    truths, found, matches = zip(*frames(80), strict=True)
    counts = np.stack([np.bincount(truth.labels, minlength=3) for truth in truths])
    precision = _resampled_precision(matches, np.arange(80), counts)[0]
    # COCO samples the same curve at 101 recalls.
    assert precision.mean() == pytest.approx(coco_metrics(truths, found, "abc")["map"], abs=0.005)


def test_copies_of_the_images_do_not_narrow_it():
    images = frames(40)
    once, grouped = estimate(images, range(40)), estimate(images * 4, [*range(40)] * 4)
    assert grouped.interval() == pytest.approx(once.interval(), abs=0.01)
    assert np.ptp(estimate(images * 4, range(160)).interval()) < 0.6 * np.ptp(once.interval())
    assert once.gain_over(once) == (0, [0, 0])


@pytest.mark.parametrize(("hits", "wilson"), [(50, [0.404, 0.596]), (100, [0.963, 1])])
def test_an_accuracy_has_about_wilsons_interval_even_if_it_is_perfect(hits, wilson):
    found = share_estimate(np.arange(100) < hits, range(100)).interval()
    assert found == pytest.approx(wilson, abs=0.01)
    assert share_estimate([True], [0]).interval() == [0, 1]
