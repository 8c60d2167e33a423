"""A checkpoint of each zoo entry that takes no space: its weights follow from their names.

`python -m tests.released.zoo` prints each entry's stored config and what the installed fusedet
makes of it. Save that as COMMIT.zoo.json when a release changes an entry, and never edit it.
"""

import copy
import hashlib
import json
import tempfile
import zlib
from pathlib import Path

import hydra
import numpy as np
import torch
from omegaconf import OmegaConf

import fusedet
from fusedet.checkpoints.migrations import FORMAT_VERSION, migrated_config
from fusedet.models.build import build_model
from tests.configs import options

CLASSES = ["a", "b", "c"]


def values_for(name, shape):
    """From -1 to 1. NumPy's older generator has promised to stay as it is."""
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    return torch.tensor(values, dtype=torch.float32)


def weight(name, like):
    values = values_for(name, tuple(like.shape))
    if like.dim() > 1:
        return values * (2 / like[0].numel()) ** 0.5
    scales = name.endswith(("weight", "running_var"))
    return (1 + values / 4 if scales else values / 4).to(like.dtype)


def behaviour(version, config, folder):
    """A digest of the weights' names and shapes, and the best results on one image."""
    side = config["data"]["image_size"]
    state = build_model(
        migrated_config(copy.deepcopy(config))["model"], CLASSES, (side, side)
    ).state_dict()
    section = {"format_version": version, "config": config, "classes": CLASSES}
    section |= {"data_digest": "", "metrics": {}, "finished_epochs": 1}
    section["split"] = {"images": {}, "labels": {}}
    weights = {f"model.{name}": weight(name, like) for name, like in state.items()}
    torch.save({"fusedet": section, "state_dict": weights}, folder / "entry.ckpt")
    image = (values_for("image", (96, 128, 3)) + 1) / 2
    found = fusedet.load(folder / "entry.ckpt", "cpu").predict(image, score_threshold=0.01)
    shapes = repr([(name, tuple(like.shape)) for name, like in state.items()])
    best = {name: column[:2].tolist() for name, column in found._asdict().items()}
    return {"weights": hashlib.sha256(shapes.encode()).hexdigest()[:16], **best}


def stored_config(entry):
    overrides = [f"model={entry}", f"model.name={entry}", "data=folder", "data.root=/data"]
    with hydra.initialize_config_module("fusedet.configs", version_base="1.3"):
        return OmegaConf.to_container(hydra.compose("train", overrides), resolve=True)


if __name__ == "__main__":
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for entry in options("model"):
            config = stored_config(entry)
            expected = behaviour(FORMAT_VERSION, config, Path(scratch))
            row = {"format_version": FORMAT_VERSION, "config": config, "expected": expected}
            rows.append(f"{json.dumps(entry)}: {json.dumps(row)}")
    print("{", ",\n".join(rows), "}", sep="\n")
