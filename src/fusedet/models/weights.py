"""Pretrained weights' files: finding them on the Hugging Face hub, and what is known about them."""

import json
import logging
import re
from pathlib import Path

import huggingface_hub
from pydantic import FiniteFloat
from torch import Tensor, nn

from fusedet.checkpoints.locating import best_if_run
from fusedet.data.loading.render import IMAGENET_MEAN, IMAGENET_STD
from fusedet.errors import UserError, first_line
from fusedet.settings import Positive, Settings

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?")
_HUB_FILE = "model.safetensors"
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
_NON_COMMERCIAL = re.compile(r"\bnc\b|non.?commercial|research|academic|apple-amlr", re.IGNORECASE)


class WeightsRecord(Settings):
    """The keys under `model.weights`. A run fills in those that are null, and stores them."""

    source: str | None = None
    """A hub name or a file. None stands for random weights."""
    licence: str | None = None
    mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat] | None = None
    """Of RGB from 0 to 1. None stands for ImageNet's, here and in `std`."""
    std: tuple[Positive, Positive, Positive] | None = None
    parts: tuple[str, ...] | None = None
    """The parts that did not start at random, such as "backbone" or "neck.lateral"."""

    def over(self, defaults: "WeightsRecord") -> "WeightsRecord":
        """This record, with its gaps filled from another."""
        return defaults.model_copy(update=self.model_dump(exclude_none=True))


IMAGENET_INPUT = WeightsRecord(mean=IMAGENET_MEAN, std=IMAGENET_STD)


class Renormalize(nn.Module):
    """Turns images in ImageNet's normalisation, which every model takes, into a record's."""

    def __init__(self, record: WeightsRecord, like: Tensor) -> None:
        super().__init__()
        mean = like.new_tensor(record.mean or IMAGENET_MEAN)[:, None, None]
        std = like.new_tensor(record.std or IMAGENET_STD)[:, None, None]
        usual_mean, usual_std = like.new_tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
        self.scale = nn.Buffer(usual_std / std, persistent=False)
        self.shift = nn.Buffer((usual_mean - mean) / std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return images * self.scale + self.shift


def warn_if_non_commercial(source: object, licence: str | None) -> None:
    if licence and _NON_COMMERCIAL.search(licence.replace("_", "-")):
        log.warning(
            "Warning: the weights of %s come under a non-commercial licence (%s). Read its terms "
            "before you use or share a model that starts from them.",
            *(source, licence),
        )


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
