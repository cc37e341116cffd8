"""The chart installed on a node that runs its pods, and clients that keep it busy."""

import json
import random
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from shutil import copytree
from threading import Event
from typing import Any

from deploy.chart import CHART, IMAGES
from deploy.control_plane import ControlPlane, Namespace
from deploy.node import Node
from rig import COMPLETIONS, TINY, parse_events

N_CLIENTS = 8
HYBRID_MODEL = {"model": f"/weights/{TINY.name}", "servedName": "hybrid"}


class ServiceConnection(HTTPConnection):
    """As through kube-proxy: a connection goes to a ready router, and stays with it until the router closes it."""

    def __init__(self, node: Node) -> None:
        super().__init__("ballast", 8000)
        self.node = node

    def connect(self) -> None:
        routers = self.node.services[self.host]
        assert routers, "the Service has no ready router"
        self.sock = socket.create_connection((random.choice(routers), self.port), timeout=120)


class Release:
    def __init__(self, node: Node, models: list[Any]) -> None:
        self.node, self.namespace = node, node.namespace
        self.values: dict[str, Any] = IMAGES | {
            "models": models,
            "worker": node.placement | {"flags": {"threads": 1, "device": "cpu"}},
            "router": node.placement | {"drainDelaySeconds": 1},
            "dnsCacheSeconds": 0,
            "probePeriodSeconds": 1,
        }

    def _settled(self, old_pods: set[str]) -> bool:
        pods = self.namespace.items("pods")
        wanted = sum(deployment["spec"]["replicas"] for deployment in self.namespace.items("deployments", "apps"))
        conditions = [condition for pod in pods for condition in pod["status"].get("conditions", [])]
        n_ready = sum((condition["type"], condition["status"]) == ("Ready", "True") for condition in conditions)
        replaced = old_pods.isdisjoint(pod["metadata"]["uid"] for pod in pods)
        return replaced and n_ready == wanted and bool(self.node.services.get("ballast"))

    def roll_out(self, **changes: Any) -> None:
        """Installs or upgrades, and waits until every pod is a new one, and ready."""
        old_pods = set(self.node.pods)
        self.values |= changes
        self.namespace.helm("upgrade", "--install", "ballast", CHART, values=self.values)
        self.node.wait_for(lambda: self._settled(old_pods))
        self.key = self.node.secret("ballast", "api-key")

    def complete(self, connection: HTTPConnection, client: int, n_tokens: int) -> str:
        models = self.values["models"]
        body = {"model": models[client % len(models)]["servedName"], "prompt": f"Client {client}", "seed": client}
        body |= {"max_tokens": n_tokens, "ignore_eos": True, "stream": True}
        connection.request("POST", COMPLETIONS, json.dumps(body), {"authorization": f"Bearer {self.key}"})
        response = connection.getresponse()
        text = response.read().decode()
        assert response.status == 200, text
        return "".join(chunk["choices"][0]["text"] for chunk in parse_events(text))

    @contextmanager
    def under_load(self, n_tokens: int, pause_seconds: float) -> Iterator[None]:
        """No client retries, and each must get the same text every time."""
        done = Event()

        def repeat(client: int, expected: str) -> int:
            n_replies = 0
            with closing(ServiceConnection(self.node)) as connection:
                while not done.wait(random.uniform(0, 2 * pause_seconds)):
                    assert self.complete(connection, client, n_tokens) == expected
                    n_replies += 1
            return n_replies

        with closing(ServiceConnection(self.node)) as connection:
            texts = [self.complete(connection, client, n_tokens) for client in range(N_CLIENTS)]
        with ThreadPoolExecutor(N_CLIENTS) as threads:
            counts = threads.map(repeat, range(N_CLIENTS), texts)
            try:
                yield
            finally:
                done.set()
            n_replies = list(counts)
        print(f"{sum(n_replies)} replies, none failed")
        assert all(n_replies)


@contextmanager
def installed(plane: ControlPlane, folder: Path, *models: Any, gpus: int = 0) -> Iterator[Release]:
    namespace, weights = Namespace(plane), folder / "weights"
    copytree(TINY, weights / TINY.name)
    volume = {"capacity": {"storage": "80Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": str(weights)}}
    for i in range(len(models)):
        plane.create("/api/v1/persistentvolumes", f"{namespace.name}-{i}", spec=volume)
    with closing(Node(namespace, folder, weights, gpus)) as node:
        release = Release(node, list(models))
        release.roll_out()
        yield release
