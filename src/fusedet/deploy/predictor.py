"""A trained model with its preprocessing, ready for images."""

import copy
import itertools
import logging
import os
from collections.abc import Collection, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from fusedet import gpus
from fusedet.checkpoints.reader import Checkpoint, read_checkpoint
from fusedet.data.images import DecodedImage
from fusedet.data.loading.framing import Framing
from fusedet.deploy import inputs, tiling
from fusedet.deploy.exported_model import ExportedModel, format_of, has_nms_inside
from fusedet.deploy.overlap import Item, batched, read_ahead
from fusedet.deploy.own_size import PaddedFraming
from fusedet.deploy.result import result_of
from fusedet.deploy.runtime import Precision, Runtime
from fusedet.detection.structures import Classification, Detections, Size
from fusedet.errors import UserError
from fusedet.metrics.caps import CAP_KEYS, LOWEST_USUAL_CAP
from fusedet.metrics.precision_recall import SCORE_THRESHOLD
from fusedet.models import Classifier, Detector
from fusedet.models.build import add_views, restore_model
from fusedet.models.coco_entries import coco_checkpoint
from fusedet.models.weights import warn_if_non_commercial
from fusedet.settings import Fraction, Settings, checked

log = logging.getLogger(__name__)

NEAR_MISS = 0.5
"""Boxes down to this share of the threshold make an image uncertain."""
RECONNECT_SECONDS = 30.0


class _Options(Settings):
    score_threshold: Fraction = 0
    batch_size: PositiveInt = 1
    nms_iou: Fraction | None = None
    precision: Precision = "float32"
    every: PositiveInt = 1
    track: bool = False
    reconnect_seconds: NonNegativeFloat = 0


