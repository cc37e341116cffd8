"""Stands in for a node's kubelet, DNS and service proxy, and runs the pods of one namespace as real processes.

A container is a bubblewrap sandbox with a read-only root, the pod's user id and volumes, and its command as process 1.
Every image means this build. Pods share the loopback network: the pod 10.A.B.C listens on 127.A.B.C, so that address
replaces 0.0.0.0 in its arguments. Nothing else in a pod is changed. Limits and network policies are not enforced.
"""

import base64
import json
import os
import random
import signal
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from threading import Event
from typing import Any

from deploy.chart import command_line
from deploy.control_plane import Namespace
from rig import BUILD

TICK_SECONDS = 0.25
HOSTS_BYTES = 4096
SANDBOX = """bwrap --ro-bind /usr /usr --ro-bind /lib /lib --ro-bind-try /lib64 /lib64 --ro-bind /sys /sys
    --ro-bind /etc/ld.so.cache /etc/ld.so.cache --proc /proc --dev /dev --unshare-user --unshare-pid --as-pid-1
    --unshare-uts --die-with-parent --clearenv --setenv PATH /opt/bin --setenv HOME /tmp"""


def on_loopback(pod_ip: str) -> str:
    return "127" + pod_ip.removeprefix("10")


class Probe:
    """Has no verdict until it passes once, or fails as many times in a row as it may."""

    def __init__(self, container: Any, kind: str, address: str) -> None:
        self.spec, self.address = container[kind], address
        [self.port] = [p["containerPort"] for p in container["ports"] if p["name"] == self.spec["httpGet"]["port"]]
        self.due = time.monotonic() + self.spec.get("initialDelaySeconds", 0)
        self.failures = 0
        self.verdict: bool | None = None

    def _passes(self) -> bool:
        connection = HTTPConnection(self.address, self.port, timeout=self.spec["timeoutSeconds"])
        try:
            connection.request("GET", self.spec["httpGet"]["path"])
            return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False
        finally:
            connection.close()

    def poll(self) -> bool | None:
        if time.monotonic() >= self.due:
            self.due = time.monotonic() + self.spec["periodSeconds"]
            self.failures = 0 if self._passes() else self.failures + 1
            if not 0 < self.failures < self.spec["failureThreshold"]:
                self.verdict = not self.failures
        return self.verdict


class Pod:
    def __init__(self, node: "Node", manifest: Any, ip: str) -> None:
        self.node, self.spec, self.ip = node, manifest["spec"], ip
        self.name = manifest["metadata"]["name"]
        self.path = node.namespace.path(f"pods/{self.name}")
        self.folder: Path = node.folder / manifest["metadata"]["uid"]
        self.folder.mkdir()
        self.deleted = Event()
        self.start_seconds = node.start_seconds.get(manifest["metadata"]["labels"].get("ballast/model"), 0)

    def log(self) -> str:
        lines = (self.folder / "log").read_text(errors="replace").splitlines()
        return "\n".join([self.name, *[line for line in lines if "reason=length" not in line][-20:]])

    def _volume(self, name: str) -> Path:
        [volume] = [volume for volume in self.spec["volumes"] if volume["name"] == name]
        if "persistentVolumeClaim" in volume:
            return self.node.weights
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        for source in [] if "emptyDir" in volume else volume["projected"]["sources"]:
            for item in source["secret"]["items"]:
                (folder / item["path"]).write_text(self.node.secret(source["secret"]["name"], item["key"]))
        return folder

    def _value(self, variable: Any) -> str:
        return variable.get("value") or self.node.secret(**variable["valueFrom"]["secretKeyRef"])

    def _start(self, container: Any) -> tuple[subprocess.Popen[bytes], int]:
        """Returns the sandbox, and the id of the process in it."""
        user = self.spec["securityContext"]
        words: list[str | Path] = [
            *SANDBOX.split(),
            "--ro-bind",
            BUILD / "bin",
            "/opt/bin",
            "--hostname",
            self.name[-63:],
        ]
        words += ["--uid", str(user["runAsUser"]), "--gid", str(user["runAsGroup"])]
        for file in (self.node.folder / "etc").iterdir():
            words += ["--ro-bind", file, f"/etc/{file.name}"]
        for mount in container["volumeMounts"]:
            words += [
                "--ro-bind" if mount.get("readOnly") else "--bind",
                self._volume(mount["name"]),
                mount["mountPath"],
            ]
        environment = {variable["name"]: self._value(variable) for variable in container.get("env", [])}
        for name, value in environment.items():
            words += ["--setenv", name, value]
        command = [word.replace("0.0.0.0", on_loopback(self.ip)) for word in command_line(container, environment)]
        reading, writing = os.pipe()
        with open(self.folder / "log", "ab") as log, open(reading) as info:
            words += ["--remount-ro", "/", "--info-fd", str(writing), *command]
            sandbox = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[writing])
            os.close(writing)
            return sandbox, json.load(info)["child-pid"]

    def _report(self, phase: str, ready: bool) -> None:
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        conditions = [{"type": "Ready", "status": str(ready), "lastTransitionTime": now}]
        status = {"phase": phase, "podIP": self.ip, "podIPs": [{"ip": self.ip}], "conditions": conditions}
        self.node.namespace.plane.patch(f"{self.path}/status", status=status)

    def _watch_over(self, container: Any, sandbox: subprocess.Popen[bytes], pid: int) -> None:
        kinds = "startupProbe", "livenessProbe", "readinessProbe"
        startup, liveness, readiness = (Probe(container, kind, on_loopback(self.ip)) for kind in kinds)
        ready = False
        self._report("Running", ready)
        while not self.deleted.wait(TICK_SECONDS):
            assert sandbox.poll() is None, f"exited by itself: {self.log()}"
            started = startup.verdict or startup.poll()
            assert started is not False and (not started or liveness.poll() is not False), f"unwell: {self.log()}"
            if started and bool(readiness.poll()) != ready:
                ready = not ready
                self._report("Running", ready)
        if not self.node.stopping.is_set():
            os.kill(pid, signal.SIGTERM)
            assert sandbox.wait(self.spec["terminationGracePeriodSeconds"]) == 0, self.log()

    def run(self) -> None:
        if self.spec["restartPolicy"] == "Never":
            failed = any(self._start(container)[0].wait(120) for container in self.spec["containers"])
            self._report("Failed" if failed else "Succeeded", False)
            assert not failed, self.log()
            return
        [container] = self.spec["containers"]
        time.sleep(self.start_seconds)
        sandbox, pid = self._start(container)
        try:
            self._watch_over(container, sandbox, pid)
        finally:
            sandbox.kill()
            sandbox.wait()
        self.node.namespace.plane.http.delete(self.path, params={"gracePeriodSeconds": 0}).raise_for_status()


