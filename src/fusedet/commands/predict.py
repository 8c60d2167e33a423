"""`predict`: running a trained model on images, videos, cameras and streams."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from PIL import Image
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from rich.progress import Progress

from fusedet import ops
from fusedet.commands import prelabel
from fusedet.commands.opening import LoadedModel, open_checkpoint
from fusedet.data.coco_json import category_ids, image_results
from fusedet.data.images import DecodedImage, from_memory, read_image, read_pages
from fusedet.data.label_files import LabelFormat, LabelledImage, check_names, coco_categories
from fusedet.data.loading.framing import Framing
from fusedet.data.reading.file_index import DRAWN_FOLDER
from fusedet.data.scaling import Scaling
from fusedet.deploy import Classification, Predictor
from fusedet.deploy.drawing import with_result
from fusedet.deploy.exported_model import format_of
from fusedet.deploy.overlap import write_behind
from fusedet.deploy.predictor import RECONNECT_SECONDS
from fusedet.deploy.runtime import Precision, above
from fusedet.deploy.sources import (
    Source,
    find_sources,
    is_address,
    is_camera,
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
    source: str | NonNegativeInt | None
    split: Literal["val", "test", "train"]
    score_threshold: Fraction | None
    draw: bool
    tile: bool | None = None
    tta: bool = False
    device: str
    ops: Backend
    run_dir: str | None
    classes: list[str | int] | str | int | None = None
    nms_iou: Fraction | None = None
    every: PositiveInt = 1
    labels: LabelFormat | None = None
    precision: Precision = "float32"
    track: bool = False
    reconnect_seconds: NonNegativeFloat = RECONNECT_SECONDS

    @property
    def remote(self) -> str | None:
        """The source, if it is a camera or an address."""
        return str(self.source) if is_camera(self.source) or is_address(self.source) else None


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
    objects: Counter[str] | None = None
    """With `track`: how many distinct objects each class has."""
    score_threshold: float = SCORE_THRESHOLD
    review: list[LabelledImage] = field(default_factory=list)
    """With `labels`: the images, the least sure first."""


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
        trained = open_checkpoint(
            config.ckpt, overrides, config.device, config.tile, config.precision, config.tta
        )
        sources, categories = _sources(config, trained)
        photos = [source for source in sources if not is_video(source.path)]
        videos = [source for source in sources if is_video(source.path)]
        _check_keys(config, trained, photos, videos)
        predictor = trained.predictor.selecting(config.classes, config.nms_iou)
        backend = format_of(trained.stored.path) or ops.resolve_backend(predictor.device)
        log.info("Operators: %s, on %s.", backend, predictor.device.type)
        run = PredictionRun(Path(), score_threshold=_threshold(config, trained))
        labels = config.labels and prelabel.LabelWriter(
            config.labels, files, predictor.classes, categories, photos
        )
        batch_size = trained.data_config.batch_size
        with progress_bar(show=True) as bar, labels or nullcontext():
            if videos or config.remote:
                run_videos = _video_runner(config, run, predictor, batch_size, files, labels)
            if photos:
                writer = _PhotoWriter(run, photos, predictor.classes, categories, files, labels)
                _predict_photos(predictor, photos, batch_size, config.draw, writer, bar)
            if videos or config.remote:
                for entry in run_videos(videos, bar):
                    run.videos.append(entry)
                    if "error" in entry and len(sources) <= 1:
                        raise UserError(f"source: {entry['error']}")
                    if "error" in entry:
                        log.warning("Skipped: %s", entry["error"])
        if all("error" in entry for entry in run.images + run.videos):
            kind = "image" if photos else "video"
            raise UserError(
                f"source: no {kind} could be read from {config.source}. Check the files."
            )
        if run.videos:
            files.add("videos.json", run.videos)
        run.run_dir, run.review = files.folder, labels.images if labels else []
    return run


def _check_keys(
    config: PredictConfig, trained: LoadedModel, photos: Sequence[Source], videos: Sequence[Source]
) -> None:
    if not (videos or config.remote):
        if config.every > 1:
            raise UserError(f"every={config.every} is for videos, but source has none. Remove it.")
        if config.track:
            raise UserError("track is for videos, but source has none. Remove it.")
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


def _video_runner(
    config: PredictConfig,
    run: PredictionRun,
    predictor: Predictor,
    batch_size: int,
    files: GrowingResults,
    labels: prelabel.LabelWriter | None,
) -> Callable[[Sequence[Source], Progress], Iterator[dict[str, Any]]]:
    """A function that yields each video's entry. A missing extra is named now."""
    from fusedet.commands.predict_video import VideoJob
    from fusedet.deploy import live, streaming

    if config.track:
        streaming.check_tracking(predictor)
        run.objects = Counter()
    reading = (config.track, config.every, batch_size, config.reconnect_seconds)
    job = VideoJob(
        lambda source: streaming.FrameStream(predictor, source, run.score_threshold, *reading),
        *(predictor.classes, run.score_threshold, config.draw, files),
        labels=labels,
        counts=run.counts,
        objects=run.objects,
    )

    def entries(videos: Sequence[Source], bar: Progress) -> Iterator[dict[str, Any]]:
        if remote := config.remote:
            yield job.run(remote, live.name_of(remote), f"{live.stem_of(remote)}.mp4", bar)
        for source, name in zip(videos, picture_names(videos, ".mp4"), strict=True):
            yield job.run(source.path, source.file_name, name, bar)

    return entries


