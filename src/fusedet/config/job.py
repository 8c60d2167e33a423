"""A `Job`: one call of a verb, with its composed config and what the user set in it."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fusedet.config.hints import check_spellings, explain
from fusedet.config.hydra_calls import (
    OWN_OPTION,
    compose,
    dotted_items,
    has_config,
    literal,
    quoted_text,
    search_path,
)
from fusedet.config.model_options import (
    implied_model,
    is_yaml,
    model_file_option,
)
from fusedet.errors import UserError
from fusedet.settings import value_at

log = logging.getLogger(__name__)

_GROUPS = ("model", "data", "optim", "trainer", "recipe", "experiment", "logger")
# Another data set is still shown to a trained model as its own was.
_KEPT = ("image_size", "resize", "tile", "tile_size", "pixel_range", "bands")
_STORED_SECTIONS = ("data", "model", "optim")


@dataclass(frozen=True)
class Job:
    """One call of a verb."""

    values: dict[str, Any]
    """The composed config, as plain containers."""
    overrides: dict[str, Any]
    """What the user set, by dotted key. A group stands for all its values."""
    auto: frozenset[str] = frozenset()
    """The dotted keys that are still marked `auto`, since nothing has replaced their values."""
    arguments: Sequence[str] | None = None
    """The command line that gives this config."""

    @property
    def fits_batch_size(self) -> bool:
        """Whether the batch size is left to a trial on the device."""
        return bool(self.values["data"].get("batch_size") == "auto")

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
        overrides[key] = value_at(values, key.replace("/", "."))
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
    _check_recipe(values, overrides, runtime)
    marked = (key for key, value in dotted_items(config) if str(value).startswith("${auto:"))
    return Job(values, overrides, frozenset(marked))


def is_group(key: str) -> bool:
    return "/" in key or key in _GROUPS


def _check_recipe(values: Mapping[str, Any], overrides: Mapping[str, Any], runtime: Any) -> None:
    """Most pairs of data and model have no recipe, so Hydra passes over a missing one."""
    choices = runtime.choices
    folders = [Path(source.path) for source in runtime.config_sources if source.schema == "file"]
    if "recipe" in overrides and (asked := choices.get("recipe")):
        if not has_config(f"recipe/{asked}", folders):
            raise UserError(f"recipe={asked} does not exist. --help lists the recipes.")
    elif values["data"].get("kind") == "folder" and choices.get("data") not in ("folder", None):
        recipe = f"folder_{choices.get('model/recipe')}"
        if has_config(f"recipe/{recipe}", folders):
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
    arguments += search_path(folders)
    try:
        config, runtime = compose(verb, arguments)
        values = dict(
            _by_dotted_keys({k: v for k, v in settings.items() if k not in groups}, config)
        )
        typed = [f"{key}={_in_grammar(option)}" for key, option in groups.items()]
        typed += search_path(folders)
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


def teacher_entry(job: Job) -> str | None:
    """The zoo entry that `teacher` names, unless it names a path."""
    name = job.values.get("teacher")
    if not (isinstance(name, str) and name.isidentifier()):
        return None
    return name if has_config(f"model/{name}") and not Path(name).exists() else None


def teacher_job(entry: str, student: Mapping[str, Any]) -> Job:
    """The training of a zoo entry on a student's resolved data, for at most as many epochs."""
    job = compose_job("train", {"model": entry, "data": student["data"]["kind"]})
    if job.values["model"].get("task") != "detect":
        raise UserError(f"teacher={entry} is a classifier. Name a detector.")
    epochs, own = student["trainer"]["max_epochs"], job.values["trainer"]
    is_short = epochs < own["max_epochs"]
    trainer = student["trainer"] | {
        "max_epochs": min(epochs, own["max_epochs"]),
        "check_val_every_n_epoch": own["check_val_every_n_epoch"],
    }
    shared = {key: student[key] for key in ("data", "ops", "cuda_graph", "seed")}
    settled = ("data.", "trainer.max_epochs") if is_short else "data."
    auto = frozenset(key for key in job.auto if not key.startswith(settled))
    return Job(job.values | shared | {"trainer": trainer}, {}, auto)


def _by_dotted_keys(settings: Mapping[str, Any], config: DictConfig) -> Iterator[tuple[str, Any]]:
    """A dict for a section of the config sets only its own keys, unless it names a class."""
    for key, value in settings.items():
        section = isinstance(value, Mapping) and OmegaConf.is_dict(OmegaConf.select(config, key))
        if section and "_target_" not in value:
            yield from _by_dotted_keys({f"{key}.{k}": v for k, v in value.items()}, config)
        else:
            yield key, value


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
