"""Running an operator's self-test on one device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from fusedet.ops._extension.verdicts import OPERATORS, Verdict
from fusedet.ops.tensors import FLOAT_DTYPES
from fusedet.selftest import detection_checks as detection
from fusedet.selftest import layer_checks as layers
from fusedet.selftest.parity import Deviation, Sampler

CHECKS: dict[str, Callable[[Sampler], Iterator[Deviation]]] = {
    "batch_norm_act": layers.batch_norm_act,
    "basic_block": layers.basic_block,
    "conv2d": layers.conv2d,
    "batch_norm_relu_pool": layers.batch_norm_relu_pool,
    "depthwise_conv2d": layers.depthwise_conv2d,
    "spp": layers.spp,
    "render": detection.rendering,
    "multibox_match": detection.multibox_match,
    "multibox_mine": detection.multibox_mine,
    "multibox_loss": detection.multibox_loss,
    "task_aligned_assign": detection.task_aligned_assign,
    "task_aligned_loss": detection.task_aligned_loss,
    "batched_nms": detection.batched_nms,
}
# The others have kernels for every floating type.
_DTYPES = dict.fromkeys(("render", "multibox_match", "multibox_mine"), (torch.float32,)) | {
    "task_aligned_assign": (torch.float32, torch.float64)
}


def check_operator(operator: str, device: torch.device) -> Verdict:
    """Compare an operator's kernels with its reference, forward and backward, in every dtype."""
    problem, errors = None, {}
    for dtype in _DTYPES.get(operator, FLOAT_DTYPES):
        found = _deviations(operator, device, dtype)
        worst = max(found, key=lambda d: (not d.passes, d.error / (d.allowed or 1)))
        name = str(dtype).removeprefix("torch.")
        errors[name] = (worst.error, worst.allowed)
        if not (worst.passes or problem):
            problem = f"gave a wrong {worst.name} in {name}"
    return Verdict(problem, errors)


def check_kernels(
    device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, list[Deviation]]]:
    """Each operator that has kernels for `dtype`, with the errors of its results."""
    for operator in OPERATORS:
        if dtype in _DTYPES.get(operator, FLOAT_DTYPES):
            yield operator, _deviations(operator, device, dtype)


def _deviations(operator: str, device: torch.device, dtype: torch.dtype) -> list[Deviation]:
    with _full_precision():
        return list(CHECKS[operator](Sampler(device, dtype)))


@contextmanager
def _full_precision() -> Iterator[None]:
    """Turn off TF32 and cuDNN, whose choice of TF32 or Winograd could differ between backends."""
    products = torch.backends.cuda.matmul
    previous, products.fp32_precision = products.fp32_precision, "ieee"
    try:
        with torch.backends.cudnn.flags(enabled=False):
            yield
    finally:
        products.fp32_precision = previous
