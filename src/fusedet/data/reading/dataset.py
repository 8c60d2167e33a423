"""Loading the data set that a config names, and logging a summary."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from fusedet.data import DetectionData, read_folder
from fusedet.data.config import DataConfig
from fusedet.data.reading import official
from fusedet.data.reading.class_folders import read_class_folders
from fusedet.data.reading.early_rules import EarlyFileIndex
from fusedet.data.reading.files import FileIndex
from fusedet.data.reading.hold_out import fingerprint, held_out_early, hold_out_validation
from fusedet.data.reading.overlap import shared_images
from fusedet.data.records import EARLY_DIGEST_LENGTH, SPLITS
from fusedet.errors import UserError

log = logging.getLogger(__name__)

_PROBLEMS_SHOWN = 5


class TrainedModel(Protocol):
    """What a checkpoint says about the data that it was trained on."""

    @property
    def config(self) -> dict[str, Any]: ...
    @property
    def data_digest(self) -> str: ...
    @property
    def split_history(self) -> dict[str, str]: ...
    @property
    def path(self) -> Path: ...


def load_data(
    config: DataConfig,
    splits: Collection[str],
    task: str,
    trained_on: TrainedModel | None = None,
    all_problems: bool = False,
    resumed: TrainedModel | None = None,
    pretrained: TrainedModel | None = None,
) -> DetectionData:
    """Reads and checks the data, makes sure that it has `splits`, and logs what was found.

    `trained_on` is the checkpoint that is to be scored. Only its own data has images held out.
    `resumed` is the one that is trained further. Either finds its data split as it was then.
    `pretrained` is the one that is fine-tuned. What that was trained on is not held out.
    """
    given = config.root or str(config.shapes.folder(as_class_folders=task == "classify"))
    root = given if isinstance(given, str) else " + ".join(given)
    data = _read_as_early(config, splits, task, trained_on or resumed) or _read(
        config, given, splits, task
    )
    if resumed and config.kind == "folder" and data.digest() != resumed.data_digest:
        log.warning("%s does not give the images that the run was started on.", root)
    if config.kind == "folder":
        _hold_out(data, config, splits, trained_on, trained_on or resumed or pretrained)
    counts = ", ".join(f"{len(data.splits[s])} {s}" for s in SPLITS if s in data.splits)
    for split in splits:
        if split not in data.splits:
            raise UserError(
                f"{root} has no {split} split (its images: {counts}). Put labelled images in a "
                f"folder named {split}, or name them with data.{split}.images"
                + (", or choose another with split=." if trained_on else ".")
            )
    name = "shapes" if config.kind == "shapes" else root
    log.info("Data: %s (%s), %d classes; images: %s.", name, data.format, len(data.classes), counts)
    for note in data.notes:
        log.info("  %s", note)
    if config.kind == "folder" and trained_on is None:
        _add_shared_images(data)
    _log_problems(data, len(data.problems) if all_problems else _PROBLEMS_SHOWN)
    return data


def _read_as_early(
    config: DataConfig, splits: Collection[str], task: str, model: TrainedModel | None
) -> DetectionData | None:
    """The data as fusedet 0.2 read it, if that trained `model` on it."""
    if model and config.kind == "folder" and len(config.roots) == 1 and _is_early(model):
        with suppress(UserError):  # Then it is other data.
            data = _read(config, str(config.root), splits, task, EarlyFileIndex)
            if _is_own(data, config, model):
                data.notes.append("It is split by the rules of fusedet 0.2, as for this model.")
                return data
    return None


def _is_early(model: TrainedModel) -> bool:
    return len(model.data_digest) == EARLY_DIGEST_LENGTH


def _is_own(data: DetectionData, config: DataConfig, model: TrainedModel) -> bool:
    """Whether a model was trained on these images, or on their folder."""
    same_images = data.digest()[:EARLY_DIGEST_LENGTH] == model.data_digest[:EARLY_DIGEST_LENGTH]
    return same_images or config.absolute_root == model.config["data"]["root"]


def _read(
    config: DataConfig,
    root: str | list[str],
    splits: Collection[str],
    task: str,
    index: type[FileIndex] = FileIndex,
) -> DetectionData:
    if task == "classify":
        if config.kind not in ("folder", "shapes") or config.named_splits:
            raise UserError(
                "A classifier needs data=folder with a folder for each class, and no named splits."
            )
        return read_class_folders(root, config, index)
    if config.kind in ("folder", "shapes"):
        return read_folder(root, config.format, config.named_splits, config, index)
    read = official.read_coco if config.kind == "coco" else official.read_voc
    return read(str(root), splits, config)


def _hold_out(
    data: DetectionData,
    config: DataConfig,
    splits: Collection[str],
    trained_on: TrainedModel | None,
    source: TrainedModel | None,
) -> None:
    history = source.split_history if source else {}
    if source and _is_early(source) and not (data.early or history):
        history = _early_history(data, config, source)
    if trained_on is None:
        hold_out_validation(data, config.val_fraction, history)
        if "val" not in data.splits and "train" in history.values():
            raise UserError(
                "The run to fine-tune was trained on all of these images, so none can be held "
                "out. Add new images, or a val folder."
            )
    elif _is_own(data, config, trained_on) or _has_known_folder(data, history):
        hold_out_validation(data, trained_on.config["data"]["val_fraction"], history)
    elif data.unsplit and "val" in data.splits:
        hold_out_validation(data, config.val_fraction)
    elif splits and list(data.splits) == ["train"]:
        data.splits = dict.fromkeys(splits, data.splits["train"])
        log.warning("The data has no held-out split and seems new to the model, so all is scored.")


def _has_known_folder(data: DetectionData, history: dict[str, str]) -> bool:
    pools = data.unsplit_folders()
    return any(4 * sum(fingerprint(r) in history for r in pool) > len(pool) for pool in pools)


def _early_history(data: DetectionData, config: DataConfig, model: TrainedModel) -> dict[str, str]:
    """What a model of fusedet 0.2 was trained on, if its images can be told among these.

    It kept only their digest. They may be one of the folders, or the files that are older than it.
    """
    then = model.path.stat().st_mtime
    stated = model.config["data"]
    for root, newest in itertools.product([*config.roots, None], [math.inf, then]):
        splits = {
            split: [
                record
                for record in records
                if (root is None or root in record.path.parents)
                and record.path.stat().st_mtime <= newest
            ]
            for split, records in data.splits.items()
        }
        if replace(data, splits=splits, early=True).digest() == model.data_digest:
            train = splits.get("train", [])
            val = set() if splits.get("val") else held_out_early(train, stated["val_fraction"])
            return {fingerprint(r): "val" if r.path in val else "train" for r in train}
    if stated["root"] in map(str, config.roots) and data.unsplit_folders():
        log.warning(
            "%s does not record its split, and its folder has changed, so it may have been "
            "trained on a few of the held-out images.",
            model.path,
        )
    return {}


def _add_shared_images(data: DetectionData) -> None:
    # The checks have already named a file that is itself in two splits.
    shared = [pair for pair in shared_images(data.splits) if pair.path != pair.other_path]
    data.problems += map(str, shared)
    data.tally += Counter({"images in two splits, which flatters the scores": len(shared)})


def _log_problems(data: DetectionData, shown: int) -> None:
    if not data.problems:
        return
    log.warning(
        "  Problems: %s.", "; ".join(f"{kind}: {count}" for kind, count in data.tally.items())
    )
    for index, problem in enumerate(data.problems):
        log.log(logging.WARNING if index < shown else logging.DEBUG, "  %s", problem)
    if len(data.problems) > shown:
        log.warning(
            "  The run's log.txt lists all %d, and so does `fusedet check-data`.",
            len(data.problems),
        )
