"""The same bytes through everything at once. Too slow for the default tests, which run it small on a tiny model.

    PYTHONPATH=tests .venv/bin/python tests/long/replay_failover.py [MODEL] [--requests 645] [--max-tokens 16]

It records varied requests one at a time, with speculation and the prefix cache off. Then it replays them eight at a
time with both on, across two workers, one of which is killed on the way. Other options go to the workers.
"""

import argparse
import json
import random
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from rig import BALLAST, BUILD, Rig, Server, wait_for

ROUTERCTL = BUILD / "bin/routerctl"
THINGS = ["rivers", "bread", "chess", "volcanoes", "bicycles", "bees", "money", "sleep", "glass", "maps", "el café"]
TASKS = [
    "Tell me about {}.",
    "List three facts on {}.",
    "Write a line of verse on {}.",
    "Parle-moi de {}.",
    "{}是什么？",
]
SYSTEMS = ["Answer briefly.", "You are a patient teacher. Use plain words, and give one example.", "Reply in JSON."]
SAMPLING: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 1, "top_k": 20},
    {"temperature": 0.9, "top_p": 0.8},
    {"temperature": 1.3, "min_p": 0.05},
    {"temperature": 0, "repetition_penalty": 1.2},
    {"temperature": 0.6, "frequency_penalty": 0.5, "presence_penalty": 0.3},
]
EXTRAS: list[dict[str, Any]] = [{}, {}, {}, {"n": 2}, {"stop": [".", " and"]}, {"logit_bias": {"300": 4}}]


def make_request(rng: random.Random, max_tokens: int) -> dict[str, Any]:
    """Shared system prompts give the cache something to find, and text that repeats gives drafts something to copy."""
    question = rng.choice(TASKS).format(rng.choice(THINGS))
    request = {"max_tokens": rng.randint(max_tokens // 4 + 1, max_tokens), **rng.choice(SAMPLING), **rng.choice(EXTRAS)}
    wants_logprobs = rng.random() < 0.3
    if rng.random() < 0.3:
        prompt = ", ".join(rng.sample(THINGS, 3) * rng.randint(2, 4))
        return request | {"prompt": prompt} | ({"logprobs": 2} if wants_logprobs else {})
    turns = [("system", rng.choice(SYSTEMS)), ("user", question)]
    if rng.random() < 0.25:
        turns += [("assistant", f"I know more about {rng.choice(THINGS)}."), ("user", "Say that again.")]
    request["messages"] = [{"role": role, "content": text} for role, text in turns]
    return request | ({"logprobs": True, "top_logprobs": 2} if wants_logprobs else {})


def record(model: str, flags: list[str], requests: Path, recording: Path) -> None:
    with Server("--speculation=off", "--no-enable-prefix-caching", *flags, model=model) as server:
        subprocess.run([ROUTERCTL, "--url", server.url, "replay", requests, "--record", recording], check=True)
        status = server.get("/admin/status")
    assert not status["tokens"]["cached"] and not status["speculation"]["drafted"], status


def replay_with_a_kill(model: str, flags: list[str], recording: Path, kill_after: int) -> tuple[Any, Any]:
    """Returns replay's report and the router's status."""
    with Rig() as rig, open(rig.folder / "report", "w+b") as report:
        worker = [str(BALLAST), "worker", model, "--router", rig.link, "--device=cpu", "--threads=1", "--speculation=4"]
        rig.workers += [subprocess.Popen([*worker, *flags], stderr=subprocess.DEVNULL) for _ in range(2)]
        wait_for(lambda: rig.get("/admin/status")["workers"] == 2, 120)
        victim = rig.workers[0]
        command = [str(ROUTERCTL), "--url", rig.url, "replay", str(recording), "--concurrency=8", "--exact", "--json"]
        with subprocess.Popen(command, stdout=report) as replay:

            def is_time() -> bool:
                busy = any(w["pid"] == victim.pid and w["running"] for w in rig.get("/admin/workers"))
                return replay.poll() is not None or (busy and rig.requests()["finished"] >= kill_after)

            wait_for(is_time, 3600)
            victim.kill()
        report.seek(0)
        return json.load(report), rig.get("/admin/status")


def check(model: str, n_requests: int, max_tokens: int, flags: list[str]) -> None:
    rng = random.Random(645)
    with tempfile.TemporaryDirectory() as folder:
        requests, recording = Path(folder, "requests.jsonl"), Path(folder, "recording.jsonl")
        requests.write_text("".join(json.dumps(make_request(rng, max_tokens)) + "\n" for _ in range(n_requests)))
        record(model, flags, requests, recording)
        for _ in range(5):  # A short replay can end before the kill lands. Every attempt must be exact.
            report, status = replay_with_a_kill(model, flags, recording, n_requests // 3)
            assert report["exact"] == n_requests, [row for row in report["rows"] if row["verdict"] != "exact"][:10]
            assert report["recorded"] == report["replayed"]
            if status["requests"]["failovers"]:
                break
    moved, cached = status["requests"]["failovers"], status["tokens"]["cached"]
    drafted, accepted = (sum(status["speculation"][key]) for key in ("drafted", "accepted"))
    print(
        f"{report['exact']} of {n_requests} exact, hash {report['replayed']['hash']}; {moved} failovers, "
        f"{cached} of {status['tokens']['prompt']} prompt tokens cached, {accepted} of {drafted} drafts accepted"
    )
    assert moved and cached and accepted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=645)
    parser.add_argument("--max-tokens", type=int, default=16)
    args, flags = parser.parse_known_args()
    check(args.model, args.requests, args.max_tokens, flags)


if __name__ == "__main__":
    main()
