"""From an image's stored values to 8-bit RGB: its bands, its value range and its alpha."""

import functools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from fusedet.errors import UserError

log = logging.getLogger(__name__)

Range = tuple[float, float]
"""The values that become black and white."""

_SAMPLED_PIXELS = 2**14
# Shares of the values at each end that may be outliers, and of the span by which others may exceed.
_TAIL, _HEADROOM = 0.005, 0.1
# A fill value is told only beside this many shades. It then lies this share of their span away.
_LEAST_SHADES, _FILL_DISTANCE = 16, 0.25
_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_LEGACY_WHITE_LEVELS = (1, 255, 4095, 65535)
_VALUES_AT_ONCE = 2**20
_MOSTLY = 0.9
_BACKGROUNDS = (255, 0, 128)
# In grey levels, and as a share of an image's outline.
_LEAST_CONTRAST, _MOST_HIDDEN = 48, 0.2


class Raster(NamedTuple):
    """An upright image as its file stores it."""

    values: NDArray[Any]
    """[H, W, bands], of any numeric type."""
    colours: int
    """How many of the first bands make the picture: 1, 3, or 0 if the file does not say."""
    has_alpha: bool = False
    """Whether the band after those is alpha."""
    no_data: float | None = None
    """The value of pixels that were not measured."""

    @classmethod
    def of(cls, array: NDArray[Any]) -> Self:
        """An array [H, W] or [H, W, bands]. Up to four bands are grey or RGB, and alpha."""
        count = (values := np.atleast_3d(array)).shape[2]
        return cls(values, {1: 1, 2: 1, 3: 3, 4: 3}.get(count, 0), count in (2, 4))

    @property
    def is_deep(self) -> bool:
        return self.values.dtype != np.uint8

    @property
    def is_picture(self) -> bool:
        """Whether it is 8-bit grey or RGB already, which no `Scaling` changes."""
        return not self.is_deep and self.values.shape[2] == self.colours

    def sample(self, bands: list[int], count: int = _SAMPLED_PIXELS) -> NDArray[np.float64]:
        """The measured values of `count` pixels, which are always the same ones."""
        height, width = self.values.shape[:2]
        rows, columns = np.random.default_rng(0).integers((height, width), size=(count, 2)).T
        values = self.as_floats(self.values[rows, columns][:, bands])
        return values[np.isfinite(values)]

    def as_floats(self, some: NDArray[Any]) -> NDArray[np.float64]:
        """Some of its values, with NaN for those that were not measured."""
        floats = some.astype(np.float64)
        if self.no_data is not None:
            floats[some == self.no_data] = np.nan
        return floats


