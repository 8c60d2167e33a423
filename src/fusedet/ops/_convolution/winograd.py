"""When a 3x3 convolution on the CPU uses Winograd's F(4x4, 3x3), with a quarter of the products."""

from collections.abc import Sequence

from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._convolution.geometry import Convolution

CHANNEL_MULTIPLE = 16

_SAME_SIZE = Convolution(stride=(1, 1), padding=(1, 1), dilation=(1, 1), groups=1)
_MIN_PIXELS = 128
_MIN_CHANNEL_PAIRS = 32 * 32


def fits(
    convolution: Convolution, shape: Sequence[int], filter_: Tensor, in_bfloat16: bool = False
) -> bool:
    """Whether the Winograd kernels support this convolution, and are expected to be faster."""
    outputs, inputs, *taps = filter_.shape
    if convolution != _SAME_SIZE or taps != [3, 3]:
        return False
    if inputs % CHANNEL_MULTIPLE or outputs % CHANNEL_MULTIPLE:
        return False
    # In bfloat16 the products take half the time, and the filter has to be rounded too.
    return pays_off(tensors.values_per_channel(shape) // (1 + in_bfloat16), inputs, outputs)


def pays_off(pixels: int, inputs: int, outputs: int) -> bool:
    """Whether there are enough pixels and channels to repay the filter and tile transforms."""
    return pixels >= _MIN_PIXELS and inputs * outputs >= _MIN_CHANNEL_PAIRS
