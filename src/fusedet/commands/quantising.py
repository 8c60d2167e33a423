"""`export precision=int8`: quantising as much of an ONNX file as its score on val allows."""

import logging
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from fusedet.deploy.export.int8 import Quantiser

log = logging.getLogger(__name__)

_ALLOWED_LOSS = 0.02
_RANKING_IMAGES = 4
_TIMED_ROUNDS = 30
# With fewer of its layers in int8, a file gains little in size or speed.
_WORTHWHILE_SHARE = 0.5
_NAMED_LAYERS = 8


def to_int8(
    content: bytes, predictor: Predictor, data: DetectionData, count: int
) -> tuple[bytes, dict[str, Any]]:
    """Quantise a float32 file on `count` training images, and return it with the two's figures.

    The most harmful layers stay in float32 until no headline metric on val loses over 0.02. If that
    takes all of them, the result is `content` itself.
    """
    from fusedet.deploy.export import int8  # which needs the extra

    chosen = _evenly_spaced(data.splits["train"], count)
    log.info("Calibrating int8 on %d training images.", len(chosen))
    with progress_bar(show=True) as bar, _refusal_explained():
        task = bar.add_task("Calibrating", note="")
        images = bar.track(_inputs(chosen, predictor), len(chosen), task_id=task)
        quantiser = int8.Quantiser(content, images)
    log.info("Scoring both files on %d val images.", len(data.splits["val"]))
    titles, total = EVALUATORS[predictor.model.task].headline, len(quantiser.layers)
    plain, steps = _scores("float32", content, predictor, data), []
    for in_float, candidate in _candidates(quantiser, chosen, predictor):
        scores = _scores("int8", candidate, predictor, data)
        loss = {key: (plain[key] or 0) - (scores[key] or 0) for key in titles}
        steps.append({"float_layers": len(in_float), "loss": loss})
        if max(loss.values()) <= _ALLOWED_LOSS:
            break
        log.info(
            "With %d of %d layers in int8, the loss is %s.",
            *(total - len(in_float), total, _listed(loss, titles)),
        )
    else:
        in_float, candidate, scores = quantiser.layers, content, plain
        loss = dict.fromkeys(titles, 0.0)

    files = {"float32": content, "int8": candidate}
    report: dict[str, Any] = {"float32": dict(plain), "int8": dict(scores)}
    image, cpu = next(_inputs(chosen, predictor)), torch.device("cpu")
    runs = {name: partial(format_module("onnx").runner(files[name]), image) for name in files}
    for name, seconds in time_interleaved(runs, cpu, _TIMED_ROUNDS).items():
        report[name] |= {"bytes": len(files[name]), "ms": 1000 * statistics.median(seconds)}
    report |= {
        "loss": loss,
        "allowed_loss": _ALLOWED_LOSS,
        "layers": {"int8": total - len(in_float), "float32": len(in_float)},
        "kept_in_float": in_float,
        "steps": steps,
        "hardware": hardware(cpu),
        "calibration_images": len(chosen),
    }
    _state_outcome(report, titles)
    return candidate, report


def _candidates(
    quantiser: "Quantiser", records: Sequence[Record], predictor: Predictor
) -> Iterator[tuple[list[str], bytes]]:
    """Yield int8 files, each after the names of its float32 layers.

    Those are none, and then the 1, 2, 4, ... most harmful with their readers, short of all.
    """
    if not quantiser.layers:
        return
    with _refusal_explained():
        yield [], quantiser.quantised()
        images = torch.cat(list(_inputs(_evenly_spaced(records, _RANKING_IMAGES), predictor)))
        with progress_bar(show=True) as bar:
            task = bar.add_task("Ranking layers", note="")
            harms = dict(bar.track(quantiser.harms(images), len(quantiser.layers), task_id=task))
        ranked = sorted(harms, key=harms.__getitem__, reverse=True)
        count, tried = 1, 0
        while len(in_float := quantiser.with_readers(ranked[:count])) < len(ranked):
            if len(in_float) > tried:
                yield in_float, quantiser.quantised(ranked[:count])
            count, tried = 2 * count, len(in_float)


def _state_outcome(report: Mapping[str, Any], titles: Mapping[str, str]) -> None:
    in_int8, kept = report["layers"]["int8"], report["kept_in_float"]
    total = in_int8 + len(kept)
    if not in_int8:
        log.warning(
            "Warning: nothing is in int8, and the file is the float32 one. Each choice of layers "
            "that was tried lost over %g. Try another calibration_images, or keep float32.",
            _ALLOWED_LOSS,
        )
        return
    log.info(
        "%d of %d layers are in int8. The loss on val is %s, where %g is allowed.",
        *(in_int8, total, _listed(report["loss"], titles), _ALLOWED_LOSS),
    )
    if kept:
        more = len(kept) - _NAMED_LAYERS
        log.info(
            "Kept in float32: %s%s. val chose how many, so the loss on new images may be larger.",
            *(", ".join(kept[:_NAMED_LAYERS]), f" and {more} more (see int8.json)" * (more > 0)),
        )
    if in_int8 < _WORTHWHILE_SHARE * total:
        log.warning("Warning: most layers had to stay in float32, so int8 gains little here.")
    if all((report["float32"][key] or 0) <= _ALLOWED_LOSS for key in titles):
        log.warning(
            "Warning: float32 itself scores at most %g on val, so no loss to int8 could show.",
            _ALLOWED_LOSS,
        )


def _listed(loss: Mapping[str, float], titles: Mapping[str, str]) -> str:
    return " and ".join(f"{loss[key]:z.3f} {title}" for key, title in titles.items())


@contextmanager
def _refusal_explained() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The tools and the runtime share no error class.
        raise UserError(
            f"ONNX Runtime cannot quantise this model: {first_line(error)[:200]} "
            "Export it with precision=float32."
        ) from error


def _evenly_spaced(records: Sequence[Record], count: int) -> list[Record]:
    places = np.linspace(0, len(records) - 1, min(count, len(records)), dtype=int)
    return [records[place] for place in places]


def _inputs(records: Sequence[Record], predictor: Predictor) -> Iterator[Tensor]:
    """The file's input for each image, or for one tile of it."""
    framing, rng = predictor.framing, np.random.default_rng(0)
    for record in records:
        image: DecodedImage = read_image(record.path, framing.decoded_for, framing.scaling)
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
