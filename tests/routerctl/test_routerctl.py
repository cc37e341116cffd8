"""routerctl against a scripted server, which can be slow or wrong on demand, and against the real one."""

import contextlib
import itertools
import json
import os
import pty
import select
import signal
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from rig import BUILD, Server

ROUTERCTL = BUILD / "bin/routerctl"
HOSTILE = "a\x1b]0;title\x07\x9b2J\x00b"
POOL = {"pages": 4096, "reserved": 1024, "cached": 2048, "page_bytes": 1 << 16}
WORKER = {"id": "3f9c", "host": "box", "pid": 4242, "state": "ready", "device": "cpu", "running": 8, "pool": POOL}
STATUS = {"state": "ready", "uptime_seconds": 3725, "model": {"name": "m", "max_model_len": 4096}, "pool": POOL}
DONE = b"data: [DONE]\n\n"


def event(value):
    return f"data: {json.dumps(value)}\n\n".encode()


def delta(finish_reason=None, **fields):
    return event({"choices": [{"delta": fields, "finish_reason": finish_reason}]})


def usage(n_output, n_prompt=10):
    return event({"choices": [], "usage": {"prompt_tokens": n_prompt, "completion_tokens": n_output}})


def answer(request):
    yield delta(role="assistant", reasoning_content="Hmm.")
    yield delta(content="Grüß ")
    yield delta("stop", content="dich")
    yield usage(request.get("max_tokens", 3), len(request.get("prompt", range(10))))
    yield DONE


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def send_whole(self, status, value):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            self.send_whole(401, {"error": {"message": "Bad key."}})
        else:
            self.send_whole(*self.server.pages.get(self.path, (404, b"no such page")))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({"path": self.path, **request})
        reply = self.server.script(request)
        if isinstance(reply, tuple):
            return self.send_whole(*reply)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for part in reply:
                if part is None:
                    self.close_connection = True
                    return
                self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))
            self.wfile.write(b"0\r\n\r\n")


