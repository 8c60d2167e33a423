"""Running the kernels' self-test on a GPU before first use, and caching the results.

The comparisons are those of `fusedet.selftest`. They run in a subprocess, so that a kernel that
crashes or hangs disables only its own operator.
"""

import contextlib
import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import filelock
import torch

from fusedet import gpus
from fusedet.cache import cache_root
from fusedet.ops._extension.toolchain import KernelsUnavailableError
from fusedet.ops.schemas import OPERATORS

log = logging.getLogger(__name__)

# The whole check has to end within 30 s, which includes stopping the last subprocess.
SECONDS_IN_ALL, SECONDS_PER_OPERATOR = 28.0, 8.0
# `fusedet doctor` multiplies both limits by this.
_PATIENCE = 15
_PACKAGE = Path(__file__).parents[2]


class Verdict(NamedTuple):
    """The self-test result of one operator on one device."""

    problem: str | None
    """The failure, as a phrase that follows the operator's name. None if it passed."""
    errors: dict[str, tuple[float, float]]
    """For each dtype that was compared: the worst error, and the error allowed there."""


def verdicts_for(library: Path, device: torch.device, renew: bool = False) -> dict[str, Verdict]:
    """Return each operator's self-test result, cached per library, GPU model and driver.

    An operator that is not reached within the time limit fails in this call, and is checked in the
    next. With `renew`, all are checked again, with time limits of minutes.
    """
    file, patience = _cache_file(library, device), _PATIENCE if renew else 1
    known: dict[str, Verdict] = {}
    with contextlib.ExitStack() as lock:  # With several ranks, only one runs the check.
        # With a read-only or damaged cache, the check just runs again.
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            lock.enter_context(filelock.FileLock(f"{file}.lock"))
        with contextlib.suppress(OSError, ValueError):
            stored = {} if renew else json.loads(file.read_bytes())
            known = {name: Verdict(*row) for name, row in stored.items()}
        if pending := [name for name in OPERATORS if name not in known]:
            known |= _check(library, device, pending, patience)
            with contextlib.suppress(OSError):
                file.write_text(json.dumps(known))
    return {name: known.get(name, Verdict("was not checked in time", {})) for name in OPERATORS}


def _cache_file(library: Path, device: torch.device) -> Path:
    hardware = (
        (gpus.describe(device.index), gpus.driver_identity()) if device.type == "cuda" else ()
    )
    # The library's folder name is a hash of its sources, flags and compiler.
    digest = hashlib.sha256(repr((library.parent.name, hardware, torch.__version__)).encode())
    for source in [_PACKAGE / "ops" / "schemas.py", *sorted(_PACKAGE.glob("selftest/*.py"))]:
        digest.update(source.read_bytes())
    return cache_root() / "verdicts" / f"{device.type}-{digest.hexdigest()[:16]}.json"


def _check(
    library: Path, device: torch.device, operators: list[str], patience: int
) -> dict[str, Verdict]:
    # A warning, so that a program that set up no logging still explains the wait.
    log.warning("Checking the fused kernels on %s. This happens once.", device)
    deadline = time.monotonic() + patience * SECONDS_IN_ALL
    found: dict[str, Verdict] = {}
    while (pending := operators[len(found) :]) and (seconds := deadline - time.monotonic()) > 0:
        found |= _check_in_one_process(library, device, pending, seconds, patience)
    return found


def _check_in_one_process(
    library: Path, device: torch.device, pending: list[str], seconds: float, patience: int
) -> dict[str, Verdict]:
    """Check operators in one subprocess, up to and including any that ends the process."""
    limit = patience * SECONDS_PER_OPERATOR
    # NVIDIA_TF32_OVERRIDE turns TF32 off in cuBLAS, whatever torch's settings are.
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "NVIDIA_TF32_OVERRIDE": "0"}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        arguments = map(str, (library, device, limit, report, *pending))
        try:
            ended = subprocess.run(
                [sys.executable, "-P", "-m", "fusedet.selftest.runner", *arguments],
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            ended = None
        started = report.is_file()
        # Text after the last newline is an incomplete verdict.
        lines = report.read_text().split("\n")[:-1] if started else []
    verdicts = {
        name: Verdict(*json.loads(line)) for name, line in zip(pending, lines, strict=False)
    }
    if ended is None or len(verdicts) == len(pending) or (verdicts and ended.returncode == 0):
        return verdicts
    if not started or ended.returncode >= 0 or ended.returncode == -signal.SIGKILL:
        # The GPU may be busy or memory full. That is not the kernels' fault, so nothing is cached.
        cause = ended.stderr.strip().rpartition("\n")[2] or f"status {ended.returncode}"
        raise KernelsUnavailableError(
            f"They could not be checked: {cause.rstrip('.')}. Run `fusedet doctor` once, while "
            "nothing else uses the GPU."
        )
    stop = signal.Signals(-ended.returncode)
    problem = f"hung for {limit:g} s" if stop == signal.SIGALRM else f"crashed with {stop.name}"
    return verdicts | {pending[len(verdicts)]: Verdict(problem, {})}
