"""Runs the operators' self-tests: in this process, or as the subprocess that checks a GPU."""

import json
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from fusedet.errors import first_line, is_out_of_memory
from fusedet.ops import switch
from fusedet.ops._extension.toolchain import KernelsUnavailableError
from fusedet.ops._extension.verdicts import Verdict
from fusedet.ops.schemas import OPERATORS
from fusedet.selftest import detection_checks, layer_checks
from fusedet.selftest.parity import Deviation, SeededTensors

Check = Callable[[SeededTensors], Iterator[Deviation]]


def find_check(operator: str) -> Check:
    """Return the function `check_<operator>` from either module of checks."""
    for module in (layer_checks, detection_checks):
        check: Check | None = getattr(module, f"check_{operator}", None)
        if check is not None:
            return check
    raise LookupError(
        f"{operator} has no self-test. Add check_{operator} to selftest/layer_checks.py or "
        "selftest/detection_checks.py."
    )


def run_check(operator: str, device: torch.device, dtype: torch.dtype) -> list[Deviation]:
    """Run an operator's self-test in one dtype, and return the error of each result."""
    with _full_precision():
        return list(find_check(operator)(SeededTensors(device, dtype)))


def check_operator(operator: str, device: torch.device) -> Verdict:
    """Compare an operator's kernels with its reference, forward and backward, in every dtype."""
    problem, errors = None, {}
    for dtype in OPERATORS[operator].dtypes:
        found = run_check(operator, device, dtype)
        worst = max(found, key=lambda d: (not d.passes, d.error / (d.allowed or 1)))
        name = str(dtype).removeprefix("torch.")
        errors[name] = (worst.error, worst.allowed)
        if not (worst.passes or problem):
            problem = f"gave a wrong {worst.name} in {name}"
    return Verdict(problem, errors)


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


def main(library: str, device_name: str, seconds: str, report: str, *operators: str) -> None:
    """Check operators for the parent process, which is in `ops/_extension/verdicts.py`.

    A failure that is not the kernels' fault, such as a busy GPU, exits with a message.

    Args:
        library: The compiled kernels.
        device_name: The device to check them on.
        seconds: The time limit for each operator. SIGALRM ends the process when it is over.
        report: A file that is created once the device works. Each verdict adds a line of JSON.
        operators: The names to check, in order.
    """
    device = torch.device(device_name)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    torch.set_num_threads(1)  # The tensors are tiny, and a container may have few of the cores.
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        switch.load_unchecked(Path(library), device)
        # Start the driver and cuBLAS now, so that the first operator's time limit excludes them.
        square = torch.ones(8, 8, device=device)
        float((square @ square).sum())
    except (RuntimeError, KernelsUnavailableError) as error:
        sys.exit(first_line(error))
    with Path(report).open("w", buffering=1) as lines:
        for operator in operators:
            signal.setitimer(signal.ITIMER_REAL, float(seconds))
            try:
                print(json.dumps(check_operator(operator, device)), file=lines)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    sys.exit(first_line(error))
                print(json.dumps(Verdict(f"raised {first_line(error)!r}", {})), file=lines)
                break  # A CUDA error is sticky, so the remaining operators need a new process.
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
