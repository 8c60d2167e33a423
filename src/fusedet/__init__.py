"""Train SSD object detectors on fused C++/CUDA kernels. docs/api.md lists the stable names."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusedet.api import evaluate, export, train
    from fusedet.deploy import load
    from fusedet.passes import fuse

__version__ = "0.7.0"
__all__ = ["evaluate", "export", "fuse", "load", "train"]

_HOMES = {"fuse": "passes", "load": "deploy", "train": "api", "evaluate": "api", "export": "api"}


def __getattr__(name: str) -> Any:
    # On demand, so that `fusedet --help` does not wait for torch.
    if name in ("errors", "nn", "ops", "passes"):
        return importlib.import_module(f"fusedet.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"fusedet.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fusedet' has no attribute {name!r}")
