"""Answering a mistaken key or value with the right one: Hydra's errors, and others' spellings."""

import difflib
import functools
import os
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException

from fusedet.config.hydra_calls import OWN_OPTION, compose, dotted_items
from fusedet.config.schema import CONFIGS
from fusedet.errors import UserError

# The groups that need a plugin, with the extra that brings it.
EXTRAS = {"search": "search", "launcher": "slurm"}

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
TRAINING_VERBS = ("train", "check-data", "ab")


def explain(error: Exception, verb: str, arguments: Sequence[str]) -> str:
    """The message for an error in composing a verb's config from these overrides."""
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, yaml.YAMLError):
        return f"A config is not valid YAML: {' '.join(str(error).split())}. Correct it."
    if isinstance(error, OverrideParseException):
        return (
            f"{error.override} is no valid override. Write key=value, and quote a value with "
            "special characters twice: key=\"'a b'\"."
        )
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if group in ("hydra/sweeper", "hydra/launcher"):
            extra = EXTRAS["search" if "sweeper" in group else "launcher"]
            return f"Hydra's plugin {option} is not installed. Run: pip install '.[{extra}]'"
        options = ", ".join(name for name in error.options if not OWN_OPTION.fullmatch(name))
        other = {"data": ", or give a folder's path", "model": ", or give a YAML file"}
        return f"{group}={option} does not exist. Choose from: {options}{other.get(group, '')}."
    if unknown := re.match(r"Could not override '([^']+)'", first_line):
        known = known_keys(verb, arguments)
        close = [key for key in known if key.endswith(f".{unknown[1]}")]
        close += [key for key in known if unknown[1].endswith(f".{key}")]
        close += difflib.get_close_matches(unknown[1], known, n=1)
        hint = f"Did you mean {close[0]}? " if close else ""
        if unknown[1].startswith("trainer."):
            hint += f"Another argument of Lightning's Trainer needs a plus: +{unknown[1]}=VALUE. "
        return f"There is no key {unknown[1]}. {hint}--help lists the keys."
    if first_line.startswith("Ambiguous value"):
        return f"{first_line}. Add -m to sweep over the values, or put a list in [brackets]."
    return f"{first_line} (--help lists the keys.)"


def known_keys(verb: str, arguments: Sequence[str] = ()) -> list[str]:
    """The keys of the config with the groups that the user chose."""
    groups = [
        a
        for a in arguments
        if re.fullmatch(r"(model(/\w+)?|data|optim|trainer|experiment)=[\w-]+", a)
    ]
    try:
        config, _ = compose(verb, groups)
    except HydraException:
        config, _ = compose(verb, [])
    return [key for key, _ in dotted_items(config)]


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


@functools.cache
def _default_keys(verb: str) -> list[str]:
    return known_keys(verb)


def _device(meant: str, key: str, value: str) -> str:
    numbers = re.findall(r"\d+", value)
    if meant == "device":
        return f"device=cuda:{numbers[0]}" if numbers else f"device={value}"
    if not numbers:
        return f"trainer.accelerator={value}"
    devices = value if key in ("devices", "gpus") else f"[{','.join(numbers)}]"
    return f"trainer.accelerator=cuda 'trainer.devices={devices}'"
