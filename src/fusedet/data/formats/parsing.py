"""Reading label files as text, JSON or XML."""

import csv
import json
import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder

from bs4.dammit import EncodingDetector, UnicodeDammit
from defusedxml import DefusedXmlException, ElementTree

from fusedet.data.limits import check_file_size
from fusedet.errors import UserError

UNDECODED = "\N{REPLACEMENT CHARACTER}"

# No attribute in a file can have this name.
_LINE = " line"


def read_bytes(path: Path) -> bytes:
    """The content of a label file that is within the size limit."""
    try:
        check_file_size(path)
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the file.") from error


def read_text(path: Path) -> str:
    """A file in Unicode, in the encoding that it declares as XML, or in Windows-1252."""
    if not (content := read_bytes(path)).strip(b"\xef\xbb\xbf\xff\xfe"):
        return ""  # The library warns of a file that has at most a byte order mark.
    # .NET declares UTF-16 whatever it writes. Real UTF-16 has a byte order mark, which comes first.
    declared = (EncodingDetector.find_declared_encoding(content) or "utf-8").replace("-16", "-8")
    return UnicodeDammit(content, user_encodings=[declared, "utf-8", "cp1252"]).unicode_markup or ""


def split_fields(line: str) -> list[str]:
    """The fields of a line, which has spaces, semicolons or commas between them."""
    line = line.strip()
    # Where spaces part the fields, a comma is a decimal one.
    if ";" not in line and ("," not in line or re.search(r"[^,\s]\s+[^,\s]", line)):
        return line.split()
    separator = ";" if ";" in line else ","
    try:
        cells = next(csv.reader([line.rstrip(",; \t")], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # A field is far too long for a number, which the caller says.
        return [line]
    return [cell.strip() for cell in cells]


def load_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line - 1 + error.lineno}, column {error.colno}: not valid JSON "
            f"({error.msg}). Correct the file or export it again."
        ) from error
    except (RecursionError, ValueError) as error:
        raise UserError(
            f"{path} is nested too deeply, or has an endless number. Export it again."
        ) from error


class _LineKeeper(TreeBuilder):
    expat: Any

    def start(self, tag: Any, attributes: Any) -> Any:
        return super().start(tag, attributes | {_LINE: str(self.expat.CurrentLineNumber)})


def parse_xml(path: Path) -> Element:
    # Given the bytes, expat would refuse GBK and Shift JIS even where they are declared.
    text, builder = read_text(path), _LineKeeper()
    parser: Any = ElementTree.XMLParser(target=builder)
    builder.expat = parser.parser
    start = len(text) - len(text.lstrip())
    if text.startswith("<?xml", start):  # Unneeded once decoded, and invalid after whitespace.
        text = text[:start] + text[text.find("?>") + 2 :]
    try:
        parser.feed(text)
        root: Element = parser.close()
    except ElementTree.ParseError as error:
        raise UserError(
            f"{path}: not valid XML ({error}). Correct the file or export it again."
        ) from error
    except DefusedXmlException as error:
        raise UserError(f"{path} declares XML entities. Write their text out.") from error
    return root


def line_of(element: Element) -> str:
    return f"line {element.get(_LINE)}"
