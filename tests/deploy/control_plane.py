"""A real Kubernetes control plane on loopback: etcd, the API server, the controllers and the scheduler."""

import json
import socket
import ssl
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import Any

import httpx
from deploy.chart import helm
from rig import wait_for

PROGRAMS = ("helm", "etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "openssl")
CONTROLLERS = "deployment,replicaset,endpointslice,disruption,serviceaccount,persistentvolume-binder"
# No controller runs that would lift what these plug-ins add.
DISABLED_ADMISSION = "TaintNodesByCondition,StorageObjectInUseProtection"


def free_ports(n: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(n)]


@contextmanager
def daemon(folder: Path, *command: str) -> Iterator[Callable[[], bool]]:
    """Gives a function that returns True, or raises the program's log if it has ended."""
    path = folder / f"{command[0]}.log"

    def is_running() -> bool:
        assert process.poll() is None, path.read_text()[-2000:]
        return True

    with open(path, "wb") as log, subprocess.Popen(command, cwd=folder, stderr=log) as process:
        try:
            yield is_running
        finally:
            process.kill()


class ControlPlane:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self.kubeconfig = folder, folder / "kubeconfig"
        self._start_api_server(stack)
        client = f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"
        stack.enter_context(daemon(folder, "kube-controller-manager", *client, f"--controllers={CONTROLLERS}"))
        stack.enter_context(daemon(folder, "kube-scheduler", *client))

    def _start_api_server(self, stack: ExitStack) -> None:
        folder, token, [port] = self.folder, token_hex(), free_ports(1)
        subprocess.run(
            ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
            + ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "key", "-out", "cert"],
            cwd=folder,
            check=True,
            capture_output=True,
        )
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        store, peer = (f"http://127.0.0.1:{port}" for port in free_ports(2))
        etcd = f"--listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peer}"
        etcd += f" --initial-advertise-peer-urls={peer} --initial-cluster=default={peer} --unsafe-no-fsync"
        server = f"--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}"
        server += " --tls-cert-file=cert --tls-private-key-file=key --token-auth-file=tokens --anonymous-auth=false"
        server += " --service-account-issuer=test --service-account-key-file=key --service-account-signing-key-file=key"
        server += f" --disable-admission-plugins={DISABLED_ADMISSION} --endpoint-reconciler-type=none"
        server += " --service-cluster-ip-range=192.0.2.0/24"
        stack.enter_context(daemon(folder, "etcd", *etcd.split()))
        is_running = stack.enter_context(daemon(folder, "kube-apiserver", *server.split()))

        url = f"https://127.0.0.1:{port}"
        config = {
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": "cert"}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))
        trusted = ssl.create_default_context(cafile=folder / "cert")
        headers = {"authorization": f"Bearer {token}"}
        self.http = httpx.Client(base_url=url, verify=trusted, headers=headers, timeout=60, trust_env=False)
        stack.enter_context(self.http)
        wait_for(lambda: is_running() and self._is_ready(), 120)

    def _is_ready(self) -> bool:
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success
        return False

    def get(self, path: str) -> Any:
        return self.http.get(path).raise_for_status().json()

    def create(self, path: str, name: str, labels: dict[str, str] | None = None, **fields: Any) -> None:
        response = self.http.post(path, json={"metadata": {"name": name, "labels": labels}} | fields)
        assert response.is_success, response.text

    def patch(self, path: str, **fields: Any) -> None:
        headers = {"content-type": "application/merge-patch+json"}
        response = self.http.patch(path, content=json.dumps(fields), headers=headers)
        assert response.is_success, response.text

    def define(self, group: str, version: str, kind: str) -> None:
        """Stands in for another project's custom resource. It takes any fields."""
        plural = f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
        self.create(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            "",
            metadata={"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
            spec={
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": versions,
            },
        )
        wait_for(lambda: self.http.get(f"/apis/{group}/{version}/{plural}").is_success)


class Namespace:
    """A new one that enforces the restricted pod security level."""

    def __init__(self, plane: ControlPlane) -> None:
        self.plane, self.name = plane, f"test-{token_hex(4)}"
        plane.create("/api/v1/namespaces", self.name, {"pod-security.kubernetes.io/enforce": "restricted"})
        wait_for(lambda: self.items("serviceaccounts"), 120)

    def path(self, plural: str, group: str = "") -> str:
        return f"{f'/apis/{group}' if group else '/api'}/v1/namespaces/{self.name}/{plural}"

    def items(self, plural: str, group: str = "") -> list[Any]:
        return list(self.plane.get(self.path(plural, group))["items"])

    def helm(self, *arguments: str | Path, values: Any = None) -> str:
        return helm(f"--kubeconfig={self.plane.kubeconfig}", f"--namespace={self.name}", *arguments, values=values)
