"""Convolutions in a row, each with its norm and a ReLU between them, as one autograd node."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet.ops import tensors
from fusedet.ops._convolution import conv_norm
from fusedet.ops._convolution.choice import filter_for, method_for
from fusedet.ops._convolution.conv_norm import Layer, Needs, Parameters
from fusedet.ops._convolution.convolution import Convolution
from fusedet.ops._convolution.method import Source
from fusedet.ops._norm import norm
from fusedet.ops._norm.norm import Normalized, Statistics, Upstream
from fusedet.ops.first_order import first_order_only
from fusedet.ops.tensors import channels_last, dense


class Plan(NamedTuple):
    """A chain's settings. Autograd needs its tensors separately."""

    layers: list[Layer]
    """The main branch's, then the shortcut's, if there is one."""
    depth: int
    """How many of those make the main branch."""
    act: str
    adds_input: bool
    observe_hidden: Callable[[Tensor], None] | None
    hidden_act: str = "relu"
    """Only the fused backend's inference takes another than "relu"."""


class Chain:
    """Gathers the layers that follow `x`, checks them, and runs them on the kernels or not."""

    def __init__(self, x: Tensor, fused: bool) -> None:
        self.x, self.fused = x.to(tensors.convolution_dtype(x)), fused
        self.layers: list[Layer] = []
        self.parameters: list[Tensor | None] = []

    def add(
        self,
        name: str,
        convolution: Convolution,
        asked: Statistics,
        parameters: Parameters,
        shape: Sequence[int],
    ) -> list[int]:
        """Append a layer for an input of `shape`, and return its output's."""
        filter_, weight, bias = parameters
        convolution.check_filter(f"{name}.filter", filter_, self.x, shape[1])
        output = convolution.output_shape(f"{name}.filter", shape, filter_)
        statistics = norm.checked_statistics(f"{name}.", self.x, output, asked, weight, bias)
        method = method_for(convolution, self.x, shape, filter_) if self.fused else None
        self.layers.append(Layer(convolution, statistics, method))
        self.parameters += (filter_for(method, filter_), dense(weight), dense(bias))
        return output

    def run(
        self,
        depth: int,
        act: str,
        adds_input: bool,
        observe_hidden: Callable[[Tensor], None] | None = None,
        hidden_act: str = "relu",
    ) -> Tensor:
        """`act` of the first `depth` layers' result, plus that of a further layer or the input."""
        x, plan = self.x, Plan(self.layers, depth, act, adds_input, observe_hidden, hidden_act)
        if not self.fused:
            return _reference(plan, x, self.parameters)
        run = _Fused.apply if tensors.needs_derivative(x, *self.parameters) else _infer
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
        hidden = F.relu(y, inplace=True)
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
    for pair in pairs[: plan.depth - 1]:
        hidden = conv_norm.infer(*pair, hidden, None, plan.hidden_act)
        if plan.observe_hidden is not None:
            plan.observe_hidden(hidden)
    residual: Source | None = x if plan.adds_input else None
    for layer, own in pairs[plan.depth :]:
        if layer.method is None:
            residual = conv_norm.forward(layer, own, x)
        else:
            residual = conv_norm.infer(layer, own, x, None, "identity")
    return conv_norm.infer(*pairs[plan.depth - 1], hidden, residual, plan.act)


class _Fused(torch.autograd.Function):
    """Saves only `x`, the convolutions' outputs and a ReLU bit mask, and recomputes the rest."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor, *parameters: Any) -> Tensor:
        outputs: list[Normalized] = []
        for index, pair in enumerate(_paired(plan, parameters)):
            hidden = outputs[-1] if 0 < index < plan.depth else None
            if hidden is not None and plan.observe_hidden is not None:
                plan.observe_hidden(conv_norm.activated(hidden))
            outputs.append(conv_norm.forward(*pair, x if hidden is None else hidden))
        residual = outputs[-1] if len(outputs) > plan.depth else x if plan.adds_input else None
        y, mask = norm.apply_norm(outputs[plan.depth - 1], residual, plan.act, with_mask=True)
        ctx.save_for_backward(x, mask, *parameters[::3], *(t for part in outputs for t in part))
        ctx.layers = [Layer(conv, own.for_backward(), method) for conv, own, method in plan.layers]
        ctx.depth, ctx.adds_input = plan.depth, plan.adds_input
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, mask, *saved = ctx.saved_tensors
        need_x, *need_parameters = ctx.needs_input_grad[1:]
        filters, rest = saved[: len(ctx.layers)], saved[len(ctx.layers) :]
        outputs = [Normalized(*rest[start : start + 4]) for start in range(0, len(rest), 4)]
        grads: list[Tensor | None] = [None] * len(need_parameters)

        def through(index: int, upstream: Upstream, source: Any, added: Upstream | None) -> Any:
            need_filter, *need_affine = need_parameters[3 * index : 3 * index + 3]
            needs = Needs(need_x or source is not x, need_filter, any(need_affine))
            dsource, grads[3 * index : 3 * index + 3] = conv_norm.backward(
                ctx.layers[index], needs, upstream, outputs[index], source, filters[index], added
            )
            return dsource

        upstream = dhidden = Upstream(channels_last(dy), mask)
        for index in range(ctx.depth - 1, 0, -1):
            dhidden = through(index, dhidden, outputs[index - 1], None)
        around = upstream if ctx.adds_input else None
        if len(outputs) > ctx.depth:
            around = through(ctx.depth, upstream, x, None)
        dx = through(0, dhidden, x, around)
        return None, dx.dy if need_x else None, *grads
