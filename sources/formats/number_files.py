"""Small files with a row of numbers for each step: CSV, npy and pt. One without names has a single column, ""."""

import csv
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from support.errors import InputError, first_line, require
from support.policies.arrays import as_array
from support.storage.files import load_pt, open_input, read_text

TEXT_FILES = (".csv", ".tsv", ".txt")
NUMBER_FILES = (*TEXT_FILES, ".npy", ".pt", ".pth")
WORDS_FOR_NUMBERS = {"true": "1", "false": "0", "": "nan"}
# What stands for a number that is missing: #N/A, #DIV/0! and their translations, a column too narrow, and so on.
MISSING = re.compile(r"#\S+[!?]|#n/?[advb]|#н/д|#{3,}|err:\d+|n/?a|<na>|null|none", re.IGNORECASE)


def numbers_in_cell(cell: str) -> list[float] | None:
    """One number, with a decimal point or comma, or a list of them in brackets. None if it is text."""
    cell = cell.replace("\N{MINUS SIGN}", "-").lower()
    is_list = cell.startswith("[") or (cell.startswith("(") and ", " in cell)
    parts = cell.strip("[]()").replace(",", " ").split() if is_list else [cell.replace(",", ".")]
    try:
        return [float(WORDS_FOR_NUMBERS.get(part, part)) for part in parts]
    except ValueError:
        return None


def cells_by_line(path: Path) -> dict[int, list[str]]:
    """The lines that hold anything, by their numbers. The separator is the first usual one that most of them have."""
    lines = {number: line.strip("\ufeff\x1a") for number, line in enumerate(read_text(path).splitlines(), 1)}
    lines = {number: line for number, line in lines.items() if line.strip(' \t,;|"')}
    require(lines, f"{path} is empty")
    separator = next((mark for mark in "\t;|," if 2 * sum(mark in line for line in lines.values()) > len(lines)), " ")
    cells = {}
    for number, line in lines.items():
        line = line.strip() if separator == " " else line
        try:
            [row] = csv.reader([line], delimiter=separator, skipinitialspace=True)
        except csv.Error as error:
            raise InputError(f"{path} line {number} cannot be read: {error}") from error
        cells[number] = [cell.strip() for cell in row]
    return cells


def empty_rows(path: Path) -> list[int]:
    """The numbers of the lines that hold only separators, as pandas writes a row of NaN, before the last row."""
    lines = [line.strip(' "') for line in read_text(path).splitlines()]
    last = max(number for number, line in enumerate(lines) if line.strip("\t,;|"))
    return [number for number, line in enumerate(lines[:last], 1) if line and not line.strip("\t,;|")]


def is_counting_header(row: list[str], following: list[str]) -> bool:
    """pandas calls unnamed columns 0, 1 and so on, after a blank one for its index."""
    counted = [str(place) for place in range(len(row))]
    return row == ["", *counted[:-1]] or (row == counted and all("." in cell for cell in following))


def read_csv(path: Path) -> dict[str, np.ndarray]:
    """The rows of data are those that look like the one in the middle. The fullest line above them is the header."""
    lines = cells_by_line(path)
    typical = list(lines.values())[len(lines) // 2]
    while not typical[-1] and all(len(row) < len(typical) or not row[len(typical) - 1] for row in lines.values()):
        typical = typical[:-1]  # every line ends with a separator
    width = len(typical)
    later = [row for row in list(lines.values())[len(lines) // 2 :] if len(row) >= width]
    is_number = [  # one bad cell in the typical line does not make its column text
        numbers_in_cell(cell) is not None or holds_numbers([row[place] for row in later])
        for place, cell in enumerate(typical)
    ]
    require(any(is_number), f"{path} has no numbers, but lines such as {' '.join(typical)[:80]!r}")

    def is_data(row: list[str]) -> bool:
        has_width = len(row) >= width and not any(row[width:])
        return has_width and all(numbers_in_cell(cell) is not None for cell, needed in zip(row, is_number) if needed)

    def has_numbers(row: list[str]) -> bool:
        """As a row of data with one bad value has. Taking that for a title would shift all the rest."""
        count = sum(bool(cell and (numbers_in_cell(cell) or MISSING.fullmatch(cell))) for cell in row)
        return len(row) >= width and 2 * count >= sum(is_number)

    def is_comment(row: list[str]) -> bool:
        return row[0].startswith("#") and not has_numbers(row)

    first = next(number for number, row in lines.items() if is_data(row) or has_numbers(row))
    above = [row for number, row in lines.items() if number < first]
    rows = {number: row for number, row in lines.items() if number >= first and not is_comment(row)}
    for number, row in rows.items():
        require(is_data(row), f"{path} line {number} is not {width} values like the others: {' '.join(row)[:80]!r}")
    table = [row[:width] for row in rows.values()]
    if not above and len(table) > 1 and is_counting_header(table[0], table[1]):
        above = [table.pop(0)]
    header = max(([cell.lstrip("# ") for cell in row if cell != "#"] for row in above), key=count_names, default=[])
    require(count_names(header) <= width, f"{path} has {count_names(header)} names in its header, for {width} values")
    marks = Counter(mark for row in table for cell in row for mark in re.findall(r"^[-+]?\d+([.,])\d", cell))
    require(len(marks) < 2, f"{path} has both commas and points in its numbers: save it without thousands separators")

    columns = [as_column([row[place] for row in table], is_number[place], path) for place in range(width)]
    if len(header) < width or count_names(header) < width - 1:
        problem = f"{path} has {count_names(header)} names in its header, for {width} values"
        require(count_names(header) <= 1, problem)  # a lone one is a title
        return {"": np.concatenate([column for column, needed in zip(columns, is_number) if needed], 1)}
    names = [name or "index" for name in header[:width]]
    require(len(set(names)) == width, f"{path} has two columns of one name: {', '.join(names)}")
    return dict(zip(names, columns))


def holds_numbers(cells: list[str]) -> bool:
    """Whether most of a column's cells are numbers, or a spreadsheet's errors."""
    return 2 * sum(bool(cell and (cell[0] == "#" or numbers_in_cell(cell))) for cell in cells) > len(cells)


def count_names(row: list[str]) -> int:
    return sum(map(bool, row))


def as_column(cells: list[str], is_number: bool, path: Path) -> np.ndarray:
    if not is_number:
        return np.array(cells, object)
    rows: list[Any] = [numbers_in_cell(cell) for cell in cells]
    require(len(set(map(len, rows))) == 1, f"{path} has lists of different lengths in one column")
    return np.array(rows)


def read_columns(path: Path) -> dict[str, np.ndarray]:
    if path.suffix.lower() in TEXT_FILES:
        return read_csv(path)
    try:
        if path.suffix.lower() == ".npy":
            with open_input(path) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
            return {name: array[name] for name in array.dtype.names} if array.dtype.names else {"": array}
        saved = load_pt(path)
        if isinstance(saved, list) and saved and isinstance(saved[0], dict):  # one for each step
            saved = {name: [step[name] for step in saved] for name in saved[0]}
        columns = saved if isinstance(saved, dict) else {"": saved}
        return {str(name): as_array(column) for name, column in columns.items()}
    except (ValueError, TypeError, KeyError, EOFError) as error:
        raise InputError(f"{path} is not rows of numbers, all of one length: {first_line(error)}") from error
