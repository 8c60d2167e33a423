"""A chain of convolutions and batch norms, with an activation between, as one autograd node."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._convolution import direct
from fusedet.ops._convolution.algorithms import (
    Activated,
    Algorithm,
    PackedFilter,
    Source,
    cast_filter,
    choose_algorithm,
)
from fusedet.ops._convolution.geometry import ONE_BY_ONE, Convolution
from fusedet.ops._norm import norm
from fusedet.ops._norm.norm import PendingNorm, Statistics, UpstreamGrad
from fusedet.ops.first_order import first_order_only
from fusedet.ops.fixed_weights import cached_for_filter
from fusedet.ops.schemas import kernels
from fusedet.ops.tensors import channels_last, dense


class Layer(NamedTuple):
    """The settings of a convolution and its norm. Autograd needs the `Parameters` separately."""

    convolution: Convolution
    statistics: Statistics
    algorithm: Algorithm | None = None


class Parameters(NamedTuple):
    """A convolution's filter, and its norm's weight and bias."""

    filter: Tensor
    weight: Tensor | None
    bias: Tensor | None


class NeedsGrad(NamedTuple):
    """Which gradients are wanted."""

    source: bool
    filter: bool
    affine: bool


class Plan(NamedTuple):
    """A chain's settings. Autograd needs its tensors separately."""

    layers: list[Layer]
    """The main branch's layers, followed by the shortcut's if there is one."""
    depth: int
    """The number of layers in the main branch."""
    act: str
    adds_input: bool
    observe_hidden: Callable[[Source], None] | None
    hidden_act: str


class Chain:
    """Collects and validates the layers that follow `x`, and then runs them as one operator.

    With `fused=False` they run as plain PyTorch.
    """

    def __init__(self, x: Tensor, fused: bool) -> None:
        self.x, self.fused = x.to(tensors.convolution_dtype(x)), fused
        self.layers: list[Layer] = []
        self.parameters: list[Tensor | None] = []

    def add(
        self,
        name: str,
        convolution: Convolution,
        requested: Statistics,
        parameters: Parameters,
        shape: Sequence[int],
    ) -> list[int]:
        """Append a layer whose input has `shape`, and return its output's shape."""
        filter_, weight, bias = parameters
        convolution.check_filter(f"{name}.filter", filter_, self.x, shape[1])
        output = convolution.output_shape(f"{name}.filter", shape, filter_)
        statistics = norm.checked_statistics(f"{name}.", self.x, output, requested, weight, bias)
        algorithm = choose_algorithm(convolution, self.x, shape, filter_) if self.fused else None
        self.layers.append(Layer(convolution, statistics, algorithm))
        self.parameters += (cast_filter(algorithm, filter_), dense(weight), dense(bias))
        return output

    def run(
        self,
        depth: int,
        act: str,
        adds_input: bool,
        observe_hidden: Callable[[Source], None] | None = None,
        hidden_act: str = "relu",
    ) -> Tensor:
        """Return `act(main(x) + residual)`.

        Args:
            depth: How many layers make the main branch. One further layer is the shortcut.
            act: The final activation.
            adds_input: Whether `x` itself is the residual, if there is no shortcut layer.
            observe_hidden: Called with the source of each main layer after the first.
            hidden_act: The activation between the main layers.
        """
        x, plan = self.x, Plan(self.layers, depth, act, adds_input, observe_hidden, hidden_act)
        if not self.fused:
            return _reference(plan, x, self.parameters)
        run = _FusedChain.apply if tensors.needs_derivative(x, *self.parameters) else _infer
        return tensors.in_layout_of(x, run(plan, channels_last(x), *self.parameters))


def _paired(plan: Plan, parameters: Sequence[Any]) -> list[tuple[Layer, Parameters]]:
    return [
        (layer, Parameters(*parameters[3 * index : 3 * index + 3]))
        for index, layer in enumerate(plan.layers)
    ]


def _reference(plan: Plan, x: Tensor, parameters: Sequence[Any]) -> Tensor:
    def through(layer: Layer, own: Parameters, source: Tensor) -> Tensor:
        y = layer.convolution.forward(source, own.filter)
        return norm.reference_norm(y, layer.statistics, own.weight, own.bias)

    pairs = _paired(plan, parameters)
    y = through(*pairs[0], x)
    for pair in pairs[1 : plan.depth]:
        hidden = norm.reference_activation(y, plan.hidden_act)
        if plan.observe_hidden is not None:
            plan.observe_hidden(hidden.detach())
        y = through(*pair, hidden)
    if len(pairs) > plan.depth:
        y += through(*pairs[-1], x)
    elif plan.adds_input:
        y += x
    return norm.reference_activation(y, plan.act)


