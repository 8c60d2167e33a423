"""Moving a batch to the training device, decoding its JPEG files there, and checking that."""

import functools
import itertools
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from fusedet.data.images import decode_image, read_plain_jpeg
from fusedet.data.loading.batches import Batch, EncodedTiles, Samples, collate
from fusedet.data.loading.framing import Framing
from fusedet.data.records import Record
from fusedet.errors import first_line

log = logging.getLogger(__name__)

TRANSFER_LOCK = threading.RLock()
"""Whoever holds it keeps the loaders' threads off the GPU, where they would break a capture."""

# Decoders round and enlarge the colour planes in their own ways, which evens out over a block.
_BLOCK = 8
_MAX_GREY_LEVELS = 2.0


def has_device_decoder() -> bool:
    """Whether torchvision still has `decode_jpeg`, whose removal it has announced."""
    return hasattr(torchvision.io, "decode_jpeg")


def to_device(batch: Batch, device: torch.device, rescue: bool = True) -> Batch:
    """Move a batch to `device` and decode its JPEG files, without waiting for earlier steps.

    With `rescue`, Pillow decodes the JPEG files if the device refuses them.
    """

    def moved(table: Tensor) -> Tensor:
        if device.type == "cuda" and table.is_cpu:
            return table.pin_memory().to(device, non_blocking=True)
        return table.to(device)

    return pixels_to_device(batch, device, rescue).with_tables(moved)


def pixels_to_device(batch: Batch, device: torch.device, rescue: bool = True) -> Batch:
    """`to_device` for the pixels alone. They have arrived when it returns, on any thread."""
    pixels = batch.sources.pixels
    if batch.undecoded is None and pixels.device.type == device.type:
        return batch
    # A stream of its own lets the images arrive during the step before.
    with _input_stream(device):
        pixels = pixels.to(device, non_blocking=device.type == "cuda")
        if batch.undecoded is not None:
            images = _decode(batch.undecoded, device, rescue)
            decoded = dict(zip(batch.undecoded.rows, images, strict=True))
            pixels = _with_decoded(pixels, batch.sources.sizes, decoded)
    if device.type == "cuda":
        pixels.record_stream(torch.cuda.current_stream(device))
    return batch._replace(sources=batch.sources._replace(pixels=pixels), undecoded=None)


def _with_decoded(others: Tensor, sizes: Tensor, decoded: dict[int, Tensor]) -> Tensor:
    """Merge the tiles decoded on the device with the workers' `others`, in one padded tensor."""
    pixels = others.new_zeros(len(sizes), *sizes.amax(dim=0).tolist(), 3)
    rest = iter(others)
    for row, (height, width) in enumerate(sizes.tolist()):
        if row not in decoded:
            pixels[row, :height, :width] = next(rest)[:height, :width]
        elif decoded[row].shape[1:] == (height, width):
            pixels[row, :height, :width] = decoded[row].permute(1, 2, 0)
        else:
            pixels[row, :height, :width] = resize(decoded[row], [height, width]).permute(1, 2, 0)
    return pixels


def _decode(undecoded: EncodedTiles, device: torch.device, rescue: bool) -> list[Tensor]:
    """Decode each JPEG file to [3, H, W] on `device`."""
    files = list(undecoded.data.split(undecoded.lengths))
    try:
        images: list[Tensor] = torchvision.io.decode_jpeg(files, "RGB", device)
        return images
    except RuntimeError as error:
        if not rescue or isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
            raise
        # One odd file fails its whole batch. Pillow reads more, and names a file that it cannot.
        _warn_once(device.type)
        log.debug("%s", error)
        arrays = [decode_image(path) for path in undecoded.paths]
        return [torch.tensor(array).to(device).permute(2, 0, 1) for array in arrays]


@functools.cache
def _warn_once(device_type: str) -> None:
    log.warning(
        "A batch of JPEG files could not be decoded on %s, so Pillow reads such batches, slowly. "
        "If training slows down, set data.decode=workers.",
        device_type,
    )


@contextmanager
def _input_stream(device: torch.device) -> Iterator[None]:
    """Run the block on a side CUDA stream, and wait for that stream alone."""
    if device.type != "cuda":
        yield
        return
    with TRANSFER_LOCK, torch.cuda.stream(side := _side_stream(device)):
        yield
        # Also since nvJPEG's hardware writes without regard to its stream, into memory that was
        # freed on it. See https://github.com/pytorch/vision/pull/9606.
        side.synchronize()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def first_jpegs(records: Sequence[Record], framing: Framing, count: int) -> list[Record]:
    """The first `count` records whose JPEG files the device would decode."""
    named = (record for record in records if record.path.suffix.lower() in (".jpg", ".jpeg"))
    plain = (record for record in named if read_plain_jpeg(record.path, framing.size))
    return list(itertools.islice(plain, count))


def decoder_problem(jpegs: Sequence[Record], framing: Framing, device: torch.device) -> str | None:
    """Decode `jpegs` as one batch on `device`, and compare the pixels with Pillow's.

    Returns None if they agree, or else the problem, worded to follow "decoding" in a message.
    """
    if not has_device_decoder():
        return "is missing from this torchvision"
    samples = Samples(jpegs, framing, leave_jpegs=True)
    left = collate([samples[0, index] for index in range(len(jpegs))])
    try:
        on_device = to_device(left, device, rescue=False).sources.pixels.cpu()
    except torch.AcceleratorError:
        raise
    except RuntimeError as error:
        return f"raised {first_line(error)!r}"
    for record, got, size in zip(jpegs, on_device, left.sources.sizes.tolist(), strict=True):
        # Shrunk as the device does it. Pillow's short cut shifts fine detail.
        expected = resize(torch.tensor(decode_image(record.path)).permute(2, 0, 1), size)
        gaps = got[: size[0], : size[1]].permute(2, 0, 1).float() - expected
        levels = float(F.avg_pool2d(gaps, _BLOCK, ceil_mode=True).abs().mean())
        if levels > _MAX_GREY_LEVELS:
            return f"is {levels:.0f} grey levels off in {record.path}"
    return None
