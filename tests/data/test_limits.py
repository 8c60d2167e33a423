import os
import struct
import zlib

import pytest

from fusedet.data import limits, read_folder
from fusedet.data.images import inspect_image
from fusedet.errors import UserError
from tests.data.files import CAT, coco_json, image, voc_xml, write, yolo_text


@pytest.fixture
def root(tmp_path):
    for stem in "abc":
        write(image(tmp_path / f"{stem}.png").with_suffix(".txt"), yolo_text([CAT]))
    return tmp_path


def claim_size(path, width, height):
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(root, side):
    claim_size(root / "a.png", side, side)
    with pytest.raises(UserError, match=r"a\.png has more than 268,435,456 pixels"):
        read_folder(root)


def test_a_phones_200_megapixels_are_within_the_limit(root):
    claim_size(root / "a.png", 16_320, 12_240)
    with pytest.raises(UserError, match="cannot be decoded"):  # since it only claims them
        inspect_image(root / "a.png")


@pytest.mark.parametrize(
    ("name", "size"), [("a.txt", limits.MAX_TEXT_BYTES), ("train.json", limits.MAX_JSON_BYTES)]
)
def test_a_huge_label_file_is_refused_unread(root, name, size):
    with (root / name).open("wb") as file:
        file.truncate(size + 1)
    with pytest.raises(UserError, match=f"{name} has .* MB, and the limit"):
        read_folder(root)


@pytest.mark.parametrize(
    ("name", "text_of"),
    [("a.txt", yolo_text), ("a.xml", voc_xml), ("train.json", lambda o: coco_json({"a.png": o}))],
)
def test_too_many_boxes(tmp_path, name, text_of):
    image(tmp_path / "a.png")
    write(tmp_path / name, text_of([CAT] * (limits.MAX_BOXES_PER_IMAGE + 1)))
    with pytest.raises(UserError, match=f"{name} gives .* more than 20,000 boxes"):
        read_folder(tmp_path)


def test_yaml_runs_no_code_and_aliases_do_not_explode(root):
    marker = root / "ran"
    write(root / "data.yaml", f"names: [cat]\nx: !!python/object/apply:os.mkdir ['{marker}']")
    assert read_folder(root).classes == ["cat"]
    assert not marker.exists()
    levels = [f"l{i}: &l{i} [{', '.join([f'*l{i - 1}'] * 9)}]" for i in range(1, 12)]
    write(root / "data.yaml", "\n".join(["l0: &l0 [x]", *levels, "names: *l11"]))
    with pytest.raises(UserError, match="names must list the classes") as refusal:
        read_folder(root)
    assert len(str(refusal.value)) < 1000


def test_a_pipe_among_the_files_is_not_read(root):
    os.mkfifo(root / "waits.xml")
    assert len(read_folder(root).splits["train"]) == 3


def test_postscript_named_as_an_image_is_not_handed_to_ghostscript(root):
    write(root / "a.png", "%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 10 10\n")
    assert "it is no image" in read_folder(root).problems[0]
