"""Compares Millpond with PyTorch's expandable segments, and prints a table in Markdown."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

SETTINGS = ("MILLPOND_OPTIONS", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
ALLOCATORS = {"pytorch": {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, "millpond": {}}


def start(allocator: str) -> subprocess.Popen[str]:
    variables = {name: value for name, value in os.environ.items() if name not in SETTINGS}
    return subprocess.Popen(
        [sys.executable, str(Path(__file__).with_name("workloads.py")), allocator],
        env=variables | ALLOCATORS[allocator],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def next_line(process: subprocess.Popen[str]) -> str:
    assert process.stdout
    line: str = process.stdout.readline()
    if not line:
        raise subprocess.CalledProcessError(process.wait(), process.args)
    return line.strip()


def give_turn(process: subprocess.Popen[str]) -> str:
    print(file=process.stdin, flush=True)
    return next_line(process)


def run_in_turns(first: str, second: str) -> list[Any]:
    """A shared host can halve its speed for seconds on end, so the two alternate faster than that."""
    with start(first) as one, start(second) as other:
        lines = [next_line(one), next_line(other)]
        while not any(lines):
            lines = [give_turn(one), give_turn(other)]
    # A run takes minutes, and one that is cut short should not lose its finished rounds.
    print(*lines, sep="\n", file=sys.stderr)
    return [json.loads(line) for line in lines]


def cell(values: list[float]) -> str:
    low, middle, high = (
        f"{value:,.{0 if value >= 1000 else 3}f}".removesuffix(".000")
        for value in (min(values), statistics.median(values), max(values))
    )
    return middle if low == high else f"{middle} ({low}-{high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=[1, 3, 5, 7])
    parser.add_argument(
        "--control", action="store_true", help="compare PyTorch with itself, to show the noise"
    )
    arguments = parser.parse_args()
    rival, title = ("pytorch", "The same") if arguments.control else ("millpond", "Millpond")
    rounds = [run_in_turns("pytorch", rival) for _ in range(arguments.rounds)]
    first = rounds[0][0]
    print(f"{first['card']}, PyTorch {first['torch']}\n")
    print(f"| Row | PyTorch, expandable segments | {title} | Ratio |\n|---|--:|--:|--:|")
    for row in (name for name in first if "," in name):
        theirs, ours = ([sides[side][row] for sides in rounds] for side in (0, 1))
        ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
        print(f"| {row} | {cell(theirs)} | {cell(ours)} | {cell(ratios)} |")


if __name__ == "__main__":
    main()
