"""Opening the trained model that `ckpt` names, for `eval`, `predict` and `export`."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fusedet.data import DetectionData
from fusedet.data.config import DataConfig
from fusedet.data.reading.dataset import load_data
from fusedet.deploy import Predictor
from fusedet.deploy.exported_model import format_of, root_digest
from fusedet.deploy.predictor import read_model
from fusedet.detection import Postprocess
from fusedet.detection.caps import CAP_KEYS, raise_caps
from fusedet.errors import UserError
from fusedet.models.weights.checkpoint import Checkpoint, restore_model
from fusedet.settings import checked, with_overrides

log = logging.getLogger(__name__)

_CHANGEABLE = ("data.", "model.postprocess.")
_NO_DATA = "(none)"


class LoadedModel(NamedTuple):
    """A checkpoint or an exported file, with the command's overrides applied."""

    stored: Checkpoint
    data_config: DataConfig
    predictor: Predictor
    fixed_keys: Collection[str] = ()
    """The dotted keys that may not follow the data."""

    def read_split(self, split: str) -> DetectionData:
        """Reads the data, and raises the model's caps on detections if that split needs more."""
        if self.data_config.root == _NO_DATA:
            raise UserError(f"{self.stored.path} names no data. Add data=folder data.root=PATH.")
        model = self.predictor.model
        data = load_data(self.data_config, [split], model.task, trained_on=self.stored)
        raise_caps(model, [record.truth for record in data.splits[split]], self.fixed_keys)
        return data


def check_changeable(overrides: Mapping[str, Any]) -> None:
    for key in overrides:
        if not key.startswith(_CHANGEABLE):
            raise UserError(
                f"{key} is fixed by the checkpoint. Only data.* and model.postprocess.* can change."
            )


def open_checkpoint(
    ckpt: str | None, overrides: Mapping[str, Any], device: torch.device | str
) -> LoadedModel:
    """Loads a checkpoint or an exported file, with `overrides` by dotted keys of its config."""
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
    if model is not None and values["data"]["kind"] != "shapes":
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
    predictor = Predictor(model, stored.classes, data_config.framing, device)
    nms_is_inside = format_of(stored.path) and model.metadata.get("nms")
    return LoadedModel(stored, data_config, predictor, CAP_KEYS if nms_is_inside else [*overrides])