class _PhotoWriter:
    """Adds each image's result to a run and to its files."""

    def __init__(
        self,
        run: PredictionRun,
        sources: Sequence[Source],
        classes: Sequence[str],
        categories: Mapping[str, int],
        files: GrowingResults,
        labels: prelabel.LabelWriter | None,
    ) -> None:
        self.run, self.labels = run, labels
        self._classes, self._categories, self._files = classes, categories, files
        self._names = dict(zip(sources, picture_names(sources), strict=True))
        self._written = 0

    def add(self, outcomes: Sequence[tuple[Source, Any]]) -> None:
        """Each image has a `UserError`, or its size, its picture and what was found."""
        for source, outcome in outcomes:
            self.run.images.append(entry := {"id": source.image_id, "file_name": source.file_name})
            entry |= {"page": source.page} if source.page else {}
            if isinstance(outcome, UserError):
                log.warning("Skipped: %s", outcome)
                entry["error"] = str(outcome)
                if not self._written:  # If no file can be read, no folder is made.
                    continue
            else:
                entry |= self._add_found(source, *outcome)
            self._files.add("images.json", self.run.images[self._written :])
            self._written = len(self.run.images)

    def _add_found(
        self, source: Source, size: Size, picture: Image.Image | None, found: Any
    ) -> dict[str, Any]:
        if self.labels:
            doubt = prelabel.uncertainty(found.scores, self.run.score_threshold)
            found = above(found, self.run.score_threshold)
        page: dict[str, Any] = {"page": source.page} if source.page else {}
        own = [result | page for result in _results(source, found, self._classes, self._categories)]
        self.run.results += own
        self.run.counts.update(result["category_name"] for result in own)
        self._files.add("predictions.json", own)
        entry: dict[str, Any] = {"height": size[0], "width": size[1]}
        if self.labels:
            self.labels.add_photo(source, size, found, doubt)
        if picture:
            entry["picture"] = name = f"{DRAWN_FOLDER}/{self._names[source]}"
            _draw(picture, size, found, self._classes, self._files.folder / name)
        return entry


def _predict_photos(
    predictor: Predictor,
    sources: Sequence[Source],
    batch_size: int,
    draw: bool,
    writer: _PhotoWriter,
    bar: Progress,
) -> None:
    """Runs each batch while the next is decoded, and the one before is drawn and written."""
    threshold = writer.run.score_threshold
    threshold = predictor.near_miss_threshold(threshold) if writer.labels else threshold
    task = bar.add_task("Predicting", total=len(sources), note="")
    pending = zip(sources, _photos(sources, predictor.framing, draw), strict=True)
    batches = predictor.in_batches(pending, batch_size)
    with closing(batches), write_behind() as write:
        for batch in batches:
            write(partial(writer.add, _outcomes(predictor, batch, threshold)))
            bar.advance(task, len(batch))


def _outcomes(
    predictor: Predictor, batch: Sequence[tuple[Source, Photo | UserError]], threshold: float
) -> list[tuple[Source, Any]]:
    images = [photo[0] for _, photo in batch if not isinstance(photo, UserError)]
    found = iter(predictor.infer(images, threshold) if images else [])
    return [
        (source, own if isinstance(own, UserError) else (own[0].size, own[1], next(found)))
        for source, own in batch
    ]


def _sources(config: PredictConfig, trained: LoadedModel) -> tuple[list[Source], dict[str, int]]:
    """The images and videos, and an id for each of the model's classes."""
    if config.source is None:
        data = trained.read_split(config.split)
        sources, ids = split_sources(data, config.split), category_ids(data, config.split)
    else:
        path = Path(str(config.source)).expanduser()
        sources = [] if config.remote else with_pages(find_sources(path, videos=True))
        ids = dict(trained.stored.category_ids)
    for name in trained.stored.classes:
        ids.setdefault(name, max(ids.values(), default=0) + 1)
    return sources, coco_categories(ids) if config.labels == "coco" else ids


def _photos(sources: Sequence[Source], framing: Framing, draw: bool) -> Iterator[Photo | UserError]:
    size, scaling, pages = framing.decoded_for, framing.scaling, None
    for source in sources:
        try:
            if source.page is None:
                image = read_image(source.path, size, scaling)
                shown = _picture(source.path, image, scaling) if draw else None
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


def _picture(path: Path, image: DecodedImage, scaling: Scaling) -> Image.Image:
    """The image to draw on. The file is decoded again only if the model's copy was shrunk."""
    if image.pixels.shape[:2] != image.size:
        return zoomed(path, image.size, _side(image), scaling)
    size = zoomed_size(image.size, _side(image))[::-1]
    return Image.fromarray(image.pixels).resize(size, Image.Resampling.BILINEAR)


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
