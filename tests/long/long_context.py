"""Long prompts through the real server, on the CPU. Too slow for the default tests.

    PYTHONPATH=tests .venv/bin/python tests/long/long_context.py flow [--length 130560]
    PYTHONPATH=tests .venv/bin/python tests/long/long_context.py fact [--model Qwen/Qwen3.5-0.8B] [--length 16384]

flow: a prompt of that length and 512 output tokens complete on the tiny hybrid, while another stream keeps flowing.
fact: a trained model repeats a fact planted in a prompt of about that length.
Other options go to `ballast serve`.
"""

import argparse
import random
import re
import time
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

from rig import CHAT, COMPLETIONS, END_OF_TEXT, Server

N_OUTPUT = 512
FACT, QUESTION, ANSWER = "The secret code is 48213.", "What is the secret code?", "48213"
PEOPLE = ["The baker", "A sailor", "The old teacher", "My neighbour", "A young painter", "The farmer"]
DEEDS = ["walked to", "wrote about", "looked at", "remembered", "waited near", "talked about"]
PLACES = ["the river", "the market", "the stone bridge", "a quiet garden", "the harbour", "the green hill"]


def peak_mib(server: Server) -> float:
    status = Path(f"/proc/{server.worker()['pid']}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def chunk_times(server: Server, until: Future[Any]) -> list[float]:
    """When each chunk of a short stream arrived, with one request after another until the future is done."""
    body = {"prompt": "Hello", "max_tokens": 256, "ignore_eos": True, "stream": True}
    times = [time.monotonic()]
    while not until.done():
        with server.http.stream("POST", COMPLETIONS, json=body) as response:
            lines = response.raise_for_status().iter_lines()
            times += [time.monotonic() for line in lines if line.startswith("data: {")]
    return times


def flow(length: int, flags: list[str]) -> None:
    prompt = random.Random(0).choices(range(END_OF_TEXT), k=length)
    with Server(f"--max-model-len={length + N_OUTPUT}", *flags) as server, ThreadPoolExecutor(1) as pool:
        server.http.timeout = 7200
        idle_mib = peak_mib(server)
        long = pool.submit(server.post, COMPLETIONS, prompt=prompt, max_tokens=N_OUTPUT, ignore_eos=True)
        times = chunk_times(server, long)
        usage, seconds = long.result()["usage"], times[-1] - times[0]
        longest_gap = max(later - earlier for earlier, later in pairwise(times))
        print(f"{usage['prompt_tokens']} + {usage['completion_tokens']} tokens in {seconds:.0f} s")
        print(f"the other stream got {len(times) - 1} chunks, at most {longest_gap:.2f} s apart")
        print(f"the worker's peak memory rose from {idle_mib:.0f} to {peak_mib(server):.0f} MiB")
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (length, N_OUTPUT)
        assert longest_gap < max(1, seconds / 20), "the other stream stalled"


def haystack(server: Server, length: int, depth: float) -> str:
    """Seeded sentences, the fact at that share of the way, and the question."""
    rng = random.Random(0)
    sentences = [f"{rng.choice(PEOPLE)} {rng.choice(DEEDS)} {rng.choice(PLACES)}." for _ in range(length // 4)]
    tokens_each = len(server.tokenize(" ".join(sentences))) / len(sentences)
    del sentences[int(length / tokens_each) :]
    sentences.insert(int(depth * len(sentences)), FACT)
    return f"Read this text, then answer the question.\n\n{' '.join(sentences)}\n\n{QUESTION}"


def fact(model: str, length: int, depth: float, flags: list[str]) -> None:
    with Server(f"--max-model-len={length + 256}", *flags, model=model, seconds=900) as server:
        server.http.timeout = 7200
        messages = [{"role": "user", "content": haystack(server, length, depth)}]
        start = time.monotonic()
        no_thinking = {"enable_thinking": False}
        reply = server.post(CHAT, messages=messages, temperature=0, max_tokens=24, chat_template_kwargs=no_thinking)
        text = reply["choices"][0]["message"]["content"]
        print(f"{reply['usage']['prompt_tokens']} tokens in {time.monotonic() - start:.0f} s: {text!r}")
        assert ANSWER in text, "the model did not find the fact"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", choices=["flow", "fact"])
    parser.add_argument("--length", type=int, help="of the prompt, in tokens")
    parser.add_argument("--model", default="Qwen/Qwen3.5-0.8B", help="for fact: a hub id or a folder")
    parser.add_argument("--depth", type=float, default=0.5, help="for fact: where it is planted, from 0 to 1")
    parser.add_argument("--threads", type=int, default=2)
    args, flags = parser.parse_known_args()
    flags.append(f"--threads={args.threads}")
    if args.test == "flow":
        flow(args.length or 130_560, flags)
    else:
        fact(args.model, args.length or 16_384, args.depth, flags)


if __name__ == "__main__":
    main()
