"""`read_file`: attached files as Python values. A kernel loads this when a cell first asks for it."""

from __future__ import annotations

import base64
import codecs
import csv
import datetime
import io
import json
import os
import posixpath
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

MAX_BYTES = 64 << 20
"""Of a file, and of each part of it once unpacked."""
MAX_CELLS = 5_000_000
_DATE_FORMATS = {*range(14, 23), 45, 47}
"""Excel's built-in ones."""


def _bounded(file: Any, name: str) -> bytes:
    with file:
        data: bytes = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{name} holds more than {MAX_BYTES >> 20} MiB; open it and read it in parts")
    return data


def _text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    elif b"\0" in data:
        raise ValueError("it is binary, of a kind that read_file does not know; use open(path, 'rb')")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:  # As Windows saves it.
            text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _table(text: str, delimiters: str) -> list[list[str]]:
    def rows(delimiter: str, text: str) -> list[list[str]]:
        found = csv.reader(io.StringIO(text), delimiter=delimiter)
        return [row for row in found if "".join(row).strip()]

    def fit(delimiter: str) -> tuple[bool, bool, int]:
        widths = [len(row) for row in rows(delimiter, text[: 1 << 16])[:20]] or [0]
        return widths[0] > 1, len(set(widths)) == 1, widths[0]

    csv.field_size_limit(MAX_BYTES)
    if named := re.match(r"sep=(.)\n", text, re.I):  # Excel's hint.
        return rows(named[1], text[named.end() :])
    return rows(max(delimiters, key=fit), text)


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _part(archive: zipfile.ZipFile, name: str) -> Element:
    return ElementTree.fromstring(_bounded(archive.open(name), name))


def _linked(archive: zipfile.ZipFile, name: str, tag: str) -> Iterator[tuple[Element, Element]]:
    """The sheets or slides in their order, which the names of their files do not give."""
    folder, file = posixpath.split(name)
    links = {each.get("Id"): each.attrib["Target"] for each in _part(archive, f"{folder}/_rels/{file}.rels")}
    for entry in _part(archive, name).iterfind(f".//{{*}}{tag}"):
        for key, link in entry.attrib.items():
            if key.endswith("}id"):
                yield (
                    entry,
                    _part(archive, posixpath.normpath(posixpath.join(folder, links[link])).lstrip("/")),
                )


def _prose(element: Element) -> str:
    """Word and PowerPoint use the same names. A table's row becomes a line, with tabs."""
    tag = _tag(element)
    if tag in ("pPr", "Fallback", "moveFrom", "rPh"):  # Tab stops, second copies, and reading aids.
        return ""
    if tag == "t":
        return element.text or ""
    if tag == "tr":
        cells = (_prose(cell).strip().replace("\n", " ") for cell in element if _tag(cell) in ("tc", "sdt"))
        return "\t".join(cells) + "\n"
    return "".join(map(_prose, element)) + {"p": "\n", "br": "\n", "cr": "\n", "tab": "\t"}.get(tag, "")


def _date_styles(archive: zipfile.ZipFile) -> set[int]:
    if "xl/styles.xml" not in archive.namelist():
        return set()
    styles, formats = _part(archive, "xl/styles.xml"), set(_DATE_FORMATS)
    for each in styles.iterfind("{*}numFmts/{*}numFmt"):
        code = each.get("formatCode", "").lower()
        is_duration = re.search(r"\[[hms]+\]", code)
        if not is_duration and re.search("[dmyhs]", re.sub(r'"[^"]*"|\[[^\]]*\]|[\\_*].', "", code)):
            formats.add(int(each.attrib["numFmtId"]))
    used = styles.iterfind("{*}cellXfs/{*}xf")
    return {index for index, each in enumerate(used) if int(each.get("numFmtId", 0)) in formats}


def _moment(days: float, from_1904: bool) -> Any:
    # Excel counts a 29 February 1900, which did not exist.
    epoch = datetime.datetime(1904, 1, 1) if from_1904 else datetime.datetime(1899, 12, 30 + (days < 60))
    moment = epoch + datetime.timedelta(milliseconds=round(days * 86_400_000))
    return moment.time() if days < 1 else moment


