#!/usr/bin/env python3
"""Turns the benchmark's CSV into Markdown tables, and a chart of Millpond against the best peer."""

from __future__ import annotations

import argparse
import csv
import math
import sys
from collections.abc import Iterator
from fnmatch import fnmatch
from html import escape
from pathlib import Path
from typing import NamedTuple, Optional

BEST_PEER = "best peer"

# Row, Millpond's rival there, and how many times as fast as the rival Millpond aims to be.
GOALS = [
    ("hit-1", BEST_PEER, 4),
    ("hit-8", BEST_PEER, 40),
    ("hit-per-thread-16", BEST_PEER, 5),
    ("hit-one-stream-8", BEST_PEER, 1),
    ("churn-1*", BEST_PEER, 2),
    ("pipeline", "floor", 0.95),
    ("rust-buffer", "cudarc", 4),
    ("hand-over", BEST_PEER, 1),
    ("replay/*", "rmm-pool", 3),
    ("pinned-*", BEST_PEER, 1),
]
# A row, the easier row that it is compared with, and how many times as long it may take.
SCALING_GOALS = [("hit-16", "hit-1", 1.5), ("churn-small-1000000", "churn-small-100000", 2)]

TABLES = {
    "Speed": ["hit-*", "churn-*", "pipeline", "hand-over"],
    "Warm replay": ["replay/*"],
    "Pinned memory": ["pinned-*"],
    "The Rust buffer": ["rust-buffer"],
    "One warm call": ["latency/*"],
    "Cold start and host memory": ["cold-start", "host-bytes"],
    "Memory held with no limit": ["memory/*"],
    "Under a limit": ["limit-*"],
}


class Figure(NamedTuple):
    unit: str
    median: float
    lowest: float
    highest: float

    @property
    def speed(self) -> float:
        return self.median if self.unit.endswith("/s") else 1 / self.median


# One row's figures by allocator, with None for one that failed; and all rows by name.
Figures = dict[str, Optional[Figure]]
Results = dict[str, Figures]


def read(path: str) -> tuple[list[str], Results]:
    """Gives the notes on the machine, and the results."""
    lines = Path(path).read_text().splitlines()
    results: Results = {}
    for line in csv.DictReader(line for line in lines if not line.startswith("#")):
        figure = None
        if line["unit"] != "failed":
            figure = Figure(line["unit"], *(float(line[name]) for name in Figure._fields[1:]))
        results.setdefault(line["row"], {})[line["allocator"]] = figure
    return [line[1:].strip() for line in lines if line.startswith("#")], results


def matching(results: Results, patterns: list[str]) -> Results:
    return {row: results[row] for row in results if any(fnmatch(row, p) for p in patterns)}


def own(figures: Figures) -> Figure | None:
    return figures.get("millpond") or figures.get("millpond-pinned")


def best_peer(figures: Figures) -> str:
    """The fastest other allocator in a row that measures speed, or "" if there is none."""
    speeds = {
        name: figure.speed
        for name, figure in figures.items()
        if figure and name != "floor" and not name.startswith("millpond")
    }
    return max(speeds, key=lambda name: speeds[name], default="")


def speed_over(rival: str, figures: Figures) -> float | None:
    ours, theirs = own(figures), figures.get(rival)
    return ours.speed / theirs.speed if ours and theirs else None


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def cell(figure: Figure | None) -> str:
    if figure is None:
        return "failed"
    if figure.unit == "finished":
        return "finishes" if figure.median else "out of memory"
    if figure.unit == "x live peak":
        return f"{figure.median:.3f}"
    if figure.lowest == figure.highest:
        return number(figure.median)
    return f"{number(figure.median)} ({number(figure.lowest)}-{number(figure.highest)})"


def print_table(title: str, heading: list[str], rows: list[list[str]]) -> None:
    if rows:
        print(f"\n### {title}\n")
        for row in [heading, ["---"] * len(heading), *rows]:
            print("| " + " | ".join(row) + " |")


