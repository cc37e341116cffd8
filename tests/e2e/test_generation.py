"""What clients get from a real worker: the same bytes in any company, and options that do what they say."""

import json
import math
import struct
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from rig import CHAT, COMPLETIONS, HELLO, IM_END, LLAMA, TINY, Server, parse_events, variant

UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1}
PROMPT = [5, 6, 7]


def generate(server, **options):
    body = {"prompt": PROMPT, "max_tokens": 48, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    return server.post(COMPLETIONS, **body | options)["choices"][0]


def tokens(server, **options):
    return generate(server, **options)["token_ids"]


def decisions(server, **options):
    """Each token, with the log-probabilities of itself and of the model's 20 likeliest."""
    choice = generate(server, logprobs=20, return_tokens_as_token_ids=True, **options)
    logprobs = choice["logprobs"]
    return [
        (token, {int(name.removeprefix("token_id:")): value for name, value in top.items()} | {token: own})
        for token, own, top in zip(
            choice["token_ids"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True
        )
    ]


def likelier(token, logprobs):
    return [math.exp(value) for value in logprobs.values() if value > logprobs[token]]


def summary(choices, part):
    """The text and the log-probabilities of a whole reply's choice, or of a stream's."""
    text = "".join(choice[part].get("content") or "" for choice in choices)
    return text, [entry for choice in choices for entry in (choice["logprobs"] or {"content": []})["content"]]


@pytest.fixture(scope="module")
def alone(server):
    """Eight requests, greedy and seeded, and what each gives on its own."""
    options = {"max_tokens": 32, "logprobs": True, "top_logprobs": 2, "model": str(TINY)}
    bodies = [
        {"messages": [{"role": "user", "content": f"{i} grüß " * (1 + 3 * i)}], "temperature": i % 2, "seed": i}
        | options
        for i in range(8)
    ]
    expected = [summary(server.post(CHAT, **body)["choices"], "message") for body in bodies]
    assert len({text for text, _ in expected}) == 8
    return bodies, expected


@pytest.mark.parametrize("program", ["openai", "httpx HTTP/1.1", "httpx HTTP/2", "curl HTTP/2"])
def test_eight_streams_at_once_equal_whole_replies_alone(server, client, alone, program):
    def stream(body):
        if program == "openai":
            return [chunk.to_dict() for chunk in client.chat.completions.create(**body)]
        if program == "curl HTTP/2":
            command = ["curl", "-sS", "--noproxy", "*", "--http2-prior-knowledge", "-d", json.dumps(body)]
            return parse_events(subprocess.check_output([*command, server.url + CHAT], text=True, timeout=120))
        response = http.post(server.url + CHAT, json=body)
        assert program.endswith(response.http_version)
        return parse_events(response.text)

    bodies, expected = alone
    server.reset_cache()
    http2 = program.endswith("2")
    with (
        httpx.Client(http1=not http2, http2=http2, timeout=120, trust_env=False) as http,
        ThreadPoolExecutor(8) as pool,
    ):
        streams = list(pool.map(stream, [body | {"stream": True} for body in bodies]))
    assert [summary([chunk["choices"][0] for chunk in chunks], "delta") for chunks in streams] == expected


def test_temperature_runs_from_greedy_to_flat(server):
    def mean_rank(temperature):
        steps = decisions(server, **UNFILTERED | {"temperature": temperature})
        return sum(len(likelier(*step)) for step in steps) / len(steps)

    assert 0 == mean_rank(0) < mean_rank(0.3) < mean_rank(50)


@pytest.mark.parametrize(
    ("option", "allows"),
    [
        ({"top_k": 3}, lambda token, logprobs: len(likelier(token, logprobs)) < 3),
        ({"top_p": 0.2}, lambda token, logprobs: sum(likelier(token, logprobs)) < 0.2001),
        ({"min_p": 0.5}, lambda token, logprobs: logprobs[token] - max(logprobs.values()) > math.log(0.4999)),
    ],
    ids=["top_k", "top_p", "min_p"],
)
def test_a_filter_keeps_the_likely_tokens_and_no_others(server, option, allows):
    steps = decisions(server, **UNFILTERED | option)
    assert all(allows(*step) for step in steps) and any(likelier(*step) for step in steps)
    assert not all(allows(*step) for step in decisions(server, **UNFILTERED))


@pytest.mark.parametrize(("frequency", "presence"), [(1.5, 0), (0, 1.5), (-0.5, 2)])
def test_biases_and_penalties_shift_the_scores_as_openai_defines(server, frequency, presence):
    options = {"temperature": 0, "logit_bias": {str(token): 6 for token in range(10, 20)}}
    steps = decisions(server, frequency_penalty=frequency, presence_penalty=presence, **options)
    counts = Counter()
    for token, logprobs in steps:
        scores = {
            t: v + 6 * (10 <= t < 20) - frequency * counts[t] - presence * (t in counts) for t, v in logprobs.items()
        }
        assert scores[token] > max(scores.values()) - 1e-3
        counts[token] += 1
    assert [token for token, _ in steps] != tokens(server, **options)


def test_the_repetition_penalty_covers_the_prompt_and_the_output(server):
    prompt = list(range(500))
    assert set(tokens(server, prompt=prompt, temperature=0)) & set(prompt)
    output = tokens(server, prompt=prompt, temperature=0, repetition_penalty=100)
    assert len({*prompt, *output}) == len(prompt) + len(output)


def test_a_bias_forces_or_bans_a_token(server):
    assert set(tokens(server, logit_bias={"42": 100})) == {42}
    first = tokens(server, temperature=0)[0]
    assert first not in tokens(server, temperature=0, logit_bias={str(first): -100})


def test_a_returned_seed_replays_every_choice(server):
    def ask(**options):
        return server.post(CHAT, messages=HELLO, max_tokens=12, ignore_eos=True, return_token_ids=True, **options)

    reply = ask(n=4)
    assert len({tuple(choice["token_ids"]) for choice in reply["choices"]}) == 4
    assert reply["usage"]["completion_tokens"] == 48
    assert ask(n=4, seed=reply["seed"])["choices"] == reply["choices"]
    assert ask(seed=reply["seed"])["choices"] == reply["choices"][:1]
    assert ask(n=4)["choices"] != reply["choices"]


def test_defaults_come_from_the_generation_config(server):
    config = json.loads((TINY / "generation_config.json").read_text())
    stated = {name: config[name] for name in UNFILTERED}
    assert tokens(server) == tokens(server, **stated) != tokens(server, **UNFILTERED)


def test_eos_min_tokens_and_stop_tokens(server):
    def ending(**options):
        choice = generate(server, **{"ignore_eos": False, "max_tokens": 9} | options)
        return len(choice["token_ids"]), choice["finish_reason"]

    eager = {"logit_bias": {str(IM_END): 100}}
    assert ending(**eager) == (1, "stop")
    assert ending(**eager, min_tokens=5) == (6, "stop")
    assert ending(**eager, ignore_eos=True) == (9, "length")
    assert tokens(server, **eager, ignore_eos=True, min_tokens=5).index(IM_END) == 5
    output = tokens(server)
    assert ending(stop_token_ids=[output[4]], ignore_eos=True) == (output.index(output[4]) + 1, "stop")


def test_a_stop_string_cuts_the_text_wherever_it_falls(server):
    text = generate(server)["text"]
    stops = [stop for at in range(5, 60, 3) if (stop := text[at : at + 7]).isascii()]
    assert stops
    for stop in stops:
        choice = generate(server, stop=stop, max_tokens=100_000)
        assert (choice["text"], choice["finish_reason"]) == (text[: text.index(stop)], "stop")
    server.await_idle()


def test_a_llama_without_a_tokenizer_serves_ids():
    with Server("--served-model-name=llama", model=LLAMA) as server, ThreadPoolExecutor(8) as pool:
        assert server.get("/v1/models")["data"][0]["id"] == "llama"
        prompts = [list(range(n)) for n in range(1, 160, 20)]
        together = list(pool.map(lambda prompt: decisions(server, prompt=prompt), prompts))
        server.reset_cache()
        assert together == [decisions(server, prompt=prompt) for prompt in prompts]


def with_nan_embedding(folder, token):
    name = "model.language_model.embed_tokens.weight"
    shard = TINY / json.loads((TINY / "model.safetensors.index.json").read_text())["weight_map"][name]
    data = bytearray(shard.read_bytes())
    [n_header] = struct.unpack_from("<Q", data)
    tensor = json.loads(data[8 : 8 + n_header])[name]
    assert tensor["dtype"] == "BF16"
    struct.pack_into("<H", data, 8 + n_header + tensor["data_offsets"][0] + 2 * token * tensor["shape"][1], 0x7FC0)
    return variant(folder, **{shard.stem: bytes(data)})


def test_a_nan_weight_fails_only_the_requests_that_use_it(server, tmp_path):
    def ask(server, prompt):
        body = {"prompt": prompt, "seed": 1, "logprobs": 1, "logit_bias": {"500": -100}, "max_tokens": 8}
        response = server.http.post(COMPLETIONS, json=body)
        return response.status_code, response.json().get("choices") or response.json()["error"]["message"]

    shared = list(range(70))
    prompts = [prompt for n in range(1, 70, 9) for prompt in (shared[:n] + [500] + shared[n:], shared[:n])]
    expected = [ask(server, prompt) for prompt in prompts[1::2]]
    # In a small pool, good requests soon get pages that held NaN.
    model = with_nan_embedding(tmp_path, 500)
    with Server("--kv-cache-memory-bytes=8M", model=model) as damaged, ThreadPoolExecutor(8) as pool:
        for _ in range(2):
            replies = list(pool.map(lambda prompt: ask(damaged, prompt), prompts))
            assert all(status == 500 and "not finite" in message for status, message in replies[::2])
            assert replies[1::2] == expected
        damaged.await_idle()
        assert "restarting" not in damaged.log()
