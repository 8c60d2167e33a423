"""Answering other trainers' keys, and near misses of ours, with the right spelling."""

import functools
import os
import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from fusedet.commands.hydra_errors import known_keys
from fusedet.errors import UserError
from fusedet.training.config import CONFIGS

# Of the keys on the right, the first that a verb has is meant.
_MEANT = {
    "epochs epoch max_epochs num_epochs": "trainer.max_epochs",
    "lr lr0 learning_rate": "optim.lr",
    "batch batch_size batchsize bs": "data.batch_size",
    "imgsz img img_size image_size size": "data.image_size",
    "conf confidence conf_thres threshold": "score_threshold model.postprocess.score_threshold",
    "iou iou_thres nms_iou": "model.postprocess.nms_iou",
    "max_det": "model.postprocess.max_detections",
    "device devices gpus accelerator": "device trainer.accelerator",
    "workers num_workers": "data.workers",
    "weights pretrained checkpoint": "model.pretrained ckpt",
    "freeze": "model.backbone.frozen_stages",
    "optimizer": "optim",
    "name project output out save_dir": "run_dir",
}
_CANDIDATES = {word: keys.split() for words, keys in _MEANT.items() for word in words.split()}
_default_keys = functools.cache(known_keys)
TRAINING_VERBS = ("train", "check-data", "ab")


def check_spellings(verb: str, settings: Mapping[str, Any]) -> None:
    """Raises for a key or a value that is known to mean another. `settings` are as typed."""
    for key, value in settings.items():
        if meant := _meant(verb, key, value):
            raise UserError(meant)
    if str(resume := settings.get("resume")).lower() in ("true", "false"):
        folder = settings.get("run_dir") or "runs/NAME"
        raise UserError(
            f"resume={resume}: it takes the folder of the run to continue. Write resume={folder}, "
            "or leave it out for a new run."
        )


def _meant(verb: str, key: str, value: Any) -> str | None:
    if key in _CANDIDATES and key not in (known := _default_keys(verb)):
        meant = next((name for name in _CANDIDATES[key] if name in known), None)
        if meant is None:
            return f"There is no key {key}, and {verb} has no such setting. --help lists the keys."
        if meant.endswith(("accelerator", "device")):
            return f"There is no key {key}. Write {_device(meant, key, str(value))}."
        return f"There is no key {key}. Write {meant}={value}."
    if key == "model" and isinstance(value, str | os.PathLike):
        path = Path(value).expanduser()
        if verb not in TRAINING_VERBS:
            return f"{verb} takes the model from its checkpoint. Write ckpt=RUN, or ckpt=FILE."
        if path.suffix in (".ckpt", ".pt", ".pth") or (path / "checkpoints").is_dir():
            return f"model names an architecture. To fine-tune, write model.pretrained={value}."
    group = f"model/{re.sub(r'^model[.]', '', key)}"
    is_option = isinstance(value, str) and re.fullmatch(r"(?!null$)\w+", value)
    if is_option and key.isascii() and (resources.files(CONFIGS) / group).is_dir():
        return f"{key}={value}: a part is chosen with a slash. Write {group}={value}."
    return None


def _device(meant: str, key: str, value: str) -> str:
    numbers = re.findall(r"\d+", value)
    if meant == "device":
        return f"device=cuda:{numbers[0]}" if numbers else f"device={value}"
    if not numbers:
        return f"trainer.accelerator={value}"
    devices = value if key in ("devices", "gpus") else f"[{','.join(numbers)}]"
    return f"trainer.accelerator=cuda 'trainer.devices={devices}'"
