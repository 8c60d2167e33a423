"""Training and scoring a classifier."""

from typing import Any

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fusedet.data.loading.batches import Batch
from fusedet.data.loading.render import to_pictures
from fusedet.deploy.evaluator import ClassificationEvaluator
from fusedet.detection.structures import PADDING_LABEL, Classification, Targets
from fusedet.ops.tensors import math_dtype
from fusedet.reports import pictures
from fusedet.reports.analysis import analyse_guesses
from fusedet.reports.page import Photo, classification_sections
from fusedet.training.tasks.base import PICTURED_IMAGES, Task


def _loss(logits: Tensor, targets: Targets) -> Tensor:
    # A sliver of an image can be too thin to be shown, and then has no label.
    logits, labels = logits.to(math_dtype(logits.dtype)), targets.labels[:, 0]
    return F.cross_entropy(logits, labels, ignore_index=PADDING_LABEL, reduction="none").mean()


class ClassificationTask(Task):
    score_key = "top1"
    headline = ClassificationEvaluator.headline
    evaluator_class = ClassificationEvaluator

    @staticmethod
    def compute_losses(model: Any, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        return {"class": _loss(model(images), targets)}

    def infer_with_loss(self, images: Tensor, targets: Targets) -> tuple[list[Any], Tensor]:
        logits = self.evaluated_model(images)
        ranked = Classification.ranked(logits.float().softmax(dim=1))
        return self.evaluator.guesses(ranked), _loss(logits, targets)

    def compute_metrics(self) -> dict[str, Any]:
        metrics = super().compute_metrics()
        analyse_guesses(metrics, self._truths(self.outputs), list(self.outputs.values()))
        return metrics

    def mistakes(self, outputs: dict[int, Any], metrics: dict[str, Any]) -> dict[str, Any]:
        truths, guesses = self._truths(outputs), list(outputs.values())
        analyse_guesses(metrics, truths, guesses)
        return classification_sections(truths, guesses, [self.records[i] for i in outputs])

    def _truths(self, outputs: dict[int, Any]) -> list[str]:
        return [self.data.classes[self.records[index].truth.labels[0]] for index in outputs]

    def photos(self, batch: Batch) -> list[Photo]:
        pairs = zip(to_pictures(self.images_of(batch)), self._true_names(batch), strict=True)
        return [Photo(Image.fromarray(image.numpy()), name) for image, name in pairs]

    def draw_targets(self, batch: Batch) -> list[Image.Image]:
        return self._captioned(batch, self._true_names(batch))

    def draw_predictions(self, batch: Batch) -> list[Image.Image]:
        guesses = [self.outputs[index] for index in batch.indices.tolist()]
        captions = [
            f"truth: {truth}, prediction: {name} {score:.2f}"
            for truth, (name, score) in zip(self._true_names(batch), guesses, strict=True)
        ]
        return self._captioned(batch, captions)

    def _true_names(self, batch: Batch) -> list[str]:
        labels = batch.targets.labels[:, 0].tolist()
        return ["" if label == PADDING_LABEL else self.data.classes[label] for label in labels]

    def _captioned(self, batch: Batch, captions: list[str]) -> list[Image.Image]:
        images = to_pictures(self.images_of(batch)[:PICTURED_IMAGES])
        pairs = zip(images, captions, strict=False)
        return [pictures.titled(pictures.enlarged(image), caption) for image, caption in pairs]
