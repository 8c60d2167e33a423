"""Quoting file paths and names for Hydra's override grammar."""

import os
import re

from fusedet.commands.compose import quoted_text
from fusedet.data.records import SPLITS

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


def quote_path(argument: str, sweeping: bool) -> str:
    """Quotes a path for Hydra, whose grammar refuses spaces, brackets and accents."""
    key, _, value = argument.partition("=")
    if key.lstrip("+") not in _PATH_KEYS or value.lower() in ("", "null", "true", "false"):
        return argument
    if unquoted(value) != value:
        return argument
    choices = path_choices(value, sweeping and key != "run_dir")
    return f"{key}={','.join(_quoted(choice, key.endswith('data.root')) for choice in choices)}"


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
