"""A small generated data set: discs, squares and triangles among clutter."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pydantic import NonNegativeInt, PositiveInt

from fusedet.cache import cache_root, cached_folder
from fusedet.data.records import SPLITS
from fusedet.errors import UserError
from fusedet.settings import Settings

log = logging.getLogger(__name__)

CLASSES = ("disc", "square", "triangle")
SIDE = 128
_OBJECT_SIDES = (16, 72)
_CLASSIFIED_SIDES = (32, 96)
# One label teaches less than a scene of boxes does.
_CLASSIFIED_PER_SCENE = 3
_MAX_OBJECTS = 5
_MAX_HIDDEN = 0.35
_MIN_CONTRAST = 90
# Shapes are drawn at this multiple of the size, for smooth edges.
_OVERSAMPLING = 2

Box = tuple[int, int, int, int]


class Shapes(Settings):
    """The number of images in each split, and the seed that draws them."""

    train: PositiveInt = 480
    val: PositiveInt = 96
    test: PositiveInt = 96
    seed: NonNegativeInt = 0

    def folder(self, as_class_folders: bool = False) -> Path:
        """The set in the cache, where it is written at first use."""
        # Keyed on this file too, so that a changed generator never meets an old set.
        key = hashlib.sha256(Path(__file__).read_bytes() + repr(self).encode()).hexdigest()[:16]
        try:
            if as_class_folders:
                return cached_folder(f"data/single-shapes-{key}", self.write_class_folders)
            return cached_folder(f"data/shapes-{key}", self.write)
        except OSError as error:
            raise UserError(
                f"The cache {cache_root()} cannot be written: {error}. "
                "Set FUSEDET_CACHE to a writable folder."
            ) from error

    def write_class_folders(self, root: Path) -> None:
        """PNG files of one object each, as split/class/image."""
        log.info("Generating the shapes data set. This happens once.")
        for stream, split in enumerate(SPLITS):
            for index in range(getattr(self, split) * _CLASSIFIED_PER_SCENE):
                rng = np.random.default_rng([self.seed, len(SPLITS) + stream, index])
                label = index % len(CLASSES)
                folder = root / split / CLASSES[label]
                folder.mkdir(parents=True, exist_ok=True)
                image = _paint(rng, [(label, _random_box(rng, _CLASSIFIED_SIDES))])
                image.save(folder / f"{index:05}.png", compress_level=1)

    def write(self, root: Path) -> None:
        """PNG files with COCO labels."""
        log.info("Generating the shapes data set. This happens once.")
        for stream, split in enumerate(SPLITS):
            (root / split).mkdir(parents=True)
            images: list[dict[str, Any]] = []
            annotations: list[dict[str, Any]] = []
            for index in range(1, getattr(self, split) + 1):
                image, objects = draw_scene(np.random.default_rng([self.seed, stream, index]))
                name = f"{index:05}.png"
                image.save(root / split / name, compress_level=1)
                images.append({"id": index, "file_name": name, "width": SIDE, "height": SIDE})
                for label, (x0, y0, x1, y1) in objects:
                    ids = {"id": len(annotations) + 1, "image_id": index, "category_id": label + 1}
                    width, height = x1 - x0, y1 - y0
                    box = {"bbox": [x0, y0, width, height], "area": width * height, "iscrowd": 0}
                    annotations.append(ids | box)
            categories = [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)]
            document = {"images": images, "annotations": annotations, "categories": categories}
            (root / split / "annotations.json").write_text(json.dumps(document))


def draw_scene(rng: np.random.Generator) -> tuple[Image.Image, list[tuple[int, Box]]]:
    """An image and its (label, box) pairs. One in twenty has no object."""
    count = 0 if rng.random() < 0.05 else rng.integers(1, _MAX_OBJECTS + 1)
    objects: list[tuple[int, Box]] = []
    for _ in range(count):
        box = _random_box(rng, _OBJECT_SIDES)
        if all(_hidden_share(box, other) <= _MAX_HIDDEN for _, other in objects):
            objects.append((int(rng.integers(len(CLASSES))), box))
    return _paint(rng, objects), objects


def _random_box(rng: np.random.Generator, sides: tuple[int, int]) -> Box:
    side = np.exp(rng.uniform(*np.log(sides)))
    stretch = rng.uniform(0.85, 1.18)
    width, height = round(side * stretch), round(side / stretch)
    x, y = int(rng.integers(SIDE - width + 1)), int(rng.integers(SIDE - height + 1))
    return x, y, x + width, y + height


def _hidden_share(a: Box, b: Box) -> float:
    """The share of the smaller box that the other covers."""
    width, height = (max(0, min(a[i + 2], b[i + 2]) - max(a[i], b[i])) for i in (0, 1))
    return width * height / min((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))


def _paint(rng: np.random.Generator, objects: list[tuple[int, Box]]) -> Image.Image:
    side = SIDE * _OVERSAMPLING
    ground = rng.integers(40, 216, 3)
    blotches = (ground + rng.integers(-35, 36, (4, 4, 3))).astype(np.uint8)
    image = Image.fromarray(blotches).resize((side, side), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)

    def colour() -> tuple[int, ...]:
        while np.linalg.norm((choice := rng.integers(0, 256, 3)) - ground) < _MIN_CONTRAST:
            pass
        return tuple(choice.tolist())

    def on_canvas(box: Box) -> Box:
        x0, y0, x1, y1 = (value * _OVERSAMPLING for value in box)
        return x0, y0, x1 - 1, y1 - 1

    # The clutter has the objects' colours and sizes, so only shape tells them apart.
    for _ in range(rng.integers(2, 6)):
        pen.line(rng.integers(0, side, 4).tolist(), colour(), width=int(rng.integers(1, 5)))
    for _ in range(rng.integers(1, 4)):
        start = rng.uniform(0, 360)
        pen.arc(on_canvas(_random_box(rng, _OBJECT_SIDES)), start, start + 200, colour(), width=4)
    for _ in range(rng.integers(4, 10)):
        pen.ellipse(on_canvas(_random_box(rng, (2, 5))), colour())

    for label, box in objects:
        x0, y0, x1, y1 = corners = on_canvas(box)
        if CLASSES[label] == "disc":
            pen.ellipse(corners, colour())
        elif CLASSES[label] == "square":
            pen.rectangle(corners, colour())
        else:
            tip, base = (y0, y1) if rng.random() < 0.5 else (y1, y0)
            pen.polygon([(x0, base), (x1, base), ((x0 + x1) / 2, tip)], colour())
    pixels = np.asarray(image.reduce(_OVERSAMPLING)) + rng.normal(0, 6, (SIDE, SIDE, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
