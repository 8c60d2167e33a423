"""Train SSD object detectors on fused C++/CUDA kernels."""

import importlib
from typing import Any

__version__ = "0.1.0"

_FUNCTIONS = {"fuse": "fusedet.passes", "load": "fusedet.deploy"}


def __getattr__(name: str) -> Any:
    # On demand, so that `fusedet --help` does not wait for torch.
    if name in ("nn", "ops", "passes"):
        return importlib.import_module(f"fusedet.{name}")
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(_FUNCTIONS[name]), name)
    raise AttributeError(f"module 'fusedet' has no attribute {name!r}")
