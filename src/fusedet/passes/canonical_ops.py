"""What a node computes, in one form whether it calls a module, a function or a method."""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn

from fusedet.passes.tracing import augmented_assignment, why_opaque


class Op(NamedTuple):
    """A node's operation in canonical form: its kind and its arguments."""

    kind: str
    args: dict[str, Any]
    """The arguments by name, including defaults and a module's settings."""
    module: nn.Module | None = None
    in_place: bool = False

    @property
    def x(self) -> Any:
        return self.args["input"]


_POOL = {"kernel_size": None, "stride": None, "padding": 0}
# The arguments after `input`, in order.
_SIGNATURES: dict[str, dict[str, Any]] = {
    "conv2d": {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1},
    "batch_norm": dict.fromkeys(("running_mean", "running_var", "weight", "bias"))
    | {"training": False, "momentum": 0.1, "eps": 1e-5},
    "relu": {"inplace": False},
    "relu6": {"inplace": False},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0, "inplace": False},
    "add": {"other": None, "alpha": 1},
    "max_pool": _POOL | {"dilation": 1, "ceil_mode": False, "return_indices": False},
    "avg_pool": _POOL | {"ceil_mode": False, "count_include_pad": True, "divisor_override": None},
    "adaptive_max_pool": {"output_size": None, "return_indices": False},
    "adaptive_avg_pool": {"output_size": None},
    "flatten": {"start_dim": 0, "end_dim": -1},
    "concat": {"dim": 0},
    "dropout": {"p": 0.5, "training": True, "inplace": False},
    "identity": {},
    "linear": {"weight": None, "bias": None},
    "matmul": {"other": None},
}
_LAYERS: dict[type[nn.Module], str] = {
    nn.Conv2d: "conv2d",
    nn.BatchNorm2d: "batch_norm",
    nn.BatchNorm1d: "batch_norm",
    nn.BatchNorm3d: "batch_norm",
    nn.ReLU: "relu",
    nn.Hardtanh: "hardtanh",
    nn.MaxPool2d: "max_pool",
    nn.AvgPool2d: "avg_pool",
    nn.AdaptiveMaxPool2d: "adaptive_max_pool",
    nn.AdaptiveAvgPool2d: "adaptive_avg_pool",
    nn.Flatten: "flatten",
    nn.Identity: "identity",
    nn.Linear: "linear",
} | dict.fromkeys((nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d), "dropout")
# Functions, and the names of methods.
_CALLS: dict[str, tuple[Any, ...]] = {
    "conv2d": (F.conv2d,),
    "batch_norm": (F.batch_norm,),
    "relu": (F.relu, F.relu_, torch.relu, "relu", "relu_"),
    "relu6": (F.relu6,),
    "hardtanh": (F.hardtanh, F.hardtanh_),
    "add": (operator.add, torch.add, "add", "add_"),
    "max_pool": (F.max_pool2d, torch.max_pool2d),
    "avg_pool": (F.avg_pool2d,),
    "adaptive_max_pool": (F.adaptive_max_pool2d,),
    "adaptive_avg_pool": (F.adaptive_avg_pool2d,),
    "flatten": (torch.flatten, "flatten"),
    "concat": (torch.cat, torch.concat),
    "dropout": (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d),
    "linear": (F.linear,),
    "matmul": (operator.matmul, torch.matmul, torch.mm, "matmul", "mm"),
}
_KIND_OF_CALL = {target: kind for kind, targets in _CALLS.items() for target in targets}
_UNKNOWN = Op("", {})


def layer_kind(module: nn.Module) -> str | None:
    """The op kind of a known torch layer, or of a subclass that keeps its forward. Else None."""
    for layer, kind in _LAYERS.items():
        if isinstance(module, layer) and all(
            getattr(type(module), method, None) is getattr(layer, method, None)
            for method in ("forward", "_conv_forward", "__call__")
        ):
            return kind
    return None


def why_not_fusable(module: nn.Module) -> str | None:
    """Why no pass may replace a call of this module, or None."""
    if nn.utils.parametrize.is_parametrized(module):
        return "its weights are parametrized"
    return why_opaque(module)


def name_of(node: fx.Node) -> str:
    """The name of the function or method that the node calls."""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def op_of(node: Any, root: nn.Module) -> Op:
    """Describe a node as an `Op`. The kind is "" if no pass knows it or may fuse it."""
    if not isinstance(node, fx.Node):
        return _UNKNOWN
    module, args, in_place = None, node.args, False
    if node.op == "call_module":
        module = root.get_submodule(str(node.target))
        kind = None if why_not_fusable(module) else layer_kind(module)
    elif node.target is augmented_assignment:
        kind, args, in_place = "add" if args[0] == "add" else None, args[1:], True
    elif node.op in ("call_function", "call_method"):
        kind, in_place = _KIND_OF_CALL.get(node.target), name_of(node).endswith("_")
    else:
        return _UNKNOWN
    if kind is None:
        return _UNKNOWN
    defaults = {"input": None} | _SIGNATURES[kind]
    if len(args) > len(defaults) or not node.kwargs.keys() <= defaults.keys():
        return _UNKNOWN
    bound = defaults | dict(zip(defaults, args, strict=False)) | dict(node.kwargs)
    if module is not None:
        bound |= {
            name: getattr(module, name) for name in _SIGNATURES[kind] if hasattr(module, name)
        }
    if kind == "hardtanh" and (bound["min_val"], bound["max_val"]) == (0, 6):
        kind = "relu6"
    if kind == "add" and bound["alpha"] != 1:
        return _UNKNOWN
    return Op(kind, bound, module, in_place or bound.get("inplace", False) is not False)
