"""Seeded generations through the real server. tests/long/structured_output.py makes a thousand."""

import contextlib

from generations import generate
from rig import CHAT, HELLO, Server


def test_every_generation_that_finishes_is_valid():
    with Server() as server:
        counts = generate(server, n=45)
    assert counts["valid"] >= 30, counts


def test_a_grammar_that_finds_no_room_gets_a_503_and_harms_no_other():
    def body(name, **more):
        schema = {"type": "object", "properties": {name: {}}, "required": [name]}
        wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
        return {"messages": HELLO, "response_format": wanted, "enable_thinking": False, **more}

    with Server() as server, contextlib.ExitStack() as open_streams:
        for i in range(10):
            large = body(f"{i:0300000}", stream=True, n=2)
            reply = open_streams.enter_context(server.http.stream("POST", CHAT, json=large))
            if reply.status_code != 200:
                break
        assert reply.status_code == 503 and reply.headers["retry-after"], reply.read()
        assert b"memory for schemas and tools is full" in reply.read()
        server.post(CHAT, **body("small", max_tokens=4))
        open_streams.close()
        server.await_idle()
        server.post(CHAT, **large | {"max_tokens": 4})
