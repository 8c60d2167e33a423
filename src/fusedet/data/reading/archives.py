"""Unpacking a data set's zip file into the cache."""

import hashlib
import logging
import lzma
import shutil
import zipfile
import zlib
from functools import partial
from pathlib import Path, PureWindowsPath

from fusedet.cache import cached_folder
from fusedet.data.limits import check_unpacked_size
from fusedet.data.reading.names import plain_split
from fusedet.errors import UserError

log = logging.getLogger(__name__)

# The last is how zipfile refuses a password, or a compression that it lacks.
_UNREADABLE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def unpacked(path: Path) -> Path:
    """The folder with a zip file's content, which is unpacked on first use."""
    try:
        with _opened(path) as archive:
            members = archive.infolist()
            check_unpacked_size(path, sum(member.file_size for member in members), len(members))
            content = ascii([(m.filename, m.file_size, m.CRC) for m in members]).encode()
            name = f"unpacked/{hashlib.sha256(content).hexdigest()[:16]}"
            folder = cached_folder(name, partial(_extract, path, archive))
    except _UNREADABLE as error:
        raise UserError(
            f"{path} cannot be unpacked ({error}). Download it again, or unpack it yourself and "
            "give the folder."
        ) from error
    except OSError as error:
        raise UserError(
            f"{path} cannot be unpacked: {error}. Check the file and the disk, or set "
            "FUSEDET_CACHE to a folder on another."
        ) from error
    # Zipping a folder wraps the data in it.
    first, *others = [*folder.iterdir()] or [folder]
    return folder if others or first.is_file() or plain_split(first.name) else first


def _opened(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path, metadata_encoding="utf-8")  # as macOS writes, unmarked
    except UnicodeDecodeError:
        return zipfile.ZipFile(path)


def _extract(path: Path, archive: zipfile.ZipFile, folder: Path) -> None:
    """Write each member as a plain file, even a link, so that none leads out of the folder."""
    names = {member: PureWindowsPath(member.filename) for member in archive.infolist()}
    for member, name in names.items():
        if ".." in name.parts or (name.anchor and not member.is_dir()):
            raise UserError(
                f"{path} has the entry {member.filename!r}, which would lie outside its folder. "
                "Zip the data again, from its top folder."
            )
    log.info("Unpacking %s into %s.", path, folder.parent)
    for member, name in names.items():
        hidden = any(part.startswith(".") or part == "__MACOSX" for part in name.parts)
        if hidden or member.filename.endswith(("/", "\\")):
            continue
        if (target := folder.joinpath(*name.parts)).exists():
            raise UserError(f"{path} holds {member.filename!r} twice. Zip the data again.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, target.open("xb") as file:
            shutil.copyfileobj(source, file)
