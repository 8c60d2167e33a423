"""With torchvision's weights, the COCO entries compute what torchvision's detectors do."""

import copy
import functools
import logging
import re

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.retinanet import _default_anchorgen
from torchvision.transforms.functional import to_tensor

import fusedet
from fusedet import ops
from fusedet.data.loading.render import IMAGENET_MEAN, IMAGENET_STD
from fusedet.deploy.export.self_check import _tolerance
from fusedet.detection import AnchorSpec, Detections
from fusedet.detection.anchors import tile_anchors
from fusedet.detection.boxes import to_corners
from fusedet.errors import UserError
from fusedet.models import load_pretrained
from fusedet.models.build import build_model
from fusedet.models.coco_entries import entry_config
from fusedet.selftest.parity import relative_error
from tests.configs import compose
from tests.models.torchvision_detectors import (
    ENTRIES,
    IDS,
    NAMES,
    PUBLISHED,
    SLOTS,
    hub_with,
    reference,
)

EPS = torch.finfo(torch.float32).eps
LITE = PUBLISHED["ssdlite_coco"]
SMALL = (64, 64)


@pytest.fixture(autouse=True)
def _offline_inference(tmp_path):
    with hub_with(tmp_path), torch.no_grad():
        yield


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """Gives an entry's predictor. Tests must not change it."""

    @functools.cache
    def load(entry):
        with hub_with(tmp_path_factory.mktemp("hub"), entry):
            return fusedet.load(entry, "cpu")

    return load


@pytest.fixture
def photos(shared_data):
    return sorted((shared_data / "aquarium" / "valid" / "images").iterdir())


def raw_outputs(model, pixels):
    """torchvision's offsets, logits and corner anchors, from RGB in 0 to 1."""
    images = torch.stack([model.transform.normalize(image) for image in pixels])
    levels = list(model.backbone(images).values())
    outputs = model.head(levels)
    anchors = model.anchor_generator(ImageList(images, [images.shape[2:]]), levels)[0]
    return outputs["bbox_regression"], outputs["cls_logits"], anchors


def normalised(pixels):
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD], dtype=pixels.dtype)[..., None, None]
    return (pixels - mean) / std


def detections(model, pixels):
    """torchvision's, without the boxes that clipping has left empty, which fusedet drops."""
    found = model([pixels])[0]
    kept = (found["boxes"][:, 2:] > found["boxes"][:, :2]).all(dim=1)
    labels = torch.tensor([IDS.index(slot) for slot in found["labels"][kept].tolist()])
    return Detections(found["boxes"][kept], found["scores"][kept], labels)


def paired(found, expected):
    """For each expected detection, the nearest of its class that was found."""
    distances = torch.cdist(expected.boxes.double(), found.boxes.double(), p=torch.inf)
    rows = distances.where(expected.labels[:, None] == found.labels, torch.inf).argmin(dim=1)
    return Detections(*(column[rows] for column in found))


def assert_finds_what_torchvision_finds(predictor, model, photo, pixels):
    exact = detections(copy.deepcopy(model).double(), pixels.double())
    single = paired(detections(model, pixels), exact)
    assert len(exact.scores) > 200
    assert len(exact.labels.unique()) > 3
    for backend in ("fused", "reference"):
        with ops.backend(backend):
            found = Detections(*predictor.predict(photo, model.score_thresh))
        assert len(found.scores) == model.detections_per_img
        # Any others take the places of torchvision's empty boxes, and so come last.
        found = paired(Detections(*(column[: len(exact.scores)] for column in found)), exact)
        assert torch.equal(found.labels, exact.labels)
        for own, usual, wanted in zip(found[:2], single[:2], exact[:2], strict=True):
            assert (own - wanted).abs().max() <= _tolerance(usual, wanted)


@pytest.mark.parametrize("entry", PUBLISHED)
def test_the_config_is_the_one_that_training_composes(entry):
    composed = compose(f"model={entry}", "data=folder", "recipe=none")["model"]
    assert entry_config(entry) == composed | {"name": entry}


