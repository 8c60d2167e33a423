"""Spelling out `data=PATH`, `model=FILE.yaml` and a fine-tuned run's model, for Hydra."""

import re
from collections.abc import Sequence
from pathlib import Path

from fusedet.cli.help import config_folders
from fusedet.cli.quoting import exists, path_choices, unquoted
from fusedet.commands.compose import has_config, implied_model
from fusedet.commands.own_configs import is_yaml, model_file_option
from fusedet.commands.spellings import check_spellings
from fusedet.errors import UserError

_HYDRAS_FLAGS = re.compile(
    r"--(cfg|config-.*|help|hydra-help|info|multirun|package|resolve|run|shell-completion|version"
    r"|experimental-rerun)"
)


def spelled_out(verb: str, arguments: Sequence[str], sweeping: bool) -> list[str]:
    """The arguments in Hydra's terms, but for the quoting of paths."""
    pairs = (argument.partition("=") for argument in arguments if argument[:1] not in "-~")
    typed = {key.lstrip("+"): value for key, sign, value in pairs if sign}
    check_spellings(verb, typed)
    _refuse_flags(verb, arguments)
    folders = config_folders(arguments)
    searches = any(key.startswith("hydra.searchpath") for key in typed)

    def choices(key: str) -> list[str]:
        return [unquoted(choice) for choice in path_choices(typed.get(key, ""), sweeping)]

    def is_path(data: str) -> bool:
        if data.startswith((".", "/", "~")):
            return True
        # `data=voc` needs a root, so without one it can mean ./voc.
        if has_config(f"data/{data.removesuffix('.yaml')}", folders) and not Path(data).is_file():
            return data in ("coco", "voc") and "data.root" not in typed and Path(data).is_dir()
        is_name = re.fullmatch(r"[\w,-]*|(choice|glob)\(.*\)", data, re.ASCII)
        return exists(data) or not (searches or is_name)

    def is_file(model: str) -> bool:
        named = has_config(f"model/{model.removesuffix('.yaml')}", folders)
        return is_yaml(model) and (Path(model).expanduser().is_file() or not named)

    changes: dict[str, list[str]] = {}
    if all(map(is_path, choices("data"))):
        if "data.root" in typed:
            raise UserError("data=PATH is short for data=folder data.root=PATH. Give only one.")
        changes["data"] = ["data=folder"] * ("resume" not in typed) + [f"data.root={typed['data']}"]
    if any(map(is_file, choices("model"))):
        options = (model_file_option(m, typed) if is_file(m) else m for m in choices("model"))
        changes["model"] = [f"model={','.join(options)}"]
    elif option := implied_model(verb, typed, choices("model.pretrained"), folders):
        changes["model"] = []
        changes["model.pretrained"] = [
            f"model={option}",
            f"model.pretrained={typed['model.pretrained']}",
        ]
    return [
        new
        for argument in arguments
        for new in changes.get(argument.partition("=")[0].lstrip("+"), [argument])
    ]


def _refuse_flags(verb: str, arguments: Sequence[str]) -> None:
    for argument, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        flag, _, value = argument.partition("=")
        if flag.startswith("--") and not _HYDRAS_FLAGS.match(flag):
            key = flag[2:].replace("-", "_")
            value = value or ("VALUE" if following[:1] == "-" or "=" in following else following)
            check_spellings(verb, {key: value})
            raise UserError(f"There is no flag {flag}. A setting is written as {key}={value}.")
