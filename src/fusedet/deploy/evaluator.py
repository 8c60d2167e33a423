"""Scoring a model's results on a split. Validation and `eval` both use it."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from fusedet import ops
from fusedet.data import DetectionData
from fusedet.data.coco_json import to_results
from fusedet.data.images import read_image
from fusedet.data.loading.batches import Batch, Samples, collate
from fusedet.data.loading.framing import Framing
from fusedet.data.loading.render import render
from fusedet.data.loading.transfer import to_device
from fusedet.data.split_record import labels_digest
from fusedet.deploy.predictor import Predictor
from fusedet.detection.structures import PADDING_LABEL, Classification, Detections
from fusedet.metrics.average_precision import coco_metrics
from fusedet.metrics.intervals import Estimates, add_intervals, map_estimates, share_estimate
from fusedet.metrics.precision_recall import analyse_detections, analyse_guesses

Outputs = Mapping[int, Any]
"""What `Evaluator.infer` gave for each image, by its index in the split."""

_BATCH_SIZE = 8


class Analysis(NamedTuple):
    results: list[Any]
    """Each image's `ImageMatches`, or a classifier's `Guess`."""
    estimates: Estimates


class Evaluator(ABC):
    """Scores a model with these `classes` and this `framing` on a split of `data`.

    The model's classes are matched with the data's by name.
    """

    headline: ClassVar[dict[str, str]]
    """The main metrics' keys and titles. Checkpoints are ranked by the first."""

    def __init__(
        self, classes: Sequence[str], framing: Framing, data: DetectionData, split: str
    ) -> None:
        self.classes, self.framing, self.data, self.split = classes, framing, data, split
        self.records = data.splits[split]

    @torch.no_grad()
    def run(
        self,
        predictor: Predictor,
        batches: Iterable[Batch],
        keep: Callable[[list[dict[str, Any]]], None] | None = None,
    ) -> dict[int, Any]:
        """Runs the model on the split's batches, and gives the `Outputs`.

        `keep` is called with each batch's `results`.
        """
        outputs: dict[int, Any] = {}
        with ops.FixedWeights():
            for batch in batches:
                if self.framing.tiled or predictor.side_limits:
                    found = self.infer_tiled(predictor, batch)
                else:
                    images = render(to_device(batch, predictor.device).sources, self.framing.size)
                    found = self.infer(predictor.model, images)
                outputs |= (new := dict(zip(batch.indices.tolist(), found, strict=True)))
                if keep is not None:
                    keep(self.results(new))
        return outputs

    def run_split(
        self, predictor: Predictor, track: Callable[[range], Iterable[int]] = iter
    ) -> dict[int, Any]:
        """Runs the model on every image, decoded in this process. `track` shows the progress."""
        samples = Samples(self.records, self.framing)
        pending = (samples[0, index] for index in track(range(len(samples))))
        batches = iter(lambda: list(itertools.islice(pending, _BATCH_SIZE)), [])
        return self.run(predictor, map(collate, batches))

    def infer(self, model: Any, images: torch.Tensor) -> list[Any]:
        """What has to be kept of each rendered image, on the CPU."""
        return list(model.infer(images))

    def infer_tiled(self, predictor: Predictor, batch: Batch) -> list[Any]:
        """A detector's results on a batch's files, in tiles or at their own size, as `infer`'s."""
        results = []
        for index in batch.indices.tolist():
            path = self.records[index].path
            image = read_image(path, self.framing.decoded_for, self.framing.scaling)
            found: Any = predictor.infer([image], None)[0]
            fractions = found.boxes.numpy() / np.tile(image.size[::-1], 2)
            window = self.framing.frame(image.size).window.reshape(2, 2)
            boxes = (fractions.reshape(-1, 2, 2) - window[0]) / (window[1] - window[0])
            boxes = torch.from_numpy(boxes * self.framing.size[::-1]).flatten(1)
            results.append(found._replace(boxes=boxes))
        return results

    @abstractmethod
    def metrics(self, outputs: Outputs) -> dict[str, Any]:
        """The figures of metrics.json."""

    def analyse(
        self, outputs: Outputs, metrics: dict[str, Any], score_threshold: float | None = None
    ) -> Analysis:
        """Adds to `metrics` precision and recall, the intervals, and which images they are of.

        If some of those are like training images, `clean` has the headline figures of the others.
        """
        records = [self.records[index] for index in outputs]
        groups = [self.data.groups.get(r.path, -1 - place) for place, r in enumerate(records)]
        analysis = self._analysis(outputs, metrics, groups, score_threshold)
        add_intervals(metrics, self.headline, analysis.estimates)
        metrics |= {"images": len(records), "split_images": len(self.records)}
        metrics["labels_digest"] = labels_digest(records, self.data.classes)
        clean = {i: o for i, o in outputs.items() if self.records[i].path not in self.data.leaked}
        if len(clean) < len(outputs) and self.split != "train":
            figures = self.metrics(clean) if clean else {}
            metrics["clean"] = {"images": len(clean)} | {k: figures.get(k) for k in self.headline}
        return analysis

    @abstractmethod
    def _analysis(
        self, outputs: Outputs, metrics: dict[str, Any], groups: list[int], threshold: float | None
    ) -> Analysis: ...

    @abstractmethod
    def results(self, outputs: Outputs) -> list[dict[str, Any]]:
        """The rows of predictions.json."""


