"""Measures Warpline end to end, over loopback, beside its baselines. report.py shows the results.

It needs PyTorch and the warpline package. For Triton, add tritonclient and give the folder of an
unzipped nvidia-pytriton wheel. What fails is left out of the results, and the exit code is 1.
"""

import argparse
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from jobs import Job
from rig import PIECE_BYTES, Process, Results, Rig

Turn = Callable[[], Results]


class Suite:
    def __init__(self, rig: Rig, args: argparse.Namespace) -> None:
        self.rig, self.rounds, self.seconds, self.calls = rig, args.rounds, args.seconds, args.calls
        self.failures: list[str] = []
        self.planned: set[Process] = set()
        vocabulary, width = 128256 // args.shrink, 4096 // args.shrink
        self.sample = Job("probs", 1, vocabulary)
        self.gemm = Job("gemm", 1, width, width)
        self.qkv = Job("gemm", 1, 5120 // args.shrink, 2048 // args.shrink)
        self.head = Job("hidden", 1, vocabulary, width)
        self.big_sample = replace(self.sample, rows=64)
        self.big_gemm = replace(self.gemm, rows=8192)
        self.headline_jobs = {
            "Sample 64 rows": self.big_sample,
            "Sample 1 row": self.sample,
            "GEMM, M = 1": self.gemm,
            "GEMM, M = 8,192": self.big_gemm,
        }
        self.start(args)

    def start(self, args: argparse.Namespace) -> None:
        """Starts everything side by side, and waits, so that nothing is timed beside a start."""
        rig, resident = self.rig, [self.gemm, self.qkv, self.head]
        # By a contender's name: its Python client, its server, and whether they use TLS.
        clients: dict[str, tuple[str, Process, bool]] = {}
        if "baselines" in args.parts:
            for suffix, tls in (("", False), ("_tls", True)):
                clients["plain" + suffix] = "plain", rig.start_plain(self.gemm, tls), tls
                if args.triton:
                    server = rig.start_triton(args.triton, self.gemm, tls)
                    clients["triton" + suffix] = "triton", server, tls
        self.secure = rig.start_warpline([self.gemm], tls=True)
        self.ours = rig.start_warpline(resident)
        self.unmerged = rig.start_warpline([self.head], "--no-merge")
        clients["python"] = "warpline", self.ours, False
        clients["python_tls"] = "warpline", self.secure, True
        clients["python_one_connection"] = "warpline-one-connection", self.ours, False
        clients["numpy"] = "numpy", self.ours, False
        if args.previous:
            self.old_programs = args.previous / "bin"
            self.old = rig.start_warpline(resident, programs=self.old_programs)
            self.old_python = rig.start_caller(
                "warpline", self.old, package=args.previous / "python"
            )
            assert self.old_python.target
        self.callers: dict[str, Process] = {}
        for name, client in reversed(clients.items()):  # The baselines' servers are ready last.
            with self.surviving(f"starting {name}"):
                self.callers[name] = rig.start_caller(*client)
        for name, process in {**self.callers, "the unmerged server": self.unmerged}.items():
            with self.surviving(f"starting {name}"):
                assert process.target
        self.plan_gemms(self.ours)
        self.plan_gemms(self.secure, *rig.client_tls_flags())
        if args.previous:
            self.plan_gemms(self.old, programs=self.old_programs)
        with self.surviving("planning"):
            rig.await_idle_gpu()

    def plan_gemms(self, server: Process, *flags: object, programs: Path | None = None) -> None:
        """Shows the server the headline shapes, for which it then times plans in the background."""
        for job in (self.gemm, self.big_gemm):
            with self.surviving("planning"):
                self.bench(server, job, *flags, programs=programs)()

    @contextmanager
    def surviving(self, step: str) -> Iterator[None]:
        """Notes a failure and goes on, since time on a GPU is too dear to lose the rest."""
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.failures.append(step)

    def interleave(self, contenders: Mapping[str, Turn], by: str = "p50") -> Results:
        """Runs the contenders in turn, several times over, and keeps each one's middle turn.

        It gains `turns_us`, the time of every turn, and `all_calls`, their count of calls.
        """
        turns: dict[str, list[Results]] = {name: [] for name in contenders}
        for round_index in range(self.rounds):
            # Every other round runs backwards, so that no contender always follows the same one.
            for name in list(contenders)[:: -1 if round_index % 2 else 1]:
                with self.surviving(name):
                    turns[name].append(contenders[name]())

        def middle(found: list[Results]) -> Results:
            found.sort(key=lambda turn: turn["latency_us"][by])
            return {
                **found[self.rounds // 2],
                "turns_us": [turn["latency_us"][by] for turn in found],
                "all_calls": sum(turn.get("calls", 0) for turn in found),
            }

        return {name: middle(found) for name, found in turns.items() if len(found) == self.rounds}

    def bench(
        self, server: Process, job: Job, *flags: object, programs: Path | None = None
    ) -> Turn:
        # Large calls are few, so their turns are longer.
        seconds = self.seconds * (2 if job.request_bytes > PIECE_BYTES else 1)
        return partial(self.rig.bench, server, job, seconds, *flags, programs=programs)

    def python(self, caller: Process, job: Job, callers: int = 1) -> Turn:
        return partial(caller.turn, job, self.seconds, self.calls, callers)

    def race(self, job: Job, tls: bool) -> Results:
        shape = self.rig.best_bare_shape(job, self.seconds / 3)
        contenders: dict[str, Turn] = {
            "cpp": self.bench(self.ours, job),
            "bare": lambda: {
                "latency_us": {"p50": self.rig.bare_us(job, self.seconds, shape)},
                "shape": shape,
            },
        }
        names = ["python", "plain", "triton"]
        if tls:
            contenders["cpp_tls"] = self.bench(self.secure, job, *self.rig.client_tls_flags())
            names += [f"{name}_tls" for name in names]
        if job.request_bytes > PIECE_BYTES:  # A smaller call uses one connection anyway.
            names.append("python_one_connection")
        if job.kind == "probs":
            names.append("numpy")
        contenders |= {n: self.python(self.callers[n], job) for n in names if n in self.callers}
        return self.interleave(contenders)

    def baselines(self) -> Results:
        others = {
            "GEMM, M = 16": replace(self.gemm, rows=16),
            "GEMM, M = 256, B sent": replace(self.gemm, kind="gemm-inline", rows=256),
        }
        jobs = self.headline_jobs | others
        return {name: self.race(job, tls=name not in others) for name, job in jobs.items()}

    def previous(self) -> Results:
        """Each release's clients call its own server."""

        def race(job: Job, callers: int = 1) -> Results:
            flags = ["--callers", callers]
            return self.interleave(
                {
                    "cpp": self.bench(self.ours, job, *flags),
                    "cpp_previous": self.bench(self.old, job, *flags, programs=self.old_programs),
                    "python": self.python(self.callers["python"], job, callers),
                    "python_previous": self.python(self.old_python, job, callers),
                }
            )

        races = {name: race(job) for name, job in self.headline_jobs.items()}
        self.plan_merged_launches(self.ours)
        self.plan_merged_launches(self.old, self.old_programs)
        races["Hidden state to token, 1 caller"] = race(self.head)
        races["Hidden state to token, 64 callers"] = race(self.head, 64)
        return races

    def other_jobs(self) -> Results:
        jobs = {
            "GEMM, M = 972": replace(self.gemm, rows=972),
            "GEMM 5120 x 2048, M = 1": self.qkv,
            "GEMM 5120 x 2048, M = 952": replace(self.qkv, rows=952),
            "Hidden state to token": self.head,
        }
        return self.interleave({name: self.bench(self.ours, job) for name, job in jobs.items()})

    def plan_merged_launches(self, server: Process, programs: Path | None = None) -> None:
        """A server times plans for new batch sizes in the background. Left to run on, that would
        take the GPU from the server that is measured next."""
        if server not in self.planned:
            for callers in (4, 16, 64, 128):
                self.bench(server, self.head, "--callers", callers, programs=programs)()
            self.planned.add(server)
        self.rig.await_idle_gpu()

    def merging(self) -> Results:
        self.plan_merged_launches(self.ours)
        servers = {"on": self.ours, "off": self.unmerged}
        return self.interleave(
            {name: self.bench(s, self.head, "--callers", 64) for name, s in servers.items()}
        )

    def beside_bulk(self) -> Results:
        seconds = 2 * self.seconds * self.rounds

        def small() -> Results:
            return self.rig.bench(self.ours, self.head, seconds)

        def beside(job: Job) -> Results:
            bulk = self.rig.start_bench(self.ours, job, seconds + 1.2)
            time.sleep(0.7)  # For the bulk job to make its input and begin.
            result = small()
            assert bulk.running, "the bulk job ended too soon"
            return {**result, "bulk": json.loads(bulk.output())}

        contenders: dict[str, Turn] = {"1 caller": small}
        for name, job in {"GEMM": self.big_gemm, "sampling": self.big_sample}.items():
            contenders[f"{name} alone"] = self.bench(self.ours, job)
            contenders[f"1 caller beside {name}"] = partial(beside, job)
        runs = self.interleave(contenders, by="p99")
        slowed = {f"bulk of {name}": run.pop("bulk") for name, run in runs.items() if "bulk" in run}
        return runs | slowed

    def scaling(self) -> Results:
        def measure(job: Job) -> Results:
            self.ours.take_peak_bytes()
            result = self.rig.bench(self.ours, job, self.seconds * self.rounds)
            return {**result, "server_bytes": self.ours.take_peak_bytes()}

        return {
            name: [measure(job), measure(replace(job, rows=10 * job.rows))]
            for name, job in {"Sample": self.big_sample, "GEMM": self.big_gemm}.items()
        }

    def curves(self) -> Results:
        def curve(server: Process, most: int) -> list[Results]:
            self.rig.await_idle_gpu()
            counts = [count for count in (1, 2, 4, 8, 16, 32, 64, 128) if count <= most]
            return [self.bench(server, self.head, "--callers", count)() for count in counts]

        self.plan_merged_launches(self.ours)
        return {"merging on": curve(self.ours, 128), "merging off": curve(self.unmerged, 32)}


PARTS = ["baselines", "previous", "merging", "curves", "other_jobs", "scaling", "beside_bulk"]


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
    parser.add_argument("--seconds", type=float, default=0.3, help="of one contender's turn")
    parser.add_argument("--calls", type=int, default=5, help="the fewest in a Python client's turn")
    parser.add_argument("--shrink", type=int, default=1, help="divides V, N and K, for a trial run")
    parser.add_argument("--parts", nargs="+", choices=PARTS)
    args = parser.parse_args()
    args.parts = args.parts or [part for part in PARTS if part != "previous" or args.previous]
    if "previous" in args.parts and not args.previous:
        parser.error("the part `previous` needs --previous")

    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, Rig(args.bin, Path(folder), args.backend) as rig:
        suite = Suite(rig, args)
        results: Results = {}
        for part in args.parts:
            print(f"{time.monotonic() - began:4.0f} s: measuring {part}", file=sys.stderr)
            with suite.surviving(part):
                results[part] = getattr(suite, part)()
                args.out.write_text(json.dumps(results))
    if suite.failures:
        sys.exit("failed: " + ", ".join(dict.fromkeys(suite.failures)))


if __name__ == "__main__":
    main()
