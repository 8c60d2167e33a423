"""From whatever a program holds an image in to decoded pixels."""

import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageFile
from torch import Tensor

from fusedet.data.images import (
    DecodedImage,
    count_pages,
    from_memory,
    kept_size,
    read_image,
    read_pages,
)
from fusedet.data.loading.framing import Framing
from fusedet.data.loading.transfer import TRANSFER_LOCK
from fusedet.data.rasters import File, MemoryFile
from fusedet.data.scaling import Raster, Scaling
from fusedet.deploy.sources import find_sources, is_address, is_glob, is_video
from fusedet.detection.structures import Size
from fusedet.errors import UserError

Layout = Literal["HWC", "CHW"]

# Grey or RGB, with or without alpha.
_MOST_CHANNELS = 4
# Resampling in floating point overshoots a little.
_OVERSHOOT = 0.01
# Pillow cuts these formats' deep colour to 8 bits as it loads them.
_DEEP_FORMATS = ("PNG", "TIFF", "JPEG2000", "PPM")


class PagedFile(NamedTuple):
    """A file that gives an image for each of its pages or frames."""

    path: File


class Input(NamedTuple):
    given: Any
    """The path or the object that it came from."""
    image: DecodedImage
    page: int | None = None
    """It counts from 1, in a file of several."""


def listed(images: Any) -> Any:
    """A folder's or a glob's images by their paths, or a paged file in a list, or else `images`."""
    if isinstance(images := _as_file(images, "images"), MemoryFile):
        return [PagedFile(images)] if count_pages(images) > 1 else images
    if not (isinstance(images, str | os.PathLike) and images) or is_address(images):
        return images
    path = Path(images).expanduser()
    if os.path.isdir(path) or is_glob(path):  # noqa: PTH112, since Path refuses long names
        paths = (source.path for source in find_sources(path, "images"))
        return [PagedFile(path) if count_pages(path) > 1 else path for path in paths]
    return [PagedFile(path)] if path.is_file() and count_pages(path) > 1 else images


def are_files(images: object) -> bool:
    """Whether it is a list of encoded images, which any thread may decode at any time."""
    encoded = str | os.PathLike | bytes | PagedFile
    return isinstance(images, list | tuple) and all(isinstance(each, encoded) for each in images)


def each_decoded(
    images: Any, framing: Framing, layout: Layout | None, device: torch.device
) -> Iterator[Input]:
    """Decodes what `listed` gives, one image at a time, for a model on `device`."""
    many, reading = is_many(images), (framing.decoded_for, framing.scaling)
    for index, image in enumerate(images if many else [images]):
        name = f"images[{index}]" if many else "images"
        if isinstance(image := _as_file(image, name), PagedFile):
            pages = enumerate(read_pages(image.path, *reading), start=1)
            yield from (Input(image.path, page, number) for number, page in pages)
        elif stays_on(device, image) and (own := _on_device(image, name, framing, layout)):
            yield Input(image, own)
        else:
            yield Input(image, decoded(image, name, *reading, layout))


def is_many(images: object) -> bool:
    if isinstance(images, np.ndarray | Tensor):
        return images.ndim == 4
    return isinstance(images, Iterable) and not isinstance(images, str | bytes)


def stays_on(device: torch.device, image: object) -> bool:
    return isinstance(image, Tensor) and image.device.type == device.type != "cpu"


def decoded(
    image: object, name: str, network_size: Size | None, scaling: Scaling, layout: Layout | None
) -> DecodedImage:
    """One image, as evaluation would read it from a file. Errors call it `name`."""
    if isinstance(image := _as_file(image, name), str | os.PathLike):
        image = _image_path(image, name)
    if isinstance(image, File):
        if (pages := count_pages(image)) > 1:  # The results would no longer match the list.
            place = f"{name}: {image}" if isinstance(image, Path) else name
            raise UserError(f"{place} has {pages} pages or frames. Give it by itself.")
        return read_image(image, network_size, scaling)
    if isinstance(image, ImageFile.ImageFile) and _is_unread(image):
        return read_image(Path(os.fsdecode(image.filename)), network_size, scaling)
    if isinstance(image, Tensor):
        image = image.detach().cpu()
        image = (image.float() if image.dtype == torch.bfloat16 else image).numpy()
    if isinstance(image, np.ndarray):
        values = _as_stored(_channels_last(image, name, layout, scaling.bands), name, scaling)
        return from_memory(Raster.of(values), network_size, scaling, name)
    if not isinstance(image, Image.Image):
        raise UserError(
            f"{name} is of type {type(image).__name__}. "
            "Give a path, a file's bytes, a PIL image, an array or a tensor."
        )
    if 0 in image.size:
        raise UserError(f"{name} has no pixels. Check how it was cropped.")
    return from_memory(image, network_size, scaling, name)


def shrunk_on_device(pixels: Tensor, network_size: Size | None) -> DecodedImage:
    """`from_memory` for RGB bytes [H, W, 3] that stay on their device."""
    size = (pixels.shape[0], pixels.shape[1])
    if (kept := kept_size(size, network_size)) == size:
        return DecodedImage(pixels.clone(), size)  # A decoder may write into its tensor again.
    planes = pixels.permute(2, 0, 1)[None].float()
    planes = F.interpolate(planes, kept, mode="bilinear", antialias=True)
    return DecodedImage(planes[0].permute(1, 2, 0).round().to(torch.uint8), size)


