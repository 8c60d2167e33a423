"""The errors for a user's mistakes, and helpers that read those of other libraries."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

# Only a GPU's has a class of its own, and even that only where torch's allocator runs out.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc|ALLOC_FAILED")


class UserError(Exception):
    """A mistake in the user's input or set-up. The message names the place and the cure.

    The command line prints it without a traceback.
    """


class SettingError(ValueError):
    """A value that a part has checked and refuses. `config_section` adds the key to its message."""


def printable(text: str) -> str:
    """Escapes control characters, since a file's name can hold a terminal's commands."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


def first_line(error: BaseException) -> str:
    """The error's message, without the lines of general advice that torch adds."""
    return str(error).strip().partition("\n")[0]


def is_out_of_memory(error: BaseException) -> bool:
    named = type(error).__name__ == "OutOfMemoryError"  # torch is too slow to import here
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and (named or bool(_OUT_OF_MEMORY.search(str(error))))
    )


@contextmanager
def config_section(key: str) -> Iterator[None]:
    """Turns a failed check of the settings under `key` into a `UserError` that names the key.

    Only pydantic's errors and `SettingError` are checks. Any other error is a bug, and passes.
    """
    try:
        yield
    except ValidationError as error:
        raise UserError(_describe(key, error)) from error
    except SettingError as error:
        raise UserError(f"{key}: {error}") from error


def _describe(section: str, error: ValidationError) -> str:
    first = error.errors()[0]
    key = ".".join(filter(None, [section, *map(str, first["loc"])]))
    if first["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{key} is not a setting. Remove it, or check its spelling with --help."
    if first["type"].startswith("missing"):
        return f"{key} is missing. Give it a value."
    reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    if isinstance(first["input"], dict) or type(first["input"]).__name__ == "ArgsKwargs":
        return f"{key}: {reason}." if key else f"{reason}."
    return f"{key}={first['input']!r}: {reason}."
