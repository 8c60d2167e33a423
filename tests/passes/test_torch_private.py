"""What tracing assumes of torch's private names. Run these before raising its bound."""

import pytest
import torch
from torch import fx, nn
from torch.autograd.graph import saved_tensors_hooks

from fusedet.nn.chained import has_global_hooks, has_hooks
from fusedet.passes import torch_private

KINDS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_hook_is_seen(kind, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    layer = nn.ReLU()
    assert not has_hooks(layer)
    assert not has_global_hooks()
    with getattr(layer, f"register_{kind}")(print):
        assert has_hooks(layer)
    with getattr(nn.modules.module, f"register_module_{kind}")(print):
        assert has_global_hooks()


def test_a_modules_insides():
    norm = nn.BatchNorm2d(2)
    norm.child = nn.ReLU()
    assert [next(iter(s)) for s in torch_private.slots(norm)] == ["weight", "running_mean", "child"]
    with pytest.raises(ValueError, match="expected 4D"):
        torch_private.check_dimensions(norm, torch.ones(2, 2))
    assert getattr(norm, torch_private.COMPILED_CALL) is None
    norm.compile(backend="eager")
    assert getattr(norm, torch_private.COMPILED_CALL) is not None


def test_writes_and_saved_tensor_hooks_are_seen():
    x = torch.ones(2)
    before = torch_private.write_count(x), torch_private.saved_tensor_hooks()
    with saved_tensors_hooks(print, print):
        assert torch_private.saved_tensor_hooks() != before[1]
    assert torch_private.write_count(x.add_(1)) > before[0]


def test_nodes_and_operators():
    node = fx.Graph().placeholder("x")
    assert not torch_private.is_erased(node)
    node.graph.erase_node(node)
    assert torch_private.is_erased(node)
    targets = (torch.ops.aten.add, torch.ops.aten.add.Tensor, torch.add)
    assert [*map(torch_private.is_operator, targets)] == [True, True, False]


def test_functions_and_random_operators_call_back_only_within_their_blocks():
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)

    seen = []
    with torch_private.on_function_applied(seen.append):
        Same.apply(torch.ones(1))
    with torch_private.OnRandomOperator(lambda: seen.append("drawn")):
        torch.ones(2).normal_().sum()
    Same.apply(torch.rand(1))
    assert seen == [Same, "drawn"]
