import ast
import functools
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fusedet import ops
from fusedet.ops import switch
from fusedet.ops._convolution import algorithms
from fusedet.ops._extension import builder
from fusedet.ops.schemas import OPERATORS
from fusedet.selftest import detection_checks, layer_checks
from fusedet.selftest.parity import SeededTensors
from fusedet.selftest.runner import check_operator, find_check, run_check
from tests.ops.support import kernels_called
from tests.programs import run
from tests.targets import SCHEMAS, Target, library_of

CPU = torch.device("cpu")


@functools.cache
def registered(key):
    """The raw operators that a library has bound, by the dispatcher's own account."""
    ops.resolve_backend("cpu")
    with Target(key).active():  # which loads it
        pass
    namespace = {"cpu": "fusedet", "standin": "fusedet_standin"}[key]
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return {name for name in SCHEMAS if has_kernel(f"{namespace}::{name}", "CPU")}


def run_checks(dtype):
    """Each operator that is declared for `dtype`, with the errors of its results."""
    names = [name for name, operator in OPERATORS.items() if dtype in operator.dtypes]
    return [(name, run_check(name, CPU, dtype)) for name in names]


def kernels_of(operator, dtype=torch.float32):
    with kernels_called() as called:
        list(find_check(operator)(SeededTensors(CPU, dtype)))
    return called


@functools.cache
def kernels_on(key, operator):
    with Target(key).active():
        return frozenset(kernels_of(operator))


def test_every_declared_operator_has_a_check_and_every_check_an_operator():
    written = {*vars(layer_checks), *vars(detection_checks)}
    checks = {name for name in written if name.startswith("check_")}
    assert checks == {find_check(operator).__name__ for operator in OPERATORS}
    with pytest.raises(LookupError, match="Add check_squared_relu to selftest/"):
        find_check("squared_relu")


def test_every_kernel_is_run_by_the_check_of_the_operator_that_declares_it(monkeypatch):
    # Implicit GEMM takes only bfloat16 with AMX, and implicit_gemm_has_amx computes nothing.
    monkeypatch.setattr(algorithms, "has_amx", lambda: True)
    in_bfloat16 = kernels_of("conv2d", torch.bfloat16) | {"implicit_gemm_has_amx"}
    for key in ("cpu", "standin"):
        for name, operator in OPERATORS.items():
            unrun = (registered(key) & operator.schemas.keys()) - kernels_on(key, name)
            assert unrun <= (in_bfloat16 if (key, name) == ("cpu", "conv2d") else set()), (
                key,
                name,
            )
    assert registered("cpu") | registered("standin") == set(SCHEMAS)


def test_every_use_of_the_kernels_names_an_operator_that_is_checked():
    named = []
    package = builder.SOURCES.parent
    sources = [p.read_bytes() for p in package.rglob("*.py") if p != package / "ops/switch.py"]
    for source in (source for source in sources if b"use_kernels" in source):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "use_kernels":
                named.append(node.args[1].value)
    assert set(named) == set(OPERATORS)


@pytest.mark.parametrize("operator", OPERATORS)
def test_an_operator_that_has_failed_runs_no_kernel(operator, monkeypatch):
    ops.resolve_backend("cpu")
    monkeypatch.setattr(switch, "_faulty", {"cpu": {operator: "is wrong"}})
    monkeypatch.setattr(switch, "_warned", {"cpu"})
    real = ops.backend
    monkeypatch.setattr(ops, "backend", lambda name: real("auto" if name == "fused" else name))
    # Its reference is made of that other operator.
    parts = OPERATORS["depthwise_conv2d"].schemas.keys() if operator == "convnext_block" else set()
    assert kernels_of(operator) == parts


def problems_on(target):
    found = {operator: check_operator(operator, target.device) for operator in OPERATORS}
    return {operator: verdict.problem for operator, verdict in found.items() if verdict.problem}


def test_every_operator_passes_in_every_dtype(target):
    assert problems_on(target) == {}


@pytest.mark.slow
def test_they_pass_with_the_threads_in_reverse():
    with Target("standin-reversed").active():
        assert problems_on(Target("standin-reversed")) == {}


