"""The HTTP server alone, driven by clients that others wrote."""

import os
import random
import subprocess
from pathlib import Path

import httpx
import pytest

SAMPLE = Path(os.environ.get("BALLAST_BUILD", "build")) / "tests/bin/http_sample"
EVENT = b"x" * 200
MIB = 1 << 20
CURL_VERSIONS = ["--http1.0", "--http1.1", "--http2", "--http2-prior-knowledge"]  # --http2 offers Upgrade: h2c.


@pytest.fixture(scope="module")
def url():
    with subprocess.Popen([SAMPLE], stdout=subprocess.PIPE, text=True) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        server.terminate()
        assert server.wait(timeout=30) == 0


@pytest.fixture(params=[False, True], ids=["http1", "http2"])
def client(request, url):
    with httpx.Client(base_url=url, http1=not request.param, http2=request.param, trust_env=False, timeout=30) as c:
        yield c


def curl(*args, body=None):
    return subprocess.run(["curl", "-sS", "--noproxy", "*", *args], input=body, capture_output=True, timeout=60)


@pytest.mark.parametrize("version", CURL_VERSIONS)
def test_curl(url, version):
    body = random.Random(1).randbytes(3 * MIB)
    assert curl(version, "--data-binary", "@-", f"{url}/echo", body=body).stdout == body
    assert b"request_too_large" in curl(version, "--data-binary", "@-", f"{url}/echo", body=bytes(33 * MIB)).stdout
    aborted = curl(version, f"{url}/abort")
    assert aborted.stdout == EVENT
    assert aborted.returncode != 0


def test_httpx_streams_and_sees_an_abort(client):
    assert client.get("/events/100").content == EVENT * 100
    received = b""
    with pytest.raises(httpx.RemoteProtocolError), client.stream("GET", "/abort") as response:
        for part in response.iter_bytes():
            received += part
    assert received == EVENT


def test_httpx_gets_the_refusal_of_a_body_it_is_still_sending(client):
    response = client.post("/echo", content=(bytes(MIB) for _ in range(40)))
    assert response.status_code == 413
    assert client.post("/echo", content=b"next").content == b"next"


@pytest.mark.parametrize("shape", ["-c1 -m1000", "--h1 -c500", "--h1 -c4 -m50"])
def test_h2load(url, shape):
    report = subprocess.check_output(["h2load", "-n1000", *shape.split(), f"{url}/events/20"], text=True, timeout=60)
    assert "1000 succeeded" in report
    assert f"({1000 * 20 * len(EVENT)}) data" in report
