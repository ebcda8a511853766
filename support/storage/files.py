"""Writing files so that nothing is lost, and reading users' files so that nothing runs."""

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
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import filelock

from support.errors import InputError, first_line, require

ROOT = Path(__file__).resolve().parents[2]  # the folder with the trainers
MAX_TEXT = 32 << 20  # bytes in a JSON file, and characters in a line of JSON Lines
MAX_NESTING = 64
# An absolute path in a sentence, without its last part. A folder's name may have spaces, but ", " ends the path.
FOLDERS = re.compile(
    r"""(?<![^\s'"=:\[])/          # at the start of a word, or of a value
        (?:(?:(?!,\ )[^/])*[^/\s'"]/)*  # folders
        (?=[^/\s])""",
    re.VERBOSE,
)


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


def require_new(folder: Path) -> None:
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    require(is_free, f"{folder} exists and is not empty, and is never written over: give a new folder")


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
    """Strict JSON: numpy's numbers become Python's, and a non-finite one becomes null."""

    def finite(item: Any) -> Any:
        if hasattr(item, "tolist"):
            item = item.tolist()
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, (list, tuple)):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    def quoted(cell: Any) -> Any:
        """A spreadsheet would run a name that begins as a formula does."""
        if isinstance(cell, float):
            return f"{cell:.10g}"
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    text = io.StringIO()
    writer = csv.writer(text)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer.writerow(map(quoted, columns))
    writer.writerows([quoted(row.get(column)) for column in columns] for row in rows)
    write_text(path, text.getvalue())


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def slug(text: str) -> str:
    """Users' text as part of a file name."""
    return re.sub(r"[^\w-]+", "-", text).strip("-")[:40] or "data"


def without_paths(value: Any) -> Any:
    """Of each absolute path in these flags or sentences, only the last part."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item) for item in value]
    if not isinstance(value, str):
        return value
    return Path(value).name if os.path.isabs(value) else FOLDERS.sub("", value)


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


def as_text(raw: bytes, where: str | Path, errors: str = "strict") -> str:
    try:
        return raw.decode(json.detect_encoding(raw), errors)
    except UnicodeDecodeError as error:
        raise InputError(f"{where} is not UTF-8 or UTF-16 text: save it as UTF-8") from error


def read_text(path: Path, errors: str = "replace", limit: int = 8 * MAX_TEXT) -> str:
    """By default, of a file whose numbers matter more than its letters, so a letter in another encoding is replaced."""
    with open_input(path) as file:
        raw = file.read(limit + 1)
    require(len(raw) <= limit, f"{path} is longer than the limit of {limit >> 20} MiB")
    return as_text(raw, path, errors)


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_text(path, "strict", MAX_TEXT), str(path))


def json_lines(file: IO[bytes], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """(line number, object) for each line that is not blank."""
    for number, line in enumerate(re.split(r"\r\n|\n|\r", as_text(file.read(), name)), 1):
        line = line.strip().lstrip("\ufeff").rstrip("\x1a")  # a byte-order mark, and DOS's end of file
        if line:
            yield number, parse_json(line, f"{name} line {number}")


def refuse_unzipped(path: Path) -> None:
    """A .pt file is a zip archive, which a browser or an archive tool may unpack into a folder."""
    is_unzipped = (path / "data.pkl").is_file() or (path.suffix == ".pt" and any(path.glob("*/data.pkl")))
    require(not is_unzipped, f"{path} has been unzipped into a folder: download or copy it whole, as one file")


def is_intact(archive: zipfile.ZipFile) -> bool:
    """torch reads no checksum, and gives arbitrary values for a tensor whose entry is marked as a folder."""
    marked_as_folder = any(member.external_attr & 0x10 and member.file_size for member in archive.infolist())
    return not marked_as_folder and archive.testzip() is None


def load_pt(path: Path, mmap: bool = False, verify: bool = False) -> Any:
    """torch.load that runs no code. `verify` checks the archive's checksums too, which torch does not."""
    import torch

    refuse_unzipped(path)
    open_input(path).close()
    try:
        zipped = zipfile.is_zipfile(path)
        if zipped:
            with zipfile.ZipFile(path) as archive:
                expanded = sum(member.file_size for member in archive.infolist())
                require(expanded <= 2 * path.stat().st_size + (1 << 20), f"{path} is compressed; torch.save's are not")
                require(not verify or is_intact(archive), f"{path} is damaged: a checksum is wrong")
        warnings.filterwarnings("ignore", "Validating sparse tensor|Sparse invariant")  # the demo model has two
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap and zipped)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is not a .pt file of tensors and plain values; we never run code from one") from error
    except (RuntimeError, EOFError, OSError, ValueError, LookupError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged or cut short: {first_line(error)}") from error