def _on_device(
    image: Tensor, name: str, framing: Framing, layout: Layout | None
) -> DecodedImage | None:
    """A finished grey or RGB picture. Alpha and a camera's own values are left to `decoded`."""
    pixels = _channels_last(image.detach(), name, layout, framing.scaling.bands)
    if pixels.shape[2] not in (1, 3):
        return None
    if pixels.is_floating_point() and framing.scaling.pixel_range in (None, "legacy"):
        with TRANSFER_LOCK:  # Waiting for the GPU would break another thread's capture.
            low, high = torch.stack(pixels.aminmax()).tolist()
        _check_unit_range(low, high, name)
        pixels = (pixels.float().clamp(0, 1) * 255).round().to(torch.uint8)
    if pixels.dtype != torch.uint8:
        return None
    return shrunk_on_device(pixels.expand(-1, -1, 3), framing.decoded_for)


def _as_file(image: Any, name: str) -> Any:
    """A `MemoryFile` for bytes and file objects. Anything else stays."""
    if isinstance(image, io.TextIOBase):
        raise UserError(f"{name} is open as text. Open it with the mode 'rb'.")
    if hasattr(image, "read"):
        if getattr(image, "seekable", bool)():  # It may just have been written.
            image.seek(0)
        image = image.read()
    is_encoded = isinstance(image, bytes | bytearray | memoryview)
    return MemoryFile(name, bytes(image)) if is_encoded else image


def _image_path(given: str | os.PathLike[str], name: str) -> Path:
    if is_address(given):
        raise UserError(f"{name}: {given} is an address. Give the file's bytes, or use `stream`.")
    if not (path := Path(given).expanduser()).is_file():
        cure = "Give the folder by itself." if path.is_dir() else "Check the path."
        raise UserError(f"{name}: {path} is not a file. {cure}")
    if is_video(path):
        raise UserError(f"{name}: {path} is a video. Use `stream` for it.")
    return path


def _is_unread(image: ImageFile.ImageFile) -> bool:
    """Whether its file holds the same image, perhaps with more bits than Pillow would give."""
    untouched = image.format in _DEEP_FORMATS and image.tile and image.tell() == 0
    return bool(untouched) and Path(os.fsdecode(image.filename)).is_file()


def _channels_last(
    array: Any, name: str, layout: Layout | None, bands: tuple[int, ...] | None
) -> Any:
    if layout not in (None, *get_args(Layout)):
        raise UserError(f"layout={layout!r}: it must be 'HWC' or 'CHW'.")
    shape = f"{name} has the shape {list(array.shape)}"
    if 0 in array.shape:
        raise UserError(f"{shape}, and so no pixels. Check how it was cropped.")
    if array.ndim == 2:
        return array[..., None]
    axes = (("HWC", 2), ("CHW", 0)) if array.ndim == 3 else ()
    counts = {order: array.shape[axis] for order, axis in axes if layout in (None, order)}
    # A model that chooses bands takes any number of them, on the shorter axis.
    most = max(_MOST_CHANNELS, min(counts.values(), default=0) if bands else 0)
    fitting = [order for order, count in counts.items() if count <= most]
    if not fitting:
        raise UserError(
            f"{shape}, which is not HW, nor {layout or 'HWC or CHW'} with 1 to 4 channels. "
            "Give several images as a list, or as one array of four dimensions."
        )
    if len(fitting) > 1:
        raise UserError(
            f"{shape}, so its channels may be first or last. Pass layout='HWC' or layout='CHW'."
        )
    return array if fitting == ["HWC"] else array.swapaxes(0, 1).swapaxes(1, 2)


def _as_stored(array: NDArray[Any], name: str, scaling: Scaling) -> NDArray[Any]:
    """A camera's values if the model was trained on deep images, and otherwise 8 bits."""
    if array.dtype == np.uint8 or _are_measurements(array, scaling):
        return array
    if array.dtype.kind != "f":
        raise UserError(
            f"{name} is {array.dtype}, which does not say what value is white. "
            "Give uint8, or floats from 0 to 1."
        )
    _check_unit_range(array.min(), array.max(), name)
    return (array.astype(np.float32).clip(0, 1) * 255).round().astype(np.uint8)


def _check_unit_range(low: float, high: float, name: str) -> None:
    if not (low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT):  # which NaN fails too
        raise UserError(
            f"{name} has values from {low:.4g} to {high:.4g}, but floats must be from 0 to 1. "
            "Divide by 255 if that is white, and do not normalise: the model does."
        )


def _are_measurements(array: NDArray[Any], scaling: Scaling) -> bool:
    if array.dtype.kind not in "uif" or scaling.pixel_range in (None, "legacy"):
        return False
    if array.dtype.kind != "f" or not isinstance(scaling.pixel_range, tuple):
        return True
    # Floats from 0 to 1 are a picture wherever the model's range would make them all one grey.
    low, high = scaling.pixel_range
    is_flat = min(high, 1) - max(low, 0) <= (high - low) / 255
    return not (is_flat and -_OVERSHOOT <= array.min() < array.max() <= 1 + _OVERSHOOT)
