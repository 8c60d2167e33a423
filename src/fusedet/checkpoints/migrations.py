"""Bringing what an earlier release has stored up to the current format, in memory."""

import re
from collections.abc import Callable
from typing import Any

import torch

from fusedet.data.records import DIGEST_LENGTH

Section = dict[str, Any]
"""A checkpoint's entry `fusedet`."""

_DISTANCE_CODER = "fusedet.detection.DistanceBoxCoder"
_OWN_CLASS = re.compile(r"(fusedet\.(?:models|detection))\.(?:[a-z_.]+\.)?([A-Z]\w*)")


def _from_version_1(section: Section) -> None:
    model = section["config"]["model"]
    # Version 1 knew only ImageNet's normalisation, and kept no licence.
    source = model.get("pretrained") or None
    if source is True:
        source = model["backbone"].get("imagenet_weights")
    model["weights"] = {"source": source, "licence": None, "mean": None, "std": None}
    if model.get("task", "detect") == "detect":  # Its anchors went by a level's place in the list.
        model.setdefault("anchors", {})["first_stride"] = None


def _from_version_2(section: Section) -> None:
    config = migrated_config(section["config"])
    # The optimiser's groups went by the backbone, wherever its weights came from.
    config["model"].setdefault("weights", {})["parts"] = ["backbone"]
    if (coder := config["model"].get("coder") or {}).get("_target_") == _DISTANCE_CODER:
        coder["log_sides"] = False
    # Each deep image was scaled by itself, and alpha was dropped.
    config["data"]["pixel_range"] = "legacy"
    # It knew its images by name and size at best. `early_splits` works out what is missing.
    history = section.pop("split_history", {})
    images = {split: " ".join(f":{k}" for k in keys.split()) for split, keys in history.items()}
    section["split"] = {"images": images, "labels": {}}
    section["early_digest"] = section["data_digest"]
    section["data_digest"] = section["data_digest"][:DIGEST_LENGTH]


# Each takes the section of its version to the next one, in place.
_MIGRATIONS: dict[int, Callable[[Section], None]] = {1: _from_version_1, 2: _from_version_2}
FORMAT_VERSION = max(_MIGRATIONS) + 1


def migrate(section: Section) -> None:
    """Applies every migration that the section has not had."""
    for version in range(section["format_version"], FORMAT_VERSION):
        _MIGRATIONS[version](section)
        section["format_version"] = version + 1


def migrated_config(config: dict[str, Any]) -> dict[str, Any]:
    """Updates a run's config in place. It suits config.yaml too, which states no version."""
    for part in config["model"].values():
        # A part could be named by its module, and ResNet was called Backbone.
        if isinstance(part, dict) and (own := _OWN_CLASS.fullmatch(str(part.get("_target_")))):
            part["_target_"] = f"{own[1]}.{'ResNet' if own[2] == 'Backbone' else own[2]}"
    # Before a run stored the precision that it chose, `auto` was float32 on every CPU.
    if (trainer := config.get("trainer", {})).get("precision") == "auto" and (
        trainer.get("accelerator") == "cpu" or not torch.cuda.is_available()
    ):
        trainer["precision"] = "32-true"
    if config.get("follow_data"):  # It listed the recipe's values.
        config["follow_data"] = False
    return config


def migrated_argument(argument: str) -> str:
    """An argument of a stored run or sweep. The group `recipe` was also called `schedule`."""
    if re.fullmatch(r"~schedule=?|schedule=null", argument):
        return "recipe=none"
    return re.sub(r"^schedule=", "recipe=", argument)
