"""A model for deep images gives what it would give for their 8-bit twins, wherever it is used."""

import json
import logging
import shutil

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from fusedet import load
from fusedet.checkpoints.migrations import FORMAT_VERSION
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.data.scaling import Scaling
from fusedet.data.shapes import Shapes
from fusedet.errors import UserError
from tests.cli.conftest import fusedet, metrics_of, train
from tests.data.test_pixels import THERMAL, WRITERS, thermal, tiff
from tests.deploy.checkpoints import TRAINED, edited
from tests.deploy.videos import scene

CURRENT = TRAINED.with_name(f"format_{FORMAT_VERSION}.ckpt")
SPECTRAL = {"pixel_range": list(THERMAL.pixel_range), "bands": [5, 3, 1]}
QUICK = ("ops=reference", "trainer.accelerator=cpu")


def spectral(pixels):
    """Five bands, which `SPECTRAL` turns into these pixels."""
    return thermal(pixels)[..., [2, 0, 1, 1, 0]]


def assert_same(found, expected):
    assert len(expected.scores)
    torch.testing.assert_close(tuple(found), tuple(expected), rtol=0, atol=0)


def twins(tmp_path):
    """A folder of shapes, and the same in five deep bands."""
    plain = Shapes(train=4, val=3, test=1).folder()
    for path in shutil.copytree(plain, tmp_path / "deep").rglob("*.png"):
        tiff(path, spectral(np.asarray(Image.open(path))))
    return plain, tmp_path / "deep"


@pytest.mark.parametrize("tile", [False, True])
def test_files_arrays_and_tensors_have_the_stored_scaling(tmp_path, tile):
    detector = load(edited(tmp_path / "a.ckpt", source=CURRENT, **SPECTRAL), "cpu").with_tiles(tile)
    expected, values = detector.predict(scene(0), 0.01), spectral(scene(0))
    tensor = torch.from_numpy(values.astype(np.float32)).permute(2, 0, 1)
    for image in (
        tiff(tmp_path / "a.tif", values),
        values,
        values.astype(int),
        tensor,
        scene(0) / 255,
    ):
        assert_same(found := detector.predict(image, 0.01), expected)
        assert found.plot() == expected.plot()


def test_an_opened_file_keeps_the_bits_that_pillow_would_drop(tmp_path):
    ckpt = edited(tmp_path / "a.ckpt", source=CURRENT, pixel_range=SPECTRAL["pixel_range"])
    detector = load(ckpt, "cpu")
    with Image.open(WRITERS["png"](tmp_path / "a.png", thermal(scene(0)))) as image:
        assert_same(detector.predict(image, 0.01), detector.predict(scene(0), 0.01))


def test_an_image_outside_of_the_range_is_reported(tmp_path, caplog):
    detector = load(edited(tmp_path / "a.ckpt", source=CURRENT, pixel_range=[-7, 300]), "cpu")
    caplog.clear()
    detector.predict(scene(0).astype(np.int16))
    assert not caplog.text
    detector.predict(thermal(scene(0)))
    assert "outside of data.pixel_range=[-7,300]" in caplog.text


@pytest.mark.parametrize("version", [1, 2])
def test_earlier_formats_keep_their_scaling(tmp_path, version):
    detector = load(TRAINED.with_name(f"format_{version}.ckpt"), "cpu")
    values = scene(0)[..., 0].astype(np.uint16) * 8
    Image.fromarray(values).save(tmp_path / "a.png")
    of_12_bits = (values * (255 / 4095)).round().astype(np.uint8)
    assert_same(detector.predict(tmp_path / "a.png", 0.01), detector.predict(of_12_bits, 0.01))


