"""The self-tests of the network's layers. `check_NAME` belongs to the operator NAME.

Each runs with a channel count that fills whole vectors and with one that does not, since they take
different kernels.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fusedet import ops
from fusedet.ops._convolution.chain import Chain, Parameters
from fusedet.ops._convolution.geometry import Convolution
from fusedet.ops._norm.norm import Statistics
from fusedet.ops.switch import use_kernels
from fusedet.selftest.parity import Deviation, SeededTensors, in_math_dtype

_CHANNELS = (32, 21)
# With 1,020 pixels, most CUDA threads get a full set of rows and some a partial one, on any GPU.
_BATCH, _HEIGHT, _WIDTH = 4, 17, 15


def check_batch_norm_act(random: SeededTensors) -> Iterator[Deviation]:
    def training(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        mean, var = torch.zeros_like(bias), torch.ones_like(bias)
        y = ops.batch_norm_act(x, mean, var, weight, bias, residual=residual)
        return _concat(y, mean, var)

    def frozen(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        mean, var = bias.detach().flip(0), torch.ones_like(bias)
        return ops.batch_norm_act(x, mean, var, weight, bias, training=False, act="relu6")

    # The activation's inputs avoid 0 and 6. Rounding there would flip the reference's gradient, and
    # the tolerance, which follows the reference's error, would then pass anything.
    for channels in _CHANNELS:
        inputs = _norm_inputs(random, channels)
        residual = _images(random, channels)
        yield from random.compare(training, inputs | {"residual": residual + 12 * residual.sign()})
        weight, bias = (inputs[name][:, None, None] for name in ("weight", "bias"))
        sums = (3 * inputs["x"]).round() + 0.5
        x = ((sums - bias) / weight + bias.flip(0)).to(random.dtype)
        yield from random.compare(frozen, inputs | {"x": x})


def check_basic_block(random: SeededTensors) -> Iterator[Deviation]:
    def training(x: Tensor, first: Tensor, second: Tensor, shortcut: Tensor) -> Tensor:
        bias = in_math_dtype(_large_biases(x, x.shape[1]))
        # The hidden offset cancels in the second filter's gradient, but its rounding does not.
        one = ops.ConvNorm(first, None, None, bias=bias / 2, padding=1)
        two = ops.ConvNorm(second, None, None, bias=bias, padding=1)
        projected = ops.basic_block(x, one, two, ops.ConvNorm(shortcut, None, None))
        groups = 2 if x.shape[1] % 2 == 0 else 3  # which the CPU leaves to PyTorch's convolution
        three, four = (own._replace(filter=own.filter[:, ::groups]) for own in (one, two))
        return _concat(
            projected + ops.basic_block(x, one, two), ops.basic_block(x, three, four, groups=groups)
        )

    def frozen(x: Tensor, first: Tensor, second: Tensor, shortcut: Tensor) -> Tensor:
        bias = in_math_dtype(_large_biases(x, x.shape[1]))
        # The second norm's variance is large, to scale down the first norm's large biases.
        one = ops.ConvNorm(first, bias / 24, bias.abs() / 6, bias=bias, padding=1)
        two = ops.ConvNorm(second, bias / 24, bias.abs() * 24, bias=bias, padding=1)
        around = ops.ConvNorm(shortcut, bias / 24, bias.abs() * 4)
        with torch.no_grad():
            inferred = ops.basic_block(x, one, two, around, training=False)
        # FixedWeights applies only to parameters.
        kept = ops.ConvNorm(torch.nn.Parameter(shortcut.detach() / 4), bias / 24, bias.abs())
        with torch.no_grad(), ops.FixedWeights():
            fixed = ops.basic_block(x, kept, kept, training=False)
        return _concat(ops.basic_block(x, one, two, around, training=False), inferred, fixed)

    def inverted(x: Tensor, first: Tensor, second: Tensor, shortcut: Tensor) -> Tensor:
        bias = in_math_dtype(_large_biases(x, x.shape[1])) / 4  # Each ReLU6 stays on, or off.
        filters = (shortcut / 16, first[:, :1], second[..., :1, :1])

        def block(from_batch: bool) -> Tensor:
            chain = Chain(x, use_kernels(x.device, "basic_block"))
            for filter_ in filters:
                groups, padding = x.shape[1] // filter_.shape[1], filter_.shape[2] // 2
                statistics = Statistics(bias / 24, bias.abs(), from_batch, 0.1, 1e-5)
                convolution = Convolution((1, 1), (padding, padding), (1, 1), groups)
                chain.add("", convolution, statistics, Parameters(filter_, bias / 9, bias), x.shape)
            return chain.run(3, "identity", adds_input=True, hidden_act="relu6")

        with torch.no_grad():
            inferred = block(from_batch=False), block(from_batch=True)
        return _concat(block(from_batch=False), *inferred)

    for channels in _CHANNELS:
        inputs = {name: random(channels, channels, 3, 3) / 16 for name in ("first", "second")}
        inputs |= {"x": _images(random, channels), "shortcut": random(channels, channels, 1, 1)}
        yield from random.compare(training, inputs)
        yield from random.compare(frozen, inputs)
        if random.device.type == "cpu":  # Elsewhere its layers are operators of their own.
            yield from random.compare(inverted, inputs)


def check_conv2d(random: SeededTensors) -> Iterator[Deviation]:
    # Multiples of 1/16 are exact in every dtype, so autocast's cast of the image rounds nothing.
    images = (random(2, 3, 35, 32) * 16).round() / 16

    def stem(first: Tensor, wide: Tensor, bias: Tensor) -> Tensor:
        # Large enough for Winograd's kernels, where the channels are a multiple of 16.
        halved = ops.conv2d(images.to(first.dtype), first, stride=2, padding=3)
        return ops.conv2d(halved, wide, bias, padding=1, act="relu")

    def under_autocast(first: Tensor) -> Tensor:
        mixed = first.element_size() == 2
        with torch.autocast(first.device.type, first.dtype if mixed else None, enabled=mixed):
            source = images.float() if mixed else images.to(first.dtype)
            return ops.conv2d(source, first, stride=2, padding=3)

    def strided(x: Tensor, weight: Tensor) -> Tensor:
        return ops.conv2d(x, weight, stride=2, padding=1)

    def grouped(x: Tensor, weight: Tensor) -> Tensor:
        return ops.conv2d(x, weight, stride=2, padding=1, groups=x.shape[1])

    for channels in _CHANNELS:
        width = 2 * channels
        first, wide = random(width, 3, 7, 7) / 16, random(width, width, 3, 3) / 32
        bias = _large_biases(images, width)
        yield from random.compare(stem, {"first": first, "wide": wide, "bias": bias})
        yield from random.compare(under_autocast, {"first": first})
        # So deep that the CPU's products go in several steps.
        deep = {"x": random(2, 128, 6, 5), "weight": random(channels, 128, 3, 3) / 32}
        yield from random.compare(strided, deep)
        separate = {"x": random(2, channels, 9, 11), "weight": random(channels, 1, 3, 3)}
        yield from random.compare(grouped, separate)


def check_convnext_block(random: SeededTensors) -> Iterator[Deviation]:
    def operator(x: Tensor, **weights: Tensor) -> Tensor:
        with torch.no_grad():
            inferred = ops.convnext_block(x, ops.ConvNeXtWeights(**weights))
        return _concat(ops.convnext_block(x, ops.ConvNeXtWeights(**weights)), inferred)

    for channels in _CHANNELS:
        hidden = 2 * channels
        inputs = {name: random(channels) for name in ops.ConvNeXtWeights._fields}
        inputs |= {"filter": random(channels, 1, 7, 7) / 8, "first_bias": random(hidden)}
        inputs |= {"first": random(hidden, channels) / 8, "second": random(channels, hidden) / 8}
        yield from random.compare(operator, {"x": random(1, channels, 5, 6), **inputs})


def check_batch_norm_relu_pool(random: SeededTensors) -> Iterator[Deviation]:
    def operator(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.batch_norm_relu_pool(x, None, None, weight, bias)

    for channels in _CHANNELS:
        inputs = _norm_inputs(random, channels)
        # Whole numbers stay distinct after the reference rounds its norm, so no new ties arise.
        x = (4 * random(4, channels, 13, 10)).round()
        yield from random.compare(operator, inputs | {"x": x})


def check_depthwise_conv2d(random: SeededTensors) -> Iterator[Deviation]:
    def operator(x: Tensor, small: Tensor, large: Tensor, uneven: Tensor, bias: Tensor) -> Tensor:
        results = [
            ops.depthwise_conv2d(x, weight, added, stride=stride, padding=1)
            for weight, added in ((small, bias), (large, None), (uneven, bias))
            for stride in (1, 2)
        ]
        return _concat(*results)

    for channels in _CHANNELS:
        shapes = {
            "x": (2, channels, 13, 11),
            "small": (channels, 1, 3, 3),
            "large": (2 * channels, 1, 5, 5),
            "uneven": (channels, 1, 2, 4),
            "bias": (channels,),
        }
        yield from random.compare(operator, {name: random(*size) for name, size in shapes.items()})


def check_spp(random: SeededTensors) -> Iterator[Deviation]:
    def operator(x: Tensor) -> Tensor:
        return _concat(*(ops.spp(x, 3, pooling_type) for pooling_type in ("max", "avg")))

    for channels in _CHANNELS:
        yield from random.compare(operator, {"x": random(2, channels, 13, 5)})


def _images(random: SeededTensors, channels: int) -> Tensor:
    return random(_BATCH, channels, _HEIGHT, _WIDTH)


def _norm_inputs(random: SeededTensors, channels: int) -> dict[str, Tensor]:
    weight, bias = (in_math_dtype(random(channels)).tanh() for _ in range(2))
    return {"x": _images(random, channels), "weight": (weight + weight.sign()) / 2, "bias": bias}


def _concat(*results: Tensor) -> Tensor:
    return torch.cat([result.flatten().to(results[0].dtype) for result in results])


def _large_biases(like: Tensor, channels: int) -> Tensor:
    """Biases that keep each channel far from 0, where rounding could flip a ReLU's gradient."""
    return like.new_tensor([12, -12, 12]).repeat(channels)[:channels]
