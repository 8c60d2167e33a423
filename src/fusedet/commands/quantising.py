"""`export precision=int8`: calibrating an ONNX file, and comparing it with float32's."""

import logging
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedet.bench.measuring import hardware, time_interleaved
from fusedet.data import DetectionData, Record
from fusedet.data.images import DecodedImage, read_image
from fusedet.data.loading.large_images import draw_view
from fusedet.data.loading.render import denormalized
from fusedet.deploy import Predictor
from fusedet.deploy.evaluator import EVALUATORS
from fusedet.deploy.exported_model import ExportedModel, format_module
from fusedet.deploy.tiling import crop_tile
from fusedet.errors import UserError, first_line
from fusedet.reports.console import progress_bar

log = logging.getLogger(__name__)

_WORRYING_LOSS = 0.02
_TIMED_ROUNDS = 30


def to_int8(
    content: bytes, predictor: Predictor, data: DetectionData, count: int
) -> tuple[bytes, dict[str, Any]]:
    """Quantises a float32 file on `count` training images. It also returns the two's figures."""
    from fusedet.deploy.export import int8  # which needs the extra

    train = data.splits["train"]
    chosen = [train[i] for i in np.linspace(0, len(train) - 1, min(count, len(train)), dtype=int)]
    log.info("Calibrating int8 on %d training images.", len(chosen))
    with progress_bar(show=True) as bar:
        task = bar.add_task("Calibrating", note="")
        images = bar.track(_inputs(chosen, predictor), len(chosen), task_id=task)
        try:
            files = {"float32": content, "int8": int8.quantise(content, images)}
        except UserError:
            raise
        except Exception as error:  # The tools and the runtime share no error class.
            raise UserError(
                f"ONNX Runtime cannot quantise this model: {first_line(error)[:200]} "
                "Export it with precision=float32."
            ) from error
    log.info("Scoring both files on %d val images.", len(data.splits["val"]))
    report: dict[str, Any] = {name: _scores(name, files[name], predictor, data) for name in files}
    image, cpu = next(_inputs(chosen, predictor)), torch.device("cpu")
    steps = {name: partial(format_module("onnx").runner(files[name]), image) for name in files}
    for name, seconds in time_interleaved(steps, cpu, _TIMED_ROUNDS).items():
        report[name] |= {"bytes": len(files[name]), "ms": 1000 * statistics.median(seconds)}
    key, title = next(iter(EVALUATORS[predictor.model.task].headline.items()))
    if (lost := (report["float32"][key] or 0) - (report["int8"][key] or 0)) > _WORRYING_LOSS:
        log.warning(
            "Warning: int8 loses %.3f %s. Try another calibration_images, or keep float32.",
            *(lost, title),
        )
    return files["int8"], report | {"hardware": hardware(cpu), "calibration_images": len(chosen)}


def _inputs(records: Sequence[Record], predictor: Predictor) -> Iterator[Tensor]:
    """The file's input for each image, or for one tile of it."""
    framing, rng = predictor.framing, np.random.default_rng(0)
    for record in records:
        image: DecodedImage = read_image(record.path, framing.decoded_for)
        if framing.tiled:
            window = draw_view(rng, record, framing) * np.tile(image.size[::-1], 2)
            window = (window - np.tile(window[:2].clip(max=0), 2)).round()
            image = crop_tile(image, torch.from_numpy(window), framing.size)
        yield denormalized(predictor.rendered([image])).contiguous()


def _scores(name: str, content: bytes, like: Predictor, data: DetectionData) -> dict[str, Any]:
    """The file's headline metrics on val, as `eval` computes them."""
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "model.onnx")).write_bytes(content)
        predictor = Predictor(ExportedModel(path), like.classes, like.framing)
    evaluator = EVALUATORS[like.model.task](like.classes, like.framing, data, "val")
    with progress_bar(show=True) as bar:
        track = partial(bar.track, task_id=bar.add_task(f"Scoring {name}", note=""))
        metrics = evaluator.metrics(evaluator.run_split(predictor, track))
    return {key: metrics[key] for key in evaluator.headline}
