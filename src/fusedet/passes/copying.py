"""Keeping a fused `fx.GraphModule` fused in its copies.

torch rebuilds such a module from its graph, and drops what `fuse` has stored on it. The hooks are
attributes of the instance, where `copy` and `pickle` look too, so its class stays.
"""

import copy
from functools import partial
from typing import Any

from torch import fx

_OWN = ("forward", "__deepcopy__", "__reduce_ex__")


def keep_in_copies(module: fx.GraphModule) -> None:
    vars(module).update(
        __deepcopy__=partial(_deep_copy, module), __reduce_ex__=partial(_reduced, module)
    )


def _deep_copy(module: fx.GraphModule, memo: dict[int, Any]) -> fx.GraphModule:
    twin = type(module).__deepcopy__(module, memo)
    vars(twin).update(copy.deepcopy(_stored_by_fuse(module), memo))
    return twin


def _reduced(module: fx.GraphModule, protocol: int) -> tuple[Any, ...]:
    # They refer back to the module, so they follow it as its state.
    stored, (rebuild, (attributes, *rest)) = _stored_by_fuse(module), module.__reduce__()
    return rebuild, ({k: v for k, v in attributes.items() if k not in stored}, *rest), stored


def _stored_by_fuse(module: fx.GraphModule) -> dict[str, Any]:
    return {k: v for k, v in vars(module).items() if k in _OWN or k.endswith("_folded_with")}
