"""Forked processes that make batches, since threads would take turns with the training loop at Python's one lock.

torch's DataLoader does not serve: its workers die of the signal that asks a run to save, and it needs room in /dev/shm.
"""

import mmap
import os
import signal
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from support.cluster import stop_signals
from support.errors import InputError

Arrays = dict[str, np.ndarray]
Samples = Callable[..., list[dict[str, Any]]]
our_ends: list[Connection] = []  # of every worker's pipe


def shared_like(array: np.ndarray) -> np.ndarray:
    """Memory that a forked process shares."""
    return np.ndarray(array.shape, array.dtype, mmap.mmap(-1, max(1, array.nbytes)))


def serve(pipe: Connection, samples: Samples, arrays: Arrays) -> None:
    """Fill `arrays` for each key that comes, until the trainer closes the pipe or dies."""
    for number in stop_signals():  # Slurm and a terminal signal every process, and the run needs us until it has saved
        signal.signal(number, signal.SIG_IGN)
    for end in our_ends:
        end.close()
    torch.set_num_threads(1)
    while True:
        key = pipe.recv()
        try:
            made = samples(*key)
            for name, array in arrays.items():
                np.stack([sample[name] for sample in made], out=array)
            pipe.send(None)
        except InputError as error:
            pipe.send(error)
        except Exception:
            pipe.send(RuntimeError(f"a worker could not make a batch:\n{traceback.format_exc()}"))


class Worker:
    def __init__(self, samples: Samples, example: Arrays) -> None:
        self.arrays = {name: shared_like(array) for name, array in example.items()}
        self.pipe, theirs = Pipe()
        our_ends.append(self.pipe)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside threads
            self.pid = os.fork()
        if self.pid == 0:
            try:
                serve(theirs, samples, self.arrays)
            finally:
                os._exit(0)
        theirs.close()

    def make(self, key: tuple[int, ...]) -> Arrays:
        try:
            self.pipe.send(key)
            error = self.pipe.recv()
        except (EOFError, OSError):
            error = InputError("a process that makes batches has died. If memory ran out, lower --num_workers.")
        if error:
            raise error
        return self.arrays

    def close(self) -> None:
        our_ends.remove(self.pipe)
        self.pipe.close()
        os.waitpid(self.pid, 0)


class Workers:
    """`samples(*key)` gives the samples of a batch, which must have the shapes and types of the `example` batch."""

    def __init__(self, count: int, samples: Samples, example: Arrays) -> None:
        self.all = [Worker(samples, example) for _ in range(count)]
        self.idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self.all:
            self.idle.put(worker)

    @contextmanager
    def batch(self, *key: int) -> Iterator[Arrays]:
        """Any thread may ask. Copy the arrays within the block: after it, the next batch takes their place."""
        worker = self.idle.get()
        try:
            yield worker.make(key)
        finally:
            self.idle.put(worker)

    def close(self) -> None:
        for worker in self.all:
            worker.close()
