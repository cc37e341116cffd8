"""Seeded generations at high temperature over varied schemas, each validated by the jsonschema package.

PYTHONPATH=tests:tests/grammar .venv/bin/python tests/long/structured_output.py [MODEL] [--requests 1000]
"""

import argparse

from generations import generate
from rig import TINY, Server

if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", nargs="?", default=TINY)
    parser.add_argument("--requests", type=int, default=1000)
    options = parser.parse_args()
    with Server(model=options.model) as server:
        print(dict(generate(server, options.requests)))
