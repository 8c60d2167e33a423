"""The CPU's algorithms for a convolution with the norms around it, and the choice of one."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._convolution import winograd
from fusedet.ops._convolution.geometry import Convolution
from fusedet.ops._norm.norm import ACTIVATIONS, PendingNorm, Statistics, UpstreamGrad
from fusedet.ops.schemas import kernels
from fusedet.ops.tensors import Pair, channels_last, values_per_channel

# With a larger stride, padding or dilation, the kernels mostly copy pixels that they do not use.
_MAX_SETTING = 8
# The side and the stride of each filter, as in `planewise::is_tuned`.
_PLANEWISE = ((3, 1), (3, 2), (5, 1), (5, 2), (7, 1))
_INPUT_ACTIVATIONS = (*ACTIVATIONS, "gelu")


class Activated(NamedTuple):
    """A tensor whose norm and activation a kernel applies as it reads. Only im2col has "gelu"."""

    norm: PendingNorm
    act: str


Source = Tensor | Activated


class PackedFilter(NamedTuple):
    """A filter that is ready for an `Algorithm`, with the norm or bias that was folded into it."""

    filter: Tensor
    packed: Tensor
    """The filter in the algorithm's own layout."""
    stats: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Grads(NamedTuple):
    source: UpstreamGrad | None
    filter: Tensor | None


class Algorithm(NamedTuple):
    """The kernels `<name>_filter`, `<name>_forward` and `<name>_backward`.

    They take float32 filters, or float64 for float64 inputs, and end their arguments with
    `geometry`.
    """

    name: str
    in_bfloat16: bool
    geometry: tuple[Pair, ...] = ()

    def pack(
        self,
        filter_: Tensor,
        stats: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> PackedFilter:
        """Prepare a filter, folding in a batch norm or just a bias."""
        filter_ = channels_last(filter_)
        packed = getattr(kernels, f"{self.name}_filter")(filter_, stats, weight, self.in_bfloat16)
        return PackedFilter(filter_, packed, stats, weight, bias)

    def forward(
        self,
        source: Source,
        filter_: PackedFilter,
        residual: Tensor | None = None,
        act: str = "identity",
    ) -> Tensor:
        """Run the convolution, then add the optional residual and apply the activation."""
        ending = (ACTIVATIONS.index(act), False, None, None, 0.0, 0.0)
        return self._forward(source, filter_, residual, *ending)[0]

    def forward_with_stats(
        self, source: Source, filter_: PackedFilter, statistics: Statistics
    ) -> tuple[Tensor, Tensor]:
        """Return the output and its batch statistics, and update the running statistics."""
        mean, var, _, momentum, eps, _ = statistics
        return self._forward(source, filter_, None, 0, True, mean, var, momentum, eps)

    def backward(
        self,
        upstream: UpstreamGrad,
        output: PendingNorm | None,
        source: Source,
        filter_: Tensor,
        need_source: bool,
        need_filter: bool,
        added: UpstreamGrad | None = None,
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
        dsource = UpstreamGrad(dx, None, source_sums if isinstance(source, Activated) else None)
        return Grads(dsource if need_source else None, dfilter if need_filter else None)

    def _forward(
        self, source: Source, filter_: PackedFilter, *ending: object
    ) -> tuple[Tensor, Tensor]:
        operator = getattr(kernels, f"{self.name}_forward")
        y, stats = operator(*_parts(source), *filter_, *ending, *self.geometry)
        return y, stats


def _parts(source: Source) -> tuple[object, ...]:
    if isinstance(source, Activated):
        return *source.norm, _INPUT_ACTIVATIONS.index(source.act)
    return source, None, None, None, 0


@functools.cache
def has_amx() -> bool:
    """Whether the CPU's kernels multiply bfloat16 on AMX's tiles. They must be loaded."""
    return bool(kernels.implicit_gemm_has_amx(torch.empty(0, device="cpu")))


@torch.compiler.assume_constant_result
def _has_tiles() -> bool:
    return has_amx()


def choose_algorithm(
    convolution: Convolution, like: Tensor, shape: Sequence[int], filter_: Tensor
) -> Algorithm | None:
    """Choose the algorithm for an input of `shape`, with the dtype and device of `like`.

    None means that the convolution goes to `direct`.
    """
    dtype = tensors.convolution_dtype(like)
    empty = 0 in shape or filter_.numel() == 0
    if tensors.kernel_family(like) != "cpu" or dtype == torch.float16 or empty:
        return None
    in_bfloat16, geometry = dtype == torch.bfloat16, convolution[:3]
    if max(map(max, geometry)) > _MAX_SETTING:
        return None
    if convolution.groups > 1:
        fits = _suits_planewise(convolution, filter_)
        return Algorithm("planewise", in_bfloat16, geometry) if fits else None
    # With AMX, Winograd's transforms cost more than the products that they save.
    if in_bfloat16 and _has_tiles():
        return Algorithm("implicit_gemm", in_bfloat16, geometry)
    if winograd.fits(convolution, shape, filter_, in_bfloat16):
        return Algorithm("winograd", in_bfloat16)
    return Algorithm("im2col", in_bfloat16, geometry)


def _suits_planewise(convolution: Convolution, filter_: Tensor) -> bool:
    outputs, inputs, height, width = filter_.shape
    down, across = convolution.stride
    plain = (outputs, inputs, convolution.dilation) == (convolution.groups, 1, (1, 1))
    return plain and (height, down) == (width, across) and (height, down) in _PLANEWISE


def cast_filter(algorithm: Algorithm | None, filter_: Tensor) -> Tensor:
    """Cast a filter for `algorithm`. An algorithm reads float32, so autocast copies nothing."""
    if algorithm is None:
        return tensors.autocast_filter(filter_)
    return tensors.widened(filter_)
