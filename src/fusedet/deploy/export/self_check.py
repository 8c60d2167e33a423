"""Comparing an exported model's output with the checkpoint's."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from fusedet import ops
from fusedet.data.images import DecodedImage
from fusedet.data.loading.framing import Framing
from fusedet.data.loading.render import to_pictures
from fusedet.deploy.export.module import dense_outputs, to_half
from fusedet.deploy.predictor import Predictor
from fusedet.detection import Detections, Postprocess
from fusedet.detection.boxes import iou
from fusedet.detection.structures import PADDING_LABEL, Size
from fusedet.models import Detector

# Neither is the size that was traced.
BATCH_SIZES = (1, 3)
# Times the checkpoint's own float32 error. Runtimes fold norms and sum in other orders.
_ALLOWANCE = 32
# In float16 the roundings that all share outweigh those differences.
_HALF_ALLOWANCE = 4
_IOU_SLACK = 0.01
# A last bit of the resized image can move an int8 or a float16 value by a whole step.
_BEST_SCORE_SLACK = 0.05


class MismatchError(Exception):
    pass


@dataclass
class Agreement:
    tolerances: dict[str, float]
    errors: dict[str, float] = field(default_factory=dict)
    """The largest difference in each output."""
    detections: int | None = None
    """How many were compared, if the model has NMS."""

    def note(self, output: str, differences: Tensor) -> None:
        error, tolerance = float(differences.abs().max()), self.tolerances[output]
        if not error <= tolerance:  # which NaN fails too
            raise MismatchError(f"its {output} are off by {error:.2g}, beyond {tolerance:.2g}")
        self.errors[output] = max(error, self.errors.get(output, 0))


def generated_images(size: Size) -> list[DecodedImage]:
    """Blobs of all sizes and colours, in which most detectors see something faint."""
    rng, images = np.random.default_rng(0), []
    for _ in range(sum(BATCH_SIZES)):
        picture = Image.fromarray(rng.integers(256, size=(5, 5, 3), dtype=np.uint8))
        picture = picture.resize(size[::-1])
        pen = ImageDraw.Draw(picture)
        for draw in (pen.ellipse, pen.rectangle) * 6:
            centre, half = rng.random(2) * size[::-1], rng.uniform(0.03, 0.2, 2) * min(size)
            draw([*(centre - half), *(centre + half)], tuple(rng.integers(256, size=3).tolist()))
        images.append(DecodedImage(np.asarray(picture), size))
    return images


@torch.no_grad()
def check(
    run: Callable[[Tensor], Sequence[Tensor]],
    predictor: Predictor,
    images: Sequence[DecodedImage],
    nms: bool,
    half: bool = False,
) -> Agreement:
    """Runs the images at each of `BATCH_SIZES`, and raises a `MismatchError` where they differ."""
    model: Any = predictor.model
    size = predictor.framing.size
    with ops.backend("reference"):
        pixels = to_pictures(predictor.rendered(images))
        normalised = predictor.rendered([DecodedImage(image.numpy(), size) for image in pixels])
        expected = dense_outputs(model, normalised)
        exact = dense_outputs(copy.deepcopy(model).double(), normalised.double())
        tolerances = [*map(_tolerance, expected, exact)]
        if half:
            to_half(halved := copy.deepcopy(model))
            pairs = zip(dense_outputs(halved, normalised.half()), exact, tolerances, strict=True)
            tolerances = [_HALF_ALLOWANCE * float((a - b).abs().max()) + t for a, b, t in pairs]
            if not np.isfinite(tolerances).all():
                raise MismatchError("its activations overflow float16, so use precision=float32")
    agreement = Agreement(dict(zip(["boxes", "scores"][-len(expected) :], tolerances, strict=True)))
    for rows in torch.arange(len(images)).split(list(BATCH_SIZES)):
        outputs = run(pixels[rows].permute(0, 3, 1, 2).contiguous() / 255)
        wanted = [output[rows] for output in expected]
        try:
            if nms and isinstance(model, Detector):
                _compare_detections(outputs, wanted, model.postprocess, size, agreement)
            else:
                _compare_dense(outputs, wanted, agreement)
        except MismatchError as error:
            raise MismatchError(f"at batch size {len(rows)}, {error}") from error
    return agreement


@torch.no_grad()
def check_any_size(
    run: Callable[[Tensor], Sequence[Tensor]],
    expected_of: Callable[[Tensor], Sequence[Tensor]],
    framing: Framing,
) -> None:
    """Raises a `MismatchError` unless a file resizes, and tiles, at a size that was not traced."""
    height, width = framing.tile_size if framing.tiled and framing.tile_size else framing.size
    picture = generated_images((height + 5, 3 * width // 2))[0].pixels
    images = torch.tensor(picture).permute(2, 0, 1)[None].contiguous() / 255
    outputs, wanted = run(images), expected_of(images)
    if [t.shape for t in outputs] != [t.shape for t in wanted]:
        raise MismatchError("at another image size, its outputs have other shapes")
    scores = min(1, len(wanted) - 1)
    if not abs(outputs[scores].max() - wanted[scores].max()) <= _BEST_SCORE_SLACK:
        raise MismatchError("at another image size, it gives other scores")


def _tolerance(single: Tensor, double: Tensor) -> float:
    rounding = torch.finfo(torch.float32).eps * double.abs().max()
    return _ALLOWANCE * float((single - double).abs().max() + rounding)


def _compare_dense(
    outputs: Sequence[Tensor], wanted: Sequence[Tensor], agreement: Agreement
) -> None:
    got, shapes = ([list(tensor.shape) for tensor in side] for side in (outputs, wanted))
    if got != shapes:
        raise MismatchError(f"its outputs have the shapes {got}, not {shapes}")
    for name, output, expected in zip(agreement.tolerances, outputs, wanted, strict=True):
        agreement.note(name, output - expected)


def _compare_detections(
    outputs: Sequence[Tensor],
    wanted: Sequence[Tensor],
    settings: Postprocess,
    size: Size,
    agreement: Agreement,
) -> None:
    """Checks that the detections are a right result of NMS, which rounding may reorder."""
    boxes, scores = wanted
    if any(len(output) != len(boxes) for output in outputs):
        raise MismatchError(f"it gives results for {len(outputs[0])} images")
    slack = 2 * agreement.tolerances["scores"]
    weakest_candidates = settings.candidates(scores)[0][:, -1]
    if settings.candidates_per_class >= scores.shape[1]:
        weakest_candidates = torch.zeros_like(weakest_candidates)
    for row, expected in enumerate(settings(boxes, scores, size)):
        found = Detections(*(output[row][outputs[2][row] != PADDING_LABEL] for output in outputs))
        agreement.detections = (agreement.detections or 0) + len(found.scores)
        if type(settings) is not Postprocess:  # The rules below are those of NMS by class.
            _compare_lists(found, expected, settings, agreement)
            continue
        for box, score, label in zip(*found, strict=True):
            _note_closest_anchor(boxes[row] - box, scores[row, :, label] - score, agreement)
        _check_suppressed(found, settings)
        full = len(found.scores) == settings.max_detections
        cut = float(found.scores.min()) if full else settings.score_threshold
        certain = expected.scores > weakest_candidates[row, expected.labels].clamp(min=cut) + slack
        _check_complete(found, Detections(*(c[certain] for c in expected)), settings, agreement)


def _compare_lists(
    found: Detections, expected: Detections, settings: Postprocess, agreement: Agreement
) -> None:
    """Each list has the other's detections, apart from those that only just made the cut."""
    for one, other in ((found, expected), (expected, found)):
        full = len(other.scores) == settings.max_detections
        cut = float(other.scores.min()) if full else settings.score_threshold
        certain = one.scores > cut + 2 * agreement.tolerances["scores"]
        for box, score, label in zip(*(column[certain] for column in one), strict=True):
            if not (own := other.labels == label).any():
                raise MismatchError("it finds other classes")
            _note_closest_anchor(other.boxes[own] - box, other.scores[own] - score, agreement)


