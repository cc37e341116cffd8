"""Hosts on a private bridge, each in a network namespace, with a DNS name for the routers.

All of it lies inside namespaces that `isolate` makes, which need no privilege. Nothing in them can reach the machine's
own network, and they and their processes end with the program.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from pathlib import Path

from rig import wait_for

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
ROUTERS_NAME = "routers.test"
os.environ["PATH"] += ":/usr/sbin:/sbin"


def ip(*lines: str, prefix: Iterable[str] = ()) -> None:
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(lines), text=True, check=True, capture_output=True)


def obstacle() -> str | None:
    """Why this machine cannot make the network, if it cannot."""
    try:
        ip("link add lan type bridge", "link add type veth", "addr add fd77::1/64 dev lan", prefix=UNSHARE)
    except FileNotFoundError as error:
        return str(error)
    except subprocess.CalledProcessError as error:
        return str(error.stderr).strip()
    return None


def isolate() -> None:
    """Starts this program again in namespaces of its own, unless it is in them."""
    if os.getpid() != 1 or sys.argv[-1] != "--isolated":
        os.execvp("unshare", [*UNSHARE, sys.executable, *sys.argv, "--isolated"])
    sys.argv.pop()


class Host:
    """A namespace with an IPv4 and an IPv6 address on the bridge."""

    def __init__(self, number: int) -> None:
        self.address = f"10.77.{number // 256}.{number % 256}"
        self.addresses = self.address, f"fd77::{number:x}"
        self._holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        namespace = f"/proc/{self._holder.pid}/ns/net"
        wait_for(lambda: os.readlink(namespace) != os.readlink("/proc/self/ns/net"))
        self.enter = ["nsenter", f"--net={namespace}"]
        ip(
            f"link add host{number} type veth peer name eth0 netns {self._holder.pid}",
            f"link set host{number} master lan up",
        )
        ip(
            f"addr add {self.addresses[0]}/16 dev eth0",
            f"addr add {self.addresses[1]}/64 dev eth0 nodad",
            "link set eth0 up",
            "link set lo up",
            prefix=self.enter,
        )

    def cut_off_from(self, others: list["Host"]) -> None:
        """What it sends them goes to a card that does not exist, so it vanishes with no error to either side."""
        entry = "neigh replace {} dev eth0 lladdr 02:00:00:00:00:01 nud permanent"
        ip(*(entry.format(address) for other in others for address in other.addresses), prefix=self.enter)

    def mend(self, others: list["Host"]) -> None:
        ip(*(f"neigh del {address} dev eth0" for other in others for address in other.addresses), prefix=self.enter)


class Network:
    def __init__(self, folder: Path) -> None:
        self._n_hosts = 1
        self._lock = threading.Lock()
        self._hosts_file = folder / "hosts"
        ip("link add lan address 02:00:00:00:00:02 type bridge", "addr add 10.77.0.1/16 dev lan", "link set lan up")
        os.environ["RESOLV_MULTI"] = "on"
        for name, text in ("hosts", ""), ("nsswitch.conf", "hosts: files\n"):
            (folder / name).write_text(text)
            subprocess.run(["mount", "--bind", folder / name, f"/etc/{name}"], check=True)

    def add_host(self) -> Host:
        with self._lock:
            self._n_hosts += 1
            return Host(self._n_hosts)

    def name_routers(self, hosts: Iterable[Host]) -> None:
        self._hosts_file.write_text("".join(f"{at} {ROUTERS_NAME}\n" for host in hosts for at in host.addresses))
