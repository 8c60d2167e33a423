"""Hydra's errors, put as the mistake and its cure."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf

from fusedet.commands.own_configs import OWN_OPTION
from fusedet.training.hydra_configs import compose

# The groups that need a plugin, with the extra that brings it.
EXTRAS = {"search": "search", "launcher": "slurm"}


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
    return list(_dotted_keys(OmegaConf.to_container(config)))


def _dotted_keys(node: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(node, Mapping):
        for key, value in node.items():
            yield prefix + key
            yield from _dotted_keys(value, f"{prefix}{key}.")
