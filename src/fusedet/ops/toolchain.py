"""Finding the compilers, and asking them what they are."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from fusedet.errors import UserError

_CXX_CURE = "Set CXX to a working C++20 compiler, such as g++ 12."
_NVCC_CURE = (
    "Set CUDA_HOME to a complete toolkit that knows this GPU, and CXX to a g++ that the toolkit "
    "supports. For CUDA 13, the `cuda` extra is such a toolkit: pip install '.[cuda]'."
)


class KernelsUnavailableError(UserError, RuntimeError):
    """The fused kernels cannot be built or loaded for a device."""


def run(command: Sequence[str | Path]) -> str:
    """The output of a compiler command that has to succeed."""
    words = [str(word) for word in command]
    try:
        result = subprocess.run(
            words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise KernelsUnavailableError(f"{words[0]} cannot be run: {error}.") from error
    if result.returncode != 0:
        lines = (result.stdout + result.stderr).strip().splitlines()
        details = [line for line in lines if "error" in line.lower()][:5] or lines[-5:]
        raise KernelsUnavailableError(
            "\n".join([f"{words[0]} failed with status {result.returncode}.", *details])
            + f"\n{_NVCC_CURE if words[0].endswith('nvcc') else _CXX_CURE}"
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


def find_nvcc() -> Path:
    """An nvcc of torch's major CUDA version: from `$CUDA_HOME`, pip, the PATH or /usr/local."""
    if torch.version.cuda is None:
        raise KernelsUnavailableError(
            "This torch is not built for NVIDIA GPUs. Install one that is."
        )
    major = torch.version.cuda.split(".")[0]
    candidates = [Path(home, "bin", "nvcc") for home in [os.environ.get("CUDA_HOME")] if home]
    candidates += [Path(folder, "nvidia", f"cu{major}", "bin", "nvcc") for folder in sys.path]
    candidates += [Path(shutil.which("nvcc") or "nvcc"), Path("/usr/local/cuda/bin/nvcc")]
    releases = {path: nvcc_release(path) for path in candidates if path.is_file()}
    for path, release in releases.items():
        if release.split(".")[0] == major:
            return path
    others = "".join(f" {path} is version {release}." for path, release in releases.items())
    raise KernelsUnavailableError(f"No nvcc for CUDA {major} was found.{others} {_NVCC_CURE}")


def nvcc_release(nvcc: Path) -> str:
    match = re.search(r"\bV(\d+[.\d]*)", run([nvcc, "--version"]))
    return match[1] if match else "unknown"


def predefined_macros(compiler: Sequence[str]) -> str:
    """The macros of a compiler with its flags: they tell its version and the CPU's features."""
    return "\n".join(sorted(run([*compiler, "-dM", "-E", "-x", "c++", os.devnull]).splitlines()))
