"""Finding the names of YOLO's numbered classes, in a data.yaml or a list."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusedet.data.formats.parsing import read_text
from fusedet.data.formats.raw import brief, class_name, number
from fusedet.data.reading.data_yaml import by_depth
from fusedet.data.reading.file_index import FileIndex
from fusedet.errors import UserError

NAME_LISTS = ("classes.txt", "labels.txt")


def class_lists(folder: Path) -> list[Path]:
    """The files directly in a folder that may name the classes."""
    files = (path for path in folder.iterdir() if not path.name.startswith("."))
    return [
        p
        for p in files
        if p.suffix in (".yaml", ".yml", ".names", ".labels") or p.name in NAME_LISTS
    ]


def find_names(
    files: FileIndex, described: Mapping[Path, Mapping[str, Any]], notes: list[str]
) -> tuple[Path | None, dict[int, str]]:
    """The file that names the classes, and the name of each number."""
    texts = files.with_suffix(".txt")
    lists = [path for path in texts if path.name in NAME_LISTS and not files.image_beside(path)]
    named = {
        path: [line.strip() for line in read_text(path).splitlines() if line.strip()]
        for path in by_depth(lists + files.with_suffix(".names", ".labels"))
    }
    numbering = {path: _names(path, d["names"]) for path, d in described.items() if "names" in d}
    if numbering:
        chosen = _longest_numbering(numbering)
        # A data.yaml is often typed by hand, while the labels follow their tool's own list.
        notes += [
            f"{path} has the classes of {chosen} in another order. The latter's is used."
            for path, names in named.items()
            if names != (own := list(numbering[chosen].values())) and set(names) == set(own)
        ]
        return chosen, numbering[chosen]
    if not named:
        return None, {}
    chosen = _longest_numbering({path: dict(enumerate(names)) for path, names in named.items()})
    return chosen, _names(chosen, named[chosen])


def _longest_numbering(numberings: Mapping[Path, Mapping[int, str]]) -> Path:
    longest = max(numberings, key=lambda path: len(numberings[path]))
    for path, names in numberings.items():
        if not names.items() <= numberings[longest].items():
            raise UserError(
                f"{path} and {longest} number the classes differently. "
                "Renumber the labels to one list, and keep only that."
            )
    return longest


def _names(path: Path, names: object) -> dict[int, str]:
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not (isinstance(names, dict) and names and all(isinstance(n, str) for n in names.values())):
        raise UserError(f"{path}: names must list the classes, found {brief(names)}. Correct it.")
    place = f"{path}, names"
    return dict(sorted((int(number(k, place)), class_name(v, place)) for k, v in names.items()))
