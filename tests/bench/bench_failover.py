"""Times how long a router takes to notice a killed worker.

PYTHONPATH=tests python tests/bench/bench_failover.py [MODEL [SERVE_FLAG...]]
"""

import os
import signal
import statistics
import sys
import time
from datetime import datetime

from rig import COMPLETIONS, TINY, Server, wait_for

N_KILLS = 5


def time_one_kill(server: Server) -> float:
    wait_for(lambda: server.health() == 200, 600)
    server.post(COMPLETIONS, prompt=[1], max_tokens=1)  # Touches every weight: the kernel unmaps them before it closes.
    worker = server.worker()
    killed_at = time.time()
    os.kill(worker["pid"], signal.SIGKILL)
    logged_at = server.await_log(rf"(\S+)Z warn +router: worker {worker['id']} is lost")[1]
    return datetime.fromisoformat(f"{logged_at}+00:00").timestamp() - killed_at


def main() -> None:
    model, *flags = sys.argv[1:] or [str(TINY)]
    with Server(*flags, model=model, seconds=600) as server:
        milliseconds = [1000 * time_one_kill(server) for _ in range(N_KILLS)]
    print(f"noticed after {statistics.median(milliseconds):.0f} ms at the median, {max(milliseconds):.0f} ms at most")


if __name__ == "__main__":
    main()
