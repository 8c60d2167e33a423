"""Training and scoring a detector."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from fusedet.data.batches import Batch
from fusedet.data.render import to_pictures
from fusedet.data.results import to_results
from fusedet.detection import Detections, Targets
from fusedet.detection.coco_metric import coco_metrics
from fusedet.detection.structures import PADDING_LABEL
from fusedet.models import Detector
from fusedet.training import pictures
from fusedet.training.task import PICTURED_IMAGES, Task

_MIN_PICTURED_SCORE = 0.3


class DetectionTask(Task):
    model: Detector
    score_key = "map"
    headline = {"map": "mAP", "map50": "mAP50"}  # noqa: RUF012

    @staticmethod
    def compute_losses(model: Detector, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        return model.losses(images, targets)

    def infer(self, images: Tensor) -> list[Detections]:
        found = self.model.decode(self.evaluated_model(images), self.data_config.image_size)
        return [Detections(*(column.cpu() for column in detections)) for detections in found]

    def detections(self) -> dict[int, Detections]:
        """The latest validation's detections, in original pixels and under the data's labels."""
        labels = {name: label for label, name in enumerate(self.data.classes)}
        relabel = torch.tensor([labels.get(name, PADDING_LABEL) for name in self.classes])
        result = {}
        for index, found in self.outputs.items():
            record = self.records[index]
            found = self.data_config.framing.to_image(found, (record.height, record.width))
            found = found._replace(labels=relabel[found.labels])
            result[index] = Detections(*(column[found.labels != PADDING_LABEL] for column in found))
        return result

    def compute_metrics(self) -> dict[str, Any]:
        truths = [self.records[index].truth for index in self.outputs]
        return coco_metrics(truths, list(self.detections().values()), self.data.classes)

    def results(self, split: str) -> list[dict[str, Any]]:
        return to_results(self.data, split, self.detections())

    def draw_targets(self, batch: Batch) -> list[Image.Image]:
        return self._with_targets(to_pictures(self.images_of(batch)[:PICTURED_IMAGES]), batch)

    def _with_targets(self, images: Tensor, batch: Batch) -> list[Image.Image]:
        drawn = []
        for image, boxes, labels in zip(images, *batch.targets, strict=False):
            real = labels != PADDING_LABEL
            drawn.append(pictures.with_boxes(image, boxes[real], labels[real], self.data.classes))
        return drawn

    def draw_predictions(self, batch: Batch) -> list[Image.Image]:
        images = to_pictures(self.images_of(batch)[:PICTURED_IMAGES])
        drawn = []
        for image, truth, index in zip(
            images, self._with_targets(images, batch), batch.indices.tolist(), strict=False
        ):
            found = self.outputs[index]
            boxes, scores, labels = (c[found.scores >= _MIN_PICTURED_SCORE] for c in found)
            predicted = pictures.with_boxes(image, boxes, labels, self.classes, scores)
            drawn += [pictures.titled(truth, "truth"), pictures.titled(predicted, "prediction")]
        return drawn
