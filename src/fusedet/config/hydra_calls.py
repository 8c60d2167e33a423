"""The calls to Hydra and OmegaConf that work inside any program, even one that uses Hydra."""

import copy
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import import_module, resources
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.singleton import Singleton
from omegaconf import DictConfig, OmegaConf, open_dict

from fusedet.config.schema import CONFIGS

OWN_OPTION = re.compile(r".*-[0-9a-f]{8}")
"""The names of the options that `model_options` makes."""


def compose(verb: str, overrides: Sequence[str]) -> tuple[DictConfig, Any]:
    """A verb's config under Hydra's overrides, and Hydra's `runtime` section."""
    import_module(CONFIGS)  # It registers `auto`, which the restored state would otherwise lack.
    # Hydra keeps one set-up for the process. This is how its own launchers save and restore it.
    state = Singleton.get_state()
    callers = {kind: copy.copy(instance) for kind, instance in state["instances"].items()}
    try:
        GlobalHydra.instance().clear()
        with hydra.initialize_config_module(CONFIGS, version_base="1.3"):
            config = hydra.compose(verb, list(overrides), return_hydra_config=True)
    finally:
        Singleton.set_state(state | {"instances": Singleton.get_state()["instances"] | callers})
    with open_dict(config):
        return config, config.pop("hydra").runtime


def has_config(name: str, folders: Iterable[Path] = ()) -> bool:
    """Whether `GROUP/OPTION` is among fusedet's configs, or those in these folders."""
    return any((root / f"{name}.yaml").is_file() for root in (resources.files(CONFIGS), *folders))


def search_path(folders: Iterable[Path]) -> list[str]:
    return [f"hydra.searchpath=[{quoted_text(f'file://{f.absolute()}')}]" for f in folders]


def quoted_text(text: str) -> str:
    """Any text as a value in Hydra's grammar."""
    return QuotedString(literal(text), Quote.single).with_quotes()


def literal(value: Any) -> Any:
    """A value that OmegaConf takes as it is, without reading `${...}` in it."""
    if isinstance(value, Mapping):
        return {key: literal(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [literal(entry) for entry in value]
    return os.fspath(value).replace("${", "\\${") if isinstance(value, str | os.PathLike) else value


def dotted_items(config: DictConfig) -> Iterator[tuple[str, Any]]:
    """Each key at any depth, with its value before interpolation."""

    def below(node: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in node.items() if isinstance(node, Mapping) else ():
            yield f"{prefix}{key}", value
            yield from below(value, f"{prefix}{key}.")

    return below(OmegaConf.to_container(config), "")
