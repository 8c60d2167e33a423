"""Finding the images and splits as fusedet 0.2 did, for the models that it trained.

Under today's rules such a model could be validated on images that it was trained on.
"""

import re
from collections.abc import Collection
from pathlib import Path

from fusedet.data.images import lacks_end_marker
from fusedet.data.reading.files import FileIndex
from fusedet.data.reading.image_names import folded, without_prefix
from fusedet.data.reading.split_names import words_of

_SPLIT_WORD = re.compile(r"(train|val|test)(?:ing|id|idation)?(?:set|data|images|imgs|labels)?")


class EarlyFileIndex(FileIndex):
    """A split's word decides wherever it stands, and names have to match as they are."""

    early = True

    def split_in(self, *names: str) -> str | None:
        found = ({m[1] for m in map(_SPLIT_WORD.fullmatch, words_of(name)) if m} for name in names)
        return next((splits.pop() for splits in found if len(splits) == 1), None)

    def splits_among(self, names: Collection[str]) -> dict[str, str]:
        return {name: split for name in names if (split := self.split_in(name))}

    def split_of(self, path: Path) -> str | None:
        if self.is_one_split:
            return None
        return self.split_in(*reversed(path.parent.relative_to(self.root).parts))

    def _respelled(self, name: str, label: Path) -> list[Path]:
        from_label_studio = label.suffix.lower() == ".json"
        stem = without_prefix(name) if from_label_studio else name
        return self._images_by_stem.get(folded(stem), [])

    def _holds(self, path: Path) -> bool:
        suffix = path.suffix.lower()
        cut = suffix in (".jpg", ".jpeg", ".jfif") and lacks_end_marker(path)
        return not cut and suffix not in (".heic", ".heif", ".avif")
