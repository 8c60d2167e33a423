"""Checking that a model gives the same results on both backends, up to rounding.

A deep network amplifies rounding, and rounding switches ReLUs and hard negatives, so no fixed
tolerance fits every model. What rounding explains is measured instead: the reference is run again
with every weight nudged by a rounding error. The backends are also compared in float64, where such
switches vanish and the smallest mistake in any one gradient shows.

Neither tells much about the 16-bit kernels: rounding can explain more than a whole gradient, and
float64 runs other kernels. So each call of a fused operator is also judged on its own, with the
inputs that the model gave it, and with the reference made to take the same switches.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedet import ops
from fusedet.bench.comparison.workload import Workload
from fusedet.detection import Predictions, Targets, anchor_losses, multibox, task_aligned
from fusedet.ops._convolution.algorithms import Activated, Source
from fusedet.ops._convolution.chain import Chain, materialize
from fusedet.ops._norm.norm import reference_activation, reference_norm
from fusedet.ops.switch import Backend
from fusedet.training.capture import with_total

_IMAGES = 4
_NUDGED_RUNS = 3
_MARGIN = 2
# A float32 sum over thousands of products errs by about this much, not by one rounding.
_SMALLEST_NUDGE = 1e-5
# Some losses are computed in float32 whatever the model's type.
_FLOAT64_TOLERANCE = 1e-6
# A gradient that is zero but for rounding is measured against this share of the largest one.
_SMALLEST_SCALE = 1e-6
# The float32 error that the Winograd kernels keep within. A direct convolution's is far smaller.
_WINOGRAD_ERROR = 1e-4
# A comparison that allows more than this would let a plainly wrong kernel through.
_LOOSEST = 0.05

Results = dict[str, list[Tensor]]
Activate = Callable[[Tensor, str], Tensor]


class _Call(NamedTuple):
    """One call of a fused operator, which can be repeated on other copies of its arguments."""

    operator: str
    arguments: dict[str, Any]
    fused: Callable[..., Any]
    plain: Callable[..., Any]
    """The same in plain PyTorch. It first takes the `Activate` to use for each activation."""


class _Comparison(NamedTuple):
    """The fused error in one result of one call, and the error that is allowed."""

    result: str
    error: float
    allowed: float


def compare(workload: Workload) -> dict[str, dict[str, Any]]:
    """Compare the backends' outputs, loss and gradients: the errors, and whether each passes.

    A row has a verdict on the whole model, and under `calls` one on each operator that leads to
    the row. It passes if none of them fails, and either the first or all the others are "ok".
    """
    exact = _results(workload, "reference", exact=True)
    fused_exact = _results(workload, "fused", exact=True)
    with _recorded_calls() as calls:
        fused = _results(workload, "fused")
    judged = _judge_calls(workload, calls)
    reference = _results(workload, "reference")
    rounded = [reference, *(_results(workload, "reference", seed) for seed in range(_NUDGED_RUNS))]
    rows = {}
    for name, truth in exact.items():
        error = _error(fused[name], truth)
        nudged = max(_error(results[name], truth) for results in rounded)
        allowed = _MARGIN * nudged
        in_float64 = _worst_error(fused_exact[name], truth)
        whole = _verdict(error, allowed) if in_float64 <= _FLOAT64_TOLERANCE else "fails"
        operators = {operator: _summary(own) for operator, own in judged[name].items()}
        verdicts = {row["verdict"] for row in operators.values()}
        rows[name] = {
            "largest_difference": float(
                (_joined(fused[name]) - _joined(reference[name])).abs().max()
            ),
            "fused_error": error,
            "reference_error": _error(reference[name], truth),
            "nudge": _nudge_share(workload),
            "nudged_error": nudged,
            "allowed_error": allowed,
            "float64_difference": in_float64,
            "verdict": whole,
            "calls": operators,
            "passes": "fails" not in {whole, *verdicts} and (whole == "ok" or verdicts <= {"ok"}),
        }
    return rows


def explanation(workload: Workload) -> str:
    """Say what `compare`'s errors are, and why it allows what it does."""
    return (
        "Errors are relative, and against the reference in float64. Rounding flips ReLUs and "
        "hard negatives, so the reference's own error is partly luck. The nudged error is its "
        f"worst as it is and in {_NUDGED_RUNS} runs with every weight nudged by a share of "
        f"{_nudge_share(workload):.0e}, and {_MARGIN} times that is allowed. In float64, where "
        f"nothing flips, the backends must agree to {_FLOAT64_TOLERANCE:.0e} in every tensor. "
        "Each call of an operator is also repeated alone, with nothing left to flip. It is allowed "
        f"{_MARGIN} times the reference's error plus {_rounding(workload):.0e}, and the table has "
        f"the result that came nearest to failing. A comparison that allows over {_LOOSEST:.0%} "
        "is inconclusive, and does not count as a pass."
    )


