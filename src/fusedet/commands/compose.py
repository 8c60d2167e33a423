"""A verb's composed config, as the commands take it."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

import torch
import yaml
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fusedet.commands.hydra_errors import explain
from fusedet.commands.own_configs import (
    OWN_OPTION,
    fine_tuning_option,
    is_yaml,
    literal,
    model_file_option,
)
from fusedet.commands.spellings import TRAINING_VERBS, check_spellings
from fusedet.deploy.tiling import stored_tiles
from fusedet.errors import UserError
from fusedet.models.build import task_of
from fusedet.models.weights.checkpoint import pretrained_run
from fusedet.training.config import CONFIGS
from fusedet.training.hydra_configs import compose

log = logging.getLogger(__name__)

_GROUPS = ("model", "data", "optim", "trainer", "recipe", "schedule", "experiment", "logger")
# Another data set is still shown to a trained model as its own was.
_PREPROCESSING = ("image_size", "resize")
_KEPT = (*_PREPROCESSING, "tile", "tile_size")
_STORED_SECTIONS = ("data", "model", "optim")


@dataclass(frozen=True)
class Job:
    """One call of a verb."""

    values: dict[str, Any]
    """The composed config, as plain containers."""
    overrides: dict[str, Any]
    """What the user set, by dotted key. A group stands for all its values."""
    arguments: Sequence[str] = ()
    """The command line that gives this config."""

    @property
    def on_cpu(self) -> bool:
        """Whether it is sure to run without an NVIDIA GPU."""
        return self.values["trainer"].get("accelerator") == "cpu" or not torch.cuda.device_count()

    def stored_overrides(self, sections: tuple[str, ...]) -> dict[str, Any]:
        """The overrides in these sections, to apply to a checkpoint's config."""
        overrides = {k: v for k, v in self.overrides.items() if k.startswith(sections)}
        data_set = overrides.pop("data", None) or {}
        chosen = {f"data.{k}": v for k, v in data_set.items() if k not in _KEPT}
        postprocess = overrides.pop("model/postprocess", {})
        chosen |= {f"model.postprocess.{k}": v for k, v in postprocess.items() if v != "???"}
        return chosen | overrides

    def for_checkpoint(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The command's own values, and the overrides of what its checkpoint stores."""
        own = {key: value for key, value in self.values.items() if key not in _STORED_SECTIONS}
        if own.get("trainer", {}).keys() == {"max_epochs"}:  # A data set's, in a verb without one.
            del own["trainer"]
        return own, self.stored_overrides(_STORED_SECTIONS)


def make_job(config: DictConfig, overridden: Iterable[str], runtime: Any) -> Job:
    """Resolves a config, given the dotted keys that the user set and Hydra's `runtime` section."""
    values: Any = OmegaConf.to_container(config, resolve=True)
    overrides = {}
    for key in overridden:
        value = values
        for name in re.split(r"[./]", key):
            value = value.get(name) if isinstance(value, dict) else None
        overrides[key] = value
    model = values.get("model", {})
    if not isinstance(model, dict):
        raise UserError(f"model={model!r}: it must be a zoo entry's name, or a YAML file.")
    # A config that inherits a zoo entry goes by its own file's name.
    named = "model.name" in overrides or OWN_OPTION.fullmatch(runtime.choices.get("model") or "")
    if not named and has_config(f"model/{model.get('name')}"):
        model["name"] = runtime.choices["model"]
    recipe = runtime.choices.get("model/recipe")
    if recipe and recipe != model.get("name"):
        model["recipe"] = recipe
    _take_preprocessing(values, overrides, runtime)
    _check_recipe(values, overrides, runtime)
    return Job(values, overrides)


def _take_preprocessing(values: dict[str, Any], overrides: dict[str, Any], runtime: Any) -> None:
    """Shows a fine-tuned model its images as it knows them, unless the user says otherwise."""
    run = pretrained_run(values.get("model", {}).get("pretrained"))
    if run is None or task_of(run.config["model"]) != task_of(values["model"]):
        return
    if values["data"]["kind"] == "shapes" != run.config["data"]["kind"] and "data" not in overrides:
        log.warning("Warning: no data is named, so it is tuned on generated shapes. Add data=PATH.")
    # A user's own config names a value by changing it from the default, or from the recipe's.
    own_config = "experiment" in overrides or not has_config(f"data/{runtime.choices['data']}")
    defaults = yaml.safe_load((resources.files(CONFIGS) / "data/folder.yaml").read_bytes())
    recipe = values["follow_data"] if isinstance(values.get("follow_data"), dict) else {}
    stored = run.config["data"]

    def take(key: str) -> None:
        changed = values["data"].get(key) not in (defaults[key], recipe.get(key))
        if f"data.{key}" not in overrides and not (own_config and changed):
            values["data"][key] = overrides[f"data.{key}"] = stored.get(key, defaults[key])

    for key in _PREPROCESSING:
        take(key)
    if stored.get("tile") is not None:
        take("tile")
    # Without tiles it was only measured, and tiles at full resolution follow the input's size.
    tiled, tile_size = stored_tiles(stored)
    if tiled and values["data"]["tile"] and tile_size != run.image_size:
        take("tile_size")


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
            chosen = [f"experiment={experiment}", *_search_path(folders)]
            if compose(verb, chosen)[1].choices["model"] != compose(verb, [])[1].choices["model"]:
                return None
    return fine_tuning_option(sources, list(settings))


def _search_path(folders: Iterable[Path]) -> list[str]:
    return [f"hydra.searchpath=[{quoted_text(f'file://{f.absolute()}')}]" for f in folders]


def is_group(key: str) -> bool:
    return "/" in key or key in _GROUPS


def has_config(name: str, folders: Iterable[Path] = ()) -> bool:
    """Whether `GROUP/OPTION` is among fusedet's configs, or those in these folders."""
    return any((root / f"{name}.yaml").is_file() for root in (resources.files(CONFIGS), *folders))


def _check_recipe(values: Mapping[str, Any], overrides: Mapping[str, Any], runtime: Any) -> None:
    """Most pairs of data and model have no recipe, so Hydra passes over a missing one."""
    choices = runtime.choices
    folders = [Path(source.path) for source in runtime.config_sources if source.schema == "file"]
    if "recipe" in overrides and (asked := choices.get("recipe")):
        if not any(has_config(f"{group}/{asked}", folders) for group in ("recipe", "schedule")):
            raise UserError(f"recipe={asked} does not exist. --help lists the recipes.")
    elif values["data"].get("kind") == "folder" and choices.get("data") not in ("folder", None):
        recipe = f"folder_{choices.get('model/recipe')}"
        if "schedule" not in overrides and has_config(f"recipe/{recipe}", folders):
            log.warning(
                "Warning: data=%s keeps its own settings, without the model's recipe. "
                "Add recipe=%s to use it, or recipe=none.",
                choices["data"],
                recipe,
            )


def compose_job(verb: str, settings: Mapping[str, Any], config_dir: Path | None = None) -> Job:
    """Composes a verb's config from Python values, by the keys of the command line."""
    check_spellings(verb, settings)
    folders = [config_dir] if config_dir else []
    groups = {k: v for k, v in settings.items() if is_group(k) and not isinstance(v, Mapping)}
    options, model = dict(groups), settings.get("model")
    if is_yaml(model):
        options["model"] = model_file_option(settings["model"], settings)
    else:
        nested = model.get("pretrained") if isinstance(model, Mapping) else None
        named = {k: v for k, v in settings.items() if k != "model" or k in groups}
        if option := implied_model(verb, named, [named.get("model.pretrained", nested)], folders):
            options["model"] = option
    arguments = [f"{key}={quoted_text(str(option))}" for key, option in options.items()]
    arguments += _search_path(folders)
    try:
        config, runtime = compose(verb, arguments)
        values = dict(
            _by_dotted_keys({k: v for k, v in settings.items() if k not in groups}, config)
        )
        typed = [f"{key}={_in_grammar(option)}" for key, option in groups.items()]
        typed += _search_path(folders)
        for key, value in values.items():  # The commands refuse a key that they do not know.
            is_new = OmegaConf.select(config, key, default=...) is ...
            if isinstance(value, Mapping) and OmegaConf.is_dict(OmegaConf.select(config, key)):
                typed.append(f"~{key}")  # The command line would merge the two.
                is_new = True
            typed.append(f"{'++' * is_new}{key}={_in_grammar(value)}")
            OmegaConf.update(config, key, literal(value), merge=False, force_add=True)
        return replace(make_job(config, [*groups, *values], runtime), arguments=typed)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(explain(error, verb, arguments)) from error


def _by_dotted_keys(settings: Mapping[str, Any], config: DictConfig) -> Iterator[tuple[str, Any]]:
    """A dict for a section of the config sets only its own keys, unless it names a class."""
    for key, value in settings.items():
        section = isinstance(value, Mapping) and OmegaConf.is_dict(OmegaConf.select(config, key))
        if section and "_target_" not in value:
            yield from _by_dotted_keys({f"{key}.{k}": v for k, v in value.items()}, config)
        else:
            yield key, value


def quoted_text(text: str) -> str:
    """Any text as a value in Hydra's grammar."""
    return QuotedString(literal(text), Quote.single).with_quotes()


def _in_grammar(value: Any) -> str:
    """A Python value as the command line takes it."""
    if isinstance(value, Mapping):
        keys = (re.sub(r"([\\()\[\]{}:=, ])", r"\\\1", str(key)) for key in value)
        pairs = zip(keys, map(_in_grammar, value.values()), strict=True)
        return "{" + ",".join(map(":".join, pairs)) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_in_grammar, value))}]"
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        is_word = re.fullmatch(r"(\d+-)?[a-z/][\w./-]*", text, re.ASCII | re.IGNORECASE)
        is_constant = text.lower() in ("null", "true", "false", "inf", "nan")
        return text if is_word and not is_constant else quoted_text(text)
    return "null" if value is None else str(value).lower()
