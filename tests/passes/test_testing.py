import copy
from collections import Counter

import pytest

from fusedet import passes
from fusedet.passes.testing import dump, dump_node, graph_of, random_graph
from tests.passes.support import checked_fuse, checked_inference, outcome, started


def test_the_dumps():
    g, x = started()
    model = g.build(g.relu(g.elementwise_add(g.batch_norm(x), x)))
    assert dump(model).splitlines() == [
        "data -> x",
        "batch_norm(batchnorm2d_1, x) -> model_batchnorm2d_1",
        "add(model_batchnorm2d_1, x) -> add",
        "relu(relu_3, add) -> model_relu_3",
        "return model_relu_3",
    ]
    (add,) = (node for node in graph_of(model).graph.nodes if node.name == "add")
    assert dump_node(add) == "add: add, inputs [model_batchnorm2d_1, x], readers [model_relu_3]"
    fused = "fusedet.batch_norm_act(x, batchnorm2d_1, 'relu', x, None) -> batch_norm_act"
    assert fused in dump(passes.fuse(model)).splitlines()


def has_gradients(model, inputs):
    try:
        for training in (True, False):
            outcome(copy.deepcopy(model).train(training), inputs)
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return False
    return True


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (40, 80, 120, 160))]
)
def test_random_graphs(first):
    seen = Counter()
    for seed in range(first, first + 40):
        model, inputs = random_graph(seed, steps=2 + seed % 6)
        backward = has_gradients(model, inputs)
        try:
            for fused in (checked_fuse(model, inputs, backward), checked_inference(model, inputs)):
                report = passes.report(fused)
                seen += report.counts + Counter(backward=backward, left=len(report.left))
        except Exception as error:
            error.add_note(f"seed {seed}\n{dump(model)}")
            raise
    wanted = {"basic_block", "batch_norm_act", "depthwise_conv2d", "spp", "folded norm", "linear"}
    assert wanted | {"dropout removed", "backward", "left"} <= seen.keys()
