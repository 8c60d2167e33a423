"""Finding the names of YOLO's numbered classes, in a data.yaml or a list."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from fusedet.data.formats.parsing import read_text
from fusedet.data.formats.raw import brief, class_name, number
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


def find_descriptions(files: FileIndex, labels: Collection[Path]) -> dict[Path, dict[str, Any]]:
    """The content of each data.yaml that applies to `labels`, those nearer the root first."""
    above_labels = {
        parent for folder in {p.parent for p in labels} for parent in (folder, *folder.parents)
    }
    described: dict[Path, dict[str, Any]] = {}
    for path in sorted(
        _by_depth(files.with_suffix(".yaml", ".yml")), key=lambda p: p.parent not in above_labels
    ):
        # A data.yaml outranks its neighbours, and any file above the labels those that lie aside.
        outranked = path.with_name("data.yaml") in described
        if outranked or (described and path.parent not in above_labels):
            continue
        content = _load_yaml(path)
        if isinstance(content, dict) and "names" in content:
            described[path] = content
    return described


def find_names(
    files: FileIndex, described: Mapping[Path, Mapping[str, Any]], notes: list[str]
) -> tuple[Path | None, dict[int, str]]:
    """The file that names the classes, and the name of each number."""
    lists = [path for path in files.with_suffix(".txt") if path.name in NAME_LISTS]
    named = {
        path: [line.strip() for line in read_text(path).splitlines() if line.strip()]
        for path in _by_depth(lists + files.with_suffix(".names", ".labels"))
    }
    if described:
        numbering = {path: _names(path, content["names"]) for path, content in described.items()}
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


def _by_depth(paths: list[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (len(path.parts), path.stem != "data"))


def _load_yaml(path: Path) -> Any:
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")
    try:
        # Every value stays text, so that a class called "no" is not read as False.
        return yaml.load(text.expandtabs(), Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "").split())
        cure = "Indent with spaces, not tabs" if "\n\t" in text else "Correct it"
        raise UserError(f"{path}: not valid YAML ({cause}). {cure}.") from error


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
