"""The contract between a backbone and the rest of a model."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn

from fusedet import ops
from fusedet.detection.structures import FeatureMap, Size
from fusedet.errors import SettingError
from fusedet.models.weights import IMAGENET_INPUT, Renormalize, WeightsRecord

STEM_STRIDE = 4


class BaseBackbone(nn.Module):
    """The base class of `model/backbone`. A subclass needs only `forward`.

    `forward` maps normalised images [N, 3, H, W] to a list of feature maps [N, C, H', W'], finest
    first. If the constructor has an argument `image_size`, it gets the model's (height, width).
    """

    imagenet_weights: str | None = None
    """The hub name or file that `model.pretrained=true` stands for."""
    default_weights = IMAGENET_INPUT
    """The mean and deviation for weights that do not state theirs."""
    never_pretrained: Collection[str] = ()
    """The submodules that may start at random even without `model.partial_weights`."""
    trial_batch_size = 1
    """Of the calls that only find out shapes. 0 costs nothing, but not every layer takes it."""

    first_read = 0
    """Of the maps before this one only the shapes matter, since the neck does not take them."""

    weights_record = WeightsRecord()

    def __init__(self) -> None:
        super().__init__()
        self.frozen: list[str] = []
        """The submodules that stay in evaluation mode."""

    def feature_maps(self, image_size: Size) -> list[FeatureMap]:
        """The channels, size and stride of each map. Override it if a stride is no power of 2."""
        with self.probing(), torch.no_grad():
            maps = self(self._blank(self.trial_batch_size, image_size))
        if not (isinstance(maps, list | tuple) and maps and all(x.dim() == 4 for x in maps)):
            raise SettingError("its forward must return a list of maps [N, C, H, W].")
        strides = [2 ** round(math.log2(image_size[1] / x.shape[3])) for x in maps]
        if strides != sorted(strides):
            raise SettingError(f"its maps have the strides {strides}. Return the finest first.")
        return [FeatureMap._make((*x.shape[1:], s)) for x, s in zip(maps, strides, strict=True)]

    def convert_weights(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """A pretrained file's tensors, under the keys of this module's `state_dict`."""
        return weights

    def part_of(self, key: str) -> str:
        """The submodule whose tensors load together with the one under `key`, or not at all."""
        return key.partition(".")[0]

    def use_record(self, record: WeightsRecord) -> None:
        """From now on, `renormalized_forward` normalises images as the record says."""
        self.weights_record = record = record.over(self.default_weights)
        usual = (record.mean, record.std) == (IMAGENET_INPUT.mean, IMAGENET_INPUT.std)
        self.renormalize = None if usual else Renormalize(record, self._blank(0, (0, 0)))

    def renormalized_forward(self, images: Tensor) -> list[Tensor]:
        """The maps of images in ImageNet's normalisation, which is how batches come."""
        renormalize = getattr(self, "renormalize", None)
        maps: list[Tensor] = self(images if renormalize is None else renormalize(images))
        return maps

    def freeze(self, names: Iterable[str]) -> None:
        """Keeps these submodules' parameters and statistics as they are."""
        for name in names:
            self.get_submodule(name).requires_grad_(False)
            self.frozen.append(name)
        self.train(self.training)

    def freeze_norms(self) -> None:
        """Freezes every batch norm."""
        self.freeze(n for n, m in self.named_modules() if isinstance(m, nn.BatchNorm2d))

    def freeze_stages(self, count: int, image_size: Size) -> None:
        """Freezes all that the first `count` maps, from stride 4 on, are computed from."""
        strides = [level.stride or STEM_STRIDE for level in self.feature_maps(image_size)]
        stages = [index for index, stride in enumerate(strides) if stride >= STEM_STRIDE]
        if count > len(stages):
            raise SettingError(f"frozen_stages is {count}, but there are {len(stages)}.")
        trained = {name: p for name, p in self.named_parameters() if p.requires_grad}
        with self.probing(), torch.enable_grad():
            last = self(self._blank(1, image_size))[stages[count - 1]]
            grads = torch.autograd.grad(last.sum(), list(trained.values()), allow_unused=True)
        used = [name for name, grad in zip(trained, grads, strict=True) if grad is not None]
        for name in used:
            trained[name].requires_grad_(False)
        owners = dict.fromkeys(name.rpartition(".")[0] for name in used)
        self.freeze(n for n in owners if isinstance(self.get_submodule(n), nn.BatchNorm2d))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name in self.frozen:
            self.get_submodule(name).eval()
        return self

    @contextmanager
    def probing(self) -> Iterator[None]:
        """A context for trial calls, which neither build the kernels nor move the statistics."""
        training = self.training
        try:
            with ops.backend("reference"):
                self.eval()
                yield
        finally:
            self.train(training)

    def _blank(self, count: int, size: Size) -> Tensor:
        return next(self.parameters(), torch.empty(0)).new_zeros(count, 3, *size)
