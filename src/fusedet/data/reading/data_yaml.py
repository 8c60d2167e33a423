"""Reading YOLO's data.yaml, and following its paths, which may lead out of its folder."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from fusedet.data.formats.parsing import read_text
from fusedet.data.reading.file_index import FileIndex
from fusedet.data.reading.names import written_path
from fusedet.errors import UserError

YAML_SUFFIXES = (".yaml", ".yml")
PRELABEL_LISTS = {"train": "first_part.txt", "val": "last_part.txt"}
"""The entries of a pre-labelled folder. Ultralytics needs two splits, but nobody chose these."""

_NOTHING = ("", "null", "none", "~", *PRELABEL_LISTS.values())
_OWN_KEYS = ("train", "val", "valid", "validation", "test")
# Roboflow writes all three, whichever splits the export has, and means its own folder.
_ROBOFLOW_ENTRY = re.compile(r"\.\./(train|valid|test)/images")


class Entry(NamedTuple):
    """A folder or a list of images that a data.yaml gives for a split."""

    file: Path
    key: str
    base: str
    """The file's `path`, from which the entry starts."""
    text: str

    def __str__(self) -> str:
        return f"{self.file}, {self.key}: {self.text}"

    @property
    def written(self) -> PurePosixPath:
        return written_path(self.base) / written_path(self.text)

    @property
    def is_binding(self) -> bool:
        """Whether Ultralytics reads the key. Others, such as `test_size`, need not be paths."""
        return self.key.lower() in _OWN_KEYS

    @property
    def is_roboflows(self) -> bool:
        exported = any((self.file.parent / split).is_dir() for split in ("train", "valid", "test"))
        return exported and bool(_ROBOFLOW_ENTRY.fullmatch(self.text))

    def located(self, root: Path) -> Path | None:
        """The place that it names, if that exists. One below `root` is spelled from there."""
        if self.is_roboflows:
            return _existing(self.file.parent / self.text.removeprefix("../"), root)
        return _existing(_start(self.file, self.base) / _on_disk(self.text), root)


def entries_of(file: Path, description: Mapping[str, Any]) -> Iterator[Entry]:
    """Each text of a data.yaml that may be a path."""
    base = path if isinstance(path := description.get("path"), str) else ""
    for key, value in description.items():
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and text.strip().lower() not in _NOTHING:
                yield Entry(file, key, base, text)


def label_folder(images: Path) -> Path:
    """Where YOLO itself looks for the labels of a folder's images."""
    before, found, after = f"{images}/".rpartition("/images/")
    return Path(f"{before}/labels/{after}") if found else images


def find_descriptions(files: FileIndex, labels: Collection[Path]) -> dict[Path, dict[str, Any]]:
    """The content of each data.yaml that applies to `labels`, those nearer the root first."""
    if files.named_yaml:
        return {files.named_yaml: _named_description(files.named_yaml)}
    above_labels = {
        parent for folder in {p.parent for p in labels} for parent in (folder, *folder.parents)
    }
    described: dict[Path, dict[str, Any]] = {}
    for path in sorted(
        by_depth(files.with_suffix(*YAML_SUFFIXES)), key=lambda p: p.parent not in above_labels
    ):
        # A data.yaml outranks its neighbours, and any file above the labels those that lie aside.
        outranked = path.with_name("data.yaml") in described
        if outranked or (described and path.parent not in above_labels):
            continue
        if content := _description(path):
            described[path] = content
    return described


