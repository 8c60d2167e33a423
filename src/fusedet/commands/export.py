"""`export`: writing a checkpoint as a file that runs without fusedet."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from fusedet.commands.opening import open_checkpoint
from fusedet.data.images import read_image
from fusedet.deploy import export
from fusedet.deploy.export.self_check import BATCH_SIZES, Agreement
from fusedet.deploy.exported_model import format_of, root_digest
from fusedet.errors import UserError
from fusedet.models.weights.checkpoint import packed_history
from fusedet.runs.folder import (
    beside_model,
    new_run,
    replaced_atomically,
    write_json,
)
from fusedet.settings import Settings, checked

log = logging.getLogger(__name__)


class ExportConfig(Settings):
    ckpt: str | None
    format: export.Format
    nms: bool
    split: Literal["val", "test", "train"] | None
    run_dir: str | None


def export_checkpoint(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> Path:
    """Exports a checkpoint, and returns the file's path.

    Args:
        values: The keys of `ExportConfig`.
        overrides: Dotted keys of the checkpoint's config.
    """
    config = checked(ExportConfig, values)
    export.format_module(config.format)
    if format_of(Path(config.ckpt or "")):
        raise UserError(f"ckpt: {config.ckpt} is exported already. Give its checkpoint.")
    with new_run(config.run_dir, beside_model(config.ckpt, "export")) as make_folder:
        trained = open_checkpoint(config.ckpt, overrides, "cpu")
        records = trained.read_split(config.split).splits[config.split] if config.split else []
        size = trained.data_config.image_size
        images = [read_image(record.path, size) for record in records[: sum(BATCH_SIZES)]]
        log.info("Exporting as %s.", config.format)
        # By these `eval` holds out the same images, and `predict` gives the same ids.
        stored = trained.stored
        more: dict[str, Any] = {
            "data_digest": stored.data_digest,
            "category_ids": stored.category_ids,
        }
        more["val_fraction"] = stored.config["data"]["val_fraction"]
        if "val" in stored.split_history.values():
            more["split_history"] = packed_history(stored.split_history)
        more["data_root_digest"] = root_digest(stored.config["data"]["root"])
        exported = export.export(trained.predictor, config.format, config.nms, images, more)
        log.info("%s", _describe(exported.agreement))
        run_dir = make_folder()
    path = run_dir / f"model.{config.format}"
    with replaced_atomically(path) as file:
        file.write(exported.content)
    write_json(run_dir / "metadata.json", exported.metadata)
    return path


def _describe(agreement: Agreement) -> str:
    sizes = " and ".join(map(str, BATCH_SIZES))
    compared = f", in {agreement.detections} detections" if agreement.detections else ""
    errors = ", ".join(
        f"{name} {error:.1e} (allowed: {agreement.tolerances[name]:.1e})"
        for name, error in agreement.errors.items()
    )
    return (
        f"It agrees with the checkpoint at batch sizes {sizes}{compared}. "
        f"Largest differences: {errors}."
    )
