"""Parsing XML without expanding entities, keeping each element's line number."""

import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder

from bs4.dammit import EncodingDetector
from defusedxml import DefusedXmlException, ElementTree

from fusedet.data.formats.text_files import decoded, read_bytes
from fusedet.errors import UserError

# No attribute in a file can have this name.
_LINE = " line"
# Templates declare these whatever follows, and their text is hardly ever valid UTF-8 by chance.
_LOOSELY_DECLARED = re.compile(r"utf|iso-?8859|latin|windows-125|cp125")


class _LineKeeper(TreeBuilder):
    expat: Any

    def start(self, tag: Any, attributes: Any) -> Any:
        return super().start(tag, attributes | {_LINE: str(self.expat.CurrentLineNumber)})


def parse(path: Path) -> Element:
    # Given the bytes, expat would refuse GBK and Shift JIS even where they are declared.
    content = read_bytes(path)
    declared = EncodingDetector.find_declared_encoding(content) or "utf-8"
    encodings = ("utf-8", declared) if _LOOSELY_DECLARED.match(declared) else (declared, "utf-8")
    text, builder = decoded(content, path, encodings), _LineKeeper()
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
