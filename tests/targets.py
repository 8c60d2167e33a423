"""Where the kernels can run: each parity test takes a `target` and runs on all of them."""

import dataclasses
import functools
import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusedet.ops import tensors
from fusedet.ops._extension import builder
from fusedet.ops.schemas import OPERATORS

SCHEMAS = {
    name: schema for operator in OPERATORS.values() for name, schema in operator.schemas.items()
}
CPU_SOURCES = sorted(builder.SOURCES.glob("cpu/*.cpp"))
STANDIN = Path(__file__).parent / "standin"
# Other builds of the kernels, which register under their own names: sources and flags.
BUILDS = {
    "standin": (
        sorted(builder.SOURCES.glob("cuda/*.cu")),
        [
            *("-O1", "-xc++", f"-I{STANDIN}", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"),
            *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
        ],
    ),
    # Registers of 16 bytes and no intrinsics, as on NEON.
    "baseline": (CPU_SOURCES, ["-O2"]),
    "avx2": (CPU_SOURCES, ["-O2", "-mavx2", "-mfma"]),
    # The 16-bit instructions of CPUs without AMX: 512-bit vpmaddwd, then vpdpwssd and vdpbf16ps.
    "avx512": (CPU_SOURCES, ["-O2", "-march=skylake-avx512"]),
    "avx512_bf16": (CPU_SOURCES, ["-O2", "-march=cooperlake"]),
}
# The stand-in's multiprocessors, and whether its blocks and threads run from the last to the first.
# 19 are few enough that kernels loop over small tensors, and enough that a reduction has more
# blocks than a warp has lanes.
STANDINS = {"standin": (19, False), "standin-reversed": (19, True), "standin-132": (132, False)}
NEEDS_GPU = pytest.mark.gpu


def _where_it_runs(build, capability):
    lacking = not torch.cpu.get_capabilities().get(capability)
    skip = pytest.mark.skipif(lacking, reason=f"needs a CPU with {capability}")
    return pytest.param(build, marks=[pytest.mark.slow, skip])


TARGETS = [
    "cpu",
    "standin",
    pytest.param("cuda", marks=NEEDS_GPU),
    pytest.param("baseline", marks=pytest.mark.slow),
    _where_it_runs("avx2", "avx2"),
    pytest.param("standin-reversed", marks=pytest.mark.slow),
    pytest.param("standin-132", marks=pytest.mark.slow),
]
CPU_TARGETS = [TARGETS[0], *TARGETS[3:5]]
CORE_TARGETS = [
    *CPU_TARGETS,
    _where_it_runs("avx512", "avx512_bw"),
    _where_it_runs("avx512_bf16", "avx512_bf16"),
]
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


@dataclasses.dataclass(frozen=True)
class Target:
    name: str

    @property
    def device(self):
        return torch.device("cuda" if self.name == "cuda" else "cpu")

    @contextmanager
    def active(self):
        """While this lasts, the fused path runs on the target's kernels."""
        with ExitStack() as stack:
            if (build := self.name.partition("-")[0]) in BUILDS:
                stack.enter_context(_Redirect(_operators_of(build)))
            if self.name in STANDINS:
                count, reverse = STANDINS[self.name]
                settings = {
                    "STANDIN_MULTIPROCESSORS": f"{count}",
                    "STANDIN_REVERSED": f"{reverse:d}",
                }
                stack.enter_context(mock.patch.dict(os.environ, settings))
                stack.enter_context(
                    mock.patch.object(tensors, "kernel_family", return_value="cuda")
                )
            yield


@functools.cache
def library_of(build):
    sources, flags = BUILDS[build]
    # The stand-in's headers are not among the sources that the cache is keyed on.
    headers = "".join(path.read_text() for path in sorted(STANDIN.glob("*.h")))
    recipe = builder.host_recipe(build, sources, flags, f"-DFUSEDET_NAMESPACE=fusedet_{build}")
    return builder.build(dataclasses.replace(recipe, identity=recipe.identity + headers))


@functools.cache
def _operators_of(build):
    for name, schema in SCHEMAS.items():
        torch.library.define(f"fusedet_{build}::{name}", schema)
    builder.load_library(library_of(build))
    return getattr(torch.ops, f"fusedet_{build}")


class _Redirect(TorchDispatchMode):
    def __init__(self, operators):
        super().__init__()
        self.operators = operators

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fusedet":
            func = getattr(self.operators, func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))
