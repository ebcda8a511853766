"""`python data.py caches`: what each cache folder takes, when it was last used, and which of them can go."""

import fcntl
import re
import shutil
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from sources.opening import open_source
from support.errors import InputError, is_passing
from support.logger import say
from support.storage.store import ABOUT, lock_file, read_note

FOLDER = re.compile(r".+-(frames|latents|scenes|text|verdict)-[0-9a-f]{16}")
DAY = 86_400  # seconds


@dataclass
class Entry:
    folder: Path
    idle_days: float
    size: int  # bytes; a file that several caches share counts with the one that was used last
    unused: str  # why it can go


@cache
def fingerprint_now(path: str) -> str | None:
    """Empty if there is no dataset there, and None if that cannot be told."""
    try:
        return open_source(path).fingerprint
    except InputError as error:
        return None if is_passing(error) or Path(path).exists() else ""


def last_use(folder: Path) -> float:
    """A folder without that note was last used when its index was read."""
    notes = [folder / ABOUT, folder / "index.json", folder]
    times = [note.stat().st_mtime for note in notes if note.exists()]
    if not (folder / ABOUT).exists() and (folder / "index.json").exists():
        times.append((folder / "index.json").stat().st_atime)
    return max(times)


def why_unused(folder: Path, idle_days: float, unused_days: float) -> str:
    about = read_note(folder / ABOUT)
    if "source" in about and not about["is_generated"]:
        now = fingerprint_now(about["source"])
        if now is not None and now != about["fingerprint"]:
            return f"{about['source']} {'has changed' if now else 'is gone'}"
    return f"not used for {unused_days:g} days" if idle_days > unused_days else ""


def entries(root: Path, unused_days: float) -> list[Entry]:
    folders = [path for path in [*root.glob("*"), *root.glob("checked/*")] if FOLDER.fullmatch(path.name)]
    idle_days = {
        path: (time.time() - last_use(path)) / DAY for path in folders if path.is_dir() and not path.is_symlink()
    }
    counted: set[int] = set()
    found = []
    for folder in sorted(idle_days, key=idle_days.__getitem__):
        files = {status.st_ino: status.st_size for status in map(Path.stat, folder.rglob("*.npy"))}
        size = sum(size for inode, size in files.items() if inode not in counted)
        counted.update(files)
        found.append(Entry(folder, idle_days[folder], size, why_unused(folder, idle_days[folder], unused_days)))
    return found


def remove(folder: Path) -> bool:
    """Unless a running job holds it."""
    with ExitStack() as stack:
        if lock_file(folder).exists():
            try:
                fcntl.flock(stack.enter_context(open(lock_file(folder), "rb+")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        (folder / "index.json").unlink(missing_ok=True)  # first, so that what is left never counts as complete
        shutil.rmtree(folder)
    return True


def tidy(root: Path, unused_days: float, removes: bool) -> None:
    found = entries(root, unused_days)
    for entry in found:
        state = f"unused: {entry.unused}" if entry.unused else ""
        if entry.unused and removes:
            try:
                state = f"removed: {entry.unused}" if remove(entry.folder) else "kept: a running job is using it"
            except OSError as error:
                raise InputError(f"cannot remove {entry.folder}: {error.strerror}") from error
        name = entry.folder.relative_to(root)
        say(f"{entry.size / 1e6:10,.1f} MB  used {entry.idle_days:5.1f} days ago  {name}  {state}".rstrip())
    unused = [entry for entry in found if entry.unused]
    hint = f"; --remove deletes the {len(unused)} unused" if unused and not removes else ""
    say(f"{len(found)} caches in {root}, {sum(entry.size for entry in found) / 1e6:,.1f} MB{hint}")
