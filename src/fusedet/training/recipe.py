"""Fitting a recipe's size, augmentation and length to the data, and warning where they clash."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fusedet.data import DetectionData, Record
from fusedet.data.config import DataConfig
from fusedet.data.loading.cut_objects import share_cut
from fusedet.data.loading.large_images import SMALL_SIDE, share_shrunk_away, views_per_epoch
from fusedet.data.look_alikes import look_alikes
from fusedet.errors import UserError, printable
from fusedet.models.weights.checkpoint import pretrained_run
from fusedet.reports.anchors import sample_boxes
from fusedet.settings import checked, with_overrides

log = logging.getLogger(__name__)

KEYS = {
    "image_size": "data.image_size",
    "patch": "data.augment.patch",
    "mosaic": "data.augment.mosaic",
    "scale": "data.augment.scale",
    "flip": "data.augment.flip",
    "hue": "data.augment.hue",
    "min_side": "model.loss.min_side",
    "first_stride": "model.neck.first_stride",
    "max_levels": "model.neck.max_levels",
    "max_epochs": "trainer.max_epochs",
}
"""What `follow_data` can name."""

# A recipe's values are those for this many images, whose small objects span this share of a side.
_USUAL_IMAGES, _USUAL_SMALL_SIDE = 448, 0.025
_SMALL_PERCENTILE = 10
_SIZE_FACTORS, _MAX_ENLARGING, _SIZE_MULTIPLE = (0.7, 2.0), 1.25, 32
_LEAST_ASPECT, _MAX_ASPECT = 1.5, 4.0
_LENGTH_FACTORS = (0.12, 2.0)
# Each is gentler to large objects than the one before.
_GENTLER: tuple[dict[str, Any], ...] = (
    {},
    {"patch": 0.7, "mosaic": 0.5, "scale": [0.7, 1.5]},
    {"patch": 1.0, "mosaic": 0.5, "scale": [0.6, 1.4]},
    {"patch": 1.0, "mosaic": 0.2, "scale": [0.6, 1.2]},
    {"patch": 1.0, "mosaic": 0.0, "scale": [0.6, 1.1]},
)
_TOLERATED_CUT, _WORRYING_CUT = 0.35, 0.5
_TOLERATED_SHRUNK = 0.2
# A finer level for tiny boxes, and thin ones widened to about one cell.
_FOR_TINY, _FOR_THIN = {"first_stride": 4, "max_levels": 4}, {"min_side": 0.25}
_TINY_SIDE, _MANY = 12, 0.3
_HARMLESS = {"flip": 0.0, "vertical_flip": 0.0, "hue": 0.01}
_MAX_NAMED_GROUPS = 3


def follow_data(
    values: Mapping[str, Any], data: DetectionData, overridden: Collection[str] = ()
) -> dict[str, Any]:
    """A composed config with the keys of its `follow_data` chosen for the data, and that spent.

    A key stays if it is among the `overridden` dotted keys, or differs from the recipe's value.
    """
    if not (usual := values.get("follow_data")):
        return dict(values)
    if not (isinstance(usual, Mapping) and usual.keys() <= KEYS.keys()):
        raise UserError(
            f"follow_data={usual}: it must be false, or a recipe's values for some of "
            f"{', '.join(KEYS)}. Choose a model that has a recipe, such as ssd_resnet_plus."
        )
    free = _free_names(values, overridden)
    records, chosen = data.splits["train"], {}

    def choose(**wanted: Any) -> dict[str, Any]:
        chosen.update({KEYS[name]: wanted[name] for name in free if name in wanted})
        return with_overrides(values, chosen | {"follow_data": False})

    if "image_size" in free:
        choose(image_size=_image_size(records, math.prod(_data_config(values).image_size) ** 0.5))
    config = _data_config(choose())
    if config.tile is None and share_shrunk_away(records, config.framing) > _TOLERATED_SHRUNK:
        chosen["data.tile"] = True
    if _data_config(choose()).tile:  # Objects keep their pixels, so no larger input is needed.
        choose(image_size=usual.get("image_size"))
    for gentler in _GENTLER:
        config = _data_config(choose(**gentler))
        if _share_cut_unaimed(records, config) <= _TOLERATED_CUT:
            break
    choose(**{key: _HARMLESS[key] for key in look_alikes(data.classes)})
    choose(**_model_settings(records, config))
    views = sum(views_per_epoch(records, config.framing))
    factor = np.clip(math.sqrt(_USUAL_IMAGES / views), *_LENGTH_FACTORS)
    result = choose(max_epochs=max(1, round(factor * usual.get("max_epochs", 0))))
    always_shown = (KEYS[name] for name in free if name not in _FOR_TINY | _FOR_THIN)
    if keys := dict.fromkeys([*always_shown, *chosen]):
        settings = (f"{key}={_at(result, key)}".replace(" ", "") for key in keys)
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


def _free_names(values: Mapping[str, Any], overridden: Collection[str]) -> list[str]:
    """The names in `follow_data` that may change."""
    usual = values["follow_data"]
    kept = {n for n in usual if KEYS[n] in overridden or _at(values, KEYS[n]) != usual[n]}
    if _at(values, "model.assigner"):  # It replaces the loss's own.
        kept.add("min_side")
    # The two go together, and a run's weights and fitted anchors are for the levels that it had.
    fitted, source = _at(values, "model.anchors.fitted"), _at(values, "model.pretrained")
    if kept & _FOR_TINY.keys() or fitted or pretrained_run(source):
        kept.update(_FOR_TINY)
    return [name for name in usual if name not in kept]


def _model_settings(records: Sequence[Record], config: DataConfig) -> dict[str, Any]:
    """What the model needs where many boxes are tiny or thin, in the network's pixels."""
    boxes = sample_boxes(records, config.framing).numpy()
    short, long = np.sort(boxes[:, 2:] - boxes[:, :2]).T
    tiny, thin = (few.sum() > _MANY * len(boxes) for few in (long < _TINY_SIDE, short < SMALL_SIDE))
    return (_FOR_TINY if tiny else {}) | (_FOR_THIN if thin else {})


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
    elif lost > _TOLERATED_SHRUNK:
        log.warning("Warning: %s Set data.tile=true to train on tiles at full resolution.", shrunk)


def _image_size(records: Sequence[Record], usual_side: float) -> int | list[int]:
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
    return height if height == width else [height, width]


def _data_config(values: Mapping[str, Any]) -> DataConfig:
    return checked(DataConfig, values["data"] | {"batch_size": 1}, "data")


def _at(values: Any, key: str) -> Any:
    for name in key.split("."):
        values = values.get(name) if isinstance(values, Mapping) else None
    return values
