"""The field: the servers and Python callers that a run needs, by name."""

import argparse
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from jobs import Job
from rig import Process, Results, Rig


class Server(NamedTuple):
    program: str = "warpline"  # Or "previous", "plain" or "triton".
    tls: bool = False
    unix: bool = False
    has_head: bool = True
    flags: tuple[str, ...] = ()


SERVERS = {
    "plain": Server("plain"),
    "plain_tls": Server("plain", tls=True),
    "triton": Server("triton"),
    "triton_tls": Server("triton", tls=True),
    "ours": Server(),
    "secure": Server(tls=True),
    "local": Server(unix=True),
    "unmerged": Server(flags=("--no-merge",)),
    "old": Server("previous"),
    "old_secure": Server("previous", tls=True),
    "old_local": Server("previous", unix=True, has_head=False),
}
# Each has one of caller.py's clients, and a server or none. The slowest to start come last.
CALLERS = {
    "pinned": ("pinned", ""),
    "numpy": ("numpy", ""),
    "python": ("warpline", "ours"),
    "python_asyncio": ("warpline-asyncio", "ours"),
    "python_one_connection": ("warpline-one-connection", "ours"),
    "python_tls": ("warpline", "secure"),
    "python_asyncio_tls": ("warpline-asyncio", "secure"),
    "python_local": ("warpline", "local"),
    "python_shared": ("warpline-shared", "local"),
    "python_old": ("warpline", "old"),
    "python_asyncio_old": ("warpline-asyncio", "old"),
    "python_asyncio_tls_old": ("warpline-asyncio", "old_secure"),
    "python_local_old": ("warpline", "old_local"),
    "plain": ("plain", "plain"),
    "plain_tls": ("plain", "plain_tls"),
    "triton": ("triton", "triton"),
    "triton_shared": ("triton-shared", "triton"),
    "triton_tls": ("triton", "triton_tls"),
}


class Field:
    """What cannot be started, or lacks its --triton or --previous, is left out of it."""

    def __init__(self, rig: Rig, args: argparse.Namespace) -> None:
        self.rig = rig
        self.servers: dict[str, Process] = {}
        self.callers: dict[str, Process] = {}
        self.failures: list[str] = []
        self._args = args
        self._planned: set[tuple[str, Job]] = set()
        vocabulary, width = 128256 // args.shrink, 4096 // args.shrink
        self.sample = Job("probs", 1, vocabulary)
        self.gemm = Job("gemm", 1, width, width)
        self.qkv = Job("gemm", 1, 5120 // args.shrink, 2048 // args.shrink)
        self.head = Job("hidden", 1, vocabulary, width)
        self.big_sample = replace(self.sample, rows=64)
        self.big_gemm = replace(self.gemm, rows=8192)

    @contextmanager
    def surviving(self, step: str) -> Iterator[None]:
        """Notes a failure and goes on, since time on a GPU is too dear to lose the rest."""
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.failures.append(step)

    def start(self, names: Iterable[str]) -> None:
        """Starts them side by side, and waits, so that nothing is timed beside a start."""
        wanted = set(names)
        callers = {name: CALLERS[name] for name in CALLERS if name in wanted}
        wanted |= {server for _, server in callers.values()}
        for name, server in SERVERS.items():
            if name in wanted and (process := self._start_server(server)):
                self.servers[name] = process
        for name, (client, server_name) in callers.items():
            with self.surviving(f"starting {name}"):
                if not server_name:
                    self.callers[name] = self.rig.start_caller(client, "nobody")
                elif server_name in self.servers:
                    target, server = self.servers[server_name].target, SERVERS[server_name]
                    package = (
                        self._args.previous / "python" if server.program == "previous" else None
                    )
                    self.callers[name] = self.rig.start_caller(client, target, server.tls, package)
        for name, process in [*self.servers.items(), *self.callers.items()]:
            with self.surviving(f"starting {name}"):
                assert process.target

    def stop(self) -> None:
        """All at once, which is quicker than one after another."""
        for process in [*self.callers.values(), *self.servers.values()]:
            process.stop()

    def _start_server(self, server: Server) -> Process | None:
        rig, args = self.rig, self._args
        if server.program == "plain":
            return rig.start_plain(self.gemm, server.tls)
        if server.program == "triton":
            return rig.start_triton(args.triton, self.gemm, server.tls) if args.triton else None
        if server.program == "previous" and not args.previous:
            return None
        return rig.start_warpline(
            [self.gemm, self.qkv] + [self.head] * server.has_head,
            *server.flags,
            tls=server.tls,
            unix=server.unix,
            programs=args.previous / "bin" if server.program == "previous" else None,
        )

    def start_bench(self, name: str, job: Job, seconds: float, *flags: object) -> Process:
        """Starts `warpline bench` of the server's own release."""
        server = SERVERS[name]
        programs = self._args.previous / "bin" if server.program == "previous" else None
        flags += (*self.rig.client_tls_flags(),) if server.tls else ()
        return self.rig.start_bench(self.servers[name], job, seconds, *flags, programs=programs)

    def bench(self, name: str, job: Job, seconds: float, *flags: object) -> Results:
        return self.start_bench(name, job, seconds, *flags).report()

    def plan(self, names: Iterable[str], *jobs: Job) -> None:
        """Shows each server the jobs' shapes, and waits while it times plans for them and builds a
        head's screen. Left to run on, that would take the GPU from whoever is measured next."""
        for name in [name for name in names if name in self.servers]:
            if new := [job for job in jobs if (name, job) not in self._planned]:
                with self.surviving(f"planning {name}"):
                    for job in new:
                        self._planned.add((name, job))
                        for callers in (1, 8, 32, 128, 256) if job == self.head else (1,):
                            self.bench(name, job, 0.1, "--callers", callers)
                    self.rig.await_idle_gpu()
