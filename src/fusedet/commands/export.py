"""`export`: writing a checkpoint as a file that runs without fusedet."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from fusedet import ops
from fusedet.checkpoints.migrations import FORMAT_VERSION
from fusedet.commands.opening import LoadedModel, open_checkpoint
from fusedet.commands.quantising import to_int8
from fusedet.data import DetectionData
from fusedet.data.images import read_image
from fusedet.deploy import export
from fusedet.deploy.export.self_check import BATCH_SIZES, Agreement
from fusedet.deploy.exported_model import format_of, root_digest
from fusedet.errors import UserError
from fusedet.models.weights import is_hub_name
from fusedet.runs.run_folder import beside_model, new_run, replaced_atomically, write_json
from fusedet.settings import Settings, checked

log = logging.getLogger(__name__)

INT8_FILE = "int8.json"


class ExportConfig(Settings):
    ckpt: str | None
    format: export.Format
    nms: bool
    split: Literal["val", "test", "train"] | None
    run_dir: str | None
    precision: Literal["float32", "float16", "int8"] = "float32"
    any_size: bool = True
    calibration_images: PositiveInt = 100


def export_checkpoint(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> Path:
    """Exports a checkpoint, and returns the file's path.

    Args:
        values: The keys of `ExportConfig`.
        overrides: Dotted keys of the checkpoint's config.
    """
    config = checked(ExportConfig, values)
    quantised = config.precision == "int8"
    if quantised and config.format != "onnx":
        raise UserError(f"precision=int8 is for ONNX, not for {config.format}. Use format=onnx.")
    export.format_module(config.format)
    if format_of(Path(config.ckpt or "")):
        raise UserError(f"ckpt: {config.ckpt} is exported already. Give its checkpoint.")
    with (
        new_run(config.run_dir, beside_model(config.ckpt, "export")) as make_folder,
        ops.backend("reference"),  # A file holds no kernel of ours, so none has to be built.
    ):
        trained = open_checkpoint(config.ckpt, overrides, "cpu")
        data = _read_data(trained, config)
        records = data.splits[config.split] if data and config.split else []
        size, scaling = trained.data_config.image_size, trained.predictor.framing.scaling
        images = [read_image(record.path, size, scaling) for record in records[: sum(BATCH_SIZES)]]
        log.info("Exporting as %s.", config.format)
        # By these `eval` holds out the same images, and `predict` gives the same ids.
        stored = trained.stored
        more = stored.packed_split() | {"format_version": FORMAT_VERSION}
        more["category_ids"] = stored.category_ids
        more["val_fraction"] = stored.config["data"]["val_fraction"]
        more["data_root_digest"] = root_digest(stored.config["data"]["root"])
        more["weights"] = _origin(stored.config["model"].get("weights", {}))
        half = config.precision == "float16"
        exported = export.export(trained.predictor, config.format, config.nms, images, more, half)
        log.info("%s", _describe(exported.agreement))
        content, metadata, report = exported.content, exported.metadata, None
        if quantised and data:
            content, report = to_int8(content, trained.predictor, data, config.calibration_images)
            if report["layers"]["int8"]:
                metadata = metadata | {"precision": "int8"}
        if config.any_size:
            content, metadata = export.for_any_size(
                trained.predictor, config.format, content, metadata
            )
        run_dir = make_folder()
    path = run_dir / f"model.{config.format}"
    with replaced_atomically(path) as file:
        file.write(content)
    write_json(run_dir / "metadata.json", metadata)
    if report:
        write_json(run_dir / INT8_FILE, report)
    return path


def _origin(weights: Mapping[str, Any]) -> dict[str, Any]:
    """The first weights' source and licence. A file that is shipped names no local folder."""
    source: Any = weights.get("source")
    is_local = source and not is_hub_name(source)
    return {"source": Path(source).name if is_local else source, "licence": weights.get("licence")}


def _read_data(trained: LoadedModel, config: ExportConfig) -> DetectionData | None:
    if config.precision != "int8":
        return trained.read_split(config.split) if config.split else None
    try:
        data = trained.read_splits(["train", "val", *filter(None, [config.split])])
    except UserError as error:
        raise UserError(
            f"precision=int8 calibrates on train and scores on val, which data=PATH names. {error}"
        ) from error
    trained.check_classes(data.classes)
    return data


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
