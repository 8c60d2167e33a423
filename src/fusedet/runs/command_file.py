"""command.txt: the shell command that repeats a training."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from fusedet.runs.folder import replaced_atomically

_FILE = "command.txt"


def read_command(run_dir: Path) -> str:
    """The command, or "" if the run has not recorded one."""
    path = run_dir / _FILE
    return path.read_text("utf-8", "surrogateescape").strip() if path.is_file() else ""


def record_command(run_dir: Path, arguments: Sequence[str] | None, resumed: bool) -> None:
    """Record a new run's arguments, or put a resumed run's in place of those for the same keys."""
    if arguments is None:
        return
    words = [argument for argument in arguments if _key(argument) not in ("run_dir", "resume")]
    if resumed:
        changes = {_key(word): word for word in words if _key(word)}
        try:
            words = shlex.split(read_command(run_dir))
        except ValueError:  # It was edited.
            return
        if not (words and changes):
            return
        # Hydra allows no flag between overrides.
        at = next((i for i, word in enumerate(words) if i > 1 and _key(word)), len(words))
        later = [word for word in words[at:] if _key(word) not in changes]
        count = sum(bool(_key(word)) for word in later)
        words = [*words[:at], *later[:count], *changes.values(), *later[count:]]
    else:
        words = ["cd", str(Path().absolute()), "&&", "fusedet", "train", *words]
    with replaced_atomically(run_dir / _FILE) as file:
        file.write(f"{' '.join(map(_quoted, words))}\n".encode(errors="surrogateescape"))


def _key(argument: str) -> str:
    """An override's key, or "" for any other word."""
    is_override = argument[:1] == "~" or ("=" in argument and argument[0] != "-")
    return argument.partition("=")[0].lstrip("+~") if is_override else ""


def _quoted(word: str) -> str:
    key, equals, value = word.partition("=")
    if equals and value:
        return f"{shlex.quote(key)}={shlex.quote(value)}"
    return word if word == "&&" else shlex.quote(word)
