"""`check-data`: showing how a data set is understood."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fusedet.data import DetectionData, Record
from fusedet.data.coco_export import to_coco
from fusedet.data.config import DataConfig
from fusedet.data.reading.dataset import load_data
from fusedet.data.reading.folder import existing_folder
from fusedet.models import Detector
from fusedet.models.build import build_model, task_of
from fusedet.models.weights.checkpoint import pretrained_run
from fusedet.reports import pictures
from fusedet.reports.anchors import fitted_well, input_boxes, report_poor_fits, sample_boxes
from fusedet.runs.folder import (
    new_run,
    replaced_atomically,
    write_json,
)
from fusedet.settings import checked
from fusedet.training import recipe
from fusedet.training.assembly import fit_anchors

_PICTURED, _PICTURE_SIDE = 16, 400
_JUDGED_PER_CLASS = 500
_PERCENTILES = (5, 50, 95)


@dataclass
class ClassReport:
    counts: dict[str, int]
    """Its labels in each split."""
    sides: list[float] = field(default_factory=list)
    """Small, median and large: the square root of a training box's area in the network's pixels."""
    coverage: float | None = None
    """The share of its training boxes that an anchor fits well."""


def check_data(
    values: Mapping[str, Any], overridden: Collection[str] = ()
) -> tuple[Path, DetectionData, dict[str, ClassReport]]:
    """Reads the data of a composed configs/check-data.yaml, and writes COCO JSON and pictures.

    It returns the folder, the data, and a report for each class. `overridden` is as for `train`.
    """
    config = checked(DataConfig, values["data"] | {"batch_size": 1}, "data")
    with new_run(values["run_dir"]) as make_folder:
        required = ("train",) if config.kind in ("folder", "shapes") else ("train", "val")
        source = pretrained_run(values["model"].get("pretrained"))
        task = task_of(values["model"])
        data = load_data(config, required, task, all_problems=True, pretrained=source)
        reports = _counted(data)
        if task == "detect":
            values = recipe.follow_data(values, data, overridden)
            config = checked(DataConfig, values["data"] | {"batch_size": 1}, "data")
            recipe.warn_of_clashes(config, data)
        model = build_model(values["model"], data.classes, config.image_size)
        if isinstance(model, Detector):
            boxes = sample_boxes(data.splits["train"], config.framing)
            fit_anchors(model, values["model"], boxes)
            report_poor_fits(model, boxes, config.image_size)
            _add_sizes(list(reports.values()), data.splits["train"], model, config)
        run_dir = make_folder()
    roots = config.roots or [config.shapes.folder(task == "classify")]
    root = Path(os.path.commonpath([existing_folder(root) for root in roots]))
    for split, records in data.splits.items():
        write_json(run_dir / f"{split}.coco.json", to_coco(data, split, root), indent=None)
        shown = np.linspace(0, len(records) - 1, min(len(records), _PICTURED)).round().astype(int)
        with replaced_atomically(run_dir / f"{split}.png") as file:
            pictures.contact_sheet([_picture(records[i], data.classes) for i in shown]).save(
                file, "PNG"
            )
    return run_dir, data, reports


def _counted(data: DetectionData) -> dict[str, ClassReport]:
    counts = {
        split: np.bincount(
            np.concatenate([r.truth.labels for r in records]), minlength=len(data.classes)
        )
        for split, records in data.splits.items()
    }
    return {
        name: ClassReport({split: int(counts[split][label]) for split in counts})
        for label, name in enumerate(data.classes)
    }


def _add_sizes(
    reports: Sequence[ClassReport], records: Sequence[Record], model: Detector, config: DataConfig
) -> None:
    labels = np.concatenate([record.training_objects()[1] for record in records])
    boxes = np.concatenate([input_boxes(record, config.framing)[0] for record in records])
    for label, report in enumerate(reports):
        if len(own := boxes[labels == label]):
            report.sides = np.percentile(
                np.sqrt((own[:, 2:] - own[:, :2]).prod(axis=1)), _PERCENTILES
            ).tolist()
            judged = torch.from_numpy(own[:: 1 + len(own) // _JUDGED_PER_CLASS]).float()
            report.coverage = float(fitted_well(model, judged, config.image_size).float().mean())


def _picture(record: Record, classes: Sequence[str]) -> Image.Image:
    """The whole image with all its boxes, on a square of one size."""
    picture, zoom = pictures.zoomed(record.path, (record.height, record.width), _PICTURE_SIDE)
    boxes, labels = (
        torch.from_numpy(record.truth.boxes * zoom),
        torch.from_numpy(record.truth.labels),
    )
    drawn = pictures.annotated(pictures.on_square(picture), boxes, labels, classes)
    return pictures.titled(drawn, record.path.name)
