"""From a predictor to the checked content of a file that runs without fusedet."""

import importlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Literal, NamedTuple

from fusedet.data.images import Decoded
from fusedet.deploy import self_check
from fusedet.deploy.predictor import Predictor
from fusedet.deploy.standalone import Standalone, metadata_of
from fusedet.errors import UserError

log = logging.getLogger(__name__)

Format = Literal["onnx", "pt2"]

_CHATTY_LIBRARIES = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")


class Exported(NamedTuple):
    content: bytes
    metadata: dict[str, Any]
    agreement: self_check.Agreement


def format_module(format_: Format) -> ModuleType:
    """It has the format's `survivors`, `serialise` and `runner`."""
    try:
        return importlib.import_module(f"fusedet.deploy.{format_}_file")
    except ModuleNotFoundError as error:
        raise UserError(
            f"format={format_} needs the package {error.name}. "
            "Run: pip install '.[onnx]', or use format=pt2."
        ) from error


def export(
    predictor: Predictor, format_: Format, nms: bool, images: Sequence[Decoded] = ()
) -> Exported:
    """Exports a predictor on the CPU. Generated images make up the number that the check needs."""
    file = format_module(format_)
    module = Standalone(predictor, file.survivors if nms else None)
    metadata = metadata_of(predictor, module)
    generated = self_check.generated_images(predictor.framing.size)
    images = [*images, *generated][: len(generated)]
    try:
        with _quietly():
            content = file.serialise(module, metadata)
            agreement = self_check.check(file.runner(content), predictor, images, nms)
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
    if agreement.detections == 0:
        # Two empty lists would agree whatever the network computes.
        log.info("The check's images gave no detections, so every anchor's output is compared.")
        agreement = export(predictor, format_, False, images).agreement
    return Exported(content, metadata, agreement)


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0].rstrip(".") + "."


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters report on their own insides, which no user can act on."""
    levels = {name: logging.getLogger(name).level for name in _CHATTY_LIBRARIES}
    try:
        for name in levels:
            logging.getLogger(name).setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
