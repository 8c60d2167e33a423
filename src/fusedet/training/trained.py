"""A checkpoint as `predict` and `export` open it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fusedet.data import DetectionData
from fusedet.deploy import Predictor
from fusedet.errors import UserError
from fusedet.models.build import task_of
from fusedet.models.stored import Stored, read_checkpoint, stored_model
from fusedet.training.config import DataConfig, checked, with_overrides
from fusedet.training.reading import load_data

_CHANGEABLE = ("data.", "model.postprocess.")


class Trained(NamedTuple):
    stored: Stored
    data_config: DataConfig
    predictor: Predictor

    def read_split(self, split: str) -> DetectionData:
        kind = task_of(self.stored.config["model"])
        return load_data(self.data_config, [split], kind, trained_on=self.stored)


def check_changeable(overrides: Mapping[str, Any]) -> None:
    for key in overrides:
        if not key.startswith(_CHANGEABLE):
            raise UserError(
                f"{key} is fixed by the checkpoint. Only data.* and model.postprocess.* can change."
            )


def open_checkpoint(ckpt: str | None, overrides: Mapping[str, Any], device: str) -> Trained:
    """`overrides` has dotted keys of the stored config."""
    if not ckpt:
        raise UserError("ckpt is missing. Give ckpt=PATH: a checkpoint, or a run's folder.")
    check_changeable(overrides)
    stored = read_checkpoint(Path(ckpt).expanduser())
    values = with_overrides(stored.config, overrides)
    data_config = checked(DataConfig, values["data"], "data")
    model = stored_model(stored, values["model"], data_config.image_size)
    predictor = Predictor(model, stored.classes, data_config.framing, device)
    return Trained(stored, data_config, predictor)