def _verdict(error: float, allowed: float) -> str:
    if not error <= allowed:  # also if it is NaN
        return "fails"
    return "ok" if allowed <= _LOOSEST else "inconclusive"


def _nudge_share(workload: Workload) -> float:
    return max(torch.finfo(workload.dtype).eps / 2, _SMALLEST_NUDGE)


def _rounding(workload: Workload) -> float:
    """The error that one call may have even where the reference happens to have none."""
    if workload.dtype == torch.float32 and workload.device.type == "cuda":
        # cuDNN may take TF32, which rounds as float16 does, on one backend and not on the other.
        return torch.finfo(torch.float16).eps
    return max(torch.finfo(workload.dtype).eps / 2, _WINOGRAD_ERROR)


def _results(
    workload: Workload, backend: Backend, nudge_seed: int | None = None, exact: bool = False
) -> Results:
    model, images = copy.deepcopy(workload.model), workload.images[:_IMAGES]
    targets = Targets(*(column[:_IMAGES] for column in workload.batch.targets))
    if exact:  # which autocast leaves alone
        model, images = model.double(), images.double()
    if nudge_seed is not None:
        _nudge(model, _nudge_share(workload), nudge_seed)
    torch.manual_seed(0)  # for dropout
    with ops.backend(backend), workload.autocast():
        with torch.no_grad():
            outputs = model.eval()(images)
        loss = with_total(workload.task.compute_losses(model.train(), images, targets))["total"]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return {
        "outputs": list(outputs[:2]) if isinstance(outputs, Predictions) else [outputs],
        "loss": [loss.detach()],
        "gradients": list(torch.autograd.grad(loss, trained, materialize_grads=True)),
    }


@torch.no_grad()
def _nudge(model: nn.Module, share: float, seed: int) -> None:
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.addcmul_(parameter, torch.randn_like(parameter), value=share)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.double().flatten() for tensor in tensors])


def _error(actual: list[Tensor], exact: list[Tensor]) -> float:
    """The relative L2 error of all the tensors together."""
    truth = _joined(exact)
    return float((_joined(actual) - truth).norm() / truth.norm().clamp(min=torch.finfo().tiny))


def _worst_error(actual: list[Tensor], exact: list[Tensor]) -> float:
    """The largest relative L2 error of any one tensor."""
    norms = torch.stack([tensor.norm() for tensor in exact])
    errors = torch.stack([(a - b).norm() for a, b in zip(actual, exact, strict=True)])
    return float(
        (errors / norms.clamp(min=_SMALLEST_SCALE * norms.max() + torch.finfo().tiny)).max()
    )


