"""Finding the C++ and CUDA compilers, and querying their versions and targets."""

import contextlib
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from fusedet.cache import cache_root
from fusedet.errors import UserError

_CXX_CURE = "Set CXX to a working C++20 compiler, such as g++ 12."
NVCC_CURE = (
    "Set CUDA_HOME to a complete toolkit that knows this GPU, and CXX to a g++ that the toolkit "
    "supports. For CUDA 13, the `cuda` extra is such a toolkit: pip install '.[cuda]'. With glibc "
    "2.42 or later it takes CUDA 13.2 or later."
)
# This file exposes the usual faults of an nvcc install: a clash with glibc's <cmath>, missing
# 16-bit headers, an assembler older than the front end, and a runtime that does not link.
_TRIAL = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cmath>
#include <string>
__global__ void trial(__nv_bfloat16* x, __half* y) { *x = std::exp(float(*y)); }
std::string status() { return cudaGetErrorString(cudaGetLastError()); }
"""

Capability = tuple[int, int]


class KernelsUnavailableError(UserError, RuntimeError):
    """The fused kernels cannot be built or loaded for a device."""


def run(command: Sequence[str | Path]) -> str:
    """Run a compiler command and return its output, or raise `KernelsUnavailableError`."""
    words = [str(word) for word in command]
    try:
        result = subprocess.run(
            words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise KernelsUnavailableError(f"{words[0]} cannot be run: {error}.") from error
    if result.returncode != 0:
        lines = (result.stdout + result.stderr).strip().splitlines()
        details = [line for line in lines if re.search("error|fatal", line, re.I)][:5] or lines[-5:]
        raise KernelsUnavailableError(
            "\n".join([f"{words[0]} failed with status {result.returncode}.", *details])
            + f"\n{NVCC_CURE if words[0].endswith('nvcc') else _CXX_CURE}"
        )
    return result.stdout


def find_cxx() -> list[str]:
    """The C++ compiler's command: `$CXX`, or the first usual name on the PATH."""
    if sys.platform == "win32":
        raise KernelsUnavailableError("The kernels do not build on Windows. Use WSL.")
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(chosen[0]):
            raise KernelsUnavailableError(
                f"CXX names {chosen[0]}, which is not a program. Correct it or unset it."
            )
        return chosen
    for name in ("g++", "c++", "clang++"):
        if path := shutil.which(name):
            return [path]
    raise KernelsUnavailableError(
        "No C++ compiler was found. Install one (`apt install g++`, or "
        "`xcode-select --install` on macOS), or set CXX."
    )


def find_nvcc(capabilities: Collection[Capability] = ()) -> Path:
    """Find the first nvcc of torch's major CUDA version that compiles a test file.

    The search covers `$CUDA_HOME`, pip's packages, the PATH and /usr/local. An nvcc that supports
    more of the GPUs' compute `capabilities` is preferred.
    """
    if torch.version.cuda is None:
        raise KernelsUnavailableError(
            "This torch is not built for NVIDIA GPUs. Install one that is."
        )
    major = torch.version.cuda.split(".")[0]
    candidates = [Path(home, "bin", "nvcc") for home in [os.environ.get("CUDA_HOME")] if home]
    candidates += [Path(folder, "nvidia", f"cu{major}", "bin", "nvcc") for folder in sys.path]
    folders = [*os.get_exec_path(), "/usr/local/cuda/bin"]
    candidates += [Path(folder, "nvcc") for folder in folders]
    candidates += sorted(Path("/usr/local").glob(f"cuda-{major}*/bin/nvcc"), reverse=True)
    known, refusals = {}, []
    for nvcc in dict.fromkeys(path.resolve() for path in candidates if path.is_file()):
        try:
            if (release := nvcc_release(nvcc)).split(".")[0] == major:
                known[nvcc] = known_capabilities(nvcc) & set(capabilities)
            else:
                refusals.append(f"{nvcc} is version {release}.")
        except KernelsUnavailableError as error:
            refusals.append(_without_cure(error))
    for nvcc in sorted(known, key=lambda nvcc: -len(known[nvcc])):
        try:
            _compile_trial(nvcc_command(nvcc, known[nvcc]), nvcc_release(nvcc))
            return nvcc
        except KernelsUnavailableError as error:
            refusals.append(_without_cure(error))
    raise KernelsUnavailableError(
        " ".join([f"No working nvcc for CUDA {major} was found.", *refusals, NVCC_CURE])
    )


def nvcc_command(nvcc: Path, capabilities: Collection[Capability]) -> list[str]:
    """The start of the nvcc command line that compiles or links for these GPUs."""
    cxx = find_cxx()
    return [
        *(str(nvcc), "-ccbin", cxx[-1] if shutil.which(cxx[-1]) else cxx[0]),
        # pip's toolkit keeps its runtime in lib/, where nvcc does not look.
        f"-L{nvcc.parents[1] / 'lib'}",
        *(f"-gencode=arch=compute_{a}{b},code=sm_{a}{b}" for a, b in sorted(set(capabilities))),
    ]


def known_capabilities(nvcc: Path) -> set[Capability]:
    listed = re.findall(r"\bsm_(\d+)(\d)\b", run([nvcc, "--list-gpu-code"]))
    return {(int(major), int(minor)) for major, minor in listed}


def _compile_trial(command: Sequence[str], release: str) -> None:
    """Compile a test file. That takes seconds, so a success is cached per compiler and libc."""
    identity = repr((command, release, predefined_macros(find_cxx()), platform.libc_ver()))
    passed = cache_root() / "compilers" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    if passed.is_file():
        return
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.cu")
        source.write_text(_TRIAL)
        flags = ("-std=c++20", "-shared", "-Xcompiler=-fPIC")
        run([*command, *flags, source, "-o", source.with_suffix(".so")])
    with contextlib.suppress(OSError):  # The build reports an unwritable cache.
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def _without_cure(error: KernelsUnavailableError) -> str:
    """The command's failure and its first error, on one line."""
    lines = str(error).removesuffix(NVCC_CURE).splitlines()
    return " ".join(line.strip() for line in lines[:2]).rstrip(".") + "."


def nvcc_release(nvcc: Path) -> str:
    match = re.search(r"\bV(\d+[.\d]*)", run([nvcc, "--version"]))
    return match[1] if match else "unknown"


def predefined_macros(compiler: Sequence[str]) -> str:
    """The macros of a compiler with its flags: they tell its version and the CPU's features."""
    return "\n".join(sorted(run([*compiler, "-dM", "-E", "-x", "c++", os.devnull]).splitlines()))
