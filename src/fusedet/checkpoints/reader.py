"""Reading a checkpoint of any released format. docs/architecture.md describes the current one."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fusedet.checkpoints.early_splits import EarlySplit
from fusedet.checkpoints.locating import best_if_run
from fusedet.checkpoints.migrations import FORMAT_VERSION, migrate
from fusedet.data import DetectionData
from fusedet.data.config import DataConfig
from fusedet.data.scaling import Scaling
from fusedet.data.split_record import SplitRecord
from fusedet.detection.structures import Size
from fusedet.errors import UserError

CHECKPOINT_SECTION = "fusedet"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint in the current format. An exported file is described as one without weights."""

    path: Path
    config: dict[str, Any]
    classes: list[str]
    weights: dict[str, Tensor]
    """The averaged model's, if there is one."""
    metrics: dict[str, Any]
    finished_epochs: int
    finished_steps: int
    category_ids: dict[str, int]
    """The data set's id for each name, where it is known."""
    data_digest: str
    split: SplitRecord
    early_split: EarlySplit | None = field(repr=False)
    """For an earlier format, whose `split` may be empty."""

    @property
    def image_size(self) -> Size:
        size = self.config["data"]["image_size"]
        return (size, size) if isinstance(size, int) else (size[0], size[1])

    @property
    def scaling(self) -> Scaling:
        return Scaling.stored(self.config["data"])

    @property
    def score_threshold(self) -> float | None:
        """The one with the best F1 on val. None if these weights found nothing there."""
        return (self.metrics.get("best_f1") or {}).get("score_threshold")

    def load_into(self, model: nn.Module) -> None:
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            raise UserError(
                f"{self.path}: its weights do not fit the model that it describes. "
                f"Use an unedited checkpoint. {str(error).splitlines()[1].strip()[:200]}"
            ) from error

    def own_data(
        self, config: DataConfig, task: str, read: Callable[[], DetectionData]
    ) -> tuple[DetectionData, SplitRecord]:
        """The data to score or resume it on, which `read` gives, and the record of its split."""
        if self.early_split is None:
            return read(), self.split
        return self.early_split.own_data(config, task, read)

    def split_record(self, data: DetectionData, config: DataConfig) -> SplitRecord:
        """The record of its split, for a run that learns from it on `data`."""
        if self.early_split is None:
            return self.split
        return self.early_split.split_record(data, config)

    def packed_split(self) -> dict[str, Any]:
        """The entries about its data, for a file that is exported from it."""
        entries = {
            "data_digest": self.data_digest,
            "split": self.split.packed(with_appearances=False),
        }
        return entries | ({"early_digest": self.early_split.digest} if self.early_split else {})


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads a checkpoint, or the best one of a run or a sweep."""
    path = best_if_run(path)
    return checkpoint_from(path, read_tensor_file(path))


def pretrained_run(source: object) -> Checkpoint | None:
    """The checkpoint that a value of `model.pretrained` names, or None for any other weights."""
    if not (isinstance(source, str | Path) and source):
        return None
    path = best_if_run(Path(source).expanduser())
    if path.suffix == ".safetensors" or not path.is_file():
        return None
    try:
        content = read_tensor_file(path)
        return checkpoint_from(path, content) if is_checkpoint(content) else None
    except UserError as error:
        raise UserError(f"model.pretrained: {error}") from error


def is_checkpoint(content: object) -> bool:
    return isinstance(content, Mapping) and CHECKPOINT_SECTION in content


def checkpoint_from(path: Path, content: Any) -> Checkpoint:
    """Migrates and describes the content of the file at `path`."""
    try:
        section, state = content[CHECKPOINT_SECTION], content["state_dict"]
        if section["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {section['format_version']}, but this fusedet reads "
                f"up to {FORMAT_VERSION}. Upgrade fusedet."
            )
        migrate(section)
        config, split, early = section["config"], SplitRecord.unpacked(section["split"]), None
        if "early_digest" in section:
            early = EarlySplit(path, section["early_digest"], config["data"], split)
        prefix = "average." if any(key.startswith("average.") for key in state) else "model."
        return Checkpoint(
            path=path,
            config=config,
            classes=section["classes"],
            weights={k.removeprefix(prefix): t for k, t in state.items() if k.startswith(prefix)},
            metrics=section["metrics"],
            finished_epochs=section["finished_epochs"],
            finished_steps=content.get("global_step", 0),
            category_ids=section.get("category_ids", {}),
            data_digest=section["data_digest"],
            split=split,
            early_split=early,
        )
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        raise UserError(
            f"{path} is not a fusedet checkpoint. Use a run's checkpoints/best.ckpt."
        ) from error


def read_tensor_file(path: Path) -> Any:
    """The content of a safetensors or `torch.save` file, on the CPU."""
    if path.is_dir():
        raise UserError(
            f"{path} is a folder without checkpoints/best.ckpt. "
            "Name a run's folder, or the model's own file."
        )
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain values, and fusedet does "
            "not unpickle objects. Use a checkpoint of fusedet's or a saved state_dict."
        ) from error
    except PermissionError as error:
        raise UserError(f"{path} may not be read. Check its permissions.") from error
    except Exception as error:  # A damaged archive fails in many ways.
        raise UserError(
            f"{path} cannot be read as a checkpoint. If it is cut short, copy it again."
        ) from error
