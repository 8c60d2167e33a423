"""A trained model with its preprocessing, ready for images."""

import copy
import itertools
import os
from collections.abc import Iterable, Sequence, Sized
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fusedet import gpus, ops
from fusedet.checkpoints.reader import Checkpoint, read_checkpoint
from fusedet.data.images import DecodedImage
from fusedet.data.loading.batches import plain_sources
from fusedet.data.loading.framing import Framing
from fusedet.data.loading.render import Sources, render
from fusedet.deploy import inputs, tiling
from fusedet.deploy.exported_model import ExportedModel, format_of
from fusedet.deploy.own_size import PaddedFraming
from fusedet.deploy.result import result_of
from fusedet.detection.structures import Classification, Detections, Size
from fusedet.errors import UserError
from fusedet.metrics.precision_recall import SCORE_THRESHOLD
from fusedet.models import Classifier, Detector
from fusedet.models.build import restore_model
from fusedet.models.coco_entries import coco_checkpoint
from fusedet.models.weights import warn_if_non_commercial
from fusedet.settings import Fraction, Settings, checked


class _Options(Settings):
    score_threshold: Fraction
    batch_size: PositiveInt
    nms_iou: Fraction | None


class Predictor:
    """Runs a model on images, for `eval`, `predict` and `fusedet.load` alike.

    Args:
        model: A `Detector`, a `Classifier` or an `ExportedModel`.
        classes: The names. A label is an index into them.
        framing: How an image is resized for the model.
        device: Where it runs. An exported model runs on the CPU.
        score_threshold: The default of `predict`. `load` gives the one with the best F1 on val.
        side_limits: For a `Detector`, in place of the framing's one size: each image keeps its
            proportions, with its shorter and its longer side as large as these allow.
    """

    def __init__(
        self,
        model: nn.Module,
        classes: Sequence[str],
        framing: Framing,
        device: torch.device | str = "auto",
        score_threshold: float | None = None,
        side_limits: Size | None = None,
    ) -> None:
        assert isinstance(model, Detector | Classifier | ExportedModel)
        if isinstance(model, ExportedModel):
            if str(device) not in ("auto", "cpu"):
                raise UserError(f"{model.path} runs on the CPU alone, not on {device}. Choose cpu.")
            device = "cpu"
        tiling.check_tiling(model, framing)
        self.device = _usable_device(device)
        self.model = model.eval().to(self.device)
        self.classes = list(classes)
        self.framing, self.side_limits = framing, side_limits
        self.score_threshold = SCORE_THRESHOLD if score_threshold is None else score_threshold
        if (postprocess := getattr(model, "postprocess", None)) is not None:
            self.score_threshold = max(self.score_threshold, postprocess.score_threshold)
        self._selection: tuple[Tensor, int] | None = None
        """The labels to keep, and the most detections of them."""

    def with_tiles(self, tile: bool) -> Self:
        """A predictor with the same model, which runs on tiles of large images or does not."""
        other = copy.copy(self)
        other.framing = tiling.with_tiles(self.model, self.framing, tile)
        return other

    def predict(
        self,
        images: Any,
        score_threshold: float | None = None,
        batch_size: int = 8,
        layout: inputs.Layout | None = None,
        *,
        classes: Iterable[str | int] | str | int | None = None,
        nms_iou: float | None = None,
        tile: bool | None = None,
    ) -> Any:
        """Finds the objects in one image or in several.

        Args:
            images: An image, a list of them, an array of four dimensions, a folder, or a glob such
                as "photos/*.jpg". An image is a path, a PIL image, or an RGB or grey array or
                tensor, in uint8 or in floats from 0 to 1. A model that was trained on images of
                over 8 bits takes their values as they are. A file of several pages or frames
                counts as a folder of them.
            score_threshold: Only higher scores are kept. The default is `self.score_threshold`.
            batch_size: How many images run at once.
            layout: "HWC" or "CHW", where an array's shape does not tell.
            classes: The only classes to find, by name or label.
            nms_iou: The overlap above which the weaker of two boxes goes, in the model's place.
            tile: Whether to run on overlapping tiles of large images. None does as training did.

        Returns:
            A `DetectionResult` for one image, and a list of them for several. It unpacks as
            `boxes, scores, labels`. Boxes are (x0, y0, x1, y1) in the upright image's pixels, best
            first, on the CPU. A classifier gives a `ClassificationResult` in its place.
        """
        score_threshold = self.score_threshold if score_threshold is None else score_threshold
        asked = {"score_threshold": score_threshold, "batch_size": batch_size, "nms_iou": nms_iou}
        options = checked(_Options, asked)
        predictor = self.selecting(classes, options.nms_iou)
        predictor = predictor if tile is None else predictor.with_tiles(tile)
        many = inputs.is_many(images := inputs.listed(images))
        pending = inputs.each_decoded(images, predictor.framing, layout)
        results: list[Any] = []
        # One batch would not repay the cache. A caller's own `FixedWeights` then stays in effect.
        one_batch = not many or (isinstance(images, Sized) and len(images) <= options.batch_size)
        with nullcontext() if one_batch else ops.FixedWeights():
            while batch := list(itertools.islice(pending, options.batch_size)):
                found = predictor.infer([each.image for each in batch], options.score_threshold)
                results += [
                    result_of(own, self.classes, each, self.framing.scaling, layout)
                    for own, each in zip(found, batch, strict=True)
                ]
        return results if many else results[0]

    def selecting(
        self, classes: Iterable[str | int] | str | int | None, nms_iou: float | None
    ) -> Self:
        """A predictor on the same weights with `predict`'s `classes` and `nms_iou`."""
        if classes is None and nms_iou is None:
            return self
        if self.model.task != "detect":
            key = "nms_iou" if classes is None else "classes"
            raise UserError(f"{key} is for detectors, but this model is a classifier. Remove it.")
        result, model = copy.copy(self), copy.copy(self.model)
        own: Any = model.postprocess
        changes: dict[str, Any] = {} if nms_iou in (None, own.nms_iou) else {"nms_iou": nms_iou}
        if changes and isinstance(model, ExportedModel) and model.metadata["nms"]:
            raise UserError(
                f"nms_iou is fixed at {own.nms_iou} in {model.path}. Export it again with "
                f"model.postprocess.nms_iou={nms_iou}, or with nms=false."
            )
        if classes is not None:
            result._selection = torch.tensor(self._labels_of(classes)), own.max_detections
            # The cap comes after the choice, so that other classes do not use it up.
            changes["max_detections"] = len(self.classes) * own.candidates_per_class
        model.postprocess, result.model = own.model_copy(update=changes), model
        return result

    def _labels_of(self, classes: Any) -> list[int]:
        classes = classes.tolist() if hasattr(classes, "tolist") else classes
        asked = list(classes) if inputs.is_many(classes) else [classes]
        # The command line gives text, and there a name outranks a label of the same digits.
        known: dict[object, int] = {
            key: label for label in range(len(self.classes)) for key in (label, str(label))
        }
        known |= {name: label for label, name in enumerate(self.classes)}
        wrong = [each for each in asked if not (isinstance(each, str | int) and each in known)]
        if wrong or not asked:
            cause = f"the model has no class {wrong[0]!r}" if wrong else "the list is empty"
            raise UserError(f"classes: {cause}. Choose among {self.classes}.")
        return [known[each] for each in asked]

    @torch.no_grad()
    def infer(
        self, images: Sequence[DecodedImage], score_threshold: float | None
    ) -> list[Detections | Classification]:
        """The results for one batch. Boxes are float64, as evaluation's are."""
        if self.framing.tiled:
            detect = partial(self.with_tiles(False).infer, score_threshold=score_threshold)
            settings: Any = self.model.postprocess
            return [tiling.detect_in_tiles(detect, im, self.framing, settings) for im in images]
        if self.side_limits is None:
            framings: list[Any] = [self.framing] * len(images)
            results: list[Any] = self.model.infer(self.rendered(images), score_threshold)
        else:
            framings = [PaddedFraming.within(self.side_limits, image.size) for image in images]
            results = [
                self._padded_detections(image, framing, score_threshold)
                for image, framing in zip(images, framings, strict=True)
            ]
        if self._selection is not None:
            labels, most = self._selection
            kept = [torch.isin(found.labels, labels).nonzero()[:most, 0] for found in results]
            results = [
                Detections(*(column[rows] for column in found))
                for found, rows in zip(results, kept, strict=True)
            ]
        return [
            framing.to_image(found, image.size) if isinstance(found, Detections) else found
            for found, image, framing in zip(results, images, framings, strict=True)
        ]

    def rendered(self, images: Sequence[DecodedImage], framing: Framing | None = None) -> Tensor:
        """The images resized and normalised, as the network's input."""
        framing = framing or self.framing
        tables = (table.to(self.device) for table in plain_sources(images, framing))
        return render(Sources(*tables), framing.size)

    def _padded_detections(
        self, image: DecodedImage, framing: PaddedFraming, score_threshold: float | None
    ) -> Detections:
        assert isinstance(self.model, Detector)
        predictions = self.model(self.rendered([image], framing))
        return self.model.decode(predictions, framing.content, score_threshold)[0]


