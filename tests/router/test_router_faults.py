"""Clients that leave or stall, workers that fail, and shutdown."""

import signal

import httpx
import openai
import pytest
from rig import CHAT, COMPLETIONS, HELLO, Rig, parse_events, wait_for


def held_stream(rig, at, **options):
    """A stream that stops after `at` tokens, until the worker gets SIGUSR1."""
    body = {"prompt": "a", "seed": rig.script(fault="hold", at=at), "max_tokens": 20, "stream": True, **options}
    return body, rig.http.stream("POST", COMPLETIONS, json=body)


def read_until(pieces, enough, text=""):
    while not enough(text):
        text += next(pieces)
    return text


def test_nothing_is_served_before_a_usable_worker():
    with Rig() as rig:
        rig.add_worker("--protocol", "999", state="refused")
        assert "speaks protocol 999" in rig.log()
        assert [rig.http.get(path).status_code for path in ("/livez", "/health", "/v1/models")] == [200, 503, 503]
        assert rig.http.post(COMPLETIONS, json={"prompt": "a"}).status_code == 503
        assert rig.get("/admin/status")["model"] is None
        rig.add_worker()
        assert rig.health() == 200 and rig.post(COMPLETIONS, prompt="a")["model"] == "sim"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_may_leave_in_any_state(stream):
    with Rig() as rig:
        rig.add_worker("--max-running", "2")
        seeds = [rig.script(fault="hold", at=at) for at in (0, 3, 0)]
        connections = []
        for seed, n in zip(seeds, (1, 1, 20), strict=True):
            connections.append(rig.send_raw(CHAT, {"messages": HELLO, "seed": seed, "n": n, "stream": stream}))
            wait_for(lambda seed=seed: rig.submits(seed))
        wait_for(lambda: [rig.requests()[state] for state in ("running", "waiting", "queued")] == [2, 2, 18])
        for connection, seed, n_submitted in reversed([*zip(connections, seeds, (1, 1, 2), strict=True)]):
            connection.close()
            wait_for(lambda seed=seed, n=n_submitted: rig.controls(seed) == ["cancel"] * n)
        wait_for(lambda: [rig.requests()[state] for state in ("running", "waiting", "queued")] == [0, 0, 0])
        assert (rig.requests()["cancelled"], rig.log().count("reason=cancelled")) == (22, 3)


def test_a_stop_string_cancels_the_generation():
    with Rig() as rig:
        rig.add_worker()
        tokens = rig.tokenize("one two")
        seed = rig.script(tokens, fault="hold", at=len(tokens))
        assert rig.post(COMPLETIONS, prompt="a", seed=seed, stop=" two")["choices"][0]["text"] == "one"
        wait_for(lambda: rig.controls(seed) == ["cancel"])


def test_a_slow_reader_is_paused_resumed_and_at_last_dropped():
    with Rig("--send-timeout-seconds", "2") as rig:
        rig.add_worker("--max-model-len", "1000000", "--step-us", "2000")
        seed = rig.script(per_step=16)
        body = {"messages": HELLO, "seed": seed, "stream": True, "logprobs": True, "top_logprobs": 20}
        with rig.send_raw(CHAT, body) as connection:
            wait_for(lambda: rig.controls(seed) == ["pause"])
            while "resume" not in rig.controls(seed):
                assert connection.recv(1 << 20)
            assert rig.post(COMPLETIONS, prompt="a")["usage"]["completion_tokens"] == 16
            wait_for(lambda: rig.controls(seed)[-2:] == ["pause", "cancel"])
        assert rig.get("/admin/status")["tokens"]["generated"] < 50_000


