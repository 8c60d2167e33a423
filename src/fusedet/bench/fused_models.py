"""Times other libraries' models with and without `fusedet.fuse`."""

import argparse
import copy
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from torchvision import models

from fusedet import ops, passes
from fusedet.bench.measuring import Step, hardware, table_cells, time_interleaved
from fusedet.training.allocator import keep_freed_memory

_LAYOUTS = {"channels-last": torch.channels_last, "NCHW": torch.contiguous_format}
_CLASSES, _DETECTOR_SIDE = 91, 320


def _timm_resnet() -> nn.Module:
    import timm

    return timm.create_model("resnet18")


MODELS: dict[str, Callable[[], nn.Module]] = {
    "resnet18": models.resnet18,
    "resnet50": models.resnet50,
    "mobilenet_v2": models.mobilenet_v2,
    "ssdlite": partial(models.detection.ssdlite320_mobilenet_v3_large, weights_backbone=None),
    "timm_resnet18": _timm_resnet,
}


def _loss(model: nn.Module, images: Tensor) -> Tensor:
    labels = torch.arange(len(images), device=images.device) % (_CLASSES - 1) + 1
    if not isinstance(model, models.detection.ssd.SSD):
        return F.cross_entropy(model(images), labels)
    box = images.new_tensor([[0.2, 0.3, 0.7, 0.9]]) * images.shape[-1]
    losses = model(list(images), [{"boxes": box, "labels": label[None]} for label in labels])
    return torch.stack(list(losses.values())).sum()


def training_step(model: nn.Module, images: Tensor) -> Step:
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-3, momentum=0.9, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        _loss(model, images).backward()
        optimizer.step()

    return step


def inference_step(model: nn.Module, images: Tensor) -> Step:
    """Return an inference step. A detector's omits NMS, whose time depends on the weights."""
    fixed = ops.FixedWeights()

    def step() -> object:
        with torch.inference_mode(), fixed:
            if isinstance(model, models.detection.ssd.SSD):
                return model.head(list(model.backbone(images).values()))
            return model(images)

    return step


def measure(
    model: nn.Module, images: Tensor, inference: bool, rounds: int, bfloat16: bool = False
) -> list[str]:
    """Time a model: table cells for each layout, fused, and the speed-up. Fused is given NCHW."""
    make = inference_step if inference else training_step
    steps = {}
    for name, layout in _LAYOUTS.items():
        arranged = copy.deepcopy(model).to(memory_format=layout)
        steps[name] = make(arranged.train(not inference), images.contiguous(memory_format=layout))
    fused = copy.deepcopy(model).to(memory_format=torch.channels_last)
    steps["fused"] = make(passes.fuse(fused.train(not inference), inference), images)
    with torch.autocast(images.device.type, torch.bfloat16, bfloat16, cache_enabled=False):
        seconds = time_interleaved(steps, images.device, rounds, capture=False)
    return table_cells(seconds, ",.0f")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=224, help="SSDlite resizes to its own 320")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--bfloat16", action="store_true", help="run both under autocast")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]}. Choose from: {', '.join(MODELS)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. Use --device cpu.")
    if min(options.rounds, options.batch) < 2:
        parser.error("--rounds and --batch must be at least 2")
    device = torch.device(options.device)
    torch.backends.cudnn.benchmark = True
    keep_freed_memory()
    torch.manual_seed(0)
    dtype = "bfloat16" if options.bfloat16 else "float32"
    title = f"ms at batch {options.batch}: {hardware(device)}, {dtype}, torch {torch.__version__}"
    columns = ["Model", "", *_LAYOUTS, "fused", "Speed-up (quartiles)"]
    table = Table(*columns, title=title, box=None)
    with ops.backend("fused"):
        for name in options.models:
            side = _DETECTOR_SIDE if name == "ssdlite" else options.size
            images = torch.rand(options.batch, 3, side, side, device=device)
            model = MODELS[name]().to(device)
            # Until its norms have seen images, an untrained network's values fade into denormals.
            _settle_norms(model, images)
            for what, inference in (("training step", False), ("inference", True)):
                cells = measure(model, images, inference, options.rounds, options.bfloat16)
                table.add_row(name, what, *cells)
    Console(width=120).print(table)


@torch.no_grad()
def _settle_norms(model: nn.Module, images: Tensor) -> None:
    momenta = {m: m.momentum for m in model.modules() if isinstance(m, nn.BatchNorm2d)}
    for norm in momenta:
        norm.momentum = 1.0
    _loss(model, images)
    for norm, momentum in momenta.items():
        norm.momentum = momentum


if __name__ == "__main__":
    main()
