"""Generated photos and clips, as records whose files need not exist."""

import hashlib
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from fusedet.data import DetectionData, Record
from fusedet.data.images import THUMBNAIL_SIDE
from fusedet.detection import GroundTruth

SIZE = (96, 64)


def scenery(seed, width=SIZE[0]):
    coarse = np.random.default_rng([seed, 1]).integers(40, 216, (6, width // 12), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, SIZE[1]), Image.Resampling.BICUBIC)


def objects(seed, side=14, count=3):
    corners = np.random.default_rng([seed, 2]).uniform(0, np.subtract(SIZE, side), (count, 2))
    return np.hstack((corners, corners + side))


def record(name, background, boxes, quality=95, labels=0):
    picture, file = background.copy(), io.BytesIO()
    for box in boxes.tolist():
        ImageDraw.Draw(picture).ellipse(box, fill=10)
    grain = np.random.default_rng(list(name.encode())).normal(0, 2, SIZE[::-1])
    Image.fromarray((picture + grain).clip(0, 255).astype(np.uint8)).save(
        file, "JPEG", quality=quality
    )
    thumbnail = Image.open(file).resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR).tobytes()
    flags = np.zeros(len(boxes), bool)
    truth = GroundTruth(boxes, np.full(len(boxes), labels), np.ones(len(boxes)), flags, flags)
    digest = hashlib.sha256(file.getvalue()).hexdigest()[:16]
    return Record(Path(name), *SIZE[::-1], truth, None, digest, thumbnail)


def photo(seed, name=None, **settings):
    return record(name or f"IMG_{seed}.jpg", scenery(seed), objects(seed), **settings)


def clip(seed, frames, name, pan=0.5, labels=0):
    """A camera that pans by this many pixels a frame, while its objects drift."""
    wide, start, end = (
        scenery(seed, SIZE[0] + int(pan * frames) + 12),
        objects(seed),
        objects(seed + 999),
    )
    for frame in range(frames):
        view = wide.crop((round(pan * frame), 0, round(pan * frame) + SIZE[0], SIZE[1]))
        yield record(name(frame), view, start + (end - start) * frame / frames, labels=labels)


def data_of(train, **others):
    return DetectionData("", ["a", "b"], {"train": list(train), **others})