class Predictor:
    """Runs a model on images, for `eval`, `predict` and `fusedet.load` alike.

    Several threads may call it at once.

    Args:
        model: A `Detector`, a `Classifier` or an `ExportedModel`.
        classes: The names. A label is an index into them.
        framing: How an image is resized for the model.
        device: Where it runs. An exported model runs on the CPU.
        score_threshold: The default of `predict`. `load` gives the one with the best F1 on val.
        side_limits: For a `Detector`, in place of the framing's one size: each image keeps its
            proportions, with its shorter and its longer side as large as these allow.
        precision: Of the network. Boxes are always decoded in float32.
        fixed_caps: The dotted keys of the caps on detections that are not raised as needed.
    """

    def __init__(
        self,
        model: nn.Module,
        classes: Sequence[str],
        framing: Framing,
        device: torch.device | str = "auto",
        score_threshold: float | None = None,
        side_limits: Size | None = None,
        *,
        precision: Precision = "float32",
        fixed_caps: Collection[str] = (),
    ) -> None:
        checked(_Options, {"precision": precision})
        assert isinstance(model, Detector | Classifier | ExportedModel)
        if isinstance(model, ExportedModel):
            if str(device) not in ("auto", "cpu"):
                raise UserError(f"{model.path} runs on the CPU alone, not on {device}. Choose cpu.")
            if precision != "float32":
                raise UserError(f"precision is fixed in {model.path}. Choose it as you export.")
            device = "cpu"
        tiling.check_tiling(model, framing)
        self.device = _usable_device(device)
        self.model = model.eval().to(self.device)
        self.classes = list(classes)
        self.framing, self.side_limits = framing, side_limits
        self.score_threshold = SCORE_THRESHOLD if score_threshold is None else score_threshold
        if (postprocess := getattr(model, "postprocess", None)) is not None:
            self.score_threshold = max(self.score_threshold, postprocess.score_threshold)
        self.fixed_caps = CAP_KEYS if has_nms_inside(model) else fixed_caps
        self._runtime = Runtime(self.model, self.device, precision)
        self._labels: Tensor | None = None
        """The only ones to keep."""
        self._reached: set[str] = set()
        """The caps that a warning has named."""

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
                as "photos/*.jpg". An image is a path, a file object, a file's bytes, a PIL image,
                or an RGB or grey array or tensor, in uint8 or in floats from 0 to 1. A model that
                was trained on images of over 8 bits takes their values as they are. A file of
                several pages or frames counts as a folder of them.
            score_threshold: Only higher scores are kept. The default is `self.score_threshold`.
            batch_size: How many images run at once.
            layout: "HWC" or "CHW", where an array's shape does not tell.
            classes: The only classes to find, by name or label.
            nms_iou: The overlap above which the weaker of two boxes goes, in the model's place.
            tile: Whether to run on overlapping tiles of large images. None does as training did.

        Returns:
            A `DetectionResult` for one image, and a list of them for several. It unpacks as
            `boxes, scores, labels`. Boxes are (x0, y0, x1, y1) in the upright image's pixels, best
            first, on the CPU. It is true if anything was found. A classifier gives a
            `ClassificationResult` in its place.
        """
        predictor, options = self._asked(
            score_threshold, classes, tile, batch_size=batch_size, nms_iou=nms_iou
        )
        many = inputs.is_many(images := inputs.listed(images))
        pending = inputs.each_decoded(images, predictor.framing, layout, self.device)
        results: list[Any] = []
        with closing(
            predictor.in_batches(pending, options.batch_size, inputs.are_files(images))
        ) as decoded:
            for batch in decoded:
                found = predictor.infer([each.image for each in batch], options.score_threshold)
                results += [
                    result_of(own, self.classes, each, self.framing.scaling, layout)
                    for own, each in zip(found, batch, strict=True)
                ]
        return results if many else results[0]

    def stream(
        self,
        source: str | os.PathLike[str] | int,
        score_threshold: float | None = None,
        *,
        track: bool = False,
        every: int = 1,
        classes: Iterable[str | int] | str | int | None = None,
        nms_iou: float | None = None,
        tile: bool | None = None,
        batch_size: int = 8,
        reconnect_seconds: float = RECONNECT_SECONDS,
    ) -> Generator[Any, None, None]:
        """Finds the objects in each frame of a video. It needs the extra `video`.

        Args:
            source: A video file, a camera's number, or an address such as "rtsp://host/path".
                Of a live source it takes the newest frame each time, and drops the older ones.
            score_threshold, classes, nms_iou, tile: As in `predict`.
            track: Whether to give each box an identity, in `ids`. It needs the extra `track`.
            every: Takes every Nth frame.
            batch_size: How many frames of a file run at once.
            reconnect_seconds: How long a live source is tried again after a break.

        Yields:
            `predict`'s result for each frame, with its number as `frame` and its `time`.
        """
        # Without PyAV, this raises a UserError.
        from fusedet.deploy.streaming import FrameStream

        given = {"track": track, "every": every, "reconnect_seconds": reconnect_seconds}
        predictor, options = self._asked(
            score_threshold, classes, tile, batch_size=batch_size, nms_iou=nms_iou, **given
        )
        reading = options.every, options.batch_size, options.reconnect_seconds
        frames = FrameStream(predictor, source, options.score_threshold, options.track, *reading)
        with closing(frames):
            for each in itertools.chain.from_iterable(frames.batches()):
                shown = inputs.Input(each.image.pixels, each.image)
                result = result_of(each.found, self.classes, shown, self.framing.scaling, "HWC")
                result.frame, result.time, result.ids = each.frame.number, each.frame.time, each.ids
                yield result
        if frames.problem:
            log.warning("%s", frames.problem)

    def _asked(
        self, score_threshold: float | None, classes: Any, tile: bool | None, **others: Any
    ) -> tuple[Self, _Options]:
        score_threshold = self.score_threshold if score_threshold is None else score_threshold
        options = checked(_Options, {"score_threshold": score_threshold, **others})
        predictor = self.selecting(classes, options.nms_iou)
        return predictor if tile is None else predictor.with_tiles(tile), options

    def in_batches(
        self, items: Iterable[Item], size: int, ahead: bool = True
    ) -> Generator[list[Item], None, None]:
        """Batches of decoded images, each made `ahead` while the one before runs.

        An image that is tiled is held at full resolution, so it goes alone.
        """
        if self.framing.tiled:
            return batched(items, 1)
        return read_ahead(batched(items, size)) if ahead else batched(items, size)

    def near_miss_threshold(self, score_threshold: float) -> float:
        """`NEAR_MISS` of a threshold. An exported detector has nothing below its own."""
        model: Any = self.model
        lowest: float = max(NEAR_MISS * score_threshold, model.postprocess.score_threshold)
        return min(lowest, score_threshold)

    def selecting(
        self, classes: Iterable[str | int] | str | int | None, nms_iou: float | None
    ) -> Self:
        """A predictor on the same weights with `predict`'s `classes` and `nms_iou`."""
        if classes is None and nms_iou is None:
            return self
        if self.model.task != "detect":
            key = "nms_iou" if classes is None else "classes"
            raise UserError(f"{key} is for detectors, but this model is a classifier. Remove it.")
        result = copy.copy(self)
        model: Any = self.model
        if nms_iou not in (None, own := model.postprocess.nms_iou):
            if has_nms_inside(model):
                raise UserError(
                    f"nms_iou is fixed at {own} in {model.path}. Export it again with "
                    f"model.postprocess.nms_iou={nms_iou}, or with nms=false."
                )
            result.model = _with_postprocess(model, nms_iou=nms_iou)
        if classes is not None:
            result._labels = torch.tensor(self._labels_of(classes))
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

    def infer(
        self, images: Sequence[DecodedImage], score_threshold: float | None
    ) -> list[Detections | Classification]:
        """The results for one batch. Boxes are float64, as evaluation's are."""
        model: Any = self.model
        if self.framing.tiled:
            detect = partial(self.with_tiles(False).infer, score_threshold=score_threshold)
            settings = model.postprocess
            return [tiling.detect_in_tiles(detect, im, self.framing, settings) for im in images]
        with self._runtime.active():
            if model.task != "detect":
                return list(model.infer(self.rendered(images), score_threshold))
            if self.side_limits is None:
                return [*self._detections(images, self.framing, score_threshold)]
            framings = (PaddedFraming.within(self.side_limits, image.size) for image in images)
            return [
                self._detections([image], framing, score_threshold)[0]
                for image, framing in zip(images, framings, strict=True)
            ]

    def rendered(self, images: Sequence[DecodedImage], framing: Framing | None = None) -> Tensor:
        """The images resized and normalised, as the network's input."""
        return self._runtime.rendered(images, framing or self.framing)

    def _detections(
        self, images: Sequence[DecodedImage], framing: Framing, asked: float | None
    ) -> list[Detections]:
        """Runs NMS again where a cap cuts the detections short, with room for all of them."""
        model: Any = self.model
        caps, chosen = model.postprocess, slice(None) if self._labels is None else self._labels
        threshold = caps.score_threshold if asked is None else asked
        found, passing, outputs = self._runtime.detect(model, images, framing, threshold)
        most, per_class = caps.max_detections, caps.candidates_per_class
        is_full = asked is not None and any(len(own.scores) >= most for own in found)
        if passing is not None:
            needed = int((passing := passing.cpu())[:, chosen].max())
            if needed > per_class and self._may_exceed("candidates_per_class", asked):
                per_class = needed
            if is_full or per_class > caps.candidates_per_class:
                # Without `max_detections`, so that the classes that are left out do not use it up.
                room = {"candidates_per_class": per_class, "max_detections": int(passing.sum())}
                roomy = _with_postprocess(model, **room)
                found = roomy.decode(outputs, framing.content_size, threshold)
        elif is_full:
            self._may_exceed("max_detections", asked)
        if self._labels is not None:
            found = [_rows(own, torch.isin(own.labels, self._labels)) for own in found]
        is_over = any(len(own.scores) > most for own in found)
        if is_over and not self._may_exceed("max_detections", asked):
            found = [_rows(own, slice(most)) for own in found]
        return [framing.to_image(own, im.size) for own, im in zip(found, images, strict=True)]

    def _may_exceed(self, name: str, threshold: float | None) -> bool:
        """Whether a cap that an image has reached gives way. If not, it warns once."""
        caps: Any = self.model.postprocess
        key, cap = f"model.postprocess.{name}", getattr(caps, name)
        if threshold is None:  # Scoring keeps to the caps, and has raised them for its labels.
            return False
        is_users = key in self.fixed_caps or cap < LOWEST_USUAL_CAP
        if not is_users and threshold > caps.score_threshold:
            return True
        if name not in self._reached:
            self._reached.add(name)
            cure = "Raise it" if is_users else f"Use a score_threshold above {caps.score_threshold}"
            cure += " as you export" * has_nms_inside(self.model)
            log.warning("An image reached %s=%d, and may hold more objects. %s.", key, cap, cure)
        return False


