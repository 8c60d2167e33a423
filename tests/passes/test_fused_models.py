"""A fused model is still the model."""

import builtins
import copy
import inspect
import io
import random
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock

import fusedet
from fusedet import ops, passes
from fusedet.passes import fused_forward
from fusedet.passes.testing import count_ops
from tests.ops.support import kernels_called
from tests.passes.support import CustomForward, assert_same, checked_fuse, maps, reasons


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4), nn.ReLU())
        self.block = BasicBlock(4, 4)
        self.unused = nn.Linear(2, 2)
        self.register_buffer("scale", torch.tensor(2.0), persistent=False)
        self.temperature = 3
        self.double()

    def forward(self, x, mask=None):
        y = F.dropout(self.block(self.stem(x)), 0.3, self.training) * self.scale / self.temperature
        y = y if mask is None else y * mask
        return OrderedDict(y=y.view(y.size(0), -1), extra=y.mean() if self.training else None)

    def describe(self):
        return "mine"


@pytest.fixture
def pair():
    plain = Network()
    return fusedet.fuse(copy.deepcopy(plain)), plain


def kernels_of(model, *inputs):
    with kernels_called() as names:
        model(*(inputs or maps()))
    return names


def test_its_class_attributes_parameters_and_keys_stay():
    model = Network()
    keys, parameters = list(model.state_dict()), list(model.parameters())
    fused = fusedet.fuse(model)
    assert (type(fused), fused.describe(), fused.temperature) == (Network, "mine", 3)
    assert list(fused.state_dict()) == keys
    assert all(a is b for a, b in zip(fused.parameters(), parameters, strict=True))
    assert list(inspect.signature(fused.forward).parameters) == ["x", "mask"]
    assert type(fused(*maps())) is OrderedDict
    assert {"depthwise_forward", "batch_norm_apply"} <= kernels_of(fused)


def test_training_and_evaluation_follow_the_mode():
    assert passes.report(checked_fuse(Network(), maps())).counts["basic_block"] == 1


def test_optional_arguments(pair):
    for mask in (None, torch.rand(4, 3).double(), 0.5):
        assert_same(*pair, maps(), mask=mask)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "temperature", 7),
        lambda m: setattr(m, "block", nn.Identity()),
        lambda m: setattr(m.block, "relu", nn.Tanh()),
        lambda m: setattr(m.block.conv1, "padding_mode", "circular"),
        lambda m: m.block.bn2.eval(),
        lambda m: m.block.conv1.requires_grad_(False),
        lambda m: m.block.bn1.register_forward_hook(lambda _, x, y: y - 1),
        lambda m: m.block.register_forward_pre_hook(lambda _, x: x[0] * 2),
        lambda m: m.block.conv2.register_full_backward_hook(lambda _, dx, dy: (dx[0] * 2,)),
        lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}, assign=True),
        lambda m: m.float().double(),
        fusedet.fuse,
    ],
)
def test_changes_after_fusing_take_effect(pair, change):
    assert_same(*pair, maps())
    for model in pair:
        change(model)
    assert_same(*pair, maps())
    assert "batch_norm_apply" in kernels_of(pair[0])


def test_an_attribute_that_changes_at_every_step_is_not_traced_for_ever(pair, monkeypatch):
    traced, run_passes = [], fused_forward.run_passes
    monkeypatch.setattr(
        fused_forward, "run_passes", lambda m, *a: traced.append(m) or run_passes(m, *a)
    )
    for step in range(1, 13):
        pair[0].temperature = pair[1].temperature = step
        assert_same(*pair, maps())
    assert traced.count(pair[0]) == 8
    assert "batch_norm_apply" in kernels_of(pair[0])


def test_a_hook_sees_what_it_saw_and_is_reported(pair):
    seen = []
    for model in pair:
        model.block.conv1.register_forward_hook(lambda _, x, y: seen.append(y))
    assert_same(*pair, maps())
    torch.testing.assert_close(*seen)
    assert passes.report(pair[0]).left == [("block.conv1", "conv2d", "it has hooks")]


def test_a_global_hook_sees_every_module(pair):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, x, y: seen.append(type(m))):
        for model in pair:
            model(*maps())
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter, self.norm = nn.Parameter(torch.randn(4, 4, 3, 3)), nn.BatchNorm2d(4)
        self.double()

    def forward(self, x):
        return self.norm(F.conv2d(x, self.filter)).relu()


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_fused_and_has_weights_of_its_own(pair, copied):
    fused, plain = pair
    assert_same(fused, plain, maps())
    twin = copied(fused)
    nn.init.zeros_(fused.block.conv1.weight)
    assert_same(twin, plain, maps())
    assert "batch_norm_apply" in kernels_of(twin)