def _infer(plan: Plan, x: Tensor, *parameters: Any) -> Tensor:
    pairs, hidden = _paired(plan, parameters), x
    if _is_inverted_block(plan, x, pairs):
        return _inverted_block(plan, x, pairs)
    for pair in pairs[: plan.depth - 1]:
        hidden = _layer_infer(*pair, hidden, None, plan.hidden_act)
        if plan.observe_hidden is not None:
            plan.observe_hidden(hidden)
    residual: PendingNorm | Tensor | None = x if plan.adds_input else None
    for layer, own in pairs[plan.depth :]:
        if layer.algorithm is None:
            residual = _layer_forward(layer, own, x)
        else:
            residual = _layer_infer(layer, own, x, None, "identity")
    return _layer_infer(*pairs[plan.depth - 1], hidden, residual, plan.act)


def _is_inverted_block(plan: Plan, x: Tensor, pairs: Sequence[tuple[Layer, Parameters]]) -> bool:
    """Whether it is a 1x1 layer, if any, a depthwise one and a 1x1 one, all with fixed norms."""
    if len(pairs) != plan.depth or plan.observe_hidden is not None:
        return False
    kinds = [
        "1x1" if own.filter.shape[2:] == (1, 1) and layer.convolution == ONE_BY_ONE else ""
        for layer, own in pairs
    ]
    names = [layer.algorithm and layer.algorithm.name for layer in plan.layers]
    wanted = [("im2col", "1x1"), ("planewise", ""), ("im2col", "1x1")]
    if list(zip(names, kinds, strict=True)) not in (wanted, wanted[1:]):
        return False
    in_pairs = x.shape[1] % 2 == 0 and pairs[-1][1].filter.shape[1] % 2 == 0
    is_fixed = not any(layer.statistics.from_batch for layer in plan.layers)
    return is_fixed and (in_pairs or x.dtype != torch.bfloat16)


def _inverted_block(plan: Plan, x: Tensor, pairs: Sequence[tuple[Layer, Parameters]]) -> Tensor:
    *expand, depthwise, project = (_folded(*pair) for pair in pairs)
    acts = (norm.ACTIVATIONS.index(act) for act in (plan.hidden_act, plan.act))
    filters = (*(expand[0][1:] if expand else [None] * 4), *depthwise, *project[1:])
    geometry = plan.layers[-2].convolution[:2]
    y: Tensor = kernels.inverted_block(x, *filters, *acts, plan.adds_input, *geometry)
    return y


