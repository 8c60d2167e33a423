import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import fusedet
from fusedet.deploy.export.self_check import generated_images
from fusedet.errors import UserError
from tests.deploy.checkpoints import TINY_CLASSIFIER, TRAINED, untrained
from tests.programs import run_python

# Wide enough to be shrunk before it is rendered.
PIXELS = generated_images((90, 200))[0].pixels.copy()
GREY = PIXELS[..., 1]


@pytest.fixture(scope="module")
def detector():
    return fusedet.load(TRAINED, "cpu")


def assert_same(found, expected):
    assert len(expected.scores) > 0
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


FORMS = {
    "pillow": lambda: Image.fromarray(PIXELS),
    "hwc": lambda: PIXELS,
    "chw": lambda: PIXELS.transpose(2, 0, 1),
    "negative strides": lambda: PIXELS[..., ::-1].copy()[..., ::-1],
    "float64": lambda: PIXELS / 255,
    "alpha": lambda: np.dstack([PIXELS, GREY]),
    "tensor": lambda: torch.tensor(PIXELS).permute(2, 0, 1),
    "half": lambda: (torch.tensor(PIXELS) / 255).half().requires_grad_(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_an_image_gives_what_its_file_does(detector, tmp_path, form):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    assert_same(detector.predict(FORMS[form](), 0.01), detector.predict(tmp_path / "a.png", 0.01))


@pytest.mark.parametrize("grey", [GREY, GREY[None], GREY[..., None], np.dstack([GREY, GREY // 2])])
def test_grey_is_three_equal_channels(detector, grey):
    assert_same(detector.predict(grey, 0.01), detector.predict(np.dstack([GREY] * 3), 0.01))


def test_exif_turns_files_and_pillows_images_upright(detector, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "a.png", exif=exif)
    expected = detector.predict(PIXELS, 0.01)
    assert expected.boxes.amax(dim=0)[2:].tolist() == pytest.approx([200, 90], rel=0.2)
    assert_same(detector.predict(str(tmp_path / "a.png"), 0.01), expected)
    with Image.open(tmp_path / "a.png") as image:
        assert_same(detector.predict(image, 0.01), expected)
        assert image.size == (90, 200)


def test_many_images_give_a_list_in_their_order(detector):
    images = [PIXELS, PIXELS[:50, :70], PIXELS[::-1]]
    alone = [detector.predict(image, 0.05) for image in images]
    torch.testing.assert_close(detector.predict(iter(images), 0.05, batch_size=2), alone)
    torch.testing.assert_close(detector.predict(np.stack(images[::2]), 0.05), alone[::2])
    assert detector.predict([]) == []


def test_the_threshold_keeps_the_higher_scores(detector):
    scores = detector.predict(PIXELS, 0.01).scores
    assert torch.equal(detector.predict(PIXELS, float(scores[5])).scores, scores[:5])
    assert detector.predict(PIXELS, 1).boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (PIXELS[:3, :, :], {}, "first or last. Pass layout="),
        (PIXELS, {"layout": "CHW"}, "not HW, nor CHW"),
        (PIXELS, {"layout": "NHWC"}, "must be 'HWC' or 'CHW'"),
        (np.zeros((9, 9, 9), np.uint8), {}, "several images as a list"),
        (PIXELS[:0], {}, "no pixels"),
        (PIXELS.astype(float), {}, "Divide by 255"),
        (np.full((9, 9), np.nan), {}, "from 0 to 1"),
        (PIXELS.astype(int), {}, "int64.*Give uint8"),
        ([PIXELS, None], {}, r"images\[1\] is of type NoneType"),
        ("missing.jpg", {}, "missing.jpg is not a file"),
        (__file__, {}, "cannot be decoded"),
        (PIXELS, {"score_threshold": 50}, "score_threshold=50"),
        (PIXELS, {"batch_size": 0}, "batch_size=0"),
    ],
)
def test_unclear_input_is_refused(detector, image, options, message):
    with pytest.raises(UserError, match=message):
        detector.predict(image, **options)


def test_layout_settles_an_ambiguous_shape(detector):
    strip = PIXELS[:3]
    assert_same(
        detector.predict(strip, 0.01, layout="HWC"), detector.predict(Image.fromarray(strip), 0.01)
    )


def test_the_averaged_weights_are_used_and_the_callers_generator_stays(detector, tmp_path):
    content = torch.load(TRAINED)
    weights = detector.model.state_dict()
    content["state_dict"] = {f"average.{key}": value for key, value in weights.items()}
    content["state_dict"] |= {f"model.{key}": 0 * value for key, value in weights.items()}
    torch.save(content, tmp_path / "ema.ckpt")
    state = torch.get_rng_state()
    averaged = fusedet.load(tmp_path / "ema.ckpt", "cpu")
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(averaged.predict(PIXELS, 0.01), detector.predict(PIXELS, 0.01))


def test_a_classifier_ranks_its_classes(tmp_path):
    classifier = fusedet.load(untrained(tmp_path / "a.ckpt", *TINY_CLASSIFIER), "cpu")
    scores, labels = classifier.predict(PIXELS)
    assert sorted(labels.tolist()) == [0, 1, 2]
    assert scores.tolist() == sorted(scores.tolist(), reverse=True)
    assert scores.sum() == pytest.approx(1)


@pytest.mark.gpu
def test_a_gpu_gives_the_same_best_box(detector):
    found = fusedet.load(TRAINED, "cuda").predict(PIXELS, 0.01)
    expected = detector.predict(PIXELS, 0.01)
    torch.testing.assert_close(found.boxes[0], expected.boxes[0], rtol=0, atol=0.01)


@pytest.mark.slow
def test_it_needs_neither_lightning_nor_hydra(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    code = """
import sys
sys.modules.update(lightning=None, hydra=None, omegaconf=None)
import fusedet
print(len(fusedet.load(sys.argv[1]).predict(sys.argv[2], 0.01).boxes))
"""
    assert int(run_python(code, TRAINED, tmp_path / "a.png").stdout) > 0
