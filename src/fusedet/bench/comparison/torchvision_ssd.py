"""torchvision's SSD loss and augmentation, as a baseline on the same network and files."""

import itertools
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.models.detection._utils import BoxCoder, SSDMatcher
from torchvision.models.detection.ssd import SSD
from torchvision.ops import box_iou
from torchvision.transforms import v2

from fusedet import ops
from fusedet.bench.comparison.workload import BACKENDS, Workload, batch_keys, training_samples
from fusedet.bench.measuring import Step, summary, time_interleaved
from fusedet.data import Record
from fusedet.data.config import DataConfig
from fusedet.data.loading.batches import collate
from fusedet.data.loading.render import IMAGENET_MEAN, IMAGENET_STD, render
from fusedet.data.loading.transfer import to_device
from fusedet.detection import Targets, boxes
from fusedet.detection.structures import PADDING_LABEL
from fusedet.ops.switch import Backend
from fusedet.training.capture import Losses

_BOX_WEIGHTS = (1 / boxes.CENTRE_VARIANCE,) * 2 + (1 / boxes.SIZE_VARIANCE,) * 2
_SECONDS = 10.0


def compute_losses(model: Any, images: Tensor, targets: Targets) -> Losses:
    """Compute torchvision's SSD loss, which divides by the batch's matches, not each image's."""
    offsets, logits, anchors = model(images)
    corners, matcher = boxes.to_corners(anchors), SSDMatcher(model.loss.iou_threshold)
    objects, matches = [], []
    for truth, labels in zip(*targets, strict=True):
        real = labels != PADDING_LABEL
        objects.append({"boxes": truth[real], "labels": labels[real] + 1})
        if len(objects[-1]["labels"]):
            matches.append(matcher(box_iou(objects[-1]["boxes"], corners)))
        else:
            matches.append(labels.new_full((len(corners),), matcher.BELOW_LOW_THRESHOLD))
    settings = SimpleNamespace(
        box_coder=BoxCoder(_BOX_WEIGHTS), neg_to_pos_ratio=model.loss.negative_ratio
    )
    outputs = {"bbox_regression": offsets, "cls_logits": logits.contiguous()}
    losses: Losses = SSD.compute_loss(settings, objects, outputs, [corners] * len(images), matches)
    return losses


def compare_augmentation(workload: Workload, rounds: int | None) -> dict[str, Any]:
    """Time ours and torchvision's from files to a batch on the device: one process, no cache."""
    config, device = workload.config.data, workload.device
    samples, transform = training_samples(workload.config, workload.data), _transform(config)

    def ours(backend: Backend) -> Step:
        starts = itertools.count(0, config.batch_size)

        def step() -> Tensor:
            batch = collate(
                [samples[key] for key in batch_keys(samples, config.batch_size, next(starts))]
            )
            with ops.backend(backend):
                return render(to_device(batch, device).sources, config.training_size)

        return step

    records = itertools.cycle(workload.data.splits["train"])

    def theirs() -> Tensor:
        chosen = itertools.islice(records, config.batch_size)
        return torch.stack([transform(_sample(record))["image"] for record in chosen]).to(device)

    steps = {"torchvision": theirs} | {backend: ours(backend) for backend in BACKENDS}
    return summary(time_interleaved(steps, device, rounds, capture=False, budget=_SECONDS))


def _transform(config: DataConfig) -> v2.Transform:
    """The steps of torchvision's SSD recipe, with this run's probabilities and ranges."""
    augment = config.augment
    colours = (augment.brightness, augment.contrast, augment.saturation, augment.hue)
    return v2.Compose(
        [
            v2.ColorJitter(*colours),
            v2.RandomZoomOut(side_range=(1.0, augment.max_zoom_out), p=augment.zoom_out),
            v2.RandomApply([v2.RandomIoUCrop(min_scale=augment.min_crop_side)], p=augment.crop),
            v2.RandomHorizontalFlip(augment.flip),
            v2.Resize(config.training_size),
            v2.SanitizeBoundingBoxes(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )


def _sample(record: Record) -> dict[str, Any]:
    with Image.open(record.path) as file:
        image = file.convert("RGB")
    fractions, labels = record.training_objects()
    corners = torch.tensor(fractions * (image.size * 2), dtype=torch.float32)
    objects = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.size[::-1])
    return {"image": image, "boxes": objects, "labels": torch.tensor(labels)}
