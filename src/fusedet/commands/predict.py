"""`predict`: running a trained model on image files."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fusedet import ops
from fusedet.commands.opening import LoadedModel, open_checkpoint
from fusedet.data.coco_export import category_ids
from fusedet.data.images import DecodedImage, read_image
from fusedet.data.reading.files import DRAWN_FOLDER
from fusedet.data.reading.sources import Source, find_sources, picture_names, split_sources
from fusedet.data.results import image_results
from fusedet.deploy import Classification
from fusedet.deploy.exported_model import format_of
from fusedet.detection import Detections
from fusedet.detection.structures import Size
from fusedet.errors import UserError
from fusedet.ops.switch import Backend
from fusedet.reports import pictures
from fusedet.reports.console import progress_bar
from fusedet.runs.folder import beside_model, new_run, replaced_atomically
from fusedet.runs.growing_results import GrowingResults
from fusedet.settings import Fraction, Settings, checked

log = logging.getLogger(__name__)

# The longer side of a picture: room for captions, and no more than a screen shows.
_MIN_SIDE, _MAX_SIDE = 640, 1600


class PredictConfig(Settings):
    ckpt: str | None
    source: str | None
    split: Literal["val", "test", "train"]
    score_threshold: Fraction
    draw: bool
    device: str
    ops: Backend
    run_dir: str | None


@dataclass
class PredictionRun:
    run_dir: Path
    results: list[dict[str, Any]] = field(default_factory=list)
    """predictions.json"""
    images: list[dict[str, Any]] = field(default_factory=list)
    """images.json: every file, with its size or its error."""


def predict(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> PredictionRun:
    """Runs a model on image files, and writes what it finds to `run_dir` image by image.

    Args:
        values: The keys of `PredictConfig`.
        overrides: Dotted keys of the model's stored config.
    """
    config = checked(PredictConfig, values)
    if "model.postprocess.score_threshold" in overrides:
        raise UserError("model.postprocess.score_threshold is eval's. Use score_threshold=VALUE.")
    with (
        new_run(config.run_dir, beside_model(config.ckpt, "predict")) as make_folder,
        GrowingResults(make_folder) as files,
        ops.backend(config.ops),
    ):
        trained = open_checkpoint(config.ckpt, overrides, config.device)
        sources, categories = _sources(config, trained)
        device = trained.predictor.device
        backend = format_of(trained.stored.path) or ops.resolve_backend(device)
        log.info("Operators: %s, on %s.", backend, device.type)
        names = dict(zip(sources, picture_names(sources), strict=True))
        classes = trained.predictor.classes
        results: list[dict[str, Any]] = []
        images: list[dict[str, Any]] = []
        written = 0
        with progress_bar(show=True) as bar, ops.FixedWeights():
            task = bar.add_task("Predicting", total=len(sources), note="")
            for source, outcome in _outcomes(sources, trained, config.score_threshold):
                bar.advance(task)
                images.append(entry := {"id": source.image_id, "file_name": source.file_name})
                if isinstance(outcome, UserError):
                    log.warning("Skipped: %s", outcome)
                    entry["error"] = str(outcome)
                    if not written:  # If no file can be read, no folder is made.
                        continue
                else:
                    size, found = outcome
                    results += (own := _results(source, found, classes, categories))
                    files.add("predictions.json", own)
                    entry |= {"height": size[0], "width": size[1]}
                    if config.draw:
                        entry["picture"] = name = f"{DRAWN_FOLDER}/{names[source]}"
                        _draw(source.path, size, found, classes, files.folder / name)
                files.add("images.json", images[written:])
                written = len(images)
        if not written:
            raise UserError(
                f"source: no image could be read from {config.source}. Check the files."
            )
        _warn_if_capped(trained.predictor.model, results)
    return PredictionRun(files.folder, results, images)


def _warn_if_capped(model: Any, results: Sequence[Mapping[str, Any]]) -> None:
    if model.task != "detect":
        return
    caps = model.postprocess
    per_image = Counter(result["image_id"] for result in results)
    if full := sum(count == caps.max_detections for count in per_image.values()):
        log.warning(
            "%d of the images reached model.postprocess.max_detections=%d, and may hold more "
            "objects. Raise it, and model.postprocess.candidates_per_class=%d with it.",
            *(full, caps.max_detections, caps.candidates_per_class),
        )


def _sources(config: PredictConfig, trained: LoadedModel) -> tuple[list[Source], dict[str, int]]:
    """The images, and an id for each of the model's classes."""
    if config.source is None:
        data = trained.read_split(config.split)
        sources, ids = split_sources(data, config.split), category_ids(data, config.split)
    else:
        sources = find_sources(Path(config.source).expanduser())
        ids = dict(trained.stored.category_ids)
    for name in trained.stored.classes:
        ids.setdefault(name, max(ids.values(), default=0) + 1)
    return sources, ids


def _outcomes(
    sources: Sequence[Source], trained: LoadedModel, score_threshold: float
) -> Iterator[tuple[Source, UserError | tuple[Size, Detections | Classification]]]:
    """Each file's size and result, or why it has none, in the files' order."""
    predictor, pending = trained.predictor, iter(sources)
    while batch := list(itertools.islice(pending, trained.data_config.batch_size)):
        images: dict[Source, DecodedImage] = {}
        outcomes: dict[Source, UserError | tuple[Size, Detections | Classification]] = {}
        for source in batch:
            try:
                images[source] = read_image(source.path, predictor.framing.size)
            except UserError as error:
                outcomes[source] = error
        results = predictor.infer(list(images.values()), score_threshold) if images else []
        for (source, image), found in zip(images.items(), results, strict=True):
            outcomes[source] = (image.size, found)
        yield from ((source, outcomes[source]) for source in batch)


def _results(
    source: Source,
    found: Detections | Classification,
    classes: Sequence[str],
    categories: Mapping[str, int],
) -> list[dict[str, Any]]:
    if isinstance(found, Detections):
        return image_results(source.image_id, source.file_name, found, classes, categories)
    name, score = classes[int(found.labels[0])], round(float(found.scores[0]), 6)
    image = {"image_id": source.image_id, "file_name": source.file_name}
    return [image | {"category_name": name, "score": score}]


def _draw(
    path: Path, size: Size, found: Detections | Classification, classes: Sequence[str], to: Path
) -> None:
    picture, zoom = pictures.zoomed(path, size, min(max(*size, _MIN_SIDE), _MAX_SIDE))
    if isinstance(found, Detections):
        pictures.annotated(picture, found.boxes * zoom, found.labels, classes, found.scores)
    else:
        picture = pictures.titled(picture, f"{classes[int(found.labels[0])]} {found.scores[0]:.2f}")
    with replaced_atomically(to) as file:
        # Without subsampled colour, which would smear the captions.
        picture.save(file, "JPEG", quality=90, subsampling=0)