@contextmanager
def _recorded_calls() -> Iterator[list[tuple[_Call, bool]]]:
    """Collect the operators' calls within the block, each with whether gradients were on.

    Module hooks cannot do this, since `chained` does not fuse the modules that have them.
    """
    calls: list[tuple[_Call, bool]] = []

    def recording(
        operator: str, original: Callable[..., Any], plain: Callable[..., Any]
    ) -> Callable[..., Any]:
        def record(*values: Any, **named: Any) -> Any:
            bound = inspect.signature(original).bind(*values, **named)
            bound.apply_defaults()
            call = _Call(operator, _copied(bound.arguments), original, plain)
            calls.append((call, torch.is_grad_enabled()))
            return original(*values, **named)

        return record

    watched: list[tuple[str, Any, str, Callable[..., Any]]] = [
        ("batch_norm_act", ops, "batch_norm_act", partial(_activated, ops.batch_norm_act)),
        ("batch_norm_relu_pool", ops, "batch_norm_relu_pool", _plain_pool),
        ("conv2d", ops, "conv2d", partial(_activated, ops.conv2d)),
        ("convnext_block", ops, "convnext_block", partial(_unactivated, ops.convnext_block)),
        ("depthwise_conv2d", ops, "depthwise_conv2d", partial(_unactivated, ops.depthwise_conv2d)),
        ("spp", ops, "spp", partial(_unactivated, ops.spp)),
        ("basic_block", Chain, "run", _plain_chain),
        # The losses after their assignment and before mining, which are the same in any precision.
        ("multibox_loss", multibox, "fused_losses", _plain_multibox),
        (
            "task_aligned_loss",
            task_aligned,
            "summed_losses",
            partial(_unactivated, task_aligned.summed_losses),
        ),
    ]
    with ExitStack() as stack:
        for operator, owner, name, plain in watched:
            recorder = recording(operator, getattr(owner, name), plain)
            stack.enter_context(patch.object(owner, name, recorder))
        yield calls


def _unactivated(operator: Callable[..., Any], _: Activate, **arguments: Any) -> Any:
    return operator(**arguments)


def _activated(
    operator: Callable[..., Tensor], activate: Activate, act: str, **rest: Any
) -> Tensor:
    return activate(operator(**rest, act="identity"), act)


def _plain_pool(activate: Activate, x: Tensor, weight: Tensor | None, **rest: Any) -> Tensor:
    # The maxima are found before the norm, whose rounding would make ties of close values.
    rising = x.double() if weight is None else x.double() * weight.sign()[:, None, None]
    _, picks = F.max_pool2d(rising.detach(), 3, stride=2, padding=1, return_indices=True)
    y = ops.batch_norm_act(x, weight=weight, **rest, act="identity")
    return activate(y.flatten(2).gather(2, picks.flatten(2)).view_as(picks), "relu")


def _plain_chain(
    activate: Activate,
    self: Chain,
    depth: int,
    act: str,
    adds_input: bool,
    hidden_act: str,
    **_: Any,
) -> Tensor:
    def through(index: int, x: Tensor) -> Tensor:
        layer = self.layers[index]
        filter_: Any
        filter_, weight, bias = self.parameters[3 * index : 3 * index + 3]
        return reference_norm(layer.convolution.forward(x, filter_), layer.statistics, weight, bias)

    y = through(0, self.x)
    for index in range(1, depth):
        y = through(index, activate(y, hidden_act))
    if len(self.layers) > depth:
        y = y + through(depth, self.x)
    elif adds_input:
        y = y + self.x
    return activate(y, act)


def _plain_multibox(_: Activate, outputs: Any, **rest: Any) -> tuple[Tensor, Tensor]:
    return anchor_losses.reference_losses(outputs.predictions(), **rest)


