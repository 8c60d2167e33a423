"""Options for Hydra's groups that come from elsewhere: a YAML file, or a run to fine-tune."""

import hashlib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from fusedet.errors import UserError
from fusedet.models.build import task_of
from fusedet.models.weights.checkpoint import pretrained_run
from fusedet.models.weights.record import WeightsRecord

OWN_OPTION = re.compile(r".*-[0-9a-f]{8}")
"""The names of the options that are made here."""

_DETECTORS_KEYS = re.compile(r"model/backbone$|model[./](neck|loss|anchors|coder|assigner)")


def is_yaml(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and Path(value).suffix.lower() in (".yaml", ".yml")


def model_file_option(file: str | os.PathLike[str], keys: Collection[str]) -> str:
    """The option that stands for a model's YAML file. `keys` are those that the user has set."""
    path = Path(file).expanduser()
    try:
        with path.open("rb") as stream:
            is_mapping = isinstance(yaml.safe_load(stream), dict)
            stream.seek(0)
            # OmegaConf's reader takes 1e-3 for a number, as in any other config.
            node: Any = OmegaConf.to_container(OmegaConf.load(stream)) if is_mapping else {}
    except OSError as error:
        raise UserError(f"model: {path} cannot be read: {error.strerror}. Check it.") from error
    except yaml.YAMLError as error:
        raise UserError(
            f"model: {path} is not valid YAML: {' '.join(str(error).split())}"
        ) from None
    if {"model", "data", "optim"} <= node.keys():  # a run's config.yaml
        node = node["model"]
    if not ("defaults" in node or isinstance(node.get("backbone"), dict)):
        raise UserError(
            f"model: {path} describes no model of fusedet's. Start it with "
            "`defaults: [ssd_resnet_plus, _self_]`, and then set the keys that differ."
        )
    return _option({"name": literal(path.stem)} | node, keys)


def fine_tuning_option(sources: Sequence[object], keys: Collection[str]) -> str | None:
    """The option for the architecture of `model.pretrained`, if that is a run or a checkpoint.

    A sweep has several `sources`.
    """
    options = set()
    for run in filter(None, map(pretrained_run, sources)):
        model = run.config["model"]
        if task_of(model) == "classify" and any(map(_DETECTORS_KEYS.match, keys)):
            continue  # It is only to give a detector its backbone.
        model = model | {"pretrained": True, "partial_weights": False}
        model["weights"] = WeightsRecord().model_dump()
        if "anchors" in model:  # The fitted ones come with the weights, for the levels there are.
            model["anchors"] = {k: v for k, v in model["anchors"].items() if k != "fitted"}
        options.add(_option(literal(model), keys))
    if len(options) > 1:
        raise UserError(
            "model.pretrained names runs of different architectures. Sweep each by itself."
        )
    return next(iter(options), None)


def _option(node: dict[str, Any], keys: Collection[str]) -> str:
    label = re.sub(r"[^A-Za-z0-9_]", "_", str(node["name"]))
    if "defaults" not in node:  # It is whole, so a part that the user chooses replaces its own.
        parts = [key.removeprefix("model/") for key in keys if key.startswith("model/")]
        recipe = {"optional recipe": node.get("recipe") or label}
        node = {key: value for key, value in node.items() if key not in parts}
        node["defaults"] = [*({part: None} for part in parts), recipe, "_self_"]
    name = f"{label}-{hashlib.sha256(ascii(node).encode()).hexdigest()[:8]}"
    ConfigStore.instance().store(name, node, group="model")
    return name


def literal(value: Any) -> Any:
    """A value that OmegaConf takes as it is, without reading `${...}` in it."""
    if isinstance(value, Mapping):
        return {key: literal(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [literal(entry) for entry in value]
    return os.fspath(value).replace("${", "\\${") if isinstance(value, str | os.PathLike) else value