def by_depth(paths: list[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (len(path.parts), path.stem != "data"))


def index_of_yaml(file: Path) -> FileIndex:
    """The files of the data set that a data.yaml describes, wherever they lie."""
    entries = [entry for entry in entries_of(file, _named_description(file)) if entry.is_binding]
    root = _start(file, entries[0].base) if entries else file.parent
    places = [entry.located(root) for entry in entries]
    # The file may lie among a project's code or other data sets, with all of its own elsewhere.
    elsewhere = any(places) and not any(place and place.is_relative_to(root) for place in places)
    outside = _outside(root, filter(None, places))
    return FileIndex(root, outside=outside, with_root=not elsewhere, named_yaml=file)


def index_of_folder(root: Path) -> FileIndex:
    """The files below a folder, and those that its data.yaml adds from outside."""
    files = FileIndex(root)
    described = {}
    if any(path.parent == root for path in files.with_suffix(*YAML_SUFFIXES)):
        with suppress(UserError):  # If the labels are YOLO's, their reader says so.
            described = find_descriptions(files, [root / "label"])
    first = next(iter(described), root)
    entries = entries_of(first, described.get(first, {}))
    places = [place for e in entries if e.is_binding and (place := e.located(root))]
    # The data.yaml of a copied folder may still point at the original.
    if files.images and not any(place.is_relative_to(root) for place in places):
        return files
    outside = _outside(root, places)
    return FileIndex(root, outside=outside) if outside else files


def _outside(root: Path, places: Iterable[Path]) -> list[Path]:
    """What has to be indexed beside `root` to find the images of these places, and their labels."""
    needed = set()
    for place in places:
        folders = {place} if place.is_dir() else set(_listed_folders(place, root))
        needed |= {place, *folders, *filter(Path.is_dir, map(label_folder, folders))}
    return sorted(path for path in needed if not path.is_relative_to(root))


def _listed_folders(listing: Path, root: Path) -> Iterator[Path]:
    """The folders outside `root` that hold the images of a list, unless `root` has copies."""
    lines = {written_path(line).parent: line for line in read_text(listing).splitlines()}
    for line in filter(str.strip, lines.values()):
        image = _existing(listing.parent / _on_disk(line), root)
        if image and image.is_file():
            tails = (root.joinpath(*image.parts[level:]) for level in range(1, len(image.parts)))
            if not any(map(os.path.isfile, tails)):
                yield image.parent


def _start(file: Path, base: str) -> Path:
    """The folder that `path` names. Ultralytics starts it from a project's or its data's folder."""
    origins = (file.parent, file.parent.parent, file.parent / "datasets")
    found = (_existing(origin / _on_disk(base), file.parent) for origin in origins)
    return next(filter(None, found), file.parent)


def _on_disk(text: str) -> str:
    return os.path.expanduser(written_path(text))  # noqa: PTH111, since Path's raises for ~nobody


def _existing(path: Path, root: Path) -> Path | None:
    if not (os.path.isdir(path) or os.path.isfile(path)):  # noqa: PTH112, PTH113, for any text
        return None
    if path.is_relative_to(root) and ".." not in path.relative_to(root).parts:
        return path
    # The last folder may be a link, beside which the labels lie.
    real = path.resolve() if path.name == ".." else path.parent.resolve() / path.name
    return root / real.relative_to(root.resolve()) if real.is_relative_to(root.resolve()) else real


def _named_description(file: Path) -> dict[str, Any]:
    content = _load_yaml(file)
    if not (isinstance(content, dict) and {"names", *_OWN_KEYS} & set(map(str.lower, content))):
        raise UserError(
            f"{file} has none of the keys train, val and names, so it describes no data set. "
            "Name YOLO's data.yaml, or the data set's folder."
        )
    return content


def _description(path: Path) -> dict[str, Any] | None:
    if not isinstance(content := _load_yaml(path), dict):
        return None
    unnamed = "train" in content and ("nc" in content or path.stem == "data")
    return content if "names" in content or unnamed else None


def _load_yaml(path: Path) -> Any:
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")
    try:
        # Every value stays text, so that a class called "no" is not read as False.
        return yaml.load(text.expandtabs(), Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "").split())
        cure = "Indent with spaces, not tabs" if "\n\t" in text else "Correct it"
        raise UserError(f"{path}: not valid YAML ({cause}). {cure}.") from error
