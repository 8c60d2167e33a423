"""What `Predictor.predict` gives for an image: a tuple of tensors that also knows its names."""

import json
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image
from torch import Tensor

from fusedet.data.images import read_pages
from fusedet.data.rasters import MemoryFile
from fusedet.data.scaling import DEFAULT_SCALING, Scaling
from fusedet.deploy import inputs
from fusedet.deploy.drawing import with_result
from fusedet.detection.structures import Classification, Detections, Size
from fusedet.errors import UserError

_NOTEBOOK_SIDE = 960
# A list of results must not hold a whole video, but `predict(camera.read()).plot()` has to work.
# So a result refers to its image weakly, and only the latest images are kept alive.
_LATEST_PIXELS, _LATEST_IMAGES = 2**25, 256
_latest: deque[tuple[object, int]] = deque(maxlen=_LATEST_IMAGES)
_latest_lock = threading.Lock()


def plain_values(
    found: Detections | Classification, classes: Sequence[str], ids: Tensor | None = None
) -> dict[str, Any]:
    """The `boxes`, `scores`, `labels`, `names` and any `ids` as lists."""
    values: dict[str, Any] = {}
    if isinstance(found, Detections):
        values["boxes"] = [[round(value, 3) for value in box] for box in found.boxes.tolist()]
    labels = found.labels.tolist()
    values["scores"] = [round(score, 6) for score in found.scores.tolist()]
    values |= {"labels": labels, "names": [classes[label] for label in labels]}
    return values if ids is None else values | {"ids": ids.tolist()}


class _Result:
    classes: Sequence[str] = ()
    """All of the model's class names."""
    size: Size = (0, 0)
    """The upright image's (height, width)."""
    path: Path | None = None
    """The image's file, if it came from one."""
    page: int | None = None
    """The page or frame, counting from 1, if that file has several."""
    frame: int | None = None
    """From `stream`: the frame's number, counting from 0."""
    time: float | None = None
    """From `stream`: the seconds since the first frame."""
    ids: Tensor | None = None
    """With `track`: each box's identity, or -1 if it has none yet."""
    _scaling: Scaling = DEFAULT_SCALING
    _image: weakref.ref[Any] | None = None
    _layout: inputs.Layout | None = None

    @property
    def names(self: Any) -> list[str]:
        """The class name of each label."""
        return [self.classes[label] for label in self.labels.tolist()]

    def to_json(self: Any) -> str:
        """Writes the `boxes` (corners), `scores`, `labels`, `names` and any `ids` as JSON."""
        return json.dumps(plain_values(self, self.classes, self.ids))

    def plot(self, image: Any = None) -> Image.Image:
        """Draws the result on an upright copy of its image, and returns that as a PIL image.

        Args:
            image: The image to draw on, in any form that `predict` takes. It is needed for an
                array or a PIL image that the program has not kept, unless that is a recent one.
        """
        if image is None and (image := self._given()) is None:
            raise UserError("This result's image is no longer in memory. Call plot(image).")
        return self._drawn_on(self._picture(image))

    def _given(self) -> Any:
        return self.path or (self._image and self._image())

    def _picture(self, image: Any) -> Image.Image:
        if self.page and isinstance(image, str | os.PathLike | MemoryFile):
            file = image if isinstance(image, MemoryFile) else Path(image).expanduser()
            pages = read_pages(file, None, self._scaling, self.page)
            if (decoded := next(pages, None)) is None:
                raise UserError(f"{image} has no page {self.page}. Call plot(image) with it.")
        else:
            decoded = inputs.decoded(image, "image", None, self._scaling, self._layout)
        return Image.fromarray(decoded.pixels)

    def _drawn_on(self: Any, picture: Image.Image) -> Image.Image:
        return with_result(picture, self.size, self, self.classes, self.ids)

    def _repr_jpeg_(self) -> bytes | None:
        try:
            picture = self._picture(self._given())
        except UserError:  # The image is gone, so the notebook shows the text.
            return None
        picture.thumbnail((_NOTEBOOK_SIDE, _NOTEBOOK_SIDE))
        self._drawn_on(picture).save(file := BytesIO(), "JPEG", quality=90, subsampling=0)
        return file.getvalue()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_image": None}  # A weak reference cannot be pickled.


class DetectionResult(_Result, Detections):
    """The objects in one image. It unpacks as `boxes, scores, labels`."""

    def __bool__(self) -> bool:
        """Whether anything was found."""
        return len(self.scores) > 0

    def to_supervision(self) -> Any:
        """Converts it to `supervision.Detections`, for tracking, counting and annotating."""
        return _supervision().Detections(
            xyxy=self.boxes.numpy().copy(),
            confidence=self.scores.numpy().copy(),
            class_id=self.labels.numpy().copy(),
            tracker_id=None if self.ids is None else self.ids.numpy().copy(),
            data={"class_name": np.array(self.names, dtype=str)},
        )

    def _replace(self, **columns: Any) -> Self:
        vars(changed := super()._replace(**columns)).update(vars(self))
        return changed

    def __repr__(self) -> str:
        return repr(Detections(*self))


class ClassificationResult(_Result, Classification):
    """Every class of one image, the likeliest first. It unpacks as `scores, labels`."""

    def to_supervision(self) -> Any:
        """Converts it to `supervision.Classifications`."""
        return _supervision().Classifications(
            class_id=self.labels.numpy().copy(), confidence=self.scores.numpy().copy()
        )

    def __repr__(self) -> str:
        return repr(Classification(*self))


def result_of(
    found: Detections | Classification,
    classes: Sequence[str],
    source: inputs.Input,
    scaling: Scaling,
    layout: inputs.Layout | None,
) -> DetectionResult | ClassificationResult:
    """Joins what was found with the names, and with the image as it was given."""
    image, size = source.given, source.image.size
    result = (
        DetectionResult(found.boxes.float(), found.scores, found.labels)
        if isinstance(found, Detections)
        else ClassificationResult(*found)
    )
    result.classes, result.size, result._layout = classes, size, layout
    result.page, result._scaling = source.page, scaling
    if isinstance(image, str | os.PathLike):
        result.path = Path(image).expanduser().absolute()
        return result
    result._image = weakref.ref(image)
    with _latest_lock:
        _latest.append((image, size[0] * size[1]))
        while len(_latest) > 1 and sum(pixels for _, pixels in _latest) > _LATEST_PIXELS:
            _latest.popleft()
    return result


def _supervision() -> Any:
    try:
        import supervision
    except ModuleNotFoundError as error:
        raise UserError(
            f"to_supervision() needs the package {error.name}. Run: pip install supervision"
        ) from error
    return supervision
