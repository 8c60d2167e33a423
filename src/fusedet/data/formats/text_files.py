"""Reading label files as text or JSON."""

import codecs
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from fusedet.data.limits import check_file_size
from fusedet.errors import UserError

UNDECODED = "\N{REPLACEMENT CHARACTER}"

_EMPTY = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# Most bytes pass for Windows-1252, but its languages have no runs of special characters, apart
# from two letters within a word. Shift JIS shows as these signs before a letter.
_NOT_WESTERN = re.compile(
    r"(?!(?<=[a-zA-Z])[À-ÖØ-öø-ÿ]{2}(?![^\0-\x7f])|[À-ÖØ-öø-ÿ]{2}[a-zA-Z])[^\0-\x7f]{2,}"
    r"|[\u0192\u02c6\u2020\u2021\u2030][@-~]"
)


def read_bytes(path: Path) -> bytes:
    """The content of a label file that is within the size limit."""
    try:
        check_file_size(path)
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the file.") from error


def decoded(content: bytes, path: Path, encodings: Sequence[str] = ("utf-8",)) -> str:
    """Decode a file by its byte order mark, by one of `encodings`, or as Windows-1252.

    What makes no sense in the last becomes `UNDECODED`. That is an error in a class's name, and
    harmless in a comment or a stale path.
    """
    if content in _EMPTY:  # The library would warn that it found no text.
        return ""
    text = UnicodeDammit(content, user_encodings=[*encodings, "cp1252"])
    found = text.original_encoding or ""
    if text.unicode_markup is None or not found.startswith(("utf", "cp1252", *encodings)):
        raise UserError(f"{path} is in an unknown encoding. Save the file as UTF-8.")
    western = found == "cp1252"
    return _NOT_WESTERN.sub(UNDECODED, text.unicode_markup) if western else text.unicode_markup


def read_text(path: Path) -> str:
    return decoded(read_bytes(path), path)


def load_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            "Correct the file or export it again."
        ) from error
    except (RecursionError, ValueError) as error:
        raise UserError(
            f"{path} is nested too deeply, or has an endless number. Export it again."
        ) from error
