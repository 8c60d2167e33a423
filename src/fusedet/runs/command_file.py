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
    try:
        start = ["cd", str(Path.cwd()), "&&", "fusedet", "train"]
        words = shlex.split(read_command(run_dir)) if resumed else start
    except (ValueError, OSError):  # The file was edited, or the working folder is gone.
        return
    if arguments is None or not words:
        return
    given = [argument for argument in arguments if _key(argument) not in ("run_dir", "resume")]
    replaced = {_key(argument) for argument in given if argument[:1] != "-" and "=" in argument}
    words = [word for word in words if _key(word) not in replaced or "=" not in word]
    # Hydra allows no flag between overrides.
    at = max(
        (i + 1 for i, w in enumerate(words) if "=" in w and w[0] != "-" and i > 1), default=None
    )
    words[at or len(words) : at or len(words)] = given
    with replaced_atomically(run_dir / _FILE) as file:
        file.write(f"{' '.join(map(_quoted, words))}\n".encode(errors="surrogateescape"))


def _key(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+~")


def _quoted(word: str) -> str:
    key, equals, value = word.partition("=")
    if equals and value:
        return f"{shlex.quote(key)}={shlex.quote(value)}"
    return word if word == "&&" else shlex.quote(word)
