"""Images without labels, for a teacher to label."""

import logging
from dataclasses import replace
from pathlib import Path

from fusedet.data.reading.file_index import FileIndex
from fusedet.data.reading.validation import unlabelled_records
from fusedet.data.records import DetectionData, Record
from fusedet.data.split_record import SplitRecord
from fusedet.data.splitting import Splitter
from fusedet.errors import UserError

log = logging.getLogger(__name__)


def without_unlabelled(data: DetectionData, folder: Path) -> DetectionData:
    """The data less the images in `folder` that have no box, which are then no backgrounds."""
    folder = folder.resolve()

    def labelled(records: list[Record]) -> list[Record]:
        return [r for r in records if len(r.truth.labels) or folder not in r.path.resolve().parents]

    splits = {
        split: own if split != "train" else labelled(own) for split, own in data.splits.items()
    }
    unsplit = data.unsplit and [*map(labelled, data.unsplit)]
    return replace(data, splits=splits, unsplit=unsplit)


def add_unlabelled(data: DetectionData, folder: Path) -> None:
    """Gives the data those images of a folder that are new, and unlike any that it is scored on."""
    if not folder.is_dir():
        raise UserError(f"data.unlabelled: {folder} is not a folder. Check the path.")
    if not (paths := FileIndex(folder).images):
        raise UserError(f"data.unlabelled: {folder} holds no images. Name a folder that does.")
    known = {record.digest for record in data.labelled_records}
    new = {r.digest: r for r in unlabelled_records(paths) if r.digest not in known}.values()
    # The test for leaks, turned round: what is scored stands in for what is trained on.
    scored = [r for split in ("val", "test") for r in data.splits.get(split, [])]
    turned = replace(data, splits={"train": scored, "val": [*data.splits["train"], *new]})
    Splitter(turned, SplitRecord(), same_run=True).mark_leaks(trains=True)
    data.unlabelled = [record for record in new if record.path not in turned.leaked]
    counts = (
        f"{len(paths) - len(new)} that are repeated, labelled or unreadable, and "
        f"{len(new) - len(data.unlabelled)} that are like a validation or test image"
    )
    if not data.unlabelled:
        raise UserError(
            f"data.unlabelled: {folder} has no image to learn from, only {counts}. "
            "Add other images, or remove the key."
        )
    log.info("  Unlabelled: %d images of %s. Left out: %s.", len(data.unlabelled), folder, counts)
    if data.record is not None:  # so that no later run validates on them
        seen = SplitRecord.of(replace(data, splits={"train": data.unlabelled}, gap=[]))
        data.record = data.record.after(seen)
