"""torchrun, with its ranks' true exit status. It takes torchrun's own command line, and run.sh calls it.

Plain torchrun exits with 1 whatever happened, drops SIGUSR1, and kills ranks 30 s after a signal, even in the middle
of a save. Here it runs in a second thread, where it takes no signals. The main thread passes them on to the ranks,
which then save for as long as they need, and watches run.sh and the other nodes.
"""

import logging
import os
import signal
import sys
import threading
import time
from argparse import Namespace
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from support.errors import InputError
from support.launch import cluster
from support.logger import NodeLog

GRACE = 10  # seconds that ranks have to end, once one of them has failed
started: list[Any] = []  # torchrun's handle on this node's ranks, once they run
starting = threading.Lock()  # held while they start, since a quick one may be at work before it is in `started`
received: list[int] = []  # signals


def run_ranks(args: Namespace) -> int:
    """Run torchrun, and return the status of the rank that failed first."""
    import torch.distributed.elastic.multiprocessing as elastic
    import torch.distributed.run

    class Ranks(elastic.SubprocessContext):
        """Our one change to torchrun: we can reach its ranks, and after a failure it waits GRACE seconds, not 30."""

        def start(self) -> None:
            with starting:
                super().start()
                started.append(self)

        def close(self, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
            super().close(death_sig, GRACE)

    elastic.SubprocessContext = Ranks  # type: ignore[misc]
    logging.disable(logging.ERROR)  # its account of a failure would bury the rank's own message
    try:
        torch.distributed.run.run(args)
    except elastic.errors.ChildFailedError as error:
        codes = [failure.exitcode for failure in error.failures.values()]
        code = next((code for code in codes if code in (2, 3)), codes[0])  # a refusal can break a collective at once
        return 128 - code if code < 0 else code
    return 0


def signal_ranks(number: int) -> None:
    for context in started:
        for handler in context.subprocess_handlers.values():
            handler.proc.send_signal(number)


def in_background(args: Namespace, nodes: Any) -> Future[int]:
    result: Future[int] = Future()

    def work() -> None:
        try:
            nodes.meet(int(args.nproc_per_node))
            args.master_port = nodes.port
            result.set_result(run_ranks(args))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return result


def watch(result: Future[int], nodes: Any, parent: int) -> None:
    """Return when the ranks have ended, or when there is no point in waiting for them."""
    passed_on = False
    deadline = None
    while not result.done():
        if os.getppid() != parent:  # run.sh was killed
            signal_ranks(signal.SIGKILL)
            os._exit(1)
        if received and not nodes.signal:
            nodes.signal = received[0]
        # Between two stages the other nodes are about to come, and have to hear of the signal.
        if nodes.signal and not starting.locked() and not started and (nodes.met or nodes.is_first):
            return
        if nodes.signal and started and not passed_on:
            signal_ranks(nodes.signal)
            passed_on = True
        if deadline is None and nodes.trouble():
            signal_ranks(signal.SIGTERM)
            deadline = time.monotonic() + (GRACE if started else 0)
        if deadline is not None and time.monotonic() > deadline:
            signal_ranks(signal.SIGKILL)
            return
        time.sleep(0.05)


def outcome(result: Future[int], nodes: Any, last_error: str) -> tuple[int, str, bool]:
    """This node's exit status, its cause, and whether that cause has still to be printed."""
    error = result.exception() if result.done() else None
    status = result.result() if result.done() and not error else 1
    stopped = status - 128 in cluster.stop_signals(even_if_ignored=True)
    if nodes.signal and (stopped or status in (0, 1)):
        return 128 + nodes.signal, "", False
    if status == 1 and nodes.met and nodes.count > 1:
        time.sleep(1.5)  # a broken collective is usually the echo of a failure that another node is reporting
    if status and nodes.trouble():
        status, cause = nodes.trouble()
        return status, cause, True
    if error:
        return (error.status if isinstance(error, InputError) else 1), str(error), True
    cause = f"a rank on node {nodes.rank} ended with status {status}"
    if last_error and status < 128:
        cause += f": {last_error.removeprefix('error: ')}"
    return status, cause, status not in (0, 2, 3) and not stopped


def main() -> None:
    for number in cluster.stop_signals():  # before torch is imported, which takes seconds
        signal.signal(number, lambda number, frame: received.append(number))
    from torch.distributed.run import parse_args

    from support.launch.nodes import Nodes

    args = parse_args(["--log_dir", os.devnull, *sys.argv[1:]])
    os.environ["MASTER_PORT"] = str(args.master_port)  # torch reads it too, and fails on an empty one
    parent = int(os.environ.get("FLATWORLD_LAUNCHER", os.getppid()))
    os.environ["FLATWORLD_LAUNCHER"] = str(os.getpid())  # the ranks watch us in turn
    if int(args.nproc_per_node) > 1:  # torchrun would give each rank one thread
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cluster.cores() // int(args.nproc_per_node))))
    log = NodeLog(Path(os.environ.get("FLATWORLD_LOG", os.devnull)))
    nodes = Nodes(int(args.nnodes), args.node_rank, args.master_addr, args.master_port, args.rdzv_id)

    result = in_background(args, nodes)
    watch(result, nodes, parent)
    time.sleep(0.05)  # for the log to catch up with the ranks' last words
    status, cause, is_news = outcome(result, nodes, log.last_error)
    if is_news:
        print(f"error: {cause}", file=sys.stderr)
    nodes.leave(status, cause, GRACE + 3 if nodes.signal or not status else 3)
    log.close()
    os._exit(status)  # a thread may be blocked on a dead connection


if __name__ == "__main__":
    main()
