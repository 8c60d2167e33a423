"""What the model is shown of images that are not 8-bit grey or RGB."""

import struct
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from fusedet.data import read_folder
from fusedet.data.config import DataConfig
from fusedet.data.images import count_pages, decode_image, inspect_image, read_pages
from fusedet.data.limits import LimitError
from fusedet.data.pixel_range import choose_scaling
from fusedet.data.scaling import Scaling
from fusedet.errors import UserError
from fusedet.settings import checked
from tests.data.files import write

RGB = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
GREY = RGB[..., :1]
RAMP = np.linspace(0, 1, 60 * 90).reshape(60, 90)
THERMAL = Scaling((7800.0, 8310.0))


def thermal(pixels):
    """The values that `THERMAL` turns into these pixels."""
    return 7800 + 2 * pixels.astype(np.uint16)


def tiff(path, values, **options):
    """Writes [H, W, bands] as one page."""
    options.setdefault("photometric", "rgb" if values.shape[2] == 3 else "minisblack")
    if values.shape[2] == 1:
        values, options["planarconfig"] = values[..., 0], None
    elif options.setdefault("planarconfig", "contig") == "separate":
        values = np.moveaxis(values, 2, 0)
    tifffile.imwrite(path, values, **options)
    return path


def pnm(path, values):
    kind = 6 if values.shape[2] == 3 else 5
    write(path, f"P{kind}\n# 12 34\n30 20\n16383\n".encode() + values.astype(">u2").tobytes())


WRITERS = {
    "png": lambda path, v: write(path, imagecodecs.png_encode(v)),
    "jp2": lambda path, v: write(path, imagecodecs.jpeg2k_encode(v, reversible=True)),
    "pnm": pnm,
    "tiff": tiff,
    "planar": lambda path, v: tiff(path, v, planarconfig="separate"),
    "lzw": lambda path, v: tiff(path, v, compression="lzw", predictor=True, byteorder=">"),
    "tiled": lambda path, v: tiff(path, v, tile=(16, 16), compression="zstd", bigtiff=True),
    "no colours": lambda path, v: tiff(path, v, photometric="minisblack"),
    "uint32": lambda path, v: tiff(path, v.astype(np.uint32)),
    "float64": lambda path, v: tiff(path, v.astype(np.float64)),
}


