"""What the loader's forked workers share: the records, and a cache of decoded images."""

import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusedet.data.loading.augmentation import Array
from fusedet.data.records import Record
from fusedet.detection import GroundTruth
from fusedet.detection.structures import Size


class PackedRecords(Sequence[Record]):
    """Records without their ids, which workers can read without copying them.

    Reading a Python object writes its reference count, so each forked worker would come to own a
    copy of a list of records.
    """

    def __init__(self, records: Sequence[Record]) -> None:
        paths = [os.fsencode(record.path) for record in records]
        self._paths = b"".join(paths)
        self._path_starts = np.cumsum([0, *map(len, paths)])
        self._sizes = np.array([(record.height, record.width) for record in records])
        truths = [record.truth for record in records]
        self._columns = [np.concatenate(column) for column in zip(*truths, strict=True)]
        self._box_starts = np.cumsum([0, *(len(truth.labels) for truth in truths)])

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: Any) -> Any:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[each] for each in place]
        path = os.fsdecode(self._paths[slice(*self._path_starts[place : place + 2])])
        boxes = slice(*self._box_starts[place : place + 2])
        height, width = self._sizes[place].tolist()
        return Record(Path(path), height, width, GroundTruth(*(c[boxes] for c in self._columns)))


class ImageCache:
    """A slot per image, filled by the first worker to decode it. Empty slots take no memory."""

    def __init__(self, sizes: Sequence[Size]) -> None:
        self._sizes = np.array(sizes, dtype=np.int64).reshape(-1, 2)
        # The memory starts with a byte for each slot that says whether it is filled.
        self._starts = np.cumsum([len(sizes), *3 * self._sizes.prod(axis=1)])
        self._memory: Array | None = None

    @property
    def bytes_needed(self) -> int:
        return int(self._starts[-1])

    def open(self) -> None:
        """Starts caching. Workers that are forked from now on share what is cached."""
        # Anonymous, since containers keep /dev/shm small.
        self._memory = np.frombuffer(mmap.mmap(-1, max(1, self.bytes_needed)), dtype=np.uint8)

    def get(self, index: int, decode: Callable[[], Array]) -> Array:
        if self._memory is None:
            return decode()
        slot = self._memory[self._starts[index] : self._starts[index + 1]]
        slot = slot.reshape(*self._sizes[index], 3)
        if not self._memory[index]:
            pixels = decode()
            if pixels.shape != slot.shape:  # Labels can state a wrong size.
                return pixels
            slot[...] = pixels
            self._memory[index] = 1
        return slot

    def __getstate__(self) -> dict[str, Any]:
        # A worker that is not forked would get a copy of its own, so it goes without.
        return vars(self) | {"_memory": None}
