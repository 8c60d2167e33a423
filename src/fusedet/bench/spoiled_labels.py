"""Measuring `fusedet audit` on labels that were spoiled on purpose.

python -m fusedet.bench.spoiled_labels spoil DATA SPOILED
fusedet train model=ssd_resnet_plus data=SPOILED run_dir=RUN
fusedet audit ckpt=RUN
python -m fusedet.bench.spoiled_labels score SPOILED RUN/audit/audit.json
"""

import argparse
import json
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fusedet.data import read_folder
from fusedet.data.coco_json import to_coco
from fusedet.detection.boxes import iou
from fusedet.runs.run_folder import write_json

KINDS = ("missing", "class", "position")
KEY_FILE = "spoiled.jsonl"

_SHIFTS = (0.3, 0.6)  # of a box's sides
_SAME_BOX = 0.5

Row = Mapping[str, Any]


def spoil(source: Path, folder: Path, share: float = 0.05, seed: int = 0) -> list[dict[str, Any]]:
    """Copy a data set with `share` of its labels spoiled, and return those as audit.json would.

    A third are removed, a third get another class, and a third are moved in a random direction.
    """
    data, rng = read_folder(str(source)), np.random.default_rng(seed)
    files = {split: to_coco(data, split, source) for split in data.splits}
    labels = [(split, label) for split, file in files.items() for label in file["annotations"]]
    key = []
    for turn, index in enumerate(rng.permutation(len(labels))[: round(share * len(labels))]):
        (split, label), kind = labels[index], KINDS[turn % len(KINDS)]
        file = files[split]
        image = next(image for image in file["images"] if image["id"] == label["image_id"])
        corner, sides = np.reshape(label["bbox"], (2, 2))
        if kind == "missing":
            file["annotations"].remove(label)
        elif kind == "class":
            others = [c["id"] for c in file["categories"] if c["id"] != label["category_id"]]
            label["category_id"] = int(rng.choice(others))
        else:
            angle, size = rng.uniform(0, 2 * np.pi), [image["width"], image["height"]]
            shift = rng.uniform(*_SHIFTS) * sides * [np.cos(angle), np.sin(angle)]
            corner, end = np.clip([corner + shift, corner + sides + shift], 0, size)
            sides = end - corner
            label["bbox"] = [*corner, *sides]
        name = Path(image["file_name"]).name
        key.append({"image": name, "kind": kind, "box": [*corner, *(corner + sides)]})
    for split, file in files.items():
        (folder / split).mkdir(parents=True)
        for image, record in zip(file["images"], data.splits[split], strict=True):
            image["file_name"] = record.path.name
            shutil.copyfile(record.path, folder / split / record.path.name)
        write_json(folder / split / "_annotations.coco.json", file, indent=None)
    (folder / KEY_FILE).write_text("".join(f"{json.dumps(row)}\n" for row in key))
    return key


def recovered(key: Sequence[Row], findings: Sequence[Row]) -> Counter[str]:
    """Count by kind the spoiled labels that are among as many top findings.

    A finding has to name the image and the kind, and have an IoU of 0.5 with the spoiled box.
    """
    left = list(key)
    for finding in findings[: len(key)]:
        for row in left:
            same = (row["image"], row["kind"]) == (Path(finding["image"]).name, finding["kind"])
            if same and iou(torch.tensor(row["box"]), torch.tensor(finding["box"])) >= _SAME_BOX:
                left.remove(row)
                break
    return Counter(row["kind"] for row in key) - Counter(row["kind"] for row in left)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["spoil", "score"])
    parser.add_argument("data", type=Path)
    parser.add_argument("path", type=Path, help="a new folder to spoil into, or audit.json")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.step == "spoil":
        print(f"Spoiled {len(spoil(arguments.data, arguments.path, seed=arguments.seed))} labels.")
        return
    key = [json.loads(line) for line in (arguments.data / KEY_FILE).read_text().splitlines()]
    found = recovered(key, json.loads(arguments.path.read_text()))
    print(f"Of the top {len(key)} findings, {found.total() / len(key):.1%} are spoiled labels.")
    for kind, count in Counter(row["kind"] for row in key).items():
        print(f"  {kind}: {found[kind]} of {count}")


if __name__ == "__main__":
    main()
