"""How often the intervals of mAP hold the truth, for simulated detectors whose mAP is known.

Run it as `python -m fusedet.bench.coverage`.
"""

from typing import NamedTuple

import numpy as np
import torch

from fusedet.detection import Detections, GroundTruth
from fusedet.metrics.average_precision import coco_metrics
from fusedet.metrics.intervals import Estimates, map_estimates
from fusedet.metrics.matching import ImageMatches, match_detections

_SIDE = 40


class Simulation(NamedTuple):
    """Validation sets of `scenes` with `frames` each, and a detector of some `skill`."""

    scenes: int
    frames: int
    classes: int
    skill: float


class _Frame(NamedTuple):
    truth: GroundTruth
    found: Detections
    matches: ImageMatches


def coverage(simulation: Simulation, trials: int, population: int = 2500) -> dict[str, float]:
    """The share of the sets whose interval holds the score on all of the `population`'s scenes.

    `difference` is that of the paired interval of mAP, against a slightly better detector.
    """
    classes, rng = list(map(str, range(simulation.classes))), np.random.default_rng(0)
    detectors = [
        [_scene(seed, simulation._replace(skill=skill)) for seed in range(population)]
        for skill in (simulation.skill, simulation.skill + 0.3)
    ]

    def estimates(scenes: list[list[_Frame]]) -> Estimates:
        truths, found, matches = zip(*(frame for scene in scenes for frame in scene), strict=True)
        groups = np.arange(len(scenes)).repeat(simulation.frames).tolist()
        return map_estimates(matches, groups, coco_metrics(truths, found, classes))

    def intervals(chosen: np.ndarray) -> dict[str, tuple[float, list[float]]]:
        first, second = (estimates([scenes[index] for index in chosen]) for scenes in detectors)
        own = {
            key: (first[key, None].score, first[key, None].interval()) for key in ("map", "map50")
        }
        return own | {"difference": second["map", None].gain_over(first["map", None])}

    truth = intervals(np.arange(population))
    samples = [intervals(rng.integers(population, size=simulation.scenes)) for _ in range(trials)]
    return {
        key: float(np.mean([s[key][1][0] <= score <= s[key][1][1] for s in samples]))
        for key, (score, _) in truth.items()
    }


def _scene(seed: int, simulation: Simulation) -> list[_Frame]:
    """Frames of the same objects. Classes come in clusters, and some are rare."""
    rng, own = (
        np.random.default_rng(seed),
        np.random.default_rng([seed, int(10 * simulation.skill)]),
    )
    shares = rng.dirichlet(0.7 / np.sqrt(1 + np.arange(simulation.classes)))
    labels = rng.choice(simulation.classes, count := rng.poisson(4), p=shares)
    boxes = np.outer(np.arange(count), [100.0, 0, 100, 0]) + np.array([0, 0, _SIDE, _SIDE])
    truth = GroundTruth(boxes, labels, np.full(count, _SIDE**2), *np.zeros((2, count), dtype=bool))
    ease, frames = simulation.skill + rng.normal() + rng.normal(size=count), []
    for _ in range(simulation.frames):
        logits, false = ease + own.normal(0, 0.5, count), own.poisson(6)
        placed, seen = (
            boxes + own.normal(size=(count, 4)) * 4 * np.exp(-logits / 4)[:, None],
            logits > -1.5,
        )
        found = Detections(
            torch.tensor(np.vstack((placed[seen], np.tile([0, 500, _SIDE, 540], (false, 1))))),
            torch.tensor(np.append(logits[seen], own.normal(-1, 1.2, false))).sigmoid(),
            torch.tensor(np.append(labels[seen], own.integers(simulation.classes, size=false))),
        )
        frames.append(_Frame(truth, found, match_detections(truth, found)))
    return frames


if __name__ == "__main__":
    for sizes in ((30, 1, 5, 1), (100, 1, 5, 1), (10, 4, 3, 1), (30, 4, 3, 1), (60, 1, 3, 3)):
        print(simulation := Simulation(*sizes), coverage(simulation, trials=400), flush=True)