@pytest.mark.parametrize("entry", ENTRIES)
def test_raw_outputs_are_torchvisions(entry, tmp_path, winograd_at_any_size):
    """In float64, where rounding cannot hide a fault."""
    theirs, is_lite = copy.deepcopy(reference(entry)).double(), entry == "ssdlite_coco"
    size = (320, 320) if is_lite else (160, 96)
    pixels = F.interpolate(torch.rand(1, 3, 20, 20).double(), size, mode="bilinear")
    offsets, logits, anchors = raw_outputs(theirs, pixels)
    torch.save(theirs.state_dict(), tmp_path / "weights.pth")
    model = build_model(entry_config(entry), NAMES, size).double().eval()
    load_pretrained(model, str(tmp_path / "weights.pth"), NAMES)
    units = 1 if is_lite else torch.tensor([10, 10, 5, 5])
    for backend in ("fused", "reference"):
        with ops.backend(backend):
            own = model(normalised(pixels))
        assert relative_error(own.offsets, offsets * units) <= EPS
        assert relative_error(own.logits, logits[..., [0] * is_lite + IDS]) <= EPS
        assert relative_error(to_corners(own.anchors), anchors) <= 2 * EPS  # both are float32


@pytest.mark.parametrize("size", [(800, 1088), (1344, 768), (32, 1344)])
def test_retinanets_anchors_are_torchvisions_at_any_of_its_sizes(size):
    sides = [tuple(-(-side // 2**level) for side in size) for level in range(3, 8)]
    images = ImageList(torch.empty(0, 3, *size), [size])
    expected = _default_anchorgen()(images, [torch.empty(0, 1, *own) for own in sides])[0]
    spec, strides = (
        AnchorSpec(**entry_config("ssd_resnet_coco")["anchors"]),
        [8, 16, 32, None, None],
    )
    anchors = tile_anchors(spec.shapes(5, size, strides), sides, strides, size, spec.layout)
    assert torch.equal(to_corners(anchors), expected)


@pytest.mark.parametrize("entry", ENTRIES)
def test_its_settings_and_classes_are_torchvisions(entry, loaded):
    model, predictor = reference(entry), loaded(entry)
    assert predictor.model.postprocess.model_dump() == {
        "score_threshold": model.score_thresh,
        "candidates_per_class": model.topk_candidates,
        "nms_iou": model.nms_thresh,
        "max_detections": model.detections_per_img,
    }
    resizing = model.transform
    limits = None if resizing.fixed_size else (*resizing.min_size, resizing.max_size)
    assert predictor.side_limits == limits
    assert resizing.fixed_size in (None, predictor.framing.size)
    assert (len(predictor.classes), predictor.classes[::79]) == (80, ["person", "toothbrush"])
    record = predictor.model.backbone.weights_record
    assert (record.source, "BSD-3-Clause" in record.licence) == (PUBLISHED[entry].name, True)


def test_ssdlite_finds_what_torchvision_finds_in_a_photo(loaded, photos):
    photo = Image.open(photos[0]).crop((40, 100, 340, 330))  # Enlarging takes the same filter.
    model = reference("ssdlite_coco")
    assert_finds_what_torchvision_finds(loaded("ssdlite_coco"), model, photo, to_tensor(photo))
    mirrored = detections(model, to_tensor(photo).flip(2))
    assert not torch.equal(mirrored.labels[:20], detections(model, to_tensor(photo)).labels[:20])


@pytest.mark.slow
def test_a_larger_photo_differs_only_by_the_antialiasing(loaded, photos):
    model, photo = copy.deepcopy(reference("ssdlite_coco")), Image.open(photos[70])
    assert min(photo.size) > 320

    def antialiased(image, target):
        return F.interpolate(image[None], 320, mode="bilinear", antialias=True)[0], target

    model.transform.resize = antialiased
    assert_finds_what_torchvision_finds(loaded("ssdlite_coco"), model, photo, to_tensor(photo))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "window"),
    [((800, 1333), None), ((200, 333), (90, 100, 280, 243)), ((200, 333), (90, 100, 151, 400))],
    ids=["full size", "wide", "the longer side limits"],
)
def test_retinanet_finds_what_torchvision_finds_in_a_photo(loaded, photos, limits, window):
    model, predictor = copy.deepcopy(reference("ssd_resnet_coco")), loaded("ssd_resnet_coco")
    predictor, photo = copy.copy(predictor), Image.open(photos[0]).crop(window)
    predictor.side_limits = limits
    model.transform.min_size, model.transform.max_size = limits[:1], limits[1]
    assert_finds_what_torchvision_finds(predictor, model, photo, to_tensor(photo))


@pytest.mark.parametrize("entry", ENTRIES)
def test_fine_tuning_keeps_the_boxes_and_the_classes_of_the_same_name(entry, loaded, tmp_path):
    classes, whole = ["dog", "newt", "person"], loaded(entry).model
    model = build_model(entry_config(entry), classes, loaded(entry).framing.size).eval()
    with hub_with(tmp_path, entry):
        record = load_pretrained(model, True, classes)
    assert record.parts == ("backbone", "neck", "head")
    images, first = torch.randn(2, 3, *SMALL), int(entry == "ssdlite_coco")
    new, old = model(images), whole(images)
    torch.testing.assert_close(new.offsets, old.offsets)
    rows = [first + NAMES.index(name) for name in ("dog", "person")]
    torch.testing.assert_close(new.logits[..., [first, first + 2]], old.logits[..., rows])
    assert model.boxes_and_scores(new)[1][..., 1].max() <= 0.01


def test_a_file_for_other_classes_gives_its_boxes_and_no_class(tmp_path, loaded):
    state = {
        key: tensor.unflatten(0, (-1, len(SLOTS)))[:, :3].flatten(0, 1)
        if re.match(r"head\.classification_head\.module_list\.\d\.1", key)
        else tensor
        for key, tensor in reference("ssdlite_coco").state_dict().items()
    }
    torch.save({"model": state}, tmp_path / "own.pth")
    model = build_model(entry_config("ssdlite_coco"), ["person", "b"], (320, 320)).eval()
    record = load_pretrained(model, str(tmp_path / "own.pth"), ["person", "b"])
    assert (record.licence, record.std) == (None, (0.5, 0.5, 0.5))
    images = torch.randn(1, 3, *SMALL)
    torch.testing.assert_close(model(images).offsets, loaded("ssdlite_coco").model(images).offsets)
    assert model.boxes_and_scores(model(images))[1].max() <= 0.01
    torch.save(state, LITE.cached_file)
    with pytest.raises(UserError, match="has other classes than COCO's"):
        fusedet.load("ssdlite_coco")


def test_a_model_with_other_parts_takes_the_backbone(tmp_path, caplog):
    config = entry_config("ssdlite_coco") | {"neck": {"_target_": "fusedet.models.FeaturePyramid"}}
    model = build_model(config, ["dog"], SMALL)
    with hub_with(tmp_path, "ssdlite_coco"), caplog.at_level(logging.INFO, "fusedet"):
        record = load_pretrained(model, str(LITE.cached_file), ["dog"])
    assert (record.parts, "COCO" in record.licence) == (("backbone",), True)
    assert "takes only the backbone" in caplog.text


def test_without_a_network_the_error_says_where_the_file_goes(tmp_path):
    file = tmp_path / "hub" / "checkpoints" / "ssdlite320_mobilenet_v3_large_coco-a79551df.pth"
    cure = re.escape(f"fetch {LITE.weights.url} elsewhere and save it as {file}.")
    with pytest.raises(UserError, match=f"Network is unreachable\n.*{cure}"):
        fusedet.load("ssdlite_coco")
    for write in (lambda: file.write_bytes(b"<html>"), lambda: torch.save({}, file)):
        write()
        with pytest.raises(UserError, match=re.escape(f"{file} cannot be read as SSDLite")):
            fusedet.load("ssdlite_coco")


def test_a_file_for_other_anchors_is_refused():
    state = reference("ssdlite_coco").state_dict()
    with pytest.raises(UserError, match="other anchors than the 6 in a cell"):
        LITE.converted(
            {key: t[:16] if "regression" in key and t.dim() else t for key, t in state.items()}
        )


def test_a_folder_goes_before_the_entry_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ssdlite_coco").mkdir()
    with pytest.raises(UserError, match="is a folder without checkpoints"):
        fusedet.load("ssdlite_coco")
