"""Read attached files as Python values, for `read_file`. A kernel loads this when a cell first calls it."""

from __future__ import annotations

import base64
import codecs
import csv
import io
import json
import os
import posixpath
import re
import sys
import warnings
import zipfile
from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

MAX_BYTES = 64 << 20
"""The largest size of a file, and of each of its parts once unpacked."""
MAX_CELLS = 5_000_000
"""The most cells that a sheet may span."""


def _read_limited(file: Any, name: str) -> bytes:
    """Read an open file and close it. Raise ValueError if it is too large."""
    with file:
        data: bytes = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{name} holds more than {MAX_BYTES >> 20} MiB; open it and read it in parts")
    return data


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    elif b"\0" in data:
        raise ValueError("it is binary, of a kind that read_file does not know; use open(path, 'rb')")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:  # Windows programs save text in this encoding.
            text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_csv(text: str, delimiters: str) -> list[list[str]]:
    """Read a table with whichever of the `delimiters` splits its first rows most evenly into columns."""

    def rows(delimiter: str, text: str) -> list[list[str]]:
        found = csv.reader(io.StringIO(text), delimiter=delimiter)
        return [row for row in found if "".join(row).strip()]

    def plausibility(delimiter: str) -> tuple[bool, bool, int]:
        widths = [len(row) for row in rows(delimiter, text[: 1 << 16])[:20]] or [0]
        return widths[0] > 1, len(set(widths)) == 1, widths[0]

    csv.field_size_limit(MAX_BYTES)
    if named := re.match(r"sep=(.)\n", text, re.I):  # Excel names the delimiter in such a first line.
        return rows(named[1], text[named.end() :])
    return rows(max(delimiters, key=plausibility), text)


def _tag(element: Element) -> str:
    """Return an element's name without its namespace."""
    return element.tag.rpartition("}")[2]


def _xml_part(archive: zipfile.ZipFile, name: str) -> Element:
    return ElementTree.fromstring(_read_limited(archive.open(name), name))


def _office_text(element: Element) -> str:
    """Return the text in an element of Word or PowerPoint. A table's row becomes a line with tabs."""
    tag = _tag(element)
    if tag in ("pPr", "Fallback", "moveFrom"):  # These hold tab stops, and second copies of the text.
        return ""
    if tag == "t":
        return element.text or ""
    if tag == "tr":
        cells = (
            _office_text(cell).strip().replace("\n", " ") for cell in element if _tag(cell) in ("tc", "sdt")
        )
        return "\t".join(cells) + "\n"
    return "".join(map(_office_text, element)) + {"p": "\n", "br": "\n", "cr": "\n", "tab": "\t"}.get(tag, "")


def _import(name: str, load: Callable[[str], str]) -> Any:
    """Import a library that the host sends as a zip file, since an image need not have it."""
    if name not in sys.modules:
        packed = os.memfd_create(name)  # A terminal task's tests might come across a real file.
        with open(packed, "wb", closefd=False) as file:
            file.write(base64.b64decode(load(name)))
        sys.path.append(f"/proc/self/fd/{packed}")
    return __import__(name)


def _sheet_rows(sheet: Any) -> list[list[Any]]:
    """Return a sheet's values as rows of equal length, up to the last row and column that hold one."""
    sheet.reset_dimensions()  # Some programs declare too few rows, and the rest would be lost.
    values = {}
    height = width = 0
    for row, line in enumerate(sheet.iter_rows(values_only=True)):
        for column, value in enumerate(line):
            if value is not None:
                values[row, column] = value
                height, width = row + 1, max(width, column + 1)
        if max(height * width, row) > MAX_CELLS:
            raise ValueError(f"a sheet spans more than {MAX_CELLS:,} cells")
    return [[values.get((row, column)) for column in range(width)] for row in range(height)]


def _read_workbook(data: bytes, load: Callable[[str], str]) -> dict[str, list[list[Any]]]:
    if sys.version_info < (3, 8):  # noqa: UP036  This is the image's Python.
        raise ValueError("reading a workbook needs Python 3.8 or later in the image")
    for part in zipfile.ZipFile(io.BytesIO(data)).infolist():
        if part.file_size > MAX_BYTES:
            raise ValueError(f"{part.filename} holds more than {MAX_BYTES >> 20} MiB")
    openpyxl = _import("openpyxl", load)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # openpyxl warns of styles and extensions that it lacks.
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
        if not book.worksheets:
            raise ValueError("it has no sheet of cells, or was saved as Strict Open XML")
        return {sheet.title: _sheet_rows(sheet) for sheet in book.worksheets}


def _read_slides(archive: zipfile.ZipFile) -> str:
    """Return the text of the slides in their order, which the names of their files do not give."""
    links = _xml_part(archive, "ppt/_rels/presentation.xml.rels")
    targets = {link.get("Id"): link.attrib["Target"] for link in links}
    texts = []
    for number, entry in enumerate(_xml_part(archive, "ppt/presentation.xml").iterfind(".//{*}sldId"), 1):
        link_id = next(value for key, value in entry.attrib.items() if key.endswith("}id"))
        name = posixpath.normpath(posixpath.join("ppt", targets[link_id])).lstrip("/")
        texts.append(f"[slide {number}]\n{_office_text(_xml_part(archive, name))}")
    return "\n".join(texts)


def _read_pdf(data: bytes, load: Callable[[str], str]) -> str:
    if sys.version_info < (3, 11):  # noqa: UP036  This is the image's Python.
        raise ValueError("reading a PDF needs Python 3.11 or later in the image")
    pages = enumerate(_import("pypdf", load).PdfReader(io.BytesIO(data)).pages, 1)
    return "\n".join(f"[page {number}]\n{page.extract_text()}" for number, page in pages)


def _parse(ending: str, data: bytes, load: Callable[[str], str]) -> Any:
    """Read a file's bytes in the format that the ending of its name stands for."""
    if ending == "pdf":
        return _read_pdf(data, load)
    if ending in ("xlsx", "xlsm"):
        return _read_workbook(data, load)
    if ending in ("zip", "docx", "pptx"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        if ending == "zip":
            return [name for name in archive.namelist() if not name.endswith("/")]
        if ending == "docx":
            return _office_text(_xml_part(archive, "word/document.xml"))
        return _read_slides(archive)
    text = _decode(data)
    if ending in ("csv", "tsv"):
        return _read_csv(text, "\t" if ending == "tsv" else ",;\t")
    if ending == "jsonl":
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    return json.loads(text) if ending in ("json", "jsonld") else text


def read(path: str, member: str | None, load: Callable[[str], str]) -> Any:
    """Read a file, or a member of a zip file. `load` asks the host for a library by its name."""
    name = os.fspath(path) if member is None else member
    if member is None:
        data = _read_limited(open(name, "rb"), name)  # noqa: SIM115
    else:
        with zipfile.ZipFile(path) as archive:
            data = _read_limited(archive.open(member), name)
    try:
        return _parse(os.path.splitext(name)[1][1:].lower(), data, load)
    except Exception as error:
        raise ValueError(f"{name} cannot be read: {error}") from None
