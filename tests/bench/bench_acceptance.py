"""Measures the share of drafts accepted at each position, through a real server at a fixed depth of 7.

PYTHONPATH=tests python tests/bench/bench_acceptance.py [MODEL PROMPTS_JSON]

The prompts are lists of texts by kind. A draft counts as accepted only if all those before it were. Drafts copied from
the context count with the MTP head's.
"""

import json
import sys
from pathlib import Path

from rig import COMPLETIONS, MTP, Server

DEPTH, N_TOKENS = 7, 128


def counts(server: Server) -> list[list[int]]:
    found = server.get("/admin/status")["speculation"]
    return [(found[key] + [0] * DEPTH)[:DEPTH] for key in ("drafted", "accepted")]


def measure(server: Server, prompts: list[str], temperature: float) -> list[str]:
    before = counts(server)
    for seed, prompt in enumerate(prompts):
        sampling = {"temperature": temperature, "top_k": 0, "top_p": 1, "seed": seed}
        server.post(COMPLETIONS, prompt=prompt, max_tokens=N_TOKENS, ignore_eos=True, **sampling)
    drafted, accepted = (
        [now - then for now, then in zip(*pair, strict=True)] for pair in zip(counts(server), before, strict=True)
    )
    shares = [f"{a / d:.2f}" for a, d in zip(accepted, drafted, strict=True)]
    return [str(drafted[0]), *shares, f"{1 + sum(accepted) / drafted[0]:.2f}"]


def main() -> None:
    model, prompts = sys.argv[1:] or (str(MTP), str(MTP / "prompts.json"))
    columns = ["Prompts", "Temperature", "Rounds", *(str(i + 1) for i in range(DEPTH)), "Tokens a round"]
    print("|", " | ".join(columns), "|\n|---|" + "--:|" * (len(columns) - 1))
    with Server(f"--speculation={DEPTH}", "--max-model-len=4096", model=model, seconds=600) as server:
        for kind, texts in json.loads(Path(prompts).read_text(encoding="utf-8")).items():
            for temperature in 0, 0.7, 1.0:
                print("|", " | ".join([kind, str(temperature), *measure(server, texts, temperature)]), "|", flush=True)


if __name__ == "__main__":
    main()