def _grid(sheet: Element, value: Callable[[Element], Any]) -> list[list[Any]]:
    cells, row = {}, 0
    for line in sheet.iterfind("{*}sheetData/{*}row"):
        row, column = int(line.get("r", row + 1)), 0
        for cell in line.iterfind("{*}c"):
            letters = cell.get("r", "").rstrip("0123456789").upper()
            column = sum((ord(each) - 64) * 26**at for at, each in enumerate(letters[::-1])) or column + 1
            if (found := value(cell)) is not None:
                cells[row, column] = found
    height, width = (max((place[axis] for place in cells), default=0) for axis in (0, 1))
    if height * width > MAX_CELLS:
        raise ValueError(f"a sheet spans more than {MAX_CELLS:,} cells")
    return [[cells.get((row + 1, column + 1)) for column in range(width)] for row in range(height)]


def _workbook(archive: zipfile.ZipFile) -> dict[str, list[list[Any]]]:
    shared = "xl/sharedStrings.xml"
    strings = list(map(_prose, _part(archive, shared))) if shared in archive.namelist() else []
    dates, options = _date_styles(archive), _part(archive, "xl/workbook.xml").iterfind("{*}workbookPr")
    from_1904 = any(each.get("date1904") in ("1", "true") for each in options)

    def value(cell: Element) -> Any:
        kind, text = cell.get("t", "n"), cell.findtext("{*}v")
        if kind == "inlineStr":
            return _prose(cell)
        if not text:
            return None
        if kind != "n":
            return strings[int(text)] if kind == "s" else text == "1" if kind == "b" else text
        number = int(text) if text.lstrip("-").isdigit() else float(text)
        return (
            _moment(number, from_1904) if int(cell.get("s", 0)) in dates and 0 <= number < 2.9e6 else number
        )

    sheets = _linked(archive, "xl/workbook.xml", "sheet")
    return {entry.attrib["name"]: _grid(sheet, value) for entry, sheet in sheets}


def _slides(archive: zipfile.ZipFile) -> str:
    slides = enumerate(_linked(archive, "ppt/presentation.xml", "sldId"), 1)
    return "\n".join(f"[slide {number}]\n{_prose(slide)}" for number, (_, slide) in slides)


def _pdf(data: bytes, load: Callable[[str], str]) -> str:
    if "pypdf" not in sys.modules:
        if sys.version_info < (3, 11):  # noqa: UP036  The image's Python, not ours.
            raise ValueError("reading a PDF needs Python 3.11 or later in the image")
        packed = os.memfd_create("pypdf")  # Not a file, which a terminal task's tests might come across.
        with open(packed, "wb", closefd=False) as file:
            file.write(base64.b64decode(load("pypdf")))
        sys.path.append(f"/proc/self/fd/{packed}")
    pages = enumerate(__import__("pypdf").PdfReader(io.BytesIO(data)).pages, 1)
    return "\n".join(f"[page {number}]\n{page.extract_text()}" for number, page in pages)


def _parse(ending: str, data: bytes, load: Callable[[str], str]) -> Any:
    if ending == "pdf":
        return _pdf(data, load)
    if ending in ("zip", "xlsx", "xlsm", "docx", "pptx"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        if ending == "zip":
            return [name for name in archive.namelist() if not name.endswith("/")]
        if ending == "docx":
            return _prose(_part(archive, "word/document.xml"))
        return _slides(archive) if ending == "pptx" else _workbook(archive)
    text = _text(data)
    if ending in ("csv", "tsv"):
        return _table(text, "\t" if ending == "tsv" else ",;\t")
    if ending == "jsonl":
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    return json.loads(text) if ending in ("json", "jsonld") else text


def read(path: str, member: str | None, load: Callable[[str], str]) -> Any:
    name = os.fspath(path) if member is None else member
    if member is None:
        data = _bounded(open(name, "rb"), name)  # noqa: SIM115
    else:
        with zipfile.ZipFile(path) as archive:
            data = _bounded(archive.open(member), name)
    try:
        return _parse(os.path.splitext(name)[1][1:].lower(), data, load)
    except Exception as error:
        raise ValueError(f"{name} cannot be read: {error}") from None
