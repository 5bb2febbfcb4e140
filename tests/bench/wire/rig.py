"""Starts the contenders on loopback, and runs the programs that load them."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import plain
import triton_server
from jobs import Job, halves

PIECE_BYTES = 2 << 20


class Process:
    def __init__(self, command: Sequence[object], environment: Mapping[str, str] | None = None):
        self._popen = subprocess.Popen(
            [str(word) for word in command],
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **(environment or {})},
        )
        self._target = ""

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_error: object) -> None:
        self._popen.terminate()
        self._popen.wait()

    @property
    def running(self) -> bool:
        return self._popen.poll() is None

    @property
    def target(self) -> str:
        """Waits until the server says where it listens."""
        assert self._popen.stdout
        self._target = self._target or self._popen.stdout.readline().split()[-1]
        return self._target

    def output(self) -> str:
        output, _ = self._popen.communicate()
        if self._popen.returncode != 0:
            raise subprocess.CalledProcessError(self._popen.returncode, self._popen.args)
        return output

    def take_peak_bytes(self) -> int:
        """The most resident memory since the last call."""
        folder = Path(f"/proc/{self._popen.pid}")
        kibibytes = int((folder / "status").read_text().split("VmHWM:")[1].split()[0])
        (folder / "clear_refs").write_text("5")
        return kibibytes << 10


class Rig(ExitStack):
    """Owns the servers that it starts."""

    def __init__(self, programs: Path, folder: Path, backend: str) -> None:
        super().__init__()
        self._programs, self._folder, self._backend = programs, folder, backend

    def _weights_file(self, job: Job) -> Path:
        path = self._folder / f"{job.weights}.npy"
        if not path.exists():
            np.save(path, halves(job.n, job.k))
        return path

    def start_warpline(self, resident: Sequence[Job], *flags: object) -> Process:
        command = [self._programs / "warpline-server", "--listen", "127.0.0.1:0", *flags]
        command += ["--backend", self._backend, "--log-level", "error"]
        for job in resident:
            command += ["--preload", f"{job.weights}={self._weights_file(job)}"]
        return self.enter_context(Process(command))

    def start_plain(self, resident: Job) -> Process:
        command = [sys.executable, plain.__file__, self._weights_file(resident)]
        return self.enter_context(Process(command))

    def start_triton(self, wheel: Path, resident: Job) -> triton_server.Client:
        command, environment, target = triton_server.prepare(
            wheel, self._folder / "triton", self._weights_file(resident)
        )
        process = self.enter_context(Process(command, environment))
        while not (client := triton_server.Client(target)).ready():
            if not process.running:
                raise RuntimeError("Triton did not start")
            time.sleep(0.2)
        return client

    def make_certificate(self) -> tuple[Path, Path]:
        cert, key = self._folder / "tls.crt", self._folder / "tls.key"
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        command += " -subj /CN=bench -addext subjectAltName=IP:127.0.0.1"
        files = ["-out", str(cert), "-keyout", str(key)]
        subprocess.run([*command.split(), *files], check=True, capture_output=True)
        return cert, key

    def await_idle_gpu(self) -> None:
        query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        deadline = time.monotonic() + 60
        while self._backend == "cuda" and int(subprocess.check_output([*query, "--id=0"])) > 0:
            if time.monotonic() > deadline:
                raise RuntimeError("something else is using the GPU")
            time.sleep(0.2)

    def start_bench(self, server: Process, job: Job, seconds: float, *flags: object) -> Process:
        command = [self._programs / "warpline", "bench", "--json", "--target", server.target]
        return Process([*command, *job.flags(), "--duration", seconds, *flags])

    def bench(self, server: Process, job: Job, seconds: float, *flags: object) -> dict[str, Any]:
        return dict(json.loads(self.start_bench(server, job, seconds, *flags).output()))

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
