import pytest
import torch

from fusedet import nn, ops
from fusedet.errors import is_out_of_memory
from fusedet.ops.schemas import kernels
from tests.data.test_render import random_sources
from tests.ops.support import arranged, randn
from tests.programs import run_python
from tests.targets import NEEDS_GPU, SCHEMAS, Target

ONE_DEVICE_ONLY = {"space_to_depth": "cuda"} | {
    name: "cpu"
    for name in SCHEMAS
    if name.startswith(("winograd", "im2col", "implicit", "planewise", "inverted", "layer_norm"))
}
# The arguments that set a size, which no other has to agree with.
ANY_SIZE = {("render", 5), ("space_to_depth", 1)}


def sample_arguments(device):
    ops.resolve_backend(device)
    x, other = (arranged(randn(2, 11, 3, 4, device=device), "channels_last") for _ in range(2))
    stats, vector = randn(2, 11, device=device), randn(11, device=device).abs()
    mask = torch.randint(256, (24, 2), dtype=torch.uint8, device=device)
    filter_, geometry = randn(11, 1, 3, 3, device=device), ([1, 1], [1, 1], [1, 1])
    pooled, argmax = kernels.spp_forward(x, 2, True)
    picked, taps = kernels.max_pool_pick(x, vector, True)
    return {
        **cpu_convolution_arguments(),
        **loss_arguments(x),
        "render": [(*random_sources(3, 1, device), [9, 7], [0.5] * 3, [0.2] * 3)],
        "space_to_depth": [(x.half(), arranged(x[:, :3], "channels_last"), [3, 1], [4, 5])],
        "max_pool_pick": [(x, vector, True), (x, None, False)],
        "max_pool_grad_input": [
            (x, picked, taps, stats, vector, stats, 24),
            (x, picked, taps, stats, None, None, 24),
        ],
        "batch_norm_frozen_stats": [(x, vector, vector + 1, 1e-5)],
        "bias_act_": [(x, vector, 1, True), (x, None, 2, False)],
        "depthwise_forward": [
            (x, filter_, vector, *geometry),
            (x, filter_, None, [2, 1], [1, 0], [2, 1]),
        ],
        "depthwise_grad_input": [(other, filter_, x.shape, *geometry)],
        "depthwise_grad_filter": [(other, x, filter_.shape, *geometry)],
        "spp_forward": [(x, 3, True), (x, 1, False)],
        "spp_backward": [(pooled, argmax, x.shape, 2), (pooled, None, x.shape, 2)],
        "batch_norm_stats": [(x, None, None, 0.1, 1e-5), (x, vector, vector + 1, 0.1, 1e-5)],
        "batch_norm_apply": [
            (x, stats, vector, vector, other, stats, vector, vector, 1, True),
            (x, stats, None, None, None, None, None, None, 0, False),
        ],
        "batch_norm_grad_sums": [(other, mask, x, stats, True), (other, None, None, None, False)],
        "batch_norm_grad_input": [
            (other, mask, x, stats, vector, stats, 24, True),
            (other, None, x, stats, None, None, 24, False),
        ],
        "add_masked_grad_": [(x, other, mask)],
    }


def cpu_convolution_arguments():
    ops.resolve_backend("cpu")
    same_size = ([1, 1], [1, 1], [1, 1])
    x, stats, vector = arranged(randn(2, 16, 5, 3), "channels_last"), randn(2, 16), randn(16)
    filter_, none = randn(16, 1, 3, 3), (None, None, None)
    product = (kernels.im2col_filter(randn(16, 16, 1, 1), None, None, False), stats, vector, vector)
    depthwise = (filter_, kernels.planewise_filter(filter_, None, None, False), *product[1:])
    return {
        **algorithm_arguments("winograd", torch.float32, 32, 16, ()),
        **algorithm_arguments("implicit_gemm", torch.bfloat16, 32, 16, same_size),
        **algorithm_arguments("im2col", torch.bfloat16, 80, 16, same_size),
        **algorithm_arguments("planewise", torch.float32, 16, 1, same_size),
        "implicit_gemm_has_amx": [(x,)],
        "inverted_block": [
            (x, *product, *depthwise, *product, 2, 0, True, [1, 1], [1, 1]),
            (x, None, *none, *depthwise, *product, 1, 1, False, [2, 2], [0, 1]),
        ],
        "layer_norm_forward_": [(x, 1e-6)],
        "layer_norm_backward_": [(x, x + 1, randn(30), vector)],
    }