def test_a_silent_stream_gets_line_feeds_and_no_early_role():
    with Rig("--heartbeat-seconds", "1") as rig:
        worker = rig.add_worker()
        _, opening = held_stream(rig, 0)
        with opening as response:
            pieces = response.iter_text()
            assert read_until(pieces, lambda text: len(text) >= 2).strip("\n") == ""
            worker.send_signal(signal.SIGUSR1)
            assert len(parse_events("".join(pieces).lstrip("\n"))) == 20


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_stream_continues_on_the_next_worker(fault):
    def choices(text):
        return [chunk["choices"] for chunk in parse_events(text)]

    with Rig() as rig:
        first = rig.add_worker()
        body, opening = held_stream(rig, 7, logprobs=2, return_token_ids=True)
        with opening as response:
            pieces = response.iter_text()
            text = read_until(pieces, lambda text: text.count("\n\n") == 7)
            first.send_signal(fault)
            wait_for(lambda: rig.health() == 503, seconds=2 if fault == signal.SIGKILL else 30)
            assert rig.get("/v1/models")["data"] and rig.requests()["queued"] == 1
            (rig.folder / f"{body['seed']}.json").unlink()
            if fault == signal.SIGKILL:
                rig.add_worker()
            else:
                first.send_signal(signal.SIGUSR1)
                first.send_signal(signal.SIGCONT)
            text += "".join(pieces)
        assert [len(s["tokens"]) - s["n_prompt"] for s in rig.submits(body["seed"])] == [0, 7]
        assert choices(text) == choices(rig.http.post(COMPLETIONS, json=body).text)
        assert rig.requests()["failovers"] == 1


def test_a_request_that_kills_three_workers_fails():
    with Rig() as rig:
        for _ in range(4):
            rig.add_worker()
        response = rig.http.post(COMPLETIONS, json={"prompt": "a", "seed": rig.script(fault="exit", at=0)})
        assert response.status_code == 500 and "keep being lost" in response.text
        assert len(rig.get("/admin/workers")) == 1


def test_waiting_for_a_worker_has_an_end():
    with Rig("--worker-wait-seconds", "1") as rig:
        rig.add_worker().kill()
        response = rig.http.post(COMPLETIONS, json={"prompt": "a"})
        assert (response.status_code, response.json()["error"]["code"]) == (503, "no_worker")


def test_a_new_router_is_not_ready_before_the_models_that_it_awaits():
    with Rig("--await-model=sim", "--await-model=other") as rig:
        rig.add_worker()
        assert rig.health() == 503
        rig.add_worker("--name=other")
        assert rig.health() == 200
    with Rig("--await-model=broken", "--worker-wait-seconds=1") as rig:
        rig.add_worker()
        wait_for(lambda: rig.health() == 200)


@pytest.mark.parametrize(("fault", "words"), [("error", "not finite"), ("bad_token", "malformed")])
def test_a_failed_stream_says_so_and_breaks(fault, words):
    with Rig() as rig, openai.OpenAI(base_url=f"{rig.url}/v1", api_key="unused", max_retries=0) as client:
        rig.add_worker()
        body = {"model": "sim", "prompt": "a", "n": 2, "seed": rig.script(fault=fault, at=3)}
        with pytest.raises(openai.InternalServerError, match=words):
            client.completions.create(**body)
        with pytest.raises(openai.APIError, match=words):
            list(client.completions.create(**body, stream=True))
        with pytest.raises(httpx.RemoteProtocolError):
            rig.http.post(COMPLETIONS, json={**body, "stream": True})
        assert rig.post(COMPLETIONS, prompt="a")["usage"]["completion_tokens"] == 16


def test_shutdown_lets_open_streams_finish():
    with Rig() as rig:
        worker = rig.add_worker()
        with held_stream(rig, 1)[1] as response:
            pieces = response.iter_text()
            text = next(pieces)
            rig.process.terminate()
            wait_for(lambda: "stopping" in rig.log())
            worker.send_signal(signal.SIGUSR1)
            assert len(parse_events(text + "".join(pieces))) == 20
        assert rig.process.wait(timeout=10) == 0


@pytest.mark.parametrize("seconds", ["1", "1000"])
def test_the_deadline_or_a_second_signal_ends_the_drain(seconds):
    with Rig("--drain-seconds", seconds) as rig:
        rig.add_worker()
        with held_stream(rig, 1)[1] as response:
            rig.process.terminate()
            wait_for(lambda: "stopping" in rig.log())
            if seconds == "1000":
                rig.process.send_signal(signal.SIGINT)
            read_until(response.iter_text(), lambda text: "shutting_down" in text)
        assert rig.process.wait(timeout=10) == 0
