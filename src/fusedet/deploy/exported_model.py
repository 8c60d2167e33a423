"""Running an exported ONNX or pt2 file in a checkpoint's place."""

import hashlib
import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args

from torch import Tensor, nn

from fusedet.checkpoints.reader import CHECKPOINT_SECTION, Checkpoint, checkpoint_from
from fusedet.data.loading.render import denormalized
from fusedet.detection.postprocess import Postprocess, unpadded
from fusedet.detection.structures import Classification, Detections, Size
from fusedet.errors import UserError, first_line
from fusedet.models.build import build_postprocess

Format = Literal["onnx", "pt2"]

_NEEDED = {"task", "classes", "image_size", "resize"}


def format_of(path: Path) -> Any:
    """The export `Format` that the file's suffix names, or None."""
    return next((name for name in get_args(Format) if path.suffix.lower() == f".{name}"), None)


def root_digest(root: str | list[str] | None) -> str:
    """Lets a file recognise the folder that it was trained on, without naming it."""
    return hashlib.sha256(str(root).encode(errors="replace")).hexdigest()[:16]


def format_module(format_: Format) -> ModuleType:
    """The module with the format's `survivors`, `serialise`, `read` and `runner`."""
    try:
        return importlib.import_module(f"fusedet.deploy.export.{format_}_file")
    except ModuleNotFoundError as error:
        raise UserError(
            f"format={format_} needs the package {error.name}. "
            "Run: pip install '.[onnx]', or use format=pt2."
        ) from error


class ExportedModel(nn.Module):
    """A file from `fusedet export`, with the `infer` of a detector or a classifier."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        if not path.is_file():
            raise UserError(f"{path} is not a file. Check the path.")
        self.path, self.format = path, format_of(path)
        file = format_module(self.format)
        try:
            self._run, self.metadata = file.read(path.read_bytes())
        except Exception as error:  # Neither runtime has one class for a damaged file.
            raise UserError(
                f"{path} cannot be read as {self.format}: {first_line(error)[:200]} "
                "Copy or export it again."
            ) from error
        if not self.metadata.keys() >= _NEEDED:
            raise UserError(f"{path} lacks fusedet's metadata. Use a file from `fusedet export`.")
        self.task = self.metadata["task"]
        self.set_postprocess(self.metadata.get("postprocess", {}))

    def set_postprocess(self, config: Mapping[str, Any]) -> None:
        """Replaces `model.postprocess`, which only a file without NMS allows."""
        if not self.metadata.get("nms"):
            self.postprocess = build_postprocess(config)
        elif config == self.metadata["postprocess"]:  # whose own class may not be installed
            self.postprocess = Postprocess(**{key: config[key] for key in Postprocess.model_fields})
        else:
            raise UserError(
                f"model.postprocess is fixed in {self.path}. Export it again with those settings, "
                "or with nms=false."
            )

    def describe(self) -> Checkpoint:
        """The metadata in a checkpoint's terms. It has no weights, and names no data."""
        stated = self.metadata
        data = {"kind": "folder", "root": None, "batch_size": 8}
        data |= {key: stated[key] for key in ("image_size", "resize")}
        data |= {key: stated.get(key) for key in ("tile", "tile_size", "pixel_range", "bands")}
        data["val_fraction"] = stated.get("val_fraction", 0.2)
        model = {"task": self.task, "postprocess": stated.get("postprocess", {})}
        model["weights"] = stated.get("weights", {})
        section = {"format_version": 2, "data_digest": ""} | stated  # Earlier files state none.
        section |= {"config": {"data": data, "model": model}, "finished_epochs": 0}
        section["metrics"] = {"best_f1": {"score_threshold": stated.get("score_threshold")}}
        return checkpoint_from(self.path, {CHECKPOINT_SECTION: section, "state_dict": {}})

    def forward(self, images: Tensor) -> Sequence[Tensor]:
        """The file's outputs, from normalised images [N, 3, H, W] of its size."""
        outputs: Sequence[Tensor] = self._run(denormalized(images).contiguous())
        return outputs

    def infer(
        self, images: Tensor, score_threshold: float | None = None
    ) -> list[Detections] | list[Classification]:
        """Each image's result, from `forward`'s input."""
        if self.task == "classify":
            return Classification.ranked(self(images)[0])
        return self.decode(self(images), (images.shape[2], images.shape[3]), score_threshold)

    def scores(self, outputs: Sequence[Tensor]) -> Tensor:
        return outputs[1]

    def decode(
        self, outputs: Sequence[Tensor], image_size: Size, score_threshold: float | None = None
    ) -> list[Detections]:
        if not self.metadata["nms"]:
            postprocess = self.postprocess.with_threshold(score_threshold)
            return postprocess(outputs[0], outputs[1], image_size)
        lowest = self.metadata["postprocess"]["score_threshold"]
        if score_threshold is not None and score_threshold < lowest:
            raise UserError(
                f"score_threshold={score_threshold}, but {self.path} drops scores up to {lowest}. "
                "Raise it, or export again with a lower model.postprocess.score_threshold."
            )
        return unpadded(outputs[0], outputs[1], outputs[2], score_threshold or 0)


def has_nms_inside(model: nn.Module) -> bool:
    return isinstance(model, ExportedModel) and bool(model.metadata.get("nms"))
