"""A program that uses the names in the user docs keeps working."""

import pkgutil
import re

from tests.programs import REPOSITORY

PAGES = [REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")]


def documented_names():
    for page in PAGES:
        text = page.read_text()
        yield from re.findall(r"(?<![\w/\"])fusedet(?:\.[A-Za-z_]\w*)+", text)
        for module, names in re.findall(r"from (fusedet[\w.]*) import ([\w, ]+)", text):
            yield from (f"{module}.{name.strip()}" for name in names.split(","))
        for module, cell in re.findall(r"^\| `(fusedet\.\w+)` \|(.*)", text, re.MULTILINE):
            yield from (f"{module}.{name}" for name in re.findall(r"`(\w+)`", cell))


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_every_name_that_the_docs_show_exists():
    names = set(documented_names())
    assert {"fusedet.load", "fusedet.deploy.DetectionEvaluator"} <= names
    assert sorted(name for name in names if not exists(name)) == []
