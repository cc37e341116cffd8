"""Two real servers, one with TLS, under clients that finish, leave and stall, over HTTP/1.1 and HTTP/2.

    PYTHONPATH=tests .venv/bin/python tests/long/soak.py [--minutes 30] [--rate 8] [--seed 1]

It passes if no process restarts, every well-behaved client gets the same answer, memory does not grow from the
second quarter of the run to the last, and afterwards every descriptor and every page is back.
"""

import argparse
import contextlib
import json
import os
import random
import re
import socket
import ssl
import statistics
import struct
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import h2.connection
import h2.settings
import httpx
from rig import COMPLETIONS, Server, make_certificate, parse_events, wait_for

SEND_TIMEOUT, RECEIVE_TIMEOUT = 3, 60
FLAGS = [f"--send-timeout-seconds={SEND_TIMEOUT}", "--kv-cache-memory-bytes=8M", "--heartbeat-seconds=1"]
KEY = "soak"
STEADY = {"prompt": "The same every time", "max_tokens": 12, "seed": 1, "ignore_eos": True, "stream": True}
FLOOD = {"max_tokens": 200, "n": 8, "logprobs": 20}  # Fills the buffers of a socket that is not read.
ALLOWED_GROWTH_KIB = 1024


class Target:
    """A server, and the ways in which clients use it."""

    def __init__(self, server: Server, trust: Path | None) -> None:
        self.server, self.name = server, "TLS" if trust else "plain"
        self.contexts = {use_h2: ssl.create_default_context(cafile=trust) for use_h2 in (False, True) if trust}
        for use_h2, context in self.contexts.items():
            context.set_alpn_protocols(["h2" if use_h2 else "http/1.1"])
        self.pids = self.find_pids()
        self.expected = self.text_of(server.post(COMPLETIONS, **STEADY))
        self.descriptors = self.count_descriptors()
        self.memory: dict[str, list[int]] = {role: [] for role in self.pids}

    @staticmethod
    def text_of(chunks: list[Any]) -> str:
        return "".join(chunk["choices"][0]["text"] for chunk in chunks)

    def find_pids(self) -> dict[str, int]:
        parent, worker = self.server.process.pid, self.server.worker()["pid"]
        [router] = {int(pid) for pid in Path(f"/proc/{parent}/task/{parent}/children").read_text().split()} - {worker}
        return {"router": router, "worker": worker}

    def count_descriptors(self) -> dict[str, int]:
        self.server.get("/livez")  # So that the count always includes this client's connection.
        return {role: len(os.listdir(f"/proc/{pid}/fd")) for role, pid in self.pids.items()}

    def sample_memory(self) -> None:
        for role, pid in self.pids.items():
            self.memory[role].append(int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]))

    def connect(self, use_h2: bool, secure: bool = True) -> socket.socket:
        raw = socket.socket()
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        raw.settimeout(2 * RECEIVE_TIMEOUT)
        raw.connect(("127.0.0.1", self.server.port))
        return self.contexts[use_h2].wrap_socket(raw, server_hostname="localhost") if secure and self.contexts else raw


def encode(rng: random.Random, use_h2: bool, window: int = 65535, **fields: Any) -> bytes:
    """All that a client sends for a request, with a prompt that the cache has not seen."""
    prompt = [rng.randrange(900) for _ in range(rng.randint(1, 60))]
    fields = {"prompt": prompt, "max_tokens": 100, "ignore_eos": True, "stream": rng.random() < 0.7, **fields}
    body = json.dumps(fields).encode()
    if not use_h2:
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: {KEY}\r\nContent-Length: {len(body)}"
        return f"{head}\r\n\r\n".encode() + body
    session = h2.connection.H2Connection()
    session.initiate_connection()
    session.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: window})
    headers = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": COMPLETIONS, "x-api-key": KEY}
    for stream in 1, 3:
        session.send_headers(stream, list(headers.items()))
        session.send_data(stream, body, end_stream=True)
    session.reset_stream(3)
    return session.data_to_send()


def without_heartbeats(stream: str) -> str:
    return re.sub(r"\n{3,}", "\n\n", stream).lstrip("\n")


