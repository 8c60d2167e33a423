import json
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.cli.conftest import metrics_of
from tests.programs import run_python

# getrusage's peak would start at the size of the parent, pytest.
MEASURED = """
import pathlib, sys
from fusedet import cli

cli.main(sys.argv[1:])
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def write_crowds(root, split, images, boxes=3000, side=640):
    rng, folder = np.random.default_rng(images), root / split
    folder.mkdir(parents=True)
    labels = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "cell"}]}
    for image in range(images):
        picture = Image.new("RGB", (side, side))
        for x, y, size in rng.uniform((0, 0, 6), (side - 24, side - 24, 24), (boxes, 3)).tolist():
            ImageDraw.Draw(picture).ellipse((x, y, x + size, y + size), outline="white")
            box = {"image_id": image, "category_id": 1, "bbox": [x, y, size, size]}
            labels["annotations"].append(box | {"id": len(labels["annotations"]) + 1})
        picture.save(folder / f"{split}{image}.png")
        labels["images"].append(
            {"id": image, "file_name": f"{split}{image}.png", "width": side, "height": side}
        )
    (folder / "_annotations.coco.json").write_text(json.dumps(labels))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_the_tuned_recipe_trains_on_3000_boxes_an_image_in_2500_mb(tmp_path):
    """An epoch of mosaics and one of whole images, at the recipe's size and batch."""
    write_crowds(tmp_path / "data", "train", 16)
    write_crowds(tmp_path / "data", "valid", 8)
    data = ("data=folder", f"data.root={tmp_path / 'data'}", "data.augment.plain_share=0.5")
    model = ("model=ssd_resnet_plus", "model.pretrained=false", "ops=fused")
    model += ("model.backbone.frozen_stages=1",)  # as with the recipe's pretrained weights
    own = ("trainer.max_epochs=2", "trainer.accelerator=cpu", f"run_dir={tmp_path / 'run'}")
    printed = run_python(MEASURED, "train", *data, *model, *own).stdout
    assert "From epoch 2 it trains on whole images" in printed
    assert metrics_of(tmp_path / "run")["epoch"] == 2
    assert 1024 * int(printed.split()[-1]) <= 2.5e9
