"""Speculation as clients see it, on a model with a trained MTP head: it changes no reply, wherever in a run of accepted
drafts the reply ends, and every report of its counts agrees."""

import json
import re
import subprocess
from contextlib import ExitStack
from itertools import pairwise

import pytest
from rig import BUILD, COMPLETIONS, MTP, Server, variant

DEPTH = 7
PLACES = range(1, DEPTH + 2)  # The first token comes from the prompt; then the drafts, and the model's own after them.
PROMPT = "The following example shows how a class is"
FLAGS = ["--max-model-len=512", "--max-num-seqs=4", "--served-model-name=mtp"]


def counts(server):
    return server.get("/admin/status")["speculation"]


def reply(server, body, stream=False):
    """All that a client learns from it, whole or streamed."""
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    answer = server.post(COMPLETIONS, logprobs=2, return_token_ids=True, **body, **options)
    chunks = answer if stream else [answer]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    logprobs = [choice["logprobs"] for choice in choices if choice["logprobs"]]
    return {
        "text": "".join(choice["text"] for choice in choices),
        "ids": [token for choice in choices for token in choice.get("token_ids") or []],
        "finish": (choices[-1]["finish_reason"], choices[-1].get("stop_reason")),
        "usage": chunks[-1]["usage"],
    } | {key: [entry for part in logprobs for entry in part[key]] for key in logprobs[0]}


def accepted_drafts(server, body):
    before = sum(counts(server)["accepted"])
    answer = reply(server, body)
    return sum(counts(server)["accepted"]) - before, answer


class Run:
    """A sampled reply whose first round accepts all its drafts."""

    def __init__(self, server, seed):
        self.body = {"prompt": server.tokenize(PROMPT), "seed": seed, "temperature": 0.7, "max_tokens": DEPTH + 2}
        self.n_accepted, answer = accepted_drafts(server, self.body)
        self.ids, self.pieces = answer["ids"], answer["tokens"]

    def stop_string(self, place):
        return self.pieces[place - 1] + self.pieces[place]

    def ending_at(self, place):
        """Moves the start of the reply into the prompt, so that its last token comes at that place."""
        return self.body | {"prompt": self.body["prompt"] + self.ids[: DEPTH + 1 - place], "max_tokens": place + 2}

    def suits(self, server):
        """It can be made to end at any place, and has no repeat that the context would draft from."""
        pairs, text = list(pairwise(self.body["prompt"] + self.ids)), "".join(self.pieces)
        return (
            self.n_accepted == DEPTH
            and self.ids.count(self.ids[-1]) == 1
            and len(set(pairs)) == len(pairs)
            and text.isascii()
            and all(text.count(self.stop_string(place)) == 1 for place in PLACES)
            and all(accepted_drafts(server, self.ending_at(place))[0] >= min(place, DEPTH) for place in PLACES)
        )


@pytest.fixture(scope="module")
def run():
    with Server(*FLAGS, f"--speculation={DEPTH}", model=MTP) as server:
        return next(run for seed in range(1000) if (run := Run(server, seed)).suits(server))


@pytest.fixture(scope="module")
def servers(run, tmp_path_factory):
    """For these, the run's last token is EOS."""
    model = variant(tmp_path_factory.mktemp("mtp"), MTP, generation_config=generation_config(run.ids[-1]))
    with ExitStack() as stack:
        yield {
            mode: stack.enter_context(Server(*FLAGS, f"--speculation={mode}", model=model))
            for mode in ("off", "auto", 1, 4, DEPTH)
        }


def generation_config(eos):
    return json.dumps(json.loads((MTP / "generation_config.json").read_text()) | {"eos_token_id": eos})


def cold_and_cached(server, body, stream):
    server.reset_cache()
    return [reply(server, body, stream) for _ in range(2)]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("ending", ["stop string", "EOS", "max_tokens"])
def test_a_reply_that_ends_inside_an_accepted_run_is_the_same(run, servers, ending, place):
    body = {
        "stop string": run.body | {"stop": run.stop_string(place), "max_tokens": 30, "ignore_eos": True},
        "EOS": run.ending_at(place) | {"max_tokens": 30},
        "max_tokens": run.body | {"max_tokens": place + 1, "ignore_eos": True},
    }[ending]
    for stream in False, True:
        cold, cached = expected = cold_and_cached(servers["off"], body, stream)
        assert cold["usage"]["completion_tokens"] == place + 1
        assert cold["finish"][0] == ("length" if ending == "max_tokens" else "stop")
        assert cached["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert cached | {"usage": None} == cold | {"usage": None}
        for mode, server in servers.items():
            assert cold_and_cached(server, body, stream) == expected, mode
    assert accepted_drafts(servers[DEPTH], body)[0] >= place - 1


def routerctl(server, *arguments):
    command = [BUILD / "bin/routerctl", "--url", server.url, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def test_metrics_status_and_bench_agree_on_the_counts():
    with Server(*FLAGS, "--speculation=4", model=MTP) as server:
        flags = ["--warmup=0", "--concurrency=1,3", "--requests=3", "--output-len=24", "--json"]
        runs = [run["speculation"] for run in json.loads(routerctl(server, "bench", *flags))["runs"]]
        status = json.loads(routerctl(server, "status", "--json"))["speculation"]
        table, page = routerctl(server, "status"), server.http.get("/metrics").text

    def metric(name):
        return [int(value) for value in re.findall(rf"^{name}{{.*}} (\d+)$", page, re.MULTILINE)]

    drafted, accepted = status["drafted"], status["accepted"]
    assert len(drafted) == 4 and all(0 < a <= d for a, d in zip(accepted, drafted, strict=True))
    assert accepted == sorted(accepted, reverse=True)
    assert status == {key: [sum(n) for n in zip(*(run[key] for run in runs), strict=True)] for key in status}
    assert metric("ballast:draft_tokens_per_pos_total") == drafted + [0] * 11
    assert metric("vllm:spec_decode_num_accepted_tokens_per_pos_total") == accepted + [0] * 11
    assert metric("vllm:spec_decode_num_drafts_total") == drafted[:1]
    assert metric("vllm:spec_decode_num_draft_tokens_total") == [sum(drafted)]
    assert metric("vllm:spec_decode_num_accepted_tokens_total") == [sum(accepted)]
    assert f"{sum(drafted)} verified, {sum(accepted)} accepted" in table
    # A token is an accepted draft or ends a step. Only a request's first step, and perhaps its last, verifies nothing.
    [n_tokens] = metric("vllm:generation_tokens_total")
    assert n_tokens == 6 * 24 and 6 <= n_tokens - sum(accepted) - drafted[0] <= 12
