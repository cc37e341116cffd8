"""The launches and bytes of the 27B's steps, as bench_launches counts them."""

import re
import subprocess

import pytest
from rig import BUILD, ROOT

MULTIPROCESSORS = 132
STEPS = {
    "BF16, c1": "",
    "FP8, c1": "--dummy-format fp8",
    "GPTQ int4, c1": "--dummy-format gptq",
    "GPTQ int4, c1, 130,000 positions": "--dummy-format gptq --context 130000",
    "BF16, c8": "--concurrency 8",
    "BF16, c1, 7 drafts": "--speculation 7",
    "BF16, c8, 7 drafts": "--speculation 7 --concurrency 8",
}


def count(options: str) -> str:
    command = [BUILD / "tests/bin/bench_launches", ROOT / "tests/gpu/qwen-27b", "--max-num-seqs", "8", *options.split()]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("step", STEPS)
def test_the_manual_has_the_counts(step):
    totals = re.search(
        r"(\d+) launches \((\d+) early, (\d+) by .*\), (\S+) GB: at least (\S+) .* and (\S+) ms", count(STEPS[step])
    )
    assert totals
    assert f"| {step} | {' | '.join(totals.groups())} |" in (ROOT / "docs/cuda.md").read_text()


def test_what_moves_the_bytes_has_a_block_for_each_multiprocessor():
    rows = re.findall(r"^(?:matmul \S+|gdn|attention) +\d+ +\S+ +([\d ]+)$", count("--dummy-format gptq"), re.MULTILINE)
    assert len(rows) == 7  # All but the head, which cuBLASLt has.
    assert all(max(map(int, blocks.split())) >= MULTIPROCESSORS for blocks in rows)
