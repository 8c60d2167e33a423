"""The validated `data` section of a config. docs/data.md explains its keys."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveInt,
    model_validator,
)

from fusedet.data.loading.augmentation import Augmentation
from fusedet.data.loading.framing import Framing, Resize
from fusedet.data.reading.folder import SplitFiles
from fusedet.data.reading.selection import Selection
from fusedet.data.records import SPLITS
from fusedet.data.scaling import Range, Scaling
from fusedet.data.shapes import Shapes
from fusedet.detection.structures import Size
from fusedet.settings import NonNegative

MIN_IMAGE_SIDE = 64


def _as_size(value: Any) -> Any:
    sides = list(value) if isinstance(value, list | tuple) else [value, value]
    if len(sides) != 2 or not all(isinstance(s, int) and s >= MIN_IMAGE_SIDE for s in sides):
        raise ValueError(f"it must be a number or [height, width], of at least {MIN_IMAGE_SIDE}")
    return sides


def _as_written(size: Size) -> Any:
    return size[0] if size[0] == size[1] else list(size)


def _as_tile_size(value: Any) -> Any:
    return None if value is None else _as_size(value)


def _none_for_auto(value: Any) -> Any:
    return None if value == "auto" else value


def _as_pixel_range(value: Any) -> Any:
    if value in (None, "auto", "per_image", "legacy"):
        return _none_for_auto(value)
    ends = list(value) if isinstance(value, list | tuple) else []
    are_numbers = len(ends) == 2 and all(isinstance(end, int | float) for end in ends)
    if not (are_numbers and 0 < ends[1] - ends[0] < math.inf):
        raise ValueError("it must be [black, white] with the lower value first, per_image or null")
    return ends


def _as_bands(value: Any) -> Any:
    if value is None:
        return None
    bands = list(value) if isinstance(value, list | tuple) else [value]
    if len(bands) not in (1, 3) or not all(isinstance(b, int) and b >= 1 for b in bands):
        raise ValueError("it must be one band, or three as [red, green, blue], counting from 1")
    return bands


def _as_folders(value: Any) -> Any:
    if not all(isinstance(v, str | None) for v in (value if isinstance(value, list) else [value])):
        raise ValueError("it must be a folder's path, or several as [A,B]")
    return value[0] if isinstance(value, list) and len(value) == 1 else value


class DataConfig(Selection):
    kind: Literal["folder", "shapes", "coco", "voc"]
    root: Annotated[str | list[str] | None, BeforeValidator(_as_folders)] = None
    format: str = "auto"
    train: SplitFiles = SplitFiles()
    val: SplitFiles = SplitFiles()
    test: SplitFiles = SplitFiles()
    unlabelled: str | None = None
    shapes: Shapes = Shapes()
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    fold: tuple[PositiveInt, PositiveInt] | None = None
    """Which fold of how many is held out. `folds=K` sets it."""
    image_size: Annotated[Size, BeforeValidator(_as_size), PlainSerializer(_as_written)]
    resize: Resize = "stretch"
    tile: bool | None = None
    tile_size: Annotated[Size | None, BeforeValidator(_as_tile_size)] = None
    pixel_range: Annotated[
        Range | Literal["per_image", "legacy"] | None, BeforeValidator(_as_pixel_range)
    ] = None
    bands: Annotated[tuple[int, ...] | None, BeforeValidator(_as_bands)] = None
    batch_size: PositiveInt
    workers: Annotated[NonNegativeInt | None, BeforeValidator(_none_for_auto)] = None
    """None stands for `auto`."""
    cache_gb: NonNegative = 2.0
    decode: Literal["auto", "device", "workers"] = "auto"
    augment: Augmentation = Augmentation()

    @model_validator(mode="after")
    def _check_root(self) -> Self:
        if self.kind == "shapes" and self.root is not None:
            raise ValueError("data.root is set, but data=shapes is generated. Add data=folder")
        if self.kind != "shapes" and not self.root:
            raise ValueError(f"data={self.kind} needs the data set's folder. Add data.root=PATH")
        if self.kind != "folder" and isinstance(self.root, list):
            raise ValueError(f"data={self.kind} is one folder. To join several, use data=folder")
        if self.named_splits and self.kind != "folder":
            raise ValueError(
                f"data={self.kind} has its own splits. To name others, use data=folder"
            )
        return self

    @property
    def named_splits(self) -> dict[str, SplitFiles]:
        return {split: files for split in SPLITS if (files := getattr(self, split)) != SplitFiles()}

    @property
    def roots(self) -> list[Path]:
        given = [self.root] if isinstance(self.root, str) else self.root or []
        return [Path(root).expanduser().absolute() for root in given]

    @property
    def absolute_root(self) -> str | list[str] | None:
        roots = [str(root) for root in self.roots]
        return roots if len(roots) > 1 else next(iter(roots), None)

    @property
    def unlabelled_folder(self) -> Path | None:
        return Path(self.unlabelled).expanduser().absolute() if self.unlabelled else None

    @property
    def training_size(self) -> Size:
        return self.augment.patch_size(self.image_size)

    @property
    def framing(self) -> Framing:
        scaling = Scaling(self.pixel_range, self.bands)
        return Framing(self.image_size, self.resize, bool(self.tile), self.tile_size, scaling)
