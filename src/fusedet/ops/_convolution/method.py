"""The CPU's dense convolutions, whose kernels apply norms as they read and write."""

from typing import NamedTuple

from torch import Tensor

from fusedet.ops._norm.norm import Normalized, Statistics, Upstream
from fusedet.ops.schemas import kernels
from fusedet.ops.tensors import Pair, channels_last, values_per_channel

Source = Tensor | Normalized
"""A convolution's input. A `Normalized` stands for its ReLU, which is applied as it is read."""


class Transformed(NamedTuple):
    filter: Tensor
    spectra: Tensor
    """The filter as the kernels take it."""
    stats: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Grads(NamedTuple):
    source: Upstream | None
    filter: Tensor | None


class Method(NamedTuple):
    """One family of raw operators. Its filters are in the type that the input is computed in."""

    name: str
    geometry: tuple[Pair, ...] = ()

    def transformed(
        self,
        filter_: Tensor,
        stats: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Transformed:
        """Prepare a filter, folding in a batch norm or just a bias."""
        filter_ = channels_last(filter_)
        spectra = getattr(kernels, f"{self.name}_filter")(filter_, stats, weight)
        return Transformed(filter_, spectra, stats, weight, bias)

    def forward(
        self,
        source: Source,
        filter_: Transformed,
        residual: Tensor | None = None,
        relu: bool = False,
    ) -> Tensor:
        """Run the convolution, then add the optional residual and apply the optional ReLU."""
        return self._forward(source, filter_, residual, relu, False, None, None, 0.0, 0.0)[0]

    def forward_with_stats(
        self, source: Source, filter_: Transformed, statistics: Statistics
    ) -> tuple[Tensor, Tensor]:
        """Return the output and its batch statistics, and update the running statistics."""
        mean, var, _, momentum, eps, _ = statistics
        return self._forward(source, filter_, None, False, True, mean, var, momentum, eps)

    def backward(
        self,
        upstream: Upstream,
        output: Normalized | None,
        source: Source,
        filter_: Tensor,
        need_source: bool,
        need_filter: bool,
        added: Upstream | None = None,
    ) -> Grads:
        """Compute the source and filter gradients, going back through `output`'s norm, if any.

        `added` is the source's gradient from another branch, and is added to the result.
        """
        dy, mask, sums = upstream
        dx, dfilter, source_sums = getattr(kernels, f"{self.name}_backward")(
            *_parts(source),
            channels_last(filter_),
            dy,
            mask,
            *((None, None, None) if output is None else output[:3]),
            sums,
            values_per_channel(dy.shape),
            *((None, None) if added is None else added[:2]),
            need_source,
            need_filter,
            *self.geometry,
        )
        dsource = Upstream(dx, None, source_sums if isinstance(source, Normalized) else None)
        return Grads(dsource if need_source else None, dfilter if need_filter else None)

    def _forward(
        self, source: Source, filter_: Transformed, *ending: object
    ) -> tuple[Tensor, Tensor]:
        operator = getattr(kernels, f"{self.name}_forward")
        y, stats = operator(*_parts(source), *filter_, *ending, *self.geometry)
        return y, stats


def _parts(source: Source) -> tuple[Tensor | None, ...]:
    return source if isinstance(source, Normalized) else (source, None, None, None)
