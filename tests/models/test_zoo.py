import copy

import pytest
import torch

from fusedet import ops
from fusedet.detection import Targets
from fusedet.detection.boxes import iou
from fusedet.errors import UserError
from fusedet.models import Classifier
from fusedet.models.build import build_model
from fusedet.selftest.parity import relative_error
from tests.configs import compose, options, slow_if_coco, slow_unless_basic

SIZE = (64, 64)
ENTRIES = options("model")
DETECTORS = [entry for entry in ENTRIES if entry != "spp_classifier"]
SWAPS = [
    f"model/{group}={option}"
    for group in ("backbone", "neck", "head", "loss")
    for option in options(f"model/{group}")
    if option != "timm"  # test_timm.py
]
# The fourth image has no object.
TARGETS = Targets(
    torch.tensor([[[6.0, 8, 30, 34]], [[20, 14, 58, 56]], [[34, 6, 58, 30]], [[0, 0, 0, 0]]]),
    torch.tensor([[0], [1], [2], [-1]]),
)
CLASSES = torch.tensor([0, 1, 2, 0])


def narrowed(config, factor):
    """The same architecture with fewer channels, so that hundreds of them can be tested."""
    if isinstance(config, list):
        return [narrowed(item, factor) for item in config]
    if not isinstance(config, dict):
        return config
    widths = ("width", "stem_width", "middle")
    return {k: v // factor if k in widths else narrowed(v, factor) for k, v in config.items()}


def model_of(*overrides, factor=1):
    return build_model(narrowed(compose(*overrides)["model"], factor), ["a", "b", "c"], SIZE)


def loss_of(model, images):
    if isinstance(model, Classifier):
        return torch.nn.functional.cross_entropy(model(images), CLASSES)
    return sum(model.losses(images, TARGETS).values())


def overfit(model, images, rate, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, images).backward()
        optimizer.step()
        schedule.step()


def assert_both_paths_take_the_same_step(model):
    """In float64, where no rounding can flip a ReLU or the ranking of two anchors."""
    model, images = model.double(), torch.randn(4, 3, *SIZE, dtype=torch.float64)
    with torch.no_grad():  # Layers that start at zero would hide the gradients behind them.
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    results = []
    for path, twin in (("fused", model), ("reference", copy.deepcopy(model))):
        with ops.backend(path):
            loss = loss_of(twin, images)
        loss.backward()
        grads = {name: p.grad for name, p in twin.named_parameters() if p.requires_grad}
        results.append({"loss": loss.detach(), **grads, **dict(twin.named_buffers())})
    fused, reference = results
    assert next(grad for name, grad in fused.items() if name.startswith("backbone.")).any()
    for name, expected in reference.items():
        assert relative_error(fused[name], expected) <= torch.finfo(torch.float32).eps, name


@pytest.mark.parametrize("entry", slow_if_coco(ENTRIES))
def test_every_entry_at_its_full_size(entry, winograd_at_any_size):
    assert_both_paths_take_the_same_step(model_of(f"model={entry}"))


@pytest.mark.parametrize("swap", slow_if_coco(SWAPS))
@pytest.mark.parametrize(
    "entry",
    # The other entries are these with another part or two.
    slow_unless_basic(DETECTORS),
)
def test_every_swap_of_one_part(entry, swap):
    assert_both_paths_take_the_same_step(model_of(f"model={entry}", swap, factor=8))


@pytest.mark.parametrize("backbone", slow_if_coco(sorted({*options("model/backbone")} - {"timm"})))
def test_every_backbone_of_the_classifier(backbone):
    model = model_of("model=spp_classifier", f"model/backbone={backbone}", factor=8)
    assert_both_paths_take_the_same_step(model)


@pytest.mark.parametrize("entry", ["ssd_resnet_dw", "ssd_resnet_spp"])
def test_outputs_in_float32_on_every_build_of_the_kernels(target, entry):
    """CUDA's tuned kernels do not run in float64."""
    model = model_of(f"model={entry}", factor=8).to(target.device)
    images = torch.randn(4, 3, *SIZE, device=target.device)
    fused = model(images).logits.detach()
    with ops.backend("reference"), torch.no_grad():
        reference, exact = model(images).logits, model.double()(images.double()).logits
    allowed = 2 * relative_error(reference, exact) + torch.finfo(torch.float32).eps
    assert relative_error(fused, exact) <= allowed


@pytest.mark.parametrize("factor", [4, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("entry", slow_unless_basic(ENTRIES))
def test_every_entry_overfits_a_tiny_batch(entry, factor):
    model, images = model_of(f"model={entry}", factor=factor), torch.randn(4, 3, *SIZE)
    overfit(model, images, rate=2e-3, steps=70)
    with torch.no_grad():
        outputs = model.eval()(images)
    if isinstance(model, Classifier):
        assert torch.equal(outputs.argmax(dim=1), CLASSES)
        return
    for found, box, label in list(zip(model.decode(outputs, SIZE), *TARGETS, strict=True))[:3]:
        assert found.labels[0] == label
        assert iou(found.boxes[0], box) > 0.75


@pytest.mark.parametrize("entry", ENTRIES)
def test_every_entry_trains_under_autocast_on_one_oblong_image(device, path, entry):
    config = narrowed(compose(f"model={entry}")["model"], 4)
    model = build_model(config, ["a", "b"], (70, 99)).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        image = torch.randn(1, 3, 70, 99, device=device)
        if isinstance(model, Classifier):
            outputs = model(image)
        else:
            targets = Targets(*(t[:1].to(device) for t in TARGETS))
            outputs = sum(model.losses(image, targets).values())
    outputs.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.backbone.stages.1.block=dense"], "stages.1: block must be basic, bottleneck, dep"),
        (["+model.backbone.stages.0.multiplier=2"], "stages.0.multiplier is not a setting"),
        (
            ["model/backbone=resnet_dw", "model.backbone.stages.1.kernel_size=4"],
            "1.kernel_size=4: it must be odd",
        ),
        (["model=ssd_resnet50", "model.backbone.stages.0.width=30"], "must be a multiple of 4"),
        (["model.backbone.frozen_stages=4"], "frozen_stages is 4, but there are 3"),
        (["model=ssd_resnet_plus", "model.neck.max_levels=2"], "last stage would go unused"),
        (
            ["model=ssd_resnet_spp", "model.head.pooling_type=mean"],
            "model.head: pooling_type must be",
        ),
        (["model=ssd_resnet_spp", "model.head.pyramid_height=9"], "Lower pyramid_height"),
        (["model.anchors.scales=[20,40]", "model.anchors.ratios=[[2]]"], "the neck gives 4 levels"),
        (
            ["model=spp_classifier", "model.head._target_=fusedet.models.ConvHead"],
            "needs a ClassifierHead",
        ),
        (["model=spp_classifier", "+model/neck=fpn"], "model.neck is not a setting"),
        (["model.task=segment"], "it must be 'detect' or 'classify'"),
    ],
)
def test_a_combination_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        model_of(*overrides)


@pytest.mark.parametrize("entry", ["ssd_resnet_spp", "ssd_resnet_plus"])
@pytest.mark.slow
def test_a_compiled_step_has_the_eager_gradients(entry, winograd_at_any_size):
    model, images = model_of(f"model={entry}", factor=4), torch.randn(4, 3, *SIZE)
    eager = torch.autograd.grad(loss_of(model, images), list(model.parameters()))
    loss = torch.compile(loss_of, fullgraph=True, backend="eager")(model, images)
    torch.testing.assert_close(torch.autograd.grad(loss, list(model.parameters())), eager)
