"""Every way to install Ballast, each from a bare Debian 12. It tests the committed tree, and builds it twice.

    sudo .venv/bin/pytest tests/package/clean_root.py

It needs root, debootstrap and buildah, but no container engine. The bare root is kept in build/clean-root.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
from deploy.control_plane import free_ports
from rig import BUILD, ROOT, TINY

WORK = BUILD / "clean-root"
BUILDAH = "buildah", f"--root={WORK}/images", f"--runroot={WORK}/run", "--storage-driver=vfs"
BARE = "localhost/bare"
INSTALL = "apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends"


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


class Container:
    """It sees the repository as /repository.git and a small model as /model."""

    def __init__(self, name: str) -> None:
        self.name = name

    def shell(self, script: str) -> str:
        mounts = [f"--volume={ROOT}/.git:/repository.git:ro", f"--volume={TINY}:/model:ro"]
        if certificates := os.environ.get("SSL_CERT_FILE"):
            mounts += [f"--volume={certificates}:/host.pem:ro", "--env=SSL_CERT_FILE=/host.pem"]
            mounts += ["--env=PIP_CERT=/host.pem"]
        return run(*BUILDAH, "run", "--isolation=chroot", *mounts, self.name, "--", "bash", "-euc", script)

    def serves(self, server: str, routerctl: str = "routerctl") -> None:
        [port] = free_ports(1)
        client = f"{routerctl} --url http://127.0.0.1:{port}"
        reply = self.shell(f"""cd /tmp
            {server} --port {port} >&2 &
            trap 'kill $! && wait $!' EXIT
            until {client} status &>/dev/null; do kill -0 $!; sleep 1; done
            {client} chat --json --max-tokens 8 --seed 1 Hello""")
        assert "completion_tokens" in reply


@contextmanager
def container(image: str) -> Iterator[Container]:
    name = run(*BUILDAH, "from", "--pull-never", image)
    try:
        yield Container(name)
    finally:
        run(*BUILDAH, "rm", name)


@pytest.fixture(scope="module", autouse=True)
def bare_image() -> None:
    """Made from this machine's own mirror, and with its settings for reaching it."""
    if BARE in run(*BUILDAH, "images"):
        return
    root = WORK / "root"
    mirrors = run("apt-get", "indextargets", "--format=$(REPO_URI)", "Origin: Debian", "Label: Debian").split()
    run("debootstrap", "--variant=minbase", "bookworm", root, *mirrors[:1])
    settings = run("apt-config", "dump", "Acquire::http", "Acquire::Check-Valid-Until", "Acquire::Check-Date")
    (root / "etc/apt/apt.conf.d/host").write_text(settings + "\n")
    run("chroot", root, "apt-get", "clean")
    with container("scratch") as empty:
        run(*BUILDAH, "add", empty.name, root, "/")
        run(*BUILDAH, "config", "--env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", empty.name)
        run(*BUILDAH, "commit", empty.name, BARE)
    run("rm", "-r", root)


@pytest.fixture(scope="module")
def clone() -> Iterator[Container]:
    with container(BARE) as machine:
        machine.shell(f"{INSTALL} git && git clone file:///repository.git /ballast")
        yield machine


def test_the_cpu_image_serves_as_a_plain_user_with_no_compiler_and_no_python(tmp_path: Path) -> None:
    run("git", "clone", "--quiet", ROOT, tmp_path)
    options = "--isolation=chroot", "--pull-never", f"--build-arg=BASE={BARE}", "--tag=localhost/cpu"
    run(*BUILDAH, "build", *options, tmp_path)
    with container("localhost/cpu") as image:
        assert image.shell("id -u") == "65532"
        assert not image.shell("compgen -c | grep -E '^(python|cc$|gcc|clang|nvcc|cmake)' || true")
        image.shell('touch "$HF_HOME/writable"')
        image.serves("ballast serve /model")
    print(run(*BUILDAH, "images"))
    run(*BUILDAH, "rmi", "--force", "localhost/cpu")  # buildah leaves a container of the last, empty stage.


def test_dev_serve_installs_builds_downloads_and_serves(clone: Container) -> None:
    clone.serves("/ballast/dev serve HuggingFaceTB/SmolLM2-135M-Instruct", "/ballast/build/bin/routerctl")


def test_cmake_install_needs_nothing_of_the_checkout(clone: Container) -> None:
    clone.shell("cd /ballast && ./dev build && cmake --install build && mv /ballast /elsewhere")
    try:
        clone.serves("ballast serve /model")
    finally:
        clone.shell("mv /elsewhere /ballast")


def test_the_package_installs_serves_and_purges(clone: Container) -> None:
    package = clone.shell("/ballast/dev package")
    with container(BARE) as machine:
        run(*BUILDAH, "copy", f"--from={clone.name}", machine.name, package, "/tmp/ballast.deb")
        machine.shell(f"{INSTALL} /tmp/ballast.deb")
        machine.serves("ballast serve /model")
        machine.shell(f"{INSTALL} systemd man-db")
        assert machine.shell("systemd-analyze verify ballast.service 2>&1") == ""
        machine.shell("systemctl enable ballast && apt-get purge -qqy ballast")
        left = machine.shell("find /etc /usr /var/cache -name '*ballast*' -o -name '*routerctl*'").split()
        assert not [path for path in left if not path.startswith("/var/cache/man/")]  # That cache is man's own.


def test_dev_test_passes(clone: Container) -> None:
    clone.shell("/ballast/dev test >&2")
