"""Putting what was typed into Hydra's terms: short forms spelled out, and paths quoted."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from fusedet.config import config_folders
from fusedet.config.hints import check_spellings
from fusedet.config.hydra_calls import has_config, quoted_text
from fusedet.config.model_options import implied_model, is_yaml, model_file_option
from fusedet.data.records import SPLITS
from fusedet.errors import UserError

_HYDRAS_FLAGS = re.compile(
    r"--(cfg|config-.*|help|hydra-help|info|multirun|package|resolve|run|shell-completion|version"
    r"|experimental-rerun)"
)

_PATH_KEYS = (
    "run_dir",
    "resume",
    "ckpt",
    "teacher",
    "source",
    "predictions",
    "annotations",
    "data.root",
    *(f"data.{split}.{part}" for split in SPLITS for part in ("images", "labels")),
    "model.pretrained",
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


def quote_path(argument: str, sweeping: bool) -> str:
    """Quotes a path for Hydra, whose grammar refuses spaces, brackets and accents."""
    key, _, value = argument.partition("=")
    if key.lstrip("+") not in _PATH_KEYS or value.lower() in ("", "null", "true", "false"):
        return argument
    if unquoted(value) != value:
        return argument
    choices = path_choices(value, sweeping and key != "run_dir")
    may_be_list = key.endswith(("data.root", "ckpt"))
    return f"{key}={','.join(_quoted(choice, may_be_list) for choice in choices)}"


def quote_names(argument: str, key: str) -> str:
    """Quotes `key=a,b` or `key=[a,b]` as a list of texts, so that `no` and `Möwe` stay names."""
    given, _, value = argument.partition("=")
    if given != key or value in ("", "null"):
        return argument
    return f"{key}={_quoted(value if value[0] + value[-1] == '[]' else f'[{value}]', True)}"


def path_choices(value: str, sweeping: bool) -> list[str]:
    """The values that a sweep tries. A path that exists is one, whatever commas it has."""
    return _items(value) if sweeping and not exists(value) else [value]


def exists(text: str) -> bool:
    return os.path.exists(text)  # noqa: PTH110, since Path takes "" for "." and refuses long names


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _quoted(value: str, may_be_list: bool) -> str:
    if value.lower() in ("", "null", "true", "false") or unquoted(value) != value:
        return value
    if may_be_list and value[0] + value[-1] == "[]" and not exists(value):
        items = filter(None, map(str.strip, _items(value[1:-1])))
        return f"[{','.join(quoted_text(unquoted(item)) for item in items)}]"
    return quoted_text(value)


def _items(text: str) -> list[str]:
    """Splits at the commas outside of quoted items and of brackets."""
    item = r"""\s*'[^']*'\s*(?=,|$)|\s*"[^"]*"\s*(?=,|$)|(?:\[[^\]]*\]|[^,])+"""
    return re.findall(item, text) or [""]