@dataclass(frozen=True)
class Scaling:
    """How a model is shown the images that are not 8-bit grey or RGB."""

    pixel_range: Range | Literal["per_image", "legacy"] | None = None
    """For deep images. None, for a model that has seen none, measures each as "per_image" does."""
    bands: tuple[int, ...] | None = None
    """The grey band, or the red, green and blue ones, counted from 1."""

    @classmethod
    def stored(cls, data: Mapping[str, Any]) -> Self:
        """That of the `data` section of a stored config."""
        values = data.get("pixel_range"), data.get("bands")
        pixel_range, bands = (tuple(v) if isinstance(v, list) else v for v in values)
        return cls(pixel_range, bands)

    def band_indices(self, raster: Raster, name: object) -> list[int]:
        count = raster.values.shape[2]
        if self.bands is None and not raster.colours:
            raise UserError(
                f"{name} has {count} bands, and a model takes one or three. Choose them, counting "
                "from 1, as with 'data.bands=[1,2,3]' or 'data.bands=[2]'."
            )
        if self.bands is None or raster.is_picture:
            return list(range(raster.colours))
        if max(self.bands) > count:
            raise UserError(
                f"data.bands names band {max(self.bands)}, but {name} has {count}. "
                "Give an image with all of the bands, or change data.bands."
            )
        return [band - 1 for band in self.bands]

    def to_rgb(self, image: Image.Image | Raster, name: object) -> Image.Image:
        """The picture that the model is given. Messages call the image `name`."""
        if isinstance(raster := as_raster(image), Image.Image):
            return raster.convert("RGB")
        bands = self.band_indices(raster, name)
        if raster.is_deep:
            pixels = self._to_bytes(raster, bands, name)
        else:
            pixels = raster.values[..., bands]
        picture = Image.fromarray(pixels[..., 0] if len(bands) == 1 else pixels).convert("RGB")
        if not raster.has_alpha or raster.colours in bands:
            return picture
        alpha = raster.values[..., raster.colours]
        if raster.is_deep:
            opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
            alpha = _quantised(alpha / opaque * 255)
        return _flattened(picture, Image.fromarray(alpha), self.pixel_range == "legacy")

    def _to_bytes(self, raster: Raster, bands: list[int], name: object) -> NDArray[np.uint8]:
        if self.pixel_range == "legacy":
            return _legacy_bytes(raster, bands)
        if isinstance(self.pixel_range, tuple):
            low, high = self.pixel_range
            sample = raster.sample(bands, _SAMPLED_PIXELS // 16)
            if np.sum((sample < low) | (sample > high)) > _MOSTLY * len(sample):
                log.debug("%s has values from %.6g to %.6g.", name, sample.min(), sample.max())
                _warn_once(self.pixel_range)
        else:
            low, high = display_range(raster.sample(bands))
        height, width, _ = raster.values.shape
        pixels = np.empty((height, width, len(bands)), np.uint8)
        step = max(1, _VALUES_AT_ONCE // width)  # A whole scene in float64 would take gigabytes.
        for rows in (slice(top, top + step) for top in range(0, height, step)):
            values = raster.as_floats(raster.values[rows][..., bands]).clip(low, high)
            pixels[rows] = _quantised((values - low) * (255 / (high - low)))
        return pixels


DEFAULT_SCALING = Scaling()


def as_raster(image: Image.Image | Raster) -> Image.Image | Raster:
    """A Pillow image's values, unless it is a picture that `convert` turns into RGB."""
    if isinstance(image, Raster):
        return image
    if image.mode[0] in "IF":
        return Raster.of(np.asarray(image))
    if image.has_transparency_data:
        return Raster.of(np.asarray(image if image.mode == "LA" else image.convert("RGBA")))
    return image


def display_range(*samples: NDArray[np.float64]) -> Range:
    """The range that covers each sample but for its outliers.

    Where that fills half of a usual range, such as that of 12 bits, it is the usual one.
    """
    ends = np.array([robust_range(sample) for sample in samples if len(sample)] or [(0, 0)])
    low, high = float(ends.min()), float(ends.max())
    white = next((top for top in _WHITE_LEVELS if high <= top), math.inf)
    if low >= 0 and (high - low >= white / 2 or low == high < white):
        return 0.0, float(white)
    if low == high:
        return min(low, 0.0), max(high, 0.0)
    digits = 3 - math.floor(math.log10(high - low))
    return round(low, digits), round(high, digits)


def robust_range(sample: NDArray[np.float64]) -> Range:
    """The least and the greatest value, without hot pixels and without a far-off fill value."""
    low, high = np.quantile(sample, [_TAIL, 1 - _TAIL], method="nearest")
    if low == high:  # Small objects on an even ground are no outliers.
        return float(sample.min()), float(sample.max())
    levels = np.unique(sample[(sample >= low) & (sample <= high)])
    if len(levels) > _LEAST_SHADES:
        span = levels[-2] - levels[1]
        if levels[1] - low > span:
            low = levels[1] - _FILL_DISTANCE * span
        if high - levels[-2] > span:
            high = levels[-2] + _FILL_DISTANCE * span
    room = _HEADROOM * (high - low)
    near = sample[(sample >= low - room) & (sample <= high + room)]
    return float(near.min(initial=low)), float(near.max(initial=high))


def range_text(pixel_range: Range | str | None) -> str:
    """A value of `data.pixel_range`, as the command line takes it."""
    if isinstance(pixel_range, tuple):
        return "[{:.12g},{:.12g}]".format(*pixel_range)
    return pixel_range or "null"


def _quantised(levels: NDArray[Any]) -> NDArray[np.uint8]:
    return np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8)


def _legacy_bytes(raster: Raster, bands: list[int]) -> NDArray[np.uint8]:
    """The scaling of checkpoint formats 1 and 2: the high byte, or a grey image's own maximum."""
    values = raster.values[..., bands]
    if raster.values.shape[2] > 1 and values.dtype.kind == "u" and values.itemsize == 2:
        return (values >> 8).astype(np.uint8)
    values = np.nan_to_num(values.astype(np.float64))
    white = next((top for top in _LEGACY_WHITE_LEVELS if values.max() <= top), values.max())
    return _quantised(values.clip(min=0) * (255 / white))


@functools.cache
def _warn_once(pixel_range: Range) -> None:
    log.warning(
        "Warning: an image lies almost wholly outside of data.pixel_range=%s, so the model sees "
        "it as black or white. If it is from another camera, set that camera's range.",
        range_text(pixel_range),
    )


def _flattened(picture: Image.Image, alpha: Image.Image, legacy: bool) -> Image.Image:
    """The picture on white or, if its outline would not show there, on black or grey."""
    counts, area = alpha.histogram(), alpha.width * alpha.height
    if area in (counts[0], counts[255]):  # Some programs write zeros for no alpha.
        return picture
    # Near infrared is often marked as alpha, but a real one is mostly clear or opaque.
    is_band = counts[0] + counts[255] < area / 2
    if (legacy or is_band) and picture.getcolors(1) is None:
        return picture
    on_outline = np.asarray(alpha.filter(ImageFilter.BoxBlur(1))) < 255
    shades, weights = (np.asarray(plane)[on_outline] for plane in (picture.convert("L"), alpha))
    ink = np.bincount(shades, weights, 256)

    def hidden(background: int) -> float:
        alike = abs(np.arange(256) - background) < _LEAST_CONTRAST
        return max(ink[alike].sum(), _MOST_HIDDEN * ink.sum())

    ground = Image.new("RGB", picture.size, (min(_BACKGROUNDS, key=hidden),) * 3)
    return Image.composite(picture, ground, alpha)
