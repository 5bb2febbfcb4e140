"""Times one Python client. Each has a process of its own, so that none disturbs another.

Each line of input asks for one turn, in JSON: the arguments of `Timer.turn`. The line of output has
the fields of `warpline bench --json` that the report needs.
"""

import argparse
import asyncio
import json
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import plain
import triton_server
import warpline
from certificates import SERVER_NAME, Identity
from jobs import TOP_K, Array, Call, Job

Prepare = Callable[[Job, list[Array]], Call]


def _tls(identity: Identity | None) -> warpline.Tls | None:
    return warpline.Tls(identity.ca, identity.cert, identity.key, SERVER_NAME) if identity else None


def _call_of(client: Any, job: Job, inputs: list[Array], **options: Any) -> Call:
    if job.kind == "probs":
        return partial(client.sample, inputs[0], top_k=TOP_K)
    if job.kind == "hidden":
        return partial(client.sample, hidden=inputs[0], weights=job.weights, top_k=TOP_K)
    b = inputs[1] if job.kind == "gemm-inline" else job.weights
    return partial(client.gemm, inputs[0], b, **options)


def connect_warpline(kind: Any, target: str, identity: Identity | None, **options: Any) -> Prepare:
    return partial(_call_of, kind(target, tls=_tls(identity), **options))


def connect_shared(target: str, _identity: Identity | None) -> Prepare:
    """The input and the result are shared arrays."""
    client = warpline.Client(target)

    def prepare(job: Job, inputs: list[Array]) -> Call:
        given = client.shared_array(inputs[0].shape, inputs[0].dtype)
        given[...] = inputs[0]
        if job.kind != "gemm":
            return _call_of(client, job, [given])
        return _call_of(client, job, [given], out=client.shared_array((job.rows, job.n), "f2"))

    return prepare


def copy_pinned(*_server: object) -> Prepare:
    """No service: one copy to the GPU from pinned memory, of the larger of input and result."""
    import torch

    has_gpu = torch.cuda.is_available()

    def prepare(job: Job, _inputs: list[Array]) -> Call:
        size = max(job.request_bytes, job.reply_bytes)
        host = torch.ones(size, dtype=torch.uint8, pin_memory=has_gpu)
        device = torch.empty(size, dtype=torch.uint8, device="cuda" if has_gpu else "cpu")
        return partial(device.copy_, host)  # It returns when the copy is done.

    return prepare


def top_k_in_numpy(_job: Job, inputs: list[Array]) -> Array:
    return np.argpartition(inputs[0], -TOP_K)[:, -1]


def _of_run(run: Callable[[Job, list[Array]], Array]) -> Prepare:
    return lambda job, inputs: partial(run, job, inputs)


CLIENTS: dict[str, Callable[[str, Identity | None], Prepare]] = {
    "warpline": partial(connect_warpline, warpline.Client),
    "warpline-asyncio": partial(connect_warpline, warpline.AsyncClient),
    "warpline-one-connection": partial(connect_warpline, warpline.Client, connections=1),
    "warpline-shared": connect_shared,
    "plain": lambda *server: _of_run(plain.Client(*server).run),
    "triton": lambda *server: _of_run(triton_server.Client(*server).run),
    "triton-shared": lambda *server: triton_server.Client(*server).prepare_shared,
    "numpy": lambda *_server: _of_run(top_k_in_numpy),
    "pinned": copy_pinned,
}


class Timer:
    def __init__(self, client: str, prepare: Prepare) -> None:
        self._loop = asyncio.new_event_loop() if client == "warpline-asyncio" else None
        self._gives_answers = client != "pinned"
        self._prepare = prepare
        self._calls: dict[Job, Any] = {}

    def _call_for(self, job: Job) -> Any:
        """The first time, this checks the client's answer, which also warms it up."""
        if job not in self._calls:
            inputs = job.inputs()
            self._calls = {job: self._prepare(job, inputs)}
            result = self._calls[job]()
            result = self._loop.run_until_complete(result) if self._loop else result
            if self._gives_answers:
                job.check(inputs, getattr(result, "tokens", result))
        return self._calls[job]

    def turn(self, job: Job, seconds: float, calls: int, callers: int) -> dict[str, Any]:
        """Each of `callers` threads or tasks calls for `seconds`, and together `calls` times."""
        call, clock = self._call_for(job), time.perf_counter
        times: list[float] = []
        began = clock()

        def drive(_index: int) -> None:
            while (start := clock()) < began + seconds or len(times) < calls:
                call()
                times.append(clock() - start)

        async def drive_task() -> None:
            while (start := clock()) < began + seconds or len(times) < calls:
                await call()
                times.append(clock() - start)

        async def drive_tasks() -> None:
            await asyncio.gather(*(drive_task() for _ in range(callers)))

        if self._loop:
            self._loop.run_until_complete(drive_tasks())
        elif callers == 1:
            drive(0)
        else:
            with ThreadPoolExecutor(callers) as threads:
                list(threads.map(drive, range(callers)))
        rate = len(times) * job.rows / (clock() - began)
        p50, p99 = np.percentile(times, [50, 99]) * 1e6
        return {"calls": len(times), "rows_per_s": rate, "latency_us": {"p50": p50, "p99": p99}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("client", choices=CLIENTS)
    parser.add_argument("target")
    parser.add_argument("identity", nargs="?", type=Path, help="a folder, for mutual TLS")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Triton's regions are removed at exit.
    identity = args.identity and Identity(args.identity)
    timer = Timer(args.client, CLIENTS[args.client](args.target, identity))
    print("calling", args.target, flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        print(json.dumps(timer.turn(Job(**request.pop("job")), **request)), flush=True)


if __name__ == "__main__":
    main()
