"""Quoting file paths for Hydra's override grammar."""

from pathlib import Path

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
    if value[0] == value[-1] and value[0] in "'\"":
        return argument
    if sweeping and key != "run_dir" and not Path(value).exists():
        parts = [quote_path(f"{key}={part}", False).partition("=")[2] for part in value.split(",")]
        return f"{key}={','.join(parts)}"
    return f"{key}={quoted_text(value)}"
