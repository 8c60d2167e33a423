from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fusedet.data import read_folder
from fusedet.data.images import decode_image, inspect_image, read_plain_jpeg
from fusedet.errors import UserError
from tests.data.files import CAT, understood, voc_xml, write


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixel(tmp_path, options):
    path, upside_down = tmp_path / "a.jpg", Image.Exif()
    upside_down[0x0112] = 3
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 100, 3), dtype="u1"))
    noise.save(path, exif=upside_down, **options)
    whole, pixels = path.read_bytes(), decode_image(path)
    write(path, whole[:-2])
    assert inspect_image(path)[:3] == (50, 100, 3)
    assert np.array_equal(decode_image(path), pixels)
    for kept in (len(whole) - 30, len(whole) // 2):
        with pytest.raises(UserError, match="cannot be decoded"):
            inspect_image(write(path, whole[:kept]))


def test_a_jpeg_without_its_end_marker_is_not_left_to_the_device(tmp_path):
    Image.new("RGB", (100, 50)).save(path := tmp_path / "a.jpg")
    assert read_plain_jpeg(path, (64, 64)).data == path.read_bytes()
    assert read_plain_jpeg(write(path, path.read_bytes()[:-2]), (64, 64)) is None


@pytest.mark.parametrize("name", ["sideways.HEIC", "sideways.avif"])
def test_heic_and_avif_photos_are_read_upright(tmp_path, name):
    """The files are stored sideways, and upright they show the cat's box in white."""
    write(tmp_path / name, (Path(__file__).with_name("photos") / name).read_bytes())
    write(tmp_path / "sideways.xml", voc_xml([CAT]))
    assert understood(read_folder(tmp_path)) == {"train": {"sideways": [CAT]}}
    assert Image.fromarray(decode_image(tmp_path / name)[..., 0] > 127).getbbox() == CAT[1]
    with pytest.raises(UserError, match="cannot be decoded"):
        inspect_image(write(tmp_path / name, (tmp_path / name).read_bytes()[:-60]))  # past EXIF
