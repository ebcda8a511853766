"""Keeps torch's threads from spinning while other programs want the cores. It changes no number, and needs Linux.

A thread that waits for the others spins before it sleeps. That is quickest on an idle machine, but on a busy one it
holds the very core that they need, at each of a step's thousands of operations. GOMP_SPINCOUNT is read only once, as
torch loads. But libgomp also spins only 100 turns whenever it has more threads than there are cores, so while the
machine is busy we give it some that sleep.
"""

import ctypes
import os
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

SLACK = 0.3  # cores that other programs may take from us before the machine counts as busy


def seconds_of_others(cores: set[int]) -> float:
    """The time that these cores have spent on other processes, from some start."""
    ticks = 0
    for line in Path("/proc/stat").read_text().splitlines():
        name, *counts = line.split()
        if name[:3] == "cpu" and name[3:].isdigit() and int(name[3:]) in cores:
            ticks += sum(map(int, counts[:3]))  # user, nice and system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def keep_sleepers(gomp: ctypes.CDLL, count: int, until: threading.Event) -> None:
    """A team outlives its parallel region, and ends with the thread that began it."""
    gomp.GOMP_parallel(ctypes.CDLL(None).getpid, None, count, 0)
    until.wait()


def watch(gomp: ctypes.CDLL, cores: set[int], threads: int) -> None:
    is_idle = threading.Event()
    is_idle.set()
    while True:
        began = time.monotonic()
        before = seconds_of_others(cores)
        time.sleep(0.5)
        taken = (seconds_of_others(cores) - before) / (time.monotonic() - began)
        if taken <= max(0, len(cores) - threads) + SLACK:
            is_idle.set()
        elif is_idle.is_set():
            is_idle = threading.Event()
            threading.Thread(target=keep_sleepers, args=(gomp, len(cores) + 1, is_idle), daemon=True).start()


@cache
def yield_when_busy() -> None:
    """From now on. A user's own setting is left alone."""
    is_ours_to_set = not os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}
    if is_ours_to_set and torch.get_num_threads() > 1 and os.path.exists("/proc/stat"):
        with suppress(OSError):  # torch has another OpenMP
            gomp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
            options = gomp, os.sched_getaffinity(0), torch.get_num_threads()
            threading.Thread(target=watch, args=options, daemon=True).start()