def _with_postprocess(model: Any, **changes: Any) -> Any:
    """A model on the same weights."""
    other = copy.copy(model)
    other.postprocess = model.postprocess.model_copy(update=changes)
    return other


def _rows(found: Detections, rows: Any) -> Detections:
    return Detections(*(column[rows] for column in found))


def load(
    path: str | os.PathLike[str],
    device: torch.device | str = "auto",
    precision: Precision = "float32",
    *,
    tta: bool = False,
) -> Predictor:
    """Loads a trained model for prediction.

    Args:
        path: A checkpoint, a run's folder for its best one, an exported ONNX or pt2 file, or
            "ssd_resnet_coco" or "ssdlite_coco". A pt2 file can run code as it is loaded, so it has
            to be one that you trust.
        device: "auto" takes a GPU if one works.
        precision: "bfloat16" or "float16" is faster where the device has it, and changes the
            scores slightly.
        tta: Test-time augmentation. A detector also looks at a smaller and a larger view of each
            image, which is more accurate and three times the work.
    """
    model, stored = read_model(Path(path).expanduser())
    if model is None:
        with torch.inference_mode(False):  # Its tensors would not show that they have changed.
            model = restore_model(stored, stored.config["model"], stored.image_size)
    if tta:
        add_views(model, stored, stored.image_size)
    data = stored.config["data"]
    resize, tiles = data.get("resize", "stretch"), tiling.stored_tiles(data)
    framing = Framing(stored.image_size, resize, *tiles, stored.scaling)
    settings = (device, stored.score_threshold, stored.config.get("side_limits"))
    return Predictor(model, stored.classes, framing, *settings, precision=precision)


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
