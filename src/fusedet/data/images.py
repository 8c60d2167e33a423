"""Decoding images to RGB, with EXIF rotation and optional downscaling."""

import hashlib
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from fusedet.data import limits
from fusedet.data.rasters import TIFF_SIGNATURES, File, deep_values, open_tiff, openable, upright
from fusedet.data.scaling import DEFAULT_SCALING, Raster, Scaling, as_raster
from fusedet.detection.structures import Size
from fusedet.errors import UserError

# Pillow's own limit is below a 200-megapixel phone's photos.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, limits.MAX_PIXELS)

THUMBNAIL_SIDE = 16

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
# The further frames of a JPEG or a HEIC file are previews and depth maps.
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_START_OF_IMAGE, _START_OF_SCAN, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError)
# Twice the network's size leaves detail for crops. Images slightly above that are left alone.
KEPT_DETAIL, SHRINK_ABOVE = 2, 2.5
# Pillow can skip the fine detail of a larger photo, which a GPU would have to hold in full.
_MAX_PLAIN_JPEG_PIXELS = 2**22


class MissingDecoderError(UserError):
    """A format needs an extra. Unlike a damaged image, such a file is never skipped."""


class ImageInfo(NamedTuple):
    """An image's size after EXIF rotation ("upright"), and its EXIF orientation."""

    height: int
    width: int
    orientation: int = 1
    digest: str = ""
    """A hash of the file's bytes, once they have been read."""
    thumbnail: bytes = b""
    """The upright image as a square of `THUMBNAIL_SIDE` grey pixels, likewise."""
    bands: int = 0
    """How many it has, unless it is 8-bit grey or RGB."""
    is_deep: bool = False
    """Whether its values have over 8 bits, or a sign."""
    pages: int = 1

    @property
    def sideways(self) -> bool:
        return self.orientation in _SIDEWAYS_ORIENTATIONS


class Jpeg(NamedTuple):
    """An undecoded JPEG file, and the (height, width) to resize it to after decoding."""

    path: Path
    data: bytes
    shape: Size


class DecodedImage(NamedTuple):
    pixels: Any
    """RGB [H, W, 3] in uint8, possibly downscaled: an array, or a tensor on a GPU."""
    size: Size
    """The original's (height, width), after EXIF rotation."""


def inspect_image(path: Path) -> ImageInfo:
    """Describe an image's first page, and check that all of that decodes."""
    image, info = next(_pages(path, (2 * THUMBNAIL_SIDE,) * 2))
    if isinstance(image := as_raster(image), Raster) and not image.is_picture:
        info = info._replace(bands=image.values.shape[2], is_deep=image.is_deep)
        image = image._replace(colours=image.colours or 1)
    # Whatever a model's scaling is, a file has one thumbnail.
    picture = DEFAULT_SCALING.to_rgb(image, path)
    small = picture.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR).convert("L")
    with _explained(path):
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return info._replace(digest=digest, thumbnail=small.tobytes(), pages=count_pages(path))


def count_pages(path: File) -> int:
    """The pages of a TIFF file, or an animation's frames. It is 1 for a damaged file."""
    try:
        if _is_tiff(path):
            with _explained(path), open_tiff(path) as pages:
                return len(pages)
        with _opened(path) as file:
            return _frames_in(file)
    except MissingDecoderError:
        raise
    except UserError:  # Reading it gives the cause.
        return 1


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


def decode_image(
    path: Path, network_size: Size | None = None, scaling: Scaling = DEFAULT_SCALING
) -> NDArray[Any]:
    """Decode to RGB pixels [H, W, 3], shrinking each side to about twice `network_size`."""
    return read_image(path, network_size, scaling).pixels


def read_image(
    path: File, network_size: Size | None = None, scaling: Scaling = DEFAULT_SCALING
) -> DecodedImage:
    """Decode like `decode_image`, and also return the original's size."""
    return next(read_pages(path, network_size, scaling))


def read_pages(
    path: File, network_size: Size | None, scaling: Scaling, first: int = 1
) -> Iterator[DecodedImage]:
    """`read_image` for each page or frame, from the `first`, counting from 1."""
    for image, info in _pages(path, network_size, first - 1, scaling.pixel_range == "legacy"):
        yield _shrunk(scaling.to_rgb(image, path), (info.height, info.width), network_size)


def read_raster(path: Path) -> Raster:
    """The upright values of an image's first page."""
    image = as_raster(next(_pages(path))[0])
    return image if isinstance(image, Raster) else Raster.of(np.asarray(image.convert("RGB")))


