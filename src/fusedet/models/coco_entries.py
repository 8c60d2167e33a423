"""The zoo entries that detect COCO's classes with no training, described as checkpoints."""

import logging
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from fusedet.checkpoints.migrations import FORMAT_VERSION
from fusedet.checkpoints.reader import CHECKPOINT_SECTION, Checkpoint, checkpoint_from
from fusedet.errors import UserError
from fusedet.models.torchvision_weights import DETECTORS
from fusedet.settings import with_overrides

log = logging.getLogger(__name__)

# How torchvision resizes images. An exported file has one size, so RetinaNet's letterboxes.
_INPUTS: dict[str, dict[str, Any]] = {
    "ssd_resnet_coco": {
        "data": {"image_size": 800, "resize": "letterbox", "batch_size": 2},
        "side_limits": (800, 1333),
    },
    "ssdlite_coco": {"data": {"image_size": 320, "resize": "stretch", "batch_size": 8}},
}
_NO_DATA = {"kind": "folder", "root": None, "val_fraction": 0.2}


def coco_checkpoint(path: Path) -> Checkpoint | None:
    """The entry that `path` names, with its published weights. A file or folder goes before it."""
    if (name := str(path)) not in _INPUTS or path.exists():
        return None
    model = entry_config(name)
    detector = DETECTORS[model["backbone"]["imagenet_weights"]]
    tensors, category_ids = detector.converted(detector.state_dict())
    if not category_ids:
        raise UserError(
            f"{detector.cached_file} has other classes than COCO's. Remove it, so that it is "
            "downloaded again."
        )
    record = detector.record(detector.name)
    log.info("Weights: %s (licence: %s).", record.source, record.licence)
    model["weights"] = record.model_dump(mode="json")
    config = _INPUTS[name] | {"model": model, "data": _NO_DATA | _INPUTS[name]["data"]}
    section = {"format_version": FORMAT_VERSION, "config": config, "finished_epochs": 0}
    section |= {"classes": list(category_ids), "category_ids": category_ids, "metrics": {}}
    section |= {"data_digest": "", "split": {"images": {}, "labels": {}}}
    state = {f"model.{key}": tensor for key, tensor in tensors.items()}
    return checkpoint_from(path, {CHECKPOINT_SECTION: section, "state_dict": state})


def entry_config(name: str) -> dict[str, Any]:
    """The keys under `model` of an entry that inherits from no other.

    Loading a model imports no Hydra, so this joins the entry's file with its parts' by itself.
    """
    config = _read(name)
    for default in config.pop("defaults"):
        for part, option in default.items() if isinstance(default, dict) else ():
            if option and part != "optional recipe":
                config[part] = with_overrides(_read(f"{part}/{option}"), config.get(part, {}))
    return config


def _read(name: str) -> dict[str, Any]:
    package: Any = find_spec("fusedet.configs")  # Importing it would import OmegaConf.
    text = (Path(package.origin).parent / "model" / f"{name}.yaml").read_text(encoding="utf-8")
    return dict(yaml.safe_load(re.sub(r"\$\{auto:(.*?)\}", r"\1", text)))
