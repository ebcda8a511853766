"""A node's log: a `tee` for this process and its children that leaves the progress bar's redrawing out."""

import os
import sys
import threading
from pathlib import Path

from support.errors import InputError


class NodeLog:
    """From its creation until `close`, stdout and stderr also go to the file. `last_error` is stderr's last word."""

    def __init__(self, path: Path) -> None:
        try:
            self.file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}. Give another OUTPUT_DIR.") from error
        if sys.stderr.isatty():
            os.environ["FLATWORLD_TERMINAL"] = "1"  # so that the bar still moves
        self.last_error = ""
        self.originals = {stream: os.dup(stream) for stream in (1, 2)}
        self.threads = []
        for stream in self.originals:
            reading, writing = os.pipe()
            os.dup2(writing, stream)
            os.close(writing)
            thread = threading.Thread(target=self.copy, args=(reading, stream), daemon=True)
            thread.start()
            self.threads.append(thread)

    def copy(self, pipe: int, stream: int) -> None:
        pending = b""
        while block := os.read(pipe, 65536):
            write_all(self.originals[stream], block)
            *lines, pending = (pending + block).split(b"\n")
            pending = pending.rpartition(b"\r")[2]
            for line in lines:
                line = line.rpartition(b"\r")[2]
                write_all(self.file, line + b"\n")
                # One of our own messages, or else a traceback's last line, which is not indented.
                if stream == 2 and line[:1].strip() and not self.last_error.startswith("error:"):
                    self.last_error = line.decode(errors="replace")[:1000]

    def close(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        for stream, original in self.originals.items():
            os.dup2(original, stream)
        for thread in self.threads:
            thread.join(2)


def write_all(file: int, raw: bytes) -> None:
    try:
        while raw:
            raw = raw[os.write(file, raw) :]
    except OSError:
        return  # a closed terminal or a full disk must not end a run, and the trainer reports the disk