@pytest.mark.parametrize("copied", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_a_copy_keeps_the_fusions_of_its_root(copied, inference, traced):
    plain = Functional().eval()
    root = torch.fx.symbolic_trace(copy.deepcopy(plain)) if traced else copy.deepcopy(plain)
    fused = fusedet.fuse(root, inference)
    twin = copied(copied(fused))
    assert count_ops(twin) == count_ops(fused) != count_ops(plain)
    assert kernels_of(twin) == kernels_of(fused) != set()
    nn.init.zeros_(fused.filter)
    assert_same(twin, plain, maps(), backward=False)


def test_the_switch_still_chooses(pair):
    with ops.backend("reference"):
        assert_same(*pair, maps())
        assert kernels_of(pair[0]) == set()


@pytest.mark.parametrize("cast", [True, False])
def test_bfloat16_gives_the_same_dtypes(pair, cast):
    x = maps()[0].to(torch.float32 if cast else torch.bfloat16)
    for models in (pair, [model.block for model in pair]):
        with torch.autocast("cpu", enabled=cast):
            ours, theirs = (model.to(x.dtype).eval()(x) for model in models)
        torch.testing.assert_close(ours, theirs, rtol=2**-5, atol=2**-5)


@pytest.mark.slow
def test_it_compiles_whole_with_the_kernels_and_follows_the_mode(pair):
    graphs = []

    def backend(graph, inputs):
        graphs.append("".join(m.code for m in graph.modules() if hasattr(m, "code")))
        return graph

    fused, plain = pair
    whole = torch.__version__ >= "2.14"  # 2.11 cannot trace a walk over a module's attributes.
    fused.compile(backend=backend, fullgraph=whole)
    for training, temperature in ((True, 3), (False, 3), (False, 5)):
        fused.temperature = plain.temperature = temperature
        assert_same(fused.train(training), plain.train(training), maps())
    with_kernels = ["fusedet.batch_norm_apply" in code for code in graphs]
    assert with_kernels == [True] * 3 if whole else sum(with_kernels) >= 3


def test_ddp(pair, tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        wrapped = [
            nn.parallel.DistributedDataParallel(m, find_unused_parameters=True) for m in pair
        ]
        for _ in range(2):
            assert_same(*wrapped, maps())
        assert "batch_norm_apply" in kernels_of(wrapped[0])
    finally:
        dist.destroy_process_group()


def test_another_thread_runs_its_modules_while_one_is_traced():
    results, other = [], nn.Linear(2, 2)

    def forward(m, x):
        thread = threading.Thread(target=lambda: results.append(other(torch.ones(2))))
        thread.start()
        thread.join()
        return m.norm(x)

    fusedet.fuse(CustomForward(forward))(*maps())
    torch.testing.assert_close(results, [other(torch.ones(2))])


@pytest.mark.parametrize("source", [random.random, np.random.rand, lambda: torch.rand(1).item()])
def test_another_threads_numbers_and_builtins_are_left_alone_while_one_is_traced(source):
    def draw():
        drawn.append(source())
        seen.append(builtins.isinstance)

    def forward(m, x):
        thread = threading.Thread(target=draw)
        thread.start()
        thread.join()
        return m.norm(x).relu()

    drawn, seen, fused = [], [], fusedet.fuse(CustomForward(forward))
    fused(*maps())
    draw()
    assert len(set(drawn)) == len(drawn) > 1
    assert set(seen) == {isinstance}


def counts_its_calls(m, x):
    m.calls += 1
    return m.inner(x) * m.calls


def keeps_a_history(m, x):
    m.history.append(1)
    return m.inner(x) * len(m.history)


def stops_gradients(m, x):
    with torch.no_grad():
        y = m.conv(x)
    return m.inner(x) + y


def fills_a_new_tensor(m, x):
    return m.inner(x) + torch.zeros(1, dtype=torch.float64).add_(x.sum())


def freezes_for_a_moment(m, x):
    training = m.norm.training
    m.norm.eval()
    y = m.norm(x)
    m.norm.train(training)
    return m.inner(y)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, dy: -dy)


@dataclass
class Squashed:
    y: torch.Tensor

    def __post_init__(self):
        self.y = self.y.sigmoid()


def forgives(m, x):
    try:
        return m.inner(x) * (2 if isinstance(x, torch.Tensor) else 1)
    except Exception:
        return x


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: m.inner(x) if x.sum() > 0 else -m.inner(x), "branches"),
        (lambda m, x: m.inner(torch.stack([image * 2 for image in x])), "loops"),
        (lambda m, x: m.inner(x) * (2 if torch.is_tensor(x) else 1), "type"),
        (lambda m, x: m.inner(x) * (1 if hasattr(x, "keys") else 2), "asks a value for 'keys'"),
        (lambda m, x: m.inner(x) * torch.rand(1).item(), "random"),
        (lambda m, x: m.inner(x) * (random.random() < 2), "random"),
        (lambda m, x: m.inner(x) * (np.random.rand() < 2), "random"),
        (lambda m, x, draws=(np.random.uniform,): m.inner(x) * draws[0](1, 1), "random"),
        (lambda m, x: m.inner(x) * (1 if isinstance(x, Sequence) else 2), "type"),
        (counts_its_calls, "changes its own attributes"),
        (keeps_a_history, "changes its own attributes"),
        (stops_gradients, "switches gradients"),
        (fills_a_new_tensor, "makes a tensor"),
        (forgives, "type"),
        (freezes_for_a_moment, "changes its own attributes"),
        (lambda m, x, reverse=Reversed.apply: reverse(m.inner(x)), "a backward of its own"),
        (
            lambda m, x: checkpoint(m.inner, x, use_reentrant=False, early_stop=False),
            "checkpointing",
        ),
        (lambda m, x: m.inner(x) * m.generator.uniform(), "reads self.generator"),
    ],
)
def test_a_forward_that_a_graph_would_falsify_runs_as_written_around_fused_parts(forward, reason):
    model = CustomForward(
        forward, inner=BasicBlock(4, 4), calls=0, history=[], generator=np.random.default_rng(0)
    )
    fused = checked_fuse(model, maps())
    report = passes.report(fused)
    assert reason in reasons(fused)[0]
    assert ("inner.conv1", "basic_block", None) in report.fused
    assert "batch_norm_apply" in kernels_of(fused)


