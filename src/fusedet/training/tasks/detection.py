"""Training and scoring a detector."""

from typing import Any

from PIL import Image
from torch import Tensor

from fusedet.data.loading.batches import Batch
from fusedet.data.loading.render import to_pictures
from fusedet.deploy.evaluator import DetectionEvaluator
from fusedet.detection import Detections, Targets
from fusedet.detection.matching import ImageMatches
from fusedet.detection.structures import PADDING_LABEL
from fusedet.models import Detector
from fusedet.reports import pictures
from fusedet.reports.analysis import analyse_detections
from fusedet.reports.page import Box, Photo, detection_sections
from fusedet.training.capture import with_total
from fusedet.training.tasks.base import PICTURED_IMAGES, Task

_MIN_PICTURED_SCORE = 0.3


class DetectionTask(Task):
    model: Detector
    score_key = "map"
    headline = DetectionEvaluator.headline

    @staticmethod
    def compute_losses(model: Detector, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        return model.losses(images, targets)

    def infer_with_loss(self, images: Tensor, targets: Targets) -> tuple[list[Any], Tensor]:
        model = self.evaluated_model
        maps = model.head_maps(images)
        loss = with_total(model.loss.of_maps(maps, targets))["total"]
        return model.decode(maps.predictions(), tuple(images.shape[2:])), loss

    def compute_metrics(self) -> dict[str, Any]:
        self._match(self.outputs, metrics := super().compute_metrics())
        return metrics

    def mistakes(self, outputs: dict[int, Any], metrics: dict[str, Any]) -> dict[str, Any]:
        records = [self.records[index] for index in outputs]
        return detection_sections(self._match(outputs, metrics), metrics, records)

    def _match(self, outputs: dict[int, Any], metrics: dict[str, Any]) -> list[ImageMatches]:
        found = list(self.evaluator.detections(outputs).values())
        return analyse_detections(metrics, [self.records[i].truth for i in outputs], found)

    def photos(self, batch: Batch) -> list[Photo]:
        photos = []
        images, targets = to_pictures(self.images_of(batch)), batch.targets
        for image, boxes, labels in zip(images, *(t.cpu() for t in targets), strict=True):
            fractions = boxes.numpy() / ([image.shape[1], image.shape[0]] * 2)
            named = [
                Box(box, self.data.classes[label], "label")
                for box, label in zip(fractions, labels.tolist(), strict=True)
                if label != PADDING_LABEL
            ]
            photos.append(Photo(Image.fromarray(image.numpy()), boxes=named))
        return photos

    def detections(self) -> dict[int, Detections]:
        """The latest validation's detections, in original pixels and under the data's labels."""
        return self.evaluator.detections(self.outputs)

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
