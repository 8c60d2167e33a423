"""Building the extension from its sources, once for each compiler and architecture."""

import hashlib
import logging
import os
import platform
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from fusedet import gpus
from fusedet.cache import cache_root, cached_folder
from fusedet.ops._extension import toolchain
from fusedet.ops._extension.toolchain import KernelsUnavailableError

log = logging.getLogger(__name__)

SOURCES = Path(__file__).resolve().parents[2] / "csrc"
TORCH = Path(torch.__file__).parent
LIBRARY_FILE = "fusedet.so"

_CXX_FLAGS = ("-std=c++20", "-fPIC", "-fvisibility=hidden", "-w")
# The stable ABI of torch 2.11: one build loads on that release and every later one.
_BINDING_FLAGS = ("-O1", "-DTORCH_TARGET_VERSION=0x020b000000000000", f"-I{TORCH / 'include'}")


@dataclass(frozen=True)
class Recipe:
    """The compile and link commands of one shared library."""

    name: str
    compile_commands: dict[Path, list[str]]
    """Each source's command, without its input and output."""
    linker: list[str]
    libraries: list[str]
    identity: str
    """The rest of the cache key: the compilers' versions and the CPU's features."""

    @property
    def cache_name(self) -> str:
        commands = repr((self.compile_commands, self.linker, self.libraries))
        for install_folder in (SOURCES, TORCH):  # Virtual environments then share builds.
            commands = commands.replace(str(install_folder), "")
        digest = hashlib.sha256((commands + self.identity).encode())
        for source in sorted(SOURCES.glob("*/*")):
            digest.update(source.name.encode() + source.read_bytes())
        return f"kernels/{self.name}-{digest.hexdigest()[:16]}"


def bindings(kernels: Sequence[Path], *flags: str) -> dict[Path, list[str]]:
    """The compile command for the kernels' bindings, as one unit so that torch is parsed once."""
    command = [*toolchain.find_cxx(), *_CXX_FLAGS, f"-I{SOURCES}", *_BINDING_FLAGS, *flags]
    for kernel in kernels:
        if (binding := SOURCES / "bindings" / f"{kernel.stem}.cpp").is_file():
            command += ["-include", str(binding)]
    return {SOURCES / "bindings" / "parallel.cpp": command}


def host_recipe(
    name: str, kernels: Sequence[Path], kernel_flags: Sequence[str], *binding_flags: str
) -> Recipe:
    """The recipe of a library that needs only the C++ compiler, not nvcc."""
    cxx = toolchain.find_cxx()
    command = [*cxx, *_CXX_FLAGS, f"-I{SOURCES}", *kernel_flags]
    return Recipe(
        name,
        dict.fromkeys(kernels, command) | bindings(kernels, *binding_flags),
        linker=[*cxx, "-shared"],
        libraries=[f"-L{TORCH / 'lib'}", "-ltorch_cpu"],
        identity=sys.platform + toolchain.predefined_macros(command),
    )


def cpu_recipe() -> Recipe:
    x86 = platform.machine() == "x86_64"
    native = ["-march=native", "-mprefer-vector-width=512"] if x86 else ["-mcpu=native"]
    flags = ["-O2", "-ftree-vectorize", *native]  # -O3 takes far longer, for no faster code.
    return host_recipe("cpu", sorted(SOURCES.glob("cpu/*.cpp")), flags)


def cuda_recipe(capabilities: Sequence[tuple[int, int]]) -> Recipe:
    """The recipe of the CUDA library for GPUs of these compute capabilities."""
    cxx, nvcc = toolchain.find_cxx(), toolchain.find_nvcc(capabilities)
    targets = [f"{major}{minor}" for major, minor in sorted(set(capabilities))]
    driver = toolchain.nvcc_command(nvcc, capabilities)
    command = [*driver, "-std=c++20", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", f"-I{SOURCES}"]
    kernels = sorted(SOURCES.glob("cuda/*.cu"))
    return Recipe(
        "cuda-sm" + "-".join(targets),
        dict.fromkeys(kernels, command) | bindings(kernels, "-DFUSEDET_CUDA", "-DUSE_CUDA"),
        linker=[*driver, "-shared"],
        libraries=[f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-ltorch_cuda"],
        identity=toolchain.nvcc_release(nvcc) + toolchain.predefined_macros(cxx),
    )


def recipe_for(device: torch.device) -> Recipe:
    """The recipe of `device`'s kernels. One library serves all the GPUs that nvcc supports."""
    if device.type == "cpu":
        return cpu_recipe()
    if device.type != "cuda":
        raise KernelsUnavailableError(
            "They exist for the CPU and for CUDA. Use one of those devices."
        )
    if (problem := gpus.gpu_problem(device.index or 0)) is not None:
        raise KernelsUnavailableError(problem)
    present = {torch.cuda.get_device_capability(index) for index in gpus.usable_gpus()}
    nvcc = toolchain.find_nvcc(present)
    known = present & toolchain.known_capabilities(nvcc)
    if torch.cuda.get_device_capability(device) not in known:
        raise KernelsUnavailableError(
            f"{nvcc} cannot compile for the {gpus.describe(device.index or 0)}. "
            + toolchain.NVCC_CURE
        )
    return cuda_recipe(sorted(known))


def build(recipe: Recipe) -> Path:
    """Return the path of the recipe's library, compiling it unless it is cached."""
    try:
        return cached_folder(recipe.cache_name, lambda to: _compile(recipe, to)) / LIBRARY_FILE
    except OSError as error:
        raise KernelsUnavailableError(
            f"The cache {cache_root()} cannot be written: {error}. "
            "Set FUSEDET_CACHE to a writable folder."
        ) from error


def load(recipe: Recipe) -> Path:
    """Build the library if needed, and register its kernels with torch."""
    library = build(recipe)
    load_library(library)
    return library


def load_library(library: Path) -> None:
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise KernelsUnavailableError(
            f"{library} cannot be loaded: {error.__cause__ or error}. "
            f"Delete {library.parent} to build it again."
        ) from error


def _compile(recipe: Recipe, folder: Path) -> None:
    # A warning, so that a program that set up no logging still explains the wait.
    log.warning("Building the fused kernels (%s). This happens once.", recipe.name)
    started = time.monotonic()

    def compile_source(source: Path) -> Path:
        target = folder / f"{source.parent.name}_{source.stem}.o"
        toolchain.run([*recipe.compile_commands[source], "-c", source, "-o", target])
        return target

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        objects = list(pool.map(compile_source, recipe.compile_commands))
    toolchain.run([*recipe.linker, *objects, *recipe.libraries, "-o", folder / LIBRARY_FILE])
    for target in objects:
        target.unlink()
    log.info("Built them in %.0f s.", time.monotonic() - started)