def test_each_page_gets_its_result(tmp_path, refused):
    (source := tmp_path / "source").mkdir()
    pages = [scene(number) for number in (0, 9, 18)]
    tifffile.imwrite(source / "a.tif", np.stack(pages))
    Image.fromarray(pages[1]).save(source / "b.png")
    detector = load(TRAINED, "cpu")
    found, expected = detector.predict(source / "a.tif", 0.05), detector.predict(pages, 0.05)
    for own, other in zip(found, expected, strict=True):
        assert_same(own, other)
        assert own.plot() == other.plot()
    assert [result.page for result in detector.predict(source)] == [1, 2, 3, None]
    with pytest.raises(UserError, match=r"images\[0\]: .* has 3 pages"):
        detector.predict([source / "a.tif"])

    command = (
        "predict",
        f"ckpt={TRAINED}",
        f"source={source}",
        "score_threshold=0.05",
        "device=cpu",
    )
    refused("several pages", *command, "labels=yolo", "run_dir=out")
    fusedet(*command, "run_dir=out")
    images = json.loads((tmp_path / "out/images.json").read_text())
    assert [(i["id"], i.get("page"), i["picture"]) for i in images] == [
        *((n, n, f"drawn/a_000{n}.jpg") for n in (1, 2, 3)),
        (4, None, "drawn/b.jpg"),
    ]
    boxes = json.loads((tmp_path / "out/predictions.json").read_text())
    for page, other in enumerate(expected, start=1):
        scores = [box["score"] for box in boxes if box.get("page") == page]
        assert scores == pytest.approx(other.scores.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("licence", "is_named"),
    [("cc-by-nc-4.0", True), ("CC BY-NC-SA", True), ("Non-Commercial", True), ("ncsa", False)],
)
def test_non_commercial_weights_are_named_as_they_load(tmp_path, caplog, licence, is_named):
    content = torch.load(CURRENT)
    content["fusedet"]["config"]["model"]["weights"]["licence"] = licence
    torch.save(content, tmp_path / "a.ckpt")
    load(tmp_path / "a.ckpt", "cpu")
    assert (f"non-commercial licence ({licence})" in caplog.text) == is_named


@pytest.mark.slow
@pytest.mark.parametrize("tile", ["false", "true"])
def test_eval_predict_and_audit_use_the_stored_scaling(tmp_path, tile):
    ckpt, written = edited(tmp_path / "a.ckpt", source=CURRENT, **SPECTRAL), []
    for number, data in enumerate(twins(tmp_path)):
        keys = (f"ckpt={ckpt}", f"data={data}", f"tile={tile}")
        fusedet("eval", *keys, *QUICK, f"run_dir={number}/eval")
        fusedet("predict", *keys, "score_threshold=0.05", "device=cpu", f"run_dir={number}/predict")
        fusedet("audit", *keys, "device=cpu", f"run_dir={number}/audit")
        patterns = ("*/predictions.json", "eval/worst_images.png", "*/drawn/*", "audit/*.png")
        files = [file for p in patterns for file in sorted((tmp_path / str(number)).glob(p))]
        written.append([file.read_bytes() for file in files])
    assert len(written[0]) >= 6
    assert written[0] == written[1]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "pt2"])
def test_an_exported_file_has_the_scaling_and_the_weights_terms(tmp_path, caplog, format):
    content = torch.load(edited(tmp_path / "a.ckpt", source=CURRENT, **SPECTRAL))
    terms = {"source": "some/weights", "licence": "cc-by-nc-4.0"}
    content["fusedet"]["config"]["model"]["weights"] |= terms
    torch.save(content, tmp_path / "a.ckpt")
    fusedet("export", "ckpt=a.ckpt", f"format={format}", "run_dir=out")
    with caplog.at_level(logging.WARNING):
        detector = load(tmp_path / "out" / f"model.{format}")
    assert "non-commercial licence (cc-by-nc-4.0)" in caplog.text
    assert (SPECTRAL | {"weights": terms}).items() <= detector.model.metadata.items()
    assert_same(detector.predict(spectral(scene(0)), 0.01), detector.predict(scene(0), 0.01))
    del detector.model.metadata["format_version"]  # as in a file of an earlier release
    detector.model.metadata.pop("split")
    assert detector.model.describe().scaling.pixel_range == "legacy"


@pytest.mark.slow
def test_a_run_trains_on_its_scaling_and_hands_it_on(tmp_path, capsys):
    plain, deep = twins(tmp_path)
    keys = (*QUICK, "trainer.max_epochs=1")
    train(tmp_path / "plain", f"data={plain}", *keys)
    given = ("data.pixel_range=[7800,8310]", "data.bands=[5,3,1]")
    train(tmp_path / "given", f"data={deep}", *keys, *given)
    for run in ("plain", "given"):
        fusedet("train", f"resume={run}", "trainer.max_epochs=2")
    first, second = (
        read_checkpoint(tmp_path / r / "checkpoints/last.ckpt") for r in ("plain", "given")
    )
    torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=0)
    assert metrics_of(tmp_path / "plain")["coco"] == metrics_of(tmp_path / "given")["coco"]
    for name, key in (("tuned", "model.pretrained=given"), ("taught", "teacher=given")):
        train(tmp_path / name, f"data={deep}", *keys, key)
        assert read_checkpoint(tmp_path / name).scaling == Scaling(THERMAL.pixel_range, (5, 3, 1))
    train(tmp_path / "measured", f"data={deep}", *keys, "data.bands=2")
    low, high = read_checkpoint(tmp_path / "measured").scaling.pixel_range
    assert 7800 <= low < high <= 8310
    assert f"data.pixel_range=[{low:g},{high:g}], as measured" in "".join(capsys.readouterr())