def finishes(target: Target, rng: random.Random, use_h2: bool) -> None:
    verify = target.contexts.get(use_h2, False)
    with httpx.Client(http1=not use_h2, http2=use_h2, verify=verify, trust_env=False, timeout=120) as client:
        url, headers = target.server.url + COMPLETIONS, {"x-api-key": KEY}
        assert client.post(url, json={"top_p": 2}, headers=rng.choice([headers, {}])).status_code in (400, 401)
        stream = client.post(url, json=STEADY, headers=headers).text
        assert target.text_of(parse_events(without_heartbeats(stream))) == target.expected


def leaves(target: Target, rng: random.Random, use_h2: bool) -> None:
    with target.connect(use_h2) as connection:
        data = encode(rng, use_h2)
        connection.sendall(data[: rng.choice([len(data), len(data), rng.randrange(len(data))])])
        time.sleep(rng.random() * 0.02)
        if rng.random() < 0.5:  # A reset in place of a close.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def stops_reading(target: Target, rng: random.Random, use_h2: bool) -> None:
    with target.connect(use_h2) as connection:
        connection.sendall(encode(rng, use_h2, window=0, stream=True, **({"max_tokens": 20} if use_h2 else FLOOD)))
        time.sleep(rng.choice([1, 3]) * SEND_TIMEOUT)


def stops_sending(target: Target, rng: random.Random, use_h2: bool) -> None:
    """In the handshake, or in the request."""
    secure = rng.random() < 0.7
    with target.connect(use_h2, secure) as connection:
        data = encode(rng, use_h2) if secure else b"\x16\x03\x01"
        connection.sendall(data[: rng.randrange(len(data))])
        time.sleep(rng.choice([2, RECEIVE_TIMEOUT + 2]))


Client = Callable[[Target, random.Random, bool], None]
CLIENTS: dict[tuple[Client, bool], float] = {
    (finishes, False): 20,
    (finishes, True): 20,
    (leaves, False): 25,
    (leaves, True): 25,
    (stops_reading, False): 0.5,
    (stops_reading, True): 6,
    (stops_sending, False): 2,
    (stops_sending, True): 2,
}


def run_clients(targets: list[Target], seconds: float, rate: float, rng: random.Random) -> Counter[str]:
    counts: Counter[str] = Counter()
    running: list[Future[None]] = []
    start = time.monotonic()
    with ThreadPoolExecutor(256) as pool:
        for second in range(int(seconds)):
            for target in targets:
                for client, use_h2 in rng.choices(list(CLIENTS), list(CLIENTS.values()), k=round(rate)):
                    running.append(pool.submit(client, target, random.Random(rng.random()), use_h2))
                    counts[client.__name__] += 1
                target.sample_memory()
                target.server.http.get("/metrics").raise_for_status()
            for future in [future for future in running if future.done()]:
                future.result()
                running.remove(future)
            time.sleep(max(0, start + second + 1 - time.monotonic()))
    for future in running:
        future.result()
    return counts


def judge(target: Target) -> bool:
    target.server.await_idle()
    assert target.find_pids() == target.pids, "a process was restarted"
    with contextlib.suppress(AssertionError):
        wait_for(lambda: target.count_descriptors() == target.descriptors)
    descriptors, totals = target.count_descriptors(), target.server.requests()
    print(f"{target.name}: " + ", ".join(f"{totals[name]} {name}" for name in ("finished", "cancelled", "failed")))
    passed = descriptors == target.descriptors and not totals["failed"] and not totals["open"]
    for role, samples in target.memory.items():
        n = len(samples) // 4
        quarters = [statistics.median_low(samples[i * n : (i + 1) * n]) for i in range(4)]
        print(f"  {role}: KiB by quarter {quarters}, descriptors {target.descriptors[role]} -> {descriptors[role]}")
        passed &= quarters[3] - quarters[1] <= ALLOWED_GROWTH_KIB
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=float, default=8, help="clients a second, on each server")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        certificate = make_certificate(Path(folder))
        with Server(*FLAGS, key=KEY) as plain, Server(*FLAGS, key=KEY, certificate=certificate) as secure:
            targets = [Target(plain, None), Target(secure, certificate)]
            print(dict(run_clients(targets, 60 * args.minutes, args.rate, random.Random(args.seed))))
            verdicts = [judge(target) for target in targets]
    raise SystemExit(0 if all(verdicts) else "FAILED")


if __name__ == "__main__":
    main()
