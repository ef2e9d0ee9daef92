"""Read the sheets of an Excel workbook as rows of text."""

import datetime
import warnings
import zipfile
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError

MAX_UNPACKED = 256 << 20
"""A workbook is a ZIP file, and may unpack to this many bytes at most."""


class FaultyCell(str):
    """A cell whose value cannot be trusted. Its text says why."""


def read_sheets(path: Path) -> dict[str, list[list[str]]]:
    """Give each visible sheet by its name. A formula has the value that was saved with it."""
    import openpyxl  # It is slow to import, and few commands need it.

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_UNPACKED:
            raise ValueError(f"it unpacks to more than {MAX_UNPACKED >> 20} MiB")
        # Given a path, openpyxl would go by its suffix. It warns of styles and extensions that it lacks.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            book: Any = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            return {sheet.title: _rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except Exception as error:  # A damaged workbook raises whatever its XML or ZIP library does.
        raise InputError(
            f"{path}: cannot be read as a workbook ({error}); "
            "save it as .xlsx or CSV, or unpack it if it is an archive"
        ) from error


def _rows(sheet: Any) -> list[list[str]]:
    """Return the text of a sheet's cells, row by row."""
    sheet.reset_dimensions()  # Some programs declare too few rows, and the rest would be lost.
    return [[_text(cell) for cell in row] for row in sheet.iter_rows()]


def _text(cell: Any) -> str:
    """Write a cell's value much as the spreadsheet shows it, or return a `FaultyCell`."""
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return FaultyCell(f"cell {cell.coordinate} holds the error {value}; mend its formula")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        # A spreadsheet shows 15 digits, which hides the noise of its arithmetic.
        if "%" in cell.number_format:
            return f"{value * 100:.15g}%"
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    if isinstance(value, datetime.datetime):
        if not {"y", "d"} <= set(cell.number_format.lower()):
            return FaultyCell(
                f"cell {cell.coordinate} holds a part of a date, as Excel makes of 1/2; format it as text, "
                "and type it again"
            )
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.time):
        time = value.isoformat("seconds" if "s" in cell.number_format.lower() else "minutes")
        return time if "hh" in cell.number_format.lower() else time.removeprefix("0")
    return str(value).replace("_x000D_", "\r")  # That is how a carriage return is saved.
