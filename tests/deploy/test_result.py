import gc
import json
import pickle
import sys
import weakref
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import fusedet
from fusedet.deploy import result
from fusedet.detection import Detections
from fusedet.errors import UserError
from tests.data.files import image
from tests.deploy.checkpoints import TINY_CLASSIFIER, TRAINED, untrained
from tests.deploy.test_predictor import PIXELS, assert_same


@pytest.fixture(scope="module")
def detector():
    return fusedet.load(TRAINED, "cpu")


def test_it_is_still_the_released_tuple(detector):
    boxes, scores, labels = found = detector.predict(PIXELS, 0.05)
    assert isinstance(found, Detections)
    assert (list(found._asdict()), boxes.dtype) == (["boxes", "scores", "labels"], torch.float32)
    assert repr(found) == repr(Detections(boxes, scores, labels))
    assert_same(type(found)(*found), found)
    for copied in (pickle.loads(pickle.dumps(found)), found._replace(scores=scores.clone())):
        assert_same(copied, found)
        assert copied.names == [detector.classes[label] for label in labels]


def test_json(detector):
    found = detector.predict(PIXELS, 0.05)
    values = json.loads(found.to_json())
    assert (values["names"], values["labels"]) == (found.names, found.labels.tolist())
    np.testing.assert_allclose(values["boxes"], found.boxes, rtol=0, atol=1e-3)
    np.testing.assert_allclose(values["scores"], found.scores, rtol=0, atol=1e-6)
    assert json.loads(detector.predict(PIXELS, 1).to_json()) == {key: [] for key in values}


def test_it_plots_on_an_upright_copy_and_shows_in_a_notebook(detector, tmp_path):
    exif, given = Image.Exif(), Image.fromarray(PIXELS)
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "a.png", exif=exif)
    found = detector.predict(tmp_path / "a.png", 0.05)
    changed = (np.asarray(found.plot()) != PIXELS).any(axis=2)
    _, y0, x1, y1 = found.boxes[0].int().tolist()
    assert changed[y0:y1, x1 - 1].all()
    assert not changed.all()
    assert detector.predict(given, 0.05).plot() == found.plot() != given
    assert detector.predict(PIXELS / 255, 0.05).plot() == found.plot()
    assert detector.predict(PIXELS, 1).plot() == given
    assert Image.open(BytesIO(found._repr_jpeg_())).size == given.size


def test_results_do_not_keep_a_long_stream_of_images_alive(detector, monkeypatch):
    monkeypatch.setattr(result, "_LATEST_PIXELS", 2 * PIXELS[..., 0].size)
    images = [PIXELS.copy() for _ in range(5)]
    references, results, kept = list(map(weakref.ref, images)), detector.predict(images), images[1]
    del images
    gc.collect(0)
    assert [reference() is not None for reference in references] == [False, True, False, True, True]
    with pytest.raises(UserError, match=r"Call plot\(image\)"):
        results[0].plot()
    assert results[0]._repr_jpeg_() is None
    assert results[0].plot(kept) == results[1].plot() == results[4].plot()


def test_supervision(detector):
    supervision = pytest.importorskip("supervision")
    found = detector.predict(PIXELS, 0.05)
    converted = found.to_supervision()
    assert isinstance(converted, supervision.Detections)
    columns = converted.xyxy, converted.confidence, converted.class_id
    assert_same([torch.tensor(column) for column in columns], found)
    assert converted["class_name"].tolist() == found.names
    assert len(detector.predict(PIXELS, 1).to_supervision()) == 0


def test_without_supervision_it_says_what_to_install(detector, monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(UserError, match="pip install supervision"):
        detector.predict(PIXELS).to_supervision()


def test_a_folder_and_a_glob(detector, tmp_path):
    folder = tmp_path / "photos [1]"
    paths = [image(folder / name) for name in ("[a].png", "b.jpg", "sub/c.jpg")]
    image(folder / ".hidden.jpg")

    def found(source):
        return [own.path for own in detector.predict(source)]

    assert found(folder) == found(f"{folder}/**") == paths
    assert (found(f"{folder}/*.jpg"), found(folder / "**" / "*.jpg")) == (paths[1:2], paths[1:])
    assert detector.predict(paths[0]).path == paths[0]
    with pytest.raises(UserError, match=r"\*\.bmp matches no images"):
        found(folder / "*.bmp")


def test_classes_are_chosen_before_the_cap(detector, monkeypatch):
    every = detector.predict(PIXELS, 0.01)
    label = next(label for label in every.labels.tolist() if label != every.labels[0])
    expected = Detections(*(column[every.labels == label][:1] for column in every))
    capped = detector.model.postprocess.model_copy(update={"max_detections": 1})
    monkeypatch.setattr(detector.model, "postprocess", capped)
    for classes in ([detector.classes[label]], detector.classes[label], label, np.array([label])):
        assert_same(detector.predict(PIXELS, 0.01, classes=classes), expected)
    assert detector.predict(PIXELS, 0.01).labels.tolist() == every.labels[:1].tolist()


def test_the_nms_threshold_holds_for_one_call(detector, monkeypatch):
    usual, strict = detector.predict(PIXELS, 0.03), detector.predict(PIXELS, 0.03, nms_iou=0.1)
    assert len(strict.scores) < len(usual.scores)
    assert_same(detector.predict(PIXELS, 0.03), usual)
    own = detector.model.postprocess.model_copy(update={"nms_iou": 0.1})
    monkeypatch.setattr(detector.model, "postprocess", own)
    assert_same(strict, detector.predict(PIXELS, 0.03))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["cat"]}, "no class 'cat'. Choose among"),
        ({"classes": [3]}, "no class 3"),
        ({"classes": []}, "empty"),
        ({"nms_iou": 50}, "nms_iou=50"),
    ],
)
def test_bad_options_are_refused(detector, options, message):
    with pytest.raises(UserError, match=message):
        detector.predict(PIXELS, **options)


def test_a_classifiers_result(tmp_path):
    classifier = fusedet.load(untrained(tmp_path / "a.ckpt", *TINY_CLASSIFIER), "cpu")
    found = classifier.predict(PIXELS)
    assert json.loads(found.to_json())["names"] == [classifier.classes[i] for i in found.labels]
    assert np.array_equal(np.asarray(found.plot())[-len(PIXELS) :], PIXELS)
    with pytest.raises(UserError, match="classes is for detectors"):
        classifier.predict(PIXELS, classes=[0])
