"""Reading the files whose values Pillow would garble or cut to 8 bits."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, ImageFile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from fusedet.data import limits
from fusedet.data.scaling import Raster
from fusedet.errors import UserError

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_PLAIN_COLOURS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
_CONVERTED_COLOURS = (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB)
_GDAL_NODATA = 42113
_PNG_DEPTH_AT = 24
# A JPEG 2000 codestream's first marker, and how far after it the first component's depth stands.
_CODESTREAM, _DEPTH_AFTER = b"\xff\x4f\xff\x51", 42
_PNM_HEADER = re.compile(rb"P[56](?:(?:\s|#[^\r\n]*[\r\n])+(\d+)){3}\s")


@dataclass(eq=False)
class MemoryFile:
    """An image file's content, which the readers take in place of a path."""

    name: str
    content: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.name

    def open(self, mode: str = "rb") -> IO[bytes]:
        return BytesIO(self.content)

    def read_bytes(self) -> bytes:
        return self.content


File = Path | MemoryFile


def openable(file: File) -> Any:
    """What Pillow and tifffile take."""
    return file.open() if isinstance(file, MemoryFile) else file


class TiffPages:
    """The images of an open TIFF file, without its overviews and masks."""

    def __init__(self, file: tifffile.TiffFile, path: File) -> None:
        self._path = path
        stored: list[Any] = [page.aspage() for page in file.pages]
        stored = [page for page in stored if not (page.is_reduced or page.is_mask)] or stored[:1]
        self._planes = [[page] for page in stored]
        if not stored:
            raise ValueError("it has no page")
        if not (file.is_imagej or file.is_ome):
            return
        # Microscopes store each channel as a page of its own.
        sizes = zip(file.series[0].axes, file.series[0].shape, strict=True)
        outer = {axis: size for axis, size in sizes if axis not in "YXS"}
        if file.is_imagej and (stated := math.prod(outer.values())) > len(stored):
            raise ValueError(f"it lists {len(stored)} of its {stated} pages")
        if "C" in outer and math.prod(outer.values()) == len(stored):
            order = np.arange(len(stored)).reshape(*outer.values())
            order = np.moveaxis(order, list(outer).index("C"), -1).reshape(-1, outer["C"])
            self._planes = [[stored[index] for index in channels] for channels in order]

    def __len__(self) -> int:
        return len(self._planes)

    def read(self, number: int, legacy: bool = False) -> Raster | int:
        """A page's upright values or, if Pillow has to convert its colours, its index in the file.

        With `legacy`, it is read as checkpoint formats 1 and 2 knew it.
        """
        first = (planes := self._planes[number])[0]
        if first.imagewidth * first.imagelength > limits.MAX_PIXELS:
            raise limits.too_many_pixels(self._path)
        if sum(plane.nbytes for plane in planes) > limits.MAX_IMAGE_BYTES:
            raise limits.too_many_bytes(self._path)
        if len(planes) == 1 and _needs_conversion(first):
            return int(first.index)
        values = np.concatenate([_values_of(plane) for plane in planes], axis=2)
        count, extras = values.shape[2], first.extrasamples
        has_alpha = bool(extras) and extras[0] in _ALPHAS
        if first.photometric == PHOTOMETRIC.RGB:  # GDAL marks any first three bands so.
            colours = 3 if count <= 4 or legacy else 0
        else:
            colours = {1: 1, 3: 3}.get(count - has_alpha, 0)
        if first.photometric == PHOTOMETRIC.MINISWHITE and not (legacy and values.itemsize > 1):
            white = 2**first.bitspersample - 1 if values.dtype.kind == "u" else 0
            values[..., :colours] = white - values[..., :colours]
        values = upright(values, first.tags.valueof(ExifTags.Base.Orientation, 1))
        no_data = first.nodata if _GDAL_NODATA in first.tags else None
        return Raster(values, colours, has_alpha and count == colours + 1, no_data)


@contextmanager
def open_tiff(path: File) -> Iterator[TiffPages]:
    """Open a TIFF file. Whatever its damage, the block raises `ValueError` for it."""
    try:
        with tifffile.TiffFile(openable(path)) as file:
            yield TiffPages(file, path)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # tifffile has no one class for a damaged file.
        raise ValueError(error) from error


def deep_values(path: File, file: ImageFile.ImageFile) -> NDArray[Any] | None:
    """The values in a still PNG, JPEG 2000 or PPM file that Pillow has opened, if it is deep."""
    if file.format not in ("PNG", "JPEG2000", "PPM") or getattr(file, "is_animated", False):
        return None
    data = path.read_bytes()
    if file.format == "PNG":
        return imagecodecs.png_decode(data) if data[_PNG_DEPTH_AT] > 8 else None
    if file.format == "JPEG2000":
        at = data.index(_CODESTREAM) + _DEPTH_AFTER
        return imagecodecs.jpeg2k_decode(data) if data[at : at + 1] > b"\x07" else None
    if not (header := _PNM_HEADER.match(data)) or int(header[1]) <= 255:
        return None
    shape = (file.height, file.width, 3 if data.startswith(b"P6") else 1)
    return np.frombuffer(data, ">u2", math.prod(shape), header.end()).reshape(shape)


def upright(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Turn an array [H, W, ...] by its EXIF orientation."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    down, across = (-1 if orientation in flips else 1 for flips in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return values[::down, ::across]


def _needs_conversion(page: tifffile.TiffPage) -> bool:
    if isinstance(page.bitspersample, tuple) or page.bitspersample > 8:
        return page.photometric in _CONVERTED_COLOURS
    is_premultiplied = page.samplesperpixel == 4 and EXTRASAMPLE.ASSOCALPHA in page.extrasamples
    return page.bitspersample < 8 or page.photometric not in _PLAIN_COLOURS or is_premultiplied


def _values_of(page: tifffile.TiffPage) -> NDArray[Any]:
    """[H, W, bands], whether the bands are interleaved or lie one after another."""
    planes, depth, height, width, interleaved = page.shaped
    if depth > 1 or page.dtype is None or page.dtype.kind not in "uif" or not page.size:
        raise ValueError("it is no plane of integers or floats")
    values = page.asarray(maxworkers=1).reshape(planes, height, width, interleaved)
    return np.moveaxis(values, 0, 2).reshape(height, width, -1)
