"""`predict`: running a trained model on images and videos."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from PIL import Image
from pydantic import PositiveInt
from rich.progress import Progress

from fusedet import ops
from fusedet.commands import prelabel
from fusedet.commands.opening import LoadedModel, open_checkpoint
from fusedet.data.coco_json import category_ids, image_results
from fusedet.data.images import DecodedImage, from_memory, read_image, read_pages
from fusedet.data.label_files import LabelFormat, LabelledImage, check_names, coco_categories
from fusedet.data.loading.framing import Framing
from fusedet.data.reading.file_index import DRAWN_FOLDER
from fusedet.deploy import Classification, Predictor
from fusedet.deploy.drawing import with_result
from fusedet.deploy.exported_model import format_of
from fusedet.deploy.sources import (
    Source,
    find_sources,
    is_video,
    picture_names,
    split_sources,
    with_pages,
)
from fusedet.detection import Detections
from fusedet.detection.structures import Size
from fusedet.errors import UserError
from fusedet.metrics.precision_recall import SCORE_THRESHOLD
from fusedet.ops.switch import Backend
from fusedet.reports.console import progress_bar
from fusedet.reports.photos import zoomed, zoomed_size
from fusedet.runs.growing_results import GrowingResults
from fusedet.runs.run_folder import beside_model, new_run, replaced_atomically
from fusedet.settings import Fraction, Settings, checked

log = logging.getLogger(__name__)

# The longer side of a picture: room for captions, and no more than a screen shows.
_MIN_SIDE, _MAX_SIDE = 640, 1600


class PredictConfig(Settings):
    ckpt: str | None
    source: str | None
    split: Literal["val", "test", "train"]
    score_threshold: Fraction | None
    draw: bool
    tile: bool | None = None
    device: str
    ops: Backend
    run_dir: str | None
    classes: list[str | int] | str | int | None = None
    nms_iou: Fraction | None = None
    every: PositiveInt = 1
    labels: LabelFormat | None = None


@dataclass
class PredictionRun:
    run_dir: Path
    results: list[dict[str, Any]] = field(default_factory=list)
    """predictions.json"""
    images: list[dict[str, Any]] = field(default_factory=list)
    """images.json: every file, with its size or its error."""
    videos: list[dict[str, Any]] = field(default_factory=list)
    """videos.json. The frames' results are only in frames.jsonl, since they may be millions."""
    counts: Counter[str] = field(default_factory=Counter)
    """How often each class was found, in images and frames."""
    score_threshold: float = SCORE_THRESHOLD
    review: list[LabelledImage] = field(default_factory=list)
    """With `labels`: the images, the least sure first."""


Outcome = tuple[Any, float]
"""An image's `Detections` or `Classification`, and its uncertainty if labels are written."""
Infer = Callable[[Sequence[DecodedImage]], list[Outcome]]
Photo = tuple[DecodedImage, Image.Image | None]
"""An image for the model, and the picture to draw on if one is written."""


