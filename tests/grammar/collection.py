"""collection.py BUILD FOLDER [--every N] [--requests FILE]

Measures the compiler on JSONSchemaBench's maskbench/data, whose files each hold a schema and instances marked valid or
not: how many schemas compile, why the rest do not, and whether anything invalid is accepted or generated.
"""

import argparse
import json
import re
import signal
from collections import Counter
from pathlib import Path
from typing import Any

from grammar_driver import Driver, validator_for


def give_up(*_: object) -> None:
    raise TimeoutError


def count_samples(path: Path, schema: Any, samples: list[str | None], counts: Counter[str]) -> None:
    for sample in filter(None, samples):
        signal.alarm(5)
        try:
            error = next(validator_for(schema).iter_errors(json.loads(sample)), None)
        except Exception:  # Python's re cannot read every pattern, and takes for ever on a few.
            counts["generated, not judged"] += 1
            continue
        finally:
            signal.alarm(0)
        counts["generated, INVALID" if error else "generated, valid"] += 1
        if error:
            print(f"{path.name}: generated: {error.message[:200]!a}")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take every Nth file")
    parser.add_argument("--requests", type=Path, help="write the requests for bench_grammar here")
    options = parser.parse_args()

    signal.signal(signal.SIGALRM, give_up)
    driver = Driver(options.build)
    counts: Counter[str] = Counter()
    refusals: Counter[str] = Counter()
    requests = []
    for seed, path in enumerate(sorted(options.folder.glob("*.json"))[:: options.every]):
        case = json.loads(path.read_text())
        tests = sorted(case.get("tests", []), key=lambda test: not test["valid"])
        texts = [json.dumps(test["data"], ensure_ascii=False).encode(errors="replace").decode() for test in tests]
        reply = driver.ask(schema=case["schema"], texts=texts, samples=1, seed=seed)
        counts["schemas"] += 1
        if "error" in reply:
            refusals[re.sub(r"^[#.].*?: (?='|the schema)|(?<=document):.*", "", reply["error"])] += 1
            continue
        counts["schemas that compile"] += 1
        requests.append(json.dumps({"schema": case["schema"], "texts": texts[:1]}) + "\n")
        count_samples(path, case["schema"], reply["samples"], counts)
        for test, accepted in zip(tests, reply["accepts"], strict=True):
            counts[f"{'valid' if test['valid'] else 'invalid'} instances {'accepted' if accepted else 'refused'}"] += 1
            if accepted and not test["valid"]:
                print(f"{path.name}: accepted an invalid instance")
    driver.close()
    for name, count in [*sorted(counts.items()), *refusals.most_common()]:
        print(f"{count:7} {name}")
    if options.requests:
        options.requests.write_text("".join(requests))


if __name__ == "__main__":
    main()
