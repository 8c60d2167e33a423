import pytest
import safetensors.torch
import timm
import torch

import fusedet
from fusedet import passes
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.errors import UserError
from fusedet.models import WeightsRecord, build_detector, load_pretrained
from tests.configs import FEW_SHAPES, as_overrides, compose

SIZE = (64, 64)
ASKED_FOR = ["resnet18d", "mobilenetv3_large_100", "efficientnet_b0", "convnext_atto"]


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def model_of(name, *overrides):
    config = compose("model/backbone=timm", f"model.backbone.name={name}", *overrides)
    return build_detector(config["model"], 2, SIZE)


def saved(name, folder, **options):
    source = timm.create_model(name, **options)
    source(torch.randn(2, 3, *SIZE))  # moves the running statistics
    safetensors.torch.save_file(source.state_dict(), folder / "weights.safetensors")
    return source.eval(), str(folder / "weights.safetensors")


def test_our_mobilenet_computes_timms_maps(tmp_path):
    source = timm.create_model("mobilenetv2_100", features_only=True)
    for norm in filter(lambda m: isinstance(m, torch.nn.BatchNorm2d), source.modules()):
        norm.momentum, norm.weight.data[:] = 1, 4  # so that ReLU6 has something to clip
    source(images := torch.randn(2, 3, *SIZE))
    safetensors.torch.save_file(source.state_dict(), file := tmp_path / "weights.safetensors")
    model = build_detector(compose("model/backbone=mobilenet_v2")["model"], 2, SIZE)
    load_pretrained(model, str(file))
    with torch.no_grad():
        found, expected = (m.double().eval()(images.double()) for m in (model.backbone, source))
    torch.testing.assert_close(found, expected[1:])


def test_our_convnext_computes_timms_maps_and_standardises_them(tmp_path):
    depths, widths = (1, 2, 1, 1), (8, 16, 24, 32)
    source, file = saved("convnext_tiny", tmp_path, depths=depths, dims=widths, ls_init_value=3.0)
    stages = ",".join(f"{{width:{w},depth:{d}}}" for w, d in zip(widths, depths, strict=True))
    config = compose("model/backbone=convnext_tiny", f"model.backbone.stages=[{stages}]")
    model, images = build_detector(config["model"], 2, SIZE), torch.randn(2, 3, *SIZE).double()
    load_pretrained(model, file)
    maps = source.double().forward_intermediates(images, intermediates_only=True)
    expected = [torch.nn.functional.batch_norm(x, None, None, training=True) for x in maps]
    expected[0] = maps[0]  # The neck does not read this one.
    torch.testing.assert_close(model.backbone.double().train()(images), expected)
    sizes = [(level.height, level.width) for level in model.backbone.feature_maps((70, 100))]
    assert sizes == [(18, 25), (9, 13), (5, 7), (3, 4)]


