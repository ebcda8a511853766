"""The failures that have an exit status of their own."""

import importlib
import os
import signal
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn


class InputError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""

    status = 2


class Diverged(Exception):
    """Too many non-finite steps in a row."""

    status = 3


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__


def import_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        install = f"{sys.executable} -m pip install diffusers transformers tokenizers"
        raise InputError(f"{error.name} is not installed. Install the `pretrained` extra: {install}") from error


def run_main(main: Callable[[], int | None]) -> NoReturn:
    """Run a command line, and turn an expected failure into one message and its status."""
    try:
        status = main() or 0
    except (InputError, Diverged) as error:
        if int(os.environ.get("LOCAL_RANK", 0)):
            # The first rank usually fails alike, and the launcher then ends this one before it repeats the message.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(5)
        print(f"error: {error}", file=sys.stderr, flush=True)
        status = error.status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    sys.exit(status)