class _FusedChain(torch.autograd.Function):
    """Saves only `x`, the convolutions' outputs and one bit mask, and recomputes the rest."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor, *parameters: Any) -> Tensor:
        outputs: list[PendingNorm] = []
        for index, pair in enumerate(_paired(plan, parameters)):
            hidden = Activated(outputs[-1], plan.hidden_act) if 0 < index < plan.depth else None
            if hidden is not None and plan.observe_hidden is not None:
                plan.observe_hidden(hidden)
            outputs.append(_layer_forward(*pair, x if hidden is None else hidden))
        residual = outputs[-1] if len(outputs) > plan.depth else x if plan.adds_input else None
        y, mask = norm.apply_norm(outputs[plan.depth - 1], residual, plan.act, with_mask=True)
        ctx.save_for_backward(x, mask, *parameters[::3], *(t for part in outputs for t in part))
        ctx.layers = [
            Layer(conv, own.for_backward(), algorithm) for conv, own, algorithm in plan.layers
        ]
        ctx.depth, ctx.adds_input, ctx.hidden_act = plan.depth, plan.adds_input, plan.hidden_act
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, mask, *saved = ctx.saved_tensors
        need_x, *need_parameters = ctx.needs_input_grad[1:]
        filters, rest = saved[: len(ctx.layers)], saved[len(ctx.layers) :]
        outputs = [PendingNorm(*rest[start : start + 4]) for start in range(0, len(rest), 4)]
        grads: list[Tensor | None] = [None] * len(need_parameters)

        def through(
            index: int, upstream: UpstreamGrad, source: Any, added: UpstreamGrad | None
        ) -> Any:
            need_filter, *need_affine = need_parameters[3 * index : 3 * index + 3]
            needs = NeedsGrad(need_x or source is not x, need_filter, any(need_affine))
            dsource, grads[3 * index : 3 * index + 3] = _layer_backward(
                ctx.layers[index], needs, upstream, outputs[index], source, filters[index], added
            )
            return dsource

        upstream = dhidden = UpstreamGrad(channels_last(dy), mask)
        for index in range(ctx.depth - 1, 0, -1):
            dhidden = through(index, dhidden, Activated(outputs[index - 1], ctx.hidden_act), None)
        around = upstream if ctx.adds_input else None
        if len(outputs) > ctx.depth:
            around = through(ctx.depth, upstream, x, None)
        dx = through(0, dhidden, x, around)
        return None, dx.dy if need_x else None, *grads


def materialize(source: Source) -> Tensor:
    """Apply a pending norm and its activation, for a kernel that cannot do so as it reads."""
    if isinstance(source, Activated):
        return norm.apply_norm(source.norm, None, source.act, with_mask=False)[0]
    return source


def _layer_forward(layer: Layer, parameters: Parameters, source: Source) -> PendingNorm:
    """Run the convolution, and return its output with the norm that is still to be applied."""
    convolution, statistics, algorithm = layer
    filter_, weight, bias = parameters
    if algorithm is None:
        output = direct.forward(convolution, materialize(source), filter_)
    elif statistics.suits_one_kernel():
        output, stats = algorithm.forward_with_stats(source, algorithm.pack(filter_), statistics)
        return PendingNorm(output, stats, weight, bias)
    else:
        output = algorithm.forward(source, algorithm.pack(filter_))
    return norm.pending_norm(output, statistics, weight, bias)


def _layer_infer(
    layer: Layer, parameters: Parameters, x: Tensor, residual: PendingNorm | Tensor | None, act: str
) -> Tensor:
    """Compute `act(norm(convolution(x)) + residual)` without saving anything for backward."""
    if layer.statistics.from_batch or layer.algorithm is None:
        output = _layer_forward(layer, parameters, x)
        return norm.apply_norm(output, residual, act, with_mask=False)[0]
    if isinstance(residual, PendingNorm):
        residual = norm.apply_norm(residual, None, "identity", with_mask=False)[0]
    return layer.algorithm.forward(x, _folded(layer, parameters), residual, act)


def _folded(layer: Layer, parameters: Parameters) -> PackedFilter:
    """The filter with its fixed norm folded in."""
    (_, statistics, algorithm), (filter_, weight, bias) = layer, parameters
    assert algorithm is not None

    def fold() -> PackedFilter:
        stats = norm.frozen_stats(filter_, statistics, channels=len(filter_))
        return algorithm.pack(filter_, stats, weight, bias)

    return cached_for_filter(filter_, (weight, bias, *statistics[:2]), fold, algorithm)


def _layer_backward(
    layer: Layer,
    needs: NeedsGrad,
    upstream: UpstreamGrad,
    output: PendingNorm,
    source: Source,
    filter_: Tensor,
    added: UpstreamGrad | None = None,
) -> tuple[UpstreamGrad | None, list[Tensor | None]]:
    """Return the gradient of `source` plus `added`, and the gradients of the `Parameters`."""
    convolution, statistics, algorithm = layer
    if upstream.sums is None and (statistics.from_batch or needs.affine):
        upstream = norm.with_sums(upstream, output)
    affine_grads = norm.affine_grads(upstream.sums, output)
    upstream = upstream._replace(
        sums=norm.statistics_grad_sums(upstream.sums, statistics, output.x.shape)
    )

    if algorithm is not None:
        grads = algorithm.backward(upstream, output, source, filter_, *needs[:2], added)
        return grads.source, [grads.filter, *affine_grads]
    mask = None
    if isinstance(source, Activated):
        source, mask = norm.apply_norm(source.norm, None, source.act, with_mask=True)
    dy, _ = norm.input_grad(upstream, output)
    dx, dfilter = direct.backward(convolution, dy, source, filter_, *needs[:2])
    if dx is not None and added is not None:
        if added.mask is None:
            dx += added.dy
        else:
            kernels.add_masked_grad_(dx, added.dy, added.mask)
    return None if dx is None else UpstreamGrad(dx, mask), [dfilter, *affine_grads]
