"""When a 3x3 convolution on the CPU uses Winograd's F(4x4, 3x3), with a quarter of the products."""

from collections.abc import Sequence

from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._convolution.geometry import Convolution
from fusedet.ops.fixed_weights import is_fixed

CHANNEL_MULTIPLE = 16

_SAME_SIZE = Convolution(stride=(1, 1), padding=(1, 1), dilation=(1, 1), groups=1)
_MIN_PIXELS = 512
_FIXED_GAIN = 8
_MIN_CHANNEL_PAIRS = 64 * 64


def fits(
    convolution: Convolution, shape: Sequence[int], filter_: Tensor, in_bfloat16: bool = False
) -> bool:
    """Whether the Winograd kernels support this convolution, and are expected to be faster."""
    outputs, inputs, *taps = filter_.shape
    if convolution != _SAME_SIZE or taps != [3, 3]:
        return False
    if inputs % CHANNEL_MULTIPLE or outputs % CHANNEL_MULTIPLE:
        return False
    pixels = tensors.values_per_channel(shape)
    # A fixed filter is transformed only once, so fewer pixels pay for it. Not in bfloat16, where
    # the transformed filter is 8 times as many bytes to read as the plain one.
    gain = _FIXED_GAIN if is_fixed(filter_) and not in_bfloat16 else 1
    return pays_off(pixels * gain, inputs, outputs)


def pays_off(pixels: int, inputs: int, outputs: int) -> bool:
    """Whether there are enough pixels and channels to repay the filter and tile transforms."""
    enough_pixels = pixels >= max(_MIN_PIXELS, 2 * min(inputs, outputs))
    return enough_pixels and inputs * outputs >= _MIN_CHANNEL_PAIRS