@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext", *slow(*ASKED_FOR)])
def test_it_computes_timms_maps_from_timms_weights_in_their_normalisation(tmp_path, name):
    (source, file), model = saved(name, tmp_path), model_of(name)
    record, rgb = load_pretrained(model, file), torch.rand(2, 3, *SIZE, dtype=torch.float64)

    def normalised(mean, std):
        return (rgb - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]

    stated = source.pretrained_cfg["mean"], source.pretrained_cfg["std"]
    assert record == WeightsRecord(source=file, parts=["backbone"], mean=stated[0], std=stated[1])
    images = normalised((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    maps = model.backbone.double().eval().renormalized_forward(images)
    expected = source.double().forward_intermediates(normalised(*stated), intermediates_only=True)
    torch.testing.assert_close(maps[-3:], expected[-3:], rtol=1e-5, atol=1e-5)  # float32 constants
    assert [level.stride for level in model.neck.levels[:3]] == [8, 16, 32]
    assert passes.report(model.backbone.model).fused


@pytest.mark.parametrize("name", ["test_vit", *slow("swin_tiny_patch4_window7_224")])
def test_a_transformer_is_built_for_the_size_and_gives_channels_first(tmp_path, name):
    model = model_of(name, "model/neck=fpn")
    safetensors.torch.save_file(timm.create_model(name).state_dict(), tmp_path / "a.safetensors")
    load_pretrained(model, str(tmp_path / "a.safetensors"))
    last = model.backbone.feature_maps(SIZE)[-1]
    assert last.height == last.width == 64 // last.stride
    assert model(torch.randn(1, 3, *SIZE)).logits.isfinite().all()


def test_freezing_finds_the_stem_and_the_first_stage():
    model = model_of("test_resnet", "model.backbone.frozen_stages=1").train()
    backbone = model.backbone.model
    frozen = {n.split(".")[0] for n, p in backbone.named_parameters() if not p.requires_grad}
    assert frozen == {"conv1", "bn1", "layer1"}
    assert (backbone.layer1[0].bn1.training, backbone.layer2[0].bn1.training) == (False, True)


def test_resnet18ds_weights_are_no_plain_resnets(tmp_path):
    _, file = saved("resnet18d", tmp_path)
    for model in (build_detector(compose()["model"], 2, SIZE), model_of("resnet18")):
        with pytest.raises(UserError, match=r"only in part: backbone.*partial_weights=true"):
            load_pretrained(model, file)
        load_pretrained(model, file, partial=True)


@pytest.mark.parametrize(
    ("name", "deeper"),
    [("test_resnet", {"layers": (1, 2, 1, 1)}), ("test_convnext", {"depths": (1, 2, 5, 2)})],
)
def test_a_deeper_models_weights_fit_only_in_part(tmp_path, name, deeper):
    with pytest.raises(UserError, match="only in part"):
        load_pretrained(model_of(name), saved(name, tmp_path, **deeper)[1])


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("resnet18dd", [], "timm has no model resnet18dd. Did you mean resnet18d"),
        ("'hf-hub:timm/resnet18'", [], "timm has no model"),
        ("resnet18.nothing", [], "cannot build resnet18.nothing"),
        ("test_resnet", ["+model.backbone.options.depth=3"], "cannot build test_resnet.*depth"),
        ("test_resnet", ["+model.backbone.options.checkpoint_path=a"], "cannot have checkpoint_p"),
        ("test_resnet", ["+model.backbone.options.out_indices=[9]"], "cannot build"),
        ("test_resnet", ["model.backbone.frozen_stages=5"], "is 5, but there are 4"),
    ],
)
def test_a_mistake(name, more, message):
    with pytest.raises(UserError, match=f"model.backbone: .*{message}"):
        model_of(name, *more)


@pytest.mark.parametrize("name", ["test_resnet", *ASKED_FOR])
@pytest.mark.slow
def test_it_trains_resumes_and_exports(tmp_path, name):
    _, file = saved(name, tmp_path)
    settings = as_overrides(*FEW_SHAPES, "data.image_size=64", "trainer.accelerator=cpu")
    settings |= {"model/backbone": "timm", "model.backbone.name": name, "model.pretrained": file}
    settings |= {"model.weights.licence": "mit", "model.weights.std": (0.3, 0.4, 0.5)}
    run = fusedet.train("ssd_resnet_plus", None, 1, tmp_path / "run", overrides=settings)
    (tmp_path / "weights.safetensors").unlink()
    run = fusedet.train(resume=run.dir, epochs=2)
    assert (run.metrics["ops"], run.metrics["fallbacks"]) == ("fused", {})
    record = read_checkpoint(run.best).config["model"]["weights"]
    assert (record["source"], record["licence"], record["std"]) == (file, "mit", [0.3, 0.4, 0.5])
    assert fusedet.load(run.best).model.backbone.weights_record.std == (0.3, 0.4, 0.5)
    for format_ in ("pt2", "onnx") if name in ASKED_FOR else ("pt2",):
        file = fusedet.export(run.best, format_, tmp_path / format_, overrides={"nms": False})
        assert fusedet.load(file).classes == ["disc", "square", "triangle"]


@pytest.mark.slow
def test_the_hub_gives_the_weights_and_their_licence():
    record = load_pretrained(model_of("mobilenetv3_large_100"), True)
    assert (record.source, record.licence) == ("timm/mobilenetv3_large_100.ra_in1k", "apache-2.0")
