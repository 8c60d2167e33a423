"""The module that gets exported, and what its file says about it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import fusedet
from fusedet import ops
from fusedet.data.loading.render import IMAGENET_MEAN, IMAGENET_STD
from fusedet.deploy.predictor import Predictor
from fusedet.detection.postprocess import Postprocess, clipped
from fusedet.detection.structures import Predictions
from fusedet.models import Classifier, Detector

Survivors = Callable[[Tensor, Tensor, float], Tensor]
"""A format's `postprocess.NMS`, over boxes [G, K, 4] and scores [G, K]."""


class ExportModule(nn.Module):
    """The module that is exported: from RGB images [N, 3, H, W] of 0 to 1 to its `outputs`.

    Every shape but N is fixed, so after NMS each image's rows are padded.
    """

    def __init__(
        self, predictor: Predictor, survivors: Survivors | None, half: bool = False
    ) -> None:
        super().__init__()
        # Files hold dense tensors in the plain order, and each runtime chooses its own layout.
        model: Any = copy.deepcopy(predictor.model).cpu().requires_grad_(False)
        self.model: Detector | Classifier = model.to(memory_format=torch.contiguous_format)
        self.dtype = torch.float16 if half else torch.float32
        if half:
            to_half(self.model)
        self.size = predictor.framing.size
        self.survivors = survivors
        self.mean = nn.Buffer(torch.tensor(IMAGENET_MEAN)[:, None, None])
        self.std = nn.Buffer(torch.tensor(IMAGENET_STD)[:, None, None])
        self.eval()

    @property
    def outputs(self) -> list[str]:
        if isinstance(self.model, Classifier):
            return ["scores"]
        return ["boxes", "scores", "labels"] if self.survivors else ["boxes", "scores"]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        dense = dense_outputs(self.model, ((images - self.mean) / self.std).to(self.dtype))
        if isinstance(self.model, Detector) and self.survivors:
            return self.model.postprocess.padded(dense[0], dense[1], self._nms)
        return dense

    def traced(self) -> torch.export.ExportedProgram:
        # Tracing would take a batch of 1 for a constant.
        example = torch.zeros(2, 3, *self.size)
        with ops.backend("reference"), torch.no_grad():
            # It keeps its anchors, which then enter the graph as they are.
            self.model(example.to(self.dtype))
            batch = torch.export.Dim("batch", min=1)
            return torch.export.export(self, (example,), dynamic_shapes=({0: batch},))

    def _nms(self, boxes: Tensor, scores: Tensor, nms_iou: float) -> Tensor:
        assert self.survivors is not None
        size = scores.shape[2]
        kept = self.survivors(boxes.reshape(-1, size, 4), scores.reshape(-1, size), nms_iou)
        return kept.reshape(-1, scores.shape[1], size)


def to_half(model: nn.Module) -> None:
    """Casts a model to float16, but for its batch norms, whose variances may not fit."""
    for module in model.modules():
        if not isinstance(module, nn.BatchNorm2d):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                tensor.data = tensor.half() if tensor.is_floating_point() else tensor


def dense_outputs(model: Detector | Classifier, normalised: Tensor) -> tuple[Tensor, ...]:
    """A classifier's scores [N, C], or every anchor's clipped box and its scores."""
    dtype = torch.promote_types(normalised.dtype, torch.float32)
    if isinstance(model, Classifier):
        return (model(normalised).to(dtype).softmax(dim=1),)
    offsets, logits, anchors = model(normalised)
    predictions = Predictions(offsets.to(dtype), logits.to(dtype), anchors)
    size = (normalised.shape[2], normalised.shape[3])
    return clipped(*model.boxes_and_scores(predictions), size)


def metadata_of(predictor: Predictor, module: ExportModule) -> dict[str, Any]:
    model = predictor.model
    scaling = vars(predictor.framing.scaling)
    metadata: dict[str, Any] = {
        "fusedet_version": fusedet.__version__,
        "task": model.task,
        "classes": predictor.classes,
        "input": "float32 [batch, 3, height, width], RGB from 0 to 1",
        "image_size": list(predictor.framing.size),
        "resize": predictor.framing.resize,
        **{key: list(v) if isinstance(v, tuple) else v for key, v in scaling.items()},
        # It normalises to 0, which is what the model saw beyond an image.
        "border_colour": [round(255 * mean) for mean in IMAGENET_MEAN],
        "outputs": module.outputs,
        "precision": str(module.dtype).removeprefix("torch."),
        "any_size": False,
    }
    if isinstance(model, Detector):
        metadata["boxes"] = "x0, y0, x1, y1 in the input's pixels"
        tile_size = predictor.framing.tile_size
        metadata |= {"tile": predictor.framing.tiled, "tile_size": tile_size and list(tile_size)}
        metadata["score_threshold"] = predictor.score_threshold
        metadata["nms"] = module.survivors is not None
        metadata["postprocess"] = model.postprocess.model_dump()
        if (kind := type(model.postprocess)) is not Postprocess:
            metadata["postprocess"]["_target_"] = f"{kind.__module__}.{kind.__name__}"
    return metadata
