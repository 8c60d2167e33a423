"""Reading tensors from a file or from the Hugging Face hub, without unpickling code."""

import json
import logging
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch

from fusedet.errors import UserError, first_line
from fusedet.models.weights.record import WeightsRecord
from fusedet.models.weights.trials import best_if_sweep

log = logging.getLogger(__name__)

CHECKPOINT_SECTION = "fusedet"

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?")
_HUB_FILE = "model.safetensors"
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")


def read_tensor_file(path: Path) -> Any:
    """The content of a safetensors or `torch.save` file, on the CPU."""
    if path.is_dir():
        raise UserError(
            f"{path} is a folder without checkpoints/best.ckpt. "
            "Name a run's folder, or the model's own file."
        )
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain values, and fusedet does "
            "not unpickle objects. Use a checkpoint of fusedet's or a saved state_dict."
        ) from error
    except PermissionError as error:
        raise UserError(f"{path} may not be read. Check its permissions.") from error
    except Exception as error:  # A damaged archive fails in many ways.
        raise UserError(
            f"{path} cannot be read as a checkpoint. If it is cut short, copy it again."
        ) from error


def checkpoint_weights(checkpoint: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The model's state_dict in a fusedet checkpoint: the averaged one, if there is one."""
    state = checkpoint["state_dict"]
    prefix = "average." if any(key.startswith("average.") for key in state) else "model."
    return {
        key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)
    }


def checkpoint_path(run_dir: Path, name: str) -> Path:
    return run_dir / "checkpoints" / f"{name}.ckpt"


def best_if_run(path: Path) -> Path:
    """The best checkpoint if `path` is a run's or a sweep's folder, and otherwise `path`."""
    best = checkpoint_path(best_if_sweep(path), "best")
    return best if best.is_file() else path


def is_hub_name(source: str) -> bool:
    path = Path(source).expanduser()
    return not (path.exists() or path.suffix in _FILE_SUFFIXES) and bool(
        _HUB_NAME.fullmatch(source)
    )


def locate_weights(source: str) -> Path:
    """The file that a path, a run's folder or a hub name stands for."""
    if not is_hub_name(source):
        return best_if_run(Path(source).expanduser())
    try:
        return _hub_file(source, _HUB_FILE)
    except Exception as error:  # The hub passes on the errors of whichever HTTP client it uses.
        cause = first_line(error) or type(error).__name__
        raise UserError(
            f"{source} is not a file, and could not be downloaded from the Hugging Face hub: "
            f"{cause}\nCheck the name and the network, or fetch its {_HUB_FILE} elsewhere and pass "
            "model.pretrained=FILE, or start from random weights with model.pretrained=false."
        ) from error


def hub_record(name: str) -> WeightsRecord:
    """The licence in a hub model's card, and the mean and deviation in timm's config.json."""
    try:
        published = json.loads(_hub_file(name, "config.json").read_bytes())
        published = published.get("pretrained_cfg", published)
        found = {"mean": published.get("mean"), "std": published.get("std")}
        card = huggingface_hub.metadata_load(_hub_file(name, "README.md")) or {}
        found["licence"] = card.get("license_name") or card.get("license")
        return WeightsRecord(**found)
    except Exception as error:  # as above, or the files are not what timm writes
        log.warning(
            "The licence, mean and deviation of %s could not be read (%s). State them in "
            "model.weights if they matter.",
            name,
            first_line(error),
        )
        return WeightsRecord()


def _hub_file(name: str, file: str) -> Path:
    repository, _, stated = name.partition("@")
    revision = stated or None
    cached = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    log.info("Downloading %s of %s from the Hugging Face hub.", file, repository)
    return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
