"""Measuring `tile=true`: the mAP50 of single images, and of the same images pasted into grids.

python -m fusedet.bench.tiled_grids CKPT
"""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from fusedet.checkpoints.reader import read_checkpoint
from fusedet.data import DetectionData, Record
from fusedet.data.config import DataConfig
from fusedet.data.dataset import load_data
from fusedet.data.images import decode_image
from fusedet.data.loading.large_images import typical_view
from fusedet.deploy import Predictor, load
from fusedet.deploy.evaluator import DetectionEvaluator
from fusedet.detection import GroundTruth
from fusedet.settings import checked


def paste_grids(records: Sequence[Record], folder: Path, side: int = 4) -> list[Record]:
    """Paste the images at their own size into grids, whose cells fit the largest of them."""
    cell = np.max([(record.width, record.height) for record in records], axis=0)
    grids: list[Record] = []
    for start in range(0, len(records), side**2):
        picture, truths = Image.new("RGB", tuple((side * cell).tolist()), "grey"), []
        for place, record in enumerate(records[start : start + side**2]):
            corner = cell * divmod(place, side)[::-1]
            picture.paste(Image.fromarray(decode_image(record.path)), tuple(corner.tolist()))
            truths.append(record.truth._replace(boxes=record.truth.boxes + np.tile(corner, 2)))
        picture.save(path := folder / f"grid_{len(grids)}.png", compress_level=1)
        truth = GroundTruth(*map(np.concatenate, zip(*truths, strict=True)))
        grids.append(Record(path, picture.height, picture.width, truth))
    return grids


def compare(predictor: Predictor, data: DetectionData, folder: Path) -> dict[str, float]:
    """The mAP50 on the val images, and on their grids without tiles and with them."""
    grids = replace(data, splits={"val": paste_grids(data.splits["val"], folder)})
    figures = {}
    for name, images, tile in (
        ("single images", data, False),
        ("grids, shrunk", grids, False),
        ("grids, tiled", grids, True),
    ):
        own = predictor.with_tiles(tile)
        evaluator = DetectionEvaluator(own.classes, own.framing, images, "val")
        figures[name] = evaluator.metrics(evaluator.run_split(own))["map50"]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ckpt", type=Path)
    stored = read_checkpoint(parser.parse_args().ckpt)
    config = checked(DataConfig, stored.config["data"], "data")
    data, predictor = (
        load_data(config, ["train", "val"], "detect", scored=stored),
        load(stored.path),
    )
    # Not every checkpoint records it.
    size = config.tile_size or typical_view(data.splits["train"], config.framing)
    predictor.framing = replace(predictor.framing, tile_size=size)
    print("Tiles of {}x{} px.".format(*size))
    with tempfile.TemporaryDirectory() as scratch:
        for name, figure in compare(predictor, data, Path(scratch)).items():
            print(f"{name}: mAP50 {figure:.3f}")


if __name__ == "__main__":
    main()
