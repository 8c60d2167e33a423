"""Options for the group `model` that come from elsewhere: a YAML file, or a run to fine-tune."""

import hashlib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf

from fusedet.checkpoints.reader import pretrained_run
from fusedet.config.hints import TRAINING_VERBS
from fusedet.config.hydra_calls import compose, literal, search_path
from fusedet.errors import UserError
from fusedet.models.build import task_of
from fusedet.models.weights import WeightsRecord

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


def _fine_tuning_option(sources: Sequence[object], keys: Collection[str]) -> str | None:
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
        model = literal(model)
        if model.get("loss", {}).get("min_side") == 0:  # The new data may have thin boxes.
            model["loss"]["min_side"] = "${auto:0.0}"
        options.add(_option(model, keys))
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


def implied_model(
    verb: str, settings: Mapping[str, Any], sources: Sequence[object], folders: Sequence[Path]
) -> str | None:
    """The option for the architecture of the runs in `sources`, unless another is named."""
    if not any(sources) or verb not in TRAINING_VERBS or {"resume", "ckpt"} & settings.keys():
        return None
    if "model" in settings:
        # A zoo entry's parts may have changed since the run, which its name then still stands for.
        runs = filter(None, map(pretrained_run, sources))
        names = {run.config["model"]["name"] for run in runs}
        if names != {str(settings["model"])} or "model.partial_weights" in settings:
            return None
    elif experiment := settings.get("experiment"):
        with suppress(HydraException):  # The real composition explains it.
            chosen = [f"experiment={experiment}", *search_path(folders)]
            if compose(verb, chosen)[1].choices["model"] != compose(verb, [])[1].choices["model"]:
                return None
    return _fine_tuning_option(sources, list(settings))
