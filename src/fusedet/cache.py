"""The folder for what can be made again: built kernels and generated data."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs


def cache_root() -> Path:
    """`$FUSEDET_CACHE`, or the platform's cache folder."""
    chosen = os.environ.get("FUSEDET_CACHE")
    return (
        Path(chosen).expanduser().resolve() if chosen else platformdirs.user_cache_path("fusedet")
    )


def cached_folder(name: str, fill: Callable[[Path], None]) -> Path:
    """The cache's folder `name`, which `fill` writes unless it is there already.

    Processes may race and may be killed: the system frees a dead holder's lock, and the folder
    gets its name only once it is complete.
    """
    folder = cache_root() / name
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if folder.is_dir():
            return folder
        for abandoned in folder.parent.glob(f"{folder.name}.partial-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        # A new name each time, since a killed build's compilers may still be writing to theirs.
        partial = Path(f"{folder}.partial-{os.urandom(4).hex()}")
        partial.mkdir()
        try:
            fill(partial)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder
