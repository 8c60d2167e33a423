"""`fusedet VERB --help`. It imports neither torch nor Hydra, so that it answers at once."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fusedet.config import config_folders

_PACKAGE: Any = find_spec("fusedet.configs")  # Importing it would import OmegaConf.
_CONFIGS = Path(_PACKAGE.origin).parent
_WIDTH, _KEY_WIDTH = 100, 36

_DATA = {
    "data=PATH": "a folder of labelled images: COCO, VOC, YOLO, CVAT, Label Studio, labelme or CSV",
    "data.root=[A,B]": "with data=folder: join folders, matching their classes by name",
    "data.classes=[cat,dog]": "keep only these classes",
    "data.val_fraction=0.2": "the share to hold out, where there is no validation split",
    "data.image_size=640": "a number or [height,width]; larger finds smaller objects",
    "data.tile=true": "train on tiles of large images, at full resolution",
    "model=ssd_resnet_plus": "an entry from the list below, or your own FILE.yaml",
}
_TRAINING = {
    "model.pretrained=RUN": "fine-tune a run, with its architecture; false starts at random",
    "model/head=spp": "swap a part",
    "trainer.max_epochs=50": "how long to train",
    "data.batch_size=16": "images per step and device; auto fits it to the GPU",
    "optim.lr=1e-3": "the peak learning rate",
    "trainer.accelerator=cpu": "auto, cpu or cuda",
    "trainer.devices=[0,1]": "which GPUs, or how many",
}
_TRAINED = {
    "data=PATH": "a folder of labelled images, in place of the checkpoint's",
    "data.image_size=640": "in place of the size that it was trained at",
    "model.postprocess.nms_iou=0.5": "the overlap above which the weaker of two boxes goes",
}
COMMON_KEYS = {
    "train": _DATA | _TRAINING,
    "check-data": _DATA,
    "ab": _DATA | _TRAINING,
    "eval": _TRAINED | {"trainer.accelerator=cpu": "auto, cpu or cuda"},
    "predict": _TRAINED,
    "export": _TRAINED,
    "audit": _TRAINED,
}
"""For each verb, examples of the keys that people use below its top-level ones."""

_EXAMPLES = {
    "train": [
        "model=ssd_resnet_plus data=my_photos run_dir=runs/first",
        "resume=runs/first",
        "model.pretrained=runs/first 'data=[my_photos,more_photos]' trainer.max_epochs=30",
        "-m model=ssd_resnet_plus data=my_photos optim.lr=1e-3,3e-3",
    ],
    "check-data": ["model=ssd_resnet_plus data=my_photos"],
    "ab": ["model=ssd_resnet_plus", "ckpt=runs/first"],
    "eval": [
        "ckpt=runs/first split=test",
        "ckpt=model.onnx data=other_photos",
        "'ckpt=[runs/first,runs/second]'",
    ],
    "predict": [
        "ckpt=runs/first source=new_photos score_threshold=0.4",
        "ckpt=runs/first source=0 track=true",
    ],
    "export": [
        "ckpt=runs/first",
        "ckpt=runs/first precision=int8",
        "ckpt=runs/first format=pt2 nms=false",
    ],
    "audit": ["ckpt=runs/first", "ckpt=runs/first data=new_labels"],
}
# The other top-level keys are described by their comments in the verb's config.
_UNCOMMENTED = {
    "ckpt": "the trained model: a run's folder, or its file",
    "seed": "of the weights, the order and the augmentation",
    "predictions": "in place of ckpt: a COCO results file to score",
    "annotations": "the COCO labels for that file",
}


def help_text(verb: str, summary: str, arguments: Sequence[str]) -> str:
    """A verb's examples, keys and groups, with those of a `--config-dir` among `arguments`."""
    config = (_CONFIGS / f"{verb}.yaml").read_text(encoding="utf-8")
    own = re.findall(r"^(\w+): (\S+)(?: # (.*))?", config, re.MULTILINE)
    keys = {f"{key}={value}": text or _UNCOMMENTED.get(key, "") for key, value, text in own}
    groups = re.findall(r"^  - (?:optional )?([\w/]+):", config, re.MULTILINE)
    sections = {
        f"Usage: fusedet {verb} [-m] [key=value ...]": [f"  {summary[0].upper()}{summary[1:]}."],
        "Examples:": [f"  fusedet {verb} {example}" for example in _EXAMPLES[verb]],
        "Its own keys, with their defaults:": map(_row, keys.items()),
        "Other common keys, by example:": map(_row, COMMON_KEYS[verb].items()),
        "Groups, chosen with group=option:": map(_row, _options(groups, arguments)),
        "Flags:": [
            _row(("--cfg job", "print every key with its value, and stop")),
            _row(("-m", "sweep over values that are separated by commas")),
            _row(("--config-dir DIR", "add a folder of your own configs")),
        ],
    }
    return "\n\n".join("\n".join([title, *rows]) for title, rows in sections.items())


def _options(groups: Sequence[str], arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    for group in groups:
        files = [
            file.relative_to(root)
            for root in (_CONFIGS, *config_folders(arguments))
            for file in (root / group).rglob("*.yaml")
        ]
        for folder in sorted({file.parent for file in files}):
            yield (
                folder.as_posix(),
                ", ".join(sorted({f.stem for f in files if f.parent == folder})),
            )


def _row(entry: tuple[str, str]) -> str:
    start = f"  {entry[0]} ".ljust(_KEY_WIDTH)
    return textwrap.fill(
        entry[1] or ".", _WIDTH, initial_indent=start, subsequent_indent=" " * _KEY_WIDTH
    ).removesuffix(" .")
