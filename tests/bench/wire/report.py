"""Prints run.py's results as Markdown tables, and draws latency against throughput.

Usage: report.py RESULTS.json [PLOT.svg]
"""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Results = dict[str, Any]
# What each link adds to a contender's name in the results.
LINKS = {"plaintext": "", "mutual TLS": "_tls"}
CLIENTS = {"cpp": "C++", "python": "Python"}


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [heading, ["---"] * len(heading), *rows]:
        cells = (f"{cell:,.0f}" if isinstance(cell, int | float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |")
    print()


def latency(run: Results, which: str = "p50") -> float:
    return float(run["latency_us"][which])


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.1f}x"


def median(race: Results, name: str) -> object:
    return latency(race[name]) if name in race else ""


def ratio(race: Results, name: str, other: str) -> str:
    """The first contender's time over the other's. Empty if either did not run."""
    both_ran = name in race and other in race
    return times(latency(race[name]) / latency(race[other])) if both_ran else ""


def spread(run: Results) -> str:
    return f"{min(run['turns_us']):,.0f} to {max(run['turns_us']):,.0f}"


def against_baselines(races: Results, ours: str, label: str, extra: dict[str, str]) -> None:
    """`extra` has further contenders, by their headings."""
    table(
        ["Median µs", "Link", label, "Plain", "Triton", "Faster than plain", "Than Triton", *extra],
        (
            [name, link]
            + [median(race, each + suffix) for each in (ours, "plain", "triton")]
            + [ratio(race, each + suffix, ours + suffix) for each in ("plain", "triton")]
            + [median(race, each + suffix) for each in extra.values()]
            for link, suffix in LINKS.items()
            for name, race in races.items()
            if ours + suffix in race
        ),
    )


def baselines(races: Results) -> None:
    print("Python against Python. Ours uses up to eight connections, and each baseline one.\n")
    extra = {"Ours on one connection": "python_one_connection", "NumPy, no call": "numpy"}
    against_baselines(races, "python", "Warpline, Python client", extra)
    print("Our C++ client, on up to eight connections, against the same Python baselines.\n")
    against_baselines(races, "cpp", "Warpline, C++ client", {})
    table(
        ["Median µs", "Warpline, C++ client", "Bare", "Slower than bare"],
        (
            [name, median(race, "cpp"), median(race, "bare"), ratio(race, "cpp", "bare")]
            for name, race in races.items()
        ),
    )
    clients = {"C++ client": "cpp", "Python client": "python", "Plain": "plain", "Triton": "triton"}
    table(
        ["Cost of mutual TLS", *clients],
        (
            [name] + [ratio(race, f"{each}_tls", each) for each in clients.values()]
            for name, race in races.items()
            if "cpp_tls" in race
        ),
    )
    other_jobs({name: race["cpp"] for name, race in races.items() if "cpp" in race})


def previous(races: Results) -> None:
    def row(name: str, old: Results, new: Results) -> list[object]:
        cells = [f"{latency(run):,.0f} ({spread(run)})" for run in (old, new)]
        return [name, *cells, times(latency(old) / latency(new))]

    table(
        ["Median µs (all turns)", "Previous", "Now", "Speed-up"],
        (
            row(f"{name}, {label}", race[f"{client}_previous"], race[client])
            for client, label in CLIENTS.items()
            for name, race in races.items()
            if {client, f"{client}_previous"} <= race.keys()
        ),
    )


def callers(races: Results) -> None:
    def row(name: str, now: Results, old: Results | None) -> list[object]:
        rate = now["rows_per_s"]
        before = [old["rows_per_s"], times(rate / old["rows_per_s"])] if old else ["", ""]
        return [name, rate, *before, latency(now), latency(now, "p99"), latency(old) if old else ""]

    table(
        ["Hidden state to token", "Tokens a second", "Previous", "Speed-up"]
        + ["p50, µs", "p99, µs", "Previous p50, µs"],
        (row(name, r["now"], r.get("previous")) for name, r in races.items() if "now" in r),
    )
    if all("now" in races[f"{name}, 1 caller"] for name in ("C++", "Python")):
        lone = {name: races[f"{name}, 1 caller"]["now"] for name in ("C++", "Python")}
        print(f"One Python caller takes {ratio(lone, 'Python', 'C++')} the C++ client's time.\n")


def shared(races: Results) -> None:
    print("From shared arrays, over a Unix socket. Triton uses its system shared memory.\n")
    table(
        [
            "Median µs",
            "Client",
            "Warpline",
            "Pinned copy",
            "Over the copy",
            "Triton",
            "Than Triton",
        ],
        (
            [name, label, median(race, ours), median(race, "pinned"), ratio(race, ours, "pinned")]
            + [median(race, "triton_shared"), ratio(race, "triton_shared", ours)]
            for name, race in races.items()
            for ours, label in ((f"{client}_shared", label) for client, label in CLIENTS.items())
        ),
    )
    print("From ordinary arrays, over a Unix socket.\n")
    table(
        ["Median µs", "Client", "Now", "Previous", "Speed-up"],
        (
            [name, label, median(race, client), median(race, f"{client}_previous")]
            + [ratio(race, f"{client}_previous", client)]
            for name, race in races.items()
            for client, label in CLIENTS.items()
        ),
    )


def beside_bulk(cases: Results) -> None:
    table(
        ["1 caller beside", "Idle p50, µs", "p50", "Idle p99", "p99", "p99 grows"]
        + ["Bulk alone, µs", "Bulk slows"],
        (
            [name, latency(case["idle"]), latency(case["beside"])]
            + [latency(case["idle"], "p99"), latency(case["beside"], "p99")]
            + [times(latency(case["beside"], "p99") / latency(case["idle"], "p99"))]
            + [latency(case["alone"]), ratio(case, "bulk", "alone")]
            for name, case in cases.items()
        ),
    )


def samples(races: Results) -> None:
    """How far the figures of a suite of races can be trusted."""
    table(
        ["Job", "Contender", "Calls timed", "Medians of its turns, µs"],
        (
            [name, contender, run["all_calls"] or "", spread(run)]
            for name, race in races.items()
            for contender, run in race.items()
        ),
    )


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
    own = (baselines, previous, callers, shared, other_jobs, scaling, curves, beside_bulk)
    printers = {show.__name__: show for show in own}
    for suite, found in results.items():
        print(f"## {suite}\n")
        printers.get(suite, loads)(found)
    for suite in sorted({"baselines", "callers", "shared"} & results.keys()):
        print(f"## samples of {suite}\n")
        samples(results[suite])
    if len(sys.argv) > 2:
        plot(results["curves"], sys.argv[2])


if __name__ == "__main__":
    main()
