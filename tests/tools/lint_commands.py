"""Copies a build's compile commands for clang-tidy, which would otherwise analyse a file once for each way it is built.

python tests/tools/lint_commands.py BUILD_FOLDER OUTPUT_FOLDER
"""

import json
import sys
from pathlib import Path

# The CPU kernels are built for each instruction set, but only their headers name one. This file includes those.
EVERY_WAY = "kernels/cpu/isa/rounded.c"


def main() -> None:
    build, output = (Path(folder) / "compile_commands.json" for folder in sys.argv[1:])
    commands = {}
    for command in reversed(json.loads(build.read_text())):
        commands[command["command" if command["file"].endswith(EVERY_WAY) else "file"]] = command
    output.parent.mkdir(exist_ok=True)
    output.write_text(json.dumps(list(commands.values())))


if __name__ == "__main__":
    main()