class Mock(ThreadingHTTPServer):
    """script(request) gives (status, body), or the parts of a stream, in which None breaks the connection."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key, self.script, self.requests = None, answer, []
        self.pages = {
            "/v1/models": (200, {"data": [{"id": "m"}]}),
            "/admin/status": (200, STATUS),
            "/admin/workers": (200, [WORKER]),
        }

    def run(self, *args, stdin=b""):
        return routerctl("--url", self.url, *args, stdin=stdin)

    def bench(self, *args):
        result = self.run("bench", "--json", "--warmup=0", *args)
        return result, json.loads(result.stdout)["runs"]


def routerctl(*args, stdin=b""):
    result = subprocess.run([ROUTERCTL, *args], input=stdin, capture_output=True, timeout=60)
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    return result


@pytest.fixture
def mock():
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("command", ["status", "workers", "chat", "bench"])
def test_help(command):
    assert f"  {command} " in routerctl("--help").stdout
    assert routerctl(command, "--help").stdout.startswith(f"Usage: routerctl {command}")


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ([], "name a command"),
        (["stats"], "stats"),
        (["--jsn", "status"], "--jsn"),
        (["status", "extra"], "extra"),
        (["status", "--url", "file:///none"], "--url"),
        (["status", "--api-key", "a\r\nX: y"], "--api-key"),
        (["chat", "--temperature", "warm", "hi"], "--temperature"),
        (["chat"], "empty"),
        (["chat", b"\xff"], "UTF-8"),
        (["bench", "--concurrency", "1,,8"], "--concurrency"),
        (["bench", "--requests", "4"], "concurrency of 8"),
    ],
)
def test_bad_usage(mock, args, named):
    result = mock.run(*args)
    assert result.returncode == 2
    assert named in result.stderr
    assert not mock.requests


@pytest.mark.parametrize("command", [["status"], ["workers"], ["chat", "hi"], ["bench"], ["bench", "--model=m"]])
def test_server_down(command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = routerctl(*command, "--url", f"http://me:secret@127.0.0.1:{unused.getsockname()[1]}")
    assert (result.returncode, result.stdout) == (3, "")
    assert "cannot connect" in result.stderr
    assert "secret" not in result.stderr


def test_keys(mock):
    mock.key = "status"
    missing, wrong = mock.run("status"), mock.run("status", "--api-key", "other")
    assert (missing.returncode, wrong.returncode) == (5, 5)
    assert "--api-key" in missing.stderr
    assert "refused the key" in wrong.stderr
    assert "4242" in mock.run("--api-key", "status", "workers").stdout


def test_not_ready(mock):
    mock.pages["/admin/status"] = (200, {"state": "no_worker", "model": None})
    mock.pages["/v1/models"] = (200, {"data": []})
    mock.script = lambda _: (503, {"error": {"message": "Loading."}})
    for command in ["status"], ["status", "--json"], ["chat", "hi"], ["chat", "--model=m", "hi"], ["bench"]:
        result = mock.run(*command)
        assert result.returncode == 4
        assert "not ready" in result.stderr


def test_status_and_workers(mock):
    text = mock.run("status").stdout
    assert "up 1:02:05" in text
    assert "25% reserved, 50% cached" in text
    assert mock.run("workers").stdout.splitlines() == [
        "ID    HOST   PID  STATE  DEVICE  RUNNING  WAITING     POOL  RESERVED  CACHED  MODEL",
        "3f9c  box   4242  ready  cpu           8        0  256 MiB       25%     50%  -",
    ]
    for url in mock.url + "/", mock.url + "/v1/", mock.url.removeprefix("http://"):
        assert json.loads(routerctl("workers", "--json", "--url", url).stdout) == [WORKER]


@pytest.mark.parametrize("page", [(404, b"no such page"), (200, b"<html>"), (200, {})])
def test_some_other_server(mock, page):
    mock.pages["/admin/workers"] = page
    result = mock.run("workers")
    assert result.returncode == 1
    assert "/admin/workers" in result.stderr


def test_server_text_never_drives_the_terminal(mock):
    name = HOSTILE.replace("\0", "")
    mock.pages["/v1/models"] = (200, {"data": [{"id": name}]})
    mock.pages["/admin/workers"] = (200, [{"host": name}])
    mock.pages["/admin/status"] = (200, {"state": name})
    scripts = [
        lambda _: [delta("stop", reasoning=HOSTILE, content=HOSTILE), usage(1)],
        lambda _: (500, name.encode() + b"\x9b"),
        lambda _: [event({"error": {"message": name}})],
    ]
    commands = [["status"], ["workers"], ["chat", "hi"], ["bench", "--concurrency=1", "--requests=1", "--warmup=0"]]
    for mock.script, command, form in itertools.product(scripts, commands, ["--json", "--no-json"]):
        result = mock.run(*command, form)
        output = result.stdout + result.stderr
        assert "title" in output
        assert output.replace("\n", "").isprintable()


def test_chat_sends_its_options_and_prints_only_the_answer(mock):
    result = mock.run("chat", "--system=Be brief.", "--max-tokens=3", "--temperature=0.5", "--seed=0", "say", "hi")
    assert (result.returncode, result.stdout) == (0, "Grüß dich\n")
    assert result.stderr.startswith("Hmm.\n\n[10 in, 3 out, first token ")
    assert mock.requests == [
        {
            "path": "/v1/chat/completions",
            "model": "m",
            "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "say hi"}],
            "max_tokens": 3,
            "temperature": 0.5,
            "seed": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    ]


def test_chat_reads_a_file_as_windows_saves_it(mock):
    mock.run("chat", stdin=b"\xef\xbb\xbfone\r\ntwo\r\n")
    mock.run("chat", "Review:", "-", stdin=b"one\ntwo\n")
    assert [r["messages"][0]["content"] for r in mock.requests] == ["one\ntwo", "Review:\n\none\ntwo"]


def test_events_may_be_split_anywhere_and_padded(mock):
    def script(request):
        text = b"\n: comment\n\n" + b"\n".join(answer(request)).replace(b"data: {", b"data:{").replace(b"\n", b"\r\n")
        return [bytes([byte]) for byte in text]

    mock.script = script
    reply = json.loads(mock.run("chat", "--json", "hi").stdout)
    assert (reply["content"], reply["reasoning_content"], reply["completion_tokens"]) == ("Grüß dich", "Hmm.", 3)


class Terminal:
    def __init__(self, *args):
        self.fd, theirs = pty.openpty()
        env = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"}
        self.process = subprocess.Popen([ROUTERCTL, *args], stdin=theirs, stdout=theirs, stderr=theirs, env=env)
        os.close(theirs)

    def type(self, keys, until=b"\n> "):
        os.write(self.fd, keys)
        seen = b""
        while until not in seen:
            assert select.select([self.fd], [], [], 30)[0], seen
            seen += os.read(self.fd, 4096)
        return seen


def test_conversation(mock):
    def endless(_):
        while True:
            yield delta(content="on and ")
            time.sleep(0.01)

    terminal = Terminal("--url", mock.url, "chat", "--system=S")
    try:
        terminal.type(b"")
        assert b"\x1b[2mHmm.\x1b[0m" in terminal.type(b"pasted\nlines\n")
        mock.script = endless
        terminal.type(b"dropped\n", until=b"on and ")
        terminal.process.send_signal(signal.SIGINT)
        terminal.type(b"")
        mock.script = answer
        for line in b"second\n", b"/clear\n", b"third\n":
            terminal.type(line)
        os.write(terminal.fd, b"\x04")
        assert terminal.process.wait(30) == 0
    finally:
        terminal.process.kill()
        os.close(terminal.fd)
    histories = [[message["content"] for message in request["messages"]] for request in mock.requests]
    assert histories[2:] == [["S", "pasted\nlines", "Grüß dich", "second"], ["S", "third"]]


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


@pytest.fixture(scope="module")
def real():
    """The arguments that reach a real server on the tiny model."""
    with Server(key="k") as server:
        yield "--url", server.url, "--api-key=k"


def test_real_workers_and_chat(real):
    [worker] = json.loads(routerctl(*real, "workers", "--json").stdout)
    assert worker.keys() >= {"id", "host", "pid", "state", "running"}
    first, again = (routerctl(*real, "chat", "--seed=1", "--max-tokens=8", "hi") for _ in range(2))
    assert first.returncode == 0
    assert first.stdout.strip() and first.stdout == again.stdout
    assert routerctl(*real, "--api-key=wrong", "chat", "hi").returncode == 5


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
