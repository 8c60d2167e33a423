"""Fitting a recipe's size, augmentation and length to the data, and warning where they clash."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fusedet.config.schema import RunConfig
from fusedet.data import DetectionData, Record
from fusedet.data.config import DataConfig
from fusedet.data.loading.large_images import (
    SMALL_SIDE,
    best_tile,
    share_larger_than_tiles,
    share_shrunk_away,
    views_per_epoch,
)
from fusedet.data.survey import look_alikes, sample_boxes, share_cut
from fusedet.detection.structures import Size
from fusedet.errors import printable
from fusedet.settings import value_at

log = logging.getLogger(__name__)

_KEYS = (
    "data.image_size",
    "data.batch_size",
    "data.augment.patch",
    "data.augment.mosaic",
    "data.augment.scale",
    "data.augment.flip",
    "data.augment.hue",
    "model.neck.first_stride",
    "model.neck.max_levels",
    "model.loss.min_side",
    "trainer.max_epochs",
)
_SHOWN_IF_CHOSEN = ("data.batch_size", "model.")
_BY_NAME = {key.rpartition(".")[2]: key for key in _KEYS}

# A recipe's values are those for this many images, whose small objects span this share of a side.
_USUAL_IMAGES, _USUAL_SMALL_SIDE = 448, 0.025
_SMALL_PERCENTILE = 10
_SIZE_FACTORS, _MAX_ENLARGING, _SIZE_MULTIPLE = (0.7, 2.0), 1.25, 32
_LEAST_ASPECT, _MAX_ASPECT = 1.5, 4.0
_LENGTH_FACTORS = (0.12, 2.0)
# Each is gentler to large objects than the one before.
_GENTLER: tuple[dict[str, Any], ...] = (
    {},
    {"patch": 0.7, "mosaic": 0.5, "scale": (0.7, 1.5)},
    {"patch": 1.0, "mosaic": 0.5, "scale": (0.6, 1.4)},
    {"patch": 1.0, "mosaic": 0.2, "scale": (0.6, 1.2)},
    {"patch": 1.0, "mosaic": 0.0, "scale": (0.6, 1.1)},
)
_TOLERATED_CUT, _WORRYING_CUT = 0.35, 0.5
_TOLERATED_SHRUNK, _TOLERATED_LARGER = 0.2, 0.05
# A finer level for tiny boxes, and thin ones widened to about one cell.
_FOR_TINY, _FOR_THIN = {"first_stride": 4, "max_levels": 4}, {"min_side": 0.25}
_TINY_SIDE, _MANY = 12, 0.3
_LARGE_INPUT = 512 * 512
_HARMLESS = {"flip": 0.0, "vertical_flip": 0.0, "hue": 0.01}
_MAX_NAMED_GROUPS = 3


def follow_data(
    config: RunConfig, auto: Collection[str], data: DetectionData, fine_tunes: bool = False
) -> RunConfig:
    """The config with those of its keys that are marked `auto` chosen for the training set."""
    free, records = {key for key in _KEYS if key in auto}, data.splits["train"]
    if config.model.get("assigner"):  # It replaces the loss's own.
        free.discard(_BY_NAME["min_side"])
    # The two go together, and a run's weights and fitted anchors are for the levels that it had.
    levels = {_BY_NAME[name] for name in _FOR_TINY}
    if fine_tunes or value_at(config, "model.anchors.fitted") or not levels <= free:
        free -= levels
    chosen: dict[str, Any] = {}

    def choose(**wanted: Any) -> RunConfig:
        chosen.update({k: v for name, v in wanted.items() if (k := _BY_NAME.get(name)) in free})
        return config.replaced(chosen)

    usual = config.data.image_size
    whole_size = _image_size(records, math.prod(usual) ** 0.5)
    framing = choose(image_size=whole_size).data.framing
    if config.data.tile is None and share_shrunk_away(records, framing) > _TOLERATED_SHRUNK:
        chosen["data.tile"] = True
    if choose().data.tile:  # Objects keep their pixels, so no larger input is needed.
        framing = choose(image_size=usual).data.framing
        is_free = config.data.tile_size is None and not fine_tunes
        if is_free and share_larger_than_tiles(records, framing) > _TOLERATED_LARGER:
            if tile := best_tile(records, framing):
                chosen["data.tile_size"] = tile
            elif chosen.pop("data.tile", None):
                choose(image_size=whole_size)
    for gentler in _GENTLER:
        if _share_cut_unaimed(records, choose(**gentler).data) <= _TOLERATED_CUT:
            break
    if (padded := _padded_levels(config.model["neck"])) and choose().data.augment.patch < 1:
        choose(**{"max_levels": padded} if levels <= free else {"patch": 1.0})
    choose(**{key: _HARMLESS[key] for key in look_alikes(data.classes)})
    if _fills_memory(choose(**_model_settings(records, choose().data))):
        choose(batch_size=math.ceil(config.data.batch_size / 2))
    views = sum(views_per_epoch(data.training_records, choose().data.framing))
    factor = np.clip(math.sqrt(_USUAL_IMAGES / views), *_LENGTH_FACTORS)
    result = choose(max_epochs=max(1, round(factor * config.trainer.max_epochs)))
    always_shown = (key for key in _KEYS if key in free and not key.startswith(_SHOWN_IF_CHOSEN))
    if keys := dict.fromkeys([*always_shown, *chosen]):
        values = result.model_dump(mode="json")
        settings = (f"{key}={value_at(values, key)}".replace(" ", "") for key in keys)
        log.info("Chosen for %d images and their boxes: %s", len(records), " ".join(settings))
    return result


def warn_of_clashes(config: DataConfig, data: DetectionData) -> None:
    """Warns of settings that shrink objects away, cut most of them, or confuse two classes."""
    _report_tiles(config, data.splits["train"])
    if (cut := _share_cut_unaimed(data.splits["train"], config)) > _WORRYING_CUT:
        harm = (
            f"cuts or shrinks {cut:.0%} of the objects, so the model seldom sees them as they are"
            if config.augment.whole_objects
            else f"cuts {cut:.0%} of the objects, so the model learns to box their parts"
        )
        cure = "Raise data.augment.patch, or lower data.augment.mosaic, scale or crop."
        log.warning("Warning: augmentation %s. %s", harm, cure)
    for key, groups in look_alikes(data.classes).items():
        names = printable("; ".join(", ".join(group) for group in groups[:_MAX_NAMED_GROUPS]))
        setting, harmless = f"data.augment.{key}", _HARMLESS[key]
        if (value := getattr(config.augment, key)) > harmless:
            cure = f"Set {setting}={harmless}."
            log.warning(
                "Warning: %s=%s can confuse the classes %s. %s", setting, value, names, cure
            )
        elif key != "vertical_flip":  # which is off unless it is asked for
            log.info("  More of %s could confuse the classes %s.", setting, names)


def _padded_levels(neck: Mapping[str, Any]) -> int | None:
    """The levels before the first unpadded layer of SSD's neck, which a patch is too small for."""
    if not str(neck.get("_target_")).endswith(".ExtraLayers"):
        return None
    paddings = [layer.get("padding") for layer in neck["layers"]][: neck.get("max_levels", 6) - 1]
    return 1 + paddings.index(0) if 0 in paddings else None


