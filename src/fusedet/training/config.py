"""The keys of a run, checked. configs/ holds their defaults and docs/configs.md explains them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from fusedet.data.augmentation import Augmentation
from fusedet.data.folder import Format, SplitFiles
from fusedet.data.framing import Framing, Resize
from fusedet.data.records import SPLITS
from fusedet.data.selection import Selection
from fusedet.data.shapes import Shapes
from fusedet.detection.structures import Size
from fusedet.errors import config_section
from fusedet.ops.switch import Backend
from fusedet.settings import Fraction, NonNegative, Positive, Settings

CONFIGS = "fusedet.configs"
MIN_IMAGE_SIDE = 64

Checked = TypeVar("Checked", bound=Settings)


def _as_size(value: Any) -> Any:
    sides = list(value) if isinstance(value, list | tuple) else [value, value]
    if len(sides) != 2 or not all(isinstance(s, int) and s >= MIN_IMAGE_SIDE for s in sides):
        raise ValueError(f"it must be a number or [height, width], of at least {MIN_IMAGE_SIDE}")
    return sides


def _none_for_auto(value: Any) -> Any:
    return None if value == "auto" else value


class DataConfig(Selection):
    kind: Literal["folder", "shapes", "coco", "voc"]
    root: str | None = None
    format: Format = "auto"
    train: SplitFiles = SplitFiles()
    val: SplitFiles = SplitFiles()
    test: SplitFiles = SplitFiles()
    shapes: Shapes = Shapes()
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    image_size: Annotated[Size, BeforeValidator(_as_size)]
    resize: Resize = "stretch"
    batch_size: PositiveInt
    workers: Annotated[NonNegativeInt | None, BeforeValidator(_none_for_auto)] = None
    cache_gb: NonNegative = 2.0
    decode: Literal["auto", "device", "workers"] = "auto"
    augment: Augmentation = Augmentation()

    @model_validator(mode="after")
    def _check_root(self) -> Self:
        if self.kind == "shapes" and self.root is not None:
            raise ValueError("data.root is set, but data=shapes is generated. Add data=folder")
        if self.kind != "shapes" and not self.root:
            raise ValueError(f"data={self.kind} needs the data set's folder. Add data.root=PATH")
        if self.named_splits and self.kind != "folder":
            raise ValueError(
                f"data={self.kind} has its own splits. To name others, use data=folder"
            )
        return self

    @property
    def named_splits(self) -> dict[str, SplitFiles]:
        return {split: files for split in SPLITS if (files := getattr(self, split)) != SplitFiles()}

    @property
    def training_size(self) -> Size:
        return self.augment.patch_size(self.image_size)

    @property
    def framing(self) -> Framing:
        return Framing(self.image_size, self.resize)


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


class TrainConfig(Settings):
    model: dict[str, Any]
    data: DataConfig
    optim: OptimConfig
    trainer: TrainerConfig
    ops: Backend
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    run_dir: str | None
    resume: str | None
    patience: PositiveInt | None
    cuda_graph: bool = True


class EvalConfig(Settings):
    ckpt: str | None
    predictions: str | None = None
    annotations: str | None = None
    split: Literal["val", "test", "train"]
    voc07: bool = False
    ops: Backend
    run_dir: str | None
    trainer: TrainerConfig

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        files = (self.predictions, self.annotations)
        if any(files) if self.ckpt else not all(files):
            raise ValueError("give either ckpt=PATH, or predictions=FILE and annotations=FILE")
        return self


def checked(settings: type[Checked], values: Mapping[str, Any], key: str = "") -> Checked:
    with config_section(key):
        return settings(**values)


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a nested config, with values replaced by their dotted keys."""
    result = dict(config)
    for key, value in overrides.items():
        head, _, rest = key.partition(".")
        result[head] = with_overrides(result.get(head) or {}, {rest: value}) if rest else value
    return result
