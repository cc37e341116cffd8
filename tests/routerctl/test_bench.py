"""routerctl bench."""

import json
import threading
import time

import pytest
from scripted import DONE, answer, delta, event, routerctl, usage


def test_bench_times_tokens_and_not_events(mock):
    def script(_):
        yield delta(role="assistant", content="")
        time.sleep(0.2)
        yield delta(content="one")
        time.sleep(0.4)
        yield delta("length", content="and four more tokens")
        yield usage(5) + DONE

    mock.script = script
    result, [run] = mock.bench("--concurrency=4", "--requests=4", "--output-len=5")
    assert (result.returncode, result.stderr, json.loads(result.stdout)["version"]) == (0, "", 1)
    assert (run["failed"], run["prompt_tokens"], run["cached_tokens"], run["output_tokens"]) == (0, 40, None, 20)
    assert 200 <= run["ttft_ms"]["median"] <= run["ttft_ms"]["p99"] <= run["ttft_ms"]["worst"] < 600
    assert 600 <= run["e2e_ms"]["median"] <= 1000 * run["seconds"] + 1
    assert run["tpot_ms"]["median"] == pytest.approx(400 / 4, rel=0.3)
    assert run["decode_tokens_per_second"] == pytest.approx(16 / 0.4, rel=0.3)
    assert run["output_tokens_per_second"] == pytest.approx(20 / run["seconds"], rel=0.01)


def test_bench_holds_its_concurrency(mock):
    together, places = threading.Barrier(3, timeout=20), threading.Semaphore(3)

    def script(request):
        assert places.acquire(blocking=False)
        together.wait()
        places.release()
        return answer(request)

    mock.script = script
    _, [run] = mock.bench("--concurrency=3", "--requests=12")
    assert (run["failed"], len(mock.requests)) == (0, 12)


def test_bench_prompts_are_exact_and_never_repeat(mock):
    for _ in range(2):
        result = mock.run("bench", "--input-len=50", "--output-len=20")
        assert (result.returncode, result.stderr) == (0, "")
    assert [r["max_tokens"] for r in mock.requests[:41]] == [16] + [20] * 40
    assert {(r["path"], len(r["prompt"]), r["ignore_eos"]) for r in mock.requests} == {("/v1/completions", 50, True)}
    assert len({tuple(r["prompt"][:8]) for r in mock.requests}) == 82

    mock.requests.clear()
    for _ in range(2):
        mock.bench("--concurrency=1", "--requests=40", "--seed=5")
    texts = [r["messages"][0]["content"] for r in mock.requests]
    assert texts[:40] == texts[40:]
    assert len({text[:6] for text in texts}) == 40


def test_bench_warns_when_lengths_are_ignored(mock):
    mock.script = lambda _: answer({})
    result, [run] = mock.bench("--concurrency=1", "--requests=2")
    assert run["output_tokens"] == 6
    assert "2 requests did not have the lengths" in result.stderr


def stalled():
    time.sleep(1.5)
    yield None


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((503, {"error": {"message": "Queue full."}}), "Queue full."),
        ((500, "é".encode() * 149 + "€€".encode()), "HTTP 500"),
        ((200, {"choices": []}), "stream of events"),
        ([delta(content="a"), event({"error": {"message": "Worker lost."}}), usage(1), DONE], "Worker lost."),
        ([delta(content="a"), usage(1)], "ended before"),
        ([delta("abort", content="a"), usage(1), DONE], "abort"),
        ([delta("stop", content="a"), usage(1), None], "transfer closed"),
        ([delta("stop", content="a"), DONE], "no usage"),
        ([b"data: {oops\n\n"], "not JSON"),
        (stalled(), "timed out"),
    ],
)
def test_bench_never_folds_a_failure_into_a_rate(mock, reply, cause):
    mock.script = lambda request: reply if len(mock.requests) == 2 else answer(request)
    result, [bad, good] = mock.bench("--concurrency=1,2", "--requests=3", "--timeout=1")
    assert result.returncode == 1
    assert cause in result.stderr
    assert cause in bad["first_failure"]
    assert (bad["failed"], bad["output_tokens"], bad["output_tokens_per_second"]) == (1, 256, None)
    assert good["output_tokens_per_second"] > 0


@pytest.mark.parametrize(("flag", "protocol"), [("--no-http2", "HTTP/1.1"), ("--http2", "HTTP/2")])
@pytest.mark.parametrize("prompts", [[], ["--input-len=20"]], ids=["chat", "ids"])
def test_real_bench_agrees_with_the_server(real, flag, protocol, prompts):
    def totals():
        return json.loads(routerctl(*real, "status", "--json").stdout)["tokens"]

    before = totals()
    result = routerctl(*real, "bench", "--json", "--warmup=0", "--requests=16", "--output-len=4", flag, *prompts)
    after, report = totals(), json.loads(result.stdout)
    assert (result.returncode, result.stderr, report["protocol"]) == (0, "", protocol)
    assert sum(run["output_tokens"] for run in report["runs"]) == after["generated"] - before["generated"] == 128
    assert sum(run["prompt_tokens"] for run in report["runs"]) == after["prompt"] - before["prompt"]
