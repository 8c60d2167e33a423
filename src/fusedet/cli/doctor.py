"""`fusedet doctor`"""

import argparse
import platform
import sys
from collections.abc import Callable, Sequence
from importlib import metadata

import torch

from fusedet import ops
from fusedet.bench.parity import check_kernels
from fusedet.cache import cache_root
from fusedet.cli.console import say
from fusedet.ops import toolchain
from fusedet.ops.tensors import FLOAT_DTYPES

_PACKAGES = ("fusedet", "torch", "torchvision", "lightning", "hydra-core")


def main(arguments: Sequence[str]) -> None:
    description = "Builds the kernels, and checks each against its reference on every device."
    argparse.ArgumentParser("fusedet doctor", description=description).parse_args(arguments)
    _report("Python", f"{platform.python_version()} on {platform.platform()}")
    _report("Packages", ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES))
    _report("C++", _or_why_not(_describe_cxx))
    _report("nvcc", _or_why_not(_describe_nvcc))
    _report("Cache", _describe_cache())
    if torch.backends.mps.is_available():
        _report("mps", "has no kernels, so ops=auto runs the reference on it")
    if not torch.cuda.is_available():
        _report("CUDA", "torch sees no GPU")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    healthy = [_check_device(device) for device in [torch.device("cpu"), *gpus]]
    if not all(healthy):
        say("\nThe fused path does not work everywhere. ops=reference trains without it.", "red")
        sys.exit(1)
    say("\nEvery kernel agrees with its reference.", "green")


def _report(topic: str, text: str) -> None:
    say(f"{topic:10}{text}")


def _or_why_not(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except ops.KernelsUnavailableError as error:
        return str(error)


def _describe_cxx() -> str:
    cxx = toolchain.find_cxx()
    version = toolchain.run([*cxx, "--version"]).partition("\n")[0]
    return f"{' '.join(cxx)}: {version}"


def _describe_nvcc() -> str:
    nvcc = toolchain.find_nvcc()
    return f"{nvcc}: {toolchain.nvcc_release(nvcc)}, for torch's CUDA {torch.version.cuda}"


def _describe_cache() -> str:
    root = cache_root()
    size = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
    return f"{root}: {len(list(root.glob('kernels/*/*.so')))} builds, {size / 1e6:.0f} MB in all"


def _check_device(device: torch.device) -> bool:
    say()
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        _report(str(device), f"{torch.cuda.get_device_name(device)}, sm_{major}{minor}")
    else:
        _report(
            "cpu", f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        )
    try:
        with ops.backend("fused"):
            ops.resolve_backend(device)
    except ops.KernelsUnavailableError as error:
        say(f"  {error}", "red")
        return False
    healthy = True
    for dtype in FLOAT_DTYPES:
        for operator, found in check_kernels(device, dtype):
            worst = max(found, key=lambda d: (not d.passes, d.error / d.allowed))
            verdict = "ok" if worst.passes else f"WRONG in {worst.name}"
            errors = f"error {worst.error:.1e} of {worst.allowed:.1e} allowed"
            say(f"  {operator:22}{str(dtype).removeprefix('torch.'):10}{errors}  {verdict}")
            healthy &= worst.passes
    return healthy
