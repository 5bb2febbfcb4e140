"""Measures Warpline end to end, on one machine, beside its baselines. report.py shows the results.

It needs PyTorch and the warpline package. For Triton, add tritonclient and give the folder of an
unzipped nvidia-pytriton wheel. What fails is left out of the results, and the exit code is 1.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from field import Field
from jobs import Job
from rig import PIECE_BYTES, Results, Rig

Turn = Callable[[], Results]

# The suites in the order in which they run, with the servers and callers of field.py that they use.
SUITES = {
    "callers": "python python_asyncio python_asyncio_tls python_old python_asyncio_old "
    "python_asyncio_tls_old",
    "shared": "pinned python_local python_shared python_local_old triton_shared",
    "baselines": "python python_tls python_one_connection numpy plain plain_tls triton triton_tls",
    "previous": "python python_old",
    "beside_bulk": "ours local",
    "merging": "ours unmerged",
    "curves": "ours unmerged",
    "other_jobs": "ours",
    "scaling": "ours",
}


class Suites:
    def __init__(self, field: Field, args: argparse.Namespace) -> None:
        self.field, self.rig = field, field.rig
        self.rounds, self.seconds, self.calls = args.rounds, args.seconds, args.calls
        self.large_jobs = {"Sample 64 rows": field.big_sample, "GEMM, M = 8,192": field.big_gemm}
        self.headline_jobs = {"Sample 1 row": field.sample, "GEMM, M = 1": field.gemm}
        self.headline_jobs |= self.large_jobs

    def interleave(self, contenders: Mapping[str, Turn | None], by: str = "p50") -> Results:
        """Runs the contenders in turn, several times over, and keeps each one's middle turn.

        It gains `turns_us`, the time of every turn, and `all_calls`, their count of calls. `by` is
        the latency that ranks the turns, or "rate".
        """
        present = {name: turn for name, turn in contenders.items() if turn}
        turns: dict[str, list[Results]] = {name: [] for name in present}
        for round_index in range(self.rounds):
            # Every other round runs backwards, so that no contender always follows the same one.
            for name in list(present)[:: -1 if round_index % 2 else 1]:
                with self.field.surviving(name):
                    turns[name].append(present[name]())

        def middle(found: list[Results]) -> Results:
            found.sort(key=lambda t: -t["rows_per_s"] if by == "rate" else t["latency_us"][by])
            return {
                **found[self.rounds // 2],
                "turns_us": [turn["latency_us"]["p50" if by == "rate" else by] for turn in found],
                "all_calls": sum(turn.get("calls", 0) for turn in found),
            }

        return {name: middle(found) for name, found in turns.items() if len(found) == self.rounds}

    def cpp(self, server: str, job: Job, callers: int = 1, *flags: object) -> Turn | None:
        if server not in self.field.servers:
            return None
        seconds = self._seconds(callers)
        return partial(self.field.bench, server, job, seconds, "--callers", callers, *flags)

    def python(self, caller: str, job: Job, callers: int = 1) -> Turn | None:
        if not (process := self.field.callers.get(caller)):
            return None
        return partial(process.turn, job, self._seconds(callers), self.calls, callers)

    def _seconds(self, callers: int) -> float:
        """Many callers take a moment to get going, so their turns are longer."""
        return float(self.seconds * (2 if callers > 1 else 1))

    def callers(self) -> Results:
        """Hidden state to token. Each release's clients call its own server."""
        self.field.plan(["ours", "secure", "old", "old_secure"], head := self.field.head)
        cpp, python = partial(self.cpp, job=head), partial(self.python, job=head)

        def callbacks(server: str, callers: int) -> Turn | None:
            """0.1.0 gives each call a thread whichever way it is made, so it has no such flag."""
            return self.cpp(server, head, callers, *["--async"] * (not server.startswith("old")))

        races: dict[str, tuple[Callable[..., Turn | None], str, str, int]] = {
            "C++, 1 caller": (cpp, "ours", "old", 1),
            "Python, 1 caller": (python, "python", "python_old", 1),
            "Python, 1 task": (python, "python_asyncio", "python_asyncio_old", 1),
            "C++, 256 callers": (cpp, "ours", "old", 256),
            "C++, 256 callers, mutual TLS": (cpp, "secure", "old_secure", 256),
            "C++, 256 asynchronous callers": (callbacks, "ours", "old", 256),
            "C++, 256 asynchronous callers, mutual TLS": (callbacks, "secure", "old_secure", 256),
            "Python, 64 tasks": (python, "python_asyncio", "python_asyncio_old", 64),
            "Python, 64 tasks, mutual TLS": (
                python,
                "python_asyncio_tls",
                "python_asyncio_tls_old",
                64,
            ),
            "Python, 64 threads": (python, "python", "python_old", 64),
        }
        return {
            name: self.interleave(
                {"now": turn(now, callers=count), "previous": turn(old, callers=count)},
                by="rate" if count > 1 else "p50",
            )
            for name, (turn, now, old, count) in races.items()
        }

    def shared(self) -> Results:
        """The large jobs on the server's machine, from shared arrays and from ordinary ones."""
        self.field.plan(["local", "old_local"], self.field.big_gemm)

        def race(job: Job) -> Results:
            return self.interleave(
                {
                    "pinned": self.python("pinned", job),
                    "cpp_shared": self.cpp("local", job, 1, "--shared"),
                    "python_shared": self.python("python_shared", job),
                    "triton_shared": self.python("triton_shared", job),
                    "cpp": self.cpp("local", job),
                    "cpp_previous": self.cpp("old_local", job),
                    "python": self.python("python_local", job),
                    "python_previous": self.python("python_local_old", job),
                }
            )

        return {name: race(job) for name, job in self.large_jobs.items()}

    def _against_baselines(self, job: Job, tls: bool) -> Results:
        shape = self.rig.best_bare_shape(job, self.seconds / 3)
        contenders: dict[str, Turn | None] = {
            "cpp": self.cpp("ours", job),
            "bare": lambda: {
                "latency_us": {"p50": self.rig.bare_us(job, self.seconds, shape)},
                "shape": shape,
            },
        }
        names = ["python", "plain", "triton"]
        if tls:
            contenders["cpp_tls"] = self.cpp("secure", job)
            # With the large GEMM, these two baselines would take over half a minute.
            names += ["python_tls"] + ["plain_tls", "triton_tls"] * (job != self.field.big_gemm)
        if job.request_bytes > PIECE_BYTES:  # A smaller call uses one connection anyway.
            names.append("python_one_connection")
        if job.kind == "probs":
            names.append("numpy")
        return self.interleave(contenders | {name: self.python(name, job) for name in names})

    def baselines(self) -> Results:
        gemm = self.field.gemm
        self.field.plan(["ours", "secure"], gemm, self.field.big_gemm)
        others = {
            "GEMM, M = 16": replace(gemm, rows=16),
            "GEMM, M = 256, B sent": replace(gemm, kind="gemm-inline", rows=256),
        }
        jobs = self.headline_jobs | others
        return {
            name: self._against_baselines(job, name not in others) for name, job in jobs.items()
        }

    def previous(self) -> Results:
        """The headline jobs over TCP. Each release's clients call its own server."""
        self.field.plan(["ours", "old"], self.field.gemm, self.field.big_gemm)

        def race(job: Job) -> Results:
            return self.interleave(
                {
                    "cpp": self.cpp("ours", job),
                    "cpp_previous": self.cpp("old", job),
                    "python": self.python("python", job),
                    "python_previous": self.python("python_old", job),
                }
            )

        return {name: race(job) for name, job in self.headline_jobs.items()}

    def beside_bulk(self) -> Results:
        field, seconds = self.field, 3 * self.seconds
        field.plan(["ours", "local"], field.head, field.big_gemm)

        def small(server: str) -> Results:
            turn = partial(field.bench, server, field.head, seconds)
            return dict(self.interleave({"small": turn}, by="p99")["small"])

        def case(server: str, job: Job, *flags: object) -> Results:
            alone = field.bench(server, job, self.seconds, *flags)
            bulk = field.start_bench(server, job, self.rounds * (seconds + 0.25) + 1, *flags)
            time.sleep(0.7)  # For the bulk job to make its input and begin.
            beside = small(server)
            assert bulk.running, "the bulk job ended too soon"
            return {"idle": idle[server], "beside": beside, "alone": alone, "bulk": bulk.report()}

        idle = {server: small(server) for server in ("ours", "local")}
        cases = {
            "GEMMs of M = 8,192": partial(case, "ours", field.big_gemm),
            "sampling of 64 rows": partial(case, "ours", field.big_sample),
            "those GEMMs, from shared arrays": partial(case, "local", field.big_gemm, "--shared"),
        }
        results = {}
        for name, measure in cases.items():
            with field.surviving(name):
                results[name] = measure()
        return results

    def merging(self) -> Results:
        self.field.plan(["ours", "unmerged"], head := self.field.head)
        return self.interleave(
            {"on": self.cpp("ours", head, 64), "off": self.cpp("unmerged", head, 64)}
        )

    def curves(self) -> Results:
        self.field.plan(["ours", "unmerged"], head := self.field.head)

        def curve(server: str, most: int) -> list[Results]:
            counts = [count for count in (1, 2, 4, 8, 16, 32, 64, 128, 256) if count <= most]
            return [self.field.bench(server, head, self.seconds, "--callers", n) for n in counts]

        return {"merging on": curve("ours", 256), "merging off": curve("unmerged", 32)}

    def other_jobs(self) -> Results:
        field = self.field
        jobs = {
            "GEMM, M = 972": replace(field.gemm, rows=972),
            "GEMM 5120 x 2048, M = 1": field.qkv,
            "GEMM 5120 x 2048, M = 952": replace(field.qkv, rows=952),
            "Hidden state to token": field.head,
        }
        return self.interleave({name: self.cpp("ours", job) for name, job in jobs.items()})

    def scaling(self) -> Results:
        server = self.field.servers["ours"]

        def measure(job: Job) -> Results:
            server.take_peak_bytes()
            result = self.field.bench("ours", job, self.seconds * self.rounds)
            return {**result, "server_bytes": server.take_peak_bytes()}

        return {
            name: [measure(job), measure(replace(job, rows=10 * job.rows))]
            for name, job in {"Sample": self.field.big_sample, "GEMM": self.field.big_gemm}.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the programs' folder")
    parser.add_argument("--backend", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--triton", type=Path, metavar="FOLDER")
    parser.add_argument(
        "--previous", type=Path, metavar="FOLDER", help="an earlier release, in bin/ and python/"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.25, help="of one contender's turn")
    parser.add_argument("--calls", type=int, default=7, help="the fewest in a Python client's turn")
    parser.add_argument("--shrink", type=int, default=1, help="divides V, N and K, for a trial run")
    parser.add_argument(
        "--suites", nargs="+", choices=SUITES, help="only these; the default is all"
    )
    args = parser.parse_args()
    names = args.suites or [name for name in SUITES if name != "previous" or args.previous]
    if "previous" in names and not args.previous:
        parser.error("the suite `previous` needs --previous")

    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, Rig(args.bin, Path(folder), args.backend) as rig:
        field = Field(rig, args)
        field.start(one for name in names for one in SUITES[name].split())
        suites = Suites(field, args)
        results: Results = {}
        for name in names:
            print(f"{time.monotonic() - began:4.0f} s: measuring {name}", file=sys.stderr)
            with field.surviving(name):
                results[name] = getattr(suites, name)()
                args.out.write_text(json.dumps(results))
        field.stop()
    print(f"{time.monotonic() - began:4.0f} s: done", file=sys.stderr)
    if field.failures:
        sys.exit("failed: " + ", ".join(dict.fromkeys(field.failures)))


if __name__ == "__main__":
    main()
