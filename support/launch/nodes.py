"""What torchrun does not do between nodes: notice a dead one, pass a signal on, and share the cause of a failure.

The nodes talk through the store that torchrun's own rendezvous uses, so a job needs no other port.
"""

import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta

from torch.distributed import DistError, TCPStore

from support.errors import InputError, first_line, require
from support.launch.cluster import node_timeout


class Nodes:
    """`launch` names one start of torchrun, as JOB/NUMBER. Nodes of other jobs and other launches are never joined."""

    def __init__(self, count: int, rank: int, address: str, port: int, launch: str) -> None:
        self.count = count
        self.rank = rank
        self.address = address
        self.port = port
        self.launch = launch
        self.is_first = launch.endswith("/1")
        self.patience = node_timeout()
        self.store: TCPStore | None = None
        self.met = False
        self.heard = time.monotonic()  # from the store, for the last time
        self.signal = 0  # that any node has received
        self.failure: tuple[int, str] | None = None  # the status and the cause, on another node

    def meet(self, ranks: int) -> None:
        """Wait for every node, and start the heartbeat. `port` is then the store's."""
        # At first a node may still be booting. Later, all of them have just ended the same stage.
        seconds = 10 * self.patience if self.is_first else self.patience + 10
        deadline = time.monotonic() + seconds
        where = f"{self.address}:{self.port} (MASTER_ADDR, MASTER_PORT)"

        def wait_for(ready: Callable[[], bool], who: str) -> None:
            while not ready():
                if time.monotonic() > deadline:
                    problem = f"{who} did not come to {where} within {seconds} s"
                    require(not self.is_first, f"{problem}. Every node needs the same command and the same OUTPUT_DIR.")
                    raise TimeoutError(problem)
                time.sleep(0.1)

        if self.rank == 0:
            self.host(where)
        else:
            wait_for(lambda: self.join(where), "node 0")
        store = self.store
        assert store is not None
        if store.add(f"seat/{self.rank}", 1) > 1:
            self.store = None  # it is another run's, which must hear nothing from us
            raise InputError(f"another run is using {where}, and already has a node {self.rank}")
        store.set(f"ranks/{self.rank}", str(ranks))
        keys = [f"ranks/{node}" for node in range(self.count)]
        wait_for(lambda: store.check(keys), "a node")
        sizes = [store.get(key).decode() for key in keys]
        require(len(set(sizes)) == 1, f"the nodes have {', '.join(sizes)} devices: set NUM_GPUS to one number")
        self.heard = time.monotonic()
        self.met = True
        if self.count > 1:
            threading.Thread(target=self.heartbeat, args=(store.clone(),), daemon=True).start()

    def host(self, where: str) -> None:
        try:
            self.store = TCPStore(self.address, self.port, is_master=True, wait_for_workers=False, multi_tenant=True)
        except DistError as error:
            raise InputError(f"cannot listen on {where}; another run may be using it: {first_line(error)}") from error
        self.port = self.store.port
        self.store.set("launch", self.launch)

    def join(self, where: str) -> bool:
        try:
            socket.create_connection((self.address, self.port), timeout=5).close()  # quiet, unlike torch's retries
            store = TCPStore(self.address, self.port, timeout=timedelta(seconds=self.patience))
            theirs = store.get("launch").decode()
        except (OSError, DistError):
            return False
        same_job = theirs.partition("/")[0] == self.launch.partition("/")[0]
        require(same_job, f"another job is using {where}: give this one another MASTER_PORT")
        if theirs != self.launch:  # node 0 is still leaving the stage before
            return False
        self.store = store
        return True

    def heartbeat(self, store: TCPStore) -> None:
        beats = dict.fromkeys(range(self.count), 0)
        last_beat = dict.fromkeys(range(self.count), time.monotonic())
        try:
            while not self.failure:
                store.add(f"beat/{self.rank}", 1)
                if self.signal:
                    store.set("signal", str(int(self.signal)))
                elif store.check(["signal"]):
                    self.signal = int(store.get("signal"))
                if store.check(["failure"]):
                    status, _, cause = store.get("failure").decode().partition(" ")
                    self.failure = int(status), cause
                self.heard = time.monotonic()
                for node in range(self.count):
                    count = store.add(f"beat/{node}", 0)
                    if count != beats[node]:
                        beats[node] = count
                        last_beat[node] = self.heard
                    elif self.heard - last_beat[node] > self.patience:
                        self.failure = 1, f"node {node} has been silent for {self.patience} s"
                time.sleep(0.5)
        except RuntimeError:
            self.failure = self.failure or (1, "node 0 is gone: its connection closed")

    def trouble(self) -> tuple[int, str] | None:
        """Another node's failure, as a status and a cause. If node 0 freezes, the heartbeat is stuck and cannot say."""
        is_stuck = self.met and self.count > 1 and time.monotonic() - self.heard > self.patience
        if is_stuck and self.failure is None:
            return 1, f"node 0 has been silent for {self.patience} s"
        return self.failure

    def leave(self, status: int, cause: str, seconds: float) -> None:
        """Tell the others how this node ended. Node 0 holds the store, so it waits until they have left too."""

        def talk(store: TCPStore) -> None:
            try:
                if self.signal:
                    store.set("signal", str(int(self.signal)))
                elif status:
                    store.compare_set("failure", "", f"{status} {cause}")
                store.set(f"left/{self.rank}", "")
                while self.rank == 0 and not store.check([f"left/{node}" for node in range(self.count)]):
                    time.sleep(0.05)
            except RuntimeError:
                return  # node 0 has gone, and the others see that for themselves

        if self.store is not None:
            thread = threading.Thread(target=talk, args=(self.store,), daemon=True)  # a frozen store never answers
            thread.start()
            thread.join(seconds)