def from_memory(
    image: Image.Image | Raster,
    network_size: Size | None = None,
    scaling: Scaling = DEFAULT_SCALING,
    name: str = "The image",
) -> DecodedImage:
    """Convert a Pillow image or an array as `read_image` does a file, without modifying it."""
    if isinstance(image, Raster) and image.is_picture and image.colours == 3:
        size = (image.values.shape[0], image.values.shape[1])
        if kept_size(size, network_size) == size:  # A camera may write into its array again.
            return DecodedImage(image.values.copy(), size)
    if isinstance(image, Image.Image):
        with _explained(getattr(image, "filename", "") or name):
            image = ImageOps.exif_transpose(image) or image
    picture = scaling.to_rgb(image, name)
    return _shrunk(picture, (picture.height, picture.width), network_size)


def read_plain_jpeg(path: Path, network_size: Size) -> Jpeg | None:
    """Read a JPEG undecoded, for decoding on the device.

    Returns None unless it is a whole RGB or grey JPEG of moderate size without EXIF rotation,
    which every decoder turns into the same upright pixels.
    """
    if not _signature(path).startswith(_START_OF_IMAGE):
        return None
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


def _pages(
    path: File, network_size: Size | None = None, start: int = 0, legacy: bool = False
) -> Iterator[tuple[Image.Image | Raster, ImageInfo]]:
    """Each page upright, with its values as they are stored. A JPEG may come shrunk."""
    if _is_tiff(path):
        yield from _tiff_pages(path, start, legacy)
        return
    with _opened(path) as file:
        for number in itertools.count(start):
            if number:
                if number >= _frames_in(file):
                    return
                file.seek(number)
            info = _info(file)
            values = None if legacy else deep_values(path, file)
            if values is not None:
                yield Raster.of(upright(values, info.orientation)), info
                continue
            size = kept_size((info.height, info.width), network_size)
            image = _loaded(file, path, size if info.sideways else size[::-1])
            yield image if info.orientation == 1 else ImageOps.exif_transpose(image), info


def _tiff_pages(
    path: File, start: int, legacy: bool
) -> Iterator[tuple[Image.Image | Raster, ImageInfo]]:
    with _explained(path), open_tiff(path) as pages, ExitStack() as stack:
        file = None
        for number in range(start, len(pages)):
            if isinstance(page := pages.read(number, legacy), Raster):
                yield page, ImageInfo(page.values.shape[0], page.values.shape[1])
                continue
            # Given a path, Pillow maps the file into memory, and garbles a sideways page.
            file = file or Image.open(stack.enter_context(path.open("rb")), formats=["TIFF"])
            file.seek(page)
            file.load()  # which turns it upright
            yield file, ImageInfo(file.height, file.width)


def _frames_in(file: ImageFile.ImageFile) -> int:
    return getattr(file, "n_frames", 1) if file.format in _ANIMATED_FORMATS else 1


def _signature(path: File) -> bytes:
    with _explained(path), path.open("rb") as file:
        return file.read(12)


def _is_tiff(path: File) -> bool:
    return _signature(path).startswith(TIFF_SIGNATURES)


@contextmanager
def _opened(path: File) -> Iterator[ImageFile.ImageFile]:
    """Open an image with Pillow, within the pixel limit."""
    with _explained(path), _open(path) as image:
        if image.width * image.height > limits.MAX_PIXELS:
            raise limits.too_many_pixels(path)
        yield image


def _open(path: File) -> ImageFile.ImageFile:
    try:
        # By content, but not every format that Pillow knows: some of them start other programs.
        return Image.open(openable(path), formats=_FORMATS)
    except UnidentifiedImageError:
        if _signature(path)[4:] not in (b"ftyp" + brand for brand in _HEIC_BRANDS):
            raise
    try:
        from pillow_heif import HeifImageFile
    except ModuleNotFoundError as error:
        raise MissingDecoderError(
            f"{path} is a HEIC image, which needs the package pillow-heif. "
            "Run: pip install '.[heic]'"
        ) from error
    return HeifImageFile(openable(path))


@contextmanager
def _explained(path: File | str) -> Iterator[None]:
    """Decoding errors in the block become `UserError`."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise limits.too_many_pixels(path) from error
    except _DECODING_ERRORS as error:
        cause = "it is no image" if isinstance(error, UnidentifiedImageError) else error
        raise UserError(f"{path} cannot be decoded ({cause}). Replace or remove it.") from error


def _loaded(file: ImageFile.ImageFile, path: File, least: tuple[int, int]) -> Image.Image:
    """Decode a file, at no less than the (width, height) `least`."""
    if file.format != "HEIF":  # whose draft is a thumbnail that the camera made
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
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    width, height = image.size[::-1] if orientation in _SIDEWAYS_ORIENTATIONS else image.size
    return ImageInfo(height, width, orientation)


def _bounded(side: int, network_side: int) -> int:
    return KEPT_DETAIL * network_side if side > SHRINK_ABOVE * network_side else side


def _shrunk(picture: Image.Image, size: Size, network_size: Size | None) -> DecodedImage:
    kept = kept_size(size, network_size)[::-1]
    return DecodedImage(np.asarray(picture.resize(kept, Image.Resampling.BILINEAR)), size)
