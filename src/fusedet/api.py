"""The Python API: `fusedet.train`, `fusedet.evaluate` and `fusedet.export`.

Each takes the command line's keys in `overrides`, raises `fusedet.errors.UserError` for a mistake,
and leaves the process as it found it.
"""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fusedet.commands import evaluate as evaluate_command
from fusedet.commands.export import export_checkpoint
from fusedet.commands.process import process_restored
from fusedet.config.hydra_calls import has_config
from fusedet.config.job import compose_job, is_group
from fusedet.config.schema import EvalConfig
from fusedet.errors import UserError, faults_explained
from fusedet.reports.console import print_messages
from fusedet.runs.run_folder import Run, is_follower
from fusedet.settings import checked

if TYPE_CHECKING:
    from lightning import Callback
    from lightning.pytorch.loggers import Logger

StrPath = str | os.PathLike[str]


def train(
    model: StrPath | None = None,
    data: StrPath | Sequence[StrPath] | None = None,
    epochs: int | None = None,
    run_dir: StrPath | None = None,
    *,
    resume: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    callbacks: "Sequence[Callback]" = (),
    logger: "str | Logger | Sequence[Logger] | None" = None,
    config_dir: StrPath | None = None,
    verbose: bool = True,
) -> Run:
    """Trains a model, and returns the run: its `metrics`, its `best` checkpoint and its `dir`.

    Args:
        model: A zoo entry, a YAML file, or a model in `config_dir`. The default is "ssd_resnet",
            or that of the run which `overrides={"model.pretrained": RUN}` fine-tunes.
        data: A folder of labelled images, a list of them, or the name of a data config. The
            default is "shapes".
        epochs: The default is that of the model's recipe for this data.
        run_dir: A new or empty folder. The default is a dated one under runs/.
        resume: The folder of a run to continue.
        overrides: Other keys, as in `{"data.batch_size": 16, "model/neck": "fpn"}`.
        callbacks: Lightning callbacks. They can monitor "val/map" and "val/map50".
        logger: "csv", "mlflow", "wandb" or Lightning loggers, which log beside TensorBoard.
        config_dir: A folder of your own configs, laid out like fusedet's.
        verbose: Whether to print progress. Warnings are always printed.
    """
    folders = [Path(config_dir).expanduser()] if config_dir else []
    given = {"model": model, "trainer.max_epochs": epochs, "run_dir": run_dir, "resume": resume}
    given |= _data_keys(data, *folders) | {"logger": logger if isinstance(logger, str) else None}
    if resume is not None and "data.root" in given:  # which may have moved
        del given["data"]
    with _as_guest(verbose):
        # Not sooner, since only training needs Lightning, and that takes seconds to import.
        from lightning import Callback
        from lightning.pytorch.loggers import Logger

        from fusedet.commands import train as command

        return command.train(
            callbacks=_listed("callbacks", callbacks, Callback),
            loggers=[] if isinstance(logger, str) else _listed("logger", logger, Logger),
            job=compose_job("train", _joined(given, overrides), *folders),
        )


def evaluate(
    model: StrPath | Sequence[StrPath],
    data: StrPath | Sequence[StrPath] | None = None,
    split: Literal["val", "test", "train"] = "val",
    run_dir: StrPath | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    verbose: bool = True,
) -> dict[str, Any]:
    """Computes COCO's mAP, or a classifier's accuracy, and returns what metrics.json would hold.

    Args:
        model: A checkpoint, a run's folder, or an exported ONNX or pt2 file. A list of two is
            compared on the same images, and gives what compare.json would hold.
        data: A folder of labelled images, or a list of them. The default is the checkpoint's.
        split: The split to score.
        run_dir: A new or empty folder for metrics, predictions and pictures. Without one, nothing
            is written.
        overrides: Other keys, as in `{"model.postprocess.nms_iou": 0.6}`.
        verbose: Whether to print progress.
    """
    given = {"ckpt": model, "split": split, "run_dir": run_dir} | _data_keys(data)
    with _as_guest(verbose):
        values, changes = compose_job("eval", _joined(given, overrides)).for_checkpoint()
        if values["run_dir"] is None:
            return evaluate_command.score(checked(EvalConfig, values), changes).metrics
        return evaluate_command.evaluate(values, changes).metrics


def export(
    model: StrPath,
    format: Literal["onnx", "pt2"] = "onnx",
    run_dir: StrPath | None = None,
    *,
    precision: Literal["float32", "float16", "int8"] = "float32",
    overrides: Mapping[str, Any] | None = None,
    verbose: bool = True,
) -> Path:
    """Writes a model as a file that runs without fusedet, checks it, and returns its path.

    Args:
        model: A checkpoint, or a run's folder.
        format: ONNX, or `torch.export`'s.
        run_dir: A new or empty folder. The default is export/ in the model's run.
        precision: "int8" calibrates on the training images, and writes its figures to int8.json.
        overrides: Other keys, as in `{"nms": False, "data.image_size": 640}`.
        verbose: Whether to print progress.
    """
    given = {"ckpt": model, "format": format, "precision": precision, "run_dir": run_dir}
    with _as_guest(verbose):
        return export_checkpoint(*compose_job("export", _joined(given, overrides)).for_checkpoint())


@contextmanager
def _as_guest(verbose: bool) -> Iterator[None]:
    hub = logging.getLogger("huggingface_hub")
    logging.getLogger("fusedet")  # Only a logger that exists is restored.
    with process_restored(), faults_explained():
        level = logging.INFO if verbose else logging.WARNING
        print_messages(logging.ERROR if is_follower() else level)
        hub.setLevel(logging.ERROR)
        yield


def _data_keys(data: StrPath | Sequence[StrPath] | None, *config_dirs: Path) -> dict[str, Any]:
    """A folder of that name goes before a data config."""
    is_config = isinstance(data, str) and has_config(f"data/{data}", config_dirs)
    if data is None or (is_config and not Path(str(data)).is_dir()):
        return {"data": data}
    return {"data": "folder", "data.root": data}


def _joined(given: Mapping[str, Any], overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """None leaves an argument, or a group such as `model/assigner`, at its default."""
    settings = {key: value for key, value in given.items() if value is not None}
    others = {key.lstrip("+"): value for key, value in (overrides or {}).items()}
    return settings | {k: v for k, v in others.items() if v is not None or not is_group(k)}


def _listed(name: str, given: Any, kind: type) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple) else [given] if given else []
    for item in items:
        if not isinstance(item, kind):
            raise UserError(f"{name} has {item!r}. Give instances of Lightning's {kind.__name__}.")
    return items