def load(path: str | os.PathLike[str], device: torch.device | str = "auto") -> Predictor:
    """Loads a trained model for prediction.

    Args:
        path: A checkpoint, a run's folder for its best one, an exported ONNX or pt2 file, or
            "ssd_resnet_coco" or "ssdlite_coco". A pt2 file can run code as it is loaded, so it has
            to be one that you trust.
        device: "auto" takes a GPU if one works.
    """
    model, stored = read_model(Path(path).expanduser())
    if model is None:
        model = restore_model(stored, stored.config["model"], stored.image_size)
    data = stored.config["data"]
    resize, tiles = data.get("resize", "stretch"), tiling.stored_tiles(data)
    framing = Framing(stored.image_size, resize, *tiles, stored.scaling)
    side_limits = stored.config.get("side_limits")
    return Predictor(model, stored.classes, framing, device, stored.score_threshold, side_limits)


def read_model(path: Path) -> tuple[Any, Checkpoint]:
    """An exported file's `ExportedModel` and description, or None and a checkpoint."""
    if format_of(path) is None:
        return None, coco_checkpoint(path) or read_checkpoint(path)
    model = ExportedModel(path)
    stored = model.describe()
    warn_if_non_commercial(path, stored.config["model"]["weights"].get("licence"))
    return model, stored


def _usable_device(asked: torch.device | str) -> torch.device:
    if asked == "auto":
        return gpus.default_device()
    try:
        device = torch.device(asked)
        if device.type == "cuda" and (problem := gpus.gpu_problem(device.index or 0)):
            raise UserError(f"device={asked} is not available here: {problem} Or use device=cpu.")
        return torch.empty(0, device=asked).device
    except (RuntimeError, AssertionError, ImportError) as error:  # by how torch was built
        raise UserError(
            f"device={asked} is not available here. Use auto, cpu, or a GPU that "
            "`fusedet doctor` lists, as in cuda:0."
        ) from error