def test_on_an_h100s_multiprocessors_they_pass_and_launch_every_cuda_kernel(tmp_path, monkeypatch):
    """Each instance of a template counts: every type, alignment and filter size."""
    monkeypatch.setenv("STANDIN_LAUNCHES", str(tmp_path / "launches"))
    with Target("standin-132").active():
        assert problems_on(Target("standin-132")) == {}
    launched = set(map(int, (tmp_path / "launches").read_text().split()))
    symbols = run("nm", "--demangle", library_of("standin")).stdout
    scope = r"fusedet::\w+::(?:\(anonymous namespace\)::)?"
    kernel = rf"^(\w+) [tTW] (?:void )?{scope}(\w+_kernel\b[^{{\n]*\))$"
    kernels = {int(place, 16): name for place, name in re.findall(kernel, symbols, re.MULTILINE)}
    assert launched <= kernels.keys()
    assert sorted(name for place, name in kernels.items() if place not in launched) == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_no_result_in_16_bits_is_allowed_more_than_a_few_roundings(dtype):
    """A kink or a tie in the inputs would make the reference err so much that anything passes."""
    loose = [
        (operator, deviation)
        for operator, found in run_checks(dtype)
        for deviation in found
        if deviation.allowed > 8 * torch.finfo(dtype).eps
    ]
    assert loose == []


class ScaleResults(TorchDispatchMode):
    """Makes one raw operator's results a little wrong."""

    def __init__(self, name, factor=1.002):
        super().__init__()
        self.name, self.factor = name, factor

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace == "fusedet" and func.overloadpacket.__name__ == self.name:
            # The dispatcher drops trailing arguments that have their defaults.
            formals = func._schema.arguments[: len(args)]
            written = [
                value
                for value, formal in zip(args, formals, strict=True)
                if formal.alias_info and self.name.endswith("_")
            ]
            spoiled = (written or tree_leaves(result))[:1]
            if self.name.endswith("_backward"):  # Either gradient may be left out.
                spoiled = tree_leaves(result)
            for tensor in spoiled:
                if tensor.is_floating_point():
                    tensor.mul_(self.factor)
                else:
                    tensor.copy_(tensor.roll(1))
        return result


@pytest.mark.parametrize("key", ["cpu", "standin"])
def test_an_error_in_any_kernel_fails_every_operator_that_uses_it(key):
    with Target(key).active():
        # The CPU's own kernels are those that the stand-in does not have.
        own = registered(key) - (registered("standin") if key == "cpu" else set())
        uses = [(op, kernel) for op in OPERATORS for kernel in sorted(kernels_on(key, op) & own)]
        for operator, kernel in uses:
            with ScaleResults(kernel):
                found = find_check(operator)(SeededTensors(CPU, torch.float32))
                assert not all(deviation.passes for deviation in found), (operator, kernel)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("method", ["implicit_gemm", "im2col"])
def test_an_error_in_a_bfloat16_kernel_fails_conv2d(monkeypatch, method, direction):
    monkeypatch.setattr(algorithms, "has_amx", lambda: method == "implicit_gemm")
    kernel = f"{method}_{direction}"
    with ScaleResults(kernel, factor=1.03):
        assert not all(
            found.passes for found in find_check("conv2d")(SeededTensors(CPU, torch.bfloat16))
        )


class TensorCores(TorchDispatchMode):
    """Rounds as cuDNN and cuBLAS do where TF32 is allowed and the channels suit it."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        aten, cudnn = torch.ops.aten, torch.backends.cudnn
        convolves = func is aten.convolution.default and cudnn.enabled and args[0].shape[1] % 4 == 0
        multiplies = (
            func is aten.bmm.default and torch.backends.cuda.matmul.fp32_precision == "tf32"
        )
        if (convolves or multiplies) and args[0].dtype == torch.float32:
            args = (*(x.half().float() for x in args[:2]), *args[2:])  # the same 10 bits
        return func(*args, **(kwargs or {}))


@pytest.fixture
def tf32():
    products = torch.backends.cuda.matmul
    previous, products.fp32_precision = products.fp32_precision, "tf32"
    yield
    products.fp32_precision = previous


@pytest.mark.usefixtures("tf32")
def test_tf32_does_not_make_a_right_kernel_wrong():
    with Target("standin").active(), TensorCores():
        unguarded = layer_checks.check_conv2d(SeededTensors(CPU, torch.float32))
        assert not all(deviation.passes for deviation in unguarded)
        found = run_checks(torch.float32)
        assert [name for name, errors in found if not all(d.passes for d in errors)] == []
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.backends.cudnn.enabled
