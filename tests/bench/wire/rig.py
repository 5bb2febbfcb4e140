"""Starts the contenders on this machine, and runs the programs that load them."""

import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import certificates
import numpy as np
import triton_server
from certificates import SERVER_NAME
from jobs import Job, halves

Results = dict[str, Any]
PIECE_BYTES = 2 << 20
# A process that takes this long to start, or over one turn, is given up.
START_SECONDS, TURN_SECONDS = 100, 30
SCRIPTS = Path(__file__).parent


class Process:
    def __init__(self, command: Sequence[object], environment: Mapping[str, str] | None = None):
        self._popen = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **(environment or {})},
        )
        self._target = ""

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_error: object) -> None:
        self.stop()
        self._popen.wait()

    def stop(self) -> None:
        self._popen.terminate()

    @property
    def running(self) -> bool:
        return self._popen.poll() is None

    def _read_line(self, seconds: float) -> str:
        assert self._popen.stdout
        give_up = threading.Timer(seconds, self._popen.kill)
        give_up.daemon = True
        give_up.start()
        line = self._popen.stdout.readline()
        give_up.cancel()
        if not line:
            raise subprocess.CalledProcessError(self._popen.wait(), self._popen.args)
        return str(line)

    @property
    def target(self) -> str:
        """Waits for the first line, which says where a server listens or whom a caller calls."""
        self._target = self._target or self._read_line(START_SECONDS).split()[-1]
        return self._target

    def turn(self, job: Job, seconds: float, calls: int, callers: int) -> Results:
        """Has a process of caller.py time the job."""
        assert self._popen.stdin and self.target
        request = {"job": asdict(job), "seconds": seconds, "calls": calls, "callers": callers}
        print(json.dumps(request), file=self._popen.stdin, flush=True)
        return dict(json.loads(self._read_line(TURN_SECONDS)))

    def output(self) -> str:
        output, _ = self._popen.communicate()
        if self._popen.returncode != 0:
            raise subprocess.CalledProcessError(self._popen.returncode, self._popen.args)
        return output

    def report(self) -> Results:
        """Waits for the results of `warpline bench`."""
        return dict(json.loads(self.output()))

    def take_peak_bytes(self) -> int:
        """The most resident memory since the last call."""
        folder = Path(f"/proc/{self._popen.pid}")
        kibibytes = int((folder / "status").read_text().split("VmHWM:")[1].split()[0])
        (folder / "clear_refs").write_text("5")
        return kibibytes << 10


class Triton(Process):
    """Triton does not print its address. It opens its port once the model is loaded."""

    def __init__(self, command: Sequence[object], environment: Mapping[str, str], port: int):
        super().__init__(command, environment)
        self._port = port
        self._deadline = time.monotonic() + START_SECONDS

    @property
    def target(self) -> str:
        while self.running:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self._port)) == 0:
                    return f"127.0.0.1:{self._port}"
            if time.monotonic() > self._deadline:
                break
            time.sleep(0.1)
        raise RuntimeError("Triton did not start")


class Rig(ExitStack):
    """Owns the servers and callers that it starts. `tls` always means mutual TLS."""

    def __init__(self, programs: Path, folder: Path, backend: str) -> None:
        super().__init__()
        self._programs, self._folder, self._backend = programs, folder, backend
        self._sockets = itertools.count()
        self._server_identity, self._client_identity = certificates.make(folder / "certificates")

    def _weights_file(self, job: Job) -> Path:
        path = self._folder / f"{job.weights}.npy"
        if not path.exists():
            np.save(path, halves(job.n, job.k))
        return path

    def start_warpline(
        self,
        resident: Sequence[Job],
        *flags: object,
        tls: bool = False,
        unix: bool = False,
        programs: Path | None = None,
    ) -> Process:
        program = (programs or self._programs) / "warpline-server"
        address = f"unix:{self._folder}/{next(self._sockets)}.sock" if unix else "127.0.0.1:0"
        command = [program, "--listen", address, *flags]
        command += ["--backend", self._backend, "--log-level", "error"]
        if tls:
            own = self._server_identity
            command += ["--tls-cert", own.cert, "--tls-key", own.key, "--tls-client-ca", own.ca]
        for job in resident:
            command += ["--preload", f"{job.weights}={self._weights_file(job)}"]
        return self.enter_context(Process(command))

    def start_plain(self, resident: Job, tls: bool) -> Process:
        command = [sys.executable, SCRIPTS / "plain.py", self._weights_file(resident)]
        return self.enter_context(Process(command + [self._server_identity.folder] * tls))

    def start_triton(self, wheel: Path, resident: Job, tls: bool) -> Process:
        folder = self._folder / ("triton-tls" if tls else "triton")
        identity = self._server_identity if tls else None
        layout = triton_server.prepare(wheel, folder, self._weights_file(resident), identity)
        return self.enter_context(Triton(*layout))

    def start_caller(
        self, client: str, target: str, tls: bool = False, package: Path | None = None
    ) -> Process:
        """`client` is one of caller.py's. `package` is a folder with another warpline package."""
        command = [sys.executable, SCRIPTS / "caller.py", client, target]
        command += [self._client_identity.folder] * tls
        environment = {"PYTHONPATH": os.pathsep.join([str(package), *sys.path])} if package else {}
        return self.enter_context(Process(command, environment))

    def client_tls_flags(self) -> list[object]:
        own = self._client_identity
        flags: list[object] = ["--tls-ca", own.ca, "--tls-cert", own.cert, "--tls-key", own.key]
        return [*flags, "--tls-server-name", SERVER_NAME]

    def await_idle_gpu(self) -> None:
        query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        deadline = time.monotonic() + 60
        while self._backend == "cuda" and int(subprocess.check_output([*query, "--id=0"])) > 0:
            if time.monotonic() > deadline:
                raise RuntimeError("something else is using the GPU")
            time.sleep(0.2)

    def start_bench(
        self,
        server: Process,
        job: Job,
        seconds: float,
        *flags: object,
        programs: Path | None = None,
    ) -> Process:
        program = (programs or self._programs) / "warpline"
        command = [program, "bench", "--json", "--target", server.target]
        return Process([*command, *job.flags(), "--duration", seconds, *flags])

    def bare_us(self, job: Job, seconds: float, shape: tuple[int, int]) -> float:
        """The median time for the job's bytes over `shape`: connections, and streams in all."""
        program, messages = self._programs / "wire_bare", -(-job.request_bytes // PIECE_BYTES)
        sizes = [job.request_bytes // messages, job.reply_bytes // messages]
        with Process([program, "serve", shape[0]]) as server:
            command = [program, server.target, *shape, messages, *sizes, seconds]
            return float(Process(command).output())

    def best_bare_shape(self, job: Job, seconds: float) -> tuple[int, int]:
        if job.request_bytes <= PIECE_BYTES:
            return 1, 1
        shapes = [(4, 8), (8, 8), (8, 16), (16, 16)]
        return min(shapes, key=lambda shape: self.bare_us(job, seconds, shape))
