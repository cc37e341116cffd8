"""A replica of several processes: it serves, and lives and dies as one."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from rig import BALLAST, COMPLETIONS, MTP, TINY, Server, parse_events, wait_for

TWO = "--tensor-parallel-size=2"
LONG = {"prompt": "a", "max_tokens": 300, "seed": 1, "ignore_eos": True, "logprobs": 1, "top_p": 0.9}


def output(chunks):
    choices = [chunk["choices"][0] for chunk in chunks]
    return "".join(c["text"] for c in choices), [value for c in choices for value in c["logprobs"]["token_logprobs"]]


def pids(server):
    return [worker["pid"] for worker in server.get("/admin/workers")]


def status_of(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/status").read_text()
    return "zombie"


def await_end(processes):
    wait_for(lambda: all("zombie" in status_of(pid) for pid in processes))


@pytest.fixture(scope="module")
def pair():
    with Server(TWO, model=MTP) as server:
        yield server
        last = pids(server)
    await_end(last)


@pytest.fixture(scope="module")
def undisturbed(pair):
    return output([pair.post(COMPLETIONS, **LONG)])


def test_each_rank_is_listed_and_an_idle_one_sleeps(pair):
    leader, follower = pair.get("/admin/workers")
    assert (leader["rank"], follower["rank"]) == (0, 1) and leader["id"] == follower["id"]
    assert f"PPid:\t{leader['pid']}\n" in status_of(follower["pid"])
    wait_for(lambda: "sleeping" in status_of(follower["pid"]))
    assert "/dev/shm" not in Path(f"/proc/{follower['pid']}/maps").read_text()


@pytest.mark.parametrize(
    ("rank", "number", "logged"),
    [
        (1, signal.SIGKILL, "rank 1 died (Killed); ending the replica"),
        (1, signal.SIGSTOP, "rank 1 has been frozen for 3 s; ending the replica"),
        (0, signal.SIGKILL, "died (Killed); restarting it"),
        (0, signal.SIGSTOP, "rank 0 has been frozen for 3 s; ending the replica"),
    ],
)
def test_a_lost_rank_ends_its_replica_and_the_stream_keeps_its_bytes(pair, undisturbed, rank, number, logged):
    before, n_failovers = pids(pair), pair.requests()["failovers"]
    with pair.http.stream("POST", COMPLETIONS, json=LONG | {"stream": True}) as response:
        pieces = response.iter_text()
        first = next(pieces)
        os.kill(before[rank], number)
        await_end(before)
        assert output(parse_events(first + "".join(pieces))) == undisturbed
    pair.await_log(re.escape(logged))
    wait_for(lambda: pair.health() == 200 and len(pids(pair)) == 2 and not set(before) & set(pids(pair)))
    if pair.requests()["failovers"] == n_failovers:
        pytest.skip("the stream ended before this process was scheduled")


def test_a_follower_leaves_sigterm_to_its_leader(pair, undisturbed):
    before = pids(pair)
    os.kill(before[1], signal.SIGTERM)
    assert output([pair.post(COMPLETIONS, **LONG)]) == undisturbed
    assert pids(pair) == before


def test_a_size_that_the_model_cannot_take_stops_the_server():
    command = [BALLAST, "serve", TINY, "--port=0", "--device=cpu", "--tensor-parallel-size=8"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "it takes 1 to 6" in result.stderr.splitlines()[-1], result.stderr
