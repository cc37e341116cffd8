"""Gives the output rate of --speculation auto over that of off, from two servers that take turns with one workload.

    PYTHONPATH=tests python tests/bench/bench_speculation.py MODEL 'BENCH_FLAGS'... [--pairs N] [serve flags]

Each quoted argument is a workload for `routerctl bench`. A machine's speed drifts by more than the differences that
matter here, so the figure is the median over short pairs of runs. With --cached, all pairs share one set of prompts,
which a first run puts in the cache: that times decoding at a long context.
"""

import argparse
import json
import statistics
import subprocess

from rig import BUILD, Server


def output_rate(server: Server, workload: str, seed: int) -> float:
    command = [str(BUILD / "bin/routerctl"), "--url", server.url, "bench", "--json", "--warmup=0", f"--seed={seed}"]
    report = json.loads(subprocess.run([*command, *workload.split()], check=True, capture_output=True).stdout)
    return float(report["runs"][0]["output_tokens_per_second"])


def compare(off: Server, auto: Server, workload: str, n_pairs: int, cached: bool) -> None:
    if cached:
        for server in (off, auto):
            output_rate(server, workload, 1)
    rates: dict[Server, list[float]] = {off: [], auto: []}
    for pair in range(n_pairs):
        for server in (off, auto) if pair % 2 else (auto, off):
            rates[server].append(output_rate(server, workload, 1 if cached else 1 + pair))
    ratios = sorted(a / b for a, b in zip(rates[auto], rates[off], strict=True))
    print(
        f"{workload}: off {statistics.median(rates[off]):.1f} tok/s, auto over off {statistics.median(ratios):.3f}"
        f" ({ratios[0]:.3f} to {ratios[-1]:.3f})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--cached", action="store_true")
    args, flags = parser.parse_known_args()
    with (
        Server("--speculation=off", *flags, model=args.model) as off,
        Server("--speculation=auto", *flags, model=args.model) as auto,
    ):
        for workload in args.workloads:
            compare(off, auto, workload, args.pairs, args.cached)


if __name__ == "__main__":
    main()
