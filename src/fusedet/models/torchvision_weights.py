"""The weights of torchvision's COCO detectors: fetching them, and converting them to fusedet's."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models import detection

from fusedet.detection.boxes import CENTRE_VARIANCE, SIZE_VARIANCE
from fusedet.detection.structures import BOX_OFFSETS
from fusedet.errors import UserError, first_line
from fusedet.models.necks import RetinaPyramid, SeparableLayers
from fusedet.models.twin_heads import RetinaHead, SSDLiteHead
from fusedet.models.weights import IMAGENET_INPUT, WeightsRecord

# torchvision gives its weights no licence of their own, and says that the data's terms may apply.
_LICENCE = "BSD-3-Clause for torchvision; COCO's terms of use may apply"
_NO_CLASS = ("__background__", "N/A")
_SSD_UNITS = (CENTRE_VARIANCE, CENTRE_VARIANCE, SIZE_VARIANCE, SIZE_VARIANCE)


class ConvertedWeights(NamedTuple):
    tensors: dict[str, Tensor]
    """Under the keys of fusedet's model."""
    category_ids: dict[str, int]
    """COCO's id for each class, in the order of the logits."""


@dataclass(frozen=True)
class TorchvisionDetector:
    """One of torchvision's detectors, and how its state_dict maps to fusedet's parts."""

    weights: Any
    """Its member of torchvision's `WeightsEnum`."""
    marker: str
    """A key that none of torchvision's other models has."""
    renamings: Mapping[str, str | Callable[[re.Match[str]], str]]
    """What replaces each pattern at the start of a key."""
    neck: type[nn.Module]
    head: type[nn.Module]
    anchors_per_cell: int
    has_background: bool
    """Whether slot 0 is a softmax's background. Under sigmoids it is unused."""
    offset_units: tuple[float, ...]
    normalisation: WeightsRecord

    @property
    def name(self) -> str:
        return f"{type(self.weights).__name__}.{self.weights.name}"

    @property
    def cached_file(self) -> Path:
        return Path(torch.hub.get_dir(), "checkpoints", self.weights.url.rpartition("/")[2])

    def record(self, source: str) -> WeightsRecord:
        """Only the published weights, under their own name or their file's, have a licence."""
        published = source == self.name or Path(source).name == self.cached_file.name
        return self.normalisation.replaced(
            {"source": source, "licence": _LICENCE if published else None}
        )

    def state_dict(self) -> Mapping[str, Tensor]:
        """The published weights, from torch hub's cache. They are downloaded if they are absent."""
        file, url = self.cached_file, self.weights.url
        try:
            state = self.weights.get_state_dict(
                check_hash=True, map_location="cpu", weights_only=True
            )
        except Exception as error:  # The network, the disk and the unpickler share no error class.
            if not file.is_file():
                raise UserError(
                    f"{self.name} could not be downloaded: {first_line(error)}\nCheck the "
                    f"network, or fetch {url} elsewhere and save it as {file}."
                ) from error
            state = None
        if not (isinstance(state, Mapping) and self.marker in state):
            raise UserError(
                f"{file} cannot be read as {self.name}. Remove it, so that it is downloaded "
                f"again, or replace it with {url}."
            )
        return state

    def converted(self, state: Mapping[str, Tensor]) -> ConvertedWeights:
        """Renames the tensors, scales the offsets to SSD's units, and drops the unused slots.

        A model that was trained on other classes than COCO's does not name them, and keeps none.
        """
        slots: list[str] = self.weights.meta["categories"]
        ids = {name: slot for slot, name in enumerate(slots) if name not in _NO_CLASS}
        tensors = {self._renamed(key): tensor for key, tensor in state.items()}
        for key, tensor in tensors.items():
            if ".offsets." in key:
                tensors[key] = self._in_ssd_units(tensor)
            elif ".logits." in key:
                rows = self._by_anchor(tensor)
                ids = ids if rows.shape[1] == len(slots) else {}
                tensors[key] = rows[:, [0] * self.has_background + [*ids.values()]].flatten(0, 1)
        return ConvertedWeights(tensors, ids)

    def _in_ssd_units(self, tensor: Tensor) -> Tensor:
        rows = self._by_anchor(tensor, BOX_OFFSETS).movedim(1, -1)
        factors = rows.new_tensor(self.offset_units) / rows.new_tensor(_SSD_UNITS)
        return (rows * factors).movedim(-1, 1).flatten(0, 1)

    def _by_anchor(self, tensor: Tensor, values: int | None = None) -> Tensor:
        """A predictor's weight or bias as [anchors, values, ...]."""
        found, rest = divmod(len(tensor), self.anchors_per_cell)
        if rest or values not in (None, found):
            raise UserError(
                f"its head has other anchors than the {self.anchors_per_cell} in a cell of "
                f"{self.name}. Use a model with torchvision's default anchors."
            )
        return tensor.unflatten(0, (self.anchors_per_cell, found))

    def _renamed(self, key: str) -> str:
        for pattern, replacement in self.renamings.items():
            if re.match(pattern, key):
                return re.sub(pattern, replacement, key, count=1)
        return key


