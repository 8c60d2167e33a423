"""`fusedet doctor`: check the toolchain, and each kernel against its reference."""

import argparse
import platform
import sys
from collections.abc import Callable, Sequence
from importlib import metadata

import torch

from fusedet import gpus, ops
from fusedet.cache import cache_root
from fusedet.ops import switch
from fusedet.ops._extension import builder, toolchain, verdicts
from fusedet.reports.console import say
from fusedet.selftest.runner import check_operator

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
    if (count := torch.cuda.device_count()) == 0:
        _report("CUDA", "torch sees no GPU")
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(count))]
    healthy = [_check_device(device) for device in devices]
    if not all(healthy):
        say(
            "\nThe fused backend does not work everywhere. ops=auto trains without what fails.",
            "red",
        )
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
    if device.type == "cpu":
        threads = torch.get_num_threads()
        _report("cpu", f"{torch.backends.cpu.get_cpu_capability()}, {threads} threads")
    else:
        _report(str(device), "unusable" if gpus.driver_problem() else gpus.describe(device.index))
    try:
        found = _verdicts(device)
    except ops.KernelsUnavailableError as error:
        say(f"  {error}", "red")
        return False
    for operator, (problem, errors) in found.items():
        for dtype, (worst, allowed) in errors.items():
            verdict = "ok" if worst <= allowed else "WRONG"
            say(f"  {operator:22}{dtype:10}error {worst:.1e} of {allowed:.1e} allowed  {verdict}")
        if problem:
            say(f"  {operator} {problem}.", "red")
    return not any(problem for problem, _ in found.values())


def _verdicts(device: torch.device) -> dict[str, verdicts.Verdict]:
    """Check every operator on `device`. On a GPU, this renews the verdicts cached for runs."""
    if device.type in switch.CHECKED_DEVICES:
        return verdicts.verdicts_for(builder.build(builder.recipe_for(device)), device, renew=True)
    with ops.backend("fused"):
        ops.resolve_backend(device)
    return {operator: check_operator(operator, device) for operator in verdicts.OPERATORS}
