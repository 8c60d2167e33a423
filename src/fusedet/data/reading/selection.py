"""Filtering and merging classes, and strict validation."""

import difflib
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from fusedet.data.formats.raw import RawData
from fusedet.errors import UserError
from fusedet.settings import Settings


def _as_text(value: Any) -> Any:
    """Convert a numeric class name, which YAML parses as an int, to a string."""
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


Name = Annotated[str, BeforeValidator(_as_text)]
Names = Annotated[list[Name], Field(min_length=1)]


class Selection(Settings):
    merge: dict[Name, Names] | None = None
    """Maps each new class to the classes that it replaces."""
    classes: Names | None = None
    """The classes to keep after merging, in this order."""
    strict: bool = False
    """Whether an unusable label is an error, instead of being skipped."""
    whole: ClassVar[bool] = True
    """Whether it is applied to a whole data set, and not to one of several folders."""

    def check(self, classes: Sequence[str]) -> None:
        """Raise if it names a class that the data lacks."""
        renamed = self._renamed()
        for source in renamed:
            _require("data.merge", source, classes)
        merged = list(dict.fromkeys(renamed.get(name, name) for name in classes))
        for name in self.classes or ():
            _require("data.classes", name, merged)

    def apply(self, raw: RawData, keep_emptied_images: bool = True) -> None:
        """Merge and filter the classes of `raw`, in place."""
        self.check(raw.classes)
        renamed = self._renamed()
        if not (renamed or self.classes):
            return
        merged = (renamed.get(name, name) for name in raw.classes)
        raw.classes = list(dict.fromkeys(self.classes or merged))
        kept, dropped = set(raw.classes), 0
        for image in raw.images:
            for box in image.boxes:
                box.name = renamed.get(box.name, box.name)
            dropped += sum(box.name not in kept for box in image.boxes)
            image.boxes = [box for box in image.boxes if box.name in kept]
        if not keep_emptied_images:
            raw.images = [image for image in raw.images if image.boxes]
        if dropped:
            raw.notes.append(f"data.classes leaves out {dropped} labels of other classes.")

    def _renamed(self) -> dict[str, str]:
        renamed: dict[str, str] = {}
        for target, sources in (self.merge or {}).items():
            for source in sources:
                if renamed.setdefault(source, target) != target:
                    raise UserError(
                        f"data.merge puts {source} into both {renamed[source]} and {target}. "
                        "Choose one."
                    )
        return renamed


EVERYTHING = Selection()


def _require(key: str, name: str, classes: Sequence[str]) -> None:
    if name not in classes:
        close = difflib.get_close_matches(name, classes, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(classes)}."
        raise UserError(f"{key}: the data has no class {name}. {hint}")
