import shutil
import zipfile

import pytest

from fusedet.data import limits, read_folder
from fusedet.data.reading.fixed_layouts import read_class_folders
from fusedet.errors import UserError
from tests.data.files import CAT, DOG, image, understood, voc_xml, write


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def zipped(path, entries):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return path


@pytest.fixture
def photo(tmp_path):
    return image(tmp_path / "a.jpg").read_bytes()


@pytest.mark.parametrize("folder", ["val/", "pets/val/", "pets\\val\\"])
def test_a_zip_file_is_read_and_read_again_once_it_changes(tmp_path, photo, folder):
    for objects in ([CAT], [DOG]):
        entries = {f"{folder}ä.jpg": photo, f"{folder}ä.xml": voc_xml(objects), "__MACOSX/a": ""}
        data = read_folder(zipped(tmp_path / "pets.ZIP", entries))
        assert understood(data) == {"val": {"ä": objects}}


def test_zip_files_are_joined_by_their_names(tmp_path, photo):
    files = [
        zipped(tmp_path / f"pets-{split}.zip", {f"{split}.jpg": photo, f"{split}.xml": voc_xml(o)})
        for split, o in (("train", [CAT]), ("val", [DOG]))
    ]
    assert understood(read_folder(files)) == {"train": {"train": [CAT]}, "val": {"val": [DOG]}}


def test_a_zipped_folder_of_classes(tmp_path):
    for name in ("cat", "dog"):
        image(tmp_path / "pets" / name / "a.jpg")
    file = shutil.make_archive(str(tmp_path / "pets"), "zip", tmp_path, "pets")
    assert read_class_folders(file).classes == ["cat", "dog"]


@pytest.mark.parametrize("name", ["../../../x.txt", "..\\x.txt", "{}/x.txt", "C:\\x.txt"])
def test_no_entry_leaves_the_folder(tmp_path, cache, name):
    with pytest.raises(UserError, match="would lie outside its folder"):
        read_folder(zipped(tmp_path / "a.zip", {"first.txt": "", name.format(tmp_path): ""}))
    assert not list(tmp_path.rglob("*.txt"))


def test_a_link_is_unpacked_as_a_plain_file(tmp_path, cache):
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    with pytest.raises(UserError, match="cannot be unpacked"):
        read_folder(zipped(tmp_path / "a.zip", {link: str(tmp_path), "link/x.txt": ""}))
    assert not list(tmp_path.rglob("*.txt"))


def test_the_size_is_refused_before_anything_is_written(tmp_path, cache):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.jpg", "")
        archive.infolist()[0].file_size = limits.SMALL_ZIP_BYTES + 1
    with pytest.raises(UserError, match="the limit for it is 1,000 MB"):
        read_folder(tmp_path / "a.zip")
    assert not cache.exists()


def test_a_damaged_zip_file_leaves_nothing(tmp_path, cache, photo):
    content = zipped(tmp_path / "a.zip", {"a.jpg": photo}).read_bytes()
    for damaged in (content[:-30], content[:60] + bytes(20) + content[80:]):
        with pytest.raises(UserError, match=r"a\.zip cannot be unpacked .* Download it again"):
            read_folder(write(tmp_path / "a.zip", damaged))
    assert not [path for path in cache.glob("*/*") if path.is_dir()]
