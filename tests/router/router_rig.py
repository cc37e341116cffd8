"""A real router process in front of simulated workers, on loopback."""

import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import httpx

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("BALLAST_BUILD", "build")
TINY = ROOT / "tests/fixtures/tiny-hybrid"
END_OF_TEXT, IM_START, IM_END = 984, 985, 986
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], seconds: float = 30) -> T:
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return value


def parse_events(text: str) -> list[Any]:
    """The chunks of a complete stream, whose framing must be exact."""
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: {") and len(event.splitlines()) == 1 for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


class Rig:
    def __init__(self, *flags: str, key: str | None = None) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="ballast-")
        self.folder = Path(self._folder.name)
        self.link = f"ipc://{self.folder}/link"
        self.workers: list[subprocess.Popen[bytes]] = []
        self._n_scripts = 0
        (self.folder / "trace").touch()
        command = [str(BUILD / "bin/ballast"), "router", "--link", self.link, "--port", "0", *flags]
        with open(self.folder / "log", "wb") as log:
            self.router = subprocess.Popen(command + (["--api-key", key] if key else []), stderr=log)
        self.port = int(wait_for(lambda: re.search(r"listening on http://\S+:(\d+)\n", self.log()))[1])
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)

    def __enter__(self) -> "Rig":
        return self

    def __exit__(self, *exception: object) -> None:
        self.http.close()
        self.router.terminate()
        try:
            assert self.router.wait(timeout=40) == 0, self.log()[-4000:]
        finally:
            for process in [self.router, *self.workers]:
                process.kill()
                process.wait()
            self._folder.cleanup()

    def add_worker(
        self, *flags: str, model: Path | None = TINY, state: str | None = "ready", scripted: bool = True
    ) -> subprocess.Popen[bytes]:
        """Starts one, and waits until the router lists it in that state."""
        command = [str(BUILD / "tests/bin/sim_worker"), "--link", self.link, *flags]
        command += ["--folder", str(model)] if model else []
        command += ["--scripts", str(self.folder)] if scripted else []
        with open(self.folder / "trace", "ab") as trace:
            worker = subprocess.Popen(command, stdout=trace)
        self.workers.append(worker)
        if state:
            wait_for(lambda: any((w["pid"], w["state"]) == (worker.pid, state) for w in self.get("/admin/workers")))
        return worker

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def get(self, path: str) -> Any:
        return self.http.get(path).raise_for_status().json()

    def post(self, path: str, **body: Any) -> Any:
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return parse_events(response.text) if body.get("stream") else response.json()

    def tokenize(self, text: str) -> list[int]:
        return list(self.post("/tokenize", prompt=text)["tokens"])

    def script(self, output: str | list[int] = "", **rules: Any) -> int:
        """Returns the seed that gets this output. Text is followed by EOS. sim_worker.c lists the rules."""
        tokens = [*self.tokenize(output), IM_END] if isinstance(output, str) and output else output or []
        self._n_scripts += 1
        seed = 1_000_000 + self._n_scripts
        (self.folder / f"{seed}.json").write_text(json.dumps({"tokens": tokens, **rules}))
        return seed

    def messages(self, kind: str) -> list[Any]:
        """What the workers have received so far."""
        lines = (self.folder / "trace").read_text().split("\n")[:-1]
        return [json.loads(line)[kind] for line in lines if line.startswith(f'{{"{kind}"')]

    def submits(self, seed: int) -> list[Any]:
        return [submit for submit in self.messages("submit") if submit["seed"] == seed]

    def controls(self, seed: int) -> list[str]:
        ids = {submit["id"] for submit in self.submits(seed)}
        return [("cancel", "pause", "resume")[c["action"]] for c in self.messages("control") if c["id"] in ids]

    def requests(self) -> dict[str, int]:
        return dict(self.get("/admin/status")["requests"])
