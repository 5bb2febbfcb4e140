"""Prints run.py's results as Markdown tables, and draws latency against throughput.

Usage: report.py RESULTS.json [PLOT.svg]
"""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Results = dict[str, Any]


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [heading, ["---"] * len(heading), *rows]:
        cells = (f"{cell:,.0f}" if isinstance(cell, int | float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |")
    print()


def latency(run: Results, which: str = "p50") -> float:
    return float(run["latency_us"][which])


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.1f}x"


def baselines(races: Results) -> None:
    def row(name: str, race: Results) -> list[object]:
        ours = latency(race["ours"])
        others = [race.get(key, "") for key in ("bare", "plain", "triton", "python", "numpy")]
        return [name, ours, *others, times(race["plain"] / ours), times(ours / race["bare"])]

    heading = ["Median µs", "Warpline", "Bare", "Plain", "Triton", "Python client", "NumPy"]
    table([*heading, "Plain / ours", "Ours / bare"], (row(*item) for item in races.items()))
    other_jobs({name: race["ours"] for name, race in races.items()})


def other_jobs(runs: Results) -> None:
    stages = ["wire", "queue", "copy", "kernel"]
    table(
        ["Mean µs", "Call", "Pieces", *stages],
        (
            [name, latency(run, "mean"), run["pieces"]]
            + [run["split_us"][stage] / run["pieces"] for stage in stages]
            for name, run in runs.items()
        ),
    )


def loads(runs: Results) -> None:
    table(
        ["", "Rows/s", "p50 µs", "p99 µs", "Rows a launch"],
        (
            [name, run["rows_per_s"], latency(run), latency(run, "p99"), run["launch_rows"]]
            for name, run in runs.items()
        ),
    )


def scaling(pairs: Results) -> None:
    table(
        ["Job", "Rows", "Median µs", "Growth", "Server's peak MiB"],
        (
            [name, run["rows"], latency(run), times(latency(run) / latency(pair[0]))]
            + [run["server_bytes"] >> 20]
            for name, pair in pairs.items()
            for run in pair
        ),
    )


def tls(pairs: Results) -> None:
    medians = {name: (latency(pair["off"]), latency(pair["on"])) for name, pair in pairs.items()}
    table(
        ["Median µs", "Plaintext", "TLS", "Cost"],
        ([name, off, on, times(on / off)] for name, (off, on) in medians.items()),
    )


def curves(by_name: Results) -> None:
    loads({f"{name}, {run['callers']}": run for name, runs in by_name.items() for run in runs})


def plot(by_name: Results, path: str) -> None:
    import matplotlib.pyplot as plt
    from matplotlib.ticker import LogLocator

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "warpline"})
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for color, (name, runs) in zip(("C0", "C1"), by_name.items(), strict=True):
        rates = [run["rows_per_s"] for run in runs]
        for which, style in (("p50", "o-"), ("p99", ":")):
            delays = [latency(run, which) / 1000 for run in runs]
            axes.loglog(rates, delays, style, color=color, label=f"{name}, {which}")
        for rate, run in zip(rates, runs, strict=True):
            point = (rate, latency(run) / 1000)
            axes.annotate(run["callers"], point, xytext=(5, -10), textcoords="offset points")
    axes.set_title("Hidden state to token, by number of callers")
    axes.set(xlabel="tokens a second", ylabel="latency, ms")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:,g}")
    axes.minorticks_off()
    axes.grid(alpha=0.2)
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    results = json.loads(Path(sys.argv[1]).read_text())
    printers = {show.__name__: show for show in (baselines, other_jobs, scaling, tls, curves)}
    for part, found in results.items():
        printers.get(part, loads)(found)
    if len(sys.argv) > 2:
        plot(results["curves"], sys.argv[2])


if __name__ == "__main__":
    main()
