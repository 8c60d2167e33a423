"""Running a network at its fastest: with prepared weights on a CPU, and as a graph on a GPU."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fusedet import cuda_graphs, ops
from fusedet.data.images import SHRINK_ABOVE, DecodedImage
from fusedet.data.loading.batches import plain_sources
from fusedet.data.loading.framing import Framing
from fusedet.data.loading.render import Sources, render
from fusedet.data.loading.transfer import TRANSFER_LOCK
from fusedet.deploy.exported_model import has_nms_inside
from fusedet.deploy.own_size import PaddedFraming
from fusedet.detection.postprocess import unpadded_on_cpu
from fusedet.detection.structures import Detections
from fusedet.errors import first_line
from fusedet.models import Detector

log = logging.getLogger(__name__)

Precision = Literal["float32", "bfloat16", "float16"]

_MOST_GRAPHS = 16
# Their parts never wait for the GPU, which would break a capture.
_CAPTURED_PACKAGES = ("fusedet.", "torch.", "timm.")


class Pass(NamedTuple):
    """A detector's pass over a batch."""

    found: list[Detections]
    """In the input's pixels."""
    passing: Tensor | None
    """[N, C]: how many anchors score above the threshold, unless NMS is inside a file."""
    outputs: Any
    """What the model's `decode` takes."""


class Runtime:
    """Keeps what a model's calls share. Any number of threads may use it."""

    def __init__(self, model: nn.Module, device: torch.device, precision: Precision) -> None:
        self._model, self.device, self.precision = model, device, precision
        self._weights = _WatchedWeights(model)
        self._fixed_weights = ops.FixedWeights()
        self._graphs: dict[object, _Graph] = {}
        known = all(type(m).__module__.startswith(_CAPTURED_PACKAGES) for m in model.modules())
        self._recorder = cuda_graphs.recorder_for(device, strict=False) if known else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Runtime, (self._model, self.device, self.precision)

    @contextmanager
    def active(self) -> Iterator[None]:
        """The block in which the model is called. A graph's results hold until it ends."""
        kind = self.device.type
        with TRANSFER_LOCK if self._recorder else nullcontext(), torch.no_grad():
            if self._weights.have_changed():
                self._fixed_weights, self._graphs = ops.FixedWeights(), {}
            dtype = getattr(torch, self.precision)
            if dtype == torch.float32 and torch.is_autocast_enabled(kind):  # the caller's own
                dtype = torch.get_autocast_dtype(kind)
            # A graph cannot use casts that autocast has cached, and will free.
            lowered = dtype != torch.float32
            casting = torch.autocast(kind, dtype, cache_enabled=False) if lowered else nullcontext()
            with self._fixed_weights, casting:
                yield

    def rendered(self, images: Sequence[DecodedImage], framing: Framing) -> Tensor:
        tables = (table.to(self.device) for table in plain_sources(images, framing, self.device))
        return render(Sources(*tables), framing.size)

    def detect(
        self, model: Any, images: Sequence[DecodedImage], framing: Framing, threshold: float
    ) -> Pass:
        """Resizes the images, and runs a detector or an exported one with its own caps."""
        if graph := self._graph_for(model, images, framing, threshold):
            return graph.run(images, threshold)
        outputs = model(self.rendered(images, framing))
        found = model.decode(outputs, framing.content_size, threshold)
        passing = None if has_nms_inside(model) else _passing(model, outputs, threshold)
        return Pass(found, passing, outputs)

    def _graph_for(
        self, model: Any, images: Sequence[DecodedImage], framing: Framing, threshold: float
    ) -> "_Graph | None":
        if self._recorder is None or not _is_capturable(model, framing, self.device):
            return None
        # Greedy NMS keeps the same boxes above any threshold, so one graph serves them all.
        model, own = copy.copy(model), model.postprocess
        model.postprocess = own.with_threshold(min(threshold, own.score_threshold))
        usual = [math.floor(SHRINK_ABOVE * side) for side in framing.size]
        sides = map(max, usual, *(image.pixels.shape for image in images))
        shape, kind = (len(images), *sides, 3), self.device.type
        dtype = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        key = (shape, framing.size, framing.resize, dtype, model.postprocess, *model.children())
        if (graph := self._graphs.pop(key, None)) is None:
            try:
                with torch.inference_mode(False), torch.no_grad():  # Later calls write to it.
                    pixels = torch.zeros(shape, dtype=torch.uint8, device=self.device)
                    graph = _Graph(self._recorder, model, images, framing, pixels)
            except RuntimeError as error:
                cuda_graphs.raise_if_broken(self.device, error)
                log.warning("Prediction runs without a CUDA graph: %s", first_line(error))
                self._recorder, self._graphs = None, {}
                return None
        self._graphs[key] = graph
        if len(self._graphs) > _MOST_GRAPHS:  # The one that was not used for longest goes.
            del self._graphs[next(iter(self._graphs))]
        return graph


