"""Choosing the backend: the fused kernels or their plain-PyTorch references."""

import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, get_args

import torch

from fusedet.ops._extension import builder, verdicts
from fusedet.ops._extension.toolchain import KernelsUnavailableError

Backend = Literal["auto", "fused", "reference"]

# The device types on which each operator has to pass its check before it is used.
CHECKED_DEVICES = ("cuda",)

_chosen: Backend = "auto"
_loading = threading.Lock()
# For each device that was tried: why it has no kernels, or None if they are loaded.
_failures: dict[str, str | None] = {}
# For each device with kernels: the operators that failed their check, and how.
_faulty: dict[str, dict[str, str]] = {}
_warned: set[str] = set()


def set_backend(name: Backend) -> None:
    """Choose the backend of every operator in this process, on all its threads.

    Args:
        name: "reference" runs plain PyTorch. "fused" raises where the kernels are unavailable, or
            when an operator is called that has failed its check on a GPU. "auto", the default,
            then warns once and uses the reference for what is affected.
    """
    global _chosen
    if name not in get_args(Backend):
        raise ValueError(f"backend must be 'auto', 'fused' or 'reference', got {name!r}")
    _chosen = name


@contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Set the backend within a `with` block. A backward pass uses its forward's backend.

    Args:
        name: "auto", "fused" or "reference", as in `set_backend`.
    """
    previous = _chosen
    set_backend(name)
    try:
        yield
    finally:
        set_backend(previous)


def resolve_backend(device: torch.device | str) -> Literal["fused", "mixed", "reference"]:
    """Return the backend that runs on a device: "fused", "reference" or "mixed".

    "mixed" means that some operators have fallen back to plain PyTorch. `fallbacks` lists them.

    Args:
        device: The device to ask about. Its kernels are built and checked at first use.
    """
    if not use_kernels(torch.device(device)):
        return "reference"
    return "mixed" if fallbacks(device) else "fused"


def fallbacks(device: torch.device | str) -> dict[str, str]:
    """Return the operators that failed their check and run as plain PyTorch, each with its failure.

    Args:
        device: The device to ask about. Its kernels are built and checked at first use.
    """
    failed = failed_operators(torch.device(device))
    return failed if _chosen == "auto" else {}


def failed_operators(device: torch.device) -> dict[str, str]:
    """The operators that failed their check on `device`, each with its failure."""
    use_kernels(device)
    return dict(_faulty.get(str(_canonical_device(device.type, device.index)), {}))


def may_fall_back() -> bool:
    """Whether a failed check falls back to plain PyTorch instead of stopping the run."""
    return _chosen != "fused"


def use_kernels(device: torch.device, operator: str | None = None) -> bool:
    """Return whether an operator should run its kernels on `device`, or else its reference.

    Args:
        device: The inputs' device. Its kernels are built and checked at first use.
        operator: A name in `schemas.OPERATORS`. None asks whether the device has kernels at all.
    """
    return _chosen != "reference" and _kernels_ready(
        device.type, device.index, operator, _chosen == "fused"
    )


def load_unchecked(library: Path, device: torch.device) -> None:
    """Load the kernels without their self-test, for the process that runs the self-test."""
    builder.load_library(library)
    _failures[str(_canonical_device(device.type, device.index))] = None


# torch.compile calls this at trace time and keeps the result, instead of tracing into it.
@torch.compiler.assume_constant_result
def _kernels_ready(kind: str, index: int | None, operator: str | None, required: bool) -> bool:
    device = _canonical_device(kind, index)
    name = str(device)
    if name not in _failures:
        with _loading:
            if name not in _failures:
                _failures[name] = _try_loading(device)
    cause, faulty = _failures[name], _faulty.get(name)
    if cause is not None:
        if required:
            raise KernelsUnavailableError(
                f"No fused kernels on {name}: {cause} Or run plain PyTorch with ops=reference."
            )
        _warn_once(
            name,
            f"No fused kernels on {name}, so plain PyTorch runs instead: {cause} "
            "ops=reference turns this warning off.",
        )
        return False
    if not faulty:
        return True
    failed = f"Some fused operators failed their check on {name}: {_describe_failures(faulty)}"
    if not required:
        _warn_once(name, f"{failed} Until they pass, those run as plain PyTorch.")
    elif operator in faulty:
        raise KernelsUnavailableError(
            f"{failed} This model needs {operator}. ops=auto runs those alone as plain PyTorch."
        )
    return operator not in faulty


def _canonical_device(kind: str, index: int | None) -> torch.device:
    """The device with an explicit index if it is a GPU, and with none otherwise."""
    if kind != "cuda":
        return torch.device(kind)
    if index is None:
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return torch.device(kind, index)


def _warn_once(device: str, message: str) -> None:
    if device not in _warned:
        _warned.add(device)
        warnings.warn(message, stacklevel=3)


def _describe_failures(faulty: Mapping[str, str]) -> str:
    by_problem: dict[str, list[str]] = {}
    for operator, problem in faulty.items():
        by_problem.setdefault(problem, []).append(operator)
    listed = "; ".join(f"{', '.join(names)} {problem}" for problem, names in by_problem.items())
    return f"{listed}. `fusedet doctor` checks them again, with more time."


def _try_loading(device: torch.device) -> str | None:
    if device.type == "meta":  # Meta tensors need only the fakes.
        return None
    try:
        library = builder.build(builder.recipe_for(device))
        if device.type in CHECKED_DEVICES:
            found = verdicts.verdicts_for(library, device)
            faulty = {name: verdict.problem for name, verdict in found.items() if verdict.problem}
            if len(faulty) == len(found):
                return f"None passed its check: {_describe_failures(faulty)}"
            _faulty[str(device)] = faulty
        builder.load_library(library)
    except KernelsUnavailableError as error:
        return str(error)
    return None
