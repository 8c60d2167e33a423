"""`audit`: finding the labels that a trained model contradicts."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import NonNegativeInt

from fusedet import ops
from fusedet.checkpoints.locating import best_if_sweep, fold_folders
from fusedet.commands.opening import LoadedModel, open_checkpoint
from fusedet.data import DetectionData, Record
from fusedet.data.records import SPLITS, short_names
from fusedet.deploy.evaluator import DetectionEvaluator
from fusedet.detection import Detections, GroundTruth
from fusedet.errors import UserError
from fusedet.metrics.label_faults import Fault, find_faults
from fusedet.metrics.matching import match_detections
from fusedet.metrics.precision_recall import best_f1, curve
from fusedet.ops.switch import Backend
from fusedet.reports.audit_sheets import fault_sheets
from fusedet.reports.console import progress_bar
from fusedet.runs.run_folder import beside_model, new_run, replaced_atomically, write_json
from fusedet.settings import Settings, checked

log = logging.getLogger(__name__)

# F1 at IoU 0.5: how far the training images' may lie above the others', and the least of use.
_MEMORISED_GAP, _WEAK_F1 = 0.15, 0.4


class AuditConfig(Settings):
    ckpt: str | None
    pictures: NonNegativeInt
    tile: bool | None
    device: str
    ops: Backend
    run_dir: str | None


class AuditRun(NamedTuple):
    run_dir: Path
    findings: list[dict[str, Any]]
    """audit.json"""
    names: list[str]
    """Of each finding's image, with its folders if others have that name."""


class _Image(NamedTuple):
    split: str
    record: Record
    truth: GroundTruth
    """With the classes that the model does not know as crowds."""
    found: Detections


def audit(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> AuditRun:
    """Ranks the likely faults in the labels of every split, and writes them to `run_dir`.

    After `folds=K`, each image is judged by the model that was not trained on it.

    Args:
        values: The keys of `AuditConfig`.
        overrides: Dotted keys of the model's stored config.
    """
    config = checked(AuditConfig, values)
    folds = fold_folders(best_if_sweep(Path(config.ckpt).expanduser())) if config.ckpt else []
    default = folds[0].with_name("audit") if folds else beside_model(config.ckpt, "audit")
    with new_run(config.run_dir, default) as make_folder, ops.backend(config.ops):
        trained = open_checkpoint(config.ckpt, overrides, config.device, config.tile)
        if trained.predictor.model.task != "detect":
            raise UserError(
                f"audit is for detectors, but {trained.stored.path} is a classifier. "
                "`fusedet eval` shows its surest mistakes."
            )
        data = trained.read_splits(None)
        trained.check_classes(data.classes, "their labels are not checked")
        run_dir = make_folder()
        held_out: dict[Path, _Image] = {}
        for folder in folds[1:]:
            other = open_checkpoint(str(folder), overrides, config.device, config.tile)
            judged = _detect(other, other.read_split("val"), ["val"], held_out)
            held_out |= {image.record.path: image for image in judged}
        images = [*_detect(trained, data, SPLITS, held_out), *held_out.values()]
        _report_agreement(images)
        truths, found = [image.truth for image in images], [image.found for image in images]
        faults = find_faults(truths, found, len(data.classes))
        findings = [_finding(fault, images[fault.image], data.classes) for fault in faults]
        write_json(run_dir / "audit.json", findings)
        records = [image.record for image in images]
        scaling = trained.predictor.framing.scaling
        for name, sheet in fault_sheets(faults[: config.pictures], records, data.classes, scaling):
            with replaced_atomically(run_dir / name) as file:
                sheet.save(file, "PNG")
    names = short_names(records)
    return AuditRun(run_dir, findings, [names[fault.image] for fault in faults])


def _detect(
    trained: LoadedModel, data: DetectionData, splits: Sequence[str], done: Collection[Path]
) -> list[_Image]:
    """The model's detections on the images of these splits that are not `done`."""
    pending = {split: [r for r in own if r.path not in done] for split, own in data.splits.items()}
    data = replace(data, splits=pending)
    predictor, images = trained.predictor, []
    known = [label for label, name in enumerate(data.classes) if name in predictor.classes]
    with progress_bar(show=True) as bar:
        for split in (split for split in splits if pending.get(split)):
            evaluator = DetectionEvaluator(predictor.classes, predictor.framing, data, split)
            task = bar.add_task(f"Checking {split}", note="")
            outputs = evaluator.run_split(predictor, partial(bar.track, task_id=task))
            for index, found in evaluator.detections(outputs).items():
                record = evaluator.records[index]
                # As crowds they draw no blame, and still account for the detections on them.
                unknown = ~np.isin(record.truth.labels, known)
                truth = record.truth._replace(crowd=record.truth.crowd | unknown)
                images.append(_Image(split, record, truth, found))
    return images


def _report_agreement(images: Sequence[_Image]) -> None:
    """Says how well the model agrees with each split, and where that makes it a poor judge."""
    f1 = {}
    for split in dict.fromkeys(image.split for image in images):
        matches = [match_detections(i.truth, i.found) for i in images if i.split == split]
        f1[split] = (best_f1(curve(matches)) or {"f1": 0.0})["f1"]
    figures = ", ".join(f"{split} {figure:.2f}" for split, figure in f1.items())
    log.info("Agreement with the labels (best F1): %s.", figures)
    held_out = [figure for split, figure in f1.items() if split != "train"]
    if held_out and f1.get("train", 0) > max(held_out) + _MEMORISED_GAP:
        log.warning(
            "Warning: the model seems to have memorised its training labels, and will repeat "
            "their faults. For those, audit a run with folds=3, or a short one."
        )
    elif max(f1.values()) < _WEAK_F1:
        log.warning("Warning: most findings will be this weak model's own mistakes. Train longer.")


def _finding(fault: Fault, image: _Image, classes: Sequence[str]) -> dict[str, Any]:
    return {
        "image": image.record.path.name,
        "kind": fault.kind,
        "box": [round(value, 2) for value in fault.box],
        "score": round(fault.score, 4),
        "class": None if fault.label is None else classes[fault.label],
        "suggested_class": classes[fault.suggested_label],
        "suggested_box": [round(value, 2) for value in fault.suggested_box],
        "split": image.split,
        "path": str(image.record.path),
    }
