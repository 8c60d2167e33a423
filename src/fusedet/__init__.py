"""Train SSD object detectors on fused C++/CUDA kernels."""

import importlib
from types import ModuleType

__version__ = "0.1.0"


def __getattr__(name: str) -> ModuleType:
    # On demand, so that `fusedet --help` does not wait for torch.
    if name in ("nn", "ops"):
        return importlib.import_module(f"fusedet.{name}")
    raise AttributeError(f"module 'fusedet' has no attribute {name!r}")
