"""Reading a checkpoint and rebuilding its model. docs/architecture.md describes the format."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusedet.detection.structures import Size
from fusedet.errors import UserError
from fusedet.models.build import build_model, takes_size
from fusedet.models.weights.files import (
    CHECKPOINT_SECTION,
    best_if_run,
    checkpoint_weights,
    read_tensor_file,
)
from fusedet.models.weights.upgrades import FORMAT_VERSION, upgrade

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint file's config, classes and weights, in the current format."""

    path: Path
    config: dict[str, Any]
    classes: list[str]
    data_digest: str
    metrics: dict[str, Any]
    finished_epochs: int
    weights: dict[str, Tensor]
    category_ids: dict[str, int] = field(default_factory=dict)
    """The data set's id for each name. Not every checkpoint has them."""
    finished_steps: int = 0
    split_history: dict[str, str] = field(default_factory=dict)
    """As `DetectionData.history`. Not every checkpoint has it."""

    @property
    def image_size(self) -> Size:
        size = self.config["data"]["image_size"]
        return (size, size) if isinstance(size, int) else (size[0], size[1])

    def load_into(self, model: nn.Module) -> None:
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            raise UserError(
                f"{self.path}: its weights do not fit the model that it describes. "
                f"Use an unedited checkpoint. {str(error).splitlines()[1].strip()[:200]}"
            ) from error


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads a checkpoint of any released format, or a run folder's best one."""
    path = best_if_run(path)
    return _checkpoint(path, read_tensor_file(path))


def pretrained_run(source: object) -> Checkpoint | None:
    """The checkpoint that a value of `model.pretrained` names, or None for any other weights."""
    if not (isinstance(source, str | Path) and source):
        return None
    path = best_if_run(Path(source).expanduser())
    if path.suffix == ".safetensors" or not path.is_file():
        return None
    try:
        content = read_tensor_file(path)
        is_ours = isinstance(content, Mapping) and CHECKPOINT_SECTION in content
        return _checkpoint(path, content) if is_ours else None
    except UserError as error:
        raise UserError(f"model.pretrained: {error}") from error


def _checkpoint(path: Path, content: Any) -> Checkpoint:
    try:
        section = content[CHECKPOINT_SECTION]
        if section["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {section['format_version']}, but this fusedet reads "
                f"up to {FORMAT_VERSION}. Upgrade fusedet."
            )
        upgrade(section)
        weights = checkpoint_weights(content)
        keys = ("config", "classes", "data_digest", "metrics", "finished_epochs")
        entries = {key: section[key] for key in keys}
        ids, steps = section.get("category_ids", {}), content.get("global_step", 0)
        entries["split_history"] = unpacked_history(section.get("split_history", {}))
        return Checkpoint(path, **entries, weights=weights, category_ids=ids, finished_steps=steps)
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        raise UserError(
            f"{path} is not a fusedet checkpoint. Use a run's checkpoints/best.ckpt."
        ) from error


def packed_history(history: Mapping[str, str]) -> dict[str, str]:
    """`split_history` as it is stored: one text for each split."""
    splits = sorted(set(history.values()))
    return {split: " ".join(key for key in history if history[key] == split) for split in splits}


def unpacked_history(stored: Mapping[str, str]) -> dict[str, str]:
    return {key: split for split, keys in stored.items() for key in keys.split()}


def restore_model(stored: Checkpoint, config: Mapping[str, Any], size: Size) -> nn.Module:
    """The checkpoint's model under `config`, for images of `size`, in evaluation mode."""
    # The layers and the anchors' shapes are those of the size that it was trained at.
    with torch.random.fork_rng(devices=[]):  # Building draws weights from the caller's generator.
        model = build_model(config, stored.classes, stored.image_size)
    stored.load_into(model)
    if size != stored.image_size and not takes_size(model, size):
        raise UserError(
            f"data.image_size={list(size)} is too small for the layers of a model that was "
            f"trained at {list(stored.image_size)}, or its backbone takes no other size. Change it."
        )
    log.info("Model: %s from %s, at %dx%d px.", config["name"], stored.path, *size)
    return model.eval()
