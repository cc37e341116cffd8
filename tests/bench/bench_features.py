"""Gives what each feature of a request costs, through HTTP: its speed over that of the same request without it.

    PYTHONPATH=tests python tests/bench/bench_features.py MODEL [--pairs N] [--only WORD] [serve flags]

A machine's speed drifts by more than most features cost, so each figure is the median over short pairs of runs.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rig import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, Server

Request = tuple[str, dict[str, Any]]

N_OUTPUT, N_SCORED = 16, 256
FULL_LENGTH = {"ignore_eos": True, "temperature": 0, "seed": 1}  # A new reply would touch new pages, which costs time.
PLAIN: Request = CHAT, {"messages": HELLO, "max_tokens": N_OUTPUT, **FULL_LENGTH}
PREFILL: Request = COMPLETIONS, {"prompt": list(range(N_SCORED)), "max_tokens": 1}
TOOL = {"name": "write", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}


def changed(request: Request, **fields: Any) -> Request:
    return request[0], request[1] | fields


# Each is timed against PLAIN, at 1 and 8 at once.
FEATURES: dict[str, Request] = {
    "streamed": changed(PLAIN, stream=True),
    "temperature 1, top-k 20, top-p 0.95": changed(PLAIN, temperature=1, top_k=20, top_p=0.95),
    "temperature 1, top-p 0.95": changed(PLAIN, temperature=1, top_k=0, top_p=0.95),
    "penalties": changed(PLAIN, repetition_penalty=1.1, presence_penalty=1.5),
    "300 biases": changed(PLAIN, logit_bias={str(token): -1 for token in range(300)}),
    "20 log-probabilities": changed(PLAIN, logprobs=True, top_logprobs=20, stream=True),
    "tools": changed(PLAIN, tools=[{"type": "function", "function": TOOL}], stream=True),
    "/v1/responses": (RESPONSES, {"input": "Hello", "max_output_tokens": N_OUTPUT, "stream": True, **FULL_LENGTH}),
    "/v1/messages": (MESSAGES, PLAIN[1] | {"stream": True}),
}

# Even random weights pass through every kind of value here, and cannot finish. Unseeded, each reply meets new masks.
RECORD = {
    "name": {"type": "string", "maxLength": 24},
    "age": {"type": "integer", "minimum": 0, "maximum": 130},
    "role": {"enum": ["reader", "writer"]},
    "code": {"type": "string", "pattern": "^[a-z]{2,8}$"},
}
RECORDS = {"type": "array", "minItems": 99, "items": {"type": "object", "properties": RECORD, "required": [*RECORD]}}
FREE = changed(PLAIN, max_tokens=32, temperature=1, top_k=20, enable_thinking=False)
CONSTRAINED = changed(FREE, response_format={"type": "json_schema", "json_schema": {"name": "r", "schema": RECORDS}})


def seconds(server: Server, request: Request, concurrency: int) -> float:
    def send(_: int) -> None:
        server.http.post(request[0], json=request[1]).raise_for_status()

    if request[0] == COMPLETIONS:
        server.reset_cache()
    start = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        list(pool.map(send, range(concurrency)))
    return time.perf_counter() - start


def compare(server: Server, without: Request, feature: Request, concurrency: int, n_pairs: int) -> str:
    for request in (without, feature):  # Caches both prompts.
        seconds(server, request, 1)
    ratios = sorted(
        seconds(server, without, concurrency) / seconds(server, feature, concurrency) for _ in range(n_pairs)
    )
    return f"c{concurrency} {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--only", default="")
    args, flags = parser.parse_known_args()
    cases = [(name, PLAIN, request, (1, 8)) for name, request in FEATURES.items()]
    cases.append(("JSON schema", FREE, CONSTRAINED, (1, 8)))
    scoring = (
        f"echo with log-probabilities, {N_SCORED} tokens",
        PREFILL,
        changed(PREFILL, echo=True, logprobs=1),
        (1,),
    )
    with Server("--speculation=off", *flags, model=args.model) as server:
        for name, without, feature, loads in [*cases, scoring]:
            if args.only in name:
                print(f"{name:42}", *(compare(server, without, feature, c, args.pairs) for c in loads), flush=True)


if __name__ == "__main__":
    main()
