"""Prints the output of sampler_gpu.py as Markdown tables, and draws the plot."""

import argparse
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

LLAMA = 128256


@dataclass
class Case:
    suite: str
    batch: int
    us: dict[str, float]
    job: str = ""
    rows: str = ""
    vocabulary: int = LLAMA

    @property
    def ours(self) -> float:
        return self.us["warpline"]

    @property
    def read(self) -> float:
        return min(time for name, time in self.us.items() if name.startswith("read"))

    @property
    def peer(self) -> float:
        return min(t for name, t in self.us.items() if not name.startswith(("read", "warpline")))


def table(heading: list[str], lines: Iterable[list[str]]) -> None:
    for line in [heading, ["---"] * len(heading), *lines]:
        print(f"| {' | '.join(line)} |")
    print()


def microseconds(time: float) -> str:
    return f"{time:.1f}" if time < 100 else f"{time:,.0f}"


def line(name: str, cases: list[Case], value: Callable[[Case], float]) -> list[str]:
    return [name, *(microseconds(value(case)) for case in cases)]


def over_read(cases: list[Case]) -> list[str]:
    return ["Warpline over reading", *(f"{case.ours / case.read:.2f}×" for case in cases)]


def series(cases: list[Case], job: str, rows: str = "") -> list[Case]:
    return [c for c in cases if (c.job, c.rows, c.vocabulary) == (job, rows, LLAMA)]


def print_top_k(cases: list[Case]) -> None:
    peaked, flat = (series(cases, "k = 50", rows) for rows in ("peaked", "flat"))
    lines = [line("Reading the input once", peaked, lambda case: case.read)]
    for name, runs in ("peaked", peaked), ("flat", flat):
        lines.append(line(f"Warpline, {name}", runs, lambda case: case.ours))
        lines.append(line(f"FlashInfer, {name}", runs, lambda case: case.peer))
    table(["µs, batch", *(str(case.batch) for case in peaked)], [*lines, over_read(peaked)])


def print_speedups(cases: list[Case]) -> None:
    def summary(name: str, runs: list[Case]) -> list[str]:
        def mean(some: Iterable[Case]) -> str:
            return f"{geometric_mean(case.peer / case.ours for case in some):.2f}×"

        worst = min(runs, key=lambda case: case.peer / case.ours)
        where = f"{worst.rows}, V = {worst.vocabulary:,}, batch {worst.batch}"
        by_rows = (mean(case for case in runs if case.rows == rows) for rows in kinds)
        return [name, mean(runs), *by_rows, f"{mean([worst])} ({where})"]

    peers = [case for case in cases if case.suite == "peers"]
    kinds = list(dict.fromkeys(case.rows for case in peers))
    groups = {
        "`top_k_sampling_from_probs`": [case for case in peers if case.job == "k = 50"],
        "`cake_sampling`": [case for case in peers if "cake" in case.us],
        "its best route": [c for c in peers if "cake" not in c.us and c.job != "k = 50"],
    }
    lines = []
    for peer, runs in groups.items():
        if not runs:
            continue
        lines.append(summary(f"**Against {peer}**", runs))
        jobs = dict.fromkeys(case.job for case in runs)
        if len(jobs) > 1:
            lines += [summary(job, [case for case in runs if case.job == job]) for job in jobs]
    table(["Speed-up", "All", *(kind.capitalize() for kind in kinds), "Worst case"], lines)


def print_features(cases: list[Case]) -> None:
    features = [case for case in cases if case.suite == "features"]
    plain, *others = (series(features, job) for job in dict.fromkeys(c.job for c in features))
    lines = [line(f"{plain[0].job}, µs", plain, lambda case: case.ours)]
    for runs in others:
        ratios = (f"{case.ours / base.ours:.2f}×" for case, base in zip(runs, plain, strict=True))
        lines.append([runs[0].job, *ratios])
    table(["Batch", *(str(case.batch) for case in plain)], lines)


def print_large_k(cases: list[Case]) -> None:
    groups: dict[str, list[Case]] = {}
    for case in cases:
        if case.job == "k = 5000" and case.rows != "flat":
            groups.setdefault(f"{case.rows.capitalize()}, V = {case.vocabulary:,}", []).append(case)
    if not groups:
        return
    batches = dict.fromkeys(str(case.batch) for runs in groups.values() for case in runs)
    lines = ([name, *(f"{c.peer / c.ours:.2f}×" for c in runs)] for name, runs in groups.items())
    table(["Speed-up at k = 5,000, batch", *batches], lines)


def print_worst(cases: list[Case]) -> None:
    hard = [case for case in cases if case.suite == "hard"]
    batches = list(dict.fromkeys(case.batch for case in hard))

    def worst(k: str, batch: int) -> str:
        runs = [case for case in hard if case.job.startswith(f"{k},") and case.batch == batch]
        case = max(runs, key=lambda case: case.ours)
        return f"{microseconds(case.ours)} ({case.rows}{case.job.removeprefix(k)})"

    ks = dict.fromkeys(case.job.split(",")[0] for case in hard)
    heading = ["Slowest, µs", *(f"Batch {batch}" for batch in batches)]
    table(heading, ([k, *(worst(k, batch) for batch in batches)] for k in ks))


def print_head(cases: list[Case]) -> None:
    runs = [case for case in cases if case.suite == "head"]
    lines = [
        line("Reading the weights once", runs, lambda case: case.read),
        line("GEMM alone", runs, lambda case: case.us["gemm"]),
        line("GEMM and sampling", runs, lambda case: case.ours),
    ]
    table(["µs, batch", *(str(case.batch) for case in runs)], [*lines, over_read(runs)])


def plot(cases: list[Case], card: str, path: Path) -> None:
    cake = series(cases, "k = 50, p = 0.9", "peaked")
    curves = {
        "FlashInfer top_k_sampling_from_probs, flat rows": [
            case.peer for case in series(cases, "k = 50", "flat")
        ],
        "The same, peaked rows": [case.peer for case in series(cases, "k = 50", "peaked")],
        "FlashInfer cake_sampling, p = 0.9": [case.peer for case in cake],
        "Warpline, p = 0.9": [case.ours for case in cake],
        "Reading the input once": [case.read for case in cake],
    }
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    batches = [case.batch for case in cake]
    for (name, times), style in zip(
        curves.items(), ["C1:.", "C1-.", "C2-s", "C0-o", "k--"], strict=True
    ):
        axes.loglog(batches, times, style, label=name, markersize=4)
    axes.set_xticks(batches, map(str, batches))
    axes.set(xlabel="Rows", ylabel="µs", title=f"k = 50 of {LLAMA:,} probabilities, {card}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path, nargs="?", help="the SVG file to write")
    flags = parser.parse_args()
    setting, *records = map(json.loads, flags.results.read_text().splitlines())
    cases = [Case(**record) for record in records]
    print(f"{setting['card']}, FlashInfer {setting['flashinfer']}\n")
    sections = {
        "peers": [print_top_k, print_speedups, print_large_k],
        "features": [print_features],
        "hard": [print_worst],
        "head": [print_head],
    }
    suites = {case.suite for case in cases}
    for suite, printers in sections.items():
        for printer in printers if suite in suites else []:
            printer(cases)
    if flags.plot:
        plot(cases, setting["card"], flags.plot)


if __name__ == "__main__":
    main()