class DetectionEvaluator(Evaluator):
    """COCO's mAP."""

    headline: ClassVar = {"map": "mAP", "map50": "mAP50"}
    max_dets: int | None = None
    """As in `coco_metrics`."""

    def detections(self, outputs: Outputs) -> dict[int, Detections]:
        """The outputs in original pixels and under the data's labels."""
        labels = {name: label for label, name in enumerate(self.data.classes)}
        relabel = torch.tensor([labels.get(name, PADDING_LABEL) for name in self.classes])
        result = {}
        for index, found in outputs.items():
            record = self.records[index]
            found = self.framing.to_image(found, (record.height, record.width))
            found = found._replace(labels=relabel[found.labels])
            result[index] = Detections(*(column[found.labels != PADDING_LABEL] for column in found))
        return result

    def metrics(self, outputs: Outputs) -> dict[str, Any]:
        truths = [self.records[index].truth for index in outputs]
        found = list(self.detections(outputs).values())
        return coco_metrics(truths, found, self.data.classes, self.max_dets)

    def _analysis(
        self, outputs: Outputs, metrics: dict[str, Any], groups: list[int], threshold: float | None
    ) -> Analysis:
        truths = [self.records[index].truth for index in outputs]
        found = list(self.detections(outputs).values())
        matches = analyse_detections(metrics, truths, found, threshold)
        return Analysis(matches, map_estimates(matches, groups, metrics))

    def results(self, outputs: Outputs) -> list[dict[str, Any]]:
        return to_results(self.data, self.split, self.detections(outputs))


class ClassificationEvaluator(Evaluator):
    """Top-1 accuracy. An output is the likeliest class's name and its probability."""

    headline: ClassVar = {"top1": "top-1"}

    def infer(self, model: Any, images: torch.Tensor) -> list[tuple[str, float]]:
        return self.guesses(model.infer(images))

    def guesses(self, ranked: Iterable[Classification]) -> list[tuple[str, float]]:
        """Each image's output, from its classes by probability."""
        return [(self.classes[int(c.labels[0])], float(c.scores[0])) for c in ranked]

    def metrics(self, outputs: Outputs) -> dict[str, Any]:
        truths = np.array([self.records[index].truth.labels[0] for index in outputs])
        named = zip(truths, outputs.values(), strict=True)
        hits = np.array([self.data.classes[truth] == name for truth, (name, _) in named])
        per_class = {}
        for label, name in enumerate(self.data.classes):
            own = hits[truths == label]
            per_class[name] = {"top1": float(own.mean()) if len(own) else None, "images": len(own)}
        return {"top1": float(hits.mean()), "per_class": per_class}

    def _analysis(
        self, outputs: Outputs, metrics: dict[str, Any], groups: list[int], threshold: float | None
    ) -> Analysis:
        truths = [self.data.classes[self.records[index].truth.labels[0]] for index in outputs]
        analyse_guesses(metrics, truths, guesses := list(outputs.values()))
        hits = [truth == name for truth, (name, _) in zip(truths, guesses, strict=True)]
        return Analysis(guesses, {("top1", None): share_estimate(hits, groups)})

    def results(self, outputs: Outputs) -> list[dict[str, Any]]:
        return [
            {"file_name": str(self.records[i].path), "category_name": name, "score": round(p, 6)}
            for i, (name, p) in outputs.items()
        ]


EVALUATORS: dict[str, type[Evaluator]] = {
    "detect": DetectionEvaluator,
    "classify": ClassificationEvaluator,
}
