"""Times one Python client. Each has a process of its own, so that none disturbs another.

Each line of input asks for one turn, in JSON: the arguments of `Timer.turn`. The line of output has
the fields of `warpline bench --json` that the report needs.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import plain
import triton_server
import warpline
from certificates import SERVER_NAME, Identity
from jobs import TOP_K, Array, Job

Run = Callable[[Job, list[Array]], Array]


def connect_warpline(target: str, identity: Identity | None, **options: Any) -> Run:
    tls = warpline.Tls(identity.ca, identity.cert, identity.key, SERVER_NAME) if identity else None
    client = warpline.Client(target, tls=tls, **options)

    def run(job: Job, inputs: list[Array]) -> Array:
        if job.kind == "probs":
            return client.sample(inputs[0], top_k=TOP_K).tokens
        if job.kind == "hidden":
            return client.sample(hidden=inputs[0], weights=job.weights, top_k=TOP_K).tokens
        c: Array = client.gemm(inputs[0], inputs[1] if job.kind == "gemm-inline" else job.weights)
        return c

    return run


def top_k_in_numpy(_job: Job, inputs: list[Array]) -> Array:
    return np.argpartition(inputs[0], -TOP_K)[:, -1]


CLIENTS: dict[str, Callable[[str, Identity | None], Run]] = {
    "warpline": connect_warpline,
    "warpline-one-connection": lambda *server: connect_warpline(*server, connections=1),
    "plain": lambda *server: plain.Client(*server).run,
    "triton": lambda *server: triton_server.Client(*server).run,
    "numpy": lambda *_server: top_k_in_numpy,
}


class Timer:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._inputs: dict[Job, list[Array]] = {}

    def prepare(self, job: Job) -> list[Array]:
        """The first time, this checks the client's answer, which also warms it up."""
        if job not in self._inputs:
            self._inputs = {job: job.inputs()}
            job.check(self._inputs[job], self._run(job, self._inputs[job]))
        return self._inputs[job]

    def turn(self, job: Job, seconds: float, calls: int, callers: int) -> dict[str, Any]:
        """Each of `callers` threads calls for `seconds`, and at least `calls` times."""
        inputs = self.prepare(job)
        began = time.perf_counter()

        def drive(_index: int) -> list[float]:
            times: list[float] = []
            while len(times) < calls or time.perf_counter() < began + seconds:
                start = time.perf_counter()
                self._run(job, inputs)
                times.append((time.perf_counter() - start) * 1e6)
            return times

        if callers == 1:
            times = drive(0)
        else:
            with ThreadPoolExecutor(callers) as threads:
                times = [each for found in threads.map(drive, range(callers)) for each in found]
        return {
            "calls": len(times),
            "rows_per_s": len(times) * job.rows / (time.perf_counter() - began),
            "latency_us": {"p50": statistics.median(times)},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("client", choices=CLIENTS)
    parser.add_argument("target")
    parser.add_argument("identity", nargs="?", type=Path, help="a folder, for mutual TLS")
    args = parser.parse_args()
    timer = Timer(CLIENTS[args.client](args.target, args.identity and Identity(args.identity)))
    print("calling", args.target, flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        print(json.dumps(timer.turn(Job(**request.pop("job")), **request)), flush=True)


if __name__ == "__main__":
    main()
