"""Writing a checkpoint as a file that runs without fusedet."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from fusedet.data.images import read_image
from fusedet.deploy import export
from fusedet.deploy.self_check import BATCH_SIZES, Agreement
from fusedet.settings import Settings
from fusedet.training.config import checked
from fusedet.training.run_folder import (
    RunLog,
    choose_run_dir,
    claim_run_dir,
    replaced_atomically,
    write_json,
)
from fusedet.training.trained import open_checkpoint

log = logging.getLogger(__name__)


class ExportConfig(Settings):
    ckpt: str | None
    format: export.Format
    nms: bool
    split: Literal["val", "test", "train"] | None
    run_dir: str | None


def export_checkpoint(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> Path:
    """`values` has the keys of `ExportConfig`, and `overrides` those of the stored config."""
    config = checked(ExportConfig, values)
    choose_run_dir(config.run_dir)
    export.format_module(config.format)
    with RunLog() as run_log:
        trained = open_checkpoint(config.ckpt, overrides, "cpu")
        records = trained.read_split(config.split).splits[config.split] if config.split else []
        size = trained.data_config.image_size
        images = [read_image(record.path, size) for record in records[: sum(BATCH_SIZES)]]
        log.info("Exporting as %s.", config.format)
        exported = export.export(trained.predictor, config.format, config.nms, images)
        log.info("%s", _describe(exported.agreement))
        run_dir = claim_run_dir(config.run_dir)
        run_log.write_to(run_dir)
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
