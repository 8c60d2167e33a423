"""Exporting a model as a file that runs without fusedet, and checking that file."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from fusedet import ops
from fusedet.data.images import DecodedImage
from fusedet.deploy.export import self_check
from fusedet.deploy.export.any_size import AnySize, Results, Views, suppressed
from fusedet.deploy.export.module import ExportModule, metadata_of
from fusedet.deploy.exported_model import Format, format_module
from fusedet.deploy.predictor import Predictor
from fusedet.errors import UserError

log = logging.getLogger(__name__)

_CHATTY_LIBRARIES = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")


class ExportResult(NamedTuple):
    content: bytes
    metadata: dict[str, Any]
    agreement: self_check.Agreement


def export(
    predictor: Predictor,
    format_: Format,
    nms: bool,
    images: Sequence[DecodedImage] = (),
    more_metadata: Mapping[str, Any] | None = None,
    half: bool = False,
) -> ExportResult:
    """Exports a predictor on the CPU, for images of its input's size, and in float16 if `half`.

    Generated images make up the number that the check needs.
    """
    file = format_module(format_)
    module = ExportModule(predictor, file.survivors if nms else None, half)
    metadata = {**metadata_of(predictor, module), **(more_metadata or {})}
    generated = self_check.generated_images(predictor.framing.size)
    images = [*images, *generated][: len(generated)]
    with ops.backend("reference"):  # A bug in a part raises its own error here.
        predictor.with_tiles(False).infer(images[:1], None)
    with _explained(format_):
        content = file.serialise(module, metadata)
        agreement = self_check.check(file.runner(content), predictor, images, nms, half)
    if agreement.detections == 0:
        # Two empty lists would agree whatever the network computes.
        log.info("The check's images gave no detections, so every anchor's output is compared.")
        agreement = export(predictor, format_, False, images, half=half).agreement
    return ExportResult(content, metadata, agreement)


def for_any_size(
    predictor: Predictor, format_: Format, content: bytes, metadata: Mapping[str, Any]
) -> tuple[bytes, dict[str, Any]]:
    """An exported file with the predictor's resizing and tiles around it, and its metadata."""
    file, framing = format_module(format_), predictor.framing
    postprocess = getattr(predictor.model, "postprocess", None)
    views, results = Views(framing), Results(framing, postprocess, file.survivors)
    metadata = {**metadata, "any_size": True}
    with _explained(format_):
        whole = file.any_size(content, views, results, metadata)
        network = file.runner(content)
        eager = AnySize(views, network, Results(framing, postprocess, suppressed))
        self_check.check_any_size(file.runner(whole), eager, framing)
    return whole, metadata


@contextmanager
def _explained(format_: Format) -> Iterator[None]:
    try:
        with quietly():
            yield
    except self_check.MismatchError as error:
        raise UserError(
            f"The {format_} model differs from the checkpoint: {error}. Nothing was written. Try "
            "the other format, and check that no part of your own depends on the batch size."
        ) from error
    except Exception as error:  # The tracer, the converter and the runtime share no error class.
        raise UserError(
            f"The model cannot be exported as {format_}: {_root_cause(error)} Try the other "
            "format, and check that torch.export can trace each part of your own."
        ) from error


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0].rstrip(".") + "."


@contextmanager
def quietly() -> Iterator[None]:
    """Silences the exporters' messages about their own insides."""
    levels = {name: logging.getLogger(name).level for name in _CHATTY_LIBRARIES}
    try:
        for name in levels:
            logging.getLogger(name).setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
