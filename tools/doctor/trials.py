"""A trainer in a process of its own, so that a crash, a hang or a lack of memory ends one trial and no other."""

import importlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from support import hardware, ranks
from support.errors import first_line
from support.logger import Logger

# Each trial is forked from a process that has done the slow imports, and has never touched a GPU.
SERVER = multiprocessing.get_context("forkserver")
IMPORTS = ["torch._dynamo", "data"]


class Enough(BaseException):
    """Ends a trainer that has shown what we came for. It is no Exception, so nothing is saved on the way out."""


def describe_device(name: str) -> dict[str, Any]:
    hardware.require_usable_gpus(name)
    device = ranks.pick_device(name)
    if ranks.is_laptop(device):
        precisions = ["fp32"]
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        precisions = ["bf16", "fp16", "fp32"] if ranks.has_bf16(device) else ["fp16", "fp32"]
        memory, _ = torch.get_device_module(device).mem_get_info(device)
    return hardware.environment(device) | {
        "is_gpu": not ranks.is_laptop(device),
        "memory_gb": memory / 1e9,
        "precisions": precisions,  # the default comes first
    }


def train(stage: str, words: list[str], only_steps: int = 0) -> dict[str, Any]:
    """The real command line. With `only_steps` it is cut short after that many, before any evaluation or save."""
    trainer = importlib.import_module(f"train_{stage}")
    rows = []
    scores = {}

    def keep(log: Logger, step: int, values: dict[str, Any]) -> None:
        if "loss" not in values:
            return scores.update(values)
        rows.append({"step": step, **values})
        if len(rows) == only_steps:
            raise Enough

    with mock.patch.object(sys, "argv", ["", *words]), mock.patch.object(Logger, "row", keep), suppress(Enough):
        trainer.main()
    device = ranks.pick_device(trainer.parse_args(words).device)
    return {"rows": rows, "scores": scores, "peak_memory_gb": hardware.peak_memory_gb(device)}


def child(pipe: Connection, log: Path, work: Callable[..., dict[str, Any]], inputs: tuple[Any, ...]) -> None:
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666), stream)
    try:
        result = work(*inputs)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        is_memory = isinstance(error, (torch.OutOfMemoryError, MemoryError))
        result = {"error": f"{type(error).__name__}: {first_line(error)}", "out_of_memory": is_memory}
    pipe.send(result)


def attempt(work: Callable[..., dict[str, Any]], *inputs: Any, seconds: float, log: Path) -> dict[str, Any]:
    """What `work` returns; or else an "error"; or, if there was no time for it, why it is "not_run"."""
    out_of_time = {"not_run": "it needs more --minutes"}
    if seconds < 2:
        return out_of_time
    SERVER.set_forkserver_preload(IMPORTS)
    ours, theirs = SERVER.Pipe(duplex=False)
    process = SERVER.Process(target=child, args=(theirs, log, work, inputs))
    process.start()
    theirs.close()
    try:
        if not ours.poll(seconds):
            return out_of_time
        result = ours.recv()
        process.join(5)
        return result
    except EOFError:
        process.join()
        status = process.exitcode or 0
        return {"error": f"it was ended by {signal.strsignal(-status)}" if status < 0 else f"it exited with {status}"}
    finally:
        process.kill()
        process.join()