def predict(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> PredictionRun:
    """Runs a model on images and videos, and writes what it finds to `run_dir` as it goes.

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
        trained = open_checkpoint(config.ckpt, overrides, config.device, config.tile)
        sources, categories = _sources(config, trained)
        photos = [source for source in sources if not is_video(source.path)]
        videos = [source for source in sources if is_video(source.path)]
        _check_keys(config, trained, photos, videos)
        predictor = trained.predictor.selecting(config.classes, config.nms_iou)
        if videos:  # Without PyAV, this raises a UserError.
            from fusedet.commands.predict_video import VideoJob
        backend = format_of(trained.stored.path) or ops.resolve_backend(predictor.device)
        log.info("Operators: %s, on %s.", backend, predictor.device.type)
        run = PredictionRun(Path(), score_threshold=_threshold(config, trained))
        classes, batch_size = predictor.classes, trained.data_config.batch_size
        labels = config.labels and prelabel.LabelWriter(
            config.labels, files, classes, categories, sources
        )
        infer = _inference(predictor, run.score_threshold, labelling=labels is not None)
        framing = predictor.framing
        with (
            progress_bar(show=True) as bar,
            ops.FixedWeights(),
            labels or nullcontext(),
        ):
            outcomes = _outcomes(photos, infer, framing, batch_size, config.draw)
            if photos:
                _record(run, photos, outcomes, classes, categories, files, labels, bar)
            if videos:
                reading = framing.decoded_for, framing.scaling, batch_size, config.every
                job = VideoJob(infer, classes, *reading, config.draw, files, labels, run.counts)
                for source, name in zip(videos, picture_names(videos, ".mp4"), strict=True):
                    run.videos.append(entry := job.run(source, name, bar))
                    if "error" in entry and len(sources) == 1:
                        raise UserError(f"source: {entry['error']}")
                    if "error" in entry:
                        log.warning("Skipped: %s", entry["error"])
        if all("error" in entry for entry in run.images + run.videos):
            kind = "image" if photos else "video"
            raise UserError(
                f"source: no {kind} could be read from {config.source}. Check the files."
            )
        if videos:
            files.add("videos.json", run.videos)
        _warn_if_capped(trained.predictor.model, run.results)
        run.run_dir, run.review = files.folder, labels.images if labels else []
    return run


def _check_keys(
    config: PredictConfig, trained: LoadedModel, photos: Sequence[Source], videos: Sequence[Source]
) -> None:
    if config.every > 1 and not videos:
        raise UserError(f"every={config.every} is for videos, but source has none. Remove it.")
    if config.labels is None:
        return
    if trained.predictor.model.task != "detect":
        path = trained.stored.path
        raise UserError(f"labels is for detectors, but {path} is a classifier. Remove it.")
    if photos and videos:
        raise UserError(f"labels: {config.source} has images and videos. Label one kind at a time.")
    if paged := next((source for source in photos if source.page), None):
        raise UserError(
            f"labels: {paged.path} has several pages or frames, and a labelling tool shows only "
            "the first. Save each as a file of its own."
        )
    check_names(config.labels, [source.file_name for source in photos])


def _threshold(config: PredictConfig, trained: LoadedModel) -> float:
    if config.score_threshold is not None:
        return config.score_threshold
    threshold = trained.predictor.score_threshold
    if trained.stored.score_threshold is not None:
        log.info("score_threshold=%s, which had the best F1 on val.", threshold)
    elif trained.predictor.model.task == "detect":
        log.warning(
            "%s does not hold the threshold with the best F1, so score_threshold=%s. "
            "`fusedet eval` finds the best one.",
            *(trained.stored.path, threshold),
        )
    return threshold


def _inference(predictor: Predictor, threshold: float, labelling: bool) -> Infer:
    def infer(images: Sequence[DecodedImage]) -> list[Outcome]:
        if not labelling:
            return [(found, 0.0) for found in predictor.infer(images, threshold)]
        model: Any = predictor.model  # An exported one has nothing below its own threshold.
        lowest = max(prelabel.NEAR_MISS * threshold, model.postprocess.score_threshold)
        return [
            (
                Detections(*(column[found.scores > threshold] for column in found)),
                prelabel.uncertainty(found.scores, threshold),
            )
            for found in predictor.infer(images, min(lowest, threshold))
        ]

    return infer


def _record(
    run: PredictionRun,
    sources: Sequence[Source],
    outcomes: Iterator[tuple[Source, UserError | tuple[Photo, Outcome]]],
    classes: Sequence[str],
    categories: Mapping[str, int],
    files: GrowingResults,
    labels: prelabel.LabelWriter | None,
    bar: Progress,
) -> None:
    """Adds each image's outcome to `run` and to the files."""
    names, written = dict(zip(sources, picture_names(sources), strict=True)), 0
    task = bar.add_task("Predicting", total=len(sources), note="")
    for source, outcome in outcomes:
        bar.advance(task)
        run.images.append(entry := {"id": source.image_id, "file_name": source.file_name})
        page: dict[str, Any] = {"page": source.page} if source.page else {}
        entry |= page
        if isinstance(outcome, UserError):
            log.warning("Skipped: %s", outcome)
            entry["error"] = str(outcome)
            if not written:  # If no file can be read, no folder is made.
                continue
        else:
            ((_, size), picture), (found, doubt) = outcome
            own = [result | page for result in _results(source, found, classes, categories)]
            run.results += own
            run.counts.update(result["category_name"] for result in own)
            files.add("predictions.json", own)
            entry |= {"height": size[0], "width": size[1]}
            if labels:
                labels.add_photo(source, size, found, doubt)
            if picture:
                entry["picture"] = name = f"{DRAWN_FOLDER}/{names[source]}"
                _draw(picture, size, found, classes, files.folder / name)
        files.add("images.json", run.images[written:])
        written = len(run.images)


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
    """The images and videos, and an id for each of the model's classes."""
    if config.source is None:
        data = trained.read_split(config.split)
        sources, ids = split_sources(data, config.split), category_ids(data, config.split)
    else:
        sources = with_pages(find_sources(Path(config.source).expanduser(), videos=True))
        ids = dict(trained.stored.category_ids)
    for name in trained.stored.classes:
        ids.setdefault(name, max(ids.values(), default=0) + 1)
    return sources, coco_categories(ids) if config.labels == "coco" else ids


def _outcomes(
    sources: Sequence[Source], infer: Infer, framing: Framing, batch_size: int, draw: bool
) -> Iterator[tuple[Source, UserError | tuple[Photo, Outcome]]]:
    """Each image with its result, or why it has none, in the files' order."""
    pending = zip(sources, _photos(sources, framing, draw), strict=True)
    while batch := list(itertools.islice(pending, batch_size)):
        images = [photo[0] for _, photo in batch if not isinstance(photo, UserError)]
        results = iter(infer(images) if images else [])
        for source, photo in batch:
            yield source, photo if isinstance(photo, UserError) else (photo, next(results))


def _photos(sources: Sequence[Source], framing: Framing, draw: bool) -> Iterator[Photo | UserError]:
    size, scaling, pages = framing.decoded_for, framing.scaling, None
    for source in sources:
        try:
            if source.page is None:
                image = read_image(source.path, size, scaling)
                shown = zoomed(source.path, image.size, _side(image), scaling) if draw else None
            else:
                # The file stays open, since seeking a page takes as long as all before it.
                if pages is None or source.page == 1:
                    pages = read_pages(source.path, None, scaling, source.page)
                image = from_memory(page := Image.fromarray(next(pages).pixels), size)
                shown = page.resize(zoomed_size(image.size, _side(image))[::-1]) if draw else None
            yield image, shown
        except UserError as error:
            pages = None
            yield error


def _side(image: DecodedImage) -> int:
    return min(max(*image.size, _MIN_SIDE), _MAX_SIDE)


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
    picture: Image.Image,
    size: Size,
    found: Detections | Classification,
    classes: Sequence[str],
    to: Path,
) -> None:
    picture = with_result(picture, size, found, classes)
    with replaced_atomically(to) as file:
        # Without subsampled colour, which would smear the captions.
        picture.save(file, "JPEG", quality=90, subsampling=0)