class _WatchedWeights:
    """Notices when a model's tensors are replaced or written to, without walking its modules."""

    def __init__(self, model: nn.Module) -> None:
        tables = (own for m in model.modules() for own in (m._parameters, m._buffers))
        self._tables: list[Any] = [table.values() for table in tables if table]
        self._state: tuple[list[int], list[Tensor], list[int]] = ([], [], [])

    def have_changed(self) -> bool:
        """Since the last call."""
        (known, tensors, versions), ids = self._state, [*map(id, chain(*self._tables))]
        if ids != known:
            tensors = [t for t in chain(*self._tables) if t is not None and not t.is_inference()]
        now = [*map(attrgetter("_version"), tensors), *map(Tensor.data_ptr, tensors)]
        self._state = ids, tensors, now
        return (ids, now) != (known, versions)


class _Graph:
    """Resizing, the network and NMS for one batch size, as one CUDA graph."""

    def __init__(
        self,
        recorder: cuda_graphs.Recorder,
        model: Detector,
        images: Sequence[DecodedImage],
        framing: Framing,
        pixels: Tensor,
    ) -> None:
        self._framing = framing
        tables = plain_sources(images, framing, pixels)
        self._sources = Sources(*(table.to(pixels.device) for table in tables))
        self._threshold = torch.zeros((), device=pixels.device)
        expected = self._compute(model)[0][1]
        self._results, self._replay = recorder.record(lambda: self._compute(model))
        self._replay()
        if not torch.allclose(self._results[0][1], expected, atol=0.01):
            raise RuntimeError("its replay gave other scores.")

    def _compute(self, model: Detector) -> tuple[Any, ...]:
        outputs = model(render(self._sources, self._framing.size))
        padded = model.padded_detections(outputs, self._framing.size)
        return padded, _passing(model, outputs, self._threshold), outputs

    def run(self, images: Sequence[DecodedImage], threshold: float) -> Pass:
        tables = plain_sources(images, self._framing, self._sources.pixels)
        self._sources.sizes.copy_(tables.sizes)
        self._sources.windows.copy_(tables.windows)
        self._threshold.fill_(threshold)
        self._replay()
        padded, passing, outputs = self._results
        found = [above(own, threshold) for own in unpadded_on_cpu(*padded)]
        return Pass(found, passing, outputs)


def above(found: Detections, threshold: float) -> Detections:
    return Detections(*(column[found.scores > threshold] for column in found))


def _passing(model: Any, outputs: Any, threshold: float | Tensor) -> Tensor:
    counts: Tensor = (model.scores(outputs) > threshold).sum(dim=1)
    return counts


def _is_capturable(model: Any, framing: Framing, device: torch.device) -> bool:
    if not isinstance(model, Detector) or isinstance(framing, PaddedFraming):
        return False
    is_ours = type(model.postprocess).__module__.startswith(_CAPTURED_PACKAGES)
    return is_ours and ops.resolve_backend(device) == "fused"
