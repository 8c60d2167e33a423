"""Telling from the name of a folder or file which split it holds."""

import re
from collections.abc import Collection

_SPLIT_WORD = re.compile(r"e?(val)(?:id|idation|uation)?|(train|test)(?:ing)?")
_JOINED_FILLER = re.compile(r"(?<=...)(set|data|images|imgs|labels)$")
# Words that say nothing about a folder's subject.
_FILLERS = {
    "set", "data", "dataset", "split", "list", "image", "images", "img", "imgs", "label", "labels",
    "annotation", "annotations", "instances", "obj", "coco", "voc", "yolo", "v",
}  # fmt: skip
# These mean a split only beside `train`.
_OTHER_NAMES = {"dev": "val", "holdout": "val"}


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _parsed(name: str) -> tuple[str | None, set[str]]:
    """The split that a name mentions, if it is just one, and its words about anything else."""
    splits, subject = set(), set()
    for word in words_of(name):
        if match := _SPLIT_WORD.fullmatch(_JOINED_FILLER.sub("", word)):
            splits.add(match[1] or match[2])
        elif word not in _FILLERS:
            subject.add(word)
    return splits.pop() if len(splits) == 1 else _OTHER_NAMES.get(name.lower()), subject


def split_named(*names: str) -> str | None:
    """The split in the first of `names` that mentions just one, like `ValidSet` or `crash_test`."""
    return next((split for split, _ in map(_parsed, names) if split), None)


def plain_split(*names: str) -> str | None:
    """The split in the first of `names` that says nothing else, like `val2017` or `test_images`."""
    return next((split for split, subject in map(_parsed, names) if split and not subject), None)


def paired_splits(names: Collection[str]) -> dict[str, str]:
    """The split of each name that has a counterpart among `names`.

    `pets_val` has one in `pets_train` or in `train`, but `test_tubes` has none in `train_station`.
    """
    parsed = {name: _parsed(name) for name in names}
    kinds = {(split, frozenset(subject)) for split, subject in parsed.values() if split}
    return {
        name: split
        for name, (split, subject) in parsed.items()
        if split
        and any(
            other != split and (about == subject or (not about and "train" in (split, other)))
            for other, about in kinds
        )
    }
