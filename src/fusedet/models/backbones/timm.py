"""Any model of timm's that has `features_only`, as a backbone."""

import difflib
import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import validate_call
from torch import Tensor

from fusedet.detection.structures import FeatureMap, Size
from fusedet.errors import SettingError, first_line
from fusedet.models.backbones.base import BaseBackbone
from fusedet.models.weights import WeightsRecord
from fusedet.passes import fuse


class TimmBackbone(BaseBackbone):
    """A timm model, rewritten by `fusedet.fuse`.

    Args:
        name: As in `timm.list_models()`. A tag after a dot chooses its pretrained weights.
        image_size: For the models that are built for one size.
        options: Further arguments of `timm.create_model`, such as `out_indices`.
    """

    @validate_call
    def __init__(self, name: str, image_size: Size, options: dict[str, Any] | None = None) -> None:
        super().__init__()
        timm = _timm()
        # A checkpoint holds these too, and must not be able to make timm fetch or open anything.
        self.name, self.options = name, dict(options or {})
        if own := self.options.keys() & {
            "in_chans",
            *inspect.signature(timm.create_model).parameters,
        }:
            raise SettingError(f"options cannot have {min(own)}, which fusedet sets. Remove it.")
        if ":" in name or not timm.is_model(name):
            close = difflib.get_close_matches(name, timm.list_models(), n=1)
            hint = f"Did you mean {close[0]}? " if close else ""
            raise SettingError(f"timm has no model {name}. {hint}timm.list_models() has the names.")
        try:
            published = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
            if published.fixed_input_size:
                self.options.setdefault("img_size", image_size)
            self.model = fuse(timm.create_model(name, features_only=True, **self.options))
        except (RuntimeError, TypeError, AssertionError, IndexError) as error:  # timm's refusals
            raise SettingError(
                f"timm cannot build {name} with features_only: {first_line(error)} "
                "Check the name and the options."
            ) from error
        self.imagenet_weights = _hub_name(published)
        self.default_weights = WeightsRecord(mean=published.mean, std=published.std)
        self.channels_last = getattr(self.model, "output_fmt", None) == "NHWC"

    def forward(self, images: Tensor) -> list[Tensor]:
        return [x.permute(0, 3, 1, 2) if self.channels_last else x for x in self.model(images)]

    def feature_maps(self, image_size: Size) -> list[FeatureMap]:
        stated = zip(
            super().feature_maps(image_size), self.model.feature_info.reduction(), strict=True
        )
        return [level._replace(stride=stride) for level, stride in stated]

    def convert_weights(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        # timm's loader upgrades older keys, and resizes position embeddings.
        whole = {k: v for k, v in self.options.items() if k != "out_indices"}
        whole |= {"num_classes": 0, "pretrained_cfg_overlay": {"state_dict": dict(weights)}}
        with suppress(RuntimeError, KeyError):  # If they do not all fit, the caller says which.
            loaded = _timm().create_model(self.name, pretrained=True, **whole).state_dict()
            weights = {**weights, **loaded}
        # features_only nests the model or renames `stages.0` to `stages_0`.
        own = {_unwrapped(key).replace("_", "."): key for key in self.state_dict()}
        parts = {
            _unwrapped(part).replace("_", ".") + ".": part
            for part in map(self.part_of, own.values())
        }
        converted = {}
        for key, tensor in weights.items():
            dotted = key.replace("_", ".")
            if start := next(filter(dotted.startswith, parts), None):  # A deeper stage's, too.
                converted[own.get(dotted, f"{parts[start]}.{key[len(start) :]}")] = tensor
            elif dotted in own:
                converted[own[dotted]] = tensor
        return converted

    def part_of(self, key: str) -> str:
        return key.removesuffix(_unwrapped(key)) + _unwrapped(key).partition(".")[0]


def _unwrapped(key: str) -> str:
    return key.removeprefix("model.").removeprefix("model.")


def _hub_name(published: Any) -> str | None:
    if published.hf_hub_id == "timm/":
        return f"timm/{published.architecture}.{published.tag}"
    return published.hf_hub_id or None


def _timm() -> Any:
    try:
        import timm
    except ModuleNotFoundError as error:
        raise SettingError("it needs the package timm. Run: pip install '.[timm]'") from error
    return timm
