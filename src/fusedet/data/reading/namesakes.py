"""Choosing among the paths of one name, in a time that does not grow with their number."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any


class Namesakes:
    """Paths of one name. Each way of dividing them is worked out once, for all their labels."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self._divisions: dict[Hashable, dict[Any, Namesakes]] = {}

    def divided(self, feature: Callable[..., Any], *arguments: Hashable) -> dict[Any, "Namesakes"]:
        """The paths by their value of `feature(path, *arguments)`."""
        if (key := (feature, arguments)) not in self._divisions:
            groups = defaultdict(list)
            for path in self.paths:
                groups[feature(path, *arguments)].append(path)
            self._divisions[key] = {value: Namesakes(own) for value, own in groups.items()}
        return self._divisions[key]

    def preferring(self, test: Callable[..., bool], *arguments: Hashable) -> "Namesakes":
        """Those that pass the test, or all if none does."""
        return self if len(self.paths) == 1 else self.divided(test, *arguments).get(True, self)

    def starting_like(self, folders: Sequence[str]) -> "Namesakes":
        """Those whose paths share the most leading folders with these."""
        return self._along(folders, range(len(folders)))

    def ending_like(self, folders: Sequence[str]) -> "Namesakes":
        """Those whose paths share the most trailing folders with these."""
        return self._along(folders, range(-1, -1 - len(folders), -1))

    def _along(self, folders: Sequence[str], levels: range) -> "Namesakes":
        group = self
        for level in levels:
            if len(group.paths) == 1 or folders[level] not in group.divided(_folder_at, level):
                break
            group = group.divided(_folder_at, level)[folders[level]]
        return group


def _folder_at(path: Path, level: int) -> str | None:
    folders = path.parts[:-1]
    return folders[level] if -len(folders) <= level < len(folders) else None
