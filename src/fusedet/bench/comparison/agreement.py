"""Checking that a whole model gives the same results on both backends, up to rounding.

A deep network amplifies rounding, and rounding switches ReLUs and hard negatives, so no fixed
tolerance fits every model. What rounding explains is measured instead: the reference is run again
with every weight nudged by a rounding error. The backends are also compared in float64, where such
switches vanish and the smallest mistake in any one gradient shows.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fusedet import ops
from fusedet.bench.comparison.workload import Workload
from fusedet.detection import Predictions, Targets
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

Results = dict[str, list[Tensor]]


def compare(workload: Workload) -> dict[str, dict[str, Any]]:
    """Compare the backends' outputs, loss and gradients: the errors, and whether each passes."""
    exact = _results(workload, "reference", exact=True)
    fused_exact = _results(workload, "fused", exact=True)
    reference, fused = _results(workload, "reference"), _results(workload, "fused")
    rounded = [reference, *(_results(workload, "reference", seed) for seed in range(_NUDGED_RUNS))]
    rows = {}
    for name, truth in exact.items():
        error = _error(fused[name], truth)
        nudged = max(_error(results[name], truth) for results in rounded)
        allowed = _MARGIN * nudged
        in_float64 = _worst_error(fused_exact[name], truth)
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
            "passes": error <= allowed and in_float64 <= _FLOAT64_TOLERANCE,
        }
    return rows


def explanation(workload: Workload) -> str:
    """Say what `compare`'s errors are, and why it allows what it does."""
    return (
        "Errors are relative, and against the reference in float64. Rounding flips ReLUs and "
        "hard negatives, so the reference's own error is partly luck. The nudged error is its "
        f"worst as it is and in {_NUDGED_RUNS} runs with every weight nudged by a share of "
        f"{_nudge_share(workload):.0e}, and {_MARGIN} times that is allowed. In float64, where "
        f"nothing flips, the backends must agree to {_FLOAT64_TOLERANCE:.0e} in every tensor."
    )


def _nudge_share(workload: Workload) -> float:
    return max(torch.finfo(workload.dtype).eps / 2, _SMALLEST_NUDGE)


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
