"""The switch between the fused kernels and their plain-PyTorch references."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch

from fusedet.ops import builder
from fusedet.ops.toolchain import KernelsUnavailableError

Backend = Literal["auto", "fused", "reference"]

_chosen: Backend = "auto"
_loading = threading.Lock()
# For each device type that was tried: why it has no kernels, or None if they are loaded.
_failures: dict[str, str | None] = {}
_warned: set[str] = set()


def set_backend(name: Backend) -> None:
    """Chooses the path of every operator in this process, on all its threads.

    `"fused"` raises where the kernels are unavailable. `"auto"`, the default, then warns once
    and uses the reference.
    """
    global _chosen
    if name not in get_args(Backend):
        raise ValueError(f"backend must be 'auto', 'fused' or 'reference', got {name!r}")
    _chosen = name


@contextmanager
def backend(name: Backend) -> Iterator[None]:
    """`set_backend` for the length of a `with` block. Backward follows its forward's path."""
    previous = _chosen
    set_backend(name)
    try:
        yield
    finally:
        set_backend(previous)


def resolve_backend(device: torch.device | str) -> Literal["fused", "reference"]:
    """The path that operators take on `device` now. It builds the kernels at first use."""
    return "fused" if use_kernels(torch.device(device)) else "reference"


def use_kernels(device: torch.device) -> bool:
    return _chosen != "reference" and _kernels_ready(device.type, _chosen == "fused")


# torch.compile runs this while it traces, in place of tracing it.
@torch.compiler.assume_constant_result
def _kernels_ready(device_type: str, required: bool) -> bool:
    if device_type not in _failures:
        with _loading:
            if device_type not in _failures:
                _failures[device_type] = _try_loading(device_type)
    cause = _failures[device_type]
    if cause is None:
        return True
    if required:
        raise KernelsUnavailableError(
            f"No fused kernels on {device_type}: {cause} Or run plain PyTorch with ops=reference."
        )
    if device_type not in _warned:
        _warned.add(device_type)
        warnings.warn(
            f"No fused kernels on {device_type}, so plain PyTorch runs instead: {cause} "
            "ops=reference turns this warning off.",
            stacklevel=2,
        )
    return False


def _try_loading(device_type: str) -> str | None:
    try:
        if device_type == "cpu":
            builder.load(builder.cpu_recipe())
        elif device_type == "cuda":
            gpus = range(torch.cuda.device_count())
            builder.load(builder.cuda_recipe([torch.cuda.get_device_capability(i) for i in gpus]))
        elif device_type != "meta":  # which needs only the shape rules
            return "They exist for the CPU and for CUDA. Use one of those devices."
    except KernelsUnavailableError as error:
        return str(error)
    return None
