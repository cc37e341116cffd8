"""What later requests reuse, and that reuse changes no byte."""

import random
from concurrent.futures import ThreadPoolExecutor
from os.path import commonprefix

import pytest
from rig import CHAT, COMPLETIONS, ROOT, Server, variant

WORDS = ["the", "work", "of", "any", "license", "you", "may", "copy", "and", "source", "under", "terms"]


def message(role, seed, n_words):
    return {"role": role, "content": " ".join(random.Random(seed).choices(WORDS, k=n_words))}


def ask(server, messages, **options):
    return server.post(CHAT, messages=messages, max_tokens=8, seed=1, logprobs=True, **options)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module", params=["own", "Qwen3.5-think", "Qwen3.5-nothink", "Qwen3.6", "Qwen3.8"])
def templated(request, server, tmp_path_factory):
    if request.param == "own":
        yield server
        return
    template = ROOT.parent / f"shared/data/{request.param}.chat_template.jinja"
    if not template.exists():
        pytest.skip(f"{template.name} is not in ../shared/data")
    with Server(model=variant(tmp_path_factory.mktemp("model"), chat_template=template.read_bytes())) as other:
        yield other


@pytest.mark.parametrize("thinking", [False, True])
def test_a_second_turn_and_a_new_chat_reuse_the_shared_prefix(templated, thinking):
    templated.reset_cache()
    options = {"enable_thinking": thinking, "return_token_ids": True}
    opening = [message("system", 1, 400), message("user", 2, 200)]
    first = ask(templated, opening, **options)
    second_turn = [*opening, first["choices"][0]["message"], message("user", 3, 20)]
    new_chat = [opening[0], message("user", 4, 100)]
    assert cached(first) == 0
    for messages, least in (second_turn, 600), (new_chat, 400):
        reply = ask(templated, messages, **options)
        n_shared = len(commonprefix([first["prompt_token_ids"], reply["prompt_token_ids"]]))
        assert n_shared >= least and cached(reply) >= 0.95 * n_shared


def test_a_then_b_then_a_equals_cold_runs(server):
    a, b = ([message("system", 5, 150), message("user", seed, 40)] for seed in (6, 7))
    server.reset_cache()
    warm = [ask(server, messages) for messages in (a, b, a)]
    assert 0 == cached(warm[0]) < cached(warm[1]) < cached(warm[2])
    with Server("--no-enable-prefix-caching") as uncached:
        cold = [ask(uncached, messages) for messages in (a, b, a)]
    assert [cached(reply) for reply in cold] == [0, 0, 0]
    assert [reply["choices"] for reply in warm] == [reply["choices"] for reply in cold]


def test_a_reset_empties_the_cache(server):
    messages = [message("user", 8, 100)]
    ask(server, messages)
    assert cached(ask(server, messages)) >= 100
    server.reset_cache()
    assert cached(ask(server, messages)) == 0


def test_only_equal_salts_share(server):
    messages = [message("user", 9, 100)]
    options = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_prompt": False}]
    assert [cached(ask(server, messages, **option)) for option in options] == [0, 0, 0, 0]
    assert [cached(ask(server, messages, **option)) >= 100 for option in options] == [True, True, True, False]


def test_a_branch_point_with_no_marker_is_learned(server):
    def branch(i):
        return cached(server.post(COMPLETIONS, prompt=[*range(300), *[400 + i] * 140], max_tokens=1))

    server.reset_cache()
    assert [branch(i) for i in range(4)][2:] == [300, 300]


def test_requests_that_arrive_together_compute_their_prefix_once(server):
    system = message("system", 10, 600)
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda i: ask(server, [system, message("user", 20 + i, 10)]), range(8))
    assert sum(cached(reply) < 600 for reply in replies) == 1