def test_a_result_that_processes_its_fields_does_so_once():
    plain, (x,) = CustomForward(lambda m, x: Squashed(m.norm(x))), maps()
    torch.testing.assert_close(fusedet.fuse(copy.deepcopy(plain))(x).y, plain(x).y)


def test_a_property_is_read_at_every_call():
    clock = [1]

    class Scheduled(CustomForward):
        epoch = property(lambda _: clock[0])

    plain = Scheduled(lambda m, x: m.norm(x) * m.epoch)
    fused = checked_fuse(plain, maps())
    clock[0] = 2
    assert_same(fused, plain, maps(), backward=False)


def test_a_graph_from_a_call_without_gradients_does_not_serve_one_with():
    plain = CustomForward(stops_gradients, inner=BasicBlock(4, 4))
    fused, inputs = fusedet.fuse(copy.deepcopy(plain)), maps()
    with torch.no_grad():
        assert_same(fused, plain, inputs, backward=False)
    assert_same(fused, plain, inputs)


def test_a_dtype_that_is_read_from_the_parameters_follows_them():
    plain = CustomForward(lambda m, x: m.norm(m.conv(x.to(next(m.parameters()).dtype))))
    assert checked_fuse(plain, maps()).float()(*maps()).dtype == torch.float32


@pytest.mark.filterwarnings("ignore:.*jit.trace")
def test_it_exports_and_traces():
    plain, (x,) = BasicBlock(4, 4).double().eval(), maps()
    fused = fusedet.fuse(copy.deepcopy(plain))
    for program in (torch.export.export(fused, (x,)).module(), torch.jit.trace(fused, x)):
        torch.testing.assert_close(program(x), plain(x))


def test_numbers_keep_their_values_under_augmented_assignment():
    def forward(m, x):
        rows = more = x.size(2)
        more += 1
        return m.norm(x) * rows / more

    assert reasons(checked_fuse(CustomForward(forward), maps())) == []


def test_the_report_reads_well():
    model = CustomForward(lambda m, x: m.inner(x) if x.sum() else x, inner=BasicBlock(4, 4))
    assert str(passes.report(fusedet.fuse(model))).splitlines() == [
        "Fused: 1 conv2d, 1 batch_norm_act, 1 basic_block",
        "  conv         conv2d",
        "  norm         batch_norm_act",
        "  inner.conv1  basic_block",
        "Left as it is:",
        "  (model)      its forward: it branches on a tensor or its shape",
    ]


def test_it_takes_only_modules():
    with pytest.raises(TypeError, match=r"nn\.Module, got function"):
        fusedet.fuse(lambda x: x)
