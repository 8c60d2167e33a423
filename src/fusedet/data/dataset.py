"""Loading the data set that a config names, and logging a summary."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from fusedet.data import DetectionData, read_folder
from fusedet.data.config import DataConfig
from fusedet.data.reading.fixed_layouts import read_class_folders, read_coco, read_voc
from fusedet.data.records import SPLITS
from fusedet.data.split_record import SplitRecord
from fusedet.data.splitting import Splitter, keep_recorded_splits, shared_images
from fusedet.data.unlabelled import without_unlabelled
from fusedet.errors import UserError

log = logging.getLogger(__name__)

_PROBLEMS_SHOWN = 5


class TrainedModel(Protocol):
    """What a checkpoint knows of the data that it was trained on."""

    @property
    def config(self) -> dict[str, Any]: ...
    @property
    def data_digest(self) -> str: ...
    def own_data(
        self, config: DataConfig, task: str, read: Callable[[], DetectionData]
    ) -> tuple[DetectionData, SplitRecord]: ...
    def split_record(self, data: DetectionData, config: DataConfig) -> SplitRecord: ...


def load_data(
    config: DataConfig,
    splits: Collection[str],
    task: str,
    *,
    scored: TrainedModel | None = None,
    resumed: TrainedModel | None = None,
    learns_from: Sequence[TrainedModel] = (),
    inherits_fold: bool = False,
    all_problems: bool = False,
) -> DetectionData:
    """Reads, checks and splits the data, and logs what was found.

    Args:
        config: Where the data is.
        splits: Those that it must have.
        task: "detect" or "classify".
        scored: The model to score. It finds its own data split as it was.
        resumed: The model to train further. So does that.
        learns_from: The models to fine-tune or distil. What they trained on is not held out.
        inherits_fold: Whether they have held out this very fold, which is not divided again.
        all_problems: Whether to show every problem, and not only the first few.
    """
    given = config.root or str(config.shapes.folder(as_class_folders=task == "classify"))
    root = given if isinstance(given, str) else " + ".join(given)
    if config.fold and config.kind in ("coco", "voc"):
        raise UserError(
            f"data={config.kind} has a benchmark's own splits, so folds cannot divide it. "
            "Remove folds, or give the images as data=PATH."
        )
    read, model = partial(_read, config, given, splits, task), scored or resumed
    if model and (config.kind == "folder" or config.fold):
        data, earlier = model.own_data(config, task, read)
    else:
        data, earlier = read(), SplitRecord()
        if resumed:
            earlier = resumed.split_record(data, config)
    record = earlier
    for source in learns_from:
        earlier = earlier.after(source.split_record(data, config))
    if config.kind == "folder" or config.fold:
        if resumed and data.digest() != resumed.data_digest:
            log.warning("%s does not give the images that the run was started on.", root)
        if config.fold and (not scored or _is_own(data, config, scored)):
            pool = data.splits.get("train", []) + data.splits.pop("val", [])
            data.splits["train"], data.unsplit = list({r.path: r for r in pool}.values()), None
        elif model and (resumed or _is_own(data, config, model)):
            keep_recorded_splits(data, record)
        splitter = Splitter(data, earlier, same_run=model is not None)
        if scored:
            _split_for_scoring(splitter, data, config, splits, scored, earlier)
        else:
            splitter.hold_out(config.val_fraction, None if inherits_fold else config.fold)
        splitter.mark_leaks(trains=not scored)
        if not scored and "val" not in data.splits and earlier.images.get("train"):
            raise UserError(
                "The run to fine-tune or to learn from was trained on all of these images, or on "
                "ones like them, so none can be held out. Add new images, or a val folder."
            )
    if not scored:
        data.record = SplitRecord.of(data).after(earlier)
    counts = ", ".join(f"{len(data.splits[s])} {s}" for s in SPLITS if s in data.splits)
    for split in splits:
        if split not in data.splits:
            raise UserError(
                f"{root} has no {split} split (its images: {counts}). Put labelled images in a "
                f"folder named {split}, or name them with data.{split}.images"
                + (", or choose another with split=." if scored else ".")
            )
    name = "shapes" if config.kind == "shapes" else root
    log.info("Data: %s (%s), %d classes; images: %s.", name, data.format, len(data.classes), counts)
    for note in data.notes:
        log.info("  %s", note)
    for split in ("val", "test"):
        leaked = [r.path for r in data.splits.get(split, []) if r.path in data.leaked]
        if leaked and (split in splits or not scored):
            log.warning(
                "  %d of the %d %s images, such as %s, are copies of training images or from "
                "their clips. That flatters the score, so the others' is given beside it.",
                *(len(leaked), len(data.splits[split]), split, leaked[0]),
            )
    if config.kind == "folder" and scored is None:
        _add_shared_images(data)
    _log_problems(data, len(data.problems) if all_problems else _PROBLEMS_SHOWN)
    return data


def seen_by(model: TrainedModel, data: DetectionData, config: DataConfig) -> set[Path]:
    """The images that a model was trained on, or that are of one group with such an image."""
    if not data.groups:  # It is a benchmark, or generated.
        return set()
    own = replace(data)
    Splitter(own, model.split_record(data, config), same_run=True).mark_leaks(trains=False)
    return own.leaked


def _read(
    config: DataConfig, root: str | list[str], splits: Collection[str], task: str
) -> DetectionData:
    if task == "classify":
        if config.kind not in ("folder", "shapes") or config.named_splits:
            raise UserError(
                "A classifier needs data=folder with a folder for each class, and no named splits."
            )
        return read_class_folders(root, config)
    if config.kind in ("folder", "shapes"):
        data = read_folder(root, config.format, config.named_splits, config)
        return without_unlabelled(data, folder) if (folder := config.unlabelled_folder) else data
    return (read_coco if config.kind == "coco" else read_voc)(str(root), splits, config)


def _is_own(data: DetectionData, config: DataConfig, model: TrainedModel) -> bool:
    """Whether a model was trained on these images, or on their folder."""
    same_folder = config.absolute_root == model.config["data"]["root"]
    return same_folder or data.digest() == model.data_digest


def _split_for_scoring(
    splitter: Splitter,
    data: DetectionData,
    config: DataConfig,
    splits: Collection[str],
    model: TrainedModel,
    record: SplitRecord,
) -> None:
    pools = data.unsplit_folders()
    known = any(4 * sum(bool(record.splits_of(r)) for r in pool) > len(pool) for pool in pools)
    if known or _is_own(data, config, model):
        splitter.hold_out(model.config["data"]["val_fraction"], config.fold if known else None)
    elif data.unsplit and "val" in data.splits:
        splitter.hold_out(config.val_fraction)
    elif splits and list(data.splits) == ["train"]:
        data.splits = dict.fromkeys(splits, data.splits["train"])
        log.warning("The data has no held-out split and seems new to the model, so all is scored.")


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