def goal_rows(results: Results) -> Iterator[list[str]]:
    def judged(
        row: str, measure: str, ratio: float, goal: float, at_most: bool = False
    ) -> list[str]:
        met = ratio <= goal if at_most else ratio >= goal
        bound = f"at {'most' if at_most else 'least'} {goal:g}"
        return [row, measure, f"{ratio:.2f}", bound, "met" if met else "**missed**"]

    for pattern, rival, goal in GOALS:
        for row, figures in matching(results, [pattern]).items():
            name = best_peer(figures) if rival == BEST_PEER else rival
            if ratio := speed_over(name, figures):
                yield judged(row, f"speed over {name}'s", ratio, goal)
    for row, easier, goal in SCALING_GOALS:
        hard, easy = own(results.get(row, {})), own(results.get(easier, {}))
        if hard and easy:
            yield judged(
                row, f"time over its own in {easier}", hard.median / easy.median, goal, True
            )
    for row, figures in results.items():
        mapped, pool = figures.get("millpond-expandable"), figures.get("cudaMallocAsync")
        if mapped and pool and row.startswith(("memory/", "replay/")):
            what = "memory" if row.startswith("memory/") else "time"
            measure = f"expandable's {what} over cudaMallocAsync's"
            yield judged(row, measure, mapped.median / pool.median, 1, True)


def print_tables(results: Results) -> None:
    print_table("Goals", ["Row", "Measure", "Ratio", "Goal", ""], list(goal_rows(results)))
    for title, patterns in TABLES.items():
        chosen = matching(results, patterns)
        names = list(dict.fromkeys(name for figures in chosen.values() for name in figures))
        rows = []
        for row, figures in chosen.items():
            unit = next((figure.unit for figure in figures.values() if figure), "")
            rows.append([row, unit, *(cell(figures[n]) if n in figures else "" for n in names)])
        print_table(title, ["Row", "Unit", *names], rows)


def chart(notes: list[str], results: Results) -> str:
    """One bar a row: Millpond's speed over the best peer's, on a logarithmic axis."""
    bars = []
    for row, figures in matching(results, [goal[0] for goal in GOALS + SCALING_GOALS]).items():
        peer = best_peer(figures)
        if ratio := speed_over(peer, figures):
            bars.append((row, ratio, peer))
    powers = [math.log2(ratio) for _, ratio, _ in bars]
    first, last = math.floor(min([0, *powers])), math.ceil(max([1, *powers]))
    top, pitch = 64, 22
    bottom = top + pitch * len(bars)

    def x_of(power: float) -> float:
        return round(190 + 430 * (power - first) / (last - first), 1)

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'

    parts = [
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 {bottom + 36}" width="800"'
            ' font-family="sans-serif" font-size="13" fill="#222">'
        ),
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(16, 26, "Millpond's speed, in multiples of the best peer's", 'font-size="16"'),
        text(16, 46, "; ".join(notes), 'fill="#666"'),
    ]
    for tick in range(first, last + 1):
        colour = "#222" if tick == 0 else "#e2e2e2"
        parts.append(f'<path d="M{x_of(tick)} {top}V{bottom}" stroke="{colour}"/>')
        parts.append(text(x_of(tick), bottom + 18, f"{2**tick:g}", 'text-anchor="middle"'))
    for index, ((row, ratio, peer), power) in enumerate(zip(bars, powers)):
        y = top + pitch * index + pitch // 2
        colour = "#2a7090" if ratio >= 1 else "#c0562f"
        parts.append(
            f'<path d="M{x_of(0)} {y}H{x_of(power)}" stroke="{colour}" stroke-width="14"/>'
        )
        parts.append(text(180, y + 4, row, 'text-anchor="end"'))
        parts.append(text(x_of(max(power, 0)) + 6, y + 4, f"{number(ratio)} x {peer}"))
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", help="the CSV that the benchmark printed")
    parser.add_argument("--chart", metavar="SVG", help="where to write the chart")
    arguments = parser.parse_args()
    try:
        notes, results = read(arguments.results)
    except (OSError, KeyError, TypeError, ValueError) as error:
        sys.exit(f"{arguments.results} cannot be read as the benchmark's output: {error}")
    print("\n".join(notes))
    print_tables(results)
    if arguments.chart:
        Path(arguments.chart).write_text(chart(notes, results))
    for row, figures in results.items():
        if any(name.startswith("millpond") and not figures[name] for name in figures):
            sys.exit(f"Millpond failed in {row}")


main()
