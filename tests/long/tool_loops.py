"""A streamed tool loop through each SDK and dialect on trained weights. Too slow for the default tests.

PYTHONPATH=tests .venv/bin/python tests/long/tool_loops.py [MODEL [options of `ballast serve`]]
"""

import sys
from itertools import pairwise

from agents import AGENTS, check_tool_loop
from rig import Server


def main() -> None:
    model, *flags = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"]
    with Server("--max-model-len=2048", *flags, model=model, seconds=900) as server:
        for kind in AGENTS:
            turns = check_tool_loop(kind, server.url, thinks=False, temperature=0, cache_salt=kind.__name__)
            reuse = [f"{min(1, turn.n_cached / earlier.n_prompt):.1%}" for earlier, turn in pairwise(turns)]
            print(f"{kind.__name__}: reused {', '.join(reuse)} of the earlier prompt; first call {turns[0].calls[0]}")


if __name__ == "__main__":
    main()
