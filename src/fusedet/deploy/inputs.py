"""From whatever a program holds an image in to decoded pixels."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fusedet.data.images import DecodedImage, from_pillow, read_image
from fusedet.deploy.sources import find_sources, is_glob, is_video
from fusedet.detection.structures import Size
from fusedet.errors import UserError

Layout = Literal["HWC", "CHW"]

# Grey or RGB, with or without alpha.
_CHANNELS = (1, 2, 3, 4)
# Resampling in floating point overshoots a little.
_OVERSHOOT = 0.01


def listed(images: Any) -> Any:
    """The image files of a folder or a glob, sorted by path. Anything else stays as it is."""
    if isinstance(images, str | os.PathLike) and images:
        path = Path(images).expanduser()
        if os.path.isdir(path) or is_glob(path):  # noqa: PTH112, since Path refuses long names
            return [source.path for source in find_sources(path, "images")]
    return images


def is_many(images: object) -> bool:
    if isinstance(images, np.ndarray | Tensor):
        return images.ndim == 4
    return isinstance(images, Iterable) and not isinstance(images, str | bytes)


def decoded(
    image: object, name: str, network_size: Size | None, layout: Layout | None
) -> DecodedImage:
    """One image, as evaluation would read it from a file. Errors call it `name`."""
    if isinstance(image, str | os.PathLike):
        path = Path(image).expanduser()
        if not path.is_file():
            cure = "Give the folder by itself." if path.is_dir() else "Check the path."
            raise UserError(f"{name}: {path} is not a file. {cure}")
        if is_video(path):
            raise UserError(
                f"{name}: {path} is a video. Give its frames, or use `fusedet predict`."
            )
        return read_image(path, network_size)
    if isinstance(image, Tensor):
        image = image.detach().cpu()
        image = (image.float() if image.dtype == torch.bfloat16 else image).numpy()
    if isinstance(image, np.ndarray):
        pixels = _as_bytes(_channels_last(image, name, layout), name)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if not isinstance(image, Image.Image):
        raise UserError(
            f"{name} is of type {type(image).__name__}. "
            "Give a path, a PIL image, an array or a tensor."
        )
    if 0 in image.size:
        raise UserError(f"{name} has no pixels. Check how it was cropped.")
    return from_pillow(image, network_size)


def _channels_last(array: NDArray[Any], name: str, layout: Layout | None) -> NDArray[Any]:
    if layout not in (None, *get_args(Layout)):
        raise UserError(f"layout={layout!r}: it must be 'HWC' or 'CHW'.")
    shape = f"{name} has the shape {list(array.shape)}"
    if array.size == 0:
        raise UserError(f"{shape}, and so no pixels. Check how it was cropped.")
    if array.ndim == 2:
        return array[..., None]
    fitting = [
        order
        for order, axis in (("HWC", 2), ("CHW", 0))
        if array.ndim == 3 and array.shape[axis] in _CHANNELS and layout in (None, order)
    ]
    if not fitting:
        raise UserError(
            f"{shape}, which is not HW, nor {layout or 'HWC or CHW'} with 1 to 4 channels. "
            "Give several images as a list, or as one array of four dimensions."
        )
    if len(fitting) > 1:
        raise UserError(
            f"{shape}, so its channels may be first or last. Pass layout='HWC' or layout='CHW'."
        )
    return array if fitting == ["HWC"] else array.transpose(1, 2, 0)


def _as_bytes(array: NDArray[Any], name: str) -> NDArray[Any]:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind != "f":
        raise UserError(
            f"{name} is {array.dtype}, which does not say what value is white. "
            "Give uint8, or floats from 0 to 1."
        )
    low, high = array.min(), array.max()
    if not (low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT):  # which NaN fails too
        raise UserError(
            f"{name} has values from {low:.4g} to {high:.4g}, but floats must be from 0 to 1. "
            "Divide by 255 if that is white, and do not normalise: the model does."
        )
    return (array.astype(np.float32).clip(0, 1) * 255).round().astype(np.uint8)