class Node:
    """Its taint keeps off the pods that lack `placement`. Every claim is given the folder `weights`."""

    def __init__(self, namespace: Namespace, folder: Path, weights: Path, gpus: int = 0) -> None:
        self.namespace, self.folder, self.weights = namespace, folder, weights
        self.pods: dict[str, Pod] = {}
        self.services: dict[str, list[str]] = {}
        self.start_seconds: dict[str, float] = {}  # By model: how long a new worker takes, as if it pulled an image.
        self.stopping = Event()
        self._network = f"10.{random.randint(1, 254)}.{random.randint(1, 254)}"

        (folder / "etc").mkdir()
        for name, text in {"hosts": "", "nsswitch.conf": "hosts: files\n", "host.conf": "multi on\n"}.items():
            (folder / "etc" / name).write_text(text)
        labels, taint = {"kubernetes.io/hostname": namespace.name}, {"key": namespace.name, "effect": "NoSchedule"}
        self.placement = {"nodeSelector": labels, "tolerations": [taint | {"operator": "Exists"}]}
        capacity = {"cpu": "64", "memory": "256Gi", "pods": "100", "nvidia.com/gpu": str(gpus)}
        namespace.plane.create(
            "/api/v1/nodes", namespace.name, labels, spec={"taints": [taint]}, status={"capacity": capacity}
        )
        self._threads = ThreadPoolExecutor(64)
        self._tasks = [self._threads.submit(self._follow)]

    def close(self) -> None:
        self.stopping.set()
        wait(self._tasks[:1])
        for pod in self.pods.values():
            pod.deleted.set()
        self._threads.shutdown()
        self.check()

    def check(self) -> None:
        """Raises what has gone wrong with any pod."""
        for task in self._tasks:
            if task.done():
                task.result()

    def wait_for(self, condition: Callable[[], Any], seconds: float = 180) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            self.check()
            assert time.monotonic() < deadline, "\n".join(pod.log() for pod in self.pods.values())
            time.sleep(TICK_SECONDS)

    def secret(self, name: str, key: str) -> str:
        return base64.b64decode(self.namespace.plane.get(self.namespace.path(f"secrets/{name}"))["data"][key]).decode()

    def _follow(self) -> None:
        while not self.stopping.wait(TICK_SECONDS):
            self._follow_endpoints()
            self._follow_pods()

    def _follow_pods(self) -> None:
        for manifest in self.namespace.items("pods"):
            uid = manifest["metadata"]["uid"]
            if uid not in self.pods and "nodeName" in manifest["spec"]:
                self.pods[uid] = Pod(self, manifest, f"{self._network}.{len(self.pods) + 1}")
                self._tasks.append(self._threads.submit(self.pods[uid].run))
            if uid in self.pods and "deletionTimestamp" in manifest["metadata"]:
                self.pods[uid].deleted.set()

    def _follow_endpoints(self) -> None:
        services: dict[str, list[str]] = {}
        for part in self.namespace.items("endpointslices", "discovery.k8s.io"):
            ready = [on_loopback(e["addresses"][0]) for e in part["endpoints"] or [] if e["conditions"]["ready"]]
            services.setdefault(part["metadata"]["labels"]["kubernetes.io/service-name"], []).extend(ready)
        self.services = services
        lines = "".join(f"{address} {name}\n" for name, addresses in services.items() for address in addresses)
        # The sandboxes have this very file mounted, and must never find it truncated.
        with open(self.folder / "etc/hosts", "r+") as hosts:
            hosts.write(lines.ljust(HOSTS_BYTES))
