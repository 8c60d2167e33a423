"""Generated folders that rebuild the faults in other trainers' bug reports."""

import json
from pathlib import Path

import pytest

from fusedet.data import read_folder
from tests.data.files import understood

CASES = Path(__file__).with_name("cases")


@pytest.mark.parametrize("name", sorted(path.name for path in CASES.iterdir() if path.is_dir()))
def test_a_case_gives_its_boxes_and_splits(name):
    expected = json.loads((CASES / f"{name}.expected.json").read_text())
    splits = understood(read_folder(CASES / name))
    boxes = [
        [stem, label, x0, y0, round(x1 - x0, 3), round(y1 - y0, 3)]
        for images in splits.values()
        for stem, objects in images.items()
        for label, (x0, y0, x1, y1) in objects
    ]
    assert sorted(boxes) == sorted(expected["boxes"]), expected["why"]
    if "splits" in expected:
        assert {split: sorted(images) for split, images in splits.items()} == expected["splits"]
