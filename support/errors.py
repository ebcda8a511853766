"""The failures that have an exit status of their own."""

import errno
import importlib
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

EXTRAS = {"pretrained": "diffusers transformers tokenizers", "formats": "tfrecord google-crc32c pylance imagecodecs"}
PASSING_FAULTS = (errno.EIO, errno.ENOMEM, errno.EACCES, errno.EMFILE, errno.ENFILE, errno.ESTALE, errno.ETIMEDOUT)
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class InputError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""

    status = 2


class ReadFailed(InputError):
    """The storage or the machine failed, and the data may well be sound. No cache may remember it."""


class Diverged(Exception):
    """Too many non-finite steps in a row."""

    status = 3


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__


def is_passing(error: BaseException | None) -> bool:
    """Whether an error, or its cause, is of the storage or the machine. Some libraries keep only the system's words."""
    while error:
        if isinstance(error, (ReadFailed, MemoryError)) or getattr(error, "errno", None) in PASSING_FAULTS:
            return True
        if not isinstance(error, InputError) and names_passing_fault(str(error)):
            return True
        error = error.__cause__
    return False


def names_passing_fault(text: str) -> bool:
    return any(os.strerror(number) in text for number in PASSING_FAULTS)


def raise_if_passing(error: BaseException, what: str = "a file") -> None:
    """Call this before passing over a file that could not be read."""
    if isinstance(error, ReadFailed):
        raise error
    if is_passing(error):
        cause = str(error) if isinstance(error, InputError) else first_line(error)
        raise ReadFailed(f"{what} cannot be read just now ({cause})") from error


def printable(text: str) -> str:
    """Users' text for a terminal, which would obey its control characters. Lines and tabs stay."""
    text = text.encode(errors="backslashreplace").decode()
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def import_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        extra = "formats" if name.startswith(("tfrecord", "google", "lance", "imagecodecs")) else "pretrained"
        install = f"{sys.executable} -m pip install {EXTRAS[extra]}"
        raise InputError(f"{error.name} is not installed. Install the `{extra}` extra: {install}") from error


def end_with(parent: int) -> None:
    """Exit when the parent dies. This process would otherwise outlive a SIGKILL to it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def run_main(main: Callable[[], int | None]) -> NoReturn:
    """Run a command line, and turn an expected failure into one message and its status."""
    try:
        status = main() or 0
    except (InputError, Diverged) as error:
        if int(os.environ.get("LOCAL_RANK", 0)):
            # The first rank usually fails alike, and the launcher then ends this one before it repeats the message.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(5)
        print(printable(f"error: {error}"), file=sys.stderr, flush=True)
        status = error.status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    sys.exit(status)