def algorithm_arguments(name, dtype, outputs, inputs, geometry):
    x, y = (arranged(randn(2, c, 5, 3, dtype=dtype), "channels_last") for c in (16, outputs))
    filter_ = arranged(randn(outputs, inputs, 3, 3), "channels_last")
    source = (x, randn(2, 16), randn(16), randn(16), 2, filter_)
    plain, none = (x, None, None, None, 0, filter_), (None,) * 4
    stats, vector, in_bfloat16 = randn(2, outputs), randn(outputs).abs(), dtype == torch.bfloat16
    packed = getattr(kernels, f"{name}_filter")(filter_, stats, vector, in_bfloat16)
    x_mask, y_mask = (torch.randint(256, (30, c // 8), dtype=torch.uint8) for c in (16, outputs))
    running, grads = (vector + 1, vector + 2, 0.1, 1e-5), (y, y_mask, y, stats, vector, stats, 30)
    other_shapes = [(16, 1, 5, 5)] if inputs == 1 else [(144, 144, 3, 3), (16, 80, 3, 3)]
    other_shapes += [(5, 3, 7, 7)] * (name in ("im2col", "implicit_gemm"))
    others = (arranged(randn(*shape), "channels_last") for shape in other_shapes)
    return {
        f"{name}_filter": [
            (filter_, stats, vector, in_bfloat16),
            *((other, None, None, False) for other in others),
        ],
        f"{name}_forward": [
            (*source, packed, stats, vector, vector, y, 1, True, *running, *geometry),
            (*plain, packed, *none, 0, False, None, None, 0.0, 0.0, *geometry),
        ],
        f"{name}_backward": [
            (*source, *grads, x, x_mask, True, True, *geometry),
            (*plain, y, None, *none, 30, None, None, False, True, *geometry),
        ],
    }


def loss_arguments(x):
    anchors, corners = (randn(*size, 4, device=x.device).abs() for size in ((12,), (2, 3)))
    objects = (anchors, corners, torch.tensor([[0, 2, -1], [1, -1, -1]], device=x.device))
    matched, tables = kernels.multibox_match(*objects, 0.5), randn(2, 2, 12, device=x.device)
    level = (x, [0, 1, 9], *objects, matched, tables, tables[0].clone())
    logits, offsets = (randn(2, 12, size, device=x.device) for size in (3, 4))
    outputs = torch.cat((offsets, logits), dim=2)
    assigned = (logits, offsets, *objects, matched.clamp(min=0), tables[0].abs(), 2.0)
    return {
        "task_aligned_assign": [(logits, offsets, *objects, 4, 0.5, 6.0)],
        "batched_nms": [
            (outputs[..., 4:], outputs[..., :4], anchors, 2, 9, 7, 0.01, 5, 0.5, 100, False),
            (logits.half(), offsets, None, 0, 9, 7, 0.0, 400, 0.5, 20, True),
        ],
        "task_aligned_losses": [assigned],
        "task_aligned_grad": [(*assigned, tables[0, 0, :2].clone())],
        "multibox_match": [(*objects, 0.5)],
        "multibox_mine": [(tables[0], matched >= 0, 2)],
        "multibox_losses_": [level],
        "multibox_grad": [level],
    }


def samples_of(name, device):
    if ONE_DEVICE_ONLY.get(name, device.type) != device.type:
        pytest.skip("this device has no such kernel")
    return sample_arguments(device)[name]


@pytest.mark.parametrize("name", SCHEMAS)
def test_opcheck(device, name):
    for arguments in samples_of(name, device):
        results = torch.library.opcheck(getattr(kernels, name).default, arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_tensor_that_is_too_small_is_refused(device, name):
    arguments = samples_of(name, device)[0 if name != "batch_norm_stats" else 1]
    for index, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor) and index > 0 and (name, index) not in ANY_SIZE:
            smaller = argument[:-1].clone()
            with pytest.raises(RuntimeError, match="fusedet: "):
                getattr(kernels, name)(*arguments[:index], smaller, *arguments[index + 1 :])


def test_another_layout_is_refused(device):
    ops.resolve_backend(device)
    with pytest.raises(RuntimeError, match="x must be dense and channels-last"):
        kernels.batch_norm_stats(randn(2, 3, 4, 4, device=device), None, None, 0.1, 0)


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda logits: logits.mT.contiguous().mT, "logits must be dense in its last dimension"),
        (0, lambda logits: logits[..., :1], "at least one class"),
        (0, lambda logits: logits[:, :1].expand(-1, 2**30, -1), "too many"),
        (1, torch.Tensor.half, "boxes has the wrong dtype"),
        (3, lambda _: 3, "activation must be"),
        (7, lambda _: 0, "must be positive"),
        (9, lambda _: -1, "must be positive"),
    ],
)
def test_nms_refuses_what_its_kernels_cannot_take(device, index, spoil, message):
    arguments = list(samples_of("batched_nms", device)[0])
    arguments[index] = spoil(arguments[index])
    with pytest.raises(RuntimeError, match=message):
        kernels.batched_nms(*arguments)


