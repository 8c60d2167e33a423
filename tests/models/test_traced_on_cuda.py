"""Each zoo entry's step as a GPU would run it, on tensors that have a device and no values.

That takes the branches for CUDA, with its autocast's rules, and refuses a tensor that is left on
the host or a value that the host would have to wait for.
"""

import json
import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fusedet import ops
from fusedet.detection import Targets
from fusedet.ops import switch
from fusedet.training.capture import with_total
from fusedet.training.task import TASKS
from tests.models.test_zoo import ENTRIES, SIZE, model_of
from tests.ops.support import kernels_called
from tests.ops.test_raw_operators import ONE_DEVICE_ONLY
from tests.programs import run


def on_fake_gpu(model):
    def twin(tensor):
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake

    state = model.state_dict(keep_vars=True)
    model.load_state_dict({name: twin(tensor) for name, tensor in state.items()}, assign=True)
    return model


@torch.no_grad()
def backward_by_hand(loss):
    """The leaves that get a gradient. Autograd's engine would ask the driver for its streams."""
    waiting, reached = {loss.grad_fn: {0: torch.ones_like(loss)}}, []
    while waiting:
        node = max(waiting, key=lambda node: node._sequence_nr())
        given = waiting.pop(node)
        if hasattr(node, "variable"):
            reached.append(node.variable)
            continue
        upstream = [given.get(index) for index in range(len(node._input_metadata))]
        grads = node.apply(*upstream) if hasattr(node, "apply") else node(*upstream)
        grads = grads if isinstance(grads, tuple) else (grads,)
        # A function in Python also answers for its arguments that are no tensors.
        wanted = getattr(node, "needs_input_grad", None)
        edges = [edge for edge in node.next_functions if wanted is None or edge[0] is not None]
        grads = grads if wanted is None else [g for g, w in zip(grads, wanted, strict=True) if w]
        for grad, (following, slot) in zip(grads, edges, strict=True):
            if grad is not None and following is not None:
                expected = following._input_metadata[slot]
                assert grad.device == loss.device
                grad = grad.sum_to_size(expected.shape).to(expected.dtype)
                slots = waiting.setdefault(following, {})
                slots[slot] = slots[slot] + grad if slot in slots else grad
    return reached


def trace(entry, path, dtype):
    model = model_of(f"model={entry}", factor=4)
    with FakeTensorMode(), ops.backend(path), kernels_called() as called:
        model = on_fake_gpu(model)
        images = torch.empty(2, 3, *SIZE, device="cuda", memory_format=torch.channels_last)
        labels = torch.empty(2, 5, dtype=torch.int64, device="cuda")
        # Not torch.autocast, which turns itself off where it finds no GPU.
        torch.set_autocast_dtype("cuda", getattr(torch, dtype))
        torch.set_autocast_enabled("cuda", True)
        targets = Targets(images.new_empty(2, 5, 4), labels)
        losses = with_total(TASKS[model.task].compute_losses(model, images, targets))
        with torch.no_grad():
            outputs = model.eval()(images)
        torch.set_autocast_enabled("cuda", False)
        torch.clear_autocast_cache()
        reached = {id(leaf) for leaf in backward_by_hand(losses["total"])}
    return {
        "kernels": sorted(called),
        "losses": sorted({f"{loss.dtype} on {loss.device}" for loss in losses.values()}),
        "outputs": str((outputs if torch.is_tensor(outputs) else outputs.logits).dtype),
        "without gradient": [n for n, p in model.named_parameters() if id(p) not in reached],
    }


@pytest.mark.parametrize(
    ("path", "dtype", "entries"),
    [
        ("fused", "bfloat16", ["ssd_resnet_plus"]),
        pytest.param("fused", "bfloat16", ENTRIES, marks=pytest.mark.slow),
        pytest.param("fused", "float16", ENTRIES, marks=pytest.mark.slow),
        pytest.param("reference", "bfloat16", ENTRIES, marks=pytest.mark.slow),
    ],
)
def test_a_step_of_every_entry_under_autocast(path, dtype, entries):
    # In a process of its own, since fake tensors leave torch believing in a GPU.
    traces = json.loads(run(sys.executable, "-m", __name__, path, dtype, *entries).stdout)
    for entry in entries:
        found = traces[entry]
        assert found["losses"] == ["torch.float32 on cuda:0"], entry
        assert (found["outputs"], found["without gradient"]) == (f"torch.{dtype}", []), entry
        # ConvNeXt's stem of patches has no use for space-to-depth.
        typical = "depthwise_forward" if entry == "ssd_resnet_max" else "space_to_depth"
        assert (typical in found["kernels"]) == (path == "fused"), entry
        assert "cpu" not in map(ONE_DEVICE_ONLY.get, found["kernels"]), entry
    assert ("task_aligned_grad" in traces["ssd_resnet_plus"]["kernels"]) == (path == "fused")


if __name__ == "__main__":
    switch._failures["cuda:0"] = None  # Shape rules stand in for the kernels.
    print(json.dumps({entry: trace(entry, *sys.argv[1:3]) for entry in sys.argv[3:]}))