def _model_settings(records: Sequence[Record], config: DataConfig) -> dict[str, Any]:
    """What the model needs where many boxes are tiny or thin, in the network's pixels."""
    boxes = sample_boxes(records, config.framing).numpy()
    short, long = np.sort(boxes[:, 2:] - boxes[:, :2]).T
    tiny, thin = (few.sum() > _MANY * len(boxes) for few in (long < _TINY_SIDE, short < SMALL_SIDE))
    return (_FOR_TINY if tiny else {}) | (_FOR_THIN if thin else {})


def _fills_memory(config: RunConfig) -> bool:
    """Whether a large input has the finer level, which doubles a step's memory."""
    is_fine = value_at(config, "model.neck.first_stride") == _FOR_TINY["first_stride"]
    return is_fine and math.prod(config.data.image_size) > _LARGE_INPUT


def _share_cut_unaimed(records: Sequence[Record], config: DataConfig) -> float:
    """`whole_objects` shrinks large objects to fit, but they have to be learned at their size."""
    unaimed = config.augment.model_copy(update={"whole_objects": False})
    return share_cut(records, config.framing, unaimed)


def _report_tiles(config: DataConfig, records: Sequence[Record]) -> None:
    lost = share_shrunk_away(records, config.framing)
    shrunk = "Shrinking the images to {}x{} px leaves {:.0%} of the objects under {} px.".format(
        *config.image_size, lost, SMALL_SIDE
    )
    if config.tile:
        log.info(
            "%sTraining crops tiles of %dx%d px, %d in an epoch, and validation runs on tiles.",
            f"{shrunk} " * (lost > _TOLERATED_SHRUNK),
            *(config.tile_size or config.image_size),
            sum(views_per_epoch(records, config.framing)),
        )
        if (larger := share_larger_than_tiles(records, config.framing)) > _TOLERATED_LARGER:
            log.warning(
                "Warning: %.0f%% of the objects are larger than a tile, and are only seen in "
                "parts. If they matter, raise data.tile_size.",
                100 * larger,
            )
    elif lost > _TOLERATED_SHRUNK:
        log.warning("Warning: %s Set data.tile=true to train on tiles at full resolution.", shrunk)


def _image_size(records: Sequence[Record], usual_side: float) -> Size:
    """Larger for small objects, as far as the images have the pixels, and smaller for large."""
    shapes = np.array([(record.height, record.width) for record in records])
    low, aspect, high = np.percentile(shapes[:, 1] / shapes[:, 0], [10, 50, 90])
    if low < _LEAST_ASPECT and high > 1 / _LEAST_ASPECT:  # unless nearly all are long one way
        aspect = 1
    stretch = np.clip(aspect, 1 / _MAX_ASPECT, _MAX_ASPECT) ** np.array([-0.5, 0.5])
    boxes = np.concatenate([record.training_objects()[0] for record in records])
    thickness = ((boxes[:, 2:] - boxes[:, :2]) * stretch[::-1]).min(axis=1)
    small = np.percentile(thickness, _SMALL_PERCENTILE) if len(boxes) else _USUAL_SMALL_SIDE
    factor = np.clip(math.sqrt(_USUAL_SMALL_SIDE / small), *_SIZE_FACTORS)
    side = min(usual_side * factor, _MAX_ENLARGING * np.median(shapes.prod(axis=1)) ** 0.5)
    height, width = (max(2, round(s / _SIZE_MULTIPLE)) * _SIZE_MULTIPLE for s in side * stretch)
    return height, width
