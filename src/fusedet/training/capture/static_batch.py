"""A graph's inputs: a batch and a few numbers, at addresses on the device that never change."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fusedet.data.loading.batches import Batch
from fusedet.data.loading.mosaic import TILES
from fusedet.data.loading.render import Sources
from fusedet.detection import Targets
from fusedet.detection.structures import PADDING_LABEL

# As torch's allocator aligns, since compiled kernels count on that.
_ALIGNMENT = 256
# A source image that outgrows the buffer costs a new graph, so the buffer then gets room to spare.
_GROWTH = 1.25


def room_for_pixels(batch: Batch, present: Tensor | None) -> Tensor:
    """The `present` buffer if it holds the batch's source images, or else a larger one."""
    pixels, images = batch.sources.pixels, len(batch.indices)
    tiles, height, width, channels = pixels.shape
    tiles = images if tiles == images else TILES * images
    if present is None:
        return pixels.new_zeros(tiles, height, width, channels)
    if fits(pixels, present):
        return present
    sides = zip((height, width), present.shape[1:3], strict=True)
    height, width = (room if side <= room else int(_GROWTH * side) for side, room in sides)
    return pixels.new_zeros(max(tiles, len(present)), height, width, channels)


def fits(pixels: Tensor, room: Tensor) -> bool:
    return all(needed <= given for needed, given in zip(pixels.shape, room.shape, strict=True))


class StaticBatch:
    """Takes any batch that fits, padded with empty tiles and boxes, in two copies.

    One is of the pixels, which are on the device already. All else is on the host, and is packed
    into one block there.

    Args:
        like: A batch with the number of images and the size of all that it will take.
        pixels: The buffer for the source images, which other graphs may share.
        boxes: The most boxes that an image may have.
        scalars: How many numbers come with each batch.
    """

    def __init__(self, like: Batch, pixels: Tensor, boxes: int, scalars: int) -> None:
        images, tiles = len(like.indices), len(pixels)
        tables = _tables(like, [0.0] * scalars)
        shapes = {name: table.shape for name, table in tables.items()}
        shapes |= {name: (tiles, *shapes[name][1:]) for name in Sources._fields[1:]}
        shapes |= {"owners": (tiles - images,), "boxes": (images, boxes, 4)}
        shapes["labels"] = (images, boxes)
        blanks = {name: np.zeros(shapes[name], table.dtype) for name, table in tables.items()}
        starts = np.cumsum([0, *(t.nbytes + -t.nbytes % _ALIGNMENT for t in blanks.values())])
        self._layout = {
            name: (blank.shape, blank.dtype, int(start))
            for (name, blank), start in zip(blanks.items(), starts, strict=False)
        }
        self._blank = np.zeros(starts[-1], np.uint8)
        self._table(self._blank, "labels").fill(PADDING_LABEL)
        self._block = pixels.new_zeros(len(self._blank))

        def on_device(name: str) -> Tensor:
            blank, start = torch.from_numpy(blanks[name]), self._layout[name][2]
            return self._block[start : start + blank.nbytes].view(blank.dtype).view(blank.shape)

        self.scalars = on_device("scalars")
        self.batch = like._replace(
            sources=Sources(pixels, *map(on_device, Sources._fields[1:])),
            targets=Targets(*map(on_device, Targets._fields)),
            angles=None if like.angles is None else on_device("angles"),
        )

    def load(self, batch: Batch, scalars: Sequence[float]) -> None:
        pixels = batch.sources.pixels
        self.batch.sources.pixels[_corner(pixels.shape)].copy_(pixels)
        # A new one each time: the last may still be on its way, and torch keeps track of that.
        staged = torch.empty(len(self._blank), dtype=torch.uint8, pin_memory=pixels.is_cuda)
        block = staged.numpy()
        block[:] = self._blank
        for name, table in _tables(batch, scalars).items():
            self._table(block, name)[_corner(table.shape)] = table
        self._block.copy_(staged, non_blocking=True)

    def _table(self, block: np.ndarray, name: str) -> np.ndarray:
        shape, dtype, start = self._layout[name]
        return np.ndarray(shape, dtype, block, start)


def _tables(batch: Batch, scalars: Sequence[float]) -> dict[str, np.ndarray]:
    tensors = batch.sources._asdict() | batch.targets._asdict() | {"angles": batch.angles}
    del tensors["pixels"]
    arrays = {name: tensor.numpy() for name, tensor in tensors.items() if tensor is not None}
    return arrays | {"scalars": np.array(scalars, np.float32)}


def _corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))
