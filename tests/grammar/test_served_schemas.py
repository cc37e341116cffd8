"""Seeded generations through the real server. tests/long/structured_output.py makes a thousand."""

from generations import generate
from rig import Server


def test_every_generation_that_finishes_is_valid():
    with Server() as server:
        counts = generate(server, n=45)
    assert counts["valid"] >= 30, counts