RETINANET = TorchvisionDetector(
    detection.RetinaNet_ResNet50_FPN_V2_Weights.COCO_V1,
    marker="head.classification_head.conv.0.1.weight",
    renamings={
        r"backbone\.body": "backbone",
        r"backbone\.fpn\.inner_blocks\.(\d)\.0": r"neck.laterals.\1",
        r"backbone\.fpn\.layer_blocks\.(\d)\.0": r"neck.smoothing.\1",
        r"backbone\.fpn\.extra_blocks\.p6": "neck.extras.0",
        r"backbone\.fpn\.extra_blocks\.p7": "neck.extras.1",
        r"head\.regression_head\.conv": "head.box_towers.0",
        r"head\.classification_head\.conv": "head.class_towers.0",
        r"head\.regression_head\.bbox_reg": "head.predictors.0.offsets",
        r"head\.classification_head\.cls_logits": "head.predictors.0.logits",
    },
    neck=RetinaPyramid,
    head=RetinaHead,
    anchors_per_cell=9,
    has_background=False,
    offset_units=(1, 1, 1, 1),
    normalisation=IMAGENET_INPUT,
)

SSDLITE = TorchvisionDetector(
    detection.SSDLite320_MobileNet_V3_Large_Weights.COCO_V1,
    marker="head.classification_head.module_list.0.0.0.weight",
    renamings={
        # torchvision cuts its backbone in two inside block 12, after the widening layer.
        r"backbone\.features\.0\.0": "backbone.stem",
        r"backbone\.features\.0\.(\d+)\.block": lambda m: f"backbone.blocks.{int(m[1]) - 1}.layers",
        r"backbone\.features\.0\.13": "backbone.blocks.12.layers.0",
        r"backbone\.features\.1\.0": "backbone.blocks.12.layers",
        r"backbone\.features\.1\.(\d)\.block": lambda m: f"backbone.blocks.{int(m[1]) + 12}.layers",
        r"backbone\.features\.1\.3": "backbone.last",
        r"backbone\.extra": "neck.layers",
        r"head\.regression_head\.module_list\.(\d)\.0": r"head.box_towers.\1",
        r"head\.classification_head\.module_list\.(\d)\.0": r"head.class_towers.\1",
        r"head\.regression_head\.module_list\.(\d)\.1": r"head.predictors.\1.offsets",
        r"head\.classification_head\.module_list\.(\d)\.1": r"head.predictors.\1.logits",
    },
    neck=SeparableLayers,
    head=SSDLiteHead,
    anchors_per_cell=6,
    has_background=True,
    offset_units=_SSD_UNITS,
    normalisation=WeightsRecord(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5)),
)

DETECTORS = {detector.name: detector for detector in (RETINANET, SSDLITE)}
