"""Building small runnable torch.fx graphs for tests, op by op or at random."""

import copy
import operator
import random
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fusedet.ops.spp import windows

Spelling = Literal["module", "function", "in_place"]

_SIDE = 7


class GraphBuilder:
    """Builds a graph: each method adds an op and returns its node. `seed` fixes weights and inputs.

    `spelling` says how the next ops are written: as modules, as functions, or as modules whose
    activations and adds work in place.
    """

    def __init__(
        self, spelling: Spelling = "module", seed: int = 0, dtype: torch.dtype = torch.float64
    ) -> None:
        self.spelling, self.dtype = spelling, dtype
        self.inputs: list[Tensor] = []
        """An example for each `data`."""
        self._graph, self._root = fx.Graph(), nn.Module()
        self._generator = torch.Generator().manual_seed(seed)
        self._examples: dict[fx.Node, Tensor] = {}

    def build(self, *outputs: fx.Node) -> fx.GraphModule:
        """Return a model with its own copy of the weights, which gives one tensor or a tuple."""
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        graph.graph_copy(self._graph, copies)
        results = tuple(copies[output] for output in outputs)
        graph.output(results if len(results) > 1 else results[0])
        return fx.GraphModule(copy.deepcopy(self._root), graph)

    def shape(self, x: fx.Node) -> torch.Size:
        return self._examples[x].shape

    def data(self, *shape: int) -> fx.Node:
        node = self._graph.placeholder(f"x{len(self.inputs)}")
        self.inputs.append(self._random(*shape))
        self._examples[node] = self.inputs[-1].clone()
        return node

    def parameter(self, *shape: int) -> fx.Node:
        return self._attribute(self._register("parameter", nn.Parameter(self._random(*shape))))

    def conv2d(
        self, x: fx.Node, channels: int, kernel_size: int = 3, bias: bool = False, **options: Any
    ) -> fx.Node:
        """Add a convolution. It keeps the size, unless `options` for `nn.Conv2d` say otherwise."""
        options.setdefault("padding", options.get("dilation", 1) * (kernel_size // 2))
        conv = nn.Conv2d(self.shape(x)[1], channels, kernel_size, bias=bias, **options)
        names = ("weight", "bias", "stride", "padding", "dilation", "groups")
        return self._layer(x, self._randomise(conv), F.conv2d, names)

    def depthwise_conv2d(self, x: fx.Node, multiplier: int = 1, **options: Any) -> fx.Node:
        channels = self.shape(x)[1]
        return self.conv2d(x, channels * multiplier, groups=channels, **options)

    def batch_norm(self, x: fx.Node, **options: Any) -> fx.Node:
        kind = nn.BatchNorm2d if len(self.shape(x)) == 4 else nn.BatchNorm1d
        names = ("running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
        return self._layer(
            x, self._randomise(kind(self.shape(x)[1], **options)), F.batch_norm, names
        )

    def relu(self, x: fx.Node) -> fx.Node:
        return self._layer(x, nn.ReLU(inplace=self.spelling == "in_place"), F.relu, ())

    def relu6(self, x: fx.Node) -> fx.Node:
        return self._layer(x, nn.ReLU6(inplace=self.spelling == "in_place"), F.relu6, ())

    def dropout(self, x: fx.Node, p: float = 0.5) -> fx.Node:
        return self._layer(x, nn.Dropout(p), F.dropout, ("p", "training"))

    def pool2d(
        self, x: fx.Node, kind: str, size: Any, stride: Any = None, padding: Any = 0
    ) -> fx.Node:
        """Add a pool. `kind` is "max" or "avg", which does not count the padding."""
        names = ("kernel_size", "stride", "padding")
        if kind == "max":
            return self._layer(x, nn.MaxPool2d(size, stride, padding), F.max_pool2d, names)
        pool = nn.AvgPool2d(size, stride, padding, count_include_pad=False)
        return self._layer(x, pool, F.avg_pool2d, (*names, "ceil_mode", "count_include_pad"))

    def flatten(self, x: fx.Node) -> fx.Node:
        return self._layer(x, nn.Flatten(), torch.flatten, ("start_dim",))

    def mul(self, x: fx.Node, weight: fx.Node) -> fx.Node:
        """Add a matrix product."""
        return self.call(
            torch.matmul if self.spelling == "function" else operator.matmul, x, weight
        )

    def elementwise_add(self, x: fx.Node, other: fx.Node) -> fx.Node:
        spelled = {"module": operator.add, "function": torch.add, "in_place": "add_"}
        return self.call(spelled[self.spelling], x, other)

    def concat(self, xs: Sequence[fx.Node], dim: int = 1) -> fx.Node:
        return self.call(torch.cat, list(xs), dim)

    def call(self, target: Any, *args: Any) -> fx.Node:
        """Add a call of any function, or of a tensor's method by its name."""
        named = isinstance(target, str)
        node = self._graph.create_node("call_method" if named else "call_function", target, args)
        return self._run(node, getattr(Tensor, target) if named else target)

    def again(self, layer: fx.Node, x: fx.Node) -> fx.Node:
        """Apply the op of `layer`, with the same weights, to another input."""
        node = self._graph.create_node(layer.op, layer.target, (x, *layer.args[1:]))
        return self._run(node, layer.meta["function"])

    def _layer(
        self, x: fx.Node, layer: nn.Module, function: Callable[..., Tensor], names: Sequence[str]
    ) -> fx.Node:
        path = self._register(type(layer).__name__.lower(), layer.to(self.dtype))
        if self.spelling != "function":
            return self._run(self._graph.call_module(path, (x,)), copy.deepcopy(layer))

        def argument(name: str) -> Any:
            if name == "training":
                return self._attribute(name)
            value = getattr(layer, name)
            return self._attribute(f"{path}.{name}") if isinstance(value, Tensor) else value

        return self.call(function, x, *map(argument, names))

    def _register(self, kind: str, value: Any) -> str:
        name = f"{kind}_{len(self._graph.nodes)}"
        setattr(self._root, name, value)
        return name

    def _attribute(self, path: str) -> fx.Node:
        node = self._graph.create_node("get_attr", path)
        self._examples[node] = copy.deepcopy(operator.attrgetter(path)(self._root))
        return node

    def _run(self, node: fx.Node, function: Callable[..., Tensor]) -> fx.Node:
        node.meta["function"] = function
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            self._examples[node] = function(*fx.node.map_arg(node.args, self._examples.get))
        return node

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=self.dtype)

    def _randomise(self, layer: nn.Module) -> nn.Module:
        """Randomise a layer's state, since a norm that is the identity would hide a wrong fold."""
        for name, tensor in layer.to(self.dtype).state_dict().items():
            if tensor.is_floating_point():
                values = self._random(*tensor.shape) / tensor[0].numel() ** 0.5
                tensor.copy_(values.abs() + 0.5 if name == "running_var" else values)
        return layer


def random_graph(seed: int, steps: int = 8) -> tuple[fx.GraphModule, list[Tensor]]:
    """Generate a random float64 model that returns a tuple, and its inputs.

    An in-place op may overwrite what autograd needs, so backward need not work.
    """
    graph = _RandomGraph(seed)
    for _ in range(steps):
        graph.grow()
    results = [graph.maps[-1], graph.pick(), *graph.vectors]
    return graph.builder.build(*results), graph.builder.inputs


class _RandomGraph:
    """Grows a graph in which the passes' patterns overlap, branch and almost match."""

    def __init__(self, seed: int) -> None:
        self.rng, self.builder = random.Random(seed), GraphBuilder(seed=seed)
        self.maps = [self.builder.data(3, 4, _SIDE, _SIDE)]
        self.vectors: list[fx.Node] = []
        self.layers: list[fx.Node] = []

    def pick(self) -> fx.Node:
        return self.maps[-1] if self.rng.random() < 0.6 else self.rng.choice(self.maps)

    def grow(self) -> None:
        x = self.pick()
        choices: list[Callable[[fx.Node], object]] = [
            self.block,
            self.head,
            self.repeat,
            lambda x: self.activate(self.add(self.norm(self.conv(x)), self.pick())),
            lambda x: self.activate(self.norm(self.keep(self.builder.depthwise_conv2d(x)))),
            lambda x: self.keep(self.builder.dropout(x)),
            lambda x: self.keep(self.builder.call("view_as", x, x)),
            lambda x: self.add(x, self.pick()),
            self.activate,
            self.conv,
            self.norm,
        ]
        self.rng.choice(choices)(x)

    def keep(self, node: fx.Node) -> fx.Node:
        self.maps.append(node)
        self.builder.spelling = self.rng.choice(get_args(Spelling))
        return node

    def conv(self, x: fx.Node) -> fx.Node:
        size, bias = self.rng.choice((1, 3)), self.rng.random() < 0.15
        self.layers.append(self.builder.conv2d(x, 4, size, bias))
        return self.keep(self.layers[-1])

    def norm(self, x: fx.Node) -> fx.Node:
        self.layers.append(self.builder.batch_norm(x, affine=self.rng.random() < 0.9))
        return self.keep(self.layers[-1])

    def repeat(self, x: fx.Node) -> None:
        if self.layers:
            self.keep(self.builder.again(self.rng.choice(self.layers), x))

    def activate(self, x: fx.Node) -> fx.Node:
        return self.keep((self.builder.relu if self.rng.random() < 0.85 else self.builder.relu6)(x))

    def add(self, a: fx.Node, b: fx.Node) -> fx.Node:
        return self.keep(self.builder.elementwise_add(*self.rng.sample((a, b), 2)))

    def block(self, x: fx.Node) -> None:
        y = self.norm(self.conv(self.activate(self.norm(self.conv(x)))))
        if self.rng.random() < 0.25:
            self.grow()
        self.activate(self.add(y, self.norm(self.conv(x)) if self.rng.random() < 0.5 else x))

    def head(self, x: fx.Node) -> None:
        builder, kind, levels = self.builder, self.rng.choice(("max", "avg")), []
        for level in range(self.rng.randint(1, 3)):
            window = windows(_SIDE, 2**level)
            padding = window.before if self.rng.random() < 0.9 else 0
            levels.append(builder.flatten(builder.pool2d(x, kind, window.size, None, padding)))
        pooled = builder.concat(levels)
        product = builder.mul(pooled, builder.parameter(builder.shape(pooled)[1], 5))
        self.vectors.append(builder.elementwise_add(product, builder.parameter(5)))
