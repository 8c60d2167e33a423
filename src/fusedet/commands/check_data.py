"""`check-data`: showing how a data set is understood."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from fusedet.config.job import Job
from fusedet.config.resolve import resolve
from fusedet.data import DetectionData, Record
from fusedet.data.coco_json import to_coco
from fusedet.data.config import DataConfig
from fusedet.data.reading.folder import existing_folder
from fusedet.data.survey import input_boxes, sample_boxes
from fusedet.models import Detector
from fusedet.models.build import build_model
from fusedet.reports.anchor_coverage import fitted_well, report_poor_fits
from fusedet.reports.photos import labelled_photo, save_sheet
from fusedet.runs.run_folder import new_run, write_json
from fusedet.training.assembly import fit_anchors

_PICTURED = 16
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


def check_data(job: Job) -> tuple[Path, DetectionData, dict[str, ClassReport]]:
    """Reads the data as a training would, and writes COCO JSON and pictures.

    It returns the folder, the data, and a report for each class.
    """
    with new_run(job.values["run_dir"]) as make_folder:
        official = job.values["data"].get("kind") in ("coco", "voc")
        run, data = resolve(job, ("train", "val") if official else ("train",), all_problems=True)
        config, reports = run.data, _counted(data)
        model = build_model(run.model, data.classes, config.image_size)
        if isinstance(model, Detector):
            boxes = sample_boxes(data.splits["train"], config.framing)
            fit_anchors(model, run.model, boxes)
            report_poor_fits(model, boxes, config.image_size)
            _add_sizes(list(reports.values()), data.splits["train"], model, config)
        run_dir = make_folder()
    roots = config.roots or [config.shapes.folder(model.task == "classify")]
    root = Path(os.path.commonpath([existing_folder(root) for root in roots]))
    for split, records in data.splits.items():
        write_json(run_dir / f"{split}.coco.json", to_coco(data, split, root), indent=None)
        shown = np.linspace(0, len(records) - 1, min(len(records), _PICTURED)).round().astype(int)
        photos = [labelled_photo(records[i], data.classes, config.framing.scaling) for i in shown]
        save_sheet(photos, run_dir / f"{split}.png")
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
