"""Writing files so that nothing is lost, and reading users' files so that nothing runs."""

import codecs
import csv
import hashlib
import io
import json
import math
import os
import pickle
import re
import uuid
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import filelock

from support.errors import InputError, first_line, require

ROOT = Path(__file__).resolve().parents[1]  # the folder with the trainers
MAX_TEXT = 32 << 20  # bytes in a JSON file, and characters in a line of JSON Lines
MAX_NESTING = 64


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name. What was written there becomes `path`, whole, or not at all."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        with open(temporary, "rb") as file:
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def make_folder(path: Path, flag: str) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {path}: {error.strerror}. Give another {flag}.") from error


def claim(folder: Path, busy: str) -> filelock.BaseFileLock:
    """Make --out, and keep other commands out of it for as long as the lock is held."""
    make_folder(folder, "--out")
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=2)  # the ranks of a killed launcher take a moment to go
    except filelock.Timeout as error:
        raise InputError(f"{busy} {folder}: wait for it, or give another --out") from error
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}. Give another --out.") from error
    return lock


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a non-finite number becomes null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    def as_text(cell: Any) -> Any:
        """A spreadsheet would run a name that begins as a formula does."""
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    text = io.StringIO()
    writer = csv.writer(text)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer.writerow(map(as_text, columns))
    writer.writerows([as_text(row.get(column)) for column in columns] for row in rows)
    write_text(path, text.getvalue())


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def slug(text: str) -> str:
    """Users' text as part of a file name."""
    return re.sub(r"[^\w-]+", "-", text).strip("-")[:40] or "data"


def open_input(path: Path) -> IO[bytes]:
    """Open a user's file, naming the usual reasons why it is not what it seems."""
    try:
        file = open(path, "rb")  # noqa: SIM115
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{path}: {error.strerror}") from error
    start = file.read(64)
    if not start or start.startswith(b"version https://git-lfs"):
        file.close()
        require(start, f"{path} is empty")
        raise InputError(f"{path} is a Git LFS pointer: run `git lfs pull`")
    file.seek(0)
    return file


def encoding_of(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-16-le" if start[1:2] == b"\0" else "utf-8-sig"


def parse_json(text: str, where: str) -> dict[str, Any]:
    require(len(text) <= MAX_TEXT, f"{where} is longer than the limit of {MAX_TEXT >> 20} MiB")
    too_deep = f"{where} is nested deeper than the limit of {MAX_NESTING}"
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise InputError(too_deep) from error
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON: {first_line(error)}") from error
    require(isinstance(value, dict), f"{where} is not a JSON object")
    level = [value]
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, (dict, list))]
        if not level:
            return value
    raise InputError(too_deep)


def decode_text(raw: bytes, encoding: str, where: str) -> str:
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(f"{where} is not UTF-8 or UTF-16 text: save it as UTF-8") from error


def read_text(path: Path) -> str:
    """Of a file whose numbers matter more than its letters, so a letter in another encoding is only replaced."""
    with open_input(path) as file:
        raw = file.read(8 * MAX_TEXT + 1)
    require(len(raw) <= 8 * MAX_TEXT, f"{path} is longer than the limit of {8 * MAX_TEXT >> 20} MiB")
    return raw.decode(encoding_of(raw), "replace")


def read_json(path: Path) -> dict[str, Any]:
    with open_input(path) as file:
        raw = file.read(MAX_TEXT + 1)
    require(len(raw) <= MAX_TEXT, f"{path} is longer than the limit of {MAX_TEXT >> 20} MiB")
    return parse_json(decode_text(raw, encoding_of(raw), str(path)), str(path))


def json_lines(file: IO[bytes], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """(line number, object) for each line that is not blank. Never seeks, so it reads archive members too."""
    block = file.read(1 << 16)
    decoder = codecs.getincrementaldecoder(encoding_of(block))()
    number = 0
    pending = ""
    while True:
        try:
            pending += decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            raise InputError(f"{name} is not UTF-8 or UTF-16 text: save it as UTF-8") from error
        # A last CR waits for the next block, which may start with its LF.
        *lines, pending = re.split(r"\r\n|\n|\r(?!\Z)", pending if block else pending + "\n")
        for line in lines:
            number += 1
            line = line.strip().lstrip("\ufeff").rstrip("\x1a")  # a byte-order mark, and DOS's end of file
            if line:
                yield number, parse_json(line, f"{name} line {number}")
        require(len(pending) <= MAX_TEXT, f"{name} line {number + 1} is longer than the limit of {MAX_TEXT >> 20} MiB")
        if not block:
            return
        block = file.read(max(1 << 16, len(pending) // 2))


def load_pt(path: Path, mmap: bool = False, verify: bool = False) -> Any:
    """torch.load that runs no code. `verify` checks the archive's checksums too, which torch does not."""
    import torch

    open_input(path).close()
    try:
        zipped = zipfile.is_zipfile(path)
        if zipped:
            with zipfile.ZipFile(path) as archive:
                expanded = sum(member.file_size for member in archive.infolist())
                require(expanded <= 2 * path.stat().st_size + (1 << 20), f"{path} is compressed; torch.save's are not")
                require(not verify or archive.testzip() is None, f"{path} is damaged: a checksum is wrong")
        warnings.filterwarnings("ignore", "Validating sparse tensor")  # the demo model has two, which are small
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap and zipped)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is not a .pt file of tensors and plain values; we never run code from one") from error
    except (RuntimeError, EOFError, OSError, ValueError, LookupError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged or cut short: {first_line(error)}") from error
