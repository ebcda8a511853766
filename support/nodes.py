"""One node's launcher: it starts the ranks, copies their output to a log, and keeps in touch with the other nodes.

Ranks get torchrun's variables, and run under torchrun too. We start them ourselves because torchrun turns every exit
status into 1, kills ranks 30 s after SIGTERM (even in the middle of a save), and does not notice a dead node.
"""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, NoReturn

from support.errors import InputError, first_line, require

ROOT = Path(__file__).resolve().parents[1]
GRACE = 10  # seconds that ranks have to end, once one of them has failed


def setting(default: int, *names: str, low: int = 0) -> int:
    name = next((name for name in names if os.environ.get(name)), None)
    if name is None:
        return default
    text = os.environ[name]
    require(text.isdecimal() and int(text) >= low, f"{name}={text} is not a whole number of at least {low}")
    return int(text)


def first_host(nodes: str) -> str:
    """Of a Slurm node list, such as gpu[03-05,09],big7."""
    name, bracket, rest = nodes.partition("[")
    if "," in name or not bracket:
        return name.split(",")[0]
    numbers, _, rest = rest.partition("]")
    return name + numbers.split(",")[0].split("-")[0] + first_host(rest)


class Node:
    def __init__(self) -> None:
        self.count = setting(1, "NNODES", "SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", "SLURM_NNODES", low=1)
        self.rank = setting(0, "NODE_RANK", *["SLURM_NODEID"] * (self.count > 1))
        require(self.rank < self.count, f"NODE_RANK={self.rank} needs NNODES above it")
        slurm = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")
        self.address = os.environ.get("MASTER_ADDR") or (first_host(slurm) if self.count > 1 else "127.0.0.1")
        require(self.address, f"NNODES={self.count} needs MASTER_ADDR, the address of node 0")
        self.port = setting(29701 if self.count > 1 else 0, "MASTER_PORT")  # alone, any free port will do
        self.ranks = setting(0, "NUM_GPUS", low=1)
        self.patience = setting(60, "NODE_TIMEOUT", low=1)
        self.store: Any = None
        self.log: IO[bytes] | None = None
        self.children: list[subprocess.Popen[bytes]] = []
        self.signal, self.rounds, self.last_error = 0, 0, ""
        self.trouble: tuple[int, str] | None = None  # another node's, as the heartbeat found it
        self.heard = time.monotonic()

    @staticmethod
    def environment() -> dict[str, str]:
        """A copy of a trainer, wherever it is, finds model.py and the rest here."""
        paths = [str(ROOT), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        return dict(os.environ, PYTHONPATH=os.pathsep.join(dict.fromkeys(paths)), PYTHONUNBUFFERED="1")

    def say(self, message: str) -> None:
        self.write(sys.stdout.buffer, message.encode(errors="backslashreplace") + b"\n")

    def write(self, terminal: IO[bytes] | None, raw: bytes, logged: bool = True) -> None:
        """A closed terminal or a full disk must not end a run, and the trainer reports the disk."""
        for file in (terminal, self.log if logged else None):
            try:
                if file:
                    file.write(raw)
                    file.flush()
            except OSError:
                continue

    def check_flags(self, script: Path, words: list[str]) -> None:
        """Run a trainer's `parse_args` alone."""
        import runpy

        runpy.run_path(str(script)).get("parse_args", lambda words: None)(words)

    def start(self, out: Path, device: str) -> None:
        try:
            self.log = open(out / f"train_node{self.rank}.log", "ab", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise InputError(f"cannot write in {out}: {error.strerror}. Give another OUTPUT_DIR.") from error
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        if soft != resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
        if not self.ranks:
            import torch

            visible = torch.accelerator.is_available() and device != "cpu" and ":" not in device
            self.ranks = torch.accelerator.device_count() if visible else 1
        if self.ranks * self.count > 1:
            self.connect()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, self.forward)

    def connect(self) -> None:
        from torch.distributed import DistError, TCPStore

        wait = timedelta(seconds=10 * self.patience)
        try:
            self.store = TCPStore(self.address, self.port, self.count, self.rank == 0, wait)
        except DistError as error:
            where = f"{self.address}:{self.port} (MASTER_ADDR, MASTER_PORT)"
            raise InputError(f"the {self.count} nodes did not meet at {where}: {first_line(error)}") from error
        self.port, self.heard = self.store.port, time.monotonic()
        if self.count > 1:
            threading.Thread(target=self.heartbeat, args=(self.store.clone(),), daemon=True).start()
            sizes = self.gather(str(self.ranks))
            require(len(set(sizes)) == 1, f"the nodes have {', '.join(sizes)} devices: set NUM_GPUS to one number")

    def heartbeat(self, store: Any) -> None:
        seen = dict.fromkeys(range(self.count), (0, time.monotonic()))
        try:
            while not self.trouble:
                store.add(f"beat/{self.rank}", 1)
                if store.check(["failed"]):
                    status, _, cause = store.get("failed").decode().partition(" ")
                    self.trouble = int(status), cause
                if not self.signal and store.check(["signal"]):
                    self.forward(int(store.get("signal")))
                if self.signal:
                    store.set("signal", str(self.signal))
                self.heard = time.monotonic()
                for node, (beats, since) in seen.items():
                    if (now := store.add(f"beat/{node}", 0)) != beats:
                        seen[node] = now, self.heard
                    elif self.heard - since > self.patience:
                        self.trouble = 1, f"node {node} has been silent for {self.patience} s"
                time.sleep(0.5)
        except RuntimeError:
            self.trouble = self.trouble or (1, "node 0 is gone: its connection closed")

    def forward(self, number: int, frame: Any = None) -> None:
        # A second Ctrl-C means now. Schedulers repeat their signals, so those do not.
        again, self.signal = self.signal == number == signal.SIGINT, number
        for child in self.children:
            child.send_signal(signal.SIGKILL if again else number)

    def elsewhere(self) -> tuple[int, str] | None:
        if self.count > 1 and time.monotonic() - self.heard > self.patience:
            return self.trouble or (1, f"node 0 has been silent for {self.patience} s")
        return self.trouble

    def wait_for(self, ready: Callable[[], bool]) -> None:
        while not (self.signal or self.elsewhere()):
            try:
                if ready():
                    return
            except RuntimeError:  # the store has gone, and the heartbeat is about to say so
                time.sleep(1)
            time.sleep(0.05)
        self.end(0)

    def gather(self, value: str) -> list[str]:
        """Every node's value. It is a barrier too."""
        self.rounds += 1
        if self.count == 1:
            return [value]
        keys = [f"round/{self.rounds}/{node}" for node in range(self.count)]

        def ready() -> bool:
            self.store.set(keys[self.rank], value)
            return self.store.check(keys)

        self.wait_for(ready)
        return [self.store.get(key).decode() for key in keys]

    def agree(self, decision: bool) -> bool:
        """Node 0's."""
        return self.gather(str(decision))[0] == "True"

    def copy_output(self, pipe: IO[bytes], terminal: IO[bytes]) -> None:
        """The terminal gets everything as it comes, and the log whole lines, without the bar's redrawing."""
        pending = b""
        while block := os.read(pipe.fileno(), 65536):
            self.write(terminal, block, logged=False)
            *lines, pending = (pending + block).split(b"\n")
            pending = pending[pending.rfind(b"\r") + 1 :]
            for line in lines:
                line = line.rpartition(b"\r")[2]
                self.write(None, line + b"\n")
                if terminal is sys.stderr.buffer and line[:1].strip() and not self.last_error.startswith("error:"):
                    self.last_error = line.decode(errors="replace")[:1000]

    def run(self, words: list[str], variables: list[dict[str, str]]) -> None:
        """Run a process for each set of variables. Returns only if all of them, on all nodes, succeed."""
        shared = self.environment() | ({"FLATWORLD_TERMINAL": "1"} if sys.stderr.isatty() else {})
        command, self.last_error = [sys.executable, *["-P"] * (words[0] == "-m"), *words], ""
        # Each has a session of its own, so that a signal to our group reaches it once, through us.
        options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
        self.children = (
            [] if self.signal else [subprocess.Popen(command, env=shared | own, **options) for own in variables]
        )
        pipes = [pair for c in self.children for pair in ((c.stdout, sys.stdout.buffer), (c.stderr, sys.stderr.buffer))]
        copiers = [threading.Thread(target=self.copy_output, args=pair, daemon=True) for pair in pipes]
        for copier in copiers:
            copier.start()
        status, deadline = 0, None
        while True:
            codes = [child.poll() for child in self.children]
            status = status or next((128 - code if code < 0 else code for code in codes if code), 0)
            if None not in codes:
                break
            if deadline is None and (status or self.elsewhere()):
                deadline = time.monotonic() + GRACE
                if status in (2, 3) or self.elsewhere():  # else they are stopping by themselves, or will notice
                    for child in self.children:
                        child.terminate()
            if deadline and time.monotonic() > deadline:
                for child in self.children:
                    child.kill()
            time.sleep(0.05)
        for copier in copiers:
            copier.join(2)
        self.children = []
        if status or self.signal or self.elsewhere():
            self.end(status)
        self.gather("done")

    def run_on_all(self, words: list[str]) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        shared = {"WORLD_SIZE": self.ranks * self.count, "LOCAL_WORLD_SIZE": self.ranks, "GROUP_RANK": self.rank}
        shared |= {"MASTER_PORT": self.port, "FLATWORLD_STAGE": self.rounds, "FLATWORLD_LAUNCHER": os.getpid()}
        if self.ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
            shared["OMP_NUM_THREADS"] = max(1, cores // self.ranks)
        places = [{"RANK": self.rank * self.ranks + local, "LOCAL_RANK": local} for local in range(self.ranks)]
        self.run(words, [{"MASTER_ADDR": self.address} | {k: str(v) for k, v in (shared | p).items()} for p in places])

    def run_on_first(self, words: list[str]) -> None:
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "FLATWORLD_LAUNCHER": str(os.getpid())}
        self.run(words, [alone] * (self.rank == 0))

    def end(self, status: int) -> NoReturn:
        """Leave after a failure or a signal, having told the other nodes."""
        stopped = status - 128 in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
        if self.signal and (stopped or status in (0, 1)):
            if self.count > 1:  # ranks that end at once do not leave the heartbeat time to pass it on
                self.tell("signal", str(int(self.signal)))
            self.leave(128 + self.signal)
        if self.count > 1 and status == 1:
            time.sleep(1.5)  # a broken collective is usually the echo of a failure that another node is reporting
        if trouble := self.elsewhere():
            self.say(f"error: {trouble[1]}")
            self.leave(trouble[0])
        cause = f"a rank on node {self.rank} ended with status {status}"
        cause += f": {self.last_error.removeprefix('error: ')}" * bool(self.last_error and status < 128)
        if self.count > 1:
            self.tell("failed", f"{status} {cause}")
        if status not in (2, 3) and not stopped:
            self.say(f"error: {cause}")
        self.leave(status)

    def tell(self, key: str, value: str) -> None:
        def send() -> None:
            try:
                self.store.compare_set(key, "", value)
            except RuntimeError:
                return  # node 0 has gone, and the others see that for themselves

        (thread := threading.Thread(target=send, daemon=True)).start()
        thread.join(2)

    def leave(self, status: int) -> NoReturn:
        """Node 0 holds the store, so it stays a little, until the others have heard."""
        if self.count > 1:
            self.tell(f"left/{self.rank}", "1")
            deadline = time.monotonic() + 3 + GRACE * bool(self.signal or not status)
            while self.rank == 0 and time.monotonic() < deadline:
                if self.store.check([f"left/{node}" for node in range(self.count)]):
                    break
                time.sleep(0.05)
        os._exit(status)  # the heartbeat may be blocked on a dead connection

    def finish(self) -> NoReturn:
        self.leave(0)