@pytest.mark.parametrize("pixels", [RGB, GREY], ids=["colour", "grey"])
@pytest.mark.parametrize("kind", WRITERS)
def test_every_deep_format_keeps_all_of_its_bits(tmp_path, kind, pixels):
    WRITERS[kind](path := tmp_path / "a", thermal(pixels))
    assert np.array_equal(decode_image(path, None, THERMAL), np.broadcast_to(pixels, RGB.shape))
    assert inspect_image(path).is_deep
    with pytest.raises(UserError, match="cannot be decoded"):
        inspect_image(write(path, path.read_bytes()[: path.stat().st_size // 2]))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_images_are_turned_as_pillow_turns_others(tmp_path, orientation):
    (plain := Image.fromarray(RGB)).getexif()[ExifTags.Base.Orientation] = orientation
    expected = np.asarray(ImageOps.exif_transpose(plain))
    tiff(tmp_path / "a.tif", thermal(RGB), extratags=[(274, "H", 1, orientation)])
    Image.fromarray(thermal(GREY)[..., 0]).save(tmp_path / "a.png", exif=plain.getexif())
    plain.convert("CMYK").save(tmp_path / "b.tif", exif=plain.getexif())
    for name in ("a.tif", "a.png", "b.tif"):
        assert np.array_equal(
            decode_image(tmp_path / name, None, THERMAL)[..., 0], expected[..., 0]
        )
        assert inspect_image(tmp_path / name)[:2] == expected.shape[:2]


def test_zero_may_be_white_and_a_value_may_mean_no_data(tmp_path):
    negative = tiff(tmp_path / "a.tif", 65535 - thermal(GREY), photometric="miniswhite")
    assert np.array_equal(decode_image(negative, None, THERMAL)[..., :1], GREY)
    values = np.float32([[[9999], [np.nan], [7902], [np.inf]]])
    path = tiff(tmp_path / "b.tif", values, extratags=[(42113, "s", 0, "9999")])
    assert decode_image(path, None, THERMAL)[0, :, 0].tolist() == [0, 0, 51, 255]


@pytest.mark.parametrize("planes", ["contig", "separate"])
def test_bands_are_chosen_or_asked_for(tmp_path, planes):
    values = np.dstack([RGB, 255 - RGB])[..., :5]
    path = tiff(tmp_path / "a.tif", values, planarconfig=planes)
    assert np.array_equal(decode_image(path, None, Scaling(bands=(5, 3, 1))), values[..., 4::-2])
    assert np.array_equal(decode_image(path, None, Scaling(bands=(4,))), values[..., [3, 3, 3]])
    with pytest.raises(UserError, match=r"a\.tif has 5 bands.*data\.bands"):
        decode_image(path)
    with pytest.raises(UserError, match=r"names band 6, but .*a\.tif has 5"):
        decode_image(path, None, Scaling(bands=(6,)))


def pages_of(path):
    pages = [page.pixels for page in read_pages(path, None, THERMAL)]
    assert len(pages) == count_pages(path)
    return pages


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.tif", "RGB"), ("a.tif", "P"), ("a.tif", "1"), ("a.gif", "L"), ("a.png", "RGB")],
)
def test_every_page_and_frame_is_read(tmp_path, name, mode):
    images = [Image.fromarray(np.roll(RGB, shift, 0)).convert(mode) for shift in range(3)]
    images[0].save(tmp_path / name, save_all=True, append_images=images[1:])
    assert np.array_equal(pages_of(tmp_path / name), [image.convert("RGB") for image in images])


def test_overviews_and_a_jpegs_previews_are_no_pages(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(RGB[::2, ::2], subfiletype=1)
        file.write(RGB)
    assert np.array_equal(pages_of(tmp_path / "a.tif"), [RGB])
    (image := Image.fromarray(RGB)).save(tmp_path / "a.mpo", save_all=True, append_images=[image])
    assert len(pages_of(tmp_path / "a.mpo")) == 1


@pytest.mark.parametrize(("kind", "axes"), [("imagej", "ZCYX"), ("ome", "CZYX")])
def test_a_microscopes_channels_are_bands(tmp_path, kind, axes):
    slices = np.stack([RGB, RGB[::-1]])
    stored = thermal(slices).transpose(["ZYXC".index(axis) for axis in axes])
    options = {kind: True, "metadata": {"axes": axes}, "photometric": "minisblack"}
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert np.array_equal(pages_of(tmp_path / "a.tif"), slices)


@pytest.mark.parametrize(("side", "message"), [(17_000, "pixels"), (16_000, "4 GB of values")])
def test_a_huge_tiff_is_refused_from_its_header(tmp_path, side, message):
    path = tiff(tmp_path / "a.tif", np.zeros((8, 8, 9), np.uint16), metadata=None)
    with tifffile.TiffFile(path) as file:
        offsets = [file.pages[0].tags[name].valueoffset for name in ("ImageWidth", "ImageLength")]
    content = bytearray(path.read_bytes())
    for offset in offsets:
        struct.pack_into("<I", content, offset, side)
    with pytest.raises(LimitError, match=message):
        inspect_image(write(path, bytes(content)))


INK = np.pad(np.full((10, 10), 255, np.uint8), ((5, 5), (5, 15)))


@pytest.mark.parametrize(("shade", "ground"), [(0, 255), (128, 255), (255, 0)])
@pytest.mark.parametrize("name", ["LA.png", "RGBA.png", "P.gif", "RGBA.tif", "deep.png"])
def test_a_drawing_in_alpha_is_shown_on_a_ground_that_contrasts(tmp_path, name, shade, ground):
    drawing, path = np.dstack([np.full_like(INK, shade), INK]), tmp_path / name
    if name == "deep.png":
        write(path, imagecodecs.png_encode(drawing.astype(np.uint16) * 257))
    else:
        Image.fromarray(drawing).convert("LA" if name == "LA.png" else "RGBA").save(path)
    assert np.array_equal(decode_image(path)[..., 1], np.where(INK, shade, ground))


def test_black_and_white_ink_both_show(tmp_path):
    white = np.roll(INK, 12, axis=1)
    Image.fromarray(np.dstack([white, INK | white])).save(tmp_path / "a.png")
    assert decode_image(tmp_path / "a.png")[10, [2, 10, 22], 0].tolist() == [128, 0, 255]


@pytest.mark.parametrize("alpha", [0 * GREY, 0 * GREY + 255, GREY], ids=["zero", "opaque", "band"])
def test_a_fourth_band_that_is_no_cut_out_leaves_the_colours(tmp_path, alpha):
    Image.fromarray(np.dstack([RGB, alpha])).save(tmp_path / "a.png")
    assert np.array_equal(decode_image(tmp_path / "a.png"), RGB)


def test_the_legacy_scaling_is_that_of_the_earlier_releases(tmp_path):
    legacy, path = Scaling("legacy"), tmp_path / "a"
    for write_deep in (WRITERS["png"], tiff):
        write_deep(path, thermal(RGB))
        assert np.array_equal(decode_image(path, None, legacy), thermal(RGB) >> 8)
        for top, white in ((255, 255), (1000, 4095), (8000, 65535)):
            write_deep(path, values := (GREY / 255 * top).astype(np.uint16))
            expected = (values * (255 / white)).round()
            assert np.array_equal(decode_image(path, None, legacy)[..., :1], expected)
    tiff(path, np.int16([[[-1000], [0], [819]]]))
    assert decode_image(path, None, legacy)[0, :, 0].tolist() == [0, 0, 51]
    Image.fromarray(np.dstack([RGB, INK])).save(path, "PNG")
    assert np.array_equal(decode_image(path, None, legacy), RGB)


def folder(root, *images, val=None):
    """A data set with one box on each image, around the pixel (45, 30)."""
    named = {f"train/{n}": image for n, image in enumerate(images)}
    for name, values in (named | {"val/v": images[0] if val is None else val}).items():
        write(root / f"{name}.txt", "0 .5 .5 .05 .07")
        tiff(root / f"{name}.tif", np.atleast_3d(values))
    return read_folder(root)


def measured(root, *images, **options):
    return choose_scaling(Scaling(), folder(root, *images), **options).pixel_range


def ramp(low, high, dtype=np.uint16):
    return (low + (high - low) * RAMP).astype(dtype)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "expected"),
    [
        (7800, 8300, np.uint16, (7800, 8300)),
        (-1000, 400, np.int16, (-1000, 400)),
        (-100, 100, np.int8, (-100, 100)),
        (1e-6, 3e-6, np.float32, (1e-6, 3e-6)),
        (2**31, 2**31 + 300, np.uint32, (2**31, 2**31 + 300)),
        (100, 4000, np.uint16, (0, 4095)),
        (0.1, 0.9, np.float16, (0, 1)),
    ],
)
def test_the_range_is_measured_on_the_training_images(tmp_path, low, high, dtype, expected):
    data = folder(tmp_path, ramp(low, high, dtype), val=ramp(0, 60000))
    found = choose_scaling(Scaling(), data).pixel_range
    assert found == pytest.approx(expected, rel=0, abs=(high - low) / 255)


def test_hot_pixels_and_fill_values_do_not_set_the_range(tmp_path):
    hot, padded = ramp(7800, 8300), ramp(7800, 8300)
    hot[::20, ::30] = np.arange(9).reshape(3, 3) * 5000 + 20000
    assert measured(tmp_path, hot) == pytest.approx((7800, 8300), abs=2)
    padded[:, :30], padded[:, -1] = 0, 65535
    assert measured(tmp_path, padded) == pytest.approx((7675, 8425), abs=10)


def test_a_glare_in_one_image_does_not_set_the_range(tmp_path):
    glaring = ramp(7800, 8300)
    glaring[:20] = ramp(30000, 60000)[:20]
    images = (glaring, *[ramp(7800, 8300)] * 3)
    assert measured(tmp_path, *images) == pytest.approx((7800, 8300), abs=2)


def test_images_that_share_no_range_are_measured_one_by_one(tmp_path):
    assert measured(tmp_path, ramp(7800, 8300), ramp(8300, 8800)) == pytest.approx(
        (7800, 8800), abs=2
    )
    assert measured(tmp_path, ramp(7800, 8300), ramp(30000, 30500)) == "per_image"
    assert measured(tmp_path, ramp(0, 1, np.float32), ramp(0, 4095)) == "per_image"


def test_the_range_holds_small_hot_objects(tmp_path):
    scene = ramp(7800, 7900)
    scene[29:32, 44:47] = 8300
    assert measured(tmp_path, scene) == (7800, 8300)


def test_a_model_without_a_range_measures_each_image(tmp_path):
    assert measured(tmp_path, RGB) is None
    values = (pixels := RGB[..., :1].clip(20, 235)).astype(np.uint16) + 7800
    expected = ((pixels - 20) * (255 / 215)).round()
    assert np.array_equal(decode_image(tiff(tmp_path / "a.tif", values))[..., :1], expected)


def test_a_range_is_inherited_only_if_it_suits(tmp_path):
    scene, window = ramp(7900, 8100), Scaling((7990.0, 8010.0))
    for suiting in (THERMAL, window):
        assert measured(tmp_path, scene, tuned=suiting) == suiting.pixel_range
        assert measured(tmp_path, scene, teacher=suiting) == suiting.pixel_range
    assert measured(tmp_path, ramp(0, 4000), teacher=Scaling("legacy")) == "legacy"
    for other in (Scaling((-1000.0, 400.0)), Scaling((0.0, 65535.0)), Scaling("legacy")):
        assert measured(tmp_path, scene, tuned=other) == pytest.approx((7900, 8100), abs=1)
        with pytest.raises(UserError, match=r"teacher: it was trained with data\.pixel_range="):
            measured(tmp_path, scene, teacher=other)
    assert choose_scaling(window, folder(tmp_path, scene), tuned=THERMAL) == window
    assert measured(tmp_path, scene, resumed=True) is None


def test_bands_are_settled_before_training(tmp_path):
    data = folder(tmp_path, np.dstack([ramp(n * 1000, n * 1000 + 500) for n in range(1, 6)]))
    with pytest.raises(UserError, match="has 5 bands"):
        choose_scaling(Scaling(), data)
    chosen = choose_scaling(Scaling(), data, tuned=Scaling(bands=(4,)))
    assert (chosen.bands, chosen.pixel_range) == ((4,), pytest.approx((4000, 4500), abs=1))
    with pytest.raises(UserError, match=r"teacher: it was trained with data\.bands=\[4\]"):
        choose_scaling(Scaling(bands=(1,)), data, teacher=chosen)
    with pytest.raises(UserError, match="all the images are 8-bit"):
        choose_scaling(Scaling(bands=(1,)), folder(tmp_path, RGB))


@pytest.mark.parametrize(
    ("key", "values"), [("pixel_range", ([9, 1], [0, np.inf], 4095)), ("bands", ([1, 2], 0, "red"))]
)
def test_a_bad_key_is_refused(key, values):
    for value in values:
        keys = {"kind": "shapes", "image_size": 64, "batch_size": 1, key: value}
        with pytest.raises(UserError, match=f"data.{key}=.*it must be"):
            checked(DataConfig, keys, "data")


def test_training_says_that_it_takes_the_first_page(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([RGB, RGB]))
    write(tmp_path / "a.txt", "0 .5 .5 .2 .2")
    assert "a.tif has 2 pages" in read_folder(tmp_path).problems[0]


def test_heic_without_its_extra_stops_the_run(tmp_path, monkeypatch):
    folder(tmp_path, RGB, RGB, RGB)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    photos = Path(__file__).with_name("photos")
    write(tmp_path / "train/a.jpg", (photos / "sideways.HEIC").read_bytes())
    write(tmp_path / "train/a.txt", "")
    with pytest.raises(UserError, match=r"a\.jpg is a HEIC image.*pip install '\.\[heic\]'"):
        read_folder(tmp_path)
    assert inspect_image(photos / "sideways.avif").height == 50


def test_a_heic_files_thumbnail_does_not_stand_for_it(tmp_path):
    picture = Image.fromarray(RGB).resize((192, 128))
    pillow_heif.from_pillow(picture).save(path := tmp_path / "a.heic", thumbnails=[96])
    whole = Image.fromarray(decode_image(path)).resize((32, 32), Image.Resampling.BILINEAR)
    assert np.array_equal(decode_image(path, (16, 16)), whole)
