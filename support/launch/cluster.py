"""Where this node stands in its job, from our variables or Slurm's. It needs only the standard library."""

import os
import signal
from dataclasses import dataclass

from support.errors import require
from support.storage.files import digest

PORTS = range(20000, 30000)  # below those that Linux and macOS hand out by themselves


def stop_signals(even_if_ignored: bool = False) -> list[signal.Signals]:
    """The signals that mean "save and stop". Under nohup, a hang-up stays ignored."""
    signals = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
    if even_if_ignored or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return signals


def cores() -> int:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def variable(*names: str) -> str:
    """The first of these variables that is set and not empty."""
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


def whole_variable(*names: str, default: int, low: int = 0) -> int:
    for name in names:
        if text := os.environ.get(name):
            require(text.isdecimal() and int(text) >= low, f"{name}={text} is not a whole number of at least {low}")
            return int(text)
    return default


def node_timeout() -> int:
    return whole_variable("NODE_TIMEOUT", default=60, low=1)


def first_host(nodes: str) -> str:
    """The first host of a Slurm node list, such as gpu[03-05,09],big7."""
    name, bracket, rest = nodes.partition("[")
    if "," in name or not bracket:
        return name.split(",")[0]
    numbers, _, rest = rest.partition("]")
    first_number = numbers.split(",")[0].split("-")[0]
    return name + first_number + first_host(rest)


@dataclass
class Place:
    nodes: int
    node_rank: int
    address: str  # of node 0
    port: int  # 0 takes any free one
    job: str  # the same on all of a job's nodes


def find_place(run_folder: str) -> Place:
    """Unless MASTER_PORT is set, each job has a port of its own, so jobs that share a first node never meet."""
    nodes = whole_variable("NNODES", "SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", "SLURM_NNODES", default=1, low=1)
    rank_variables = ["NODE_RANK", "SLURM_NODEID"] if nodes > 1 else ["NODE_RANK"]
    node_rank = whole_variable(*rank_variables, default=0)
    require(node_rank < nodes, f"NODE_RANK={node_rank} needs NNODES above it")
    node_timeout()  # a bad value is refused before any work
    port = whole_variable("MASTER_PORT", default=0)
    require(port < 65536, f"MASTER_PORT={port} is not a port")
    if nodes == 1:
        return Place(nodes, node_rank, variable("MASTER_ADDR") or "127.0.0.1", port, "alone")
    address = variable("MASTER_ADDR") or first_host(variable("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"))
    require(address, f"NNODES={nodes} needs MASTER_ADDR, the address of node 0")
    if port:  # the user has said who belongs together, wherever each node mounts the storage
        return Place(nodes, node_rank, address, port, digest(os.path.basename(run_folder)))
    job = digest([variable("SLURM_JOB_ID"), os.path.realpath(run_folder)])
    return Place(nodes, node_rank, address, PORTS[int(job, 16) % len(PORTS)], job)
