"""Each fault strikes as its `with` block is entered. Leaving the block mends it, and waits for the victim's return."""

import contextlib
import random
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from cluster import PATIENCE_SECONDS, PROBE_PORT, Cluster, Process
from rig import wait_for

Fault = Callable[[Cluster, Process, random.Random], AbstractContextManager[None]]


def await_ready(worker: Process) -> None:
    wait_for(lambda: worker.probe("/health", PROBE_PORT) == 200, PATIENCE_SECONDS)


@contextlib.contextmanager
def ended_by(number: signal.Signals, worker: Process, status: int) -> Iterator[None]:
    worker.process.send_signal(number)
    yield
    worker.await_exit(status)
    worker.start()
    await_ready(worker)


def kill(cluster: Cluster, worker: Process, rng: random.Random) -> AbstractContextManager[None]:
    return ended_by(signal.SIGKILL, worker, -signal.SIGKILL)


def terminate(cluster: Cluster, worker: Process, rng: random.Random) -> AbstractContextManager[None]:
    return ended_by(signal.SIGTERM, worker, 0)


@contextlib.contextmanager
def freeze(cluster: Cluster, victim: Process, rng: random.Random) -> Iterator[None]:
    victim.process.send_signal(signal.SIGSTOP)
    yield
    victim.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def partition(cluster: Cluster, worker: Process, rng: random.Random) -> Iterator[None]:
    """From one router or all, in one direction or both."""
    routers = [router.host for router in cluster.routers]
    routers = rng.choice([routers, routers[:1], routers[-1:]])
    outward, inward = [(worker.host, routers)], [(router, [worker.host]) for router in routers]
    cuts = rng.choice([outward, inward, outward + inward])
    for host, others in cuts:
        host.cut_off_from(others)
    yield
    for host, others in cuts:
        host.mend(others)


def order(cluster: Cluster, worker: Process, command: str, **options: Any) -> None:
    """Through the first router that knows the worker."""

    def attempt() -> bool:
        for router in cluster.routers:
            with contextlib.suppress(ConnectionError):  # It has been withdrawn since.
                for listed in router.admin("workers"):
                    if listed["pid"] == worker.process.pid and listed["state"] != "loading":
                        router.admin(command, {"worker": listed["id"], **options})
                        return True
        return False

    wait_for(attempt, PATIENCE_SECONDS)


@contextlib.contextmanager
def drain(cluster: Cluster, worker: Process, rng: random.Random) -> Iterator[None]:
    order(cluster, worker, "drain", seconds=rng.choice([0, 0, 1]))
    wait_for(lambda: worker.probe("/health", PROBE_PORT) == 503, PATIENCE_SECONDS)
    yield
    order(cluster, worker, "resume")
    await_ready(worker)


@contextlib.contextmanager
def replace_router(cluster: Cluster, router: Process, rng: random.Random) -> Iterator[None]:
    cluster.withdraw(router)
    router.process.terminate()
    successor = cluster.start_router()
    yield
    cluster.admit(successor)
    router.await_exit(0)


WORKER_FAULTS: dict[str, Fault] = {
    "freeze a worker": freeze,
    "partition": partition,
    "kill": kill,
    "drain": drain,
    "terminate": terminate,
}
ROUTER_FAULTS: dict[str, Fault] = {"replace a router": replace_router, "freeze a router": freeze}
