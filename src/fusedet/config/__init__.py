"""A run's settings: composed by Hydra, resolved once, and typed.

`command_line` and `compose` turn the user's overrides into a `Job`. `resolve` adds what comes from
an earlier run and from the data, and gives the frozen `schema.RunConfig`.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path


def config_folders(arguments: Sequence[str]) -> list[Path]:
    """The folder that Hydra's `--config-dir` names, if any."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=Path, nargs="?")
    parser.add_argument("-c", nargs="?")  # Hydra's, which would pass for the start of -cd
    return list(filter(None, [parser.parse_known_args(arguments)[0].config_dir]))
