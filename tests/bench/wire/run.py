"""Measures Warpline end to end, over loopback, beside its baselines. report.py shows the results.

It needs PyTorch and the warpline package. For Triton, add tritonclient and give the folder of an
unzipped nvidia-pytriton wheel.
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
from typing import Any

import numpy as np
import plain
import warpline
from jobs import TOP_K, Array, Job, median_us
from rig import Process, Rig

Results = dict[str, Any]


class Suite:
    def __init__(self, rig: Rig, args: argparse.Namespace) -> None:
        self.rig, self.rounds, self.seconds = rig, args.rounds, args.seconds
        vocabulary, width = 128256 // args.shrink, 4096 // args.shrink
        self.sample = Job("probs", 1, vocabulary)
        self.gemm = Job("gemm", 1, width, width)
        self.qkv = Job("gemm", 1, 5120 // args.shrink, 2048 // args.shrink)
        self.head = Job("hidden", 1, vocabulary, width)
        self.big_sample = replace(self.sample, rows=64)
        self.big_gemm = replace(self.gemm, rows=8192)

        plain_server = rig.start_plain(self.gemm)
        self.ours = rig.start_warpline([self.gemm, self.qkv, self.head])
        self.unmerged = rig.start_warpline([self.head], "--no-merge")
        self.cert, key = rig.make_certificate()
        self.secure = rig.start_warpline([self.gemm], "--tls-cert", self.cert, "--tls-key", key)
        self.peers: dict[str, Callable[[Job, list[Array]], Array]] = {}
        if args.triton:
            self.peers["triton"] = rig.start_triton(args.triton, self.gemm).run
        self.peers["plain"] = plain.Client(plain_server.target).run
        # Nothing is timed while a server is still starting.
        assert all(server.target for server in (self.ours, self.unmerged, self.secure))

    def interleave(self, contenders: Mapping[str, Callable[[], Any]], by: str = "p50") -> Results:
        """Runs the contenders in turn, several times over, and keeps each one's middle run."""
        runs = [{name: run() for name, run in contenders.items()} for _ in range(self.rounds)]

        def speed(result: Any) -> float:
            return float(result["latency_us"][by] if isinstance(result, dict) else result)

        return {
            name: sorted((run[name] for run in runs), key=speed)[self.rounds // 2]
            for name in contenders
        }

    def bench(self, server: Process, job: Job, *flags: object) -> Callable[[], Results]:
        return partial(self.rig.bench, server, job, self.seconds, *flags)

    def race(self, job: Job) -> Results:
        shape = self.rig.best_bare_shape(job, self.seconds / 3)
        contenders: dict[str, Callable[[], Any]] = {
            "ours": self.bench(self.ours, job),
            "bare": partial(self.rig.bare_us, job, self.seconds, shape),
        }
        inputs = job.inputs()
        for name, run in self.peers.items():
            job.check(inputs, run(job, inputs))
            contenders[name] = partial(median_us, partial(run, job, inputs), self.seconds)
        with warpline.Client(self.ours.target) as client:
            if job.kind == "probs":
                python = partial(client.sample, inputs[0], top_k=TOP_K)
                job.check(inputs, python().tokens)
                local = partial(np.argpartition, inputs[0], -TOP_K)
                contenders["python"] = partial(median_us, python, self.seconds)
                contenders["numpy"] = partial(median_us, local, self.seconds / 3)
            return {**self.interleave(contenders), "bare_shape": shape}

    def baselines(self) -> Results:
        return {
            "Sample 64 rows": self.race(self.big_sample),
            "Sample 1 row": self.race(self.sample),
            "GEMM, M = 1": self.race(self.gemm),
            "GEMM, M = 16": self.race(replace(self.gemm, rows=16)),
            "GEMM, M = 8,192": self.race(self.big_gemm),
            "GEMM, M = 256, B sent": self.race(replace(self.gemm, kind="gemm-inline", rows=256)),
        }

    def other_jobs(self) -> Results:
        jobs = {
            "GEMM, M = 972": replace(self.gemm, rows=972),
            "GEMM 5120 x 2048, M = 1": self.qkv,
            "GEMM 5120 x 2048, M = 952": replace(self.qkv, rows=952),
            "Hidden state to token": self.head,
        }
        return self.interleave({name: self.bench(self.ours, job) for name, job in jobs.items()})

    def plan_merged_launches(self) -> None:
        """A server times plans for new batch sizes in the background. Left to run on, that would
        take the GPU from the server that is measured next."""
        for callers in (4, 16, 64, 128):
            self.bench(self.ours, self.head, "--callers", callers)()
        self.rig.await_idle_gpu()

    def merging(self) -> Results:
        self.plan_merged_launches()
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

        contenders: dict[str, Callable[[], Results]] = {"1 caller": small}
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

    def tls(self) -> Results:
        jobs = {"GEMM, M = 1": self.gemm, "Sample 1 row": self.sample}
        return {
            name: self.interleave(
                {
                    "off": self.bench(self.ours, job),
                    "on": self.bench(self.secure, job, "--tls-ca", self.cert),
                }
            )
            for name, job in {**jobs, "Sample 64 rows": self.big_sample}.items()
        }

    def curves(self) -> Results:
        def curve(server: Process, most: int) -> list[Results]:
            self.rig.await_idle_gpu()
            counts = [count for count in (1, 2, 4, 8, 16, 32, 64, 128) if count <= most]
            return [self.bench(server, self.head, "--callers", count)() for count in counts]

        self.plan_merged_launches()
        return {"merging on": curve(self.ours, 128), "merging off": curve(self.unmerged, 32)}


PARTS = ["baselines", "other_jobs", "merging", "beside_bulk", "scaling", "tls", "curves"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the programs' folder")
    parser.add_argument("--backend", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--triton", type=Path, metavar="FOLDER")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each contender, each round")
    parser.add_argument("--shrink", type=int, default=1, help="divides V, N and K, for a trial run")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, Rig(args.bin, Path(folder), args.backend) as rig:
        suite = Suite(rig, args)
        results: Results = {}
        for part in args.parts:
            print(f"measuring {part}", file=sys.stderr)
            results[part] = getattr(suite, part)()
            args.out.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
