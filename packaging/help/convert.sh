#!/usr/bin/env bash
# Usage: convert.sh PROGRAM man|bash|fish|zsh OUTPUT
# A program's --help is printed from its tables of options, so what is made from it cannot fall behind them.
set -euo pipefail

program=$1 format=$2 output=$3
here=$(dirname "$0")

overview=$("$program" --help)
version=$("$program" --version)
{
    echo "$overview"
    sed -nE 's/^  ([a-z][a-z-]*) .*/\1/p' <<<"$overview" | while read -r command; do
        echo "@command $command"
        "$program" "$command" --help
    done
} | awk -v program="${version% *}" -v version="${version#* }" -f "$here/read.awk" -f "$here/$format.awk" >"$output"