def test_a_failed_allocation_says_so(device):
    ops.resolve_backend(device)
    with pytest.raises(RuntimeError, match="out of memory"):
        kernels.spp_backward(randn(1, 2**16, device=device), None, [1, 2**16, 2**15, 2**15], 1)


def test_an_impossible_size_is_not_called_out_of_memory():
    pixels = randn(2**12, 1, 1, 1)
    with Target("standin").active(), pytest.raises(RuntimeError, match="beyond 64 bits"):
        kernels.space_to_depth(pixels, pixels, [0, 0], [2**24, 2**24])


def test_a_gpu_fault_is_not_called_out_of_memory(monkeypatch):
    arguments = (randn(1, 2**16), None, [1, 2**16, 2**15, 2**15], 1)
    with Target("standin").active():
        with pytest.raises(RuntimeError, match="out of memory"):
            kernels.spp_backward(*arguments)
        monkeypatch.setenv("STANDIN_FAULTED", "1")
        with pytest.raises(RuntimeError, match="illegal memory access") as raised:
            kernels.spp_backward(*arguments)
    assert not is_out_of_memory(raised.value)


def small_network():
    layers = [nn.BatchNormAct2d(8), nn.BasicBlock(8, 8), nn.BasicBlock(8, 16, 2)]
    layers += [nn.ConvAct2d(16, 16, 3, padding=1), nn.BatchNormReluPool2d(16)]
    layers += [nn.DepthwiseConv2d(16, 3, padding=1, multiplier=2), nn.SpatialPyramidPool(2)]
    return torch.nn.Sequential(*layers).to(memory_format=torch.channels_last)


COMPILED_FIRST = """
import copy, sys, torch
from fusedet import ops
from fusedet.ops import switch
from tests.ops.test_raw_operators import small_network

ops.set_backend("fused")
model = small_network()
twin, x = copy.deepcopy(model), torch.randn(2, 8, 6, 6)
assert not switch._failures, "the kernels must not be loaded yet"
y = torch.compile(model, fullgraph=True, backend=sys.argv[1])(x)
assert switch._failures == {"cpu": None}
expected = twin(x)
y.square().sum().backward()
expected.square().sum().backward()
torch.testing.assert_close(y, expected)
torch.testing.assert_close(model.state_dict(), twin.state_dict())
torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))
print("equal")
"""


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_a_process_whose_first_call_is_compiled(compiler):
    assert "equal" in run_python(COMPILED_FIRST, compiler).stdout


def test_compiled_code_follows_the_switch():
    graphs = []
    compiled = torch.compile(
        lambda x: ops.batch_norm_act(x, None, None),
        backend=lambda graph, _: graphs.append(graph.print_readable(False)) or graph,
        fullgraph=True,
    )
    for path in ("fused", "reference"):
        with ops.backend(path):
            compiled(torch.randn(4, 3))
    assert ["fusedet.batch_norm_apply" in graph for graph in graphs] == [True, False]


@NEEDS_GPU
def test_a_step_can_be_captured_on_a_side_stream():
    model = small_network().cuda()
    x = randn(2, 8, 6, 6, device="cuda")

    def step():
        return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step())


@NEEDS_GPU
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_the_tensors_device():
    x = randn(64, 24)
    y = ops.batch_norm_act(x.to("cuda:1"), None, None)
    torch.testing.assert_close(y.cpu(), ops.batch_norm_act(x, None, None))
