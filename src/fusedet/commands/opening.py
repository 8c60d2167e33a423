"""Opening the trained model that `ckpt` names, for `eval`, `predict` and `export`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fusedet.checkpoints.reader import Checkpoint
from fusedet.data import DetectionData
from fusedet.data.config import DataConfig
from fusedet.data.dataset import load_data
from fusedet.data.scaling import range_text
from fusedet.deploy import Predictor
from fusedet.deploy.exported_model import root_digest
from fusedet.deploy.predictor import read_model
from fusedet.deploy.runtime import Precision
from fusedet.detection import Postprocess
from fusedet.errors import UserError
from fusedet.metrics.caps import CAP_KEYS, raise_caps
from fusedet.models.build import add_views, restore_model
from fusedet.settings import checked, with_overrides

log = logging.getLogger(__name__)

_CHANGEABLE = ("data.", "model.postprocess.")
_NO_DATA = "(none)"


class LoadedModel(NamedTuple):
    """A checkpoint or an exported file, with the command's overrides applied."""

    stored: Checkpoint
    data_config: DataConfig
    predictor: Predictor

    def read_split(self, split: str) -> DetectionData:
        """Reads the data, and raises the model's caps on detections if that split needs more."""
        return self.read_splits([split])

    def read_splits(self, splits: Sequence[str] | None) -> DetectionData:
        """`read_split` for several splits. None takes those that the data has."""
        if self.data_config.root == _NO_DATA:
            raise UserError(f"{self.stored.path} names no data. Add data=folder data.root=PATH.")
        model = self.predictor.model
        data = load_data(self.data_config, splits or [], model.task, scored=self.stored)
        truths = [record.truth for split in splits or data.splits for record in data.splits[split]]
        # A fixed cap holds for each tile, so an image's objects say nothing against it.
        if not (self.data_config.tile and self.predictor.fixed_caps):
            raise_caps(model, truths, self.predictor.fixed_caps)
        return data

    def check_classes(self, classes: Sequence[str], consequence: str = "they score 0") -> None:
        """Refuses data with none of the model's classes, and warns of those that it lacks."""
        stored = self.stored
        unknown = [name for name in classes if name not in stored.classes]
        if len(unknown) == len(classes):
            raise UserError(
                f"The data's classes {unknown} are not those of {stored.path}, {stored.classes}. "
                "Classes are matched by name: rename them, or use other data."
            )
        if unknown:
            log.warning("  The model does not know the classes %s, so %s.", unknown, consequence)


def check_changeable(overrides: Mapping[str, Any]) -> None:
    for key in overrides:
        if not key.startswith(_CHANGEABLE):
            raise UserError(
                f"{key} is fixed by the checkpoint. Only data.* and model.postprocess.* can change."
            )


def open_checkpoint(
    ckpt: str | None,
    overrides: Mapping[str, Any],
    device: torch.device | str,
    tile: bool | None = None,
    precision: Precision = "float32",
    tta: bool = False,
) -> LoadedModel:
    """Loads a checkpoint, a COCO entry or an exported file, with `overrides` by dotted keys.

    `tile` says whether it runs on tiles of large images. None does as training did.
    """
    if not ckpt:
        raise UserError("ckpt is missing. Give ckpt=PATH: a checkpoint, or a run's folder.")
    check_changeable(overrides)
    model, stored = read_model(Path(ckpt).expanduser())
    values = stored.config
    if "model.postprocess._target_" in overrides:  # Another class lacks the stored one's own keys.
        own = values["model"].get("postprocess", {})
        shared = {key: own[key] for key in Postprocess.model_fields if key in own}
        values = with_overrides(values, {"model.postprocess": shared})
    values = with_overrides(values, overrides)
    if tile is not None:
        values = with_overrides(values, {"data.tile": tile})
    names_no_data = stored.config["data"]["kind"] != "shapes" and not stored.config["data"]["root"]
    if names_no_data and values["data"]["kind"] != "shapes":
        values["data"] = values["data"] | {"root": values["data"]["root"] or _NO_DATA}
    data_config = checked(DataConfig, values["data"], "data")
    if model is None:
        model = restore_model(stored, values["model"], data_config.image_size)
    elif data_config.image_size != stored.image_size:
        raise UserError(
            f"data.image_size is fixed at {list(stored.image_size)} in {stored.path}. "
            "Export it again at the other size."
        )
    else:
        if root_digest(data_config.absolute_root) == model.metadata.get("data_root_digest"):
            stored.config["data"]["root"] = data_config.absolute_root
        model.set_postprocess(values["model"]["postprocess"])
        log.info("Model: %s, at %dx%d px.", stored.path, *stored.image_size)
    if tta:
        add_views(model, stored, data_config.image_size)
    is_framed = not overrides.keys().isdisjoint(("data.image_size", "data.resize"))
    side_limits = None if is_framed else stored.config.get("side_limits")
    if side_limits:
        log.info("  Unless it is exported, images keep their shape within %dx%d px.", *side_limits)
    settings = (data_config.framing, device, stored.score_threshold, side_limits)
    fixed = overrides.keys() & CAP_KEYS
    predictor = Predictor(model, stored.classes, *settings, precision=precision, fixed_caps=fixed)
    if isinstance(data_config.pixel_range, tuple):
        log.info("Deep images: data.pixel_range=%s.", range_text(data_config.pixel_range))
    if data_config.tile:
        log.info("Tiles: %dx%d px.", *(data_config.tile_size or data_config.image_size))
        if data_config.tile_size is None:
            log.info("  The model does not record its training images' size. Set data.tile_size.")
    elif overrides.get("data.tile_size") is not None:
        log.warning("Warning: data.tile_size has no effect without tiles. Add tile=true.")
    return LoadedModel(stored, data_config, predictor)