def _copied(value: Any, exact: bool = False, trained: list[Tensor] | None = None) -> Any:
    """Copy the tensors in a call's arguments, and add those that need gradients to `trained`."""
    again = partial(_copied, exact=exact, trained=trained)
    if isinstance(value, Tensor):
        dtype = torch.float64 if exact and value.is_floating_point() else value.dtype
        twin = value.detach().to(dtype, copy=True).requires_grad_(value.requires_grad)
        if trained is not None and twin.requires_grad:
            trained.append(twin)
        return twin
    if isinstance(value, Chain):
        chain = copy.copy(value)
        vars(chain).update(again(vars(value)))
        return chain
    if isinstance(value, dict):
        return {key: again(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(again, value))
    return value


def _judge_calls(
    workload: Workload, calls: Sequence[tuple[_Call, bool]]
) -> dict[str, dict[str, list[_Comparison]]]:
    """Compare every call's results, and sort them by the row that they lead to and by operator."""
    judged: dict[str, dict[str, list[_Comparison]]] = defaultdict(lambda: defaultdict(list))
    for call, training in calls:
        with torch.set_grad_enabled(training):
            exact, reference, fused = _repeat(workload, call)
        for name, truth in exact.items():
            allowed = _MARGIN * _error([reference[name]], [truth]) + _rounding(workload)
            row = "gradients" if name.startswith("grad") else "loss" if training else "outputs"
            judged[row][call.operator].append(
                _Comparison(name, _error([fused[name]], [truth]), allowed)
            )
    return judged


def _repeat(workload: Workload, call: _Call) -> list[dict[str, Tensor]]:
    """A call's outputs and gradients: in float64, on the reference, and on the fused backend."""

    def forward(
        function: Callable[..., Any], backend: Backend, exact: bool = False, **changed: Any
    ) -> tuple[list[Tensor], list[Tensor]]:
        trained: list[Tensor] = []
        arguments = _copied(call.arguments, exact, trained) | changed
        with ops.backend(backend), workload.autocast():
            result = function(**arguments)
        return [result] if isinstance(result, Tensor) else list(result), trained

    hidden: list[Source] = []
    leaves: list[Tensor] = []
    _copied(call.arguments, trained=leaves)
    # Without gradients no switch matters, and an observer would keep a block from being one kernel.
    is_observed = "observe_hidden" in call.arguments and torch.is_grad_enabled() and leaves
    observer = {"observe_hidden": hidden.append} if is_observed else {}
    fused = outputs, _ = forward(call.fused, "fused", False, **observer)
    activations = [*map(_unrounded, hidden), outputs[0].detach()]
    runs = [
        forward(partial(call.plain, partial(_switched_like, iter(activations))), "reference", exact)
        for exact in (True, False)
    ]
    # A model's own upstream gradient is nearly zero at most anchors, and would test few values.
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
    if call.arguments.get("act") == "relu6":
        upstream[0] *= outputs[0] < 6  # A 6 may have been clipped, or only rounded up.
    return [_differentiated(*run, upstream) for run in (*runs, fused)]


def _unrounded(hidden: Source) -> Tensor:
    """A hidden activation as the kernels compute it. In 16 bits, 5.99 would seem clipped at 6."""
    if isinstance(hidden, Activated):
        norm = hidden.norm
        hidden = hidden._replace(norm=norm._replace(x=norm.x.to(norm.stats.dtype)))
    return materialize(hidden)


def _switched_like(activations: Iterator[Tensor], x: Tensor, act: str) -> Tensor:
    """Apply an activation whose gradient flows where that of the fused backend's next one does.

    One flipped ReLU in a thousand would put an error of 3% into a gradient.
    """
    if act == "identity" or not x.requires_grad:
        next(activations, None)
        return reference_activation(x.clone(), act)
    fused = next(activations)
    flowing = (fused > 0) & (fused < 6) if act == "relu6" else fused > 0
    return reference_activation(x.detach().clone(), act) + (x - x.detach()) * flowing


def _differentiated(
    outputs: Sequence[Tensor], trained: Sequence[Tensor], upstream: Sequence[Tensor]
) -> dict[str, Tensor]:
    """The outputs and the gradients of `trained`, under names that tell their places and shapes."""
    grads: Sequence[Tensor] = []
    if outputs[0].requires_grad:
        cast = [dy.to(y.dtype) for dy, y in zip(upstream, outputs, strict=True)]
        grads = torch.autograd.grad(outputs, trained, cast, materialize_grads=True)
    return {
        f"{kind} {index} {list(tensor.shape)}": tensor.detach()
        for kind, tensors in (("output", outputs), ("gradient", grads))
        for index, tensor in enumerate(tensors)
    }


def _summary(comparisons: Sequence[_Comparison]) -> dict[str, Any]:
    """An operator's verdict, with its failing result or else the conclusive one nearest to that."""
    by_verdict = defaultdict(list)
    for own in comparisons:
        by_verdict[_verdict(own.error, own.allowed)].append(own)
    inconclusive = len(by_verdict["inconclusive"])
    verdict = next(key for key in ("fails", "ok", "inconclusive") if by_verdict[key])
    worst = max(by_verdict[verdict], key=lambda own: own.error / own.allowed)
    return {
        "results": len(comparisons),
        "inconclusive": inconclusive,
        "worst_result": worst.result,
        "fused_error": worst.error,
        "allowed_error": worst.allowed,
        "verdict": verdict,
    }
