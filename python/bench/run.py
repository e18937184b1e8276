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


def run(allocator: str) -> Any:
    variables = {name: value for name, value in os.environ.items() if name not in SETTINGS}
    command = [sys.executable, str(Path(__file__).with_name("workloads.py")), allocator]
    figures = subprocess.check_output(command, env=variables | ALLOCATORS[allocator], text=True)
    # A run takes minutes, and one that is cut short should not lose its finished turns.
    print(allocator, figures, end="", file=sys.stderr)
    return json.loads(figures)


def cell(values: list[float]) -> str:
    low, middle, high = (
        f"{value:,.{0 if value >= 100 or value == int(value) else 2}f}"
        for value in (min(values), statistics.median(values), max(values))
    )
    return middle if low == high else f"{middle} ({low}-{high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3, choices=[1, 3, 5, 7])
    turns = [[run(name) for name in ALLOCATORS] for _ in range(parser.parse_args().turns)]
    first = turns[0][0]
    print(f"{first['card']}, PyTorch {first['torch']}\n")
    print("| Row | PyTorch, expandable segments | Millpond | Ratio |\n|---|--:|--:|--:|")
    for row in (name for name in first if "," in name):
        theirs, ours = ([turn[side][row] for turn in turns] for side in (0, 1))
        ratio = statistics.median(ours) / statistics.median(theirs)
        print(f"| {row} | {cell(theirs)} | {cell(ours)} | {ratio:.3f} |")


if __name__ == "__main__":
    main()
