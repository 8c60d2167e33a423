"""A trained model with its preprocessing, ready for images."""

import itertools
import os
from collections.abc import Sequence, Sized
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fusedet import gpus, ops
from fusedet.data.images import DecodedImage
from fusedet.data.loading.batches import plain_sources
from fusedet.data.loading.framing import Framing
from fusedet.data.loading.render import Sources, render
from fusedet.deploy import inputs
from fusedet.deploy.exported_model import ExportedModel, format_of
from fusedet.detection.structures import Classification, Detections
from fusedet.errors import UserError
from fusedet.models import Classifier, Detector
from fusedet.models.weights.checkpoint import Checkpoint, read_checkpoint, restore_model
from fusedet.settings import Fraction, Settings, checked

SCORE_THRESHOLD = 0.25


class _Options(Settings):
    score_threshold: Fraction
    batch_size: PositiveInt


class Predictor:
    """Runs a model on images, for `eval`, `predict` and `fusedet.load` alike.

    Args:
        model: A `Detector`, a `Classifier` or an `ExportedModel`.
        classes: The names. A label is an index into them.
        framing: How an image is resized for the model.
        device: Where it runs. An exported model runs on the CPU.
    """

    def __init__(
        self,
        model: nn.Module,
        classes: Sequence[str],
        framing: Framing,
        device: torch.device | str = "auto",
    ) -> None:
        assert isinstance(model, Detector | Classifier | ExportedModel)
        if isinstance(model, ExportedModel):
            if str(device) not in ("auto", "cpu"):
                raise UserError(f"{model.path} runs on the CPU alone, not on {device}. Choose cpu.")
            device = "cpu"
        self.device = _usable_device(device)
        self.model = model.eval().to(self.device)
        self.classes = list(classes)
        self.framing = framing

    def predict(
        self,
        images: Any,
        score_threshold: float = SCORE_THRESHOLD,
        batch_size: int = 8,
        layout: inputs.Layout | None = None,
    ) -> Any:
        """Finds the objects in one image or in several.

        Args:
            images: An image, a list of them, or an array of four dimensions. An image is a path, a
                PIL image, or an RGB or grey array or tensor, in uint8 or in floats from 0 to 1.
            score_threshold: Only higher scores are kept.
            batch_size: How many images run at once.
            layout: "HWC" or "CHW", where an array's shape does not tell.

        Returns:
            `Detections` for one image, and a list of them for several. Boxes are (x0, y0, x1, y1)
            in the upright image's pixels, best first, on the CPU. A classifier gives a
            `Classification` in their place.
        """
        options = checked(_Options, {"score_threshold": score_threshold, "batch_size": batch_size})
        many = inputs.is_many(images)
        pending = (
            inputs.decoded(image, f"images[{i}]" if many else "images", self.framing.size, layout)
            for i, image in enumerate(images if many else [images])
        )
        results: list[Any] = []
        # One batch would not repay the cache. A caller's own `FixedWeights` then stays in effect.
        one_batch = not many or (isinstance(images, Sized) and len(images) <= options.batch_size)
        with nullcontext() if one_batch else ops.FixedWeights():
            while batch := list(itertools.islice(pending, options.batch_size)):
                results += self.infer(batch, options.score_threshold)
        if self.model.task == "detect":
            results = [found._replace(boxes=found.boxes.float()) for found in results]
        return results if many else results[0]

    @torch.no_grad()
    def infer(
        self, images: Sequence[DecodedImage], score_threshold: float
    ) -> list[Detections | Classification]:
        """The results for one batch. Boxes are float64, as evaluation's are."""
        results: list[Any] = self.model.infer(self.rendered(images), score_threshold)
        return [
            self.framing.to_image(found, image.size) if isinstance(found, Detections) else found
            for found, image in zip(results, images, strict=True)
        ]

    def rendered(self, images: Sequence[DecodedImage]) -> Tensor:
        """The images resized and normalised, as the network's input."""
        tables = (table.to(self.device) for table in plain_sources(images, self.framing))
        return render(Sources(*tables), self.framing.size)


def load(path: str | os.PathLike[str], device: torch.device | str = "auto") -> Predictor:
    """Loads a trained model for prediction.

    Args:
        path: A checkpoint, a run's folder for its best one, or an exported ONNX or pt2 file. A pt2
            file can run code as it is loaded, so it has to be one that you trust.
        device: "auto" takes a GPU if one works.
    """
    model, stored = read_model(Path(path).expanduser())
    if model is None:
        model = restore_model(stored, stored.config["model"], stored.image_size)
    framing = Framing(stored.image_size, stored.config["data"].get("resize", "stretch"))
    return Predictor(model, stored.classes, framing, device)


def read_model(path: Path) -> tuple[Any, Checkpoint]:
    """An exported file's `ExportedModel` and description, or None and a checkpoint."""
    if format_of(path) is None:
        return None, read_checkpoint(path)
    model = ExportedModel(path)
    return model, model.describe()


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
