"""Checkpoints to predict with and export, made without training."""

import torch

from fusedet.checkpoints.migrations import FORMAT_VERSION
from fusedet.data.split_record import SplitRecord
from fusedet.models.build import build_model
from tests.configs import compose
from tests.programs import REPOSITORY

# Trained on the shapes, at 64 px.
TRAINED = REPOSITORY / "tests" / "checkpoints" / "format_1.ckpt"
TINY_CLASSIFIER = (
    "model=spp_classifier",
    "model.backbone.stem_width=8",
    "model.backbone.stages=[{width:8,depth:1}]",
)


def edited(path, classes=None, source=TRAINED, **data):
    """A copy with other class names or other keys under `data`."""
    content = torch.load(source)
    content["fusedet"]["config"]["data"] |= data
    content["fusedet"]["classes"] = classes or content["fusedet"]["classes"]
    torch.save(content, path)
    return path


def untrained(path, *overrides, size=(64, 64)):
    """A model for the shapes in which every layer matters: none starts at 0, and norms are set."""
    content, config = torch.load(TRAINED), compose(*overrides)["model"]
    model = build_model(config, content["fusedet"]["classes"], size)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += (0.01 if parameter.ndim > 1 else 0.1) * torch.randn_like(parameter)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        model(torch.randn(8, 3, *size))
    content["fusedet"]["config"]["model"] = config
    content["fusedet"]["config"]["data"]["image_size"] = list(size)
    state = {f"model.{key}": value for key, value in model.state_dict().items()}
    torch.save({"fusedet": content["fusedet"], "state_dict": state}, path)
    return path


def saved(path, config, weights=(), classes=()):
    """A checkpoint of the current format that has only these."""
    section = {"format_version": FORMAT_VERSION, "config": config, "classes": list(classes)}
    section |= {"data_digest": "", "split": SplitRecord().packed()}
    section |= {"metrics": {}, "finished_epochs": 1}
    state = {f"model.{key}": tensor for key, tensor in dict(weights).items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"state_dict": state, "fusedet": section}, path)
    return path