def _note_closest_anchor(box_errors: Tensor, score_errors: Tensor, agreement: Agreement) -> None:
    box_errors, tolerances = box_errors.abs().amax(dim=1), agreement.tolerances
    shares = box_errors / tolerances["boxes"], score_errors.abs() / tolerances["scores"]
    closest = torch.maximum(*shares).argmin()
    agreement.note("boxes", box_errors[closest])
    agreement.note("scores", score_errors[closest])


def _check_suppressed(found: Detections, settings: Postprocess) -> None:
    rivals = (found.labels[:, None] == found.labels).triu(diagonal=1)
    overlap = iou(found.boxes[:, None], found.boxes)
    too_many = len(found.scores) > settings.max_detections
    too_weak = (found.scores <= settings.score_threshold).any()
    if too_many or too_weak or (overlap[rivals] > settings.nms_iou + _IOU_SLACK).any():
        raise MismatchError("it keeps boxes that the checkpoint drops")


def _check_complete(
    found: Detections, expected: Detections, settings: Postprocess, agreement: Agreement
) -> None:
    """Each expected box is there, or has given way to one that is as good."""
    boxes, scores, labels = (column[:, None] for column in expected)
    same = (boxes - found.boxes).abs().amax(dim=2) <= agreement.tolerances["boxes"]
    near = same | (iou(boxes, found.boxes) > settings.nms_iou - _IOU_SLACK)
    as_good = found.scores >= scores - 2 * agreement.tolerances["scores"]
    if lost := int((~(near & as_good & (labels == found.labels)).any(dim=1)).sum()):
        raise MismatchError(f"it lacks {lost} of the checkpoint's detections")
