"""Times PyTorch on the operations in bench_card's table, in the same way, and prints the two side by side."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional

HIDDEN, INTERMEDIATE, VOCAB = 5120, 17408, 248320
HEADS, KV_HEADS, HEAD_DIM = 24, 4, 256
N_LAYERS, REPEATS, REPLAYS, ROUNDS = 4, 8, 4, 5
MATRICES = {
    "gdn_in": (16480, HIDDEN),
    "mixer_out": (HIDDEN, 6144),
    "gate_up": (2 * INTERMEDIATE, HIDDEN),
    "down": (HIDDEN, INTERMEDIATE),
    "head": (VOCAB, HIDDEN),
}
CONTEXTS = {"decode_1k": 1024, "decode_8k": 8192, "decode_128k": 131072}

Operation = Callable[[int], object]  # Takes the layer.


def layers(*size: int) -> torch.Tensor:
    return torch.randn(N_LAYERS, *size, device="cuda", dtype=torch.bfloat16)


def matmul(name: str, rows: int) -> Operation:
    w, x = layers(*MATRICES[name]), layers(rows, MATRICES[name][1])

    def run(layer: int) -> torch.Tensor:
        y = functional.linear(x[0], w[layer])
        return functional.silu(y[:, :INTERMEDIATE]) * y[:, INTERMEDIATE:] if name == "gate_up" else y

    return run


def attention(name: str, rows: int) -> Operation:
    """Over contiguous KV, and without the norms, rotation, store and gate that Ballast's time includes."""
    prefill = name == "prefill"
    seqs, queries, length = (1, rows, rows) if prefill else (rows, 1, CONTEXTS[name])
    q = layers(seqs, HEADS, queries, HEAD_DIM)
    k, v = layers(seqs, KV_HEADS, length, HEAD_DIM), layers(seqs, KV_HEADS, length, HEAD_DIM)
    return lambda i: functional.scaled_dot_product_attention(q[i], k[i], v[i], is_causal=prefill, enable_gqa=True)


def add_norm(rows: int) -> Operation:
    residual, delta, weight = layers(rows, HIDDEN).float(), layers(rows, HIDDEN), layers(HIDDEN).float()
    return lambda i: functional.rms_norm(residual[i].add_(delta[0]), [HIDDEN], weight[0], 1e-6).bfloat16()


def greedy(rows: int) -> Operation:
    logits = layers(rows, VOCAB)[0].float()
    return lambda _: logits.argmax(-1)


def counterpart(name: str, rows: int) -> Operation | None:
    match name.split("/"):
        case ["matmul", which]:
            return matmul(which, rows)
        case ["attention", which]:
            return attention(which, rows)
        case ["add_norm"]:
            return add_norm(rows)
        case ["sample", "greedy"]:
            return greedy(rows)
    return None


def microseconds(operation: Operation) -> float:
    operation(0)  # Libraries start up outside the capture.
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i in range(REPEATS):
            operation(i % N_LAYERS)
    times = []
    for _ in range(ROUNDS):
        graph.replay()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(REPLAYS):
            graph.replay()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / (REPEATS * REPLAYS))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="what bench_card printed")
    table = [line.split() for line in parser.parse_args().table.read_text().splitlines()]
    print(f"PyTorch {torch.__version__}")
    print(f"{'operation':24} {'rows':>5} {'Ballast us':>10} {'torch us':>10} {'speed-up':>8}")
    for name, rows, ours, *_ in (row for row in table if len(row) == 5 and row[1].isdigit()):
        if operation := counterpart(name, int(rows)):
            theirs = microseconds(operation)
            print(f"{name:24} {rows:>5} {ours:>10} {theirs:10.1f} {theirs / float(ours):8.2f}", flush=True)


if __name__ == "__main__":
    main()
