"""Decoding images to RGB, with EXIF rotation and optional downscaling."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pi_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from fusedet.data import limits
from fusedet.detection.structures import Size
from fusedet.errors import UserError

# Pillow's own limit is below a 200-megapixel phone's photos.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, limits.MAX_PIXELS)
pi_heif.register_heif_opener()

THUMBNAIL_SIDE = 16

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError)
# Twice the network's size leaves detail for crops. Images slightly above that are left alone.
_KEPT_DETAIL, _SHRINK_ABOVE = 2, 2.5
# Pillow can skip the fine detail of a larger photo, which a GPU would have to hold in full.
_MAX_PLAIN_JPEG_PIXELS = 2**22
_WHITE_LEVELS = (1, 255, 4095, 65535)


class ImageInfo(NamedTuple):
    """An image's size after EXIF rotation ("upright"), and its EXIF orientation."""

    height: int
    width: int
    orientation: int = 1
    digest: str = ""
    """A hash of the file's bytes, once they have been read."""
    thumbnail: bytes = b""
    """The upright image as a square of `THUMBNAIL_SIDE` grey pixels, likewise."""

    @property
    def sideways(self) -> bool:
        return self.orientation in _SIDEWAYS_ORIENTATIONS


class Jpeg(NamedTuple):
    """An undecoded JPEG file, and the (height, width) to resize it to after decoding."""

    path: Path
    data: bytes
    shape: Size


class DecodedImage(NamedTuple):
    pixels: NDArray[Any]
    """RGB [H, W, 3], possibly downscaled."""
    size: Size
    """The original's (height, width), after EXIF rotation."""


def inspect_image(path: Path) -> ImageInfo:
    """Describe an image, and check that the whole file decodes."""
    with _opened(path) as file:
        info = _info(file)
        image = _loaded(file, path, (4 * THUMBNAIL_SIDE,) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        small = _as_rgb(image).resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        return info._replace(digest=digest, thumbnail=small.convert("L").tobytes())


def lacks_end_marker(path: Path) -> bool:
    """Whether a file is a JPEG that decodes only once its end marker is added."""
    try:
        with _opened(path) as file:
            return _loaded(file, path, (1, 1)) is not file
    except UserError:
        return False


def is_single_channel(path: Path) -> bool:
    """Whether a file stores one value for each pixel, as a mask does."""
    try:
        with _opened(path) as image:
            return image.format != "JPEG" and len(image.getbands()) == 1
    except UserError:
        return False


def decode_image(path: Path, network_size: Size | None = None) -> NDArray[Any]:
    """Decode to RGB pixels [H, W, 3], shrinking each side to about twice `network_size`."""
    return read_image(path, network_size).pixels


def read_image(path: Path, network_size: Size | None = None) -> DecodedImage:
    """Decode like `decode_image`, and also return the original's size."""
    with _opened(path) as file:
        info = _info(file)
        size = kept_size((info.height, info.width), network_size)[::-1]
        image = _loaded(file, path, size[::-1] if info.sideways else size)
        ImageOps.exif_transpose(image, in_place=True)
        return DecodedImage(_resized(image, size), (info.height, info.width))


def from_pillow(image: Image.Image, network_size: Size | None = None) -> DecodedImage:
    """Convert a Pillow image as `read_image` does a file, without modifying it."""
    try:
        upright = ImageOps.exif_transpose(image) or image
    except _DECODING_ERRORS as error:
        raise _undecodable(getattr(image, "filename", "") or "The image", error) from error
    size = (upright.height, upright.width)
    return DecodedImage(_resized(upright, kept_size(size, network_size)[::-1]), size)


def read_plain_jpeg(path: Path, network_size: Size) -> Jpeg | None:
    """Read a JPEG undecoded, for decoding on the device.

    Returns None unless it is a whole RGB or grey JPEG of moderate size without EXIF rotation,
    which every decoder turns into the same upright pixels.
    """
    with _opened(path) as file:
        if file.format != "JPEG" or file.mode not in ("RGB", "L"):
            return None
        height, width, orientation = _info(file)[:3]
        if orientation != 1 or height * width > _MAX_PLAIN_JPEG_PIXELS:
            return None
        data = path.read_bytes()
        if data.rfind(_END_OF_IMAGE) < data.rfind(_START_OF_SCAN):
            return None
        return Jpeg(path, data, kept_size((height, width), network_size))


def kept_size(size: Size, network_size: Size | None) -> Size:
    """The size that `decode_image` gives for an upright image of `size`."""
    if network_size is None:
        return size
    return _bounded(size[0], network_size[0]), _bounded(size[1], network_size[1])


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Open an image within the pixel limit. Decoding errors in the block become `UserError`."""
    try:
        # By content, but not every format that Pillow knows: some of them start other programs.
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > limits.MAX_PIXELS:
                raise limits.too_many_pixels(path)
            yield image
    except Image.DecompressionBombError as error:
        raise limits.too_many_pixels(path) from error
    except _DECODING_ERRORS as error:
        raise _undecodable(path, error) from error


def _loaded(file: ImageFile.ImageFile, path: Path, least: tuple[int, int]) -> Image.Image:
    """Decode a file, at no less than the (width, height) `least`."""
    file.draft(None, least)
    try:
        file.load()
    except OSError:
        if file.format not in ("JPEG", "MPO"):
            raise
        # If only the end marker is missing, nothing that is put before it changes a pixel.
        data = path.read_bytes()
        ended, padded = (
            Image.open(BytesIO(data + filler + _END_OF_IMAGE))
            for filler in (b"", bytes(range(255)))
        )
        if ended.tobytes() != padded.tobytes():
            raise
        return ended
    return file


def _info(image: Image.Image) -> ImageInfo:
    if image.format == "TIFF":
        image.load()  # Pillow turns these upright as it loads them.
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    width, height = image.size[::-1] if orientation in _SIDEWAYS_ORIENTATIONS else image.size
    return ImageInfo(height, width, orientation)


def _bounded(side: int, network_side: int) -> int:
    return _KEPT_DETAIL * network_side if side > _SHRINK_ABOVE * network_side else side


def _resized(image: Image.Image, width_height: tuple[int, int]) -> NDArray[Any]:
    return np.asarray(_as_rgb(image).resize(width_height, Image.Resampling.BILINEAR))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # convert() would clip integer and float pixels at 255.
        values = np.nan_to_num(np.asarray(image, dtype=np.float64))
        # Files do not say how much of their range they use: cameras often fill only 12 bits.
        white = next((top for top in _WHITE_LEVELS if values.max() <= top), values.max())
        image = Image.fromarray((values.clip(min=0) * (255 / white)).round().astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    return image.convert("RGB")


def _undecodable(path: Path | str, error: Exception) -> UserError:
    return UserError(f"{path} cannot be decoded ({error}). Replace or remove it.")
