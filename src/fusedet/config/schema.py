"""The keys of a run, checked. configs/ holds their defaults and docs/configs.md explains them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from fusedet.data.config import DataConfig
from fusedet.errors import UserError
from fusedet.ops.switch import Backend
from fusedet.settings import (
    Fraction,
    NonNegative,
    Positive,
    Settings,
    with_overrides,
)

CONFIGS = "fusedet.configs"


_AUTOCAST_DTYPES = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_SHORT_PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}


def autocast_dtype(precision: object) -> torch.dtype | None:
    """The dtype that `trainer.precision` computes in, or None for float32 throughout."""
    name = _SHORT_PRECISIONS.get(str(precision), str(precision))
    if name not in _AUTOCAST_DTYPES:
        raise UserError(
            f"trainer.precision={precision} is not supported, because boxes need float32. "
            f"Use auto, {', '.join(_AUTOCAST_DTYPES)}."
        )
    return _AUTOCAST_DTYPES[name]


class OptimConfig(Settings):
    name: Literal["adamw", "sgd"]
    lr: Positive
    reference_batch_size: PositiveInt
    lr_scaling: Literal["sqrt", "linear", "none"]
    momentum: Annotated[float, Field(ge=0, lt=1)]
    weight_decay: NonNegative
    decay_norms_and_biases: bool
    warmup_steps: NonNegativeInt
    schedule: Literal["cosine", "step"]
    milestones: tuple[Fraction, ...]
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    backbone_lr_factor: Positive = 1.0
    muon: bool = False


class TrainerConfig(Settings):
    """The Trainer's arguments that it checks late or not at all. The others pass through."""

    model_config = ConfigDict(extra="allow")

    max_epochs: PositiveInt = 1
    max_steps: Annotated[int, Field(ge=-1)] = -1
    accumulate_grad_batches: PositiveInt = 1
    check_val_every_n_epoch: PositiveInt = 1
    log_every_n_steps: PositiveInt = 10
    gradient_clip_val: NonNegative | None = None
    enable_progress_bar: bool = True
    sync_batchnorm: bool = False


class RunConfig(Settings):
    """The settings of a training, as `resolve` gives them."""

    model: dict[str, Any]
    """Each part checks its own keys as it is built."""
    data: DataConfig
    optim: OptimConfig
    trainer: TrainerConfig
    ops: Backend = "auto"
    cuda_graph: bool = True
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    run_dir: str | None = None
    resume: str | None = None
    teacher: str | None = None
    teacher_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    follow_data: bool = False
    folds: Annotated[int, Field(ge=2)] | None = None
    patience: PositiveInt | None = None
    logger: dict[str, Any] | None = None

    def stored(self, findings: Mapping[str, Any]) -> dict[str, Any]:
        """The plain values for a run's files, with paths that hold from any folder.

        `findings` are what the run has settled since, by dotted keys: its anchors, say.
        """
        paths = {"data.root": self.data.absolute_root}
        if self.teacher:
            paths["teacher"] = str(Path(self.teacher).expanduser().absolute())
        if folder := self.data.unlabelled_folder:
            paths["data.unlabelled"] = str(folder)
        values = self.model_dump(mode="json", exclude_unset=True)
        values["data"]["workers"] = "auto" if self.data.workers is None else self.data.workers
        return with_overrides(values, {**paths, **findings})


class EvalConfig(Settings):
    ckpt: str | list[str] | None
    predictions: str | None = None
    annotations: str | None = None
    split: Literal["val", "test", "train"]
    tile: bool | None = None
    tta: bool = False
    voc07: bool = False
    score_threshold: Fraction | None = None
    max_dets: PositiveInt | None = None
    ops: Backend
    run_dir: str | None
    trainer: TrainerConfig

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        files = (self.predictions, self.annotations)
        if any(files) if self.ckpt else not all(files):
            raise ValueError("give either ckpt=PATH, or predictions=FILE and annotations=FILE")
        if isinstance(self.ckpt, list) and len(self.ckpt) != 2:
            raise ValueError("ckpt takes one model, or two to compare as [A,B]")
        if (self.tile or self.tta) and not self.ckpt:
            key = "tile" if self.tile else "tta"
            raise ValueError(f"{key}=true needs a model to run. Remove it, or give ckpt=PATH")
        return self
