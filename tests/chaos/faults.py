"""Each fault strikes as its `with` block is entered. Leaving the block mends it, and waits for the victim's return."""

import contextlib
import random
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from cluster import PATIENCE_SECONDS, PROBE_PORT, Cluster, Process
from rig import wait_for
from traffic import call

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


def order(cluster: Cluster, worker: Process, command: str, health: int, **options: Any) -> None:
    """Until the worker shows it: the router that is asked may be leaving, or just back from a fault of its own."""

    def is_obeyed() -> bool:
        router = random.choice(cluster.routers)
        with contextlib.suppress(ConnectionError):
            for listed in router.admin("workers"):
                if listed["pid"] == worker.process.pid:
                    call(router.host.address, f"/admin/{command}", {"worker": listed["id"], **options})
        return worker.probe("/health", PROBE_PORT) == health

    wait_for(is_obeyed, PATIENCE_SECONDS)


@contextlib.contextmanager
def drain(cluster: Cluster, worker: Process, rng: random.Random) -> Iterator[None]:
    order(cluster, worker, "drain", 503, seconds=rng.choice([0, 0, 1]))
    yield
    order(cluster, worker, "resume", 200)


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
